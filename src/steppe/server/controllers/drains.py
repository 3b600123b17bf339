"""Empties draining nodes: ordinary jobs at the pace of their `migrate` blocks, then system jobs, then CSI plugins."""

from collections.abc import Iterable
from itertools import groupby

from steppe.model.alloc import Alloc, ClientStatus
from steppe.model.evaluation import Trigger
from steppe.model.job.policies import MigrateStrategy
from steppe.model.node import DrainStatus
from steppe.model.record import replace
from steppe.server.controllers.loop import Controller
from steppe.server.evals import wake_jobs
from steppe.server.nodes import end_drain
from steppe.server.volumes.hooks import is_releasing
from steppe.state.allocs import save_allocs
from steppe.state.queries import group_of, job_of
from steppe.state.snapshot import View
from steppe.state.tables import ALLOCS, ALLOCS_BY_NODE, DRAINING_NODES, NODES, SLOTS, SLOTS_BY_JOB
from steppe.state.transaction import Commit, Txn
from steppe.state.volumes import ATTACHMENTS


def _draining(view: View) -> Iterable[str]:
    return view.groups(DRAINING_NODES)


def _concerned(view: View, commit: Commit) -> Iterable[str]:
    return _draining(view) if any(table in commit.changes for table in (NODES, ALLOCS, SLOTS, ATTACHMENTS)) else ()


def _tend(tx: Txn, node_id: str) -> int | None:
    node = tx.get(NODES, node_id)
    if node is None or (drain := node.drain) is None:
        return None
    forced = drain.force_at_ns is not None and drain.force_at_ns <= tx.now_ns
    # An allocation that was only told to stop may still be writing, so the drain waits for its exit.
    present = [alloc for alloc in tx.find(ALLOCS_BY_NODE, node_id) if not alloc.ended]
    to_go = [alloc for alloc in present if not (drain.ignore_system_jobs and _is_system(tx, alloc))]
    workloads = [alloc for alloc in to_go if not _is_plugin(tx, alloc)]
    if ordinary := [alloc for alloc in workloads if not _is_system(tx, alloc)]:
        _migrate(tx, ordinary if forced else _due_to_move(tx, ordinary))
    elif workloads:
        _migrate(tx, workloads)
    elif not node.silent and is_releasing(tx, node_id, {alloc.id for alloc in present}):
        pass  # The plugins are needed until the last volume is unmounted and detached.
    elif to_go:
        _migrate(tx, to_go)
    else:
        tx.put(NODES, end_drain(tx, node, DrainStatus.COMPLETE))
        return None
    return None if forced else drain.force_at_ns


def _is_system(view: View, alloc: Alloc) -> bool:
    """A sysbatch job is not one here: like all batch work, it gets until the deadline."""
    return job_of(view, alloc.job).type == "system"


def _is_irreplaceable(view: View, alloc: Alloc) -> bool:
    """With `replace = false`, nothing may stand in for an allocation that is out of reach and may still run."""
    strategy = group_of(view, alloc).disconnect
    return alloc.status is ClientStatus.UNKNOWN and strategy is not None and not strategy.replace


def _is_plugin(view: View, alloc: Alloc) -> bool:
    return any(task.csi_plugin_config is not None for task in group_of(view, alloc).tasks)


def _migrate(tx: Txn, allocs: list[Alloc]) -> None:
    moving = [replace(a, migrate=True) for a in allocs if a.live and not a.migrate and not _is_irreplaceable(tx, a)]
    save_allocs(tx, moving)
    wake_jobs(tx, (alloc.job.key for alloc in moving), Trigger.NODE_DRAIN)


def _due_to_move(view: View, allocs: list[Alloc]) -> list[Alloc]:
    """Batch work gets until the deadline to finish. Canaries serve nobody yet, so they all move at once."""
    services = [a for a in allocs if a.live and not a.migrate and not job_of(view, a.job).is_batch]
    due = [alloc for alloc in services if alloc.canary]
    replicas = sorted((alloc for alloc in services if not alloc.canary), key=lambda a: (a.job.key, a.group, a.index))
    for _, found in groupby(replicas, key=lambda alloc: (alloc.job.key, alloc.group)):
        siblings = list(found)
        limit = (group_of(view, siblings[0]).migrate or MigrateStrategy()).max_parallel
        due += siblings[: max(limit - _in_transit(view, siblings[0]), 0)]
    return due


def _in_transit(view: View, sibling: Alloc) -> int:
    """The group's replicas that are down, on their way to another node, or there and yet to be judged."""
    total = 0
    for slot in view.find(SLOTS_BY_JOB, sibling.job.key):
        if slot.group != sibling.group:
            continue
        if not slot.current:
            total += slot.ending is not None
            continue
        alloc = view.need(ALLOCS, slot.current)
        total += alloc.migrate or (alloc.healthy is None and not view.count(DRAINING_NODES, alloc.node_id))
    return total


DRAINER = Controller("drain", _draining, _concerned, _tend)
