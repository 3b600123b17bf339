"""The `filter` language of list routes, such as `Status == "running" and "dc1" in Datacenters`."""

import re
from collections.abc import Callable
from typing import Any, Final

from steppe.errors import Invalid
from steppe.model.matching import compile_regexp

MAX_LENGTH: Final = 4096
MAX_DEPTH: Final = 32
MAX_STEPS: Final = 100_000  # Items that `any` and `all` may visit in one record.

_TOKEN: Final = re.compile(
    r"""\s*+( "(?>(?:[^"\\]|\\.)*)" | `[^`]*+` | [=!]= | [(){},\[\]] | -?\.?[\w/]++(?>(?:\.[\w/]++)*) )""",
    re.VERBOSE | re.S,
)
_ESCAPE: Final = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)", re.S)
_ESCAPES: Final = dict(zip('abfnrtv\\"', '\a\b\f\n\r\t\v\\"', strict=True))
_BOOLS: Final = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}


class _Scope:
    """One record, and the names that enclosing `any` and `all` clauses have bound."""

    def __init__(self, record: Any) -> None:
        self.record = record
        self.names: dict[str, Any] = {}
        self.steps = 0

    def select(self, path: list[str]) -> Any:
        """A key that is absent below the top gives None, as does a path through a null."""
        value = self.names if path[0] in self.names else self.record
        if isinstance(value, dict) and path[0] not in value:
            raise Invalid(f'failed to apply the filter: there is no field "{path[0]}"')
        for part in path:
            if isinstance(value, dict):
                value = value.get(part)
            elif isinstance(value, list | tuple) and re.fullmatch(r"[0-9]{1,9}", part):
                value = value[int(part)] if int(part) < len(value) else None
            elif value is not None:
                raise Invalid(f'failed to apply the filter: {".".join(path)} cannot be followed at "{part}"')
        return value


_Test = Callable[[_Scope], bool]


def compile_filter(text: str) -> Callable[[Any], bool]:
    """The result raises Invalid for a record that the filter does not fit, such as one without a named field."""
    test = _Parser(text).parse()
    return lambda record: test(_Scope(record))


def _unreadable(reason: str) -> Invalid:
    return Invalid(f"failed to read filter expression: {reason}")


def _tokens(text: str) -> list[str]:
    if len(text) > MAX_LENGTH:
        raise _unreadable(f"it is longer than {MAX_LENGTH} characters")
    tokens, position, end = [], 0, len(text.rstrip())
    while position < end:
        if (found := _TOKEN.match(text, position)) is None:
            raise _unreadable(f"cannot read {text[position : position + 20].strip()!r}; put values in double quotes")
        tokens.append(found[1])
        position = found.end()
    return tokens


def _unescape(found: re.Match[str]) -> str:
    if len(found[1]) > 1:
        return chr(int(found[1][1:], 16))
    if found[1] not in _ESCAPES:
        raise _unreadable(f"{found[0]} is no escape; put a regular expression in backticks")
    return _ESCAPES[found[1]]


