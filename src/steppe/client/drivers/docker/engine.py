"""Requests to a container engine on a Unix socket."""

import asyncio
import contextlib
import json
import os
import struct
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp

from steppe.errors import Conflict, Invalid, NotFound, SteppeError, Unavailable

Json = dict[str, Any]

TIMEOUT_S = 300.0
FRAME_HEADER = struct.Struct(">BxxxI")  # The stream, and the length of what follows.
STDERR = 2


def _error(status: int, body: bytes) -> SteppeError:
    try:
        text = str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        text = body.decode(errors="replace").strip() or f"the engine answered {status}"
    return {400: Invalid, 403: Invalid, 404: NotFound, 409: Conflict, 501: Invalid}.get(status, Unavailable)(text)


class Engine:
    """Errors are Steppe's: NotFound, Conflict, Invalid for a refusal, and Unavailable for all else."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint, self._path = endpoint, endpoint.removeprefix("unix://")
        self._session: aiohttp.ClientSession | None = None

    def obstacle(self) -> str:
        if not self._path.startswith("/"):
            return f"the endpoint {self._endpoint} is not supported; use unix:///PATH"
        return "" if os.path.exists(self._path) else f"there is no socket at {self._path}"

    async def close(self) -> None:
        if session := self._session:
            self._session = None
            await session.close()

    async def call(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        query: Mapping[str, str] | None = None,
        timeout_s: float | None = TIMEOUT_S,
    ) -> Any:
        async with self.stream(method, path, query=query, timeout_s=timeout_s, json=body) as content:
            data = await content.read()
        return json.loads(data) if data.strip() else None

    @contextlib.asynccontextmanager
    async def stream(
        self, method: str, path: str, *, query: Mapping[str, str] | None, timeout_s: float | None = None, **more: Any
    ) -> AsyncIterator[aiohttp.StreamReader]:
        if obstacle := self.obstacle():
            raise Unavailable(obstacle)
        if self._session is None:
            self._session = aiohttp.ClientSession(connector=aiohttp.UnixConnector(self._path, limit=0))
        url, timeout = f"http://engine{path}", aiohttp.ClientTimeout(timeout_s)
        try:
            async with self._session.request(method, url, params=query, timeout=timeout, **more) as response:
                if response.status >= 400:
                    raise _error(response.status, await response.read())
                yield response.content
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"the engine at {self._path} does not answer: {str(error) or 'timed out'}") from None

    async def hijack(self, path: str, body: Json) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Turns a request into a plain connection, which aiohttp cannot half close."""
        data = json.dumps(body).encode()
        head = (
            f"POST {path} HTTP/1.1\r\nHost: engine\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        try:
            with contextlib.ExitStack() as on_failure:
                async with asyncio.timeout(TIMEOUT_S):
                    reader, writer = await asyncio.open_unix_connection(self._path)
                    on_failure.callback(writer.close)
                    writer.write(head.encode() + data)
                    status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
                    if status >= 400:
                        raise _error(status, await reader.read(4096))
                on_failure.pop_all()
        except (OSError, asyncio.IncompleteReadError) as error:
            raise Unavailable(f"the engine at {self._path} does not answer: {error}") from None
        return reader, writer
