"""Volume specs, for `volume create` and `volume register`."""

import logging
from typing import Any

from steppe.hcl.evaluator import Evaluator
from steppe.hcl.json_syntax import parse_legacy_body
from steppe.hcl.schema import Decoder, Field, Json, MapBlock, Nested, Schema
from steppe.hcl.source import HclError, quoted, read_source
from steppe.hcl.values import Value, to_string
from steppe.specs.jobspec.kinds import MAYBE_FLAG, MAYBE_SIZE, TEXT, TEXTS, many
from steppe.specs.jobspec.placement import CONSTRAINT

_log = logging.getLogger(__name__)
_MAX_WARNINGS = 10


def _parameter(value: Value) -> str:
    """Nomad sends a plugin 1 and 0 for true and false."""
    return str(int(value)) if isinstance(value, bool) else to_string(value)


def _drop_type(volume: Json) -> None:
    del volume["Type"]


def _finish_host_volume(volume: Json) -> None:
    _drop_type(volume)
    for key in ("Constraints", "Parameters"):
        if volume[key] is None:
            del volume[key]


def _list_topologies(request: Json) -> None:
    for key, wanted in request.items():
        request[key] = [topology for block in wanted or [] for topology in block["Topology"] or []] or None


_SIZE = MAYBE_SIZE(default=0)
_PARAMETERS = MapBlock(_parameter)
_COMMON: dict[str, Field] = {
    "type": TEXT,
    "id": TEXT("ID"),
    "name": TEXT,
    "namespace": TEXT,
    "plugin_id": TEXT("PluginID"),
    "capability": many(Schema({"access_mode": TEXT, "attachment_mode": TEXT}), "RequestedCapabilities"),
    "parameters": _PARAMETERS,
}
_TOPOLOGIES = many(Schema({"topology": many(Schema({"segments": _PARAMETERS}))}))

_CSI = Schema(
    {
        **_COMMON,
        "external_id": TEXT("ExternalID"),
        "snapshot_id": TEXT("SnapshotID"),
        "clone_id": TEXT("CloneID"),
        "capacity_min": _SIZE("RequestedCapacityMin"),
        "capacity_max": _SIZE("RequestedCapacityMax"),
        "mount_options": Nested(Schema({"fs_type": TEXT("FSType"), "mount_flags": TEXTS})),
        "topology_request": Nested(
            Schema({"required": _TOPOLOGIES, "preferred": _TOPOLOGIES}, finish=_list_topologies), "RequestedTopologies"
        ),
        "secrets": _PARAMETERS,
        "context": _PARAMETERS,
        "auto_fence": MAYBE_FLAG(omitted_when_unset=True),
    },
    finish=_drop_type,
)
_HOST = Schema(
    {
        **_COMMON,
        "node_id": TEXT("NodeID"),
        "node_pool": TEXT,
        "host_path": TEXT,
        "capacity": _SIZE("CapacityBytes"),
        "capacity_min": _SIZE("RequestedCapacityMinBytes"),
        "capacity_max": _SIZE("RequestedCapacityMaxBytes"),
        "constraint": many(CONSTRAINT, "Constraints"),
    },
    finish=_finish_host_volume,
)
_BY_TYPE = {"csi": _CSI, "host": _HOST}


def parse_volume_spec(source: bytes | str, filename: str) -> tuple[str, dict[str, Any]]:
    """The volume's type, "csi" or "host", and its JSON for the API. An unknown key is logged as a warning."""
    body, evaluator = parse_legacy_body(read_source(source, filename)), Evaluator()
    declared = next((item.expression for item in reversed(body.attributes) if item.name == "type"), None)
    if declared is None:
        raise body.span.error('A volume spec needs type = "csi" or type = "host".')
    kind = evaluator.read(declared, {}, to_string, "Invalid volume type").lower()
    if kind not in _BY_TYPE:
        raise declared.span.error(f'Unknown volume type {quoted(kind)}; it must be "csi" or "host".')
    unknown: list[HclError] = []
    volume = Decoder(evaluator, unknown.append).file(body, _BY_TYPE[kind], "volume")
    for error in unknown[:_MAX_WARNINGS]:
        _log.warning("%s: %s It is ignored.", error.span.place, error.message)
    return kind, volume
