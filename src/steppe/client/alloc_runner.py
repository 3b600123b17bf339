"""One allocation: its hooks, the order of its tasks, its health, and what the node reports of it."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from steppe.client import events, health, launch, lifecycle
from steppe.client.drivers.base import AllocNetwork
from steppe.client.environment import TaskEnv
from steppe.client.folders import AllocFolder
from steppe.client.health import Health
from steppe.client.hooks import AllocHook
from steppe.client.task_runner import StoredTask, TaskRunner
from steppe.client.waiting import Background, Changes, tolerate
from steppe.errors import Conflict, SteppeError
from steppe.model.alloc import Alloc, ClientStatus, NetworkStatus, Report, TaskEvent, TaskPhase, TaskState
from steppe.model.job.group import TaskGroup
from steppe.model.job.job import Job
from steppe.model.record import SECOND_NS, Record, replace
from steppe.waiting import first_of, within

if TYPE_CHECKING:
    from steppe.client.client import Client

log = logging.getLogger(__name__)

ALLOCS = "allocs"
SETUP_RETRY_S = 5.0
DESCRIPTIONS = {
    ClientStatus.PENDING: "No tasks have started",
    ClientStatus.RUNNING: "Tasks are running",
    ClientStatus.COMPLETE: "All tasks have completed",
    ClientStatus.FAILED: "Failed tasks",
}


class StoredAlloc(Record, frozen=True):
    alloc: Alloc
    health: Health
    network: AllocNetwork | None = None
    begun: bool = False  # Nothing holds it back any more, and it counts against the node.
    set_up_ns: int = 0
    abandoned: bool = False  # The servers no longer list it.
    exited_ns: int = 0
    settled: bool = False  # The servers have acknowledged its end.
    ended_by_itself: bool = False


class AllocRunner:
    def __init__(
        self, client: Client, stored: StoredAlloc, job: Job, stored_tasks: Mapping[str, StoredTask] | None = None
    ) -> None:
        """`stored_tasks`, by key, is given when an earlier run of the agent received the allocation."""
        self.client, self.stored, self.alloc, self.job = client, stored, stored.alloc, job
        self.restored, self.born_ns = stored_tasks is not None, time.time_ns()
        self.folder, self.network = AllocFolder(client.alloc_dir / self.alloc.id), stored.network
        self.hurried = asyncio.Event()  # Shutdown delays are skipped.
        self.changes = Changes()
        self.tasks = {
            task.name: TaskRunner(self, task.name, (stored_tasks or {}).get(f"{self.alloc.id}/{task.name}"))
            for task in self.group.tasks
        }
        self._hooks: list[AllocHook] = []
        self._background = Background()
        self._is_set_up = self._ending = self._update_pending = False
        # An earlier agent's results are gone, so checks get the time to fail again.
        has_checks = any(service.checks for service in self.group.all_services())
        self._checks_passing_since_ns: int | None = self.born_ns if has_checks else 0
        self._note_orders()

    @property
    def group(self) -> TaskGroup:
        return next(group for group in self.job.task_groups if group.name == self.alloc.group)

    @property
    def exited(self) -> bool:
        return self.stored.exited_ns != 0

    @property
    def set_up_ns(self) -> int:
        return self.stored.set_up_ns

    @property
    def told_to_stop(self) -> bool:
        return self.stored.abandoned or not self.alloc.live

    @property
    def states(self) -> dict[str, TaskState]:
        return {name: task.state for name, task in self.tasks.items()}

    @property
    def checks_passing(self) -> bool:
        return self._checks_passing_since_ns is not None

    def env(self) -> TaskEnv:
        return launch.alloc_env(self)

    def event(self, kind: str, message: str) -> None:
        for task in self._unfinished():
            task.event(kind, message)

    def waiting_for(self, what: str) -> None:
        for task in self._unfinished():
            task.waiting_for(what)

    def set_checks_passing(self, passing: bool) -> None:
        if passing != self.checks_passing:
            self._checks_passing_since_ns = time.time_ns() if passing else None
            self.changes.announce()

    def update(self, alloc: Alloc, job: Job) -> None:
        if self.exited or not alloc.live:  # Its tasks stay those of the version that ran.
            alloc, job = replace(alloc, job=self.alloc.job), self.job
        self.alloc, self.job, self._update_pending = alloc, job, alloc.live
        if alloc.deployment_id != self.stored.health.deployment_id and alloc.live:
            self.save(health=Health(alloc.deployment_id, time.time_ns()))
        self._note_orders()
        self.save(alloc=alloc, abandoned=False)
        self.changed(report=True)

    def abandon(self) -> None:
        self.save(abandoned=True)
        self._note_orders()
        self.changed(report=False)

    def restart(self, reason: str, *, all_tasks: bool = False, failure: bool = False) -> None:
        """Restarts the tasks that run. With `all_tasks`, the whole lifecycle begins again."""
        if self._ending or self.told_to_stop or not any(task.up for task in self.tasks.values()):
            raise Conflict(f"Task not running: allocation {self.alloc.id[:8]} has no task to restart")
        for task in self.tasks.values():
            if all_tasks and lifecycle.stage(task.task) != lifecycle.POSTSTOP:
                task.had_turn = False
                if task.dead:
                    task.revive()
                    self._launch(task)
            task.restart(reason, failure=failure)

    def report(self) -> Report:
        states = self.states
        if self.exited:
            status = ClientStatus.FAILED if any(state.failed for state in states.values()) else ClientStatus.COMPLETE
        elif any(state.phase is TaskPhase.RUNNING for state in states.values()):
            status = ClientStatus.RUNNING
        else:  # It is not reported as ended while a hook still holds something, or a poststop task is due.
            winding_down = self._ending or not self._unfinished()
            started = any(state.started_ns for state in states.values())
            status = ClientStatus.RUNNING if winding_down and started else ClientStatus.PENDING
        network = NetworkStatus(self.network.interface, self.network.address) if self.network else None
        verdict = self.stored.health
        return Report(
            self.alloc.id,
            status,
            DESCRIPTIONS[status],
            states,
            verdict.deployment_id,
            verdict.healthy,
            network,
            self.stored.ended_by_itself,
        )

    def save(self, **changes: object) -> None:
        self.stored = replace(self.stored, **changes)
        self.client.state.put(ALLOCS, self.alloc.id, self.stored)

    def changed(self, *, report: bool) -> None:
        self.changes.announce()
        if report:
            self.client.session.alloc_changed(self.alloc.id)

    async def await_setup(self) -> None:
        await self.changes.until(lambda: self._is_set_up)

    async def await_turn(self, task: TaskRunner) -> None:
        """Returns when `task` may be prepared and started."""
        if lifecycle.stage(task.task) == lifecycle.POSTSTOP:  # Until then, it would wrongly say that it lacks a server.
            await self.changes.until(lambda: self._has_turn(task))
        if not task.seen_alive and (self.alloc.volumes or not self.job.is_system) and not self.client.has_orders:
            task.waiting_for("a server to confirm that this allocation is still wanted")
            await self.client.changes.until(lambda: self.client.has_orders)
        await self.changes.until(lambda: self._has_turn(task))
        task.had_turn = True

    async def await_lease(self, task: TaskRunner) -> None:
        if launch.stop_after_ns(self.group) is not None and not self.client.has_lease:
            task.waiting_for("a server, since the group sets stop_on_client_after")
            await self.client.changes.until(lambda: self.client.has_lease)

    async def run(self) -> None:
        """Returns when the allocation has exited. If it is cancelled, the tasks keep running."""
        self._hooks = self.client.alloc_hooks(self)
        async with self._background.scope():
            for task in self._unfinished():
                self._launch(task)
            self._background.start(f"{self.alloc.id}: judging its health", self._watch_health)
            self._background.start(f"{self.alloc.id}: updating it", self._apply_updates)
            await first_of(self._set_up_and_stay(), self.changes.until(self._must_end))
            await self._end_tasks()
            await self._finish_poststop()
        self._review_health()
        for hook in reversed(self._hooks):
            await tolerate(f"{self.alloc.id}: tearing down {type(hook).__name__}", hook.teardown())
        self.save(exited_ns=time.time_ns())
        self.changed(report=True)

    def _launch(self, task: TaskRunner) -> None:
        self._background.start(task.key, task.run)

    def _unfinished(self) -> list[TaskRunner]:
        return [task for task in self.tasks.values() if not task.dead]

    def _note_orders(self) -> None:
        if self.told_to_stop and (self.alloc.no_shutdown_delay or self._is_disowned()):
            self.hurried.set()

    def _is_disowned(self) -> bool:
        """Whether the servers count it as ended already, so that its volumes may have passed on."""
        return self.stored.abandoned or self.alloc.status is ClientStatus.LOST

    def _has_turn(self, task: TaskRunner) -> bool:
        poststop = lifecycle.stage(task.task) == lifecycle.POSTSTOP
        if not self._is_set_up or (self._skips_poststop() if poststop else self._ending or self.told_to_stop):
            return False
        up = {name for name, other in self.tasks.items() if other.up}
        return task.had_turn or lifecycle.has_turn(task.task, self.group, self.states, up)

    def _must_end(self) -> bool:
        # A group with no main task has a reason to end from the start. Its poststop tasks still need the setup.
        begun = self.set_up_ns != 0 or any(task.dead for task in self.tasks.values())
        return self.told_to_stop or (begun and lifecycle.reason_to_end(self.group, self.states) is not None)

    def _skips_poststop(self) -> bool:
        return not self.set_up_ns or self.stored.abandoned or (self._is_disowned() and bool(self.alloc.volumes))

    async def _set_up_and_stay(self) -> None:
        if not self._must_end():
            await self._set_up()
        await asyncio.Event().wait()

    async def _set_up(self) -> None:
        if not self.stored.begun:
            await self.client.await_room(self)
            self.save(begun=True)
        while (error := await self._try_hooks()) is not None:
            if not any(task.stored.launch_id for task in self.tasks.values()):
                self._ending = True
                for task in self._unfinished():
                    task.end(events.failure(events.SETUP_FAILURE, f"failed to setup alloc: {error}", fails=True))
                return
            self.waiting_for(f"its setup to be restored, which has failed: {error}")
            await asyncio.sleep(SETUP_RETRY_S)
        self._is_set_up = True
        self.save(set_up_ns=self.set_up_ns or time.time_ns(), network=self.network)
        for hook in self._hooks:
            self._background.start(f"{self.alloc.id}: {type(hook).__name__}", hook.run)
        self.changed(report=False)

    async def _try_hooks(self) -> Exception | None:
        try:
            for hook in self._hooks:
                await hook.setup()
        except (SteppeError, OSError) as error:
            return error
        except Exception as error:
            log.exception("%s could not be set up", self.alloc.id)
            return error
        return None

    async def _apply_updates(self) -> None:
        while True:
            await self.changes.until(lambda: self._update_pending and self._is_set_up)
            self._update_pending = False
            for hook in self._hooks:
                await tolerate(f"{self.alloc.id}: updating {type(hook).__name__}", hook.updated())
            for task in self._unfinished():
                await task.updated()

    async def _end_tasks(self) -> None:
        self._ending = True
        why = None if self.told_to_stop else lifecycle.reason_to_end(self.group, self.states)
        if why is not None:
            self.save(ended_by_itself=True)
        for hook in reversed(self._hooks):
            await tolerate(f"{self.alloc.id}: {type(hook).__name__} before a stop", hook.stopping())
        waves = [[self.tasks[name] for name in wave] for wave in lifecycle.stopping_order(self.group)]
        for task in (task for wave in waves for task in wave if not task.handle):
            task.end(why or events.event("Killed", "Task stopped while it was not running"))
        await self._delay_shutdown([task for wave in waves for task in wave if task.up])
        for wave in waves:
            await self._end_together(wave, why)

    async def _delay_shutdown(self, running: list[TaskRunner]) -> None:
        if running and (delay_ns := self.group.shutdown_delay_ns) and not self.hurried.is_set():
            for task in running:
                task.emit(events.shutdown_delay(delay_ns))
            await within(delay_ns / SECOND_NS, self.hurried)

    async def _end_together(self, tasks: list[TaskRunner], why: TaskEvent | None) -> None:
        for task in tasks:
            task.end(why and replace(why, time_ns=time.time_ns()))
        await self.changes.until(lambda: all(task.dead for task in tasks))

    async def _finish_poststop(self) -> None:
        async def let_them_run() -> None:
            if not self._is_set_up:  # The agent has restarted since.
                await self._set_up()
            await self.changes.until(lambda: not self._unfinished())

        if self._unfinished() and not self._skips_poststop():
            await first_of(let_them_run(), self.changes.until(self._skips_poststop))
        await self._end_together(self._unfinished(), None)

    async def _watch_health(self) -> None:
        while True:
            if look_again_ns := self._review_health():
                await first_of(self.changes.next(), asyncio.sleep((look_again_ns - time.time_ns()) / SECOND_NS))
            else:
                await self.changes.until(self._health_policy)

    def _health_policy(self) -> health.Policy | None:
        """None while there is nothing to judge."""
        if self.stored.health.healthy is not None or self.told_to_stop:
            return None
        return health.policy_for(self.job, self.group, self.stored.health.deployment_id)

    def _review_health(self) -> int:
        """Returns when to look again, or 0."""
        if (policy := self._health_policy()) is None:
            return 0
        finding = health.examine(
            policy,
            self.group,
            self.states,
            since_ns=self.stored.health.since_ns,
            checks_passing_since_ns=self._checks_passing_since_ns,
            now_ns=time.time_ns(),
        )
        if finding.healthy is not None:
            self.save(health=replace(self.stored.health, healthy=finding.healthy))
            if not finding.healthy and self.stored.health.deployment_id:
                self.event("Alloc Unhealthy", finding.reason)
            self.changed(report=True)
        return finding.look_again_ns
