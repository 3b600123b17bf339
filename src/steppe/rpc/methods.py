"""The typed names of calls and streams, and the table that finds their handlers."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from steppe.errors import Invalid

if TYPE_CHECKING:
    from steppe.rpc.channel import Channel
    from steppe.rpc.peer import Peer

T = TypeVar("T")
Request = TypeVar("Request")
Reply = TypeVar("Reply")
Up = TypeVar("Up")
Down = TypeVar("Down")

NOTHING: type[None] = type(None)


class Shape(Generic[T]):
    """Decodes one kind of message."""

    def __init__(self, method: str, kind: type[T]) -> None:
        self._method, self._kind = method, kind

    @cached_property
    def _decoder(self) -> msgspec.msgpack.Decoder[T]:
        return msgspec.msgpack.Decoder(self._kind)

    def decode(self, body: msgspec.Raw) -> T:
        try:
            return self._decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Invalid(f"a message of {self._method} is malformed: {error}") from None


class Method(Generic[Request, Reply]):
    """A call with one reply. Use NOTHING for a side that has no content."""

    def __init__(self, name: str, request: type[Request], reply: type[Reply]) -> None:
        self.name, self.request, self.reply = name, Shape(name, request), Shape(name, reply)


class StreamMethod(Generic[Request, Up, Down]):
    """A request, and then items both ways: `Up` from the caller, and `Down` to it."""

    def __init__(self, name: str, request: type[Request], up: type[Up], down: type[Down]) -> None:
        self.name, self.request = name, Shape(name, request)
        self.up, self.down = Shape(name, up), Shape(name, down)


class Router:
    """Handlers by method. Many connections share one."""

    def __init__(self) -> None:
        self.calls: dict[str, tuple[Method[Any, Any], Callable[[Peer, Any], Awaitable[Any]]]] = {}
        self.streams: dict[
            str, tuple[StreamMethod[Any, Any, Any], Callable[[Peer, Any, Channel[Any, Any]], Awaitable[None]]]
        ] = {}

    def handle(self, method: Method[Request, Reply], handler: Callable[[Peer, Request], Awaitable[Reply]]) -> None:
        self.calls[method.name] = method, handler

    def handle_stream(
        self,
        method: StreamMethod[Request, Up, Down],
        handler: Callable[[Peer, Request, Channel[Down, Up]], Awaitable[None]],
    ) -> None:
        """The stream ends when the handler returns or raises."""
        self.streams[method.name] = method, handler
