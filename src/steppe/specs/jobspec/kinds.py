"""The kinds of argument in a jobspec. A `MAYBE_` kind is null when unset; the others have a zero and refuse null."""

from collections.abc import Callable

from steppe.errors import Invalid
from steppe.hcl.schema import Argument, MapBlock, Nested, Schema
from steppe.hcl.units import parse_duration, parse_size
from steppe.hcl.values import Value, to_bool, to_integer, to_sequence, to_string, to_string_map, to_strings


def _duration(value: Value) -> int:
    return parse_duration(value) if isinstance(value, str) else to_integer(value)


def between(least: int, most: int) -> Callable[[Value], int]:
    def convert(value: Value) -> int:
        if not least <= (number := to_integer(value)) <= most:
            raise Invalid(f"a whole number between {least} and {most} is required")
        return number

    return convert


TEXT = Argument(to_string, "", nullable=False)
NUMBER = Argument(to_integer, 0, nullable=False)
PORT = Argument(between(0, 65535), 0, nullable=False)
FLAG = Argument(to_bool, False, nullable=False)
DURATION = Argument(_duration, 0, nullable=False)

MAYBE_TEXT = Argument(to_string)
MAYBE_NUMBER = Argument(to_integer)
MAYBE_COUNT = Argument(between(0, 2**63 - 1))
MAYBE_WEIGHT = Argument(between(-128, 127))
MAYBE_FLAG = Argument(to_bool)
MAYBE_DURATION = Argument(_duration, nullable=False)
MAYBE_SIZE = Argument(lambda value: parse_size(to_string(value)))

TEXTS = Argument(to_strings)
PORTS = Argument(lambda value: [PORT.convert(port) for port in to_sequence(value)])
TEXT_MAP = Argument(to_string_map)

MAP_BLOCK = MapBlock(to_string)
MAP_IN_EITHER_FORM = MapBlock(to_string, also_argument=True)


def many(schema: Schema, name: str = "") -> Nested:
    return Nested(schema, name, repeats=True)
