"""HCL2's JSON syntax, in which strings are templates and only a schema tells blocks from attributes."""

from collections.abc import Iterator, Mapping

from steppe.hcl import legacy
from steppe.hcl.numbers import from_float
from steppe.hcl.parser import parse_body
from steppe.hcl.source import Source, Span
from steppe.hcl.syntax import Attribute, Block, Body, Expression, JsonString, Literal, ObjectLiteral, TupleLiteral

_COMMENT_KEY = "//"


def parse_either_syntax(source: Source) -> Body:
    if not legacy.is_json(source):
        return parse_body(source)
    return parse_legacy_body(source)


def parse_legacy_body(source: Source) -> Body:
    """HCL1 reads like JSON: it too writes blocks and objects alike."""
    return _body(_expression(legacy.parse_legacy_source(source), Span(source, 0, 0)))


def with_blocks(body: Body, label_counts: Mapping[str, int]) -> Body:
    """Turns the named properties of a JSON body into blocks."""
    if not body.from_json:
        return body
    attributes = tuple(attribute for attribute in body.attributes if attribute.name not in label_counts)
    blocks = tuple(
        Block(attribute.name, labels, _body(content), attribute.span)
        for attribute in body.attributes
        if attribute.name in label_counts
        for labels, content in _labelled(attribute.expression, label_counts[attribute.name])
    )
    return Body(attributes, body.blocks + blocks, body.span, from_json=True)


def _labelled(node: Expression, count: int) -> Iterator[tuple[tuple[str, ...], Expression]]:
    if isinstance(node, Literal) and node.value is None:
        return
    for element in node.elements if isinstance(node, TupleLiteral) else (node,):
        if count == 0:
            yield (), element
            continue
        for label in _body(element).attributes:
            for labels, content in _labelled(label.expression, count - 1):
                yield (label.name, *labels), content


def _body(node: Expression) -> Body:
    if not isinstance(node, ObjectLiteral):
        raise node.span.error("A JSON object is required here, for a block or its label.")
    attributes = tuple(
        Attribute(key.text, value, key.span)
        for key, value in node.pairs
        if isinstance(key, JsonString) and key.text != _COMMENT_KEY
    )
    return Body(attributes, (), node.span, from_json=True)


def _expression(node: legacy.Node, span: Span) -> Expression:
    if isinstance(node, legacy.Object):
        pairs = (
            (JsonString(item.keys[0], item.span), _expression(item.unlabelled(), item.value_span))
            for item in node.items
        )
        return ObjectLiteral(tuple(pairs), span)
    if isinstance(node, list):
        return TupleLiteral(tuple(_expression(element, span) for element in node), span)
    if isinstance(node, str):
        return JsonString(node, span)
    return Literal(from_float(node) if isinstance(node, float) else node, span)
