"""An allocation's files. No link leads out of its folder, and no task's secrets are served."""

import asyncio
import os
import stat
from collections.abc import AsyncGenerator
from pathlib import Path, PurePath

from steppe.client.beneath import find_beneath, open_beneath, reopen
from steppe.client.folders import is_secret
from steppe.errors import Invalid, PermissionDenied
from steppe.rpc.allocs import FileChunk, FileInfo, Listing, ReadFile

CHUNK_BYTES = 64 << 10
POLL_S = 0.1
_SIGNATURES = {
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"%PDF-": "application/pdf",
    b"\x1f\x8b\x08": "application/x-gzip",
    b"PK\x03\x04": "application/zip",
}


def list_files(root: Path, path: str) -> Listing:
    with find_beneath(root, path, is_secret) as found:
        try:
            names = sorted(os.listdir(f"/proc/self/fd/{found}"))
        except NotADirectoryError:
            raise Invalid(f"{path!r} is not a directory") from None
        except PermissionError:
            raise PermissionDenied(f"{path}: the agent's user may not read it") from None
        files = []
        for name in names:
            try:
                files.append(_describe(name, os.lstat(name, dir_fd=found)))
            except FileNotFoundError:
                continue
    return Listing(tuple(files))


def stat_file(root: Path, path: str) -> FileInfo:
    with find_beneath(root, path, is_secret) as found:
        status, content_type = os.fstat(found), ""
        if stat.S_ISREG(status.st_mode):
            with open(reopen(found, path), "rb") as file:
                content_type = _content_type(path, file.read(512))
    return _describe(PurePath(path).name or root.name, status, content_type)


def _describe(name: str, status: os.stat_result, content_type: str = "") -> FileInfo:
    shown = os.fsencode(name).decode(errors="replace")
    mode = status.st_mode
    return FileInfo(shown, stat.S_ISDIR(mode), status.st_size, stat.filemode(mode), status.st_mtime_ns, content_type)


def _content_type(path: str, head: bytes) -> str:
    for signature, content_type in _SIGNATURES.items():
        if head.startswith(signature):
            return content_type
    if any(byte < 32 and byte not in b"\t\n\f\r\x1b" for byte in head):
        return "application/octet-stream"
    return "application/json" if path.endswith(".json") else "text/plain; charset=utf-8"


def check_position(offset: int, limit: int = 0) -> None:
    if not (0 <= offset < 1 << 62 and limit >= 0):
        raise Invalid("an offset or a limit must be a number of bytes, from 0 up")


async def read_file(root: Path, request: ReadFile) -> AsyncGenerator[FileChunk, None]:
    check_position(request.offset, request.limit)
    path, left = request.path, request.limit or float("inf")
    with open_beneath(root, path, is_secret) as file:
        size = os.fstat(file).st_size
        offset = max(0, size - request.offset) if request.from_end else min(size, request.offset)
        yield FileChunk(file=path, offset=offset)
        while left > 0:
            if data := os.pread(file, int(min(CHUNK_BYTES, left)), offset):
                offset, left = offset + len(data), left - len(data)
                yield FileChunk(data, path, offset)
                continue
            status = os.fstat(file)
            if not request.follow:
                return
            if status.st_nlink == 0:
                yield FileChunk(file=path, offset=offset, event="file deleted")
                return
            if status.st_size < offset:
                offset = 0
                yield FileChunk(file=path, event="file truncated")
            await asyncio.sleep(POLL_S)
