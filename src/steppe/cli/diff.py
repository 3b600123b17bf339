"""A job's diff, as `job plan` and `job history` print it."""

import json
from collections.abc import Iterator

from steppe.cli.console import Console, Style
from steppe.transport import Document

_MARKERS = {"Added": "+ ", "Deleted": "- ", "Edited": "+/- "}
_STYLES = {"+": Style.GREEN, "-": Style.RED, "+/-": Style.YELLOW}


def print_diff(out: Console, diff: Document, verbose: bool) -> None:
    for line in "\n".join(_job(diff, verbose)).rstrip().split("\n"):
        out.say(line, _STYLES.get(line.lstrip().partition(" ")[0], Style.PLAIN))


def _marker(part: Document) -> str:
    return _MARKERS.get(part["Type"], "")


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)


def _notes(notes: list[str] | None) -> str:
    return f" ({', '.join(notes)})" if notes else ""


def _marker_width(*lists: list[Document] | None) -> int:
    return max((len(_marker(part)) for parts in lists for part in parts or ()), default=0)


def _job(diff: Document, verbose: bool) -> Iterator[str]:
    yield f"{_marker(diff)}Job: {_quoted(diff['ID'])}"
    width = _marker_width(diff.get("Fields"), diff.get("Objects"), diff.get("TaskGroups"))
    if diff["Type"] == "Edited" or verbose:
        yield from _contents(diff, 0, width)
    for group in diff.get("TaskGroups") or ():
        yield from _group(group, width, verbose)


def _group(group: Document, width: int, verbose: bool) -> Iterator[str]:
    updates = [f"{count} {kind}" for kind, count in sorted((group.get("Updates") or {}).items())]
    yield f"{_marker(group):{width}}Task Group: {_quoted(group['Name'])}{_notes(updates)}"
    inner = _marker_width(group.get("Fields"), group.get("Objects"), group.get("Tasks"))
    if group["Type"] == "Edited" or verbose:
        yield from _contents(group, 2, inner)
    for task in group.get("Tasks") or ():
        yield f"  {_marker(task):{inner}}Task: {_quoted(task['Name'])}{_notes(task.get('Annotations'))}"
        if task["Type"] == "Edited" or (verbose and task["Type"] != "None"):
            yield from _contents(task, 4, _marker_width(task.get("Fields"), task.get("Objects")))
    yield ""


def _contents(part: Document, indent: int, width: int) -> Iterator[str]:
    fields = part.get("Fields") or ()
    name_width = max((len(field["Name"]) for field in fields), default=0) + 1
    for field in fields:
        value = _quoted(field["Old"] if field["Type"] == "Deleted" else field["New"])
        if field["Type"] == "Edited":
            value = f"{_quoted(field['Old'])} => {value}"
        name = f"{field['Name']}:"
        yield f"{' ' * indent}{_marker(field):{width}}{name:{name_width}} {value}{_notes(field.get('Annotations'))}"
    for block in part.get("Objects") or ():
        yield f"{' ' * indent}{_marker(block):{width}}{block['Name']} {{"
        yield from _contents(block, indent + 2, _marker_width(block.get("Fields"), block.get("Objects")))
        yield f"{' ' * (indent + width)}}}"
