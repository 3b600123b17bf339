"""Readying a volume for a task: its owner, its mode, and a folder within it."""

import contextlib
import os
import stat
from pathlib import Path

from steppe.client.drivers.paths import parts_beneath
from steppe.csi.mounts import bind, unmount
from steppe.errors import Invalid
from steppe.model.job.volumes import VolumeRequest

_FOLDER = os.O_RDONLY | os.O_DIRECTORY


def set_owner_and_mode(root: Path, request: VolumeRequest) -> None:
    if request.owner:
        user, _, group = request.owner.partition(":")
        os.chown(root, int(user), int(group or -1))
    if request.mode:
        root.chmod(int(request.mode, 8))


def pin_sub_path(root: Path, sub_path: str, pin: Path, *, create: bool) -> Path:
    """A path to `sub_path`, which follows no link.

    Another task could swap the folder for a link once it is checked, so root binds the open folder to `pin`.
    """
    parts = parts_beneath(sub_path)
    folder = os.open(root, _FOLDER)
    try:
        for name in parts:
            parent, folder = folder, _enter(folder, name, sub_path, create)
            os.close(parent)
        if os.geteuid():
            return root.joinpath(*parts)
        pin.mkdir(parents=True, exist_ok=True)
        unmount(pin, lazily=True)
        bind(f"/proc/self/fd/{folder}", pin)
        return pin
    finally:
        os.close(folder)


def _enter(parent: int, name: str, sub_path: str, create: bool) -> int:
    """A new folder gets the owner and the mode of its parent."""
    made = False
    if create:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=parent)
            made = True
    try:
        folder = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=parent)
    except OSError as error:
        raise Invalid(f"sub_path {sub_path!r} must name folders, and no links: {name}: {error.strerror}") from None
    if made:
        like = os.fstat(parent)
        with contextlib.suppress(PermissionError):
            os.fchown(folder, like.st_uid, like.st_gid)
        os.fchmod(folder, stat.S_IMODE(like.st_mode))
    return folder


def unpin_all(pins: Path) -> None:
    if pins.is_dir():
        for pin in pins.iterdir():
            unmount(pin, lazily=True)
            pin.rmdir()
        pins.rmdir()
