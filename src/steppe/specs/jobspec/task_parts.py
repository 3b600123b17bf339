"""Blocks that tasks share with services and their sidecars."""

from steppe.hcl.schema import Schema
from steppe.specs.jobspec.kinds import DURATION, FLAG, MAYBE_FLAG, MAYBE_NUMBER, MAYBE_TEXT, TEXT, TEXT_MAP, TEXTS

IDENTITY = Schema(
    {
        "name": TEXT,
        "aud": TEXTS("Audience"),
        "change_mode": TEXT,
        "change_signal": TEXT,
        "env": FLAG,
        "file": FLAG,
        "filepath": TEXT,
        "service_name": TEXT,
        "ttl": DURATION("TTL"),
        "extra_claims": TEXT_MAP(omitted_when_unset=True),
    }
)

LOGS = Schema(
    {
        "max_files": MAYBE_NUMBER,
        "max_file_size": MAYBE_NUMBER("MaxFileSizeMB"),
        "enabled": MAYBE_FLAG,
        "disabled": MAYBE_FLAG,
    }
)

VOLUME_MOUNT = Schema(
    {
        "volume": MAYBE_TEXT,
        "destination": MAYBE_TEXT,
        "read_only": MAYBE_FLAG,
        "propagation_mode": MAYBE_TEXT,
        "selinux_label": MAYBE_TEXT("SELinuxLabel"),
        "sub_path": MAYBE_TEXT(omitted_when_unset=True),
    }
)
