"""A jobspec's input variables and locals."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from steppe.errors import Invalid
from steppe.hcl import syntax
from steppe.hcl.evaluator import Evaluator, Scope
from steppe.hcl.json_syntax import parse_either_syntax, with_blocks
from steppe.hcl.parser import parse_expression, parse_json_string
from steppe.hcl.schema import check_labels, unsupported
from steppe.hcl.source import Source, Span, did_you_mean, quoted, read_source
from steppe.hcl.syntax import Attribute, Block, Body, Expression, Literal
from steppe.hcl.types import Conversion, conversion_to
from steppe.hcl.values import Value, is_number, normalized, to_bool, to_number, to_string

ENVIRONMENT_PREFIX = "NOMAD_VAR_"


class Inputs(NamedTuple):
    """Values for variables. Flags win over files, and files over the environment."""

    flags: Mapping[str, str]
    files: Sequence[tuple[str, str]]
    environ: Mapping[str, str]
    strict: bool


class _Variable(NamedTuple):
    span: Span
    default: Expression | None
    type: Expression | None = None
    validations: tuple[Block, ...] = ()


def resolve_variables(blocks: Sequence[Block], inputs: Inputs, evaluator: Evaluator) -> dict[str, Value]:
    constants = Evaluator(budget=evaluator.budget)
    declared = _declarations(blocks)
    given = dict(_given(inputs, declared))
    values: dict[str, Value] = {}
    for name, variable in declared.items():
        summary = f"Invalid value for the variable {quoted(name)}"
        convert = conversion_to(variable.type) if variable.type else _unchanged
        if variable.default is not None:
            values[name] = constants.read(variable.default, {}, convert, summary)
        if name in given:
            expression = given[name]
            if isinstance(expression, Source):
                expression = _typed_text(expression, variable, values.get(name))
            convert = convert if variable.type else _conversion_like(values.get(name))
            values[name] = constants.read(expression, {}, convert, summary)
        if name not in values:
            ways = f"-var {name}=VALUE, -var-file or {ENVIRONMENT_PREFIX}{name}"
            raise variable.span.error(f"Unset variable {quoted(name)}; give it a default, or a value with {ways}.")
        for validation in variable.validations:
            _validate(validation, name, values[name], evaluator)
    return values


def _unchanged(value: Value) -> Value:
    return value


def _conversion_like(default: Value) -> Conversion:
    """A variable with no type takes that of its default."""
    if isinstance(default, bool):
        return to_bool
    return to_number if is_number(default) else to_string if isinstance(default, str) else _unchanged


def _typed_text(source: Source, variable: _Variable, default: Value) -> Expression:
    """Text from a flag or the environment is taken as it is, unless a collection is wanted."""
    is_collection = isinstance(variable.type, syntax.Call) if variable.type else isinstance(default, list | dict)
    if is_collection:
        return parse_expression(source)
    return Literal(normalized(source.text), Span(source, 0, len(source.text)))


def _arguments(body: Body, names: Sequence[str], blocks: Sequence[str] = ()) -> dict[str, Expression]:
    known = dict.fromkeys((*names, *blocks))
    for attribute in body.attributes:
        if attribute.name not in names:
            raise unsupported(attribute, known)
    for block in body.blocks:
        if block.type not in blocks:
            raise unsupported(block, known)
        check_labels(block, 0)
    return {attribute.name: attribute.expression for attribute in body.attributes}


def _only_arguments(body: Body) -> tuple[Attribute, ...]:
    for block in body.blocks:
        raise block.span.error(f"Unsupported block type; only arguments belong here. Write it as: {block.type} = {{")
    return body.attributes


def _declarations(blocks: Sequence[Block]) -> dict[str, _Variable]:
    declared: dict[str, _Variable] = {}
    for block in blocks:
        if block.type == "variables":
            found = [(item.name, _Variable(item.span, item.expression)) for item in _only_arguments(block.body)]
        else:
            found = [(block.labels[0], _declaration(block))] if block.type == "variable" else []
        for name, variable in found:
            if name in declared:
                raise variable.span.error(
                    f"The variable {quoted(name)} is already declared at {declared[name].span.place}."
                )
            declared[name] = variable
    return declared


def _declaration(block: Block) -> _Variable:
    if not block.labels[0].replace("-", "_").isidentifier():
        raise block.span.error(
            "Invalid variable name; use letters, digits, underscores and dashes, and a letter first."
        )
    body = with_blocks(block.body, {"validation": 0})
    arguments = _arguments(body, ("type", "default", "description"), ("validation",))
    kind = arguments.get("type")
    if isinstance(kind, syntax.JsonString):
        kind = parse_expression(Source(f"a type in {kind.span.source.name}", kind.text))
    return _Variable(block.span, arguments.get("default"), kind, body.blocks)


def _given(inputs: Inputs, declared: Mapping[str, _Variable]) -> Iterator[tuple[str, Expression | Source]]:
    for name in declared:
        if (key := ENVIRONMENT_PREFIX + name) in inputs.environ:
            yield name, read_source(inputs.environ[key], key)
    for filename, text in inputs.files:
        for attribute in _only_arguments(parse_either_syntax(read_source(text, filename))):
            if attribute.name not in declared and inputs.strict:
                raise attribute.span.error(_undeclared(attribute.name, declared))
            yield attribute.name, attribute.expression
    for name, text in inputs.flags.items():
        if name not in declared:
            raise Invalid(f"-var: {_undeclared(name, declared)}")
        yield name, read_source(text, f"-var {name}")


def _undeclared(name: str, declared: Mapping[str, _Variable]) -> str:
    return f"Undefined variable; the jobspec declares none named {quoted(name)}.{did_you_mean(name, declared)}"


def _validate(validation: Block, name: str, value: Value, evaluator: Evaluator) -> None:
    arguments = _arguments(validation.body, ("condition", "error_message"))
    if len(arguments) < 2:
        raise validation.span.error('A validation block needs "condition" and "error_message".')
    scope: Scope = {"var": {name: value}}
    message = evaluator.read(arguments["error_message"], scope, to_string, "Invalid error message").strip()
    if not message.endswith((".", "?", "!")) or message[0].islower():
        raise arguments["error_message"].span.error(
            "Invalid error message; it must be a full sentence, with a capital first and a full stop or question mark."
        )
    if not evaluator.read(arguments["condition"], scope, to_bool, "Invalid condition"):
        raise arguments["condition"].span.error(f"Invalid value for the variable {quoted(name)}: {message}")


def resolve_locals(blocks: Sequence[Block], scope: Scope, evaluator: Evaluator) -> dict[str, Value]:
    """Evaluates each local after those that it mentions."""
    defined: dict[str, Attribute] = {}
    for attribute in (item for block in blocks if block.type == "locals" for item in _only_arguments(block.body)):
        if (earlier := defined.setdefault(attribute.name, attribute)) is not attribute:
            raise attribute.span.error(f"The local {quoted(attribute.name)} is already set at {earlier.span.place}.")
    needs = {name: [used for used in _locals_in(item.expression) if used in defined] for name, item in defined.items()}
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise defined[cycle[0]].span.error(f"These locals depend on each other: {', '.join(cycle[1:11])}.") from None
    values: dict[str, Value] = {}
    for name in order:
        evaluator.budget.spend(len(values) // 100)
        known = dict(values)  # A copy, or `a = local` would come to contain itself.
        values[name] = evaluator.value(defined[name].expression, {**scope, "local": known})
    return values


def _locals_in(expression: Expression) -> Iterator[str]:
    for node in syntax.walk(expression):
        match node:
            case syntax.Reference("local", (syntax.Step(Literal(str() as name)), *_)):
                yield name
            case syntax.JsonString():
                yield from _locals_in(parse_json_string(node))
