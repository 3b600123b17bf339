"""What all records have in common."""

from typing import Final

import msgspec

SECOND_NS = 1_000_000_000
MINUTE_NS = 60 * SECOND_NS
HOUR_NS = 60 * MINUTE_NS


class Record(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """A frozen value. Freezing is shallow: hold tuples, and never change a mapping that a record holds.

    Records are stored by field name, without the fields that hold their default. So a new field needs only a
    default, but renaming a field or changing a default is a new format version.
    """


replace: Final = msgspec.structs.replace
