"""All that a command prints: colour and progress on a terminal, plain lines anywhere else."""

import contextlib
import enum
import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from steppe.cli.text import harmless, now
from steppe.errors import Invalid

_CLEAR_LINE = "\r\x1b[K"
_QUIET_S = 0.4
_FRAME_S = 0.1


class Style(enum.StrEnum):
    PLAIN = ""
    BOLD = "1"
    RED = "31"
    GREEN = "32"
    YELLOW = "33"


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


class Console:
    def __init__(self, *, no_color: bool = False, force_color: bool = False) -> None:
        environ = os.environ
        self._no_color = no_color or bool(environ.get("NO_COLOR") or environ.get("NOMAD_CLI_NO_COLOR"))
        self._force_color = force_color or bool(environ.get("NOMAD_CLI_FORCE_COLOR"))
        self._lock = threading.Lock()
        self._spinning = False
        self._redrawable_rows = 0

    @property
    def is_terminal(self) -> bool:
        return _is_terminal(sys.stdout)

    def say(self, text: str = "", style: Style = Style.PLAIN) -> None:
        self._print(sys.stdout, text, style)

    def warn(self, text: str) -> None:
        self._print(sys.stderr, text, Style.YELLOW)

    def error(self, text: str) -> None:
        self._print(sys.stderr, text, Style.RED)

    def note(self, text: str) -> None:
        """Something for the reader that a pipe should not get."""
        self._print(sys.stderr, text, Style.PLAIN)

    def section(self, title: str, body: str) -> None:
        """A titled block after a blank line. An empty one is left out."""
        if body:
            self.say(f"\n{title}", Style.BOLD)
            self.say(body)

    def step(self, text: str, style: Style = Style.BOLD) -> None:
        self.say(f"==> {now()}: {text}", style)

    def detail(self, text: str) -> None:
        self.say(f"    {now()}: {text}")

    def raw(self, data: bytes, *, to_stderr: bool = False) -> None:
        """Bytes that were asked for as they are: a file, a log, a value."""
        stream = (sys.stderr if to_stderr else sys.stdout).buffer
        with self._lock:
            self._clear_spinner()
            stream.write(data)
            stream.flush()

    def content(self, text: str) -> None:
        """Users' text: exact for a pipe or a file, and harmless for a terminal."""
        self.raw((harmless(text.replace("\r\n", "\n")) if self.is_terminal else text).encode(errors="replace"))

    def redraw(self, text: str) -> None:
        """Prints a block. On a terminal it replaces the block before, if nothing was printed since."""
        if not self.is_terminal:
            self.say(text)
            return
        columns, rows = os.get_terminal_size(sys.stdout.fileno())
        if 0 < self._redrawable_rows < (rows or 24):
            self.raw(f"\x1b[{self._redrawable_rows}F\x1b[J".encode())
        self.say(text)
        self._redrawable_rows = sum(max(len(line) - 1, 0) // (columns or 80) + 1 for line in harmless(text).split("\n"))

    def confirm(self, question: str, skip_flag: str = "-yes") -> bool:
        self.raw(harmless(f"{question} [y/N] ").encode(), to_stderr=True)
        answer = sys.stdin.readline()
        if not answer:
            self.note("")
            raise Invalid(
                f"No answer came on standard input, so nothing was done. Use {skip_flag} to go ahead unasked."
            )
        return answer.strip().lower() in ("y", "yes")

    @contextlib.contextmanager
    def waiting(self, label: str) -> Iterator[None]:
        """Shows a terminal that a long wait is alive, and how long it has lasted."""
        if not _is_terminal(sys.stderr):
            yield
            return
        done = threading.Event()
        spinner = threading.Thread(target=self._spin, args=(harmless(label), done), daemon=True)
        spinner.start()
        try:
            yield
        finally:
            done.set()
            spinner.join()
            with self._lock:
                self._clear_spinner()

    def _spin(self, label: str, done: threading.Event) -> None:
        started = time.monotonic()
        frames = itertools.cycle("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏")
        done.wait(_QUIET_S)
        while not done.wait(_FRAME_S):
            with self._lock, contextlib.suppress(OSError):
                width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                line = f"  {next(frames)} {label} ({time.monotonic() - started:.0f}s)"
                sys.stderr.write(_CLEAR_LINE + line[: width - 1])
                sys.stderr.flush()
                self._spinning = True

    def _clear_spinner(self) -> None:
        if self._spinning:
            sys.stderr.write(_CLEAR_LINE)
            sys.stderr.flush()
            self._spinning = False

    def _print(self, stream: TextIO, text: str, style: Style) -> None:
        text = harmless(text.replace("\r\n", "\n"))
        if style and not self._no_color and (self._force_color or _is_terminal(stream)):
            text = f"\x1b[{style}m{text}\x1b[0m"
        with self._lock:
            self._clear_spinner()
            self._redrawable_rows = 0
            stream.write(text + "\n")
            stream.flush()
