"""Loop devices. A device keeps its image's file open, and with it the lock on that file, for as long as it lasts."""

import contextlib
import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from pathlib import Path

_SET_FD, _CLEAR_FD, _SET_STATUS, _GET_STATUS, _SET_CAPACITY, _GET_FREE = 0x4C00, 0x4C01, 0x4C04, 0x4C05, 0x4C07, 0x4C82
_AUTOCLEAR = 4
_INFO = struct.Struct("QQ36xI176x")  # loop_info64: the image's device and inode, and the flags.
TRIES = 50


@contextlib.contextmanager
def opened(path: str | Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def is_locked(image: Path) -> bool:
    with opened(image, os.O_RDWR) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextlib.contextmanager
def attach(image: Path, *, read_only: bool, lasting: bool) -> Iterator[str]:
    """A new device, which unless `lasting` goes when nothing has it open or mounted. Raises BlockingIOError."""
    flags = os.O_RDONLY if read_only else os.O_RDWR
    with opened(image, flags) as file, opened("/dev/loop-control", os.O_RDWR) as control:
        fcntl.flock(file, (fcntl.LOCK_SH if read_only else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        for _ in range(TRIES):
            device = f"/dev/loop{fcntl.ioctl(control, _GET_FREE)}"
            with opened(device, flags) as loop:
                try:
                    fcntl.ioctl(loop, _SET_FD, file)
                except OSError as error:
                    if error.errno != errno.EBUSY:  # Or else another process took it first.
                        raise
                    continue
                if not lasting:
                    fcntl.ioctl(loop, _SET_STATUS, _INFO.pack(0, 0, _AUTOCLEAR))
                yield device
                return
    raise OSError(errno.EBUSY, "no loop device is free")


def devices_of(image: Path) -> list[str]:
    wanted, found = image.stat(), []
    for backing in sorted(Path("/sys/block").glob("loop*/loop/backing_file")):
        device = f"/dev/{backing.parts[3]}"
        with contextlib.suppress(OSError):
            if backing.read_text().rstrip("\n").endswith(f"{image.parent.name}/{image.name}"):
                with opened(device, os.O_RDONLY) as loop:
                    if _INFO.unpack(fcntl.ioctl(loop, _GET_STATUS, bytes(_INFO.size)))[1] == wanted.st_ino:
                        found.append(device)
    return found


def release(device: str) -> None:
    """It goes once its last user has closed it."""
    with contextlib.suppress(OSError), opened(device, os.O_RDONLY) as loop:
        fcntl.ioctl(loop, _CLEAR_FD)


def grow(device: str) -> None:
    with opened(device, os.O_RDONLY) as loop:
        fcntl.ioctl(loop, _SET_CAPACITY)
