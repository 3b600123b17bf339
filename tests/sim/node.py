"""A simulated machine: the real session and protocol, with allocations that only pretend to run."""

import asyncio
import random

from steppe.client.link import ServerLink
from steppe.client.session import Session
from steppe.errors import Unavailable
from steppe.model.alloc import ENDED, ClientStatus, Report, TaskPhase, TaskState
from steppe.model.record import SECOND_NS
from steppe.rpc.nodes import Holdings, ref_of


class SimLink(ServerLink):
    def __init__(self, cluster):
        super().__init__(["server"])
        self._cluster, self.cut, self._dialled = cluster, False, None

    async def dial(self, address):
        await self._cluster.server_up.wait()
        await self._uncut()
        if self._cluster.server is None:
            raise Unavailable("no server")
        self._dialled = await self._cluster.server.clients.dial_in_memory(self.router)
        return self._dialled

    async def _uncut(self):
        while self.cut:
            self.mended = asyncio.Event()
            await self.mended.wait()

    def set_cut(self, cut):
        self.cut = cut
        if cut and self._dialled is not None:
            self._dialled.close()
        elif not cut and hasattr(self, "mended"):
            self.mended.set()


class Run:
    """One allocation on its node. A group's `meta` sets how it behaves, in seconds:

    `start_s`, `exit_s` (after being told to stop), `run_s` (until a batch completes), and `crash_s` (until it fails).
    With `sick` set, it runs but never becomes healthy.
    """

    def __init__(self, node, alloc):
        self.node, self.alloc = node, alloc
        self.status, self.started_ns = ClientStatus.PENDING, 0
        self.health, self._by_itself = ("", None), False
        self._news, self._ending = asyncio.Event(), None
        self.task = asyncio.get_running_loop().create_task(self._live())

    @property
    def job(self):
        return self.node.jobs[self.alloc.job]

    @property
    def group(self):
        return self.job.group(self.alloc.group)

    def update(self, alloc):
        self.alloc = alloc
        self._news.set()

    def end(self, status):
        self._by_itself = self._by_itself or self._wanted
        self._ending = self._ending or status
        self._news.set()

    def report(self):
        phase = {ClientStatus.PENDING: TaskPhase.PENDING, ClientStatus.RUNNING: TaskPhase.RUNNING}
        tasks = {"t": TaskState(phase.get(self.status, TaskPhase.DEAD), started_ns=self.started_ns)}
        return Report(self.alloc.id, self.status, "", tasks, *self.health, ended_by_itself=self._by_itself)

    def _seconds(self, key, default):
        return float(self.group.meta.get(key, default))

    @property
    def _wanted(self):
        return self.alloc.live and self._ending is None

    async def _live(self):
        try:
            starting = asyncio.ensure_future(self._start())
            starting.add_done_callback(lambda _: self._news.set())
            while self._wanted and not starting.done():
                self._news.clear()
                await self._news.wait()
            if starting.done() and self._wanted:
                starting.result()
                await self._run()
        finally:
            starting.cancel()
        await self.node.release(self)
        self._set(self._ending or ClientStatus.COMPLETE)

    async def _start(self):
        for other in list(self.node.runs.values()):  # Told to stop is not stopped.
            if not other.alloc.live and not other.task.done():
                await asyncio.wait([other.task])
        await self.node.prepare(self)
        await asyncio.sleep(self._seconds("start_s", 0.2))

    async def _run(self):
        loop = asyncio.get_running_loop()
        self.started_ns = self.node.cluster.now_ns()
        self._set(ClientStatus.RUNNING)
        self.node.cluster.starts.append(self.alloc)
        ends = [(self._seconds("crash_s", "inf"), ClientStatus.FAILED)]
        ends += [(self._seconds("run_s", 5), ClientStatus.COMPLETE)] if self.job.is_batch else []
        timers = [loop.call_later(after_s, self.end, status) for after_s, status in ends if after_s < float("inf")]
        judged = None
        while self._wanted:
            if judged != self.alloc.deployment_id:
                judged = self.alloc.deployment_id
                timers += self._judge_later(loop, judged)
            self._news.clear()
            await self._news.wait()
        for timer in timers:
            timer.cancel()
        if self._ending is None:
            await asyncio.sleep(self._seconds("exit_s", 0.2))

    def _judge_later(self, loop, deployment_id):
        rules = self.group.update if deployment_id else self.group.migrate
        if rules is None:
            return []
        healthy = "sick" not in self.group.meta
        after_ns = rules.min_healthy_time_ns if healthy else rules.healthy_deadline_ns
        return [loop.call_later(after_ns / SECOND_NS, self._judge, deployment_id, healthy)]

    def _judge(self, deployment_id, healthy):
        if deployment_id == self.alloc.deployment_id:
            self.health = (deployment_id, healthy)
            self.node.session.alloc_changed(self.alloc.id)

    def _set(self, status):
        self.status = status
        self.node.session.alloc_changed(self.alloc.id)


class SimNode:
    """A subclass gives it volumes through `prepare`, `release`, `lose_power` and handlers on `link`."""

    def __init__(self, cluster, node):
        self.cluster, self.node, self.secret = cluster, node, f"secret of {node.id}"
        self.link = SimLink(cluster)
        self.session = Session(self, self.link, random.Random(cluster.rng.random()))
        self.runs, self.jobs, self._index = {}, {}, 0
        self._task = None

    async def prepare(self, run):
        """Before the tasks start. It is cancelled if the allocation is stopped meanwhile."""

    async def release(self, run):
        """After the tasks have exited, or never started, and before that is reported."""

    def lose_power(self):
        pass

    @property
    def on(self):
        return self._task is not None

    def power_on(self):
        self._task = self._task or self.cluster.loop.create_task(self.session.run())

    def power_off(self):
        """Its tasks die with it, and are reported as failed when it is back."""
        if self._task is not None:
            self._task.cancel()
            self._task = None
        for run in self.runs.values():
            if run.status not in ENDED:
                run.task.cancel()
                run.status = ClientStatus.FAILED
        self.lose_power()

    def running(self):
        return [run for run in self.runs.values() if run.status is ClientStatus.RUNNING]

    def holdings(self):
        held = {alloc_id: run.alloc.order_index for alloc_id, run in self.runs.items()}
        return Holdings(self._index, held, tuple(self.jobs))

    def obey(self, orders):
        if orders.index < self._index:
            return False
        self._index = orders.index
        self.jobs |= {ref_of(job): job for job in orders.jobs}
        for alloc in orders.allocs:
            if alloc.id in self.runs:
                self.runs[alloc.id].update(alloc)
            else:
                self.runs[alloc.id] = Run(self, alloc)
            if alloc.status is ClientStatus.UNKNOWN:
                self.session.alloc_changed(alloc.id)
        for alloc_id in orders.gone:
            if (run := self.runs.get(alloc_id)) is not None:
                run.end(ClientStatus.COMPLETE)
                self.runs.pop(alloc_id)
        return True

    def start_afresh(self, index):
        raise AssertionError(f"the server went back from index {self._index} to {index}")

    def unsettled(self):
        return list(self.runs)

    async def reports(self, alloc_ids):
        return tuple(self.runs[alloc_id].report() for alloc_id in alloc_ids if alloc_id in self.runs)

    def acknowledged(self, reports, index):
        self._index = max(self._index, index)
        for report in reports:
            if report.status in ENDED:
                self.runs.pop(report.alloc_id, None)

    async def leased(self, until_s):
        pass
