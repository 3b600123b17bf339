"""HCL's numbers: binary floating point with 512 bits of precision. A whole number is always an `int`."""

import decimal
import re
from fractions import Fraction

from steppe.errors import Invalid
from steppe.hcl.limits import MAX_EXPONENT, LimitExceeded

Number = int | Fraction

_PRECISION_BITS = 512
_MAX_DIGITS = 160
_MAX_BITS = int(MAX_EXPONENT * 3.33)
_NUMBER = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE]([+-]?[0-9]++))?")
_OUT_OF_RANGE = f"a number is beyond the limit of 1e{MAX_EXPONENT} or 1e-{MAX_EXPONENT}"


def rounded(number: Number) -> Number:
    if isinstance(number, int) and number.bit_length() <= _PRECISION_BITS:
        return number
    exact = Fraction(number)
    magnitude = exact.numerator.bit_length() - exact.denominator.bit_length()
    if abs(magnitude) > _MAX_BITS:
        raise LimitExceeded(_OUT_OF_RANGE)
    if abs(exact) >= Fraction(2) ** magnitude:
        magnitude += 1
    scale = Fraction(2) ** (_PRECISION_BITS - magnitude)
    result = round(exact * scale) / scale
    return result.numerator if result.denominator == 1 else result


def parse_number(text: str) -> Number:
    match = _NUMBER.fullmatch(text)
    if match is None:
        raise Invalid("a number is required")
    if len(text) > MAX_EXPONENT or abs(int(match[1] or 0)) > MAX_EXPONENT:
        raise LimitExceeded(_OUT_OF_RANGE)
    return rounded(int(text) if text.isdigit() else Fraction(text))


def from_float(number: float) -> Number:
    """The number that prints as the float does."""
    if number - number != 0:
        raise Invalid("the result is not a finite number")
    return parse_number(repr(number))


def to_float(number: Number) -> float:
    try:
        return float(number)
    except OverflowError:
        raise Invalid("the number is too large for 64-bit floating point") from None


def to_decimal(number: Number, digits: int) -> decimal.Decimal:
    return decimal.Context(prec=digits).divide(number.numerator, number.denominator)


def shortest_decimal(number: Number) -> decimal.Decimal:
    """The fewest digits that read back as this number."""
    low, high = 1, _MAX_DIGITS
    middle = 16  # Most numbers were typed by a person, and are short.
    while low < high:
        if rounded(Fraction(to_decimal(number, middle))) == number:
            high = middle
        else:
            low = middle + 1
        middle = (low + high) // 2
    return to_decimal(number, low)


def format_number(number: Number) -> str:
    if isinstance(number, int) and number.bit_length() <= _PRECISION_BITS:
        return str(number)
    return format(shortest_decimal(number), "f")
