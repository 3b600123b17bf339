"""The supervisor's event loop. asyncio would double the process's memory."""

import ctypes
import heapq
import itertools
import logging
import os
import select
import struct
import time
from collections.abc import Callable
from pathlib import Path

log = logging.getLogger(__name__)
libc = ctypes.CDLL(None, use_errno=True)

Callback = Callable[[], object]
IN_MODIFY = 2
INOTIFY_EVENT = struct.Struct("iIII")
QUIET_S = 0.01  # Changes to files are gathered for this long, so that a chatty task costs little.
POLL_S = 0.1  # For files that inotify had no room for.
LONGEST_SLEEP_S = 1.0  # epoll does not count the time for which the machine is suspended.


def now() -> float:
    """The same in every process, and running while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()
        self._watches: dict[int, Callback] = {}
        self._inotify: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._inotify >= 0:
            self.on_readable(self._inotify, self._files_changed)

    def on_readable(self, fd: int, callback: Callback) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        self._readers[fd] = callback

    def forget(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._epoll.unregister(fd)

    def after(self, delay_s: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (now() + delay_s, next(self._order), callback))

    def watch(self, path: Path, callback: Callback) -> int:
        """Calls back when the file may have grown, until `unwatch` gets the number that this returns."""
        watch: int = libc.inotify_add_watch(self._inotify, os.fsencode(path), IN_MODIFY)
        if watch < 0:
            watch = -1 - next(self._order)
            self.after(POLL_S, lambda: self._poll(watch))
        self._watches[watch] = callback
        return watch

    def unwatch(self, watch: int) -> None:
        if self._watches.pop(watch, None) and watch >= 0:
            libc.inotify_rm_watch(self._inotify, watch)

    def turn(self) -> None:
        sleep_s = max(0.0, self._timers[0][0] - now()) if self._timers else LONGEST_SLEEP_S
        # A callback may close a descriptor that is also ready, and open another under its number.
        ready = [(fd, self._readers[fd]) for fd, _ in self._epoll.poll(min(sleep_s, LONGEST_SLEEP_S))]
        for fd, callback in ready:
            if self._readers.get(fd) is callback:
                _run(callback)
        started = now()
        while self._timers and self._timers[0][0] <= started:
            _run(heapq.heappop(self._timers)[2])

    def _poll(self, watch: int) -> None:
        if callback := self._watches.get(watch):
            self.after(POLL_S, lambda: self._poll(watch))
            callback()

    def _files_changed(self) -> None:
        self.forget(self._inotify)
        self.after(QUIET_S, lambda: self.on_readable(self._inotify, self._files_changed))
        changed = {event[0] for event in INOTIFY_EVENT.iter_unpack(os.read(self._inotify, 1 << 16))}
        overflowed = -1 in changed
        for watch in list(self._watches) if overflowed else changed:
            if callback := self._watches.get(watch):
                _run(callback)


def _run(callback: Callback) -> None:
    try:
        callback()
    except Exception:  # Trouble with one task must not cost the others their supervisor.
        log.exception("a step failed")
