"""When a periodic job launches.

An expression has five fields, or six with the year last, or seven with the second first. The cron libraries read a
sixth field as seconds, have no `W`, and join the two day fields by other rules than Nomad, so none is used.
"""

import calendar
import functools
import re
import zoneinfo
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Final, NamedTuple

from steppe.errors import Invalid
from steppe.model.job.policies import Periodic
from steppe.model.record import SECOND_NS

MAX_EXPRESSION_LENGTH: Final = 1024

_ALIASES: Final = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_NUMBER: Final = re.compile(r"[0-9]{1,2}|[0-9]{4}")
_ANY: Final = ("*", "?")


class _Field(NamedTuple):
    name: str
    low: int
    high: int
    words: str = ""


_SECOND: Final = _Field("second", 0, 59)
_MINUTE: Final = _Field("minute", 0, 59)
_HOUR: Final = _Field("hour", 0, 23)
_DAY: Final = _Field("day-of-month", 1, 31)
_MONTH: Final = _Field(
    "month", 1, 12, "january february march april may june july august september october november december"
)
_WEEKDAY: Final = _Field("day-of-week", 0, 7, "sunday monday tuesday wednesday thursday friday saturday")
_YEAR: Final = _Field("year", 1970, 2099)


class _Days(NamedTuple):
    """The two day fields. A day is chosen when either chooses it. Sunday is 0, and -1 means the last."""

    numbers: frozenset[int]
    nearest_workdays: frozenset[int]
    weekdays: frozenset[int]
    nth_weekdays: frozenset[tuple[int, int]]


class Schedule(NamedTuple):
    seconds: list[int]
    minutes: list[int]
    hours: list[int]
    days: _Days
    months: list[int]
    years: list[int]


def next_launch_ns(periodic: Periodic, after_ns: int) -> int | None:
    """The first launch strictly after the given time, or None when there are no more.

    A time of day that daylight saving removes is skipped, and one that it repeats launches both times.
    """
    zone, after_s = time_zone(periodic.time_zone), after_ns // SECOND_NS
    launches = [_next_s(parse_schedule(text), zone, after_s) for text in periodic.specs or (periodic.spec,)]
    return min((launch * SECOND_NS for launch in launches if launch is not None), default=None)


def time_zone(name: str) -> tzinfo:
    """`Local` is refused, since servers may disagree on it."""
    if name in ("", "UTC"):
        return UTC
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise Invalid(f'Invalid time zone "{name}": use a name such as "UTC" or "Europe/Berlin"') from None


@functools.lru_cache(maxsize=1024)
def parse_schedule(text: str) -> Schedule:
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise Invalid(f"Invalid cron spec: it is longer than {MAX_EXPRESSION_LENGTH} characters")
    fields = _ALIASES.get(text.strip(), text).lower().split()
    try:
        if not 5 <= len(fields) <= 7:
            raise Invalid(f"write 5, 6 or 7 fields, or one of {', '.join(_ALIASES)}")
        second, minute, hour, day, month, weekday, year = fields if len(fields) == 7 else ["0", *fields, "*"][:7]
        return Schedule(
            _values(_SECOND, second),
            _values(_MINUTE, minute),
            _values(_HOUR, hour),
            _days(day, weekday),
            _values(_MONTH, month),
            _values(_YEAR, year),
        )
    except Invalid as error:
        raise Invalid(f'Invalid cron spec "{text}": {error}') from None


def _terms(field: _Field, text: str) -> list[str]:
    if terms := [term for term in text.split(",") if term]:
        return terms
    raise Invalid(f"the {field.name} field is empty")


def _values(field: _Field, text: str) -> list[int]:
    return sorted({value for term in _terms(field, text) for value in _range(field, term)})


def _range(field: _Field, term: str) -> range:
    span, slash, written_step = term.partition("/")
    step = int(written_step) if _NUMBER.fullmatch(written_step) else 0
    if slash and not 1 <= step <= field.high:
        raise Invalid(f"the step of '{term}' must be from 1 to {field.high}")
    high = 6 if field is _WEEKDAY else field.high
    if span in _ANY:
        return range(field.low, high + 1, step or 1)
    start, dash, end = span.partition("-")
    first = _value(field, start)
    last = _value(field, end) if dash else max(first, high) if slash else first
    if field is _WEEKDAY and last == 0 < first:
        last = 7
    if last < first:
        raise Invalid(f"the range '{term}' runs backwards; write it as two ranges")
    return range(first, last + 1, step or 1)


