"""The `service` block and its checks."""

from steppe.hcl.schema import MapBlock, Nested, Schema
from steppe.hcl.values import to_strings
from steppe.specs.jobspec.connect import CONNECT
from steppe.specs.jobspec.kinds import DURATION, FLAG, MAP_BLOCK, MAYBE_DURATION, NUMBER, TEXT, TEXTS, many
from steppe.specs.jobspec.task_parts import IDENTITY

_CHECK_RESTART = Schema({"limit": NUMBER, "grace": MAYBE_DURATION, "ignore_warnings": FLAG})

_CHECK = Schema(
    {
        "name": TEXT,
        "type": TEXT,
        "command": TEXT,
        "args": TEXTS,
        "path": TEXT,
        "protocol": TEXT,
        "method": TEXT,
        "header": MapBlock(to_strings),
        "body": TEXT,
        "port": TEXT("PortLabel"),
        "expose": FLAG,
        "address_mode": TEXT,
        "advertise": TEXT,
        "interval": DURATION,
        "timeout": DURATION,
        "initial_status": TEXT,
        "notes": TEXT,
        "tls_server_name": TEXT("TLSServerName"),
        "tls_skip_verify": FLAG("TLSSkipVerify"),
        "grpc_service": TEXT("GRPCService"),
        "grpc_use_tls": FLAG("GRPCUseTLS"),
        "task": TEXT("TaskName"),
        "success_before_passing": NUMBER,
        "failures_before_critical": NUMBER,
        "failures_before_warning": NUMBER,
        "on_update": TEXT,
        "check_restart": Nested(_CHECK_RESTART),
    }
)

SERVICE = Schema(
    {
        "name": TEXT,
        "provider": TEXT,
        "cluster": TEXT,
        "kind": TEXT,
        "port": TEXT("PortLabel"),
        "address": TEXT,
        "address_mode": TEXT,
        "task": TEXT("TaskName"),
        "tags": TEXTS,
        "canary_tags": TEXTS,
        "enable_tag_override": FLAG,
        "on_update": TEXT,
        "meta": MAP_BLOCK,
        "canary_meta": MAP_BLOCK,
        "tagged_addresses": MAP_BLOCK,
        "check": many(_CHECK, "Checks"),
        "check_restart": Nested(_CHECK_RESTART),
        "connect": Nested(CONNECT),
        "identity": Nested(IDENTITY),
        "weights": Nested(Schema({"passing": NUMBER, "warning": NUMBER})),
    }
)
