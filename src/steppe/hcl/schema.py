"""Decodes an HCL2 body into a JSON object, by a table of its arguments and blocks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from steppe.errors import Invalid
from steppe.hcl.evaluator import Evaluator, Scope, located
from steppe.hcl.json_syntax import with_blocks
from steppe.hcl.limits import BLOCK_STEPS
from steppe.hcl.source import HclError, did_you_mean, quoted
from steppe.hcl.syntax import Attribute, Block, Body, JsonString, ObjectLiteral, Reference
from steppe.hcl.values import Value, entries, to_plain, to_string, to_strings

Json = dict[str, Any]


class Argument(NamedTuple):
    """`name` is the key in the result; by default it is the HCL key in CamelCase."""

    convert: Callable[[Value], Any]
    default: Any = None
    name: str = ""
    nullable: bool = True
    required: bool = False
    omitted_when_unset: bool = False

    def __call__(self, name: str = "", **changes: Any) -> Argument:
        return self._replace(name=name, **changes)


class Nested(NamedTuple):
    """A block, read by a schema. With `repeats` the result is a list."""

    schema: Schema
    name: str = ""
    repeats: bool = False
    omitted_when_unset: bool = False


class MapBlock(NamedTuple):
    """A block of arguments with any names. With `also_argument`, `key = { ... }` is taken as well."""

    convert: Callable[[Value], Any]
    name: str = ""
    also_argument: bool = False
    omitted_when_unset: bool = False


class FreeBlock(NamedTuple):
    """A block whose arguments and blocks are another program's business."""

    name: str = ""
    omitted_when_unset: bool = False


Field = Argument | Nested | MapBlock | FreeBlock


class Schema:
    """`label` is the key that takes the block's label, `fixed` holds keys that HCL cannot set, and `finish`
    rearranges the result in place. It may raise `Invalid`."""

    def __init__(
        self,
        fields: Mapping[str, Field],
        *,
        label: str = "",
        fixed: Json | None = None,
        finish: Callable[[Json], None] | None = None,
    ) -> None:
        self.fields = {key: field._replace(name=field.name or _camel_case(key)) for key, field in fields.items()}
        self.label, self.fixed, self.finish = label, fixed or {}, finish
        self.label_counts = {
            key: int(isinstance(field, Nested) and bool(field.schema.label))
            for key, field in fields.items()
            if not isinstance(field, Argument)
        }

    def blank(self) -> Json:
        defaults = {
            field.name: copy.copy(field.default) if isinstance(field, Argument) else None
            for field in self.fields.values()
            if not field.omitted_when_unset
        }
        return defaults | self.fixed


def _camel_case(key: str) -> str:
    return key.title().replace("_", "")


def check_labels(block: Block, count: int) -> None:
    if len(block.labels) != count:
        form = f'one label, as in {block.type} "name" {{' if count else "no label"
        raise block.span.error(f"A {quoted(block.type)} block takes {form}.")


def unsupported(item: Attribute | Block, known: Mapping[str, object]) -> HclError:
    name, kind = (item.name, "argument") if isinstance(item, Attribute) else (item.type, "block type")
    if name not in known:
        advice = did_you_mean(name, known)
    else:
        advice = (
            f' Write it as a block, without "=": {name} {{' if kind == "argument" else f" Write it as: {name} = ..."
        )
    return item.span.error(f"Unsupported {kind}; {quoted(name)} is not expected here.{advice}")


