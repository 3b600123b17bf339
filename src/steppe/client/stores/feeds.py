"""Live data, shared: however many tasks want a thing, the client follows it once.

A feed keeps its last value through an outage, so nothing that was made from it is unmade.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import random
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from steppe.client.waiting import Changes
from steppe.errors import SteppeError
from steppe.model.record import SECOND_NS
from steppe.rpc.templates import Reader
from steppe.specs.agent_config import TemplateRetry
from steppe.waiting import cancel_all

log = logging.getLogger(__name__)


class Need(Protocol):
    """A thing to follow. Equal needs share a feed, and `str` names it in a task's events."""

    @property
    def retry(self) -> TemplateRetry: ...

    def follow(self, feed: Feed) -> AsyncGenerator[Any, None]:
        """Its value now, and at each change. After an error it is called again."""

    def __hash__(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Follower:
    reader: Reader
    wake: Callable[[], None]


class Feed:
    def __init__(self, need: Need) -> None:
        self.need = need
        self.value: Any = None
        self.known = False
        self.trouble = ""
        self.followers: set[Follower] = set()
        self.joined = Changes()

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                async with contextlib.aclosing(self.need.follow(self)) as values:
                    async for value in values:
                        failures = 0
                        self._publish(value)
            except (SteppeError, OSError) as error:
                self._report(str(error))
            except Exception as error:  # Such as an answer of another shape than the store's API promises.
                log.exception("following %s failed", self.need)
                self._report(f"its answer cannot be read ({type(error).__name__})")
            await asyncio.sleep(backoff_s(self.need.retry, failures))
            failures += 1

    def _publish(self, value: object) -> None:
        self.trouble = ""
        if not self.known or value != self.value:
            self.value, self.known = value, True
            self._wake()

    def _report(self, trouble: str) -> None:
        if trouble != self.trouble:
            log.warning("cannot read %s, and will keep trying: %s", self.need, trouble)
            self.trouble = trouble
            self._wake()

    def _wake(self) -> None:
        for follower in self.followers:
            follower.wake()


def backoff_s(retry: TemplateRetry, failures: int) -> float:
    wait_ns = max(retry.backoff_ns, SECOND_NS // 100) << min(failures, 20)
    return min(wait_ns, retry.max_backoff_ns or wait_ns) / SECOND_NS * random.uniform(0.75, 1)


class Feeds:
    def __init__(self) -> None:
        self._feeds: dict[Need, tuple[Feed, asyncio.Task[None]]] = {}

    def join(self, need: Need, follower: Follower) -> Feed:
        if need not in self._feeds:
            feed = Feed(need)
            self._feeds[need] = feed, asyncio.create_task(feed.run(), name=f"following {need}")
        feed = self._feeds[need][0]
        feed.followers.add(follower)
        feed.joined.announce()
        return feed

    def leave(self, feed: Feed, follower: Follower) -> None:
        feed.followers.discard(follower)
        if not feed.followers and feed.need in self._feeds:
            self._feeds.pop(feed.need)[1].cancel()

    async def close(self) -> None:
        tasks = [task for _, task in self._feeds.values()]
        self._feeds.clear()
        await cancel_all(tasks)
