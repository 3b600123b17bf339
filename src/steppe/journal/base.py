"""What the store needs of a journal: a log of opaque entries, and a checkpoint that stands for its beginning."""

from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass
from typing import Protocol

import msgspec

from steppe.errors import Unavailable


class JournalError(Unavailable):
    """The journal could not be opened, read or written."""


@dataclass(frozen=True, slots=True)
class Entry:
    """`index` is that of the last transaction in `data`. All chunks of a checkpoint have the same one."""

    index: int
    data: bytes
    checkpoint: bool = False


class Member(msgspec.Struct, frozen=True):
    """A server, as it describes itself to the others. `status` is alive, failed or left."""

    name: str
    address: str
    datacenter: str = ""
    version: str = ""
    status: str = "alive"

    def is_same(self, other: "Member") -> bool:
        return (self.name, self.address) == (other.name, other.address)


class Journal(Protocol):
    async def open(self, new_format: int) -> int:
        """Returns the format version of the stored data. An empty journal is marked with `new_format`."""

    def read(self) -> AsyncIterator[Entry]:
        """The chunks of the newest whole checkpoint, then the entries after it."""

    async def append(self, after: int, entry: Entry) -> None:
        """Makes the entry durable, all or nothing, as the next one after index `after`."""

    async def checkpoint(self, index: int, chunks: AsyncIterable[bytes]) -> None:
        """Stores the whole state at `index`, while appends go on, then drops what it makes needless."""

    async def close(self) -> None: ...