def _value(field: _Field, text: str) -> int:
    for value, word in enumerate(field.words.split(), field.low):
        if text in (word, word[:3]):
            return value
    if _NUMBER.fullmatch(text) and field.low <= int(text) <= field.high:
        return int(text)
    raise Invalid(f"'{text}' is not valid in the {field.name} field, which takes {field.low} to {field.high}")


def _days(day: str, weekday: str) -> _Days:
    numbers: set[int] = set()
    weekdays: set[int] = set()
    nearest, nth = set(), set()
    # A bare `*` leaves the choice to the other field.
    for term in () if day in _ANY and weekday not in _ANY else _terms(_DAY, day):
        if term.endswith("w"):
            nearest.add(-1 if term == "lw" else _value(_DAY, term[:-1]))
        else:
            numbers.update([-1] if term == "l" else _range(_DAY, term))
    for term in () if weekday in _ANY else _terms(_WEEKDAY, weekday):
        name, mark, week = term.partition("#")
        if mark:
            nth.add((_value(_WEEKDAY, name) % 7, _value(_Field("day-of-week's #", 1, 5), week)))
        elif term.endswith("l"):
            nth.add((_value(_WEEKDAY, term[:-1]) % 7, -1))
        else:
            weekdays.update(value % 7 for value in _range(_WEEKDAY, term))
    return _Days(frozenset(numbers), frozenset(nearest), frozenset(weekdays), frozenset(nth))


def _days_in(days: _Days, year: int, month: int) -> Iterator[int]:
    before_first, length = calendar.monthrange(year, month)  # Monday is 0 there, so this is the weekday of day 0.
    numbers = {length if day == -1 else day for day in days.numbers}
    for day in {length if day == -1 else day for day in days.nearest_workdays if day <= length}:
        match (before_first + day) % 7:
            case 6:
                day += -1 if day > 1 else 2
            case 0:
                day += 1 if day < length else -2
        numbers.add(day)
    for day in range(1, length + 1):
        weekday = (before_first + day) % 7
        if (
            day in numbers
            or weekday in days.weekdays
            or (weekday, (day + 6) // 7) in days.nth_weekdays
            or (day + 7 > length and (weekday, -1) in days.nth_weekdays)
        ):
            yield day


def _dates(schedule: Schedule, start: date) -> Iterator[date]:
    for year in schedule.years:
        for month in schedule.months:
            if (year, month) >= (start.year, start.month):
                dates = (date(year, month, day) for day in _days_in(schedule.days, year, month))
                yield from (day for day in dates if day >= start)


def _next_s(schedule: Schedule, zone: tzinfo, after_s: int) -> int | None:
    # Clocks that go back over midnight make two dates overlap, so look a day to either side.
    best: tuple[int, date] | None = None
    for day in _dates(schedule, datetime.fromtimestamp(after_s, zone).date() - timedelta(days=1)):
        if best is not None and day > best[1] + timedelta(days=1):
            break
        if (launch := _next_on(schedule, day, zone, after_s)) is not None and (best is None or launch < best[0]):
            best = launch, day
    return None if best is None else best[0]


def _next_on(schedule: Schedule, day: date, zone: tzinfo, after_s: int) -> int | None:
    """Tries each UTC offset that is in force on that day, and keeps the times at which it really is."""
    midnight = datetime(day.year, day.month, day.day, tzinfo=zone)
    edges = (midnight, midnight.replace(hour=23, minute=59, second=59, fold=1))
    launches = []
    for offset in {edge.utcoffset() or timedelta() for edge in edges}:
        start_s = calendar.timegm(day.timetuple()) - int(offset.total_seconds())
        for launch in _times(schedule, start_s, after_s):
            if datetime.fromtimestamp(launch, zone).utcoffset() == offset:
                launches.append(launch)
                break
    return min(launches, default=None)


def _times(schedule: Schedule, midnight_s: int, after_s: int) -> Iterator[int]:
    for hour in schedule.hours:
        for minute in schedule.minutes:
            if (minute_s := midnight_s + 3600 * hour + 60 * minute) + 59 > after_s:
                yield from (minute_s + second for second in schedule.seconds if minute_s + second > after_s)
