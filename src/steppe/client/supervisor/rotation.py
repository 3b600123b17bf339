"""Log files that are numbered, limited in size, and few."""

import contextlib
import logging
import os
import re
import stat
from collections.abc import Iterator

log = logging.getLogger(__name__)

LINE_SEARCH_BYTES = 32 * 1024
UNNOTED_LIMIT_BYTES = 1024 * 1024  # More than a writer passes on at once.
NOWHERE = (-1, 0)
INDEX = re.compile(r"[0-9]{1,18}")  # Fits 64 bits. A longer number is a name of the task's own.


class RotatingLog:
    """Appends to `folder/name.N`. The task can write to that folder, so no link in it is followed."""

    def __init__(self, folder: str, name: str, max_files: int, max_file_bytes: int) -> None:
        self._folder, self._prefix = folder, name + "."
        self._max_files, self._max_file_bytes = max(1, max_files), max(1, max_file_bytes)
        self._index: int | None = None
        self._failing = False
        self._unnoted = b""
        self.end = NOWHERE  # A file's number and a count of bytes from its start, for a writer to note with its place.
        self.write(b"")

    def resume(self, index: int, size: int) -> None:
        """Goes on from an `end` that was noted. Its writer may have written more and died: that is not repeated."""
        with contextlib.suppress(OSError), self._opened_folder() as folder:
            self._unnoted = self._read_from(folder, index, size)
        if self._unnoted:
            self.end = index, size

    def write(self, data: bytes) -> None:
        """Drops what cannot be written: a full disk must not hold up the task."""
        if self._unnoted.startswith(data) and len(data) < len(self._unnoted):
            self._unnoted, self.end = self._unnoted[len(data) :], (self.end[0], self.end[1] + len(data))
            return
        data, self._unnoted = data.removeprefix(self._unnoted), b""
        try:
            with self._opened_folder() as folder:
                self._write(folder, data)
        except OSError as error:
            if not self._failing:
                log.warning("dropping output for %s/%s*: %s", self._folder, self._prefix, error)
            self._failing, self.end = True, NOWHERE
        else:
            self._failing = False

    @contextlib.contextmanager
    def _opened_folder(self) -> Iterator[int]:
        folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            yield folder
        finally:
            os.close(folder)

    def _read_from(self, folder: int, index: int, skip: int) -> bytes:
        found, indexes = b"", set(self._indexes(folder))
        while index in indexes:
            file = os.open(f"{self._prefix}{index}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            try:
                found += os.pread(file, UNNOTED_LIMIT_BYTES - len(found), skip)
                index, skip = index + 1, max(0, skip - os.fstat(file).st_size)
            finally:
                os.close(file)
        return found

    def _write(self, folder: int, data: bytes) -> None:
        if self._index is None:
            self._index = max(self._indexes(folder), default=0)
        while data := data[self._append(folder, self._index, data) :]:
            self._index += 1
            for index in self._indexes(folder):
                if index <= self._index - self._max_files:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(f"{self._prefix}{index}", dir_fd=folder)

    def _append(self, folder: int, index: int, data: bytes) -> int:
        """How much of the data the file took."""
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(f"{self._prefix}{index}", flags, 0o644, dir_fd=folder), "wb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return 0
            room = max(0, self._max_file_bytes - status.st_size)
            if len(data) > room:
                room = data.rfind(b"\n", max(0, room - LINE_SEARCH_BYTES), room) + 1 or room
            written = file.write(memoryview(data)[:room])
        self.end = index, status.st_size + written
        return written

    def _indexes(self, folder: int) -> list[int]:
        suffixes = (name.removeprefix(self._prefix) for name in os.listdir(folder) if name.startswith(self._prefix))
        return [int(suffix) for suffix in suffixes if INDEX.fullmatch(suffix)]
