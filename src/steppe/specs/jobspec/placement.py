"""The blocks that say where a task may run, and what it needs there."""

from steppe.hcl.schema import Argument, Json, Nested, Schema
from steppe.hcl.values import to_bool, to_string
from steppe.specs.jobspec.kinds import (
    FLAG,
    MAYBE_COUNT,
    MAYBE_NUMBER,
    MAYBE_TEXT,
    MAYBE_WEIGHT,
    NUMBER,
    TEXT,
    TEXT_MAP,
    TEXTS,
    between,
    many,
)

_SHORTHANDS = ("version", "semver", "regexp", "set_contains", "set_contains_all", "set_contains_any")
_PRESENCE = {"is_set": "is_not_set", "is_not_set": "is_set"}
_MAYBE_SWITCH = Argument(to_bool, omitted_when_unset=True)


def _expand_shorthands(rule: Json) -> None:
    """`regexp = "x"` stands for that operator with that value."""
    for operator in (*_SHORTHANDS, "distinct_hosts"):
        if (value := rule.pop(operator, "")) != "":
            rule["Operand"], rule["RTarget"] = operator, to_string(value)
    for operator, opposite in _PRESENCE.items():
        if operator in rule:
            rule["Operand"] = operator if rule.pop(operator) else opposite
    if attribute := rule.pop("distinct_property", ""):
        rule["Operand"], rule["LTarget"] = "distinct_property", attribute
    rule["Operand"] = rule["Operand"] or "="


_COMPARISON = {"attribute": TEXT("LTarget"), "operator": TEXT("Operand"), "value": TEXT("RTarget")}
_COMPARISON |= {operator: MAYBE_TEXT(operator, omitted_when_unset=True) for operator in _SHORTHANDS}

CONSTRAINT = Schema(
    {
        **_COMPARISON,
        **{operator: _MAYBE_SWITCH(operator) for operator in ("distinct_hosts", *_PRESENCE)},
        "distinct_property": MAYBE_TEXT("distinct_property", omitted_when_unset=True),
    },
    finish=_expand_shorthands,
)
AFFINITY = Schema({**_COMPARISON, "weight": MAYBE_WEIGHT}, finish=_expand_shorthands)
RULES = {"constraint": many(CONSTRAINT, "Constraints"), "affinity": many(AFFINITY, "Affinities")}

_TARGET = Schema({"percent": Argument(between(0, 255), 0, nullable=False)}, label="Value")
SPREAD = Schema({"attribute": TEXT, "weight": MAYBE_WEIGHT, "target": many(_TARGET, "SpreadTarget")})


def _split_ports(network: Json) -> None:
    ports = network["DynamicPorts"] or []
    network["ReservedPorts"] = [port for port in ports if port["Value"] > 0] or None
    network["DynamicPorts"] = [port for port in ports if port["Value"] <= 0] or None


_PORT = Schema({"static": NUMBER("Value"), "to": NUMBER, "host_network": TEXT, "ignore_collision": FLAG}, label="Label")
NETWORK = Schema(
    {
        "mode": TEXT,
        "device": TEXT,
        "cidr": TEXT("CIDR"),
        "ip": TEXT("IP"),
        "hostname": TEXT,
        "mbits": MAYBE_NUMBER("MBits"),
        "port": many(_PORT, "DynamicPorts"),
        "dns": Nested(Schema({"servers": TEXTS, "searches": TEXTS, "options": TEXTS}), "DNS"),
        "cni": Nested(Schema({"args": TEXT_MAP}), "CNI"),
    },
    finish=_split_ports,
)

RESOURCES = Schema(
    {
        "cpu": MAYBE_NUMBER("CPU"),
        "cores": MAYBE_NUMBER,
        "memory": MAYBE_NUMBER("MemoryMB"),
        "memory_max": MAYBE_NUMBER("MemoryMaxMB"),
        "disk": MAYBE_NUMBER("DiskMB"),
        "secrets": MAYBE_NUMBER("SecretsMB"),
        "iops": MAYBE_NUMBER("IOPS"),
        "network": many(NETWORK, "Networks"),
        "device": many(Schema({"count": MAYBE_COUNT, **RULES}, label="Name"), "Devices"),
        "numa": Nested(Schema({"affinity": TEXT, "devices": TEXTS}), "NUMA"),
    }
)
