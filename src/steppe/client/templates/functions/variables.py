"""The `nomadVar` functions."""

from datetime import UTC, datetime

from steppe.client.templates.functions.formats import Item
from steppe.client.templates.scope import SCOPE
from steppe.model.record import SECOND_NS
from steppe.rpc.templates import OpenVariable, Reach
from steppe.specs.gotemplate import Functions, TemplateError
from steppe.specs.govalues import Struct, TypedMap


def check_region(region: str) -> None:
    if region not in ("", own := SCOPE.get().reading.task.owner.client.config.region):
        raise TemplateError(f'a template can read only its own region, "{own}", and not "{region}"')


def _named(query: str) -> tuple[str, str]:
    """The namespace and path of PATH[@NAMESPACE[.REGION]]."""
    path, _, where = query.strip().partition("@")
    namespace, _, region = where.partition(".")
    check_region(region)
    return namespace or SCOPE.get().reading.namespace, path.strip("/")


def _time(time_ns: int) -> Struct:
    seconds, fraction = divmod(time_ns, SECOND_NS)
    text = f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}" + f".{fraction:09d}".rstrip("0").rstrip(".")
    return Struct({"Unix": seconds, "UnixNano": time_ns}, text=f"{text} +0000 UTC")


def _metadata(variable: OpenVariable) -> Struct:
    fields = {
        "Namespace": variable.namespace,
        "Path": variable.path,
        "CreateIndex": variable.create_index,
        "ModifyIndex": variable.modify_index,
        "CreateTime": _time(variable.create_time_ns),
        "ModifyTime": _time(variable.modify_time_ns),
    }
    return Struct(fields, text=variable.path)


def _variable(query: str) -> TypedMap | None:
    scope = SCOPE.get()
    if (variable := scope.reading.variable(*_named(query))) is None:
        return None
    pairs = sorted(variable.items.items())
    items = {key: Item(key, value) for key, value in pairs}
    methods: Functions = {
        "Keys": lambda: [key for key, _ in pairs],
        "Values": lambda: [value for _, value in pairs],
        "Tuples": lambda: [Struct({"K": key, "V": value}) for key, value in pairs],
        "ItemsMap": lambda: dict(pairs),
        "Metadata": lambda: _metadata(variable),
        "Parent": lambda: Struct({**_metadata(variable).fields, "Items": found}, {"Metadata": methods["Metadata"]}),
    }
    found = TypedMap(items, Item("", ""), scope.strict, methods)
    return found


def _exists(query: str) -> bool:
    return bool(SCOPE.get().reading.variables(*_named(query), Reach.ONE))


def _list(query: str = "") -> list[Struct]:
    return [_metadata(variable) for variable in SCOPE.get().reading.variables(*_named(query), Reach.LIST) or ()]


def _list_safe(query: str = "") -> list[Struct]:
    reading = SCOPE.get().reading
    if reading.variables(*_named(query), Reach.LIST) == ():
        reading.lack(f"a variable under {query or '/'}")
    return _list(query)


VARIABLE_FUNCTIONS: Functions = {
    "nomadVar": _variable,
    "nomadVarExists": _exists,
    "nomadVarList": _list,
    "nomadVarListSafe": _list_safe,
}
