"""Services and nodes. With no Consul, `service` and `services` read the built-in catalogue."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from steppe.client.stores import needs
from steppe.client.templates.functions.keys import Params, from_consul, split_query
from steppe.client.templates.scope import SCOPE
from steppe.model.service import Registration, choose
from steppe.specs.gotemplate import Functions, TemplateError
from steppe.specs.govalues import Struct, TypedMap

_STATUSES = ("maintenance", "critical", "warning", "passing")  # Worst first.


def _catalogue(name: str) -> tuple[Registration, ...]:
    reading = SCOPE.get().reading
    need = needs.Services(reading.settings.nomad_retry, reading.task.owner.client, reading.namespace, name)
    return reading.get(need) or ()


def _texts(entries: Mapping[str, str] | None) -> TypedMap:
    return TypedMap(entries or {}, "", SCOPE.get().strict)


def _tag_and_name(query: str) -> tuple[str, str, Params]:
    """Of [TAG.]NAME[@DATACENTER][~NEAR]."""
    query, _, near = query.partition("~")
    tagged, params = split_query(query)
    tag, _, name = tagged.rpartition(".")
    return tag, name, (*params, *([("near", near)] if near else ()))


def _nomad_service(*arguments: int | str) -> list[Struct]:
    """Takes a name, or a count, a key and a name: then the key chooses that many, and keeps to its choice."""
    if [type(each) for each in arguments] not in ([str], [int, str, str]):
        raise TemplateError("nomadService takes a name, or a count, a key and a name")
    tag, name, _ = _tag_and_name(str(arguments[-1]))
    found = [each for each in (_catalogue(name) if name else ()) if each.provider == "nomad"]
    found = sorted((each for each in found if not tag or tag in each.tags), key=lambda each: (each.node_id, each.id))
    if len(arguments) == 3:
        chosen = {each.id for each in choose(found, max(int(arguments[0]), 0), str(arguments[1]))}
        found = [each for each in found if each.id in chosen]
    return [
        Struct(
            {"ID": each.id, "Name": each.name, "Node": each.node_id, "Address": each.address, "Port": each.port}
            | {"Datacenter": each.datacenter, "Tags": sorted(each.tags), "JobID": each.job_id, "AllocID": each.alloc_id}
        )
        for each in found
    ]


def _summaries(tagged: Iterable[tuple[str, Iterable[str] | None]]) -> list[Struct]:
    tags = defaultdict[str, set[str]](set)
    for name, more in tagged:
        tags[name].update(more or ())
    return [Struct({"Name": name, "Tags": sorted(tags[name])}) for name in sorted(tags)]


def _nomad_services(_region: str = "") -> list[Struct]:
    return _summaries((each.name, each.tags) for each in _catalogue("") if each.provider == "nomad")


def _services(query: str = "") -> list[Struct]:
    if SCOPE.get().reading.stores.consul is None:
        return _summaries((each.name, each.tags) for each in _catalogue(""))
    return _summaries((from_consul("catalog/services", split_query(query)[1]) or {}).items())


def _service(query: str = "", statuses: str = "") -> list[Struct]:
    query, _, inline = query.partition("|")
    wanted = {status.strip() for status in (statuses or inline or "passing").split(",")}
    if unknown := wanted - {*_STATUSES, "any"}:
        raise TemplateError(f"service: {min(unknown)!r} is none of any, {', '.join(_STATUSES)}")
    tag, name, params = _tag_and_name(query)
    if not name:
        return []
    if SCOPE.get().reading.stores.consul is None:
        entries = [_as_consul_has_it(each) for each in _catalogue(name)]
    else:
        entries = from_consul(f"health/service/{name}", params) or []
    found = [_instance(entry) for entry in entries]
    found = [each for each in found if wanted & {"any", each["Status"]} and (not tag or tag in each["Tags"])]
    return found if "near" in dict(params) else sorted(found, key=lambda each: (each["Node"], each["ID"]))


def _as_consul_has_it(instance: Registration) -> dict[str, Any]:
    service = {"ID": instance.id, "Service": instance.name, "Address": instance.address, "Port": instance.port}
    weights = {"Passing": instance.weight, "Warning": instance.weight}
    return {
        "Node": {"Node": instance.node_name, "ID": instance.node_id, "Address": instance.address},
        "Service": service | {"Tags": instance.tags, "Meta": instance.meta, "Weights": weights},
        "Checks": [{"CheckID": instance.id, "Name": instance.name, "Status": instance.health.value}],
    }


def _instance(entry: dict[str, Any]) -> Struct:
    node, service, checks = entry["Node"], entry["Service"], entry["Checks"] or ()
    states = {"maintenance" if "_maintenance" in check["CheckID"] else check["Status"] for check in checks}
    fields = {
        "Node": node["Node"],
        "NodeID": node["ID"],
        "NodeAddress": node["Address"],
        "NodeTaggedAddresses": _texts(node.get("TaggedAddresses")),
        "NodeMeta": _texts(node.get("Meta")),
        "ServiceMeta": _texts(service.get("Meta")),
        "Address": service["Address"] or node["Address"],
        "ServiceTaggedAddresses": {key: dict(each) for key, each in (service.get("TaggedAddresses") or {}).items()},
        "ID": service["ID"],
        "Name": service["Service"],
        "Tags": sorted(service["Tags"] or ()),
        "Checks": [Struct({key: each for key, each in check.items() if isinstance(each, str)}) for check in checks],
        "Status": next((status for status in _STATUSES if status in states), "passing"),
        "Port": service["Port"],
        "Weights": Struct(service.get("Weights") or {"Passing": 1, "Warning": 1}),
    }
    return Struct(fields)


def _node_fields(node: dict[str, Any]) -> Struct:
    texts = {name: node[name] for name in ("ID", "Node", "Address", "Datacenter")}
    return Struct(texts | {name: _texts(node.get(name)) for name in ("TaggedAddresses", "Meta")})


def _nodes(query: str = "") -> list[Struct]:
    return [_node_fields(node) for node in from_consul("catalog/nodes", _tag_and_name(query)[2]) or ()]


def _node(query: str = "") -> Struct | None:
    name, params = split_query(query)
    name = name or ((from_consul("agent/self", blocks=False) or {}).get("Config") or {}).get("NodeName", "")
    if not name or (found := from_consul(f"catalog/node/{name}", params)) is None:
        return None
    services = [
        Struct(
            {key: service[key] for key in ("ID", "Service", "Port", "Address", "EnableTagOverride")}
            | {"Tags": sorted(service["Tags"] or ()), "Meta": _texts(service.get("Meta"))}
        )
        for service in sorted(found["Services"].values(), key=lambda each: (each["Service"], each["ID"]))
    ]
    return Struct({"Node": _node_fields(found["Node"]), "Services": services})


def _datacenters() -> list[str]:
    reading = SCOPE.get().reading
    if reading.stores.consul is None:
        return [reading.task.owner.client.node.datacenter]
    return sorted(from_consul("catalog/datacenters", blocks=False) or ())


SERVICE_FUNCTIONS: Functions = {
    "nomadService": _nomad_service,
    "nomadServices": _nomad_services,
    "service": _service,
    "services": _services,
    "node": _node,
    "nodes": _nodes,
    "datacenters": _datacenters,
}
