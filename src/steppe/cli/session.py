"""A remote command's streams, and its terminal, over a websocket."""

import asyncio
import base64
import concurrent.futures
import contextlib
import json
import os
import signal
import termios
import threading
import tty as terminal_modes
from collections.abc import Iterator

import aiohttp
import yarl

from steppe.cli.command import Call
from steppe.errors import SteppeError
from steppe.transport import CONNECT_TIMEOUT_S, ApiError, Document, Transport, Unreachable

HEARTBEAT_S = 10
_STDIN = 0
_READ_BYTES = 1 << 15


class Escape:
    """Finds the escape character and a full stop at the start of a line, as ssh does. Doubled, it is sent once."""

    def __init__(self, character: bytes) -> None:
        self._character = character
        self._line_start = True
        self._held = False

    def filter(self, data: bytes) -> bytes | None:
        """What to send on, or None to end the session."""
        passed = bytearray()
        for byte in (data[at : at + 1] for at in range(len(data))):
            if self._held:
                if byte == b".":
                    return None
                passed += byte if byte == self._character else self._character + byte
                self._held = False
            elif self._line_start and byte == self._character:
                self._held = True
            else:
                passed += byte
            self._line_start = byte in b"\r\n"
        return bytes(passed)


def attach(call: Call, target: str, *, interactive: bool, tty: bool, escape: bytes) -> int:
    """Returns the remote command's exit code."""
    return asyncio.run(_attach(call, target, interactive, Escape(escape) if tty else None))


async def _attach(call: Call, target: str, interactive: bool, escape: Escape | None) -> int:
    async with _client(call.api) as client, await _connect(client, call.api, target) as socket:
        outbox: asyncio.Queue[Document | None] = asyncio.Queue(maxsize=8)
        with _raw_terminal(outbox) if escape else contextlib.nullcontext():
            if interactive:
                arguments = (asyncio.get_running_loop(), outbox, escape)
                threading.Thread(target=_read_input, args=arguments, daemon=True).start()
            else:
                outbox.put_nowait({"stdin": {"close": True}})
            tasks = [asyncio.create_task(_receive(call, socket)), asyncio.create_task(_send(socket, outbox))]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                return next(task for task in tasks if task in done).result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)


def _client(api: Transport) -> aiohttp.ClientSession:
    connector = aiohttp.UnixConnector(api.socket_path) if api.socket_path else aiohttp.TCPConnector(ssl=api.tls or True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S))


async def _connect(
    client: aiohttp.ClientSession, api: Transport, target: str
) -> "aiohttp.ClientWebSocketResponse[bool]":
    url = yarl.URL(f"{'https' if api.tls else 'http'}://{api.host}{target}", encoded=True)
    name = api.settings.tls_server_name if api.tls else None

    async def explain_refusal(_: object, __: object, ended: aiohttp.TraceRequestEndParams) -> None:
        if ended.response.status >= 400:
            raise ApiError(ended.response.status, (await ended.response.text(errors="replace")).strip())

    # The library's own error for a refused upgrade leaves out the body, which holds the reason.
    tracing = aiohttp.TraceConfig()
    tracing.on_request_end.append(explain_refusal)
    tracing.freeze()
    client.trace_configs.append(tracing)
    try:
        return await client.ws_connect(url, headers=api.headers(), server_hostname=name or None, max_msg_size=0)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Unreachable(f"cannot open a session with {api.address}: {error}") from error


@contextlib.contextmanager
def _raw_terminal(outbox: asyncio.Queue[Document | None]) -> Iterator[None]:
    def report_size() -> None:
        columns, rows = os.get_terminal_size(_STDIN)
        with contextlib.suppress(asyncio.QueueFull):
            outbox.put_nowait({"tty_size": {"height": rows, "width": columns}})

    loop, before = asyncio.get_running_loop(), termios.tcgetattr(_STDIN)
    report_size()
    loop.add_signal_handler(signal.SIGWINCH, report_size)
    # Being told to end must not leave the terminal raw.
    loop.add_signal_handler(signal.SIGTERM, lambda: loop.create_task(outbox.put(None)))
    terminal_modes.setraw(_STDIN, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(_STDIN, termios.TCSADRAIN, before)


def _read_input(loop: asyncio.AbstractEventLoop, outbox: asyncio.Queue[Document | None], escape: Escape | None) -> None:
    """Runs in a thread, since an event loop cannot wait on a regular file."""

    def post(frame: Document | None) -> None:
        if not loop.is_closed():
            asyncio.run_coroutine_threadsafe(outbox.put(frame), loop).result()

    with contextlib.suppress(RuntimeError, concurrent.futures.CancelledError):  # The session ended first.
        with contextlib.suppress(OSError):
            while data := os.read(_STDIN, _READ_BYTES):
                passed = escape.filter(data) if escape else data
                if passed is None:
                    post(None)
                    return
                if passed:
                    post({"stdin": {"data": base64.b64encode(passed).decode()}})
        post({"stdin": {"close": True}})


async def _send(socket: "aiohttp.ClientWebSocketResponse[bool]", outbox: asyncio.Queue[Document | None]) -> int:
    """Ends only when the user leaves."""
    while True:
        try:
            async with asyncio.timeout(HEARTBEAT_S):
                frame = await outbox.get()
        except TimeoutError:
            frame = {}
        if frame is None:
            return 0
        # If the command has exited, its last frames are still to be read.
        with contextlib.suppress(ConnectionError, aiohttp.ClientError):
            await socket.send_str(json.dumps(frame))


async def _receive(call: Call, socket: "aiohttp.ClientWebSocketResponse[bool]") -> int:
    while (message := await socket.receive()).type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
        frame = json.loads(message.data)
        for stream in ("stdout", "stderr"):
            if data := (frame.get(stream) or {}).get("data"):
                call.out.raw(base64.b64decode(data), to_stderr=stream == "stderr")
        if frame.get("exited"):
            return int((frame.get("result") or {}).get("exit_code") or 0)
    raise SteppeError(f"failed to exec into task: {message.extra or 'the connection ended before the command did'}")
