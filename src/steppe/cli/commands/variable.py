"""Commands that read and write variables."""

import json
import re
from collections.abc import Sequence
from urllib.parse import quote

from steppe.cli import files, tables, text
from steppe.cli.command import PAGES, UI, Call, command
from steppe.cli.flags import UsageError, choice, number, option, switch
from steppe.errors import Conflict, Invalid, NotFound
from steppe.transport import ApiError, Document

_OUTPUTS = ("go-template", "hcl", "json", "none", "table")
_TEMPLATE = option("template", "TEMPLATE", "The template for -out=go-template.")
_FIELD_ORDER = ("Namespace", "Path", "CreateIndex", "ModifyIndex", "CreateTime", "ModifyTime", "Items", "Lock")
_SPEC_KEYS = {name.lower(): name for name in _FIELD_ORDER}


def route(path: str) -> str:
    cleaned = path.strip().strip("/")
    if not cleaned or {".", ".."} & set(cleaned.split("/")):
        raise UsageError(f'"{path}" is not a variable\'s path')
    return f"/v1/var/{quote(cleaned, errors='surrogateescape')}"


def _output(call: Call, on_terminal: str) -> str:
    chosen = call.flags.text("out", "go-template" if "template" in call.flags else "")
    if (chosen == "go-template") != ("template" in call.flags):
        raise UsageError("-out=go-template and -template go together")
    return chosen or (on_terminal if call.out.is_terminal else "json")


