"""Whether an allocation is healthy, for its deployment or else for a drain."""

from collections.abc import Mapping
from typing import NamedTuple

from steppe.hcl.units import format_duration
from steppe.model.alloc import TaskPhase, TaskState
from steppe.model.job.group import TaskGroup
from steppe.model.job.job import Job
from steppe.model.job.policies import MigrateStrategy, UpdateStrategy
from steppe.model.job.task import Task
from steppe.model.record import Record

Policy = UpdateStrategy | MigrateStrategy


class Health(Record, frozen=True):
    """A verdict is given once for each deployment."""

    deployment_id: str
    since_ns: int
    healthy: bool | None = None


class Finding(NamedTuple):
    healthy: bool | None
    reason: str = ""
    look_again_ns: int = 0


def policy_for(job: Job, group: TaskGroup, deployment_id: str) -> Policy | None:
    """None when the client does not judge."""
    if deployment_id:
        return None if group.update is None or group.update.health_check == "manual" else group.update
    return (group.migrate or MigrateStrategy()) if job.type == "service" else None


def examine(
    policy: Policy,
    group: TaskGroup,
    states: Mapping[str, TaskState],
    *,
    since_ns: int,
    checks_passing_since_ns: int | None,
    now_ns: int,
) -> Finding:
    """`checks_passing_since_ns` is None while a check fails."""
    tasks = [(task, states[task.name]) for task in group.tasks if not _is_poststop(task)]
    for task, state in tasks:
        if state.failed:
            return Finding(False, "Unhealthy because of failed task")
        if state.phase is TaskPhase.DEAD and _must_last(task):
            return Finding(False, "Unhealthy because of dead task")
    deadline_ns = since_ns + policy.healthy_deadline_ns
    checks_ns = checks_passing_since_ns if policy.health_check == "checks" else 0
    running = all(state.phase is not TaskPhase.PENDING for _, state in tasks)
    next_ns = deadline_ns
    if running and checks_ns is not None:
        steady_ns = max(since_ns, checks_ns, *(state.started_ns for _, state in tasks))
        next_ns = steady_ns + policy.min_healthy_time_ns
        if next_ns <= min(now_ns, deadline_ns):
            return Finding(True)
    if now_ns < deadline_ns:
        return Finding(None, look_again_ns=min(next_ns, deadline_ns))
    what = "Checks not passing" if running and checks_ns is None else "Task not running"
    steady, deadline = format_duration(policy.min_healthy_time_ns), format_duration(policy.healthy_deadline_ns)
    return Finding(False, f"{what} for min_healthy_time of {steady} by healthy_deadline of {deadline}")


def _is_poststop(task: Task) -> bool:
    return task.lifecycle is not None and task.lifecycle.hook == "poststop"


def _must_last(task: Task) -> bool:
    return task.lifecycle is None or task.lifecycle.sidecar
