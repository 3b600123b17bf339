"""Type expressions, such as `list(object({ name = string }))`, and conversion to them."""

from collections.abc import Callable

from steppe.errors import Invalid
from steppe.hcl import values
from steppe.hcl.source import quoted
from steppe.hcl.syntax import Call, Expression, Literal, ObjectLiteral, Reference, TupleLiteral
from steppe.hcl.values import List, Map, Value, make_set, to_mapping, to_sequence, unify

Conversion = Callable[[Value], Value]

_PRIMITIVES: dict[str, Conversion] = {
    "string": values.to_string,
    "number": values.to_number,
    "bool": values.to_bool,
    "any": lambda value: value,
}


def conversion_to(type_expression: Expression) -> Conversion:
    convert = _without_null(type_expression)
    return lambda value: None if value is None else convert(value)


def _without_null(expression: Expression) -> Conversion:
    match expression:
        case Reference(root, ()) if root in _PRIMITIVES:
            return _PRIMITIVES[root]
        case Call("list" | "set" | "map" as kind, (element,)):
            return _collection(kind, conversion_to(element))
        case Call("tuple", (TupleLiteral(elements),)):
            return _tuple([conversion_to(element) for element in elements])
        case Call("object", (ObjectLiteral(pairs),)) if all(isinstance(key, Literal) for key, _ in pairs):
            return _object({str(key.value): conversion_to(kind) for key, kind in pairs if isinstance(key, Literal)})
    raise expression.span.error(
        "Invalid type specification; write, without quotes, string, number, bool, any, list(T), set(T), map(T), "
        "tuple([T, ...]) or object({ name = T, ... })."
    )


def _collection(kind: str, element: Conversion) -> Conversion:
    def convert(value: Value) -> Value:
        if kind == "map":
            mapping = to_mapping(value)
            return Map(zip(mapping, unify([element(item) for item in mapping.values()]), strict=True))
        items = [element(item) for item in to_sequence(value)]
        return make_set(items) if kind == "set" else List(unify(items))

    return convert


def _tuple(elements: list[Conversion]) -> Conversion:
    def convert(value: Value) -> Value:
        if len(items := to_sequence(value)) != len(elements):
            raise Invalid(f"a tuple of {len(elements)} elements is required")
        return [element(item) for element, item in zip(elements, items, strict=True)]

    return convert


def _object(attributes: dict[str, Conversion]) -> Conversion:
    def convert(value: Value) -> Value:
        mapping = to_mapping(value)
        if missing := sorted(attributes.keys() - mapping.keys()):
            raise Invalid(f"the attribute {quoted(missing[0])} is required")
        return {name: attribute(mapping[name]) for name, attribute in attributes.items()}

    return convert
