"""Functions on lists, sets and maps."""

import itertools
import math
from collections.abc import Iterator

from steppe.errors import Invalid
from steppe.hcl import values
from steppe.hcl.functions.signature import Library, anything
from steppe.hcl.functions.text import graphemes
from steppe.hcl.limits import check_element_count
from steppe.hcl.values import (
    List,
    Map,
    Set,
    Value,
    identity,
    make_set,
    mismatch,
    to_integer,
    to_mapping,
    to_sequence,
    to_string,
    to_strings,
    unify,
)

FUNCTIONS = Library()


def _to_list(value: Value) -> List:
    return List(unify(to_sequence(value)))


def _to_set(value: Value) -> Set:
    return make_set(to_sequence(value))


def _ordered(value: Value) -> list[Value]:
    if isinstance(value, Set):
        raise mismatch("a list or a tuple", value)
    return to_sequence(value)


def _like(original: Value, elements: list[Value]) -> Value:
    """A list for a collection of one type, and a tuple otherwise."""
    return List(elements) if isinstance(original, List | Set | Map) else elements


FUNCTIONS.define("distinct", _to_list, rate=4)(lambda elements: List(values.distinct(elements)))
FUNCTIONS.define("keys", to_mapping)(lambda mapping: _like(mapping, sorted(mapping)))
FUNCTIONS.define("values", to_mapping)(lambda mapping: _like(mapping, [mapping[key] for key in sorted(mapping)]))
FUNCTIONS.define("sort", to_strings)(lambda texts: List(sorted(texts)))
FUNCTIONS.define("lookup", to_mapping, to_string, anything)(lambda mapping, key, default: mapping.get(key, default))
FUNCTIONS.define("setunion", _to_set, rest=_to_set, rate=8)(lambda *sets: make_set(itertools.chain(*sets)))


@FUNCTIONS.define("chunklist", _to_list, to_integer)
def _chunklist(elements: List, size: int) -> Value:
    if size < 0:
        raise Invalid("the size must not be negative")
    size = size or len(elements) or 1
    return List(List(elements[start : start + size]) for start in range(0, len(elements), size))


@FUNCTIONS.define("coalesce", rest=anything, rate=2)
def _coalesce(*candidates: Value) -> Value:
    for candidate in unify(candidates):
        if candidate is not None:
            return candidate
    raise Invalid("all arguments are null")


@FUNCTIONS.define("coalescelist", rest=anything)
def _coalescelist(*candidates: Value) -> Value:
    for candidate in [_ordered(candidate) for candidate in candidates if candidate is not None]:
        if candidate:
            return candidate
    raise Invalid("all arguments are empty")


@FUNCTIONS.define("compact", to_sequence)
def _compact(elements: list[Value]) -> Value:
    return List(to_string(element) for element in elements if element not in (None, ""))


@FUNCTIONS.define("concat", _ordered, rest=_ordered)
def _concat(*sequences: list[Value]) -> Value:
    joined = list(itertools.chain(*sequences))
    if not all(isinstance(sequence, List) for sequence in sequences):
        return joined
    try:
        return List(unify(joined))
    except Invalid:
        return joined


@FUNCTIONS.define("contains", to_sequence, anything, rate=2)
def _contains(elements: list[Value], wanted: Value) -> Value:
    return identity(wanted) in map(identity, elements)


@FUNCTIONS.define("element", _ordered, to_integer)
def _element(elements: list[Value], position: int) -> Value:
    if not elements:
        raise Invalid("the list is empty")
    return elements[position % len(elements)]


@FUNCTIONS.define("flatten", to_sequence)
def _flatten(elements: list[Value]) -> Value:
    def leaves(sequence: list[Value]) -> Iterator[Value]:
        for element in sequence:
            if isinstance(element, list):
                yield from leaves(element)
            else:
                yield element

    return list(leaves(elements))


@FUNCTIONS.define("index", anything, anything)
def _index(collection: Value, key: Value) -> Value:
    if isinstance(collection, Map) and isinstance(key, str) and key in collection:
        return collection[key]
    elements = _ordered(collection)
    if type(key) is not int or not 0 <= key < len(elements):
        raise Invalid("the second argument must be a position in the list; this function gives the element there")
    return elements[key]


@FUNCTIONS.define("length", anything)
def _length(collection: Value) -> Value:
    if not isinstance(collection, list | Map):
        advice = {"string": "; for a string, use strlen", "object": "; for an object, use length(keys(...))"}
        raise Invalid(f"{mismatch('a list, a map or a tuple', collection)}{advice.get(values.kind_of(collection), '')}")
    return len(collection)


@FUNCTIONS.define("merge", rest=anything)
def _merge(*arguments: Value) -> Value:
    mappings = [to_mapping(argument) for argument in arguments if argument is not None]
    merged = {key: value for mapping in mappings for key, value in mapping.items()}
    return Map(merged) if mappings and all(isinstance(mapping, Map) for mapping in mappings) else merged


@FUNCTIONS.define("reverse", anything, rate=8)
def _reverse(value: Value) -> Value:
    """Nomad documents this function for lists, but takes only strings."""
    return _like(value, value[::-1]) if isinstance(value, list) else "".join(reversed(graphemes(to_string(value))))


@FUNCTIONS.define("setintersection", _to_set, rest=_to_set, rate=8)
def _setintersection(*sets: Set) -> Value:
    first, *others = (to_sequence(converted) for converted in unify(sets))
    for other in others:
        members = set(map(identity, other))
        first = [element for element in first if identity(element) in members]
    return make_set(first)


@FUNCTIONS.define("setproduct", to_sequence, to_sequence, rest=to_sequence, rate=8)
def _setproduct(*sequences: list[Value]) -> Value:
    size = 1
    for sequence in sequences if all(sequences) else ():
        size *= len(sequence)
        check_element_count(size * math.ceil(len(sequences) / 2))
    if any(isinstance(sequence, Set) for sequence in sequences):
        return Set(list(row) for row in itertools.product(*map(make_set, sequences)))
    return List(list(row) for row in itertools.product(*map(unify, sequences)))


@FUNCTIONS.define("slice", _ordered, to_integer, to_integer)
def _slice(elements: list[Value], start: int, end: int) -> Value:
    if not 0 <= start <= end <= len(elements):
        raise Invalid(f"the indexes must be in order, and between 0 and {len(elements)}")
    return _like(elements, elements[start:end])


@FUNCTIONS.define("zipmap", to_strings, _ordered)
def _zipmap(keys: list[str], elements: list[Value]) -> Value:
    if len(keys) != len(elements):
        raise Invalid(f"there are {len(keys)} keys but {len(elements)} values")
    pairs = dict(zip(keys, elements, strict=True))
    return Map(pairs) if isinstance(elements, List) else pairs
