"""A command that the agent runs beside a task, on pipes or on a terminal."""

import asyncio
import contextlib
import errno
import os
import signal
import termios
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

from steppe.client.drivers.base import Stream

READ_BYTES = 64 * 1024
END_OF_INPUT = b"\x04"
WRAPPER_PATIENCE_S = 1.0  # For runc to reap its command, without which the task could not end.

# Ends a command that runs under a wrapper. It is given the wrapper's exit.
OnClose = Callable[[asyncio.Future[int]], Awaitable[None]]


class LocalSession:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        stdin: int,
        outputs: dict[Stream, int],
        tty: bool,
        on_close: OnClose | None,
    ) -> None:
        self._process, self._tty, self._on_close = process, tty, on_close
        self._stdin: int | None = stdin
        self._outputs = outputs
        self._exit = asyncio.ensure_future(process.wait())
        self._closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._unwatch: dict[int, Callable[[int], object]] = {}

    @classmethod
    async def start(cls, argv: Sequence[str], *, tty: bool, on_close: OnClose | None = None) -> Self:
        if tty:
            master, slave = os.openpty()
            termios.tcsetwinsize(master, (24, 80))
            stdin, outputs, theirs = os.dup(master), {Stream.STDOUT: master}, (slave, slave, slave)
        else:
            (their_in, stdin), (out, their_out), (err, their_err) = os.pipe(), os.pipe(), os.pipe()
            outputs, theirs = {Stream.STDOUT: out, Stream.STDERR: err}, (their_in, their_out, their_err)
        ours = (stdin, *outputs.values())
        try:
            process = await asyncio.create_subprocess_exec(
                *argv, stdin=theirs[0], stdout=theirs[1], stderr=theirs[2], start_new_session=True
            )
        except BaseException:
            for fd in ours:
                os.close(fd)
            raise
        finally:
            for fd in set(theirs):
                os.close(fd)
        for fd in ours:
            os.set_blocking(fd, False)
        return cls(process, stdin, outputs, tty, on_close)

    async def read(self) -> tuple[Stream, bytes] | None:
        await asyncio.sleep(0)  # A command that never pauses must not hold up the agent.
        while self._outputs:
            exited = self._exit.done()
            for stream, fd in list(self._outputs.items()):
                if data := self._take(stream, fd):
                    self._outputs[stream] = self._outputs.pop(stream)  # The other stream goes first next time.
                    return stream, data
            if exited:  # A child in the background may hold the pipes for ever.
                break
            if self._outputs:
                await self._until_ready(list(self._outputs.values()), writing=False)
        return None

    async def write(self, data: bytes) -> None:
        """Input for a command that no longer reads is dropped."""
        while data and self._stdin is not None and not self._exit.done():
            try:
                data = data[os.write(self._stdin, data) :]
            except BlockingIOError:
                await self._until_ready([self._stdin], writing=True)
            except OSError:
                return

    async def close_stdin(self) -> None:
        if self._tty:
            await self.write(END_OF_INPUT)
        else:
            self._release_stdin()

    async def resize(self, height: int, width: int) -> None:
        if self._tty and self._stdin is not None and not self._exit.done():
            termios.tcsetwinsize(self._stdin, (min(max(height, 0), 0xFFFF), min(max(width, 0), 0xFFFF)))
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(signal.SIGWINCH)

    async def wait(self) -> int:
        code = await asyncio.shield(self._exit)
        return 128 - code if code < 0 else code

    async def close(self) -> None:
        if self._closed.done():
            return
        self._closed.set_result(None)
        self._release_stdin()
        while self._outputs:
            self._release(self._outputs.popitem()[1])
        if self._on_close:
            await self._on_close(self._exit)
            await asyncio.wait([self._exit], timeout=WRAPPER_PATIENCE_S)
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        await self.wait()

    def _take(self, stream: Stream, fd: int) -> bytes:
        try:
            data = os.read(fd, READ_BYTES)
        except BlockingIOError:
            return b""
        except OSError as error:
            if error.errno != errno.EIO:  # That is how a terminal ends.
                raise
            data = b""
        if not data:
            self._release(self._outputs.pop(stream))
        return data

    async def _until_ready(self, fds: list[int], *, writing: bool) -> None:
        loop = asyncio.get_running_loop()
        ready: asyncio.Future[None] = loop.create_future()
        watch, unwatch = (loop.add_writer, loop.remove_writer) if writing else (loop.add_reader, loop.remove_reader)
        for fd in fds:
            watch(fd, lambda: None if ready.done() else ready.set_result(None))
            self._unwatch[fd] = unwatch
        try:
            causes: list[asyncio.Future[Any]] = [ready, self._exit, self._closed]
            await asyncio.wait(causes, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for fd in fds:
                self._stop_watching(fd)

    def _stop_watching(self, fd: int) -> None:
        if unwatch := self._unwatch.pop(fd, None):
            unwatch(fd)

    def _release(self, fd: int) -> None:
        self._stop_watching(fd)
        os.close(fd)

    def _release_stdin(self) -> None:
        if self._stdin is not None:
            self._release(self._stdin)
            self._stdin = None
