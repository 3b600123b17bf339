"""Runs a helper program to its end."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from steppe.errors import Unavailable

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Outcome(NamedTuple):
    code: int
    stdout: bytes
    stderr: bytes

    @property
    def complaint(self) -> str:
        return (self.stderr or self.stdout).decode(errors="replace").strip()[-1000:] or f"exit status {self.code}"


def search_path() -> str:
    return os.pathsep.join(filter(None, [os.environ.get("PATH"), SYSTEM_PATH]))


async def run_program(
    argv: Sequence[str], *, timeout_s: float, env: Mapping[str, str] | None = None, stdin: bytes = b""
) -> Outcome:
    """Raises Unavailable if the program cannot be run or takes too long. Cancelling kills it and its children."""
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *argv,
            stdin=pipe if stdin else asyncio.subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            env={"PATH": search_path(), **(env or {})},
            start_new_session=True,
        )
    except OSError as error:
        raise Unavailable(f"cannot run {argv[0]}: {error.strerror}") from None
    try:
        async with asyncio.timeout(timeout_s):
            stdout, stderr = await process.communicate(stdin or None)
            return Outcome(await process.wait(), stdout, stderr)
    except TimeoutError:
        raise Unavailable(f"{argv[0]} did not finish within {timeout_s:g} s") from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
