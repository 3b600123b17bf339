"""One agent to a data directory."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from steppe.errors import Conflict, Unavailable


@contextlib.contextmanager
def lock_data_dir(folder: Path) -> Iterator[None]:
    """A POSIX lock, because no child inherits one, and the system lifts it however the agent ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o711)
        lock = os.open(folder / "agent.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise Unavailable(f"cannot use the data directory {folder}: {error.strerror}") from None
    try:
        _take(lock, folder)
        yield
    finally:
        os.close(lock)


def _take(lock: int, folder: Path) -> None:
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            raise Unavailable(f"cannot lock the data directory {folder}: {error.strerror}") from None
        holder = os.read(lock, 32).decode(errors="replace").strip()
        who = f"another agent (process {holder})" if holder else "another agent"
        raise Conflict(f"{who} is using the data directory {folder}; stop it, or choose another `data_dir`") from None
    with contextlib.suppress(OSError):  # The ID only serves the message above, and a full disk is no cause to stop.
        os.ftruncate(lock, 0)
        os.write(lock, f"{os.getpid()}\n".encode())
