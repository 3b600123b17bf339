"""The difference between two versions of a job, as the tree that `job plan` and `job history` print."""

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from steppe.model.job.block import nomad_name
from steppe.model.job.changes import SERVER_FIELDS
from steppe.model.job.job import Job
from steppe.specs.job.encode import encode_job
from steppe.specs.job.shapes import Document

_UNSEEN: Final = frozenset({*map(nomad_name, SERVER_FIELDS), "ID", "Update", "Payload"})
_POLICY_UNSEEN: Final = ("ID", "Target", "CreateIndex", "ModifyIndex")
_TEXT_MAPS: Final = frozenset(
    {"Meta", "CanaryMeta", "Env", "GetterOptions", "GetterHeaders", "TaggedAddresses", "Parameters", "ExtraClaims"}
)
_FREE_FORM: Final = frozenset({"Config", "Policy", "Connect", "Multiregion", "Schedule", "Header", "CNI"})
_SHOWN_WHEN_EMPTY: Final[dict[str, Document]] = {
    "Network": {"Hostname": "", "Mode": ""},
    "Static Port": {"To": 0, "Value": 0, "IgnoreCollision": False},
    "Dynamic Port": {"To": 0},
}
# The order in which Nomad prints blocks. Any others follow, by name.
_JOB_ORDER: Final = ("Datacenters", "Constraint", "Affinity", "Periodic", "ParameterizedJob", "UI")
_GROUP_ORDER: Final = (
    *("Constraint", "Affinity", "RestartPolicy", "Migrate", "ReschedulePolicy", "EphemeralDisk", "Consul"),
    *("Update", "Disconnect", "Network", "Scaling", "Service", "Volume"),
)
_TASK_ORDER: Final = (
    *("Constraint", "Affinity", "Config", "Resources", "LogConfig", "DispatchPayload", "Artifact", "Service"),
    *("Vault", "Secret", "Consul", "Template", "Identity", "Action", "VolumeMount"),
)


class _Listed(NamedTuple):
    """The name of each block in a list, and the key that pairs old with new. Without one, a change is a swap."""

    name: str
    key: str = ""


_LISTS: Final = {
    "Constraints": _Listed("Constraint"),
    "Affinities": _Listed("Affinity"),
    "Spreads": _Listed("Spread"),
    "SpreadTarget": _Listed("SpreadTarget"),
    "Networks": _Listed("Network"),
    "ReservedPorts": _Listed("Static Port"),
    "DynamicPorts": _Listed("Dynamic Port"),
    "Artifacts": _Listed("Artifact", "RelativeDest"),
    "Templates": _Listed("Template", "DestPath"),
    "VolumeMounts": _Listed("VolumeMount", "Destination"),
    "Volumes": _Listed("Volume", "Name"),
    "Services": _Listed("Service", "Name"),
    "Checks": _Listed("Check", "Name"),
    "Identities": _Listed("Identity", "Name"),
    "Secrets": _Listed("Secret", "Name"),
    "Actions": _Listed("Action", "Name"),
    "Devices": _Listed("Device", "Name"),
    "Links": _Listed("Link"),
    "ScalingPolicies": _Listed("Scaling", "Type"),
}


def diff_jobs(old: Job | None, new: Job | None, contextual: bool) -> Document:
    """With `contextual`, a block that changed also lists its fields that did not."""
    before, after = _job_document(old), _job_document(new)
    groups = [_group(*pair, contextual) for pair in _by_name(before, after, "TaskGroups")]
    job = new or old
    return _level(before, after, contextual, groups, _JOB_ORDER) | {
        "ID": job.id if job else "",
        "TaskGroups": groups or None,
    }


def _job_document(job: Job | None) -> Document | None:
    return None if job is None else {key: value for key, value in encode_job(job).items() if key not in _UNSEEN}


def _by_name(old: Document | None, new: Document | None, key: str) -> Iterator[tuple[str, Any, Any]]:
    """Takes the named children out of both documents."""
    before, after = ({child.pop("Name"): child for child in (side or {}).pop(key, None) or ()} for side in (old, new))
    return ((name, before.get(name), after.get(name)) for name in sorted(before | after))


def _group(name: str, old: Document | None, new: Document | None, contextual: bool) -> Document:
    versions = [group for group in (old, new) if group]
    for group in versions:
        _tidy(group)
    _hide_inherited_restarts(versions)
    tasks = [
        _level(before, after, contextual, [], _TASK_ORDER) | {"Name": task, "Annotations": None}
        for task, before, after in _by_name(old, new, "Tasks")
    ]
    return _level(old, new, contextual, tasks, _GROUP_ORDER) | {"Name": name, "Tasks": tasks or None, "Updates": None}


