"""One task: its hooks, its runs under a driver, and its restarts."""

from __future__ import annotations

import asyncio
import logging
import random
import time
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING

from steppe.client import events, launch, restarts
from steppe.client.drivers.base import Device, Driver, ExitResult, Mount, StartError, TaskHandle
from steppe.client.drivers.signals import signal_number
from steppe.client.environment import TaskEnv
from steppe.client.events import StepError
from steppe.client.hooks import TaskHook
from steppe.client.restarts import Budget, Cause
from steppe.client.waiting import Background, Changes, tolerate
from steppe.errors import Conflict, Invalid, SteppeError
from steppe.model.alloc import TaskEvent, TaskPhase, TaskState
from steppe.model.job.task import Task
from steppe.model.record import SECOND_NS, Record, replace
from steppe.waiting import first_of, within

if TYPE_CHECKING:
    from steppe.client.alloc_runner import AllocRunner

log = logging.getLogger(__name__)

TASKS = "tasks"
DRIVER_RETRY_S = 2.0


class StoredTask(Record, frozen=True):
    state: TaskState = TaskState()
    budget: Budget = Budget()
    launch_id: str = ""  # Stored before the driver hears of it, so that a crash in between loses no process.
    launching: bool = False  # That launch may have begun, and its handle is not known yet.
    handle: TaskHandle | None = None
    not_before_ns: int = 0  # The end of a restart's delay.
    restart_asked: bool | None = None  # Whether the restart that is under way counts as a failure.
    ending: bool = False  # It will not run again.
    done: tuple[str, ...] = ()


