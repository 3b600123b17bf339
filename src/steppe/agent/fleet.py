"""Simulated nodes. They speak the real client protocol, and run nothing."""

import asyncio
import contextlib
import functools
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import uvloop

from steppe.agent.fleet_documents import read_fleet
from steppe.client.link import ServerLink
from steppe.client.session import Session
from steppe.errors import Invalid, SteppeError
from steppe.model.alloc import ENDED, Alloc, ClientStatus, JobRef, Report, TaskPhase, TaskState
from steppe.model.job.job import Job
from steppe.model.node import Node
from steppe.rpc.nodes import REGISTER, Holdings, Orders, Registration, ref_of
from steppe.rpc.tls import Certificates
from steppe.specs.agent_files import load_agent_config
from steppe.waiting import first_of

JOINING_AT_ONCE = 64  # Below a server's default limit on the connections from one address that have not registered.
SPARE_FILES = 64


class SimulatedNode:
    """Its services run and are healthy at once, its batch work completes at once, and it stops what it is told to."""

    def __init__(self, node: Node, secret: str, link: ServerLink) -> None:
        self.node, self.secret, self.link = node, secret, link
        self.session = Session(self, link)
        self._index = 0
        self._allocs: dict[str, tuple[Alloc, int]] = {}  # Each with the time of its start.
        self._jobs: dict[JobRef, Job] = {}

    def holdings(self) -> Holdings:
        held = {alloc_id: alloc.order_index for alloc_id, (alloc, _) in self._allocs.items()}
        self._jobs = {alloc.job: self._jobs[alloc.job] for alloc, _ in self._allocs.values()}
        return Holdings(self._index, held, tuple(self._jobs))

    def obey(self, orders: Orders) -> bool:
        if orders.index < self._index:
            return False
        self._index = orders.index
        self._jobs |= {ref_of(job): job for job in orders.jobs}
        for alloc in orders.allocs:
            self._allocs[alloc.id] = alloc, self._allocs[alloc.id][1] if alloc.id in self._allocs else time.time_ns()
            self.session.alloc_changed(alloc.id)
        for alloc_id in orders.gone:
            self._allocs.pop(alloc_id, None)
        return True

    def start_afresh(self, index: int) -> bool:
        self._index = index
        return True

    def unsettled(self) -> Iterable[str]:
        return list(self._allocs)

    async def reports(self, alloc_ids: Iterable[str]) -> tuple[Report, ...]:
        return tuple(self._report(*self._allocs[alloc_id]) for alloc_id in alloc_ids if alloc_id in self._allocs)

    def acknowledged(self, reports: tuple[Report, ...], index: int) -> None:
        self._index = max(self._index, index)
        for report in reports:
            if report.status in ENDED:
                self._allocs.pop(report.alloc_id, None)

    async def leased(self, until_s: float) -> None:
        """Nothing runs here that a lease could end."""

    def _report(self, alloc: Alloc, started_ns: int) -> Report:
        job = self._jobs[alloc.job]
        group = job.group(alloc.group)
        names = [task.name for task in group.tasks] if group else []
        if alloc.live and not job.is_batch:
            tasks = dict.fromkeys(names, TaskState(TaskPhase.RUNNING, started_ns=started_ns))
            return Report(alloc.id, ClientStatus.RUNNING, "Tasks are running", tasks, alloc.deployment_id, healthy=True)
        tasks = dict.fromkeys(names, TaskState(TaskPhase.DEAD, started_ns=started_ns, finished_ns=time.time_ns()))
        return Report(alloc.id, ClientStatus.COMPLETE, "All tasks have completed", tasks)


def run_fleet(servers: Sequence[str], path: str, register_only: bool, config_paths: Sequence[str]) -> int:
    """Joins the nodes of the file at `path`, and returns the exit code. Agent files give TLS, and maybe the servers."""
    try:
        config, _ = load_agent_config(config_paths)
        addresses, tls = servers or config.client.servers or ["127.0.0.1"], Certificates(config)
        new_link = functools.partial(ServerLink, addresses, tls.outgoing, tls.server_name)
        fleet = read_fleet(path)
        if not register_only:
            _allow_open_files(len(fleet) + SPARE_FILES)
        uvloop.run(_join(fleet, new_link, register_only))
    except SteppeError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


def _allow_open_files(count: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > most:
        raise Invalid(f"this fleet needs {count} open files, and the limit is {most}; raise it with `ulimit -n`")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


async def _join(fleet: list[Registration], new_link: Callable[[], ServerLink], register_only: bool) -> None:
    # A refusal ends the command here, where a session would only try again.
    waiting, link = iter(fleet if register_only else fleet[:1]), new_link()
    await asyncio.gather(*(_register_each(waiting, link) for _ in range(JOINING_AT_ONCE)))
    if register_only:
        print(f"Registered {len(fleet)} nodes")
        return
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await first_of(_simulate([SimulatedNode(m.node, m.secret, new_link()) for m in fleet]), stop.wait())


async def _register_each(waiting: Iterator[Registration], link: ServerLink) -> None:
    for registration in waiting:
        for address in link.servers:
            try:
                with contextlib.closing(await link.dial(address)) as peer:
                    await peer.call(REGISTER, registration)
                break
            except SteppeError as error:
                if address == link.servers[-1]:
                    raise SteppeError(f"node {registration.node.name} was not registered: {error}") from None


async def _simulate(nodes: list[SimulatedNode]) -> None:
    async with asyncio.TaskGroup() as sessions:
        for number, node in enumerate(nodes):
            if number >= JOINING_AT_ONCE:
                await nodes[number - JOINING_AT_ONCE].link.wait_connected()
            sessions.create_task(node.session.run())
        for node in nodes:
            await node.link.wait_connected()
        print(f"{len(nodes)} nodes have joined; interrupt to stop them", flush=True)
