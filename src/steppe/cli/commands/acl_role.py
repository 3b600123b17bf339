"""Commands for ACL roles."""

from steppe.cli import tables, text
from steppe.cli.command import FORMATS, Call, command
from steppe.cli.flags import UsageError, option, switch
from steppe.transport import Document, segment

_FIELDS = (
    option("name", "NAME", "The role's name."),
    option("description", "TEXT", "What the role is for."),
    option("policy", "NAME", "A policy of the role. May be repeated."),
)
_ROLE = "7a78208f-67a0-0e0a-6e96-2b546d764931"


def _policy_names(role: Document) -> list[str]:
    return sorted(policy["Name"] for policy in role.get("Policies") or ())


def _show(call: Call, role: Document) -> None:
    head = {
        "ID": role["ID"],
        "Name": role["Name"],
        "Description": role.get("Description"),
        "Policies": text.joined(_policy_names(role)),
        "Create Index": role["CreateIndex"],
        "Modify Index": role["ModifyIndex"],
    }
    if not call.formatted(role):
        call.out.say(text.fields(head))


def _merged(call: Call, base: Document) -> Document:
    flags = call.flags
    role = {
        "Name": flags.text("name", base.get("Name", "")),
        "Description": flags.text("description", base.get("Description", "")),
        "Policies": [{"Name": name} for name in sorted({*_policy_names(base), *flags.texts("policy")})],
    }
    if not role["Name"] or not role["Policies"]:
        raise UsageError("A role needs a -name and at least one -policy")
    return role


@command("", *_FIELDS, *FORMATS, examples=("-name developers -policy read -policy deploy",), doing="creating ACL role")
def create(call: Call) -> None:
    _show(call, call.api.put("/v1/acl/role", _merged(call, {})))


@command(
    "<role-id>",
    *_FIELDS,
    switch("no-merge", "Replace the whole role with what is given."),
    *FORMATS,
    examples=(f"-policy logs {_ROLE}",),
    doing="updating ACL role",
)
def update(call: Call) -> None:
    """What is not given stays as it is, and policies are added to the role's."""
    path = f"/v1/acl/role/{segment(call.args[0])}"
    role = call.api.get(path)
    _show(call, call.api.put(path, {"ID": role["ID"], **_merged(call, {} if call.flags.on("no-merge") else role)}))


@command(
    "<role-id>",
    switch("by-name", "Take the argument as the role's name."),
    *FORMATS,
    examples=("-by-name developers",),
    doing="reading ACL role",
)
def info(call: Call) -> None:
    _show(call, call.api.get(f"/v1/acl/role/{'name/' * call.flags.on('by-name')}{segment(call.args[0])}"))


@command("", *FORMATS, doing="listing ACL roles")
def list_roles(call: Call) -> None:
    roles = call.api.get("/v1/acl/roles") or []
    spec: tables.Columns = {
        "ID": "ID",
        "Name": "Name",
        "Description": "Description",
        "Policies": lambda role: text.joined(_policy_names(role)),
    }
    if not call.formatted(roles):
        call.out.say(tables.columns(spec, roles, "No ACL roles found"))


@command("<role-id>", examples=(_ROLE,), doing="deleting ACL role")
def delete(call: Call) -> None:
    call.api.delete(f"/v1/acl/role/{segment(call.args[0])}")
    call.out.say(f"ACL role {call.args[0]} successfully deleted")
