"""The syntax tree of HCL2."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec import Struct, structs

from steppe.hcl.source import Span
from steppe.hcl.values import Value


class Literal(Struct, frozen=True):
    value: Value
    span: Span


class Reference(Struct, frozen=True):
    """A name and the constant keys after it. `text` stands in for it when the name is only known at run time."""

    root: str
    path: tuple[Step, ...]
    text: str
    span: Span


class Step(Struct, frozen=True):
    """`.name` or `[key]`."""

    key: Expression
    span: Span


class Splat(Struct, frozen=True):
    """`[*]` or `.*`, with the steps to take from each element."""

    each: tuple[Step | Splat, ...]
    span: Span


class Traversal(Struct, frozen=True):
    subject: Expression
    steps: tuple[Step | Splat, ...]
    span: Span


class Parentheses(Struct, frozen=True):
    inner: Expression
    span: Span


class Unary(Struct, frozen=True):
    operator: str
    operand: Expression
    span: Span


class Operation(Struct, frozen=True):
    """Operators of one precedence, applied from the left. It is flat so that a long sum is not a deep tree."""

    first: Expression
    rest: tuple[tuple[str, Expression], ...]
    span: Span


class Conditional(Struct, frozen=True):
    condition: Expression
    if_true: Expression
    if_false: Expression
    span: Span


class Call(Struct, frozen=True):
    name: str
    arguments: tuple[Expression, ...]
    expands_last: bool
    span: Span


class TupleLiteral(Struct, frozen=True):
    elements: tuple[Expression, ...]
    span: Span


class ObjectLiteral(Struct, frozen=True):
    pairs: tuple[tuple[Expression, Expression], ...]
    span: Span


class For(Struct, frozen=True):
    """Makes an object when it has a `key`, and a tuple otherwise."""

    key_name: str | None
    value_name: str
    collection: Expression
    key: Expression | None
    value: Expression
    groups: bool
    condition: Expression | None
    span: Span


class Template(Struct, frozen=True):
    """Joins its parts as text. A `For` written as a directive is a `Repetition`."""

    parts: tuple[Expression, ...]
    span: Span


class Repetition(Struct, frozen=True):
    loop: For
    span: Span


class JsonString(Struct, frozen=True):
    """A string of the JSON syntax. It is a template, except where variables are not allowed."""

    text: str
    span: Span


Expression = (
    Literal
    | JsonString
    | Reference
    | Traversal
    | Parentheses
    | Unary
    | Operation
    | Conditional
    | Call
    | TupleLiteral
    | ObjectLiteral
    | For
    | Template
    | Repetition
)


class Attribute(Struct, frozen=True):
    """`span` is that of the name."""

    name: str
    expression: Expression
    span: Span


class Block(Struct, frozen=True):
    type: str
    labels: tuple[str, ...]
    body: Body
    span: Span


class Body(Struct, frozen=True):
    """JSON cannot tell a block from an attribute, so a body `from_json` holds only attributes until a schema says."""

    attributes: tuple[Attribute, ...]
    blocks: tuple[Block, ...]
    span: Span
    from_json: bool = False


def walk(expression: Expression) -> Iterator[Expression]:
    """An expression and all those within it."""
    pending: list[object] = [expression]
    while pending:
        node = pending.pop()
        if isinstance(node, Expression):
            yield node
        if isinstance(node, Struct):
            pending += structs.astuple(node)
        elif type(node) is tuple:
            pending += node
