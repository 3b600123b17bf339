"""Signals by name."""

import signal

from steppe.errors import Invalid

NAMES = tuple(sorted(name for name in signal.Signals.__members__ if not name.startswith("SIGRT")))


def signal_number(name: str) -> int:
    """Takes `SIGHUP`, `sighup` or `HUP`."""
    found = signal.Signals.__members__.get("SIG" + name.upper().removeprefix("SIG"))
    if found is None:
        raise Invalid(f"unknown signal {name!r}; use one of {', '.join(NAMES)}")
    return int(found)


def signal_in(status: int) -> int:
    """The signal that a shell's exit status stands for, or 0."""
    return status - 128 if 128 < status <= 128 + signal.SIGRTMAX else 0
