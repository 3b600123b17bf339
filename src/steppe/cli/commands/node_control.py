"""A node's eligibility and metadata."""

from steppe.cli import lookup, text
from steppe.cli.command import FORMATS, Call, command
from steppe.cli.console import Style
from steppe.cli.flags import UsageError, key_values, option, switch

_NODE_ID = option("node-id", "ID", "The node. Default: the agent's own.")


@command(
    "[<node>]",
    switch("enable", "Allow new allocations."),
    switch("disable", "Forbid new allocations."),
    switch("self", "Act on the agent's own node."),
    examples=("-disable a6907c11", "-enable -self"),
    doing="updating scheduling eligibility",
)
def eligibility(call: Call) -> None:
    """Allocations that already run on the node stay; `steppe node drain` moves them."""
    if call.flags.on("enable") == call.flags.on("disable"):
        raise UsageError("Either the '-enable' or '-disable' flag must be set")
    node_id, state = lookup.node_id(call), "eligible" if call.flags.on("enable") else "ineligible"
    call.api.put(f"/v1/node/{node_id}/eligibility", {"NodeID": node_id, "Eligibility": state})
    call.out.say(f'Node "{node_id}" scheduling eligibility set: {state} for scheduling')


def _chosen(call: Call) -> str:
    return call.flags.text("node-id") and lookup.node(call, call.flags.text("node-id"))["ID"]


@command(
    "[<key=value>...]",
    _NODE_ID,
    option("unset", "KEY,...", "Keys to remove."),
    examples=("rack=r12 tier=hot", "-node-id a6907c11 -unset tier"),
    doing="applying dynamic node metadata",
)
def apply_meta(call: Call) -> None:
    """The change takes effect without a restart, and outlasts one."""
    removed = dict.fromkeys(key for keys in call.flags.texts("unset") for key in keys.split(",") if key)
    meta = removed | key_values(call.args, "Each argument")
    if not meta:
        raise UsageError("Give at least one KEY=VALUE, or -unset")
    node_id = _chosen(call)
    call.api.call("POST", "/v1/client/metadata", {"NodeID": node_id, "Meta": meta}, {"node_id": node_id})


@command("", _NODE_ID, *FORMATS, examples=("", "-node-id a6907c11 -json"), doing="reading dynamic node metadata")
def read_meta(call: Call) -> None:
    """Static metadata comes from the agent's files, and dynamic metadata from `node meta apply`."""
    meta = call.api.get("/v1/client/metadata", {"node_id": _chosen(call)})
    if call.formatted(meta):
        return
    for title, field in (("All Meta", "Meta"), ("\nDynamic Meta", "Dynamic"), ("\nStatic Meta", "Static")):
        call.out.say(title, Style.BOLD)
        call.out.say(text.sorted_fields({k: "<unset>" if v is None else v for k, v in (meta.get(field) or {}).items()}))
