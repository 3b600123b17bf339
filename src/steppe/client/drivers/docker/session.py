"""A command inside a running container."""

import asyncio
import contextlib
import signal
from pathlib import Path
from typing import Self

from steppe.client.drivers.base import Stream
from steppe.client.drivers.docker.engine import FRAME_HEADER, STDERR, Engine, Json
from steppe.client.drivers.sessions import END_OF_INPUT, READ_BYTES
from steppe.client.supervisor.files import text_of
from steppe.client.supervisor.processes import ProcessId
from steppe.errors import SteppeError

EXIT_CHECK_S = 0.02
CLOSE_TIMEOUT_S = 5.0


class ContainerSession:
    def __init__(
        self, engine: Engine, path: str, tty: bool, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._engine, self._path, self._tty, self._reader, self._writer = engine, path, tty, reader, writer
        self._input_open = True

    @classmethod
    async def start(cls, engine: Engine, container_id: str, command: tuple[str, ...], *, tty: bool) -> Self:
        request = {"AttachStdin": True, "AttachStdout": True, "AttachStderr": True, "Tty": tty, "Cmd": command}
        path = "/exec/" + (await engine.call("POST", f"/containers/{container_id}/exec", request))["Id"]
        return cls(engine, path, tty, *await engine.hijack(f"{path}/start", {"Detach": False, "Tty": tty}))

    async def read(self) -> tuple[Stream, bytes] | None:
        try:
            if self._tty:
                return (Stream.STDOUT, data) if (data := await self._reader.read(READ_BYTES)) else None
            kind, size = FRAME_HEADER.unpack(await self._reader.readexactly(FRAME_HEADER.size))
            return Stream.STDERR if kind >= STDERR else Stream.STDOUT, await self._reader.readexactly(size)
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    async def write(self, data: bytes) -> None:
        if self._input_open and not self._writer.is_closing():
            with contextlib.suppress(ConnectionError):
                self._writer.write(data)
                await self._writer.drain()

    async def close_stdin(self) -> None:
        if self._tty:
            await self.write(END_OF_INPUT)
        elif self._input_open and not self._writer.is_closing():
            self._input_open = False
            with contextlib.suppress(OSError):
                self._writer.write_eof()

    async def resize(self, height: int, width: int) -> None:
        if self._tty:
            with contextlib.suppress(SteppeError):  # The command may have ended.
                await self._engine.call("POST", f"{self._path}/resize", query={"h": str(height), "w": str(width)})

    async def wait(self) -> int:
        while (state := await self._state())["Running"] or state["ExitCode"] is None:
            await asyncio.sleep(EXIT_CHECK_S)
        return int(state["ExitCode"])

    async def close(self) -> None:
        """The API cannot end a command, so that is done from the host, where the agent has the right to."""
        self._writer.close()
        with contextlib.suppress(SteppeError, PermissionError, TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT_S):
                while (state := await self._state())["ExitCode"] is None and not state["Pid"]:
                    await asyncio.sleep(EXIT_CHECK_S)
            process = ProcessId.of(state["Pid"]) if state["Running"] else None
            if process and state["ContainerID"] in text_of(Path(f"/proc/{process.pid}/cgroup")):
                process.send(signal.SIGKILL)

    async def _state(self) -> Json:
        return dict(await self._engine.call("GET", f"{self._path}/json"))
