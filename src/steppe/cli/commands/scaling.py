"""Counts of groups, and the policies that bound them."""

import json

from steppe.cli import lookup, monitor, tables, text
from steppe.cli.command import DETACH, FORMATS, VERBOSE, Call, command
from steppe.cli.flags import UsageError, number, option, whole_number
from steppe.errors import NotFound
from steppe.transport import Document


@command(
    "<job> [<group>] <count>",
    number("check-index", "Scale only if the job's modify index is still this."),
    DETACH,
    VERBOSE,
    examples=("web 5", "shop api 12"),
    doing="submitting scaling request",
)
def scale(call: Call) -> int:
    """The group may be left out if the job has only one."""
    count = whole_number(call.args[-1], "The count")
    ref = lookup.job(call, call.args[0])
    groups = sorted(call.api.get(f"{ref.path}/scale", ref.scope).get("TaskGroups") or ())
    if len(call.args) == 2 and len(groups) != 1:
        raise UsageError(f"Group name required. The job's groups are: {text.joined(groups, ', ')}")
    group = call.args[1] if len(call.args) == 3 else groups[0]
    if group not in groups:
        raise NotFound(f"Group {group} not found within job. Its groups are: {text.joined(groups, ', ')}")
    request = {
        "Count": count,
        "Target": {"Job": ref.id, "Group": group},
        "Message": "submitted using the Steppe CLI",
        "JobModifyIndex": call.flags.number("check-index") or 0,
    }
    reply = call.api.put(f"{ref.path}/scale", request, ref.scope)
    if reply.get("Warnings"):
        call.out.warn(f"Job Warnings:\n{reply['Warnings']}")
    return monitor.follow(call, reply, ref.scope, "Job scale successful")


@command("<job>", VERBOSE, *FORMATS, examples=("web",), doing="listing scaling events")
def events(call: Call) -> None:
    ref = lookup.job(call, call.args[0])
    groups = call.api.get(f"{ref.path}/scale", ref.scope).get("TaskGroups") or {}
    found = [{**event, "TaskGroup": name} for name, group in groups.items() for event in group.get("Events") or ()]
    found.sort(key=lambda event: -event["Time"])
    spec: tables.Columns = {
        "Task Group": "TaskGroup",
        "Count": "Count",
        "PrevCount": "PreviousCount",
        **({"Error": "Error", "Message": "Message", "Eval ID": "EvalID"} if call.verbose else {}),
        "Date": lambda event: text.moment(event["Time"]),
    }
    if not call.formatted(found):
        call.out.say(tables.columns(spec, found, "No events found"))


def _target(policy: Document) -> str:
    target, order = policy.get("Target") or {}, ("Namespace", "Job", "Group")
    keys = [*(key for key in order if key in target), *sorted(set(target) - set(order))]
    return text.joined(f"{key}:{target[key]}" for key in keys)


def _policies(call: Call, found: list[Document]) -> str:
    spec: tables.Columns = {"ID": tables.short(call, "ID"), "Enabled": "Enabled", "Type": "Type", "Target": _target}
    return tables.columns(spec, sorted(found, key=lambda policy: policy["ID"]), "No policies found")


@command(
    "",
    option("job", "ID", "Only this job's policies."),
    option("type", "TYPE", "Only policies of this type."),
    VERBOSE,
    *FORMATS,
    examples=("", "-job web"),
    doing="listing scaling policies",
)
def list_policies(call: Call) -> None:
    found = call.api.get("/v1/scaling/policies", {"job": call.flags.text("job"), "type": call.flags.text("type")}) or []
    if not call.formatted(found):
        call.out.say(_policies(call, found))


@command("<policy-id>", VERBOSE, *FORMATS, examples=("096136d3",), doing="retrieving scaling policy")
def policy_info(call: Call) -> None:
    found = lookup.with_uuid_prefix(call, "/v1/scaling/policies", call.args[0])
    stub = lookup.only("scaling policy", call.args[0], found, lambda found: _policies(call, list(found)))
    policy = call.api.get(f"/v1/scaling/policy/{stub['ID']}")
    if call.formatted(policy):
        return
    head = {"ID": call.short(policy["ID"]), "Enabled": policy["Enabled"], "Target": _target(policy)}
    call.out.say(text.fields(head | {"Min": policy["Min"], "Max": policy["Max"]}))
    call.out.section("Policy:", json.dumps(policy["Policy"], sort_keys=True) if policy.get("Policy") else "<empty>")
