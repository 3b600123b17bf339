"""A task's templates: it starts once all are written, and they are kept up to date until it is dead."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from steppe.client.environment import TaskEnv
from steppe.client.events import StepError
from steppe.client.hooks import NodeContext, TaskContext, TaskHook
from steppe.client.reactions import ReactingExtension, ReactingHook, Reaction, run_script
from steppe.client.stores.reading import Reading
from steppe.client.templates.target import Outcome, Target
from steppe.errors import Invalid
from steppe.waiting import within

ENV = RENDERED = "templates"
FIRST_SCRIPTS = "first change scripts"
TELL_AFTER_S = 3.0
MAX_SHOWN = 3


class Templates(ReactingExtension):
    name = "templates"

    def __init__(self, client: NodeContext) -> None:
        super().__init__(client)
        # Off the event loop, so that a slow template holds up no heartbeat; and two, so that it holds up no others.
        self.threads = ThreadPoolExecutor(2, "templates")

    def task_hook(self, task: TaskContext) -> TaskHook | None:
        return _TemplateHook(self, task) if task.task.templates else None


class _TemplateHook(ReactingHook):
    def __init__(self, extension: Templates, task: TaskContext) -> None:
        super().__init__(extension, task)
        self._threads = extension.threads
        self._targets: list[Target] = []
        self._news = asyncio.Event()
        self._provided = False
        self._told = ""

    async def provide(self) -> None:
        if self._provided:
            return
        try:
            self._targets = self._targets or self._make_targets()
            while not all(target.written for target in self._targets):
                if errors := await self._render_when_due():
                    raise Invalid(errors[0])
        except Invalid as error:
            self._close()
            raise StepError("Setup Failure", f"Template failed: {error}", recoverable=False) from None
        self._export()
        self.task.mark_done(RENDERED)
        self._provided = True

    async def maintain(self) -> None:
        """A template that fails now leaves its file as it was, and the task running."""
        while self.task.task.secrets and not self.task.extra_facts:  # Adopted in an outage: its env is not whole yet.
            await asyncio.sleep(1)
        while True:
            if errors := await self._render_when_due():
                self._tell(f"Template failed, so its file stays as it was: {errors[0]}")

    async def while_running(self) -> None:
        await super().while_running()
        blocks = [block for block in self.task.task.templates if block.change_mode == "script"]
        scripts = [script for block in blocks if (script := block.change_script) and script.run_on_first_render]
        if scripts and not self.task.is_done(FIRST_SCRIPTS):
            for script in dict.fromkeys(scripts):
                await run_script(self.task, script)
            self.task.mark_done(FIRST_SCRIPTS)

    async def teardown(self) -> None:
        await super().teardown()
        self._close()

    def _close(self) -> None:
        for target in self._targets:
            target.subscriptions.close()
        self._targets = []

    def _make_targets(self) -> list[Target]:
        task = self.task
        host_env = task.env(host_paths=True)
        targets = [Target(task, block, host_env, self._news.set) for block in task.task.templates]
        if task.is_done(RENDERED):
            for target in targets:
                target.adopt()
        return targets

    async def _render_when_due(self) -> list[str]:
        """Returns the errors."""
        due = await self._await_due()
        work, env = [(target, target.begin()) for target in due], self._own_env()
        outcomes = await asyncio.get_running_loop().run_in_executor(self._threads, _render_all, work, env)
        for target, outcome in zip(due, outcomes, strict=True):
            block = target.block
            if outcome.changed and target.written:
                reason = f"Template with change_mode {block.change_mode} re-rendered"
                self.owe(Reaction(block.change_mode, reason, block.change_signal, block.change_script, block.splay_ns))
            target.finish(outcome)
        if self._provided:
            self._export()
        if any(outcome.reading.stuck for outcome in outcomes):
            self._tell_missing()
        elif any(outcome.changed for outcome in outcomes):
            self._told = ""
        return [outcome.error for outcome in outcomes if outcome.error]

    async def _await_due(self) -> list[Target]:
        loop = asyncio.get_running_loop()
        while True:
            self._news.clear()
            times_s = {target: due_s for target in self._targets if (due_s := target.due_s) is not None}
            if due := [target for target, due_s in times_s.items() if due_s <= loop.time()]:
                return due
            if times_s:
                await within(min(times_s.values()) - loop.time(), self._news)
            elif not await within(None if self._provided else TELL_AFTER_S, self._news):
                self._tell_missing()

    def _own_env(self) -> TaskEnv:
        """Without what the templates themselves add, or one could feed on its own output."""
        added = self.task.extra_env.pop(ENV, None)
        env = self.task.env()
        if added is not None:
            self.task.extra_env[ENV] = added
        return env

    def _export(self) -> None:
        self.task.extra_env[ENV] = {name: value for each in self._targets for name, value in each.variables.items()}

    def _tell_missing(self) -> None:
        missing = list(dict.fromkeys(what for target in self._targets for what in target.lacks))
        more = f"; and {len(missing) - MAX_SHOWN} more" if len(missing) > MAX_SHOWN else ""
        if missing:
            self._tell(f"Missing: {'; '.join(missing[:MAX_SHOWN])}{more}")

    def _tell(self, message: str) -> None:
        if message != self._told:
            self._told = message
            self.task.event("Template", message)


def _render_all(work: list[tuple[Target, Reading]], env: TaskEnv) -> list[Outcome]:
    return [target.render(reading, env) for target, reading in work]
