"""`var lock`: a command that runs only while a lease is held."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator

from steppe.cli import text
from steppe.cli.command import Call, command
from steppe.cli.commands.variable import route
from steppe.cli.flags import UsageError, duration, number, switch
from steppe.errors import Conflict, SteppeError, Unavailable
from steppe.transport import ApiError, Document, Transport, Unreachable

_RENEWALS_PER_TTL = 3
_RETRY_S = 1
_GRACE_S = 5


@command(
    "<path> <command>...",
    duration("ttl", "How long the lock outlasts its last renewal. Default: 15s."),
    duration("delay", "How long a lock that ran out stays out of others' reach. Default: 15s."),
    switch("early-return", "If another holds the lock, exit with 0 and run nothing."),
    number("max-retry", "How often to try again when the agent fails to answer. Default: 5."),
    duration("backoff", "The pause between tries. Default: 1s."),
    switch("shell", "Run the command through the shell. Default: true."),
    switch("verbose", "Say when the lock is taken and released, on standard error."),
    examples=("locks/migrate ./migrate.sh", "-early-return -ttl 30s locks/backup 'pg_dump -f db.sql db'"),
    doing="locking variable",
    flags_first=True,
)
def lock(call: Call) -> int:
    """Waits for the lock, runs the command, and releases the lock. If the lock cannot be renewed in time, the
    command and its children are killed before another can get it. The command's exit code becomes this one's."""
    ttl_ns, delay_ns = call.flags.duration_ns("ttl", "15s"), call.flags.duration_ns("delay", "15s")
    if ttl_ns <= 0:
        raise UsageError("-ttl must be positive")
    path = route(call.args[0])
    taken = _acquire(call, path, {"TTL": text.span(ttl_ns), "LockDelay": text.span(delay_ns)})
    if taken is None:
        call.out.note("Another holds the lock, so the command was not run")
        return 0
    held, since = taken
    _tell(call, "Lock acquired")
    lease = _Lease(Transport(call.api.settings), path, held, ttl_ns / text.SECOND_NS, since)
    try:
        code = _run(call, lease, grace_s=min(_GRACE_S, delay_ns / text.SECOND_NS / 2))
    finally:
        lease.end()
        if not lease.is_lost:
            _release(call, path, held)
    return code


def _tell(call: Call, message: str) -> None:
    if call.verbose:
        call.out.note(message)


def _release(call: Call, path: str, held: Document) -> None:
    try:
        call.api.put(path, held, {"lock-release": "true"})
        _tell(call, "Lock released")
    except SteppeError as error:
        call.out.warn(f"The lock was not released, and will run out by itself: {error}")


def _acquire(call: Call, path: str, terms: Document) -> tuple[Document, float] | None:
    """The request that renews and releases the lock, and when it was asked for."""
    retries = call.flags.number("max-retry") if "max-retry" in call.flags else 5
    pause_s, failures = call.flags.duration_ns("backoff", "1s") / text.SECOND_NS, 0
    with call.out.waiting("Waiting for the lock"):
        while True:
            asked = time.monotonic()
            try:
                # Taking a lock writes the variable, so its items go along or they would be lost.
                request = {"Items": (call.api.find(path) or {}).get("Items"), "Lock": terms}
                taken = call.api.put(path, request, {"lock-acquire": "true"})
                return {name: taken[name] for name in ("Namespace", "Path", "Lock")}, asked
            except (ApiError, Unreachable) as error:
                if error.status == Conflict.status and call.flags.on("early-return"):
                    return None
                failures = 0 if error.status == Conflict.status else failures + 1
                if failures and (error.status < 500 or failures > (retries or 0)):
                    raise
            time.sleep(max(pause_s, 0.05))


class _Lease:
    """Renews a lock from a thread, so that a request that hangs cannot hide that time has run out."""

    def __init__(self, api: Transport, path: str, held: Document, ttl_s: float, since: float) -> None:
        self.expires = since + ttl_s
        self._ended = threading.Event()
        threading.Thread(target=self._renew, args=(api, path, held, ttl_s), daemon=True).start()

    @property
    def is_lost(self) -> bool:
        return time.monotonic() >= self.expires

    def end(self) -> None:
        self._ended.set()

    def _renew(self, api: Transport, path: str, held: Document, ttl_s: float) -> None:
        pause_s = ttl_s / _RENEWALS_PER_TTL
        while not self._ended.wait(pause_s):
            asked = time.monotonic()
            try:
                api.put(path, held, {"lock-renew": "true"})
                self.expires, pause_s = asked + ttl_s, ttl_s / _RENEWALS_PER_TTL
            except SteppeError as error:
                if error.status < 500:
                    self.expires = 0
                    return
                pause_s = _RETRY_S


@contextlib.contextmanager
def _passing_signals(child: subprocess.Popen[bytes]) -> Iterator[None]:
    passed = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    before = [signal.signal(each, lambda number, _: _signal_group(child, number)) for each in passed]
    try:
        yield
    finally:
        for each, handler in zip(passed, before, strict=True):
            signal.signal(each, handler)


def _signal_group(child: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, number)


def _exits_within(child: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
    return child.returncode is not None


def _run(call: Call, lease: _Lease, grace_s: float) -> int:
    words = call.args[1:]
    argv = [os.environ.get("SHELL") or "/bin/sh", "-c", " ".join(words)] if call.flags.on("shell", True) else words
    child = subprocess.Popen(argv, start_new_session=True)
    with _passing_signals(child):
        while not lease.is_lost:
            if _exits_within(child, 0.2):
                return child.returncode if child.returncode >= 0 else 128 - child.returncode
        _signal_group(child, signal.SIGTERM)
        _exits_within(child, grace_s)
        _signal_group(child, signal.SIGKILL)
        child.wait()
    raise Unavailable("The lock could not be renewed, so the command was stopped")
