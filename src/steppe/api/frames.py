"""Streams of a file's bytes: as they are, or as Nomad's JSON frames."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final

from aiohttp import web

from steppe.api.call import JSON, Call, encode_json
from steppe.api.views.common import Json
from steppe.rpc.allocs import FileChunk

HEARTBEAT_S: Final = 1
PLAIN: Final = "text/plain; charset=utf-8"


async def send_chunks(
    call: Call, receive: Callable[[], Awaitable[FileChunk | None]], *, plain: bool, subject: str = ""
) -> web.StreamResponse:
    """Sends until `receive` gives None, or the caller loses its permission on `subject`."""
    stream = await call.open_stream(PLAIN if plain else JSON)
    while True:
        try:
            async with asyncio.timeout(HEARTBEAT_S):
                chunk = await receive()
        except TimeoutError:
            chunk = FileChunk()
        if chunk is None:
            await stream.write_eof()
            return stream
        call.identify_again()
        call.require(subject)
        if data := chunk.data if plain else encode_json(_frame(chunk)):
            await stream.write(data)


def _frame(chunk: FileChunk) -> Json:
    """An empty one is a heartbeat."""
    fields = {"Data": chunk.data, "File": chunk.file, "Offset": chunk.offset, "FileEvent": chunk.event}
    return {name: value for name, value in fields.items() if value}
