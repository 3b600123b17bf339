"""What a client remembers across restarts: values by bucket and key, written in groups behind the caller's back."""

import asyncio
import logging
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec

from steppe.errors import SteppeError

log = logging.getLogger(__name__)

T = TypeVar("T")
Changes = dict[tuple[str, str], bytes | None]

FORMAT = 1
RETRY_S = 1.0


class LocalState:
    """Changes that are made without an `await` between them are stored together or not at all."""

    _db: sqlite3.Connection

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "client-state")
        self._queued: Changes = {}
        self._made = self._stored = 0  # Counts of changes.
        self._wanted, self._progress = asyncio.Event(), asyncio.Condition()
        self._writer: asyncio.Task[None] | None = None

    async def open(self) -> None:
        try:
            await asyncio.wrap_future(self._thread.submit(self._open))
        except (sqlite3.Error, OSError) as error:
            raise SteppeError(f"cannot open the client's state in {self._path}: {error}") from None
        self._writer = asyncio.create_task(self._write_forever())

    async def close(self) -> None:
        if (writer := self._writer) is not None:
            self._writer = None
            writer.cancel()
            await asyncio.wait([writer])
            await self._write_queued()
            await asyncio.wrap_future(self._thread.submit(self._db.close))
        self._thread.shutdown(wait=False)

    async def load(self, bucket: str, kind: type[T]) -> dict[str, T]:
        """What is stored. Changes that are only queued are not seen."""
        query = "SELECT key, value FROM entries WHERE bucket = ? ORDER BY key"
        try:
            rows = await asyncio.wrap_future(self._thread.submit(lambda: self._db.execute(query, (bucket,)).fetchall()))
            return {key: msgspec.msgpack.decode(value, type=kind) for key, value in rows}
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise SteppeError(f"the client's state in {self._path} is damaged ({bucket}): {error}") from None

    def put(self, bucket: str, key: str, value: object) -> None:
        self._queue(bucket, key, msgspec.msgpack.encode(value))

    def delete(self, bucket: str, key: str) -> None:
        self._queue(bucket, key, None)

    async def flush(self) -> None:
        """Waits until every change made so far is durable. On a full disk, that is when there is room again."""
        made = self._made
        async with self._progress:
            await self._progress.wait_for(lambda: self._stored >= made)

    def _queue(self, bucket: str, key: str, value: bytes | None) -> None:
        self._queued[bucket, key] = value
        self._made += 1
        self._wanted.set()

    async def _write_forever(self) -> None:
        while await self._wanted.wait():
            self._wanted.clear()
            while not await self._write_queued():
                await asyncio.sleep(RETRY_S)

    async def _write_queued(self) -> bool:
        changes, made = dict(self._queued), self._made
        try:
            await asyncio.wrap_future(self._thread.submit(self._write, changes))
        except sqlite3.Error as error:
            log.error("cannot write the client's state to %s, so no task can start: %s", self._path, error)
            return False
        self._queued = {key: value for key, value in self._queued.items() if changes.get(key, key) is not value}
        async with self._progress:
            self._stored = made
            self._progress.notify_all()
        return True

    def _open(self) -> None:
        os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))  # It holds the node's secret, and jobs.
        db = self._db = sqlite3.connect(self._path)
        (found,) = db.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            db.close()
            raise SteppeError(
                f"the client's state in {self._path} has format {found}, and this Steppe reads up to {FORMAT}; "
                "run the newer Steppe that wrote it"
            )
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            "CREATE TABLE IF NOT EXISTS entries (bucket TEXT, key TEXT, value BLOB, PRIMARY KEY (bucket, key));"
            + ("" if found == FORMAT else f"PRAGMA user_version = {FORMAT};")
        )

    def _write(self, changes: Changes) -> None:
        with self._db as db:
            for (bucket, key), value in changes.items():
                if value is None:
                    db.execute("DELETE FROM entries WHERE bucket = ? AND key = ?", (bucket, key))
                else:
                    db.execute("REPLACE INTO entries VALUES (?, ?, ?)", (bucket, key, value))
