"""Version numbers, and the requirements that `version` and `semver` constraints put on them."""

import functools
import re
from typing import Final, NamedTuple

from steppe.errors import Invalid

MAX_VERSION_LENGTH: Final = 256

_WORDS: Final = r"[0-9A-Za-z~-]++(?>(?:\.[0-9A-Za-z~-]++)*)"
_VERSION: Final = re.compile(rf"v?(?P<numbers>[0-9]++(?>(?:\.[0-9]++)*))(?P<suffix>{_WORDS})?(?:\+{_WORDS})?")
_OPERATORS: Final = (">=", "<=", "!=", "~>", ">", "<", "=")
_ACCEPTED_ORDERS: Final = {"=": (0,), "!=": (-1, 1), ">": (1,), "<": (-1,), ">=": (0, 1), "<=": (-1, 0)}


class Version(NamedTuple):
    """`numbers` is as written, since `~> 1.2` and `~> 1.2.0` differ. Build metadata is dropped."""

    numbers: tuple[int, ...]
    prerelease: str


class Requirement(NamedTuple):
    operator: str
    version: Version


def parse_version(text: str, *, semver: bool = False) -> Version | None:
    """Takes any count of numbers and a leading `v`. Unless `semver` is set, `1.0beta` means `1.0-beta`."""
    found = _VERSION.fullmatch(text) if len(text) <= MAX_VERSION_LENGTH else None
    if found is None:
        return None
    numbers = tuple(int(number) for number in found["numbers"].split("."))
    suffix = found["suffix"] or ""
    if max(numbers) >= 2**63 or (semver and suffix and not suffix.startswith("-")):
        return None
    return Version(numbers, suffix.removeprefix("-") or suffix)


def compare(left: Version, right: Version) -> int:
    """-1, 0 or 1, by the precedence of Semantic Versioning."""
    one, other = _precedence(left), _precedence(right)
    return (one > other) - (one < other)


@functools.lru_cache(maxsize=1024)
def parse_requirements(text: str, *, semver: bool) -> tuple[Requirement, ...]:
    """Reads a list such as `>= 1.2, < 2`."""
    requirements = []
    for clause in text.split(","):
        written = clause.strip()
        operator = next((operator for operator in _OPERATORS if written.startswith(operator)), "")
        version = parse_version(written.removeprefix(operator).lstrip(), semver=semver)
        if version is None or (semver and operator == "~>"):
            raise Invalid(f'Malformed constraint: {clause!r}; write an operator and a version, such as ">= 1.2.0"')
        requirements.append(Requirement(operator or "=", version))
    return tuple(requirements)


def satisfies(version: Version, requirement: Requirement, *, semver: bool) -> bool:
    operator, bound = requirement
    if not semver and operator not in ("=", "!=") and not _may_order(version, bound):
        return False
    if operator == "~>":
        return _is_compatible(version, bound)
    return compare(version, bound) in _ACCEPTED_ORDERS[operator]


def _may_order(version: Version, bound: Version) -> bool:
    """Outside `semver`, a prerelease is in a range only if the bound is a prerelease of the same release."""
    return not version.prerelease or (bool(bound.prerelease) and _padded(version) == _padded(bound))


def _is_compatible(version: Version, bound: Version) -> bool:
    """`~>` lets only the last number that is written grow."""
    if (bound.prerelease and not version.prerelease) or compare(version, bound) < 0:
        return False
    numbers, fixed = _padded(version), bound.numbers[:-1]
    return len(numbers) >= len(bound.numbers) and numbers[: len(fixed)] == fixed


def _padded(version: Version) -> tuple[int, ...]:
    return version.numbers + (0,) * (3 - len(version.numbers))


def _precedence(version: Version) -> tuple[list[int], bool, list[tuple[bool, int, str]]]:
    numbers = list(version.numbers)
    while numbers and numbers[-1] == 0:
        numbers.pop()
    words = [(False, int(word), "") if word.isdigit() else (True, 0, word) for word in version.prerelease.split(".")]
    return numbers, not version.prerelease, words
