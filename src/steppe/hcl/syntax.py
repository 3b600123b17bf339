"""The syntax tree of HCL2."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from steppe.hcl.source import Span
from steppe.hcl.values import Value


class Literal(NamedTuple):
    value: Value
    span: Span


class Reference(NamedTuple):
    """A name and the constant keys after it. `text` stands in for it when the name is only known at run time."""

    root: str
    path: tuple[Step, ...]
    text: str
    span: Span


class Step(NamedTuple):
    """`.name` or `[key]`."""

    key: Expression
    span: Span


class Splat(NamedTuple):
    """`[*]` or `.*`, with the steps to take from each element."""

    each: tuple[Step | Splat, ...]
    span: Span


class Traversal(NamedTuple):
    subject: Expression
    steps: tuple[Step | Splat, ...]
    span: Span


class Parentheses(NamedTuple):
    inner: Expression
    span: Span


class Unary(NamedTuple):
    operator: str
    operand: Expression
    span: Span


class Operation(NamedTuple):
    """Operators of one precedence, applied from the left. It is flat so that a long sum is not a deep tree."""

    first: Expression
    rest: tuple[tuple[str, Expression], ...]
    span: Span


class Conditional(NamedTuple):
    condition: Expression
    if_true: Expression
    if_false: Expression
    span: Span


class Call(NamedTuple):
    name: str
    arguments: tuple[Expression, ...]
    expands_last: bool
    span: Span


class TupleLiteral(NamedTuple):
    elements: tuple[Expression, ...]
    span: Span


class ObjectLiteral(NamedTuple):
    pairs: tuple[tuple[Expression, Expression], ...]
    span: Span


class For(NamedTuple):
    """Makes an object when it has a `key`, and a tuple otherwise."""

    key_name: str | None
    value_name: str
    collection: Expression
    key: Expression | None
    value: Expression
    groups: bool
    condition: Expression | None
    span: Span


class Template(NamedTuple):
    """Joins its parts as text. A `For` written as a directive is a `Repetition`."""

    parts: tuple[Expression, ...]
    span: Span


class Repetition(NamedTuple):
    loop: For
    span: Span


class JsonString(NamedTuple):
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


class Attribute(NamedTuple):
    """`span` is that of the name."""

    name: str
    expression: Expression
    span: Span


class Block(NamedTuple):
    type: str
    labels: tuple[str, ...]
    body: Body
    span: Span


class Body(NamedTuple):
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
        if isinstance(node, tuple) and not isinstance(node, Span):
            pending += node
