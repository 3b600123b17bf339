"""Small pieces of structured concurrency."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any

log = logging.getLogger(__name__)


async def within(seconds: float | None, event: asyncio.Event) -> bool:
    """Whether the event is set in time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def first_of(*works: Coroutine[Any, Any, object]) -> None:
    """Runs them until one ends, then cancels the rest and waits for them. Raises the first error among them."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_all(tasks)
        errors = [error for task in tasks if not task.cancelled() and (error := task.exception())]
    if errors:
        raise errors[0]


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    if running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running)


async def tolerate(what: str, work: Awaitable[object]) -> None:
    """For a step whose failure must not keep the next one from running."""
    try:
        await work
    except Exception:
        log.exception("%s failed", what)


class Background:
    """Tasks that last no longer than their owner's `async with`. One that fails is logged, and the rest go on."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, what: str, work: Callable[[], Awaitable[object]]) -> None:
        async def guarded() -> None:
            await tolerate(what, work())

        task = asyncio.create_task(guarded(), name=what)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    @contextlib.asynccontextmanager
    async def scope(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await cancel_all(list(self._tasks))


class Changes:
    """Lets any number of tasks wait for a condition on things that announce their changes here."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def announce(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def next(self) -> None:
        await self._next.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._next.wait()