class _Parser:
    def __init__(self, text: str) -> None:
        self.rest = _tokens(text)[::-1]

    def parse(self) -> _Test:
        test = self._either(0)
        if self.rest:
            raise self._expected("and, or, or the end")
        return test

    def _expected(self, wanted: str) -> Invalid:
        return _unreadable(f"expected {wanted}, found {self.rest[-1] if self.rest else 'the end'}")

    def _take(self, *words: str) -> bool:
        if self.rest[: -len(words) - 1 : -1] != list(words):
            return False
        del self.rest[-len(words) :]
        return True

    def _need(self, word: str) -> None:
        if not self._take(word):
            raise self._expected(word)

    def _either(self, depth: int) -> _Test:
        choices = [[self._term(depth)]]
        while (is_or := self._take("or")) or self._take("and"):
            if is_or:
                choices.append([])
            choices[-1].append(self._term(depth))
        return lambda scope: any(all(test(scope) for test in tests) for tests in choices)

    def _term(self, depth: int) -> _Test:
        if depth > MAX_DEPTH:
            raise _unreadable(f"it is nested more than {MAX_DEPTH} levels deep")
        if self._take("not"):
            inner = self._term(depth + 1)
            return lambda scope: not inner(scope)
        if self._take("("):
            inner = self._either(depth + 1)
            self._need(")")
            return inner
        if (is_any := self._take("any")) or self._take("all"):
            return self._quantifier(is_any, depth)
        return self._comparison()

    def _quantifier(self, is_any: bool, depth: int) -> _Test:
        path = self._selector()
        self._need("as")
        names = [self._value()]
        if self._take(","):
            names.append(self._value())
        self._need("{")
        body = self._either(depth + 1)
        self._need("}")
        return lambda scope: _quantify(scope, path, names, body, is_any)

    def _comparison(self) -> _Test:
        if self.rest[-2:-1] == ["in"] or self.rest[-3:-1] == ["in", "not"]:
            value, negated = self._value(), self._take("not")
            self._need("in")
            path = self._selector()
            return lambda scope: _contains(scope.select(path), value) != negated
        path = self._selector()
        check, negated = self._check()
        return lambda scope: check(scope.select(path)) != negated

    def _check(self) -> tuple[Callable[[Any], bool], bool]:
        if (negated := self._take("!=")) or self._take("=="):
            value = self._value()
            return lambda found: _equals(found, value), negated
        if self._take("is"):
            negated = self._take("not")
            if self._take("nil"):
                return lambda found: found is None, negated
            self._need("empty")
            return lambda found: found is None or len(_as(found, "is empty", str, list, tuple, dict)) == 0, negated
        negated = self._take("not")
        if self._take("contains"):
            value = self._value()
            return lambda found: _contains(found, value), negated
        if self._take("matches"):
            search = compile_regexp(self._value())
            return lambda found: found is not None and search(_as(found, "matches", str)), negated
        raise self._expected("==, !=, is, in, contains or matches")

    def _value(self) -> str:
        if not self.rest or self.rest[-1][0] in "=!(){},[]":
            raise self._expected("a name or a value")
        token = self.rest.pop()
        if token[0] == '"':
            return _ESCAPE.sub(_unescape, token[1:-1])
        return token.strip("`")

    def _selector(self) -> list[str]:
        if self.rest and self.rest[-1].startswith('"/'):
            return [part.replace("~1", "/").replace("~0", "~") for part in self._value().split("/")[1:]]
        if not self.rest or not self.rest[-1][0].isalpha():
            raise self._expected("the name of a field")
        path = self.rest.pop().split(".")
        while self._take("["):
            path.append(self._value())
            self._need("]")
            if self.rest and self.rest[-1].startswith("."):
                path += self.rest.pop().split(".")[1:]
        return path


def _as(found: Any, operator: str, *kinds: type) -> Any:
    if not isinstance(found, kinds):
        raise Invalid(f'failed to apply the filter: "{operator}" does not apply to a {type(found).__name__}')
    return found


def _equals(found: Any, value: str) -> bool:
    if found is None or isinstance(found, str):
        return found == value
    try:
        if isinstance(found, bool):
            return found == _BOOLS[value.lower()]
        return bool(_as(found, "==", int, float) == (int(value) if isinstance(found, int) else float(value)))
    except (KeyError, ValueError):
        raise Invalid(f'failed to apply the filter: "{value}" is not a {type(found).__name__}') from None


def _contains(found: Any, value: str) -> bool:
    if isinstance(found, list | tuple):
        return any(_equals(item, value) for item in found)
    return found is not None and value in _as(found, "contains", str, dict)


def _quantify(scope: _Scope, path: list[str], names: list[str], body: _Test, is_any: bool) -> bool:
    """One name takes a list's items or a map's keys. Two take the index or key, and the item."""
    found, outer = scope.select(path), scope.names
    items = () if found is None else _as(found, "any" if is_any else "all", list, tuple, dict)
    try:
        for key, item in items.items() if isinstance(items, dict) else enumerate(items):
            scope.steps += 1
            if scope.steps > MAX_STEPS:
                raise Invalid(f"failed to apply the filter: it visits more than {MAX_STEPS} items of one record")
            bound = (key, item) if len(names) == 2 or isinstance(items, dict) else (item,)
            scope.names = outer | dict(zip(names, bound, strict=False))
            if body(scope) == is_any:
                return is_any
        return not is_any
    finally:
        scope.names = outer
