"""The order in which the tasks of a group start and stop."""

from collections.abc import Collection, Mapping

from steppe.client import events
from steppe.model.alloc import TaskEvent, TaskPhase, TaskState
from steppe.model.job.group import TaskGroup
from steppe.model.job.task import Task

PRESTART, MAIN, POSTSTART, POSTSTOP = "prestart", "main", "poststart", "poststop"


def stage(task: Task) -> str:
    return MAIN if task.lifecycle is None else task.lifecycle.hook


def is_sidecar(task: Task) -> bool:
    return task.lifecycle is not None and task.lifecycle.sidecar and stage(task) != POSTSTOP


def has_turn(task: Task, group: TaskGroup, states: Mapping[str, TaskState], up: Collection[str]) -> bool:
    """`up` names the tasks that run, and are not being stopped or restarted."""

    def finished(other: Task) -> bool:
        return states[other.name].phase is TaskPhase.DEAD and not states[other.name].failed

    def of(name: str) -> list[Task]:
        return [other for other in group.tasks if stage(other) == name]

    if stage(task) == MAIN:
        return all(other.name in up if is_sidecar(other) else finished(other) for other in of(PRESTART))
    if stage(task) == POSTSTART:
        return all(other.name in up or finished(other) for other in of(MAIN))
    if stage(task) == POSTSTOP:
        return all(states[other.name].phase is TaskPhase.DEAD for other in group.tasks if stage(other) != POSTSTOP)
    return True


def reason_to_end(group: TaskGroup, states: Mapping[str, TaskState]) -> TaskEvent | None:
    """Why the tasks that are left, poststop ones aside, must now be stopped."""
    tasks = [task for task in group.tasks if stage(task) != POSTSTOP]
    dead = {task.name for task in tasks if states[task.name].phase is TaskPhase.DEAD}
    for task in tasks:
        if task.name in dead and states[task.name].failed:
            text = f'Task\'s sibling "{task.name}" failed'
            return events.event("Sibling Task Failed", text, {"failed_sibling": task.name})
    if any(task.leader and task.name in dead for task in tasks):
        return events.event("Leader Task Dead", "Leader Task in Group dead")
    if all(task.name in dead or is_sidecar(task) for task in tasks):
        return events.event("Main Tasks Dead", "Main tasks in the group died")
    return None


def stopping_order(group: TaskGroup) -> list[list[str]]:
    """The leader first, and sidecars last, so that they serve the others to the end."""
    waves: list[list[str]] = [[], [], []]
    for task in group.tasks:
        if stage(task) != POSTSTOP:
            waves[0 if task.leader else 2 if is_sidecar(task) else 1].append(task.name)
    return waves
