"""Adds to a job's diff what each change will do to its allocations."""

from collections.abc import Mapping
from typing import Final

from steppe.specs.job.shapes import Document

_UPDATE_NAMES: Final = {
    "Ignore": "ignore",
    "Place": "create",
    "Migrate": "migrate",
    "Stop": "destroy",
    "Canary": "canary",
    "InPlaceUpdate": "in-place update",
    "DestructiveUpdate": "create/destroy update",
}
_WHOLE: Final = {"Added": "forces create", "Deleted": "forces destroy"}
# These mirror `needs_restart`, and a test holds the two together.
_IN_PLACE_FIELDS: Final = frozenset({"KillTimeout", "KillSignal", "ShutdownDelay", "Leader"})
_IN_PLACE_BLOCKS: Final = frozenset(
    {"Service", "Constraint", "Affinity", "LogConfig", "RestartPolicy", "Action", "Scaling"}
    | {"Lifecycle", "DispatchPayload"}
)
_RESTARTING_SETTINGS: Final = frozenset({("LogConfig", "Disabled"), ("RestartPolicy", "RenderTemplates")})


def annotate(diff: Document, desired_updates: Mapping[str, Mapping[str, int]]) -> None:
    """Changes `diff` in place. `desired_updates` holds each group's DesiredUpdates, as in Nomad's JSON."""
    for group in diff["TaskGroups"] or ():
        if (counts := desired_updates.get(group["Name"])) is not None:
            group["Updates"] = {label: counts[key] for key, label in _UPDATE_NAMES.items() if counts.get(key)}
        for field in group["Fields"] or ():
            if field["Name"] == "Count" and (growth := int(field["New"] or 0) - int(field["Old"] or 0)):
                field["Annotations"] = ["forces create" if growth > 0 else "forces destroy"]
        for task in group["Tasks"] or ():
            if task["Type"] in _WHOLE and group["Type"] in _WHOLE:
                task["Annotations"] = [_WHOLE[task["Type"]]]
            elif task["Type"] != "None":
                task["Annotations"] = ["forces create/destroy update" if _restarts(task) else "forces in-place update"]


def _restarts(task: Document) -> bool:
    blocks = task["Objects"] or ()
    settings = {(block["Name"], f["Name"]) for block in blocks for f in block["Fields"] or () if f["Type"] != "None"}
    return (
        any(field["Name"] not in _IN_PLACE_FIELDS for field in task["Fields"] or ())
        or any(block["Name"] not in _IN_PLACE_BLOCKS for block in blocks)
        or not settings.isdisjoint(_RESTARTING_SETTINGS)
    )
