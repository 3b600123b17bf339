"""`format` and `formatlist`."""

import re

from steppe.errors import Invalid
from steppe.hcl.functions.encoding import to_json
from steppe.hcl.functions.signature import Library, anything
from steppe.hcl.functions.text import graphemes
from steppe.hcl.limits import MAX_EXPONENT, check_element_count, check_text_length
from steppe.hcl.numbers import Number, shortest_decimal, to_decimal
from steppe.hcl.source import quoted
from steppe.hcl.values import List, Value, is_number, to_bool, to_number, to_string

FUNCTIONS = Library()
_VERB = re.compile(
    r"%(?P<flags>[-+# 0]*+)(?P<width>[0-9]{0,9}+)(?:\.(?P<precision>[0-9]{0,9}+))?"
    r"(?:\[(?P<position>[1-9][0-9]{0,8})\])?(?P<verb>.?)",
    re.DOTALL,
)
_EXACT_DIGITS = 4000
_INTEGER_PREFIXES = {"b": "0b", "d": "", "o": "0", "x": "0x", "X": "0X"}


@FUNCTIONS.define("format", to_string, rest=anything, rate=8)
def _format(template: str, *arguments: Value) -> str:
    position, highest, length = 0, 0, len(template)
    check_element_count(100 * template.count("%"))

    def fill(match: re.Match[str]) -> str:
        nonlocal position, highest, length
        if match[0] == "%%":
            return "%"
        position = int(match["position"] or position + 1)
        highest = max(highest, position)
        if position > len(arguments):
            raise Invalid(f"there is no argument for {quoted(match[0])}; for a percent sign, write %%")
        check_text_length(length + int(match["width"] or 0))
        text = _format_one(match, arguments[position - 1])
        length += len(text)
        return text

    result = _VERB.sub(fill, template)
    if highest < len(arguments):
        raise Invalid(f"the format uses {highest} argument(s), but {len(arguments)} are given")
    return result


@FUNCTIONS.define("formatlist", to_string, rest=anything, rate=16)
def _formatlist(template: str, *arguments: Value) -> Value:
    lengths = {len(argument) for argument in arguments if isinstance(argument, list)}
    if len(lengths) > 1:
        raise Invalid("the lists must all have the same length")
    rows, results, total = max(lengths, default=1), List(), 0
    check_element_count(rows * max(len(arguments), template.count("%")))
    for row in range(rows):
        text = _format(template, *(argument[row] if isinstance(argument, list) else argument for argument in arguments))
        total += len(text) + len(template)
        check_text_length(total)
        results.append(text)
    return results


def _format_one(match: re.Match[str], value: Value) -> str:
    verb, flags, width = match["verb"], match["flags"], int(match["width"] or 0)
    precision = None if match["precision"] is None else int(match["precision"] or 0)
    if verb in ("b", "d", "o", "x", "X", "e", "E", "f", "g", "G"):
        return _format_number(to_number(value), verb, flags, width, precision)
    if verb == "t":
        return to_string(to_bool(value))
    if verb in ("s", "q"):
        text = "".join(graphemes(to_string(value))[:precision]) if precision else to_string(value)
        text = to_json(text) if verb == "q" else text
    elif verb != "v":
        raise Invalid(f"{quoted(match[0])} is not a format verb")
    elif "#" not in flags and is_number(value):
        text = _format_number(value, "g", "", 0, None)
    else:
        text = value if "#" not in flags and isinstance(value, str) else to_json(value)
    padding = ("0" if "0" in flags else " ") * (width - len(graphemes(text))) if width else ""
    return text + padding if "-" in flags else padding + text


def _format_number(number: Number, verb: str, flags: str, width: int, precision: int | None) -> str:
    if (precision or 0) > MAX_EXPONENT:
        raise Invalid(f"the precision is above the limit of {MAX_EXPONENT}")
    sign = "-" if number < 0 else "+" if "+" in flags else " " if " " in flags else ""
    pads_with_zeros = "0" in flags
    if verb in _INTEGER_PREFIXES:
        if not isinstance(number, int):
            raise Invalid(f"%{verb} needs a whole number")
        digits = format(abs(number), verb).zfill(precision or 0)
        sign += _INTEGER_PREFIXES[verb] if "#" in flags else ""
        pads_with_zeros &= precision is None
    else:
        digits = _float_digits(-number if number < 0 else number, verb.lower(), precision)
        digits = digits.upper() if verb.isupper() else digits
    if "-" in flags:
        return (sign + digits).ljust(width)
    return sign + digits.zfill(width - len(sign)) if pads_with_zeros else (sign + digits).rjust(width)


def _float_digits(number: Number, verb: str, precision: int | None) -> str:
    if verb == "g":
        value = shortest_decimal(number) if precision is None else to_decimal(number, max(precision, 1))
        mantissa, exponent = format(value, "e").split("e")
        mantissa = mantissa.rstrip("0").rstrip(".") if "." in mantissa else mantissa
        if -4 <= int(exponent) < (6 if precision is None else max(precision, 1)) or not number:
            text = format(value, "f")
            return text.rstrip("0").rstrip(".") if "." in text else text
    else:
        text = format(to_decimal(number, _EXACT_DIGITS), f".{6 if precision is None else precision}{verb}")
        if verb == "f":
            return text
        mantissa, exponent = text.split("e")
    return f"{mantissa}e{int(exponent) if number else 0:+03d}"
