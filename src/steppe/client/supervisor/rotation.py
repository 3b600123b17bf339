"""Log files that are numbered, limited in size, and few."""

import contextlib
import logging
import os
import stat

log = logging.getLogger(__name__)

LINE_SEARCH_BYTES = 32 * 1024


class RotatingLog:
    """Appends to `folder/name.N`. The task can write to that folder, so no link in it is followed."""

    def __init__(self, folder: str, name: str, max_files: int, max_file_bytes: int) -> None:
        self._folder, self._prefix = folder, name + "."
        self._max_files, self._max_file_bytes = max(1, max_files), max(1, max_file_bytes)
        self._index: int | None = None
        self._failing = False
        self.write(b"")

    def write(self, data: bytes) -> None:
        """Drops what cannot be written: a full disk must not hold up the task."""
        try:
            folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                self._write(folder, data)
            finally:
                os.close(folder)
        except OSError as error:
            if not self._failing:
                log.warning("dropping output for %s/%s*: %s", self._folder, self._prefix, error)
            self._failing = True
        else:
            self._failing = False

    def _write(self, folder: int, data: bytes) -> None:
        if self._index is None:
            self._index = max(self._indexes(folder), default=0)
        while data := data[self._append(folder, data) :]:
            self._index += 1
            for index in self._indexes(folder):
                if index <= self._index - self._max_files:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(f"{self._prefix}{index}", dir_fd=folder)

    def _append(self, folder: int, data: bytes) -> int:
        """How much of the data the current file took."""
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(f"{self._prefix}{self._index}", flags, 0o644, dir_fd=folder), "wb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return 0
            room = max(0, self._max_file_bytes - status.st_size)
            if len(data) > room:
                room = data.rfind(b"\n", max(0, room - LINE_SEARCH_BYTES), room) + 1 or room
            return file.write(memoryview(data)[:room])

    def _indexes(self, folder: int) -> list[int]:
        suffixes = (name.removeprefix(self._prefix) for name in os.listdir(folder) if name.startswith(self._prefix))
        return [int(suffix) for suffix in suffixes if suffix.isascii() and suffix.isdigit()]
