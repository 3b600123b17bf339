"""Moves a finished download into a folder where running tasks may be planting links."""

import contextlib
import errno
import os
import shutil
import threading
from pathlib import Path

from steppe.client.drivers.paths import open_child, sync_folder
from steppe.client.drivers.users import User
from steppe.errors import Invalid, Unavailable

DEEPEST = 100


def check_links(root: Path) -> None:
    """`root` must have a name that nobody could foresee, or a link could leave it and come back by that name."""
    real_root = root.resolve()
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in (*folders, *files)):
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(real_root):
                raise Invalid(f"the link {str(path.relative_to(root))!r} points outside the artifact")


def install(
    source: Path, folder: int, name: str, owner: User | None, cancelled: threading.Event, depth: int = 0
) -> None:
    """Puts `source` at `name`. A folder is merged with one that is there, and anything else is replaced.

    What it holds is synced, as an artifact is fetched only once. The caller syncs `folder`.
    """
    if cancelled.is_set():
        raise Unavailable("cancelled")
    if depth > DEEPEST:
        raise Invalid(f"the artifact has folders nested more than {DEEPEST} deep")
    if source.is_dir() and not source.is_symlink():
        inner = open_child(folder, name, create=True)
        try:
            if owner:
                os.fchown(inner, owner.uid, owner.gid)
            for child in source.iterdir():
                install(child, inner, child.name, owner, cancelled, depth + 1)
            sync_folder(inner)
        finally:
            os.close(inner)
        return
    if not source.is_symlink():
        with source.open("rb") as file:
            os.fsync(file.fileno())
    try:
        os.replace(source, name, dst_dir_fd=folder)
    except OSError as error:
        if error.errno != errno.EXDEV:  # `secrets` is a file system of its own.
            raise
        _copy(source, folder, name)
    if owner:
        os.chown(name, owner.uid, owner.gid, dir_fd=folder, follow_symlinks=False)


def _copy(source: Path, folder: int, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)
    if source.is_symlink():
        os.symlink(os.readlink(source), name, dir_fd=folder)
        return
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, source.stat().st_mode & 0o777, dir_fd=folder)
    with open(fd, "wb") as copy, source.open("rb") as original:
        shutil.copyfileobj(original, copy)
