"""Functions on RFC 3339 timestamps."""

import re
from datetime import datetime, timedelta

from steppe.errors import Invalid
from steppe.hcl.functions.signature import Library
from steppe.hcl.source import quoted
from steppe.hcl.units import parse_duration
from steppe.hcl.values import Value, to_string

FUNCTIONS = Library()
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", re.ASCII)
_FORMAT_PIECE = re.compile(r"''|'(?>(?:[^']|'')*)'?|([A-Za-z])\1*")
_MONTHS = "January February March April May June July August September October November December"
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


def _timestamp(value: Value) -> datetime:
    text = to_string(value)
    try:
        return datetime.fromisoformat(text if _TIMESTAMP.fullmatch(text) else "")
    except ValueError:
        raise Invalid(f'{quoted(text)} is not a timestamp such as "2006-01-02T15:04:05Z"') from None


@FUNCTIONS.define("timeadd", _timestamp, to_string, price=50)
def _timeadd(time: datetime, duration: str) -> Value:
    try:
        later = time + timedelta(microseconds=parse_duration(duration) // 1000)
    except OverflowError:
        raise Invalid("the result is outside the years 1 to 9999") from None
    return later.isoformat(timespec="seconds").replace("+00:00", "Z")


@FUNCTIONS.define("formatdate", to_string, _timestamp, price=50, rate=8)
def _formatdate(layout: str, time: datetime) -> Value:
    fields = _fields(time)

    def fill(match: re.Match[str]) -> str:
        piece = match[0]
        if piece in fields:
            return fields[piece]
        if not piece.startswith("'") or piece.count("'") % 2:
            raise Invalid(f"{quoted(piece)} is not part of a date format; put plain letters in single quotes")
        return piece[1:-1].replace("''", "'")

    return _FORMAT_PIECE.sub(fill, layout)


def _fields(time: datetime) -> dict[str, str]:
    month, weekday = _MONTHS.split()[time.month - 1], _WEEKDAYS.split()[time.weekday()]
    offset, half = time.isoformat()[-6:], "AM" if time.hour < 12 else "PM"
    compact, is_utc = offset.replace(":", ""), not time.utcoffset()
    fields = {"''": "'", "YYYY": f"{time.year:04}", "YY": f"{time.year % 100:02}", "AA": half, "aa": half.lower()}
    fields |= {"MMMM": month, "MMM": month[:3], "EEEE": weekday, "EEE": weekday[:3]}
    fields |= {"ZZZZZ": offset, "ZZZZ": compact, "ZZZ": "UTC" if is_utc else compact, "Z": "Z" if is_utc else offset}
    numbers = {"M": time.month, "D": time.day, "h": time.hour, "H": time.hour % 12 or 12}
    for letter, number in (numbers | {"m": time.minute, "s": time.second}).items():
        fields |= {letter: str(number), letter * 2: f"{number:02}"}
    return fields
