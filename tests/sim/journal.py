"""A journal that takes time, fails on request, and may or may not keep a write that a crash cuts short."""

import asyncio

from steppe.journal.base import JournalError
from steppe.journal.memory import MemoryJournal


class SlowJournal(MemoryJournal):
    def __init__(self, rng):
        super().__init__()
        self._rng = rng
        self.failing = False

    async def append(self, after, entry):
        await asyncio.sleep(self._rng.uniform(0, 0.01))
        if self.failing:
            raise JournalError("database or disk is full")
        await super().append(after, entry)
        await asyncio.sleep(self._rng.uniform(0, 0.01))
