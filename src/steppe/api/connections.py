"""Limits on HTTP connections: how many there may be, and for how long one may refuse to read."""

import asyncio
import contextlib
import logging
import resource
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Final, cast

from aiohttp import web

from steppe.model.record import SECOND_NS
from steppe.specs.agent_config import Limits

log = logging.getLogger(__name__)

IDLE_S: Final = 300  # For a connection that is between requests, or has not finished a request's headers.
REFUSED_LINGER_S: Final = 1


@contextlib.asynccontextmanager
async def connections_to(app: web.Application, limits: Limits) -> AsyncIterator["Connections"]:
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1, keepalive_timeout=IDLE_S
    )
    await runner.setup()
    try:
        yield Connections(cast(web.Server, runner.server), limits)
    finally:
        await runner.cleanup()


class Connections:
    """A protocol factory, around the one that speaks HTTP."""

    def __init__(self, http: Callable[[], asyncio.Protocol], limits: Limits) -> None:
        self.http, self.limits = http, limits
        # The other half is for the journal, the nodes and the tasks, which a flood of callers must not starve.
        self._most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        self._by_address: Counter[str] = Counter()
        self._count = 0

    def __call__(self) -> asyncio.Protocol:
        return _Connection(self)

    def admit(self, address: str) -> str:
        """Gives the refusal, if there is one. A tunnelled connection has no address."""
        if address and 0 < (most := self.limits.http_max_conns_per_client) <= self._by_address[address]:
            return f"too many connections: {address} has {most}, as `limits.http_max_conns_per_client` allows"
        if 0 < self._most <= self._count:
            return f"too many connections: this agent has {self._most}, which is half of its limit on open files"
        self._by_address[address] += 1
        self._count += 1
        return ""

    def release(self, address: str) -> None:
        self._count -= 1
        self._by_address[address] -= 1
        if not self._by_address[address]:
            del self._by_address[address]


class _Connection(asyncio.Protocol):
    def __init__(self, owner: Connections) -> None:
        self._owner = owner
        self._http: asyncio.Protocol | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._address = self._refusal = ""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        name = transport.get_extra_info("peername")
        self._address = name[0] if isinstance(name, tuple) else ""
        self._refusal = self._owner.admit(self._address)
        if self._refusal:
            self._timer = asyncio.get_running_loop().call_later(REFUSED_LINGER_S, self._transport.abort)
        else:
            self._http = self._owner.http()
            self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self._http is not None:
            self._http.data_received(data)
        elif self._refusal:  # It is not closed yet: closing with unread data could cost the caller this answer.
            head = f"Connection: close\r\nContent-Type: text/plain\r\nContent-Length: {len(self._refusal)}"
            self._transport.write(f"HTTP/1.1 429 Too Many Requests\r\n{head}\r\n\r\n{self._refusal}".encode())
            self._refusal = ""

    def eof_received(self) -> bool | None:
        return None if self._http is None else self._http.eof_received()

    def pause_writing(self) -> None:
        if self._http is not None:
            self._http.pause_writing()
            self._watch_reader()

    def resume_writing(self) -> None:
        if self._http is not None:
            self._stop_timer()
            self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        if self._http is not None:
            self._owner.release(self._address)
            self._http.connection_lost(exc)

    def _watch_reader(self) -> None:
        if wait_s := self._owner.limits.http_slow_reader_timeout_ns / SECOND_NS:
            unsent = self._transport.get_write_buffer_size()
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._check_reader, unsent)

    def _check_reader(self, unsent_before: int) -> None:
        if self._transport.get_write_buffer_size() < unsent_before:
            self._watch_reader()
            return
        caller = self._address or "a caller behind a client"
        log.warning("dropped %s, which read nothing within `limits.http_slow_reader_timeout`", caller)
        self._transport.abort()

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
