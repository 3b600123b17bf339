"""Flags in Go's style: `-json`, `--json`, `-json=false`, `-t VALUE` and `-t=VALUE`."""

import enum
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from steppe.errors import Invalid

_TRUTH = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}
_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


class UsageError(Invalid):
    """The command line is wrong; the command's help says what is right."""


class UnknownFlag(UsageError):
    def __init__(self, name: str, known: Iterable[str]) -> None:
        super().__init__(f"flag provided but not defined: -{name}.{suggestion(name, known, '-')}")
        self.name = name


class Kind(enum.Enum):
    SWITCH = enum.auto()
    TEXT = enum.auto()
    NUMBER = enum.auto()
    DURATION = enum.auto()


class Flag(NamedTuple):
    name: str
    kind: Kind
    placeholder: str
    help: str
    choices: tuple[str, ...] = ()


def switch(name: str, help: str) -> Flag:
    return Flag(name, Kind.SWITCH, "", help)


def option(name: str, placeholder: str, help: str) -> Flag:
    return Flag(name, Kind.TEXT, placeholder, help)


def choice(name: str, choices: Sequence[str], help: str) -> Flag:
    return Flag(name, Kind.TEXT, "|".join(choices), help, tuple(choices))


def number(name: str, help: str) -> Flag:
    return Flag(name, Kind.NUMBER, "N", help)


def duration(name: str, help: str) -> Flag:
    return Flag(name, Kind.DURATION, "DURATION", help)


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    import difflib

    close = difflib.get_close_matches(word, list(known), n=1)
    return f' Did you mean "{prefix}{close[0]}"?' if close else ""


def whole_number(text: str, what: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise UsageError(f'{what} must be a whole number, not "{text}"')
    return int(text)


def duration_ns(text: str, what: str) -> int:
    from steppe.hcl.units import parse_duration

    try:
        return parse_duration(text)
    except Invalid as error:
        raise UsageError(f'{what} must be a duration such as 30s or 1h30m, not "{text}"') from error


def key_values(texts: Iterable[str], what: str) -> dict[str, str]:
    pairs = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not key or not equals:
            # The text is not shown, since it may be a secret.
            raise UsageError(f"{what} must have the form KEY=VALUE")
        pairs[key] = value
    return pairs


class Flags:
    """The values given. Any flag may be repeated; where one value is wanted, the last counts."""

    def __init__(self, values: dict[str, list[str]]) -> None:
        self._values = values

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def names(self) -> list[str]:
        return list(self._values)

    def on(self, name: str, default: bool = False) -> bool:
        return _TRUTH[self.text(name).lower()] if name in self else default

    def text(self, name: str, default: str = "") -> str:
        return self._values[name][-1] if name in self else default

    def texts(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def number(self, name: str) -> int | None:
        return int(self.text(name)) if name in self else None

    def duration_ns(self, name: str, default: str = "0s") -> int:
        return duration_ns(self.text(name, default), f"-{name}")

    def pairs(self, name: str) -> dict[str, str]:
        return key_values(self.texts(name), f"-{name}")

    def exclusive(self, *names: str) -> None:
        given = [f"-{name}" for name in names if self.text(name, "false").lower() != "false"]
        if len(given) > 1:
            raise UsageError(f"{' and '.join(given)} cannot be used together")


def parse(words: Sequence[str], known: Iterable[Flag], *, flags_first: bool = False) -> tuple[Flags, list[str]]:
    """Splits a command line. Known flags may follow arguments, unless those belong to another program."""
    by_name = {flag.name: flag for flag in known}
    values: dict[str, list[str]] = {}
    arguments: list[str] = []
    rest = iter(words)
    for word in rest:
        name, equals, value = word.removeprefix("-").removeprefix("-").partition("=")
        if word == "--":
            arguments.extend(rest)
        elif not word.startswith("-") or word == "-" or (arguments and _INTEGER.fullmatch(word)):
            arguments.append(word)
            if flags_first:
                arguments.extend(rest)
        elif (flag := by_name.get(name)) is None:
            raise UnknownFlag(name, by_name)
        else:
            given = value if equals else "true" if flag.kind is Kind.SWITCH else next(rest, None)
            values.setdefault(name, []).append(_checked(flag, given))
    return Flags(values), arguments


def _checked(flag: Flag, value: str | None) -> str:
    if value is None:
        raise UsageError(f"flag needs an argument: -{flag.name}")
    if flag.kind is Kind.SWITCH and value.lower() not in _TRUTH:
        raise UsageError(f'-{flag.name} must be true or false, not "{value}"')
    if flag.kind is Kind.NUMBER:
        whole_number(value, f"-{flag.name}")
    if flag.kind is Kind.DURATION:
        duration_ns(value, f"-{flag.name}")
    if flag.choices and value not in flag.choices:
        raise UsageError(f'-{flag.name} must be one of {", ".join(flag.choices)}, not "{value}"')
    return value
