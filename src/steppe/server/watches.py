"""Parked queries, by what they read."""

import asyncio
from collections.abc import Collection, Hashable

from steppe.state.tracking import Topic, touched
from steppe.state.transaction import Commit


class Watches:
    def __init__(self) -> None:
        # Dictionaries serve as ordered sets, so that a simulation wakes its waiters in the same order each time.
        self._waiters: dict[object, dict[Hashable, dict[asyncio.Future[None], None]]] = {}
        self.parked = 0

    async def wait(self, topics: Collection[Topic], timeout_s: float) -> None:
        """Returns when a commit touches one of the topics, or the time is up."""
        loop = asyncio.get_running_loop()
        woken: asyncio.Future[None] = loop.create_future()
        for source, key in topics:
            self._waiters.setdefault(source, {}).setdefault(key, {})[woken] = None
        timer = loop.call_later(timeout_s, _wake, woken)
        self.parked += 1
        try:
            await woken
        finally:
            self.parked -= 1
            timer.cancel()
            for source, key in topics:
                by_key = self._waiters[source]
                del by_key[key][woken]
                if not by_key[key]:
                    del by_key[key]
                if not by_key:
                    del self._waiters[source]

    def notify(self, commit: Commit) -> None:
        for source, key in touched(commit, self._waiters):
            for woken in self._waiters[source].get(key, ()):
                _wake(woken)

    def notify_all(self) -> None:
        for by_key in self._waiters.values():
            for waiters in by_key.values():
                for woken in waiters:
                    _wake(woken)


def _wake(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)
