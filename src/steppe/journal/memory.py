"""A journal that lasts as long as its process, for `agent -dev` and for simulations."""

from collections.abc import AsyncIterable, AsyncIterator

from steppe.journal.base import Entry


class MemoryJournal:
    def __init__(self) -> None:
        self._format = 0
        self._chunks: list[Entry] = []
        self._log: list[Entry] = []

    async def open(self, new_format: int) -> int:
        self._format = self._format or new_format
        return self._format

    async def read(self) -> AsyncIterator[Entry]:
        for entry in (*self._chunks, *self._log):
            yield entry

    async def append(self, after: int, entry: Entry) -> None:
        while self._log and self._log[-1].index > after:
            self._log.pop()
        self._log.append(entry)

    async def checkpoint(self, index: int, chunks: AsyncIterable[bytes]) -> None:
        self._chunks = [Entry(index, chunk, checkpoint=True) async for chunk in chunks]
        self._log = [entry for entry in self._log if entry.index > index]

    async def close(self) -> None:
        pass