class TaskRunner:
    def __init__(self, owner: AllocRunner, name: str, stored: StoredTask | None) -> None:
        self.owner, self.name, self.folder = owner, name, owner.folder.task(name)
        self.key = f"{owner.alloc.id}/{name}"
        self.extra_env: dict[str, Mapping[str, str]] = {}
        self.extra_facts: dict[str, str] = {}
        self.mounts: dict[str, tuple[Mount, ...]] = {}
        self.devices: dict[str, tuple[Device, ...]] = {}
        self.secrets_unread, self.env_changes = False, Changes()
        self.stored = stored or StoredTask(
            TaskState(events=(events.event("Received", "Task received by client"),)), Budget(time.time_ns())
        )
        self.had_turn = False  # Its lifecycle has let it start, so that a plain restart does not wait again.
        self.seen_alive = not owner.restored  # If not, the servers may have replaced it while the agent was away.
        self._hooks: list[TaskHook] = []
        self._prepared: set[TaskHook] = set()
        self._background = Background()
        self._interrupt = asyncio.Event()
        if self.stored.ending or self.stored.restart_asked is not None:
            self._interrupt.set()

    @property
    def task(self) -> Task:
        return next(task for task in self.owner.group.tasks if task.name == self.name)

    @property
    def driver(self) -> Driver:
        return self.owner.client.drivers.get(self.task.driver)

    @property
    def state(self) -> TaskState:
        return self.stored.state

    @property
    def handle(self) -> TaskHandle | None:
        return self.stored.handle

    @property
    def dead(self) -> bool:
        return self.state.phase is TaskPhase.DEAD

    @property
    def up(self) -> bool:
        return self.handle is not None and not self._interrupt.is_set()

    def env(self, *, host_paths: bool = False) -> TaskEnv:
        return launch.task_env(self, host_paths=host_paths)

    def event(self, kind: str, message: str, details: Mapping[str, str] | None = None) -> None:
        self.emit(events.event(kind, message, details))

    def waiting_for(self, what: str) -> None:
        message = f"Waiting for {what}"
        if self.state.events[-1].message != message:
            self.event(events.WAITING, message)

    def emit(self, event: TaskEvent) -> None:
        log.debug("%s: %s: %s", self.key, event.type, event.message)
        kept = (*self.state.events[1 - events.MAX_EVENTS :], event)
        self._change_state(events=kept, failed=self.state.failed or event.fails_task)

    def is_done(self, step: str) -> bool:
        return step in self.stored.done

    def mark_done(self, step: str) -> None:
        if not self.is_done(step):
            self._change(done=(*self.stored.done, step))

    def restart(self, reason: str, *, failure: bool = False) -> None:
        if self.up:
            self.event("Restart Signaled", reason, {"restart_reason": reason})
            self._interrupt.set()
            self._change(restart_asked=failure)

    def kill(self, reason: str, *, failure: bool = True) -> None:
        self.end(events.event("Killing", reason, {"kill_reason": reason}, fails=failure))

    def end(self, why: TaskEvent | None) -> None:
        if not self.stored.ending:
            if why is not None:
                self.emit(why)
            self._interrupt.set()
            self._change(ending=True)

    def revive(self) -> None:
        """Makes a task that has finished pending again. Its owner then runs it."""
        self._interrupt.clear()
        self._change(ending=False, state=replace(self.state, phase=TaskPhase.PENDING, finished_ns=0))
        self._count_restart(0, "")

    async def signal(self, name: str, reason: str = "") -> None:
        signal_number(name)
        if self.handle is None:
            raise Conflict(f'Task not running: "{self.name}"')
        await self.driver.signal(self.handle, name)
        text = f"Task being sent signal {name}" + (f": {reason}" if reason else "")
        self.event("Signaling", text, {"task_signal": name, "task_signal_reason": reason})

    async def updated(self) -> None:
        for hook in self._hooks:
            if hook in self._prepared:
                await tolerate(f"{self.key}: updating {type(hook).__name__}", hook.updated())

    async def run(self) -> None:
        """Returns when the task is dead. If it is cancelled, the task keeps running."""
        self._hooks, self._prepared = self.owner.client.task_hooks(self), set()
        async with self._background.scope():
            await self._recover()
            while self.handle is not None or not self.stored.ending:
                if (cause := await self._run_once()) is not None and not self.stored.ending:
                    self._judge(cause)
                await self._forget_launch()
        for hook in reversed(self._hooks):
            await tolerate(f"{self.key}: tearing down {type(hook).__name__}", hook.teardown())
        self._prepared.clear()
        self._change_state(phase=TaskPhase.DEAD, finished_ns=time.time_ns())

    async def _recover(self) -> None:
        """Takes up what an earlier run of the agent left."""
        while self.stored.launch_id:
            try:
                if self.handle is not None:
                    await self.driver.adopt(self.handle)
                elif self.stored.launching and (found := await self.driver.find(self.stored.launch_id)):
                    self._started(found)
                    await self.driver.adopt(found)
                else:
                    await self._forget_launch()
            except (SteppeError, OSError) as error:
                await self._await_driver(error)
            else:
                return

    async def _await_driver(self, error: Exception) -> None:
        """A task that the driver cannot reach may still be running, so it never counts as ended."""
        self.waiting_for(f"the driver, which has failed: {error}")
        await asyncio.sleep(DRIVER_RETRY_S)

    async def _run_once(self) -> Cause | None:
        """Ends without an `await` after it records an exit, so that the exit and its verdict are stored together."""
        adopted = self.handle is not None
        if not adopted:
            try:
                await first_of(self._start(), self._interrupt.wait())
            except Exception as error:
                return self._failed_to_start(error)
        if (handle := self.handle) is None:
            return None
        beside = Background()
        async with beside.scope():
            beside.start(f"{self.key}: its hooks", lambda: self._accompany(beside, adopted))
            beside.start(f"{self.key}: stopping it", lambda: self._stop_when_asked(handle))
            result = await self._wait(handle)
        for hook in reversed(self._hooks):
            await tolerate(f"{self.key}: {type(hook).__name__} after an exit", hook.exited())
        return self._exited(result)

    async def _start(self) -> None:
        delay_ns = min(self.stored.not_before_ns - time.time_ns(), self._longest_delay_ns())
        if delay_ns > 0:
            await asyncio.sleep(delay_ns / SECOND_NS)
        await self.owner.await_turn(self)
        await self._prepare()
        await self.owner.await_lease(self)
        try:
            plan = launch.build_launch(self, str(uuid.uuid4()))
        except Invalid as error:
            raise StepError("Failed Validation", str(error), recoverable=False) from None
        self._change(launch_id=plan.id, launching=True)
        await self.owner.client.state.flush()
        try:
            handle = await self.driver.start(plan, self._progress)
        except StartError as error:
            raise StepError("Driver Failure", str(error), recoverable=error.recoverable) from None
        self.seen_alive = True
        self._started(handle)

    def _longest_delay_ns(self) -> int:
        """A bound that holds even if the clock was set back."""
        policy = self.task.restart_policy
        return max(policy.interval_ns, 2 * policy.delay_ns)

    async def _prepare(self) -> None:
        for hook in self._hooks:
            await hook.prepare()
            if hook not in self._prepared:
                self._prepared.add(hook)
                self._background.start(f"{self.key}: {type(hook).__name__}", hook.run)

    def _progress(self, message: str, details: Mapping[str, str]) -> None:
        self.event("Driver", message, {**details, "driver_message": message})

    def _started(self, handle: TaskHandle) -> None:
        self._change(handle=handle, launching=False)
        self._change_state(phase=TaskPhase.RUNNING, started_ns=time.time_ns())
        self.event("Started", "Task started by client")

    def _failed_to_start(self, error: Exception) -> Cause:
        if not isinstance(error, SteppeError | OSError):
            log.error("%s could not be started", self.key, exc_info=error)
        self.emit(events.failure(error.kind if isinstance(error, StepError) else events.SETUP_FAILURE, str(error)))
        recoverable = error.recoverable if isinstance(error, StartError) else isinstance(error, OSError)
        return Cause.FAILED if recoverable else Cause.UNRECOVERABLE

    async def _accompany(self, beside: Background, adopted: bool) -> None:
        if adopted:
            self.had_turn = True
            await self.owner.await_setup()
            while not await self._prepare_adopted():
                await asyncio.sleep(DRIVER_RETRY_S)
        for hook in self._hooks:
            beside.start(f"{self.key}: {type(hook).__name__}", hook.while_running)

    async def _prepare_adopted(self) -> bool:
        """A hook's failure is no reason to stop a task that runs."""
        try:
            await self._prepare()
        except (SteppeError, OSError) as error:
            self.waiting_for(f"its setup to be restored, which has failed: {error}")
            return False
        return True

    async def _wait(self, handle: TaskHandle) -> ExitResult:
        while True:
            try:
                return await self.driver.wait(handle)
            except (SteppeError, OSError) as error:
                await self._await_driver(error)

    async def _stop_when_asked(self, handle: TaskHandle) -> None:
        await self._interrupt.wait()
        for hook in reversed(self._hooks):
            await tolerate(f"{self.key}: {type(hook).__name__} before a stop", hook.stopping())
        if self.task.shutdown_delay_ns > 0 and not self.owner.hurried.is_set():
            self.emit(events.shutdown_delay(self.task.shutdown_delay_ns))
            await within(self.task.shutdown_delay_ns / SECOND_NS, self.owner.hurried)
        timeout_ns = min(self.task.kill_timeout_ns, self.owner.client.config.client.max_kill_timeout_ns)
        if self.stored.ending:
            self.emit(events.killing(timeout_ns))
        while True:
            try:
                return await self.driver.stop(handle, self.task.kill_signal, timeout_ns / SECOND_NS)
            except (SteppeError, OSError) as error:
                await self._await_driver(error)

    def _exited(self, result: ExitResult) -> Cause:
        asked = self.stored.restart_asked
        if not result.unknown and (result.finished_at_ns >= self.owner.born_ns or not self.owner.alloc.volumes):
            self.seen_alive = True
        self.emit(events.terminated(result))
        self._change(handle=None, restart_asked=None)
        if self.stored.ending:
            self.event("Killed", "Task successfully killed")
        elif result.lease_expired:
            self.kill(events.LEASE_LOST)
        else:
            self._interrupt.clear()
        if asked is not None:
            return Cause.FAILED if asked else Cause.ASKED
        return Cause.FINISHED if result.successful else Cause.FAILED

    def _judge(self, cause: Cause) -> None:
        verdict = restarts.judge(
            self.task.restart_policy,
            self.stored.budget,
            cause,
            may_finish=restarts.runs_to_completion(self.owner.job, self.task),
            now_ns=time.time_ns(),
            luck=random.random(),
        )
        self._change(budget=verdict.budget)
        if verdict.delay_ns is not None:
            self._count_restart(verdict.delay_ns, verdict.reason)
        elif verdict.failed:
            self.end(events.event("Not Restarting", verdict.reason, {"restart_reason": verdict.reason}, fails=True))
        else:
            self.end(None)

    def _count_restart(self, delay_ns: int, reason: str) -> None:
        now_ns = time.time_ns()
        self._change(not_before_ns=now_ns + delay_ns)
        self._change_state(phase=TaskPhase.PENDING, restarts=self.state.restarts + 1, last_restart_ns=now_ns)
        self.emit(events.restarting(delay_ns, reason))

    async def _forget_launch(self) -> None:
        """The driver keeps an exit status until it is safe in our own state."""
        if launch_id := self.stored.launch_id:
            while self.stored.launching:  # A start that failed or was cut short may have left a process.
                try:
                    await self.driver.destroy(launch_id)
                    self._change(launching=False, launch_id="")
                    return
                except (SteppeError, OSError) as error:
                    await self._await_driver(error)
            await self.owner.client.flush_briefly()
            await tolerate(f"{self.key}: removing its last run", self.driver.destroy(launch_id))
            self._change(launch_id="")

    def _change_state(self, **changes: object) -> None:
        self._change(state=replace(self.state, **changes))

    def _change(self, **changes: object) -> None:
        shown = self.stored.state
        self.stored = replace(self.stored, **changes)
        self.owner.client.state.put(TASKS, self.key, self.stored)
        self.owner.changed(report=self.stored.state is not shown)
