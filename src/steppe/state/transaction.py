"""Changing the state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from steppe.state.schema import Index, K, Table, Tally, Total, V
from steppe.state.snapshot import EMPTY, Snapshot, View

Change = tuple[Any, Any, Any]  # Key, old row, new row. A missing row is None.


@dataclass(frozen=True, slots=True)
class Commit:
    """The rows that one transaction changed. A key appears once for each time that it was written."""

    index: int
    changes: dict[Table[Any, Any], list[Change]]

    def of(self, table: Table[K, V]) -> list[tuple[K, V | None, V | None]]:
        return self.changes.get(table, [])


def _no_ids() -> str:
    raise RuntimeError("this transaction only replays rows, and makes no IDs")


class Txn(View):
    """Makes the snapshot after `base`. Dropping it undoes it. The time and new IDs are its inputs."""

    __slots__ = ("changes", "new_id", "now_ns")

    def __init__(self, base: View, now_ns: int = 0, new_id: Callable[[], str] = _no_ids) -> None:
        super().__init__(base.index + 1, dict(base.maps), dict(base.changed_at), dict(base.shrunk_at))
        self.now_ns, self.new_id = now_ns, new_id
        self.changes: dict[Table[Any, Any], list[Change]] = {}

    def put(self, table: Table[K, V], row: V) -> V:
        """Stores a row, and returns it with its `create_index` and `modify_index` set."""
        return self.put_all(table, (row,))[0]

    def put_all(self, table: Table[K, V], rows: Iterable[V]) -> list[V]:
        index, key_of, stamped = self.index, table.key, []
        present = self.maps.get(table, EMPTY)
        row: Any
        for row in rows:
            if not row.create_index:
                old = present.get(key_of(row))
                row = replace(row, create_index=index if old is None else old.create_index, modify_index=index)
            elif row.modify_index != index:
                row = replace(row, modify_index=index)
            stamped.append(row)
        self.replay(table, stamped, ())
        return stamped

    def delete(self, table: Table[K, V], *keys: K) -> None:
        """A key that is not there is passed over."""
        self.replay(table, (), keys)

    def replay(self, table: Table[K, V], rows: Iterable[V], deleted: Iterable[K]) -> None:
        """Stores rows as they are, and deletes keys."""
        key_of, changes = table.key, list[Change]()
        with self.maps.get(table, EMPTY).mutate() as draft:
            for row in rows:
                key = key_of(row)
                changes.append((key, draft.get(key), row))
                draft[key] = row
            for key in deleted:
                if (old := draft.pop(key, None)) is not None:
                    changes.append((key, old, None))
                    self.shrunk_at[table] = self.index
            if not changes:
                return
            self.maps[table] = draft.finish()
        self.changed_at[table] = self.index
        self.changes.setdefault(table, []).extend(changes)
        for index in table.indexes:
            self._update_index(index, changes)
        for tally in table.tallies:
            self._update_tally(tally, changes)
        for total in table.totals:
            self._update_total(total, changes)

    def finish(self) -> tuple[Snapshot, Commit]:
        return Snapshot(self.index, self.maps, self.changed_at, self.shrunk_at), Commit(self.index, self.changes)

    def _update_index(self, index: Index[Any, Any], changes: list[Change]) -> None:
        groups_of = index.groups
        moves: dict[Any, dict[Any, bool]] = defaultdict(dict)  # By group and key: whether the row is in it now.
        shrunk = False
        for key, old, new in changes:
            after = () if new is None else groups_of(new)
            if old is not None:
                before = groups_of(old)
                if before == after:
                    continue
                for group in before:
                    moves[group][key], shrunk = False, True
            for group in after:
                moves[group][key] = True
        if not moves:
            return
        if shrunk:
            self.shrunk_at[index] = self.index
        with self.maps.get(index, EMPTY).mutate() as draft:
            for group, moved in moves.items():
                draft[group] = members = draft.get(group, EMPTY).update(moved)
                if shrunk:
                    for key in [key for key, stays in moved.items() if not stays]:
                        members = members.delete(key)
                    draft[group] = members
                    if not members:
                        del draft[group]
            self.maps[index] = draft.finish()

    def _update_total(self, total: Total[Any, Any, Any], changes: list[Change]) -> None:
        group_of, zero, moved = total.group, total.zero, total.moved
        with self.maps.get(total, EMPTY).mutate() as draft:
            for _, old, new in changes:
                group = group_of(new or old)
                before = draft.get(group, zero)
                if (after := moved(before, old, new)) is not before:
                    draft[group] = after
                    if old is not None and after == zero:
                        del draft[group]
            self.maps[total] = draft.finish()

    def _update_tally(self, tally: Tally[Any, Any], changes: list[Change]) -> None:
        groups_of = tally.groups
        deltas: dict[Any, int] = defaultdict(int)
        for _, old, new in changes:
            if old is not None:
                for group in groups_of(old):
                    deltas[group] -= 1
            if new is not None:
                for group in groups_of(new):
                    deltas[group] += 1
        counts = self.maps.get(tally, EMPTY)
        for group, delta in deltas.items():
            if delta:
                total = counts.get(group, 0) + delta
                counts = counts.set(group, total) if total else counts.delete(group)
        self.maps[tally] = counts
