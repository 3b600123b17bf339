"""Functions on numbers."""

import math
import string
from collections.abc import Callable

from steppe.errors import Invalid
from steppe.hcl.functions.signature import Library
from steppe.hcl.limits import MAX_EXPONENT
from steppe.hcl.numbers import Number, from_float, rounded, to_float
from steppe.hcl.source import quoted
from steppe.hcl.values import List, Value, mismatch, to_integer, to_number

FUNCTIONS = Library()
_MAX_RANGE = 1024
_DIGITS = string.digits + string.ascii_lowercase + string.ascii_uppercase

FUNCTIONS.define("abs", to_number)(lambda number: abs(number))
FUNCTIONS.define("ceil", to_number)(lambda number: math.ceil(number))
FUNCTIONS.define("floor", to_number)(lambda number: math.floor(number))
FUNCTIONS.define("max", to_number, rest=to_number)(lambda *numbers: max(numbers))
FUNCTIONS.define("min", to_number, rest=to_number)(lambda *numbers: min(numbers))
FUNCTIONS.define("signum", to_integer)(lambda number: (number > 0) - (number < 0))


def _in_floats(calculate: Callable[[float, float], float]) -> Callable[[Number, Number], Value]:
    def run(first: Number, second: Number) -> Value:
        try:
            return from_float(calculate(to_float(first), to_float(second)))
        except (ArithmeticError, ValueError):
            raise Invalid("the result is not a finite number") from None

    return run


FUNCTIONS.define("log", to_number, to_number, price=100)(_in_floats(math.log))
FUNCTIONS.define("pow", to_number, to_number, price=100)(_in_floats(math.pow))


def _only_string(value: Value) -> str:
    if not isinstance(value, str):
        raise mismatch("a string", value)
    return value


@FUNCTIONS.define("parseint", _only_string, to_integer, rate=8)
def _parseint(text: str, base: int) -> Value:
    if not 2 <= base <= len(_DIGITS):
        raise Invalid(f"the base must be between 2 and {len(_DIGITS)}")
    digits = text[1:] if text.startswith(("+", "-")) else text
    digits = digits.lower() if base <= 36 else digits
    if not 0 < len(digits) <= MAX_EXPONENT or not set(digits) <= set(_DIGITS[:base]):
        raise Invalid(f"{quoted(text)} is not an integer in base {base}")
    total = 0
    for digit in digits:
        total = total * base + _DIGITS.index(digit)
    return rounded(-total if text.startswith("-") else total)


@FUNCTIONS.define("range", to_number, rest=to_number, price=200)
def _range(*numbers: Number) -> Value:
    if len(numbers) > 3:
        raise Invalid("it takes one, two or three arguments")
    start, limit = (0, numbers[0]) if len(numbers) == 1 else numbers[:2]
    step = numbers[2] if len(numbers) == 3 else -1 if limit < start else 1
    if (step == 0 and start != limit) or (limit - start) * step < 0:
        raise Invalid("the step must lead from the start towards the limit")
    result = List()
    while start < limit if step > 0 else start > limit:
        if len(result) == _MAX_RANGE:
            raise Invalid(f"a range can have at most {_MAX_RANGE} values")
        result.append(start)
        start = rounded(start + step)
    return result
