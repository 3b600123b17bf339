"""Commands that show and delete evaluations."""

from steppe.cli import lookup, monitor, placement, tables, text
from steppe.cli.command import FILTER, FORMATS, PAGES, UI, VERBOSE, Call, command
from steppe.cli.flags import UsageError, option, switch
from steppe.errors import Conflict
from steppe.transport import Document

_UPDATES = {
    "Ignore": "Ignore",
    "Place": "Place",
    "Stop": "Stop",
    "InPlace": "InPlaceUpdate",
    "Destructive": "DestructiveUpdate",
}
_RARE_UPDATES = {"Migrate": "Migrate", "Canary": "Canary", "Preemptions": "Preemptions"}


@command(
    "",
    option("job", "ID", "Only this job's evaluations."),
    option("status", "STATUS", "Only those with this status."),
    *PAGES,
    VERBOSE,
    *FORMATS,
    UI,
    examples=("-status blocked", "-job web -per-page 20"),
    doing="querying evaluations",
)
def list_evaluations(call: Call) -> None:
    found, token = call.page("/v1/evaluations", {"job": call.flags.text("job"), "status": call.flags.text("status")})
    found = tables.newest_first(found)
    if not call.formatted(found):
        call.out.say(tables.evaluations(call, found))
    call.offer_next_page(token)
    call.open_ui("evaluations")


@command(
    "<evaluation>",
    switch("monitor", "Follow the evaluation to its end."),
    VERBOSE,
    *FORMATS,
    UI,
    examples=("8ab21f29",),
    doing="querying evaluation",
)
def status(call: Call) -> int:
    stub = lookup.evaluation(call, call.args[0])
    scope = {"namespace": stub["Namespace"]}
    if call.flags.on("monitor"):
        return monitor.follow_evaluation(call, stub["ID"], scope)
    call.open_ui(f"evaluations?currentEval={stub['ID']}")
    found = call.api.get(f"/v1/evaluation/{stub['ID']}", {**scope, "related": True})
    if call.formatted(found):
        return 0
    out = call.out
    out.say(_head(call, found))
    out.section("Related Evaluations", _related(call, found.get("RelatedEvals") or []))
    out.section("Plan Annotations", _annotations(found))
    if allocs := call.api.get(f"/v1/evaluation/{stub['ID']}/allocations", scope):
        out.section("Placed Allocations", tables.allocations(call, allocs))
    out.section("Failed Placements", "\n\n".join(placement.failures(found.get("FailedTGAllocs"))))
    if found.get("FailedTGAllocs") and found.get("BlockedEval"):
        out.say(f'\nEvaluation "{call.short(found["BlockedEval"])}" waiting for additional capacity to place remainder')
    return 0


def _head(call: Call, found: Document) -> str:
    wait_until = text.stamp(found.get("WaitUntil"), "")
    return text.fields(
        {
            "ID": call.short(found["ID"]),
            "Create Time": call.when(found.get("CreateTime")),
            "Modify Time": call.when(found.get("ModifyTime")),
            "Status": found["Status"],
            "Status Description": found.get("StatusDescription") or found["Status"],
            "Type": found["Type"],
            "TriggeredBy": found["TriggeredBy"],
            "Job ID": found.get("JobID"),
            "Namespace": found["Namespace"],
            **({"Node ID": call.short(found["NodeID"])} if found.get("NodeID") else {}),
            "Priority": found["Priority"],
            "Placement Failures": tables.placement_failures(found),
            **({"Wait Until": wait_until} if wait_until else {}),
            "Previous Eval": call.short(found.get("PreviousEval")),
            "Next Eval": call.short(found.get("NextEval")),
            "Blocked Eval": call.short(found.get("BlockedEval")),
        }
    )


def _related(call: Call, related: list[Document]) -> str:
    spec: tables.Columns = {
        "ID": tables.short(call, "ID"),
        "Priority": "Priority",
        "Triggered By": "TriggeredBy",
        "Node ID": tables.short(call, "NodeID"),
        "Status": "Status",
        "Description": "StatusDescription",
    }
    return tables.columns(spec, related) if related else ""


def _annotations(found: Document) -> str:
    groups = sorted(((found.get("PlanAnnotations") or {}).get("DesiredTGUpdates") or {}).items())
    used = {title: field for title, field in _RARE_UPDATES.items() if any(counts.get(field) for _, counts in groups)}
    entries = [{**counts, "Name": name} for name, counts in groups]
    return tables.columns({"Task Group": "Name", **_UPDATES, **used}, entries) if entries else ""


@command(
    "[<evaluation>]",
    FILTER,
    switch("yes", "Do not ask before deleting by a filter."),
    examples=("8ab21f29", "-filter 'Status == \"pending\"'"),
    doing="deleting evaluations",
)
def delete(call: Call) -> None:
    """This is for outages, and works only while the evaluation broker is paused."""
    expression = call.flags.text("filter")
    if bool(expression) == bool(call.args):
        raise UsageError("Give either an evaluation's ID or -filter")
    if not call.api.get("/v1/operator/scheduler/configuration")["SchedulerConfig"].get("PauseEvalBroker"):
        raise Conflict(
            "Eval broker is not paused\n"
            "Run 'steppe operator scheduler set-config -pause-eval-broker=true' first, and set it to false afterwards."
        )
    if expression and not (call.flags.on("yes") or call.out.confirm("Delete all evaluations that match the filter?")):
        call.out.say("Cancelling eval deletion")
        return
    request = {"Filter": expression} if expression else {"EvalIDs": [lookup.evaluation(call, call.args[0])["ID"]]}
    reply = call.api.call("DELETE", "/v1/evaluations", request).body or {}
    count = reply.get("Count", 0) if expression else 1
    call.out.say(f"Successfully deleted {text.plural(count, 'evaluation')}" if count else "No evaluations were deleted")