def _hcl_string(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_hcl(variable: Document) -> str:
    items = "".join(
        f"  {key if re.fullmatch('[A-Za-z_][A-Za-z0-9_]*', key) else _hcl_string(key)} = {_hcl_string(value)}\n"
        for key, value in sorted((variable.get("Items") or {}).items())
    )
    return (
        f"namespace    = {_hcl_string(variable['Namespace'])}\n"
        f"path         = {_hcl_string(variable['Path'])}\n"
        f"create_index = {variable['CreateIndex']}\n"
        f"modify_index = {variable['ModifyIndex']} # `var put` refuses if this has changed\n"
        f"create_time  = {variable['CreateTime']}\n"
        f"modify_time  = {variable['ModifyTime']}\n\n"
        f"items = {{\n{items}}}"
    )


def _show(call: Call, output: str, variable: Document) -> None:
    if output == "go-template":
        call.print_template(call.flags.text("template"), variable)
    elif output == "json":
        ordered = {name: variable[name] for name in _FIELD_ORDER if variable.get(name) is not None}
        ordered["Items"] = dict(sorted((variable.get("Items") or {}).items()))
        call.out.say(json.dumps(ordered, indent=2, ensure_ascii=False))
    elif output == "hcl":
        call.out.say(_as_hcl(variable))
    elif output == "table":
        changed = variable["ModifyTime"] != variable["CreateTime"]
        head = {
            "Namespace": variable["Namespace"],
            "Path": variable["Path"],
            "Create Time": text.moment(variable["CreateTime"]),
            **({"Modify Time": text.moment(variable["ModifyTime"])} if changed else {}),
            "Check Index": variable["ModifyIndex"],
        }
        call.out.say(text.fields(head))
        call.out.section("Items", text.sorted_fields(variable.get("Items")))
    call.open_ui(f"variables/var/{variable['Path']}@{variable['Namespace']}")


@command(
    "<path>",
    option("item", "KEY", "Print only this item's value, exactly."),
    choice("out", _OUTPUTS, "The format. Default: table on a terminal, else json."),
    _TEMPLATE,
    UI,
    examples=("nomad/jobs/db", "-item password nomad/jobs/db"),
    doing="retrieving variable",
)
def get(call: Call) -> None:
    output = _output(call, "table")
    variable = call.api.find(route(call.args[0]))
    if variable is None:
        raise NotFound("Variable not found")
    if "item" not in call.flags:
        _show(call, output, variable)
    elif (value := (variable.get("Items") or {}).get(call.flags.text("item"))) is None:
        raise NotFound(f'Variable does not contain "{call.flags.text("item")}" item')
    else:
        call.out.content(value + "\n" * call.out.is_terminal)


def _is_spec(word: str) -> bool:
    return word == "-" or word.startswith("@")


def _read_spec(word: str) -> Document:
    from steppe.hcl.legacy import parse_legacy, plain

    path = word.removeprefix("@")
    spec: Document = {}
    for item in parse_legacy(files.read_text(path), files.label(path)).items:
        if (field := _SPEC_KEYS.get(item.keys[0].lower().replace("_", ""))) is None:
            raise item.span.error(f'Unknown key "{item.keys[0]}"; a variable has path, namespace and items')
        spec[field] = plain(item.unlabelled())
    items = spec.get("Items") or {}
    if not isinstance(items, dict) or any(isinstance(value, dict | list) or value is None for value in items.values()):
        raise Invalid(f"{files.label(path)}: items must map keys to text")
    for name, kind in (("Path", str), ("Namespace", str), ("ModifyIndex", int)):
        if not isinstance(spec.get(name) or kind(), kind):
            raise Invalid(f"{files.label(path)}: {name} must be {'text' if kind is str else 'a whole number'}")
    return spec | {
        "Items": {key: value if isinstance(value, str) else json.dumps(value) for key, value in items.items()}
    }


def _exact_text(path: str) -> str:
    try:
        return files.read_bytes(path).decode()
    except UnicodeDecodeError as error:
        raise Invalid(f"{files.label(path)} is not UTF-8 text. Encode it first, for example with base64.") from error


def _from_arguments(words: Sequence[str]) -> Document:
    """The variable that `PATH [SPEC] KEY=VALUE...` or `SPEC KEY=VALUE...` describes."""
    rest = list(words)
    path = "" if _is_spec(rest[0]) else rest.pop(0)
    if sum(word == "-" or word.endswith("=-") for word in rest) > 1:
        raise UsageError("Standard input can be used only once")
    variable = _read_spec(rest.pop(0)) if rest and _is_spec(rest[0]) else {"Items": {}}
    for word in rest:
        key, equals, value = word.partition("=")
        if not key or not equals:
            raise UsageError("Each item must have the form KEY=VALUE")
        if not value:
            variable["Items"].pop(key, None)
        elif _is_spec(value):
            variable["Items"][key] = _exact_text(value.removeprefix("@"))
        else:
            variable["Items"][key] = value[1:] if value.startswith("\\@") else value
    if not (path or variable.get("Path")):
        raise UsageError("The variable needs a path, as the first argument or in its file")
    if not variable["Items"]:
        raise UsageError("The variable needs at least one item, as KEY=VALUE or in its file")
    return variable | {"Path": (path or variable["Path"]).strip().strip("/")}


def _conflict(error: ApiError, given: int, advice: str) -> Exception:
    if error.status != 409 or not error.text.startswith("{"):
        return error
    held = json.loads(error.text)
    if held.get("Lock") and held.get("ModifyIndex") in (given, 0):
        return Conflict("The variable is locked. Try again when its holder has let go.")
    index = held.get("ModifyIndex", 0)
    return Conflict(
        f"Check-and-Set conflict\n\nThe variable's modify index is {index}, not {given}"
        f"{f'; it was last changed at {moment}' if (moment := text.moment(held.get('ModifyTime'))) else ''}.\n"
        f"To go ahead, use -check-index={index}{advice}."
    )


@command(
    "<path|@file> [<key=value>...]",
    number("check-index", "Write only if the variable's modify index is still this. Default: only if it is new."),
    switch("force", "Write whatever is there now."),
    choice("in", ("hcl", "json"), "The file's format. This is also recognised without the flag."),
    choice("out", _OUTPUTS, "The format of the result. Default: none on a terminal, else json."),
    _TEMPLATE,
    switch("verbose", "Say what is being written, on standard error."),
    UI,
    examples=("nomad/jobs/db user=app password=-", "-force nomad/jobs/web cert=@web.pem", "@spec.nv.hcl"),
    doing="writing variable",
)
def put(call: Call) -> None:
    """The items replace all that the variable held. A value of @FILE is read from that file, and a value of -
    from standard input. A whole variable can come from @FILE or - too; `steppe var init` writes an example."""
    call.flags.exclusive("force", "check-index")
    output, variable = _output(call, "none"), _from_arguments(call.args)
    namespace = call.flags.text("namespace") or variable.get("Namespace") or call.api.settings.namespace or "default"
    index = call.flags.number("check-index") if "check-index" in call.flags else variable.get("ModifyIndex")
    if call.verbose:
        call.out.note(f'Writing {text.joined(variable["Items"], ", ")} to "{variable["Path"]}" in "{namespace}"')
    request = {"Namespace": namespace, "Path": variable["Path"], "Items": variable["Items"]}
    query = {"namespace": namespace, "cas": None if call.flags.on("force") else index or 0}
    try:
        written = call.api.put(route(variable["Path"]), request, query)
    except ApiError as error:
        raise _conflict(error, index or 0, " or -force") from None
    if output == "none":
        verb = "Created" if written["CreateIndex"] == written["ModifyIndex"] else "Updated"
        call.out.say(f'{verb} variable "{written["Path"]}" with modify index {written["ModifyIndex"]}')
    _show(call, output, written)


@command(
    "[<prefix>]",
    choice("out", ("go-template", "json", "table", "terse"), "The format. Default: table on a terminal, else json."),
    _TEMPLATE,
    *PAGES,
    UI,
    examples=("", "-out terse nomad/jobs"),
    doing="retrieving vars",
)
def list_variables(call: Call) -> None:
    """No values are shown."""
    output = _output(call, "table")
    found, token = call.page("/v1/vars", {"prefix": call.arg(0)})
    if output == "json":
        call.print_json({"Data": found, "QueryMeta": {"NextToken": token}} if "per-page" in call.flags else found)
        return
    if output == "go-template":
        call.print_template(call.flags.text("template"), found)
    elif output == "terse":
        everywhere = call.api.settings.namespace == "*"
        call.out.content("".join(each["Path"] + f"|{each['Namespace']}" * everywhere + "\n" for each in found))
    else:
        updated = {"Last Updated": lambda each: text.moment(each["ModifyTime"])}
        call.out.say(tables.columns({"Namespace": "Namespace", "Path": "Path", **updated}, found, "No variables found"))
    if token:
        call.out.note(f"Next page token: {token}")
    call.open_ui("variables")


@command(
    "<path>",
    number("check-index", "Delete only if the variable's modify index is still this."),
    examples=("nomad/jobs/db",),
    doing="purging variable",
)
def purge(call: Call) -> None:
    index = call.flags.number("check-index")
    try:
        call.api.delete(route(call.args[0]), {"cas": index})
    except ApiError as error:
        raise _conflict(error, index or 0, "") from None
    call.out.say(f'Successfully purged variable "{call.args[0]}"!')
