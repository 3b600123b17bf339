"""The journal of a single server, in one SQLite file."""

import asyncio
import sqlite3
from collections.abc import AsyncIterable, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from steppe.journal.base import Entry, JournalError

T = TypeVar("T")

SCHEMA = """
BEGIN;
CREATE TABLE log (last_index INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE chunks (id INTEGER PRIMARY KEY, checkpoint INTEGER NOT NULL, data BLOB NOT NULL);
CREATE TABLE head (checkpoint INTEGER NOT NULL);
INSERT INTO head VALUES (0);
PRAGMA user_version = {format:d};
COMMIT;
"""


class SqliteJournal:
    """All calls to SQLite are made on one thread, so that the event loop never waits for the disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "journal")
        self._db: sqlite3.Connection
        self._opened = False
        self._tail_in_doubt = False

    async def open(self, new_format: int) -> int:
        return await self._run("open", self._open, new_format)

    async def read(self) -> AsyncIterator[Entry]:
        ((head,),) = await self._run("read", lambda: self._db.execute("SELECT checkpoint FROM head").fetchall())
        for query in (
            "SELECT checkpoint, data, 1 FROM chunks WHERE checkpoint = ? ORDER BY id",
            "SELECT last_index, data, 0 FROM log WHERE last_index > ? ORDER BY last_index",
        ):
            cursor = await self._run("read", self._db.execute, query, (head,))
            while rows := await self._run("read", cursor.fetchmany, 64):
                for index, data, is_chunk in rows:
                    yield Entry(index, data, bool(is_chunk))

    async def append(self, after: int, entry: Entry) -> None:
        await self._run("write", self._append, after, entry)

    async def checkpoint(self, index: int, chunks: AsyncIterable[bytes]) -> None:
        execute = self._db.execute
        await self._run("write", execute, "DELETE FROM chunks WHERE checkpoint != (SELECT checkpoint FROM head)")
        async for chunk in chunks:
            await self._run("write", execute, "INSERT INTO chunks (checkpoint, data) VALUES (?, ?)", (index, chunk))
        await self._run("write", self._seal, index)

    async def close(self) -> None:
        if self._opened:
            self._opened = False
            await self._run("close", self._db.close)
        self._thread.shutdown()

    async def _run(self, verb: str, call: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, call, *arguments)
        except (sqlite3.Error, OSError) as error:
            busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            cause = "another agent is using it" if busy else error
            raise JournalError(f"cannot {verb} the journal {self._path}: {cause}") from error

    def _open(self, new_format: int) -> int:
        self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._path.touch(mode=0o600)
        self._db = db = sqlite3.connect(self._path, isolation_level=None, timeout=0)
        self._opened = True
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA journal_size_limit = 16777216")
        stored: int = db.execute("PRAGMA user_version").fetchone()[0]
        if not stored:
            db.executescript(SCHEMA.format(format=new_format))
        return stored or new_format

    def _append(self, after: int, entry: Entry) -> None:
        # A write that reported failure may have reached the disk all the same. The store has taken it back.
        if self._tail_in_doubt:
            self._db.execute("DELETE FROM log WHERE last_index > ?", (after,))
        self._tail_in_doubt = True
        self._db.execute("INSERT INTO log VALUES (?, ?)", (entry.index, entry.data))
        self._tail_in_doubt = False

    def _seal(self, index: int) -> None:
        with self._db:
            self._db.execute("BEGIN")
            self._db.execute("UPDATE head SET checkpoint = ?", (index,))
            self._db.execute("DELETE FROM chunks WHERE checkpoint != ?", (index,))
            self._db.execute("DELETE FROM log WHERE last_index <= ?", (index,))
