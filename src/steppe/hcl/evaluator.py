"""Evaluates expressions within a budget."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any, TypeVar

from steppe.errors import Invalid
from steppe.hcl import limits, syntax
from steppe.hcl.functions.signature import Function
from steppe.hcl.limits import Budget, LimitExceeded
from steppe.hcl.numbers import Number, rounded
from steppe.hcl.parser import parse_json_string
from steppe.hcl.source import HclError, Span, did_you_mean, quoted
from steppe.hcl.syntax import Expression
from steppe.hcl.types import conversion_to
from steppe.hcl.values import (
    List,
    Set,
    Value,
    entries,
    identity,
    kind_of,
    normalized,
    to_bool,
    to_integer,
    to_number,
    to_sequence,
    to_string,
    unify,
)

T = TypeVar("T")
Scope = Mapping[str, Value]

_SUGGESTION_STEPS = 5000
_FRACTION_STEPS = 60


class HclLimitError(HclError, LimitExceeded):
    pass


def located(error: Invalid, span: Span, summary: str) -> HclError:
    """Gives an error a place, unless it has one."""
    if isinstance(error, HclError):
        return error
    if isinstance(error, LimitExceeded):
        return HclLimitError(f"Limit exceeded; {error}.", span)
    return span.error(f"{summary}; {error}{'' if str(error).endswith('?') else '.'}")


def _divide(left: Number, right: Number) -> Number:
    if right == 0:
        raise Invalid("cannot divide by zero")
    return Fraction(left) / right


def _remainder(left: Number, right: Number) -> Number:
    return left - right * int(_divide(left, right)) if right else left


_ARITHMETIC: dict[str, Callable[[Any, Any], Number]]
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": _divide, "%": _remainder}
_ORDERINGS: dict[str, Callable[[Any, Any], bool]]
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Evaluator:
    """With `defers_unknown`, a reference to an unknown name is its own text, for the task's client to fill in."""

    def __init__(
        self,
        functions: Mapping[str, Function] | None = None,
        *,
        defers_unknown: bool = False,
        budget: Budget | None = None,
    ) -> None:
        self.budget = budget or Budget()
        self._functions, self._defers_unknown = functions, defers_unknown
        self._depth = 0

    def value(self, node: Expression, scope: Scope) -> Value:
        self._depth += 1
        try:
            if self._depth > limits.MAX_EVALUATION_DEPTH:
                raise LimitExceeded(f"an expression is deeper than the limit of {limits.MAX_EVALUATION_DEPTH} levels")
            self.budget.spend(limits.EXPRESSION_STEPS)
            return node.value if type(node) is syntax.Literal else _RULES[type(node)](self, node, scope)
        except Invalid as error:
            raise located(error, node.span, "Invalid expression") from None
        finally:
            self._depth -= 1

    def read(self, node: Expression, scope: Scope, convert: Callable[[Value], T], summary: str) -> T:
        """Evaluates and converts. An error points at the expression, and starts with `summary`."""
        value = self.value(node, scope)
        try:
            self.budget.weigh(value)
            return convert(value)
        except Invalid as error:
            raise located(error, node.span, summary) from None

    def _attempt(self, node: Expression, scope: Scope) -> Value | HclError:
        try:
            return self.value(node, scope)
        except LimitExceeded:
            raise
        except HclError as error:
            self.budget.spend(limits.ERROR_STEPS)
            return error

    def _built(self, value: Value) -> Value:
        self.budget.weigh(value)
        return value

    def _suggestion(self, word: str, known: Mapping[str, object]) -> str:
        self.budget.spend(min(_SUGGESTION_STEPS, 25 * len(known)))
        return did_you_mean(word, known)

    def _reference(self, node: syntax.Reference, scope: Scope) -> Value:
        if node.root in scope:
            return self._follow(scope[node.root], node.path, scope)
        if self._defers_unknown:
            return node.text
        if not scope:
            raise node.span.error("Variables are not allowed here. To keep ${ as text, write $${.")
        raise node.span.error(f"Unknown variable {quoted(node.root)}.{self._suggestion(node.root, scope)}")

    def _traversal(self, node: syntax.Traversal, scope: Scope) -> Value:
        return self._follow(self.value(node.subject, scope), node.steps, scope)

    def _follow(self, value: Value, steps: tuple[syntax.Step | syntax.Splat, ...], scope: Scope) -> Value:
        for step in steps:
            try:
                if isinstance(step, syntax.Step):
                    value = self._element(value, self.value(step.key, scope))
                    continue
                elements = value if isinstance(value, list) else [] if value is None else [value]
                self.budget.spend(limits.EXPRESSION_STEPS * (1 + len(elements)))
                results = [self._follow(element, step.each, scope) for element in elements]
                value = self._built(List(results) if isinstance(value, List | Set) else results)
            except Invalid as error:
                raise located(error, step.span, "Invalid attribute or index") from None
        return value

    def _element(self, collection: Value, key: Value) -> Value:
        self.budget.weigh(key)
        if isinstance(collection, dict):
            if (name := to_string(key)) not in collection:
                raise Invalid(
                    f"there is no attribute named {quoted(name)}.{self._suggestion(name, collection)}".rstrip(".")
                )
            return collection[name]
        if not isinstance(collection, list) or isinstance(collection, Set):
            raise Invalid(f"a value of type {kind_of(collection)} has no attributes or indexes")
        if not 0 <= (position := to_integer(key)) < len(collection):
            raise Invalid(f"there is no index {position} among {len(collection)} elements")
        return collection[position]

    def _json_string(self, node: syntax.JsonString, scope: Scope) -> Value:
        if self._functions is None:
            return normalized(node.text)
        self.budget.spend(len(node.text) if "{" in node.text else len(node.text) // limits.CHARACTERS_PER_STEP)
        return self.value(parse_json_string(node), scope)

    def _parentheses(self, node: syntax.Parentheses, scope: Scope) -> Value:
        return self.value(node.inner, scope)

    def _unary(self, node: syntax.Unary, scope: Scope) -> Value:
        if node.operator == "!":
            return not self.read(node.operand, scope, to_bool, "Invalid operand")
        return -self.read(node.operand, scope, to_number, "Invalid operand")

    def _operation(self, node: syntax.Operation, scope: Scope) -> Value:
        if node.rest[0][0] in ("&&", "||"):
            return self._logic(node, scope)
        left = self.value(node.first, scope)
        for sign, operand in node.rest:
            right = self.value(operand, scope)
            self.budget.weigh([left, right])
            if sign in ("==", "!="):
                left = (identity(left) == identity(right)) == (sign == "==")
            elif sign in _ORDERINGS:
                left = _ORDERINGS[sign](to_number(left), to_number(right))
            else:
                exact = _ARITHMETIC[sign](to_number(left), to_number(right))
                self.budget.spend(0 if isinstance(exact, int) else _FRACTION_STEPS)
                left = rounded(exact)
        return left

    def _logic(self, node: syntax.Operation, scope: Scope) -> Value:
        deciding = node.rest[0][0] == "||"
        for operand in (node.first, *(operand for _, operand in node.rest)):
            if self.read(operand, scope, to_bool, "Invalid operand") == deciding:
                return deciding
        return not deciding

    def _conditional(self, node: syntax.Conditional, scope: Scope) -> Value:
        holds = self.read(node.condition, scope, to_bool, "Invalid condition")
        result = self.value(node.if_true if holds else node.if_false, scope)
        # The other result counts only for its type.
        other = self._attempt(node.if_false if holds else node.if_true, scope)
        if isinstance(other, HclError):
            return result
        self.budget.weigh([result, other], rate=2)
        return unify([result, other])[0]

    def _tuple(self, node: syntax.TupleLiteral, scope: Scope) -> Value:
        return self._built([self.value(element, scope) for element in node.elements])

    def _object(self, node: syntax.ObjectLiteral, scope: Scope) -> Value:
        result: dict[str, Value] = {}
        for key, value in node.pairs:
            result[self.read(key, scope, to_string, "Invalid key")] = self.value(value, scope)
        return self._built(result)

    def _rounds(self, node: syntax.For, scope: Scope) -> Iterator[Scope]:
        inner = dict(scope)
        for key, value in self.read(node.collection, scope, entries, "Invalid collection"):
            if node.key_name:
                inner[node.key_name] = key
            inner[node.value_name] = value
            if node.condition is None or self.read(node.condition, inner, to_bool, "Invalid condition"):
                yield inner

    def _for(self, node: syntax.For, scope: Scope) -> Value:
        if node.key is None:
            return self._built([self.value(node.value, inner) for inner in self._rounds(node, scope)])
        groups: dict[str, list[Value]] = {}
        for inner in self._rounds(node, scope):
            key = self.read(node.key, inner, to_string, "Invalid key")
            if key in groups and not node.groups:
                raise node.key.span.error(f'Duplicate key {quoted(key)}; to group the values, put "..." after them.')
            groups.setdefault(key, []).append(self.value(node.value, inner))
        return self._built({key: group if node.groups else group[0] for key, group in groups.items()})

    def _template(self, node: syntax.Template, scope: Scope) -> Value:
        return _joined([self.read(part, scope, to_string, "Invalid interpolation") for part in node.parts])

    def _repetition(self, node: syntax.Repetition, scope: Scope) -> Value:
        return _joined([to_string(part) for part in to_sequence(self.value(node.loop, scope))])

    def _call(self, node: syntax.Call, scope: Scope) -> Value:
        if self._functions is None:
            raise node.span.error("Function calls are not allowed here.")
        if node.name in ("try", "can", "convert"):
            return self._call_unevaluated(node, scope)
        if (function := self._functions.get(node.name)) is None:
            advice = self._suggestion(node.name, self._functions)
            raise node.span.error(f"There is no function named {quoted(node.name)}.{advice}")
        arguments = [self.value(argument, scope) for argument in node.arguments]
        try:
            if node.expands_last:
                arguments += to_sequence(arguments.pop())
            return function.call(arguments, self.budget)
        except Invalid as error:
            raise located(error, node.span, f'Call to function "{node.name}" failed') from None

    def _call_unevaluated(self, node: syntax.Call, scope: Scope) -> Value:
        match node.name, node.arguments:
            case "can", (expression,):
                return not isinstance(self._attempt(expression, scope), HclError)
            case "convert", (expression, wanted):
                self.budget.spend(wanted.span.end - wanted.span.start)
                return self.read(expression, scope, conversion_to(wanted), "Cannot convert this value")
            case "try", (*attempts, last):
                for expression in attempts:
                    if not isinstance(result := self._attempt(expression, scope), HclError):
                        return result
                return self.value(last, scope)
        raise node.span.error(f'Wrong number of arguments for the function "{node.name}".')


def _joined(parts: list[str]) -> str:
    limits.check_text_length(sum(map(len, parts)))
    return normalized("".join(parts))


_RULES: dict[type, Callable[[Evaluator, Any, Scope], Value]] = {
    syntax.JsonString: Evaluator._json_string,
    syntax.Reference: Evaluator._reference,
    syntax.Traversal: Evaluator._traversal,
    syntax.Parentheses: Evaluator._parentheses,
    syntax.Unary: Evaluator._unary,
    syntax.Operation: Evaluator._operation,
    syntax.Conditional: Evaluator._conditional,
    syntax.Call: Evaluator._call,
    syntax.TupleLiteral: Evaluator._tuple,
    syntax.ObjectLiteral: Evaluator._object,
    syntax.For: Evaluator._for,
    syntax.Template: Evaluator._template,
    syntax.Repetition: Evaluator._repetition,
}
