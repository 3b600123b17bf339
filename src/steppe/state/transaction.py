"""Changing the state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from steppe.state.members import after_moves, with_keys
from steppe.state.schema import Index, K, Table, Tally, Total, V
from steppe.state.shelves import EMPTY, Change, Shelves, rewritten
from steppe.state.snapshot import Snapshot, View


@dataclass(frozen=True, slots=True)
class Commit:
    """The rows that one transaction changed. A key appears once for each time that it was written."""

    index: int
    changes: dict[Table[Any, Any], list[Change]]

    def of(self, table: Table[K, V]) -> list[tuple[K, V | None, V | None]]:
        return self.changes.get(table, [])

    @property
    def size(self) -> int:
        return sum(map(len, self.changes.values()))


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
        writes: list[tuple[K, V | None]] = [(key_of(row), row) for row in rows]
        stored = len(writes)
        if deleted:
            writes += [(key, None) for key in deleted]
        held = self.maps.get(table, EMPTY)
        if table.shelf is None:
            held = rewritten(held, writes, changes)
        else:
            held = (held or Shelves(table.shelf)).rewritten(writes, changes)
        if not changes:
            return
        self.maps[table] = held
        if len(changes) > stored:
            self.shrunk_at[table] = self.index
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
        """The quick case: new rows only join groups."""
        groups_of, joining = index.groups, dict[Any, list[Any]]()
        for key, old, new in changes:
            after = () if new is None else groups_of(new)
            if old is not None:
                if groups_of(old) != after:
                    self._regroup(index, changes)
                    return
                continue
            for group in after:
                if (keys := joining.get(group)) is None:
                    joining[group] = [key]
                elif keys[-1] is not key:  # A row may name a group twice.
                    keys.append(key)
        if joining:
            with self.maps.get(index, EMPTY).mutate() as draft:
                for group, keys in joining.items():
                    draft[group] = with_keys(draft.get(group, ()), keys, index.longest_tuple)
                self.maps[index] = draft.finish()

    def _regroup(self, index: Index[Any, Any], changes: list[Change]) -> None:
        """The general case: rows also leave groups, and one row may move more than once."""
        groups_of = index.groups
        moves: dict[Any, dict[Any, bool]] = defaultdict(dict)  # By group and key: whether the row is in it now.
        for key, old, new in changes:
            before, after = () if old is None else groups_of(old), () if new is None else groups_of(new)
            if before != after:
                for group in before:
                    moves[group][key], self.shrunk_at[index] = False, self.index
                for group in after:
                    moves[group][key] = True
        with self.maps.get(index, EMPTY).mutate() as draft:
            for group, moved in moves.items():
                if members := after_moves(draft.get(group, ()), moved, index.longest_tuple):
                    draft[group] = members
                elif group in draft:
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
        if not deltas:
            return
        with self.maps.get(tally, EMPTY).mutate() as draft:
            for group, delta in deltas.items():
                if delta and (total := draft.get(group, 0) + delta):
                    draft[group] = total
                elif delta:
                    del draft[group]
            self.maps[tally] = draft.finish()
