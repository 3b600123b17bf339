"""Reads an ACL policy. A word that it does not know is an error, because a misspelt denial would deny nothing."""

import functools
import re
from collections.abc import Iterator
from typing import Final

from steppe.errors import TooLarge
from steppe.hcl.legacy import Item, Object, parse_legacy
from steppe.hcl.source import did_you_mean, quoted
from steppe.model.access import Rules, Scope, merge_rules, variable_pattern
from steppe.specs.policy_words import BLOCKS, VARIABLE_PATH, Words

MAX_POLICY_BYTES: Final = 256 << 10
_REMEMBERED: Final = 1024


def parse_policy(source: str) -> Rules:
    if len(source.encode(errors="replace")) > MAX_POLICY_BYTES:
        raise TooLarge(f"the policy is larger than the limit of {MAX_POLICY_BYTES >> 10} KiB")
    found: list[Rules] = []
    seen: set[str] = set()
    for item in parse_legacy(source, "policy").items:
        kind = item.keys[0]
        if (words := BLOCKS.get(kind)) is None:
            raise item.span.error(f"Unknown block {quoted(kind)}.{did_you_mean(kind, BLOCKS)}")
        if not words.label and kind in seen:
            raise item.span.error(f"A policy can have only one {kind} block.")
        seen.add(kind)
        for pattern, body in _blocks(item, words):
            capabilities = _capabilities(item, body, words)
            if words.scope is not None:
                found.append({words.scope: {pattern: capabilities}})
            found += _variable_rules(pattern, body)
    return merge_rules(found)


@functools.lru_cache(_REMEMBERED)
def rules_of(*sources: str) -> Rules:
    """The rules of several policies together. The result is shared, and must not be changed."""
    return parse_policy(sources[0]) if len(sources) == 1 else merge_rules(map(rules_of, sources))


def _variable_rules(namespace: str, body: Object) -> Iterator[Rules]:
    for block in (item for item in body.items if item.keys[0] == "variables"):
        paths = [path for inner in _objects(block) for path in inner.items]
        if not paths or any(path.keys[0] != "path" for path in paths):
            raise block.span.error('A variables block holds one or more blocks such as path "app/*" { ... }.')
        for path in paths:
            for pattern, inner in _blocks(path, VARIABLE_PATH):
                capabilities = _capabilities(path, inner, VARIABLE_PATH)
                yield {Scope.VARIABLES: {variable_pattern(namespace, pattern): capabilities}}


def _blocks(item: Item, words: Words) -> Iterator[tuple[str, Object]]:
    """Each block of an item, with its name if it takes one."""
    kind = item.keys[0]
    for outer in _objects(item):
        if not words.label:
            yield "", outer
            continue
        if not outer.items or any(not isinstance(named.unlabelled(), Object | list) for named in outer.items):
            raise item.span.error(f'A {kind} block needs a name or a pattern, as in {kind} "*" {{ ... }}.')
        for named in outer.items:
            if not re.fullmatch(words.label, name := named.keys[0]):
                raise item.span.error(f"Invalid {kind} name {quoted(name)}: it must match {words.label}.")
            yield from ((name, body) for body in _objects(named))


def _objects(item: Item) -> list[Object]:
    value = item.unlabelled()
    values = value if isinstance(value, list) else [value]
    objects = [each for each in values if isinstance(each, Object)]
    if len(objects) != len(values):
        raise item.span.error(f"{quoted(item.keys[0])} must be a block.")
    return objects


def _capabilities(block: Item, body: Object, words: Words) -> frozenset[str]:
    takes = {"policy": words.levels, "capabilities": words.capabilities, "variables": words.scope is Scope.NAMESPACE}
    known = [key for key, taken in takes.items() if taken]
    held: set[str] = set()
    for item in body.items:
        key, value = item.keys[0], item.unlabelled()
        if key not in known:
            raise item.span.error(f"Unknown key {quoted(key)} in a {block.keys[0]} block.{did_you_mean(key, known)}")
        if key == "policy" and value != "":
            held.update(words.levels[_one_of(item, value, list(words.levels))].split())
        elif key == "capabilities":
            if not isinstance(value, list):
                raise item.span.error('"capabilities" must be a list.')
            held.update(_one_of(item, each, words.capabilities.split()) for each in value)
    if not held and not words.label:
        raise block.span.error(f'A {block.keys[0]} block needs a "policy": {", ".join(words.levels)}.')
    return frozenset(held.union(*(words.implied.get(name, "").split() for name in held)))


def _one_of(item: Item, value: object, known: list[str]) -> str:
    if not isinstance(value, str):
        raise item.value_span.error(f"{quoted(item.keys[0])} takes words in quotes, such as {quoted(known[0])}.")
    if value not in known:
        advice = did_you_mean(value, known) or f" Use one of: {', '.join(sorted(known))}."
        raise item.value_span.error(f"Invalid {item.keys[0]} {quoted(value)}.{advice}")
    return value
