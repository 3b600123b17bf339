"""`plugin status`."""

from collections.abc import Sequence

from steppe.cli import lookup, tables, text
from steppe.cli.command import FORMATS, VERBOSE, Call, command
from steppe.cli.commands.volume_status import health, segments
from steppe.cli.console import Style
from steppe.cli.flags import choice, switch
from steppe.transport import Document, segment

# The API's fields, and the names under which capabilities are shown.
_CAPABILITIES = {
    "SupportsCreateDelete": "CREATE_DELETE_VOLUME",
    "SupportsAttachDetach": "CONTROLLER_ATTACH_DETACH",
    "SupportsListVolumes": "LIST_VOLUMES",
    "SupportsGetCapacity": "GET_CAPACITY",
    "SupportsCreateDeleteSnapshot": "CREATE_DELETE_SNAPSHOT",
    "SupportsListSnapshots": "LIST_SNAPSHOTS",
    "SupportsClone": "CLONE_VOLUME",
    "SupportsReadOnlyAttach": "ATTACH_READONLY",
    "SupportsExpand": "EXPAND_VOLUME",
    "SupportsListVolumesAttachedNodes": "LIST_VOLUMES_PUBLISHED_NODES",
    "SupportsCondition": "VOLUME_CONDITION",
    "SupportsGet": "GET_VOLUME",
    "SupportsStats": "GET_VOLUME_STATS",
    "RequiresNodeStageVolume": "STAGE_UNSTAGE_VOLUME",
}


def _table(plugins: Sequence[Document]) -> str:
    spec: tables.Columns = {
        "ID": "ID",
        "Provider": "Provider",
        "Controllers Healthy/Expected": lambda each: f"{each['ControllersHealthy']}/{each['ControllersExpected']}",
        "Nodes Healthy/Expected": lambda each: f"{each['NodesHealthy']}/{each['NodesExpected']}",
    }
    return tables.columns(spec, sorted(plugins, key=lambda each: each["ID"]), "No CSI plugins")


def find_plugin(call: Call, prefix: str) -> Document:
    return lookup.only("plugin", prefix, call.api.get("/v1/plugins", {"type": "csi", "prefix": prefix}) or [], _table)


@command(
    "[<plugin>]",
    choice("type", ("csi",), "The kind of plugin."),
    switch("short", "Leave out the plugin's allocations."),
    VERBOSE,
    *FORMATS,
    examples=("", "-verbose images"),
    doing="querying CSI plugins",
)
def status(call: Call) -> None:
    if not call.args:
        plugins = call.api.get("/v1/plugins", {"type": "csi"}) or []
        if not call.formatted(plugins):
            call.out.say("Container Storage Interface", Style.BOLD)
            call.out.say(_table(plugins))
        return
    plugin = call.api.get(f"/v1/plugin/csi/{segment(find_plugin(call, call.args[0])['ID'])}")
    if call.formatted(plugin):
        return
    head = {"ID": plugin["ID"], "Provider": plugin.get("Provider"), "Version": plugin.get("Version")}
    call.out.say(text.fields(head | health(plugin)))
    if call.flags.on("short"):
        return
    if call.verbose:
        call.out.section("Controller Capabilities", _capabilities(plugin.get("Controllers"), "ControllerInfo"))
        call.out.section("Node Capabilities", _capabilities(plugin.get("Nodes"), "NodeInfo"))
        call.out.section("Accessible Topologies", _reach(plugin.get("Nodes") or {}))
    call.out.section("Allocations", tables.allocations(call, plugin.get("Allocations") or []))


def _capabilities(parts: Document | None, field: str) -> str:
    names = {
        name for part in (parts or {}).values() for name, value in (part.get(field) or {}).items() if value is True
    }
    return "\n".join(f"  {name}" for name in sorted(_CAPABILITIES[name] for name in names & _CAPABILITIES.keys()))


def _reach(nodes: Document) -> str:
    rows = [
        [node_id[:8], where]
        for node_id, part in sorted(nodes.items())
        if (where := segments((part.get("NodeInfo") or {}).get("AccessibleTopology")))
    ]
    return text.table("Node ID|Accessible Topology", rows) if rows else ""
