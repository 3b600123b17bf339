"""What views share."""

import time
from typing import Any, Final

from steppe.model.record import SECOND_NS

Json = dict[str, Any]
ZERO_TIME: Final = "0001-01-01T00:00:00Z"


def timestamp(time_ns: int) -> str:
    """RFC 3339, as Go writes it. Zero is Go's zero time."""
    if not time_ns:
        return ZERO_TIME
    seconds, fraction = divmod(time_ns, SECOND_NS)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{fraction:09d}".rstrip("0").rstrip(".") + "Z"


def optional_timestamp(time_ns: int) -> str | None:
    return timestamp(time_ns) if time_ns else None
