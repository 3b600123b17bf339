"""One end of a stream. A reader that falls behind holds back its own sender, and nothing else on the connection."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar

import msgspec

from steppe.errors import Invalid, SteppeError, Unavailable
from steppe.rpc.methods import Shape
from steppe.rpc.wire import Kind, pack

Sent = TypeVar("Sent")
Received = TypeVar("Received")

WINDOW_BYTES = 512 << 10


class Channel(Generic[Sent, Received]):
    """One task may send while another receives."""

    def __init__(self, stream_id: int, shape: Shape[Received], write: Callable[[bytes], None]) -> None:
        self._id, self._shape, self._write = stream_id, shape, write
        self._items: deque[tuple[msgspec.Raw, int]] = deque()
        self._credit = WINDOW_BYTES
        self._granted = WINDOW_BYTES  # The other side's credit, as far as its items have arrived.
        self._consumed = 0
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self._drained = self._finished = False
        self._error: SteppeError | None = None

    @property
    def finished(self) -> bool:
        """Whether the handler has returned or the connection is lost. Items may still wait to be received."""
        return self._finished

    async def send(self, item: Sent) -> None:
        while self._credit <= 0 and not self._finished:
            self._writable.clear()
            await self._writable.wait()
        if self._finished:
            raise self._error or Unavailable("the other side has ended the stream")
        frame = pack(Kind.ITEM, self._id, body=item)
        self._credit -= len(frame)
        self._write(frame)

    def end(self) -> None:
        """Says that no more items will be sent. Receiving goes on."""
        if not self._finished:
            self._write(pack(Kind.END, self._id))

    async def receive(self) -> Received | None:
        """The next item, or None after the last. A handler's error is raised after the items that came before it."""
        while not self._items:
            if self._error is not None:
                raise self._error
            if self._drained or self._finished:
                return None
            self._readable.clear()
            await self._readable.wait()
        body, size = self._items.popleft()
        self._consumed += size
        if self._consumed >= WINDOW_BYTES // 2 and not self._finished:
            self._write(pack(Kind.CREDIT, self._id, body=self._consumed))
            self._granted, self._consumed = self._granted + self._consumed, 0
        return self._shape.decode(body)

    async def __aiter__(self) -> AsyncIterator[Received]:
        while (item := await self.receive()) is not None:
            yield item

    def on_item(self, body: msgspec.Raw, size: int) -> None:
        if self._granted <= 0:
            raise Invalid("the other side sent more than its window allows")
        self._granted -= size
        self._items.append((body, size))
        self._readable.set()

    def on_end(self) -> None:
        self._drained = True
        self._readable.set()

    def on_credit(self, size: int) -> None:
        self._credit += size
        self._writable.set()

    def on_finish(self, error: SteppeError | None) -> None:
        self._finished, self._error = True, error
        self._readable.set()
        self._writable.set()
