"""Connections that are too many, or that say nothing."""

import asyncio
import contextlib
import resource
import socket

import pytest
from aiohttp import web

from steppe.api import connections
from steppe.specs.agent_config import Limits
from tests.cli.harness import steppe
from tests.support.cluster import PATIENCE_S, Agent, until

REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


@contextlib.asynccontextmanager
async def serving(handler):
    """Gives a function that opens a connection and sends something."""
    app = web.Application()
    app.router.add_get("/", handler)
    async with contextlib.AsyncExitStack() as stack, asyncio.timeout(PATIENCE_S):
        protocol = await stack.enter_async_context(connections.connections_to(app, Limits()))
        listener = await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", 0)
        stack.callback(listener.close)

        async def send(data):
            reader, writer = await asyncio.open_connection(*listener.sockets[0].getsockname())
            stack.callback(writer.close)
            writer.write(data)
            return reader, writer

        yield send


async def answer(_):
    return web.Response(text="done")


async def test_all_connections_together_take_at_most_half_of_the_open_files(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (6, 6))
    async with serving(answer) as send:
        held = [await send(REQUEST) for _ in range(3)]
        for reader, _ in held:
            await reader.readuntil(b"done")
        refusal = await (await send(REQUEST))[0].readuntil(b"open files")
        assert b" 429 " in refusal and b"this agent has 3" in refusal
        held[0][1].write_eof()
        await held[0][0].read()
        assert b" 200 " in await (await send(REQUEST))[0].readline()


@pytest.mark.parametrize("sent", [b"", REQUEST[:-4], REQUEST, REQUEST + REQUEST[:-4]])
async def test_a_connection_that_is_idle_or_never_ends_its_headers_is_closed(monkeypatch, sent):
    monkeypatch.setattr(connections, "IDLE_S", 0.05)
    async with serving(answer) as send:
        reader, _ = await send(sent)
        with contextlib.suppress(ConnectionResetError):
            await reader.read()


async def test_a_request_that_waits_is_not_idle(monkeypatch):
    async def answer_late(request):
        await asyncio.sleep(3 * connections.IDLE_S)
        return await answer(request)

    monkeypatch.setattr(connections, "IDLE_S", 0.2)
    async with serving(answer_late) as send:
        await (await send(REQUEST))[0].readuntil(b"done")


def test_a_tls_handshake_that_never_ends_is_dropped_on_both_ports(tmp_path):
    with contextlib.chdir(tmp_path):
        assert steppe("tls", "ca", "create").code == steppe("tls", "cert", "create", "-server").code == 0
    settings = f"""
    tls {{
      http      = true
      rpc       = true
      ca_file   = "{tmp_path}/nomad-agent-ca.pem"
      cert_file = "{tmp_path}/global-server-nomad.pem"
      key_file  = "{tmp_path}/global-server-nomad-key.pem"
    }}
    limits {{
      https_handshake_timeout = "50ms"
      rpc_handshake_timeout   = "50ms"
    }}"""
    agent = Agent(tmp_path / "server", "server { enabled = true }", settings).start(wait=False)
    try:
        until("the server to start", lambda: "started as server" in agent.log)
        for port in (agent.http, agent.rpc):
            # The event loop's own limit is 60 s.
            with socket.create_connection(("127.0.0.1", port), timeout=45) as link:
                link.sendall(b"\x16\x03")
                with contextlib.suppress(ConnectionResetError):
                    assert link.recv(1) == b""
    finally:
        agent.kill()
    assert "Traceback" not in agent.log