class Decoder:
    """With `on_unknown`, an argument that the schema lacks is reported to it and is no error."""

    def __init__(self, evaluator: Evaluator, on_unknown: Callable[[HclError], None] | None = None) -> None:
        self._evaluator, self._on_unknown = evaluator, on_unknown

    def file(self, body: Body, schema: Schema, kind: str) -> Json:
        return self.block(Block(kind, (), body, body.span), schema, {})

    def block(self, block: Block, schema: Schema, scope: Scope) -> Json:
        check_labels(block, int(bool(schema.label)))
        result = schema.blank()
        if schema.label:
            result[schema.label] = block.labels[0]
        body = with_blocks(block.body, {"dynamic": 1, **schema.label_counts})
        seen: dict[str, Attribute | Block] = {}
        for attribute in body.attributes:
            self._argument(attribute, schema, scope, result)
            seen[attribute.name] = attribute
        for inner, inner_scope in self._expanded(body, schema, scope):
            field = schema.fields[inner.type]
            if isinstance(field, Nested) and field.repeats:
                result[field.name] = result.get(field.name) or []
                result[field.name].append(self.block(inner, field.schema, inner_scope))
                continue
            if earlier := seen.get(inner.type):
                raise inner.span.error(f"Duplicate {inner.type} block; another is at {earlier.span.place}.")
            seen[inner.type] = inner
            result[field.name] = self._single(inner, field, inner_scope)
        self._finish(block, schema, seen, result)
        return result

    def _finish(self, block: Block, schema: Schema, seen: Mapping[str, object], result: Json) -> None:
        for key, field in schema.fields.items():
            if isinstance(field, Argument) and field.required and key not in seen:
                raise block.span.error(f'Missing required argument; a {block.type} block needs "{key}".')
        try:
            self._evaluator.budget.spend(BLOCK_STEPS)
            if schema.finish:
                schema.finish(result)
        except Invalid as error:
            raise located(error, block.span, f"Invalid {block.type} block") from None

    def _argument(self, attribute: Attribute, schema: Schema, scope: Scope, result: Json) -> None:
        field = schema.fields.get(attribute.name)
        if isinstance(field, MapBlock) and field.also_argument:
            field = Argument(_each_value(field.convert), name=field.name)
        if field is None and self._on_unknown:
            self._on_unknown(unsupported(attribute, schema.fields))
            return
        if not isinstance(field, Argument):
            raise unsupported(attribute, schema.fields)
        convert, nullable = field.convert, field.nullable

        def convert_unless_null(value: Value) -> Any:
            return None if value is None and nullable else convert(value)

        if (value := self._read(attribute, scope, convert_unless_null)) is not None:
            result[field.name] = value

    def _read(self, attribute: Attribute, scope: Scope, convert: Callable[[Value], Any]) -> Any:
        return self._evaluator.read(
            attribute.expression, scope, convert, f"Unsuitable value for {quoted(attribute.name)}"
        )

    def _single(self, block: Block, field: Field, scope: Scope) -> Json:
        if isinstance(field, Nested):
            return self.block(block, field.schema, scope)
        check_labels(block, 0)
        if not isinstance(field, MapBlock):
            return {key: value for key, value in self._free(block.body, scope).items() if value is not None}
        for inner in block.body.blocks:
            raise inner.span.error(f"Unsupported block type; a {block.type} block holds only arguments.")
        return {attribute.name: self._read(attribute, scope, field.convert) for attribute in block.body.attributes}

    def _free(self, body: Body, scope: Scope) -> Json:
        """Drivers expect what HCL1 made of their settings: a list of objects for whatever is written in braces."""
        result = {}
        for attribute in body.attributes:
            value = self._read(attribute, scope, to_plain)
            in_braces = isinstance(attribute.expression, ObjectLiteral) and not body.from_json
            result[attribute.name] = [value] if in_braces else value
        blocks: dict[str, list[Json]] = {}
        for block in body.blocks:
            self._spend_on(block)
            content = self._free(block.body, scope)
            for label in reversed(block.labels):
                content = {label: [content]}
            blocks.setdefault(block.type, []).append(content)
        return result | blocks

    def _spend_on(self, block: Block) -> None:
        try:
            self._evaluator.budget.spend(BLOCK_STEPS + len(block.labels))
        except Invalid as error:
            raise located(error, block.span, "Invalid block") from None

    def _expanded(self, body: Body, schema: Schema, scope: Scope) -> Iterator[tuple[Block, Scope]]:
        for block in body.blocks:
            if block.type == "dynamic":
                check_labels(block, 1)
            target = Block(block.labels[0], (), block.body, block.span) if block.type == "dynamic" else block
            if target.type not in schema.label_counts:
                raise unsupported(target, schema.fields)
            if target is block:
                yield block, scope
            else:
                yield from self._generated(target, scope)

    def _generated(self, dynamic: Block, scope: Scope) -> Iterator[tuple[Block, Scope]]:
        body = with_blocks(dynamic.body, {"content": 0})
        arguments = {attribute.name: attribute for attribute in body.attributes}
        known = dict.fromkeys(("for_each", "iterator", "labels", "content"))
        for attribute in body.attributes:
            if attribute.name not in known or attribute.name == "content":
                raise unsupported(attribute, known)
        if "for_each" not in arguments or [(block.type, block.labels) for block in body.blocks] != [("content", ())]:
            raise dynamic.span.error('A dynamic block needs a "for_each" argument and exactly one "content" block.')
        iterator = _iterator_name(arguments["iterator"]) if "iterator" in arguments else dynamic.type
        for key, value in self._read(arguments["for_each"], scope, entries):
            inner: Scope = {**scope, iterator: {"key": key, "value": value}}
            labels = self._read(arguments["labels"], inner, to_strings) if "labels" in arguments else ()
            yield Block(dynamic.type, tuple(labels), body.blocks[0].body, dynamic.span), inner


def _iterator_name(attribute: Attribute) -> str:
    match attribute.expression:
        case Reference(name, ()) | JsonString(name):
            return name
    raise attribute.expression.span.error("The iterator must be a single name, without quotes.")


def _each_value(convert: Callable[[Value], Any]) -> Callable[[Value], Json]:
    def convert_map(value: Value) -> Json:
        if not isinstance(value, dict):
            raise Invalid("a map is required")
        return {to_string(key): convert(element) for key, element in entries(value)}

    return convert_map
