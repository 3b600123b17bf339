"""Frames: four bytes of length, then the MessagePack array [kind, id, name, body]."""

from collections.abc import Iterator
from enum import IntEnum

import msgspec

from steppe.errors import Invalid, TooLarge

PROTOCOL = "steppe"
VERSION = 1
MAX_FRAME_BYTES = 64 << 20
MAX_HELLO_BYTES = 1024
_HEADER_BYTES = 4


class Kind(IntEnum):
    HELLO = 0  # `id` is the sender's version, and `name` is PROTOCOL.
    CALL = 1
    REPLY = 2  # Ends a call or a stream.
    ERROR = 3  # So does this. `name` is the text and `body` the status. With ID 0 it refuses the connection.
    CANCEL = 4
    OPEN = 5
    ITEM = 6
    END = 7  # The sender has no more items.
    CREDIT = 8  # `body` more bytes of items may be sent.


class Frame(msgspec.Struct, array_like=True, frozen=True, gc=False):
    kind: Kind
    id: int
    name: str
    body: msgspec.Raw


_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Frame)


def pack(kind: Kind, call_id: int, name: str = "", body: object = None) -> bytes:
    data = _encoder.encode((kind, call_id, name, body))
    if len(data) > MAX_FRAME_BYTES:
        raise TooLarge(f"a message of {len(data):,} bytes is over the limit of {MAX_FRAME_BYTES:,}")
    return len(data).to_bytes(_HEADER_BYTES) + data


class Unpacker:
    """Cuts a byte stream into frames. Until `limit` is raised, it takes no more than a hello."""

    __slots__ = ("_buffer", "limit")

    def __init__(self) -> None:
        self._buffer = bytearray()
        self.limit = MAX_HELLO_BYTES

    def feed(self, data: bytes) -> Iterator[tuple[Frame, int]]:
        """Each frame that is now whole, with its size on the wire."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER_BYTES:
            length = int.from_bytes(buffer[:_HEADER_BYTES])
            if length > self.limit:
                raise self._too_long(length)
            size = _HEADER_BYTES + length
            if len(buffer) < size:
                return
            body = buffer[_HEADER_BYTES:size]
            del buffer[:size]
            try:
                frame = _decoder.decode(body)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise Invalid(f"a frame is malformed: {error}") from None
            yield frame, size

    def _too_long(self, length: int) -> Exception:
        if self.limit == MAX_HELLO_BYTES:
            return Invalid(
                "the other side does not speak Steppe's RPC; check the port, and that both or neither use TLS"
            )
        return TooLarge(f"a frame of {length:,} bytes is over the limit of {self.limit:,}")
