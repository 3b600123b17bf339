"""JSON, YAML and TOML, written as the Go libraries behind Nomad's templates write them."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from steppe.errors import Invalid
from steppe.hcl.functions.yaml_text import from_yaml
from steppe.specs.gotemplate import Functions, TemplateError, general_functions
from steppe.specs.govalues import Struct, go_text

Table = dict[str, Any] | Struct
_SPRIG = general_functions()
_YAML_WORD = re.compile(r"y|n|yes|no|on|off|true|false|null|~|", re.IGNORECASE)
_YAML_NUMBER = re.compile(r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)(e[-+]?[0-9]+)?|0o[0-7]+", re.IGNORECASE)


class Item(Struct):
    """One item of a variable. It prints as its value, and in JSON it is that."""

    def __init__(self, key: str, value: str) -> None:
        super().__init__({"Key": key, "Value": value}, {"String": lambda: value}, value)


def plain(value: object) -> object:
    """With each item as its text, for functions that know only plain data."""
    if isinstance(value, Item):
        return value.text
    if isinstance(value, dict | Struct):
        return {key: plain(item) for key, item in _entries(value)}
    return [plain(item) for item in value] if isinstance(value, list) else value


def _entries(value: Table) -> list[tuple[str, Any]]:
    return list(value.fields.items()) if isinstance(value, Struct) else [(key, value[key]) for key in sorted(value)]


def _json(value: object, *, escape: bool, margin: str | None = None) -> str:
    inner = None if margin is None else f"{margin}  "
    if isinstance(value, dict | Struct) and not isinstance(value, Item):
        colon, brackets = ":" if margin is None else ": ", "{}"
        parts = [_json(k, escape=escape) + colon + _json(v, escape=escape, margin=inner) for k, v in _entries(value)]
    elif isinstance(value, list | tuple):
        parts, brackets = [_json(item, escape=escape, margin=inner) for item in value], "[]"
    else:
        return str(_SPRIG["toJson" if escape else "toRawJson"](plain(value)))
    if inner is None or not parts:
        return brackets[0] + ",".join(parts) + brackets[1]
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(parts) + f"\n{margin}{brackets[1]}"


def _parse_json(text: str) -> object:
    try:
        return json.loads(text or "{}", parse_int=float)
    except json.JSONDecodeError as error:
        raise TemplateError(f"parseJSON: {error.msg} at line {error.lineno}, column {error.colno}") from None


def _parse_yaml(text: str) -> object:
    with contextlib.suppress(Invalid):
        return _from_hcl(from_yaml(text), text, iter(range(1_000_000))) if text else {}
    raise TemplateError("parseYAML: the text is not one YAML document")


def _from_hcl(value: Any, source: str, budget: Iterator[int]) -> object:
    if next(budget, None) is None:
        raise Invalid("its aliases expand too far")
    if isinstance(value, dict):
        return {key: _from_hcl(item, source, budget) for key, item in value.items()}
    if isinstance(value, list):
        return [_from_hcl(item, source, budget) for item in value]
    if isinstance(value, str):  # HCL's reader gives a date its time of day.
        return value if value in source else value.removesuffix("T00:00:00Z")
    return value if value is None or isinstance(value, int) else float(value)


def _to_yaml(value: object) -> str:
    start, end = [yaml.StreamStartEvent(), yaml.DocumentStartEvent()], [yaml.DocumentEndEvent(), yaml.StreamEndEvent()]
    text: str = yaml.emit([*start, *_yaml_events(value), *end], allow_unicode=True)
    return text.removesuffix("...\n").strip()


def _yaml_events(value: object) -> Iterator[yaml.Event]:
    if isinstance(value, dict | Struct):
        yield yaml.MappingStartEvent(None, None, True)
        for key in value.fields if isinstance(value, Struct) else sorted(value, key=_naturally):
            yield from _yaml_events(key.lower() if isinstance(value, Struct) else key)
            yield from _yaml_events(value[key])
        yield yaml.MappingEndEvent()
    elif isinstance(value, list | tuple):
        yield yaml.SequenceStartEvent(None, None, True)
        for item in value:
            yield from _yaml_events(item)
        yield yaml.SequenceEndEvent()
    elif isinstance(value, str):
        style = "|" if "\n" in value else '"' if _reads_as_other(value) else None
        yield yaml.ScalarEvent(None, None, (True, True), value, style=style)
    else:
        yield yaml.ScalarEvent(None, None, (True, True), "null" if value is None else go_text(value))


def _naturally(key: str) -> list[tuple[str, int]]:
    return [(letters, int(digits or -1)) for letters, digits in re.findall(r"([^0-9]*)([0-9]{0,18})", key)]


def _reads_as_other(text: str) -> bool:
    patterns = yaml.SafeLoader.yaml_implicit_resolvers.get(text[:1], ())
    typed = any(pattern.match(text) for tag, pattern in patterns if not tag.endswith(("value", "yaml", "merge")))
    return typed or bool(_YAML_WORD.fullmatch(text) or _YAML_NUMBER.fullmatch(text))


def _to_toml(table: Table) -> str:
    return "\n".join(_toml_lines(table, ())).strip()


def _toml_lines(table: Table, path: tuple[str, ...]) -> Iterator[str]:
    margin, entries = "  " * len(path), [(_toml_key(key), value) for key, value in _entries(table) if value is not None]
    yield from (f"{margin}{key} = {_toml_value(value)}" for key, value in entries if not _tables_in(value))
    for key, value in entries:
        name, is_list = ".".join((*path, key)), isinstance(value, list)
        for inner in _tables_in(value):
            if is_list or not path:
                yield ""
            yield f"{margin}[[{name}]]" if is_list else f"{margin}[{name}]"
            yield from _toml_lines(inner, (*path, key))


def _tables_in(value: object) -> list[Any]:
    found = value if isinstance(value, list) else [value]
    return found if all(isinstance(each, dict | Struct) for each in found) else []


def _toml_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _toml_value(key)


def _toml_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_toml_value, value))}]"
    if isinstance(value, dict | Struct):
        return "{" + ", ".join(f"{_toml_key(key)} = {_toml_value(item)}" for key, item in _entries(value)) + "}"
    if value is None:
        raise TemplateError("toTOML: a list cannot hold nil")
    return json.dumps(value, ensure_ascii=False)


FORMAT_FUNCTIONS: Functions = {
    "parseJSON": _parse_json,
    "parseYAML": _parse_yaml,
    "toJSON": lambda value: _json(value, escape=True),
    "toJSONPretty": lambda value: _json(value, escape=True, margin=""),
    "toUnescapedJSON": lambda value: _json(value, escape=False),
    "toUnescapedJSONPretty": lambda value: _json(value, escape=False, margin=""),
    "toYAML": _to_yaml,
    "toTOML": _to_toml,
}
