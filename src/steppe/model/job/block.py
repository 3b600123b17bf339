"""The base of every part of a job, which gives its fields the names that they have in Nomad's JSON."""

from typing import Final

from steppe.model.record import Record

_ACRONYMS: Final = (
    "CIDR",
    "CNI",
    "CPU",
    "CSI",
    "DNS",
    "FS",
    "GRPC",
    "ID",
    "IOPS",
    "IP",
    "MB",
    "NUMA",
    "TLS",
    "TTL",
    "UI",
)
_SPELLINGS: Final = {word.lower(): word for word in (*_ACRONYMS, "MBits", "SELinux")}


def nomad_name(field: str) -> str:
    """`memory_mb` is `MemoryMB`, and `kill_timeout_ns` is `KillTimeout`."""
    return "".join(_SPELLINGS.get(word, word.capitalize()) for word in field.removesuffix("_ns").split("_"))


class Block(Record, frozen=True, rename=nomad_name):
    """A part of a job. Fields with a fixed set of values are plain text, so that validation can list every mistake."""
