"""Helpers for lists and maps, and a template's scratch pad."""

from collections import defaultdict
from typing import Any

from steppe.client.templates.scope import SCOPE
from steppe.specs.gotemplate import Functions, TemplateError
from steppe.specs.govalues import Struct, TypedMap, index


def _has(collection: object, wanted: object) -> bool:
    if isinstance(collection, str):
        return isinstance(wanted, str) and wanted in collection
    items = collection if isinstance(collection, list | tuple) else ()
    return any(type(item) is type(wanted) and item == wanted for item in items)


def _explode(entries: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path in sorted(entries):
        *folders, name = path.split("/")
        branch = tree
        for folder in folders:
            if not isinstance(branch := branch.setdefault(folder, {}), dict):
                raise TemplateError(f"explode: {folder!r} in {path!r} is both a value and a folder")
        if name:
            branch[name] = entries[path]
    return tree


def _merge(into: dict[str, Any], other: dict[str, Any], override: bool) -> dict[str, Any]:
    for key, value in other.items():
        if isinstance(into.get(key), dict) and isinstance(value, dict):
            _merge(into[key], value, override)
        elif override or not into.get(key):
            into[key] = value
    return into


def _grouped(groups: dict[str, Any], zero: object) -> TypedMap:
    return TypedMap(groups, zero, SCOPE.get().strict)


def _by_key(pairs: list[Struct]) -> TypedMap:
    groups = defaultdict(list)
    for pair in pairs:
        folder, _, rest = pair["Key"].partition("/")
        if rest:
            groups[folder].append(Struct({**pair.fields, "Key": rest}))
    return _grouped(groups, [])


def _by_tag(services: list[Struct]) -> TypedMap:
    groups = defaultdict(list)
    for service in services:
        for tag in service["Tags"]:
            groups[tag].append(service)
    return _grouped(groups, [])


def _by_meta(names: str, services: list[Struct]) -> TypedMap:
    def part(meta: dict[str, str], spec: str) -> str:
        name = spec.removesuffix("|int")
        if name != spec:
            return f"{int(meta.get(name) or 0):05d}"
        return meta.get(name) or f"_no_{name}_"

    groups = defaultdict(list)
    for service in services:
        groups["_".join(part(service["ServiceMeta"], spec.strip()) for spec in names.split(","))].append(service)
    return _grouped(groups, [])


def _scratch() -> Struct:
    pad = SCOPE.get().scratch

    def put(where: dict[str, Any], key: str, value: object, *, keep: bool = False) -> str:
        if not (keep and key in where):
            where[key] = value
        return ""

    methods: Functions = {
        "Key": lambda key: key in pad,
        "Get": lambda key: pad.get(key),
        "Set": lambda key, value: put(pad, key, value),
        "SetX": lambda key, value: put(pad, key, value, keep=True),
        "MapSet": lambda name, key, value: put(pad.setdefault(name, {}), key, value),
        "MapSetX": lambda name, key, value: put(pad.setdefault(name, {}), key, value, keep=True),
        "MapValues": lambda name: [pad[name][key] for key in sorted(pad.get(name, ()))],
    }
    return Struct({}, methods)


COLLECTION_FUNCTIONS: Functions = {
    "index": index,
    "in": _has,
    "contains": lambda wanted, collection: _has(collection, wanted),
    "containsAll": lambda wanted, collection: all(_has(collection, each) for each in wanted),
    "containsAny": lambda wanted, collection: any(_has(collection, each) for each in wanted),
    "containsNone": lambda wanted, collection: not any(_has(collection, each) for each in wanted),
    "containsNotAll": lambda wanted, collection: not all(_has(collection, each) for each in wanted),
    "explode": lambda pairs: _explode({pair["Key"]: pair["Value"] for pair in pairs}),
    "explodeMap": _explode,
    "mergeMap": lambda into, other: _merge(into, other, False),
    "mergeMapWithOverride": lambda into, other: _merge(into, other, True),
    "byKey": _by_key,
    "byTag": _by_tag,
    "byMeta": _by_meta,
    "scratch": _scratch,
}
