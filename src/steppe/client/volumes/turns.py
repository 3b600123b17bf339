"""Work on volumes that takes turns, and that outlasts whoever asked for it."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Turns:
    """A caller that gives up stops nothing, so its next request cannot overtake the one that it left."""

    def __init__(self) -> None:
        self._last: dict[Hashable, asyncio.Task[Any]] = {}

    async def take(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        task = asyncio.create_task(self._after(self._last.get(key), work))
        self._last[key] = task
        task.add_done_callback(lambda done: self._forget(key, done))
        return await asyncio.shield(task)

    def cancel(self) -> None:
        for task in self._last.values():
            task.cancel()

    @staticmethod
    async def _after(earlier: asyncio.Task[Any] | None, work: Callable[[], Awaitable[T]]) -> T:
        if earlier is not None:
            await asyncio.gather(earlier, return_exceptions=True)
        return await work()

    def _forget(self, key: Hashable, done: asyncio.Task[Any]) -> None:
        if self._last.get(key) is done:
            del self._last[key]
        if not done.cancelled():
            done.exception()  # Its caller may be gone.
