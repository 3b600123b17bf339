"""A byte tunnel, by which an agent hands a whole HTTP connection to a server's API."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from steppe.errors import SteppeError
from steppe.rpc.channel import Channel
from steppe.rpc.methods import NOTHING, StreamMethod

HTTP_TUNNEL = StreamMethod("http.tunnel", NOTHING, bytes, bytes)
CHUNK_BYTES = 64 << 10


async def carry(channel: Channel[bytes, bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """The caller's end. Copies both ways until the server closes, and then closes `writer`."""
    sending = asyncio.create_task(_send(reader, channel))
    try:
        await _receive(channel, writer)
    finally:
        writer.close()
        sending.cancel()
        await asyncio.wait([sending])


async def serve(channel: Channel[bytes, bytes], protocol_factory: Callable[[], asyncio.BaseProtocol]) -> None:
    """The server's end. The protocol sees an ordinary connection."""
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    receiving = asyncio.create_task(_receive(channel, writer))
    try:
        # If this is cancelled half way, uvloop closes the socket and never tells the protocol.
        await asyncio.shield(asyncio.get_running_loop().connect_accepted_socket(protocol_factory, theirs))
        await _send(reader, channel)
    finally:
        writer.transport.abort()
        receiving.cancel()
        await asyncio.wait([receiving])


async def _send(reader: asyncio.StreamReader, channel: Channel[bytes, bytes]) -> None:
    with contextlib.suppress(OSError, SteppeError):
        while data := await reader.read(CHUNK_BYTES):
            await channel.send(data)
    channel.end()


async def _receive(channel: Channel[bytes, bytes], writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError, SteppeError):
        async for data in channel:
            if writer.is_closing():
                return
            writer.write(data)
            await writer.drain()
        if not writer.is_closing() and writer.can_write_eof():
            writer.write_eof()
