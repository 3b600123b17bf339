"""The operators of constraints and affinities."""

import functools
import re
from collections.abc import Callable
from typing import Final

import re2

from steppe.errors import Invalid
from steppe.model import versions

_INTEGER: Final = re.compile(r"[+-]?[0-9]{1,19}")
_DECIMAL: Final = re.compile(
    r"[+-]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[+-]?[0-9]++)?|inf|infinity)|nan", re.I | re.A
)


def matches(operand: str, left: str | None, right: str | None) -> bool:
    """None is an attribute that the node lacks. An unknown operand or a malformed pattern matches nothing.

    `distinct_hosts` and `distinct_property` always match: they depend on other allocations, not on one node.
    """
    match operand:
        case "distinct_hosts" | "distinct_property":
            return True
        case "is_set":
            return left is not None
        case "is_not_set":
            return left is None
        case "!=" | "not":
            return (left or "") != (right or "")
    test = _TESTS.get(operand)
    if test is None or left is None or right is None:
        return False
    try:
        return test(left, right)
    except Invalid:
        return False


@functools.lru_cache(maxsize=256)
def compile_regexp(pattern: str) -> Callable[[str], bool]:
    """A test of whether a text holds a match. It takes linear time, so a user's pattern cannot stall the server."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = 1 << 20
    try:
        search = re2.compile(_utf8(pattern), options).search
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise Invalid(f"error parsing regexp: {reason}") from None
    return lambda text: search(_utf8(text)) is not None


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")


def _less(left: str, right: str, *, or_equal: bool) -> bool:
    """Orders two integers as integers, two numbers as numbers, and all else as text."""
    if _INTEGER.fullmatch(left) and _INTEGER.fullmatch(right):
        return int(left) <= int(right) if or_equal else int(left) < int(right)
    if _DECIMAL.fullmatch(left) and _DECIMAL.fullmatch(right):
        return float(left) <= float(right) if or_equal else float(left) < float(right)
    return left <= right if or_equal else left < right


def _in_range(left: str, right: str, *, semver: bool) -> bool:
    version = versions.parse_version(left)
    return version is not None and all(
        versions.satisfies(version, requirement, semver=semver)
        for requirement in versions.parse_requirements(right, semver=semver)
    )


def _members(text: str) -> set[str]:
    return {member.strip() for member in text.split(",")}


_TESTS: Final[dict[str, Callable[[str, str], bool]]] = {
    **dict.fromkeys(("=", "==", "is"), lambda left, right: left == right),
    "<": lambda left, right: _less(left, right, or_equal=False),
    "<=": lambda left, right: _less(left, right, or_equal=True),
    ">": lambda left, right: _less(right, left, or_equal=False),
    ">=": lambda left, right: _less(right, left, or_equal=True),
    "regexp": lambda left, right: compile_regexp(right)(left),
    "version": functools.partial(_in_range, semver=False),
    "semver": functools.partial(_in_range, semver=True),
    **dict.fromkeys(("set_contains", "set_contains_all"), lambda left, right: _members(right) <= _members(left)),
    "set_contains_any": lambda left, right: not _members(right).isdisjoint(_members(left)),
}