def _tidy(group: Document) -> None:
    group["Volumes"] = [volume | {"Name": key} for key, volume in (group["Volumes"] or {}).items()]
    if group["Update"]:
        del group["Update"]["Stagger"]


def _hide_inherited_restarts(groups: list[Document]) -> None:
    """A task's `restart` block is shown only if it differs from its group's in one of the versions."""
    tasks = [(task, group["RestartPolicy"]) for group in groups for task in group["Tasks"] or ()]
    overriding = {task["Name"] for task, inherited in tasks if task["RestartPolicy"] != inherited}
    for task, _ in tasks:
        if task["Name"] not in overriding:
            del task["RestartPolicy"]


def _level(
    old: Document | None, new: Document | None, contextual: bool, children: list[Document], order: tuple[str, ...]
) -> Document:
    fields = _fields(_flat(old), _flat(new), contextual=False)
    objects = _objects(old or {}, new or {}, contextual)
    objects.sort(key=lambda block: order.index(block["Name"]) if block["Name"] in order else len(order))
    return _node(old, new, fields, objects, children)


def _node(old: Any, new: Any, fields: list[Document], objects: list[Document], children: list[Document]) -> Document:
    if (old is None) != (new is None):
        kind = "Added" if old is None else "Deleted"
    else:
        kind = "Edited" if any(part["Type"] != "None" for part in (*fields, *objects, *children)) else "None"
    return {"Type": kind, "Fields": fields or None, "Objects": objects or None}


def _text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _flat(block: Document | None) -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in (block or {}).items():
        if isinstance(value, dict) and key in _TEXT_MAPS:
            flat |= {f"{key}[{name}]": text for name, text in value.items()}
        elif isinstance(value, str | int):
            flat[key] = _text(value)
    return flat


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}[{key}]" if path else str(key))
    elif value is not None:
        yield path, _text(value)


def _field(name: str, old: str, new: str) -> Document:
    kind = "None" if old == new else "Added" if not old else "Deleted" if not new else "Edited"
    return {"Type": kind, "Name": name, "Old": old, "New": new, "Annotations": None}


def _fields(old: dict[str, str], new: dict[str, str], contextual: bool) -> list[Document]:
    fields = (_field(name, old.get(name, ""), new.get(name, "")) for name in sorted(old | new))
    return [field for field in fields if contextual or field["Type"] != "None"]


def _objects(old: Document, new: Document, contextual: bool) -> list[Document]:
    found = []
    for key in old | new:
        before, after = old.get(key) or None, new.get(key) or None
        if before == after or key in _TEXT_MAPS or not isinstance(before or after, dict | list):
            continue
        if key in _FREE_FORM:
            fields = _fields(dict(_leaves(before)), dict(_leaves(after)), contextual)
            found.append(_node(before, after, fields, [], []) | {"Name": key})
        elif isinstance(before or after, dict):
            found.append(_block(key, before, after, contextual))
        elif isinstance((before or after or [None])[0], str):
            found.append(_strings(key, before, after, contextual))
        else:
            found += _blocks(_LISTS[key], before or [], after or [], contextual)
    return sorted((part for part in found if part["Type"] != "None"), key=lambda part: (part["Name"], part["Type"]))


def _block(name: str, old: Document | None, new: Document | None, contextual: bool) -> Document:
    if name == "Scaling":
        old, new = (side and {key: side[key] for key in side if key not in _POLICY_UNSEEN} for side in (old, new))
        contextual = False
    elif name in _SHOWN_WHEN_EMPTY:
        old, new = (None if side is None else _SHOWN_WHEN_EMPTY[name] | side for side in (old, new))
    fields = _fields(_flat(old), _flat(new), contextual)
    return _node(old, new, fields, _objects(old or {}, new or {}, contextual), []) | {"Name": name}


def _strings(name: str, old: list[str] | None, new: list[str] | None, contextual: bool) -> Document:
    if name == "Args":
        fields = _fields(dict(_leaves(old)), dict(_leaves(new)), contextual)
    else:
        before, after = set(old or ()), set(new or ())
        texts = before | after if contextual else before ^ after
        fields = [_field(name, text if text in before else "", text if text in after else "") for text in texts]
        fields.sort(key=lambda field: (field["Old"], field["New"]))
    return _node(old, new, fields, [], []) | {"Name": name}


def _blocks(listed: _Listed, old: list[Document], new: list[Document], contextual: bool) -> Iterator[Document]:
    if listed.name.endswith(" Port"):
        old, new = (sorted(ports, key=lambda port: port.get("Label", "")) for ports in (old, new))
    added = [block for block in new if block not in old]
    for before in (block for block in old if block not in new):
        after = next((block for block in added if listed.key and block[listed.key] == before[listed.key]), None)
        if after is not None:
            added.remove(after)
        yield _block(listed.name, before, after, contextual)
    yield from (_block(listed.name, None, after, contextual) for after in added)
