"""Moves the test's thread, and so every process that it starts, into another network namespace."""

import contextlib
import ctypes
import os
import subprocess

from tests.support import needs

CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def _returning():
    with open("/proc/thread-self/ns/net") as home:
        try:
            yield
        finally:
            _check(_libc.setns(home.fileno(), CLONE_NEWNET))


@contextlib.contextmanager
def private():
    """A new namespace that has only loopback."""
    needs.root()
    ip = needs.program("ip", "iproute2")
    with _returning():
        _check(_libc.unshare(CLONE_NEWNET))
        subprocess.run([ip, "link", "set", "lo", "up"], check=True)
        yield


@contextlib.contextmanager
def entered(path):
    with _returning(), open(path) as namespace:
        _check(_libc.setns(namespace.fileno(), CLONE_NEWNET))
        yield
