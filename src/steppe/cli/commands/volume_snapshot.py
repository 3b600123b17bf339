"""Commands for snapshots of CSI volumes."""

from steppe.cli import tables, text
from steppe.cli.command import FORMATS, PAGES, VERBOSE, Call, command
from steppe.cli.commands.plugin import find_plugin
from steppe.cli.commands.volume import SECRET, secret_headers
from steppe.cli.flags import option
from steppe.transport import Document

_PATH = "/v1/volumes/snapshot"


def _show(call: Call, snapshots: list[Document]) -> None:
    spec: tables.Columns = {
        "Snapshot ID": "ID",
        "Volume ID": lambda each: each.get("SourceVolumeID") or each.get("ExternalSourceVolumeID"),
        "Size": lambda each: text.size(each.get("SizeBytes")),
        "Create Time": lambda each: text.moment((each.get("CreateTime") or 0) * text.SECOND_NS),
        "Ready?": "IsReady",
    }
    if not call.formatted(snapshots):
        call.out.say(tables.columns(spec, snapshots, "No snapshots found"))


@command(
    "<volume> <name>",
    option("parameter", "KEY=VALUE", "A parameter for the plugin. May be repeated."),
    SECRET,
    VERBOSE,
    *FORMATS,
    examples=("pg-data before-upgrade",),
    doing="snapshotting volume",
)
def create(call: Call) -> None:
    """The volume's plugin must support snapshots. A volume file's `snapshot_id` makes a volume from one."""
    snapshot = {
        "SourceVolumeID": call.args[0],
        "Name": call.args[1],
        "Secrets": call.flags.pairs("secret"),
        "Parameters": call.flags.pairs("parameter"),
    }
    with call.out.waiting("Taking the snapshot"):
        reply = call.api.call("PUT", _PATH, {"Snapshots": [snapshot]}, headers=secret_headers(call))
    _show(call, reply.body.get("Snapshots") or [])


@command(
    "",
    option("plugin", "ID", "The plugin. It may be left out if there is only one."),
    *PAGES[1:],
    SECRET,
    VERBOSE,
    *FORMATS,
    examples=("-plugin images",),
    doing="querying CSI external snapshots",
)
def list_snapshots(call: Call) -> None:
    query = {
        "plugin_id": find_plugin(call, call.flags.text("plugin"))["ID"],
        "per_page": call.flags.number("per-page"),
        "next_token": call.flags.text("page-token"),
    }
    reply = call.api.call("GET", _PATH, query=query, headers=secret_headers(call)).body or {}
    _show(call, reply.get("Snapshots") or [])
    call.offer_next_page(reply.get("NextToken") or "")


@command("<plugin> <snapshot-id>", SECRET, examples=("images snap-41",), doing="deleting snapshot")
def delete(call: Call) -> None:
    query = {"plugin_id": call.args[0], "snapshot_id": call.args[1]}
    call.api.call("DELETE", _PATH, query=query, headers=secret_headers(call))
