"""Network namespaces that are kept alive by a mount on a file."""

import concurrent.futures
import ctypes
import errno
import fcntl
import os
import socket
import struct
from pathlib import Path

CLONE_NEWNET = 0x40000000
MS_BIND, MNT_DETACH = 1 << 12, 2
SIOCSIFFLAGS = 0x8914
LOOPBACK_UP = struct.pack("16sH22x", b"lo", 0x1 | 0x8 | 0x40)

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), f"cannot {what}: {os.strerror(ctypes.get_errno())}")


def pin(source: str, path: Path) -> None:
    path.touch()
    _check(_libc.mount(os.fsencode(source), os.fsencode(path), None, MS_BIND, None), f"mount {path}")


def create(path: Path) -> None:
    """A new namespace with only its loopback interface."""

    def move_in() -> None:
        _check(_libc.unshare(CLONE_NEWNET), "make a network namespace")
        with socket.socket() as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, LOOPBACK_UP)
        pin("/proc/thread-self/ns/net", path)

    # The thread ends up inside the namespace, so it must never be used again.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(move_in).result()


def exists(path: Path) -> bool:
    return path.exists() and path.stat().st_dev == os.stat("/proc/self/ns/net").st_dev


def remove(path: Path) -> None:
    if exists(path) and _libc.umount2(os.fsencode(path), MNT_DETACH) != 0 and ctypes.get_errno() != errno.EINVAL:
        _check(-1, f"unmount {path}")
    path.unlink(missing_ok=True)
