"""The agent's own log: its format, and following it from afar."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Iterator
from typing import Final

from steppe.errors import Invalid
from steppe.model.record import Record
from steppe.rpc.channel import Channel
from steppe.rpc.methods import NOTHING, StreamMethod

_LEVELS: Final = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "off": logging.CRITICAL + 1,
}
_LEVEL_NAMES: Final = {"WARNING": "WARN", "CRITICAL": "ERROR"}
FOLLOWER_LINES: Final = 1024


class Following(Record, frozen=True):
    level: str = "info"
    as_json: bool = False


MONITOR = StreamMethod("agent.monitor", Following, NOTHING, bytes)


def parse_level(name: str) -> int:
    if (level := _LEVELS.get(name.lower())) is None:
        raise Invalid(f"Unknown log level {name[:40]!r}: use trace, debug, info, warn, error or off")
    return level


class LogFormat(logging.Formatter):
    """The text and JSON forms that Nomad's log has, so that the same collectors read it."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{int(record.msecs):03d}Z"
        level, module = _LEVEL_NAMES.get(record.levelname, record.levelname), record.name.removeprefix("steppe.")
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            line = {"@timestamp": when, "@level": level.lower(), "@module": module, "@message": record.getMessage()}
            return json.dumps(line | {"error": trace} if trace else line)
        # Further lines are indented, so that nobody's text can pass for an entry of its own.
        message = "\n    ".join(f"{record.getMessage()}\n{trace}".splitlines())
        return f"{when} {f'[{level}]':7} {module}: {message}"


def add_handler(handler: logging.Handler) -> None:
    logging.getLogger().addHandler(handler)
    _set_threshold()


def remove_handler(handler: logging.Handler) -> None:
    logging.getLogger().removeHandler(handler)
    handler.close()
    _set_threshold()


def _set_threshold() -> None:
    """Steppe logs as much as the keenest handler wants. Libraries stay at warnings."""
    levels = [handler.level for handler in logging.getLogger().handlers if handler.level]
    logging.getLogger("steppe").setLevel(min(levels, default=logging.NOTSET))


class Follower(logging.Handler):
    """A reader that falls behind misses lines, and is told how many."""

    def __init__(self, following: Following) -> None:
        super().__init__(parse_level(following.level))
        self.setFormatter(LogFormat(following.as_json))
        self._loop = asyncio.get_running_loop()
        self._lines: asyncio.Queue[str] = asyncio.Queue(FOLLOWER_LINES)
        self._missed = 0

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._add, self.format(record))

    async def read(self) -> bytes:
        lines = [await self._lines.get()]
        while not self._lines.empty():
            lines.append(self._lines.get_nowait())
        if self._missed:
            notice = f"this monitor fell behind, and missed {self._missed} lines"
            lines.append(self.format(logging.LogRecord(__name__, logging.WARNING, "", 0, notice, None, None)))
            self._missed = 0
        return "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")

    def _add(self, line: str) -> None:
        if self._lines.full():
            self._missed += 1
        else:
            self._lines.put_nowait(line)


@contextlib.contextmanager
def follow_log(following: Following) -> Iterator[Follower]:
    follower = Follower(following)
    add_handler(follower)
    try:
        yield follower
    finally:
        remove_handler(follower)


async def send_log(following: Following, channel: Channel[bytes, None]) -> None:
    with follow_log(following) as follower:
        while True:
            await channel.send(await follower.read())
