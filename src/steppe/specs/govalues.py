"""Values that behave in a Go template as Go's structs and typed maps do. A template reaches only what they list."""

import functools
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from gotpl import GoFormatSpec
from gotpl.runtime.gofmt import sprintf

from steppe.specs.gotemplate import TemplateError

Methods = Mapping[str, Callable[..., object]]


def go_text(value: object) -> str:
    """As `{{ . }}` prints it."""
    return sprintf("%v", value)


def _bound(method: Callable[..., object]) -> MethodType:
    """The library calls only a bound method that it finds in a field."""
    return MethodType(functools.partial(_call, method), method)


def _call(method: Callable[..., object], _: object, *arguments: object) -> object:
    return method(*arguments)


class Struct:
    """Fields in a fixed order. With `text`, it prints as that."""

    def __init__(self, fields: Mapping[str, object], methods: Methods | None = None, text: str | None = None) -> None:
        self.fields: dict[str, Any] = dict(fields)
        self.methods, self.text = methods or {}, text

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def __gotemplate_lookup__(self, name: str) -> object:
        if name in self.methods:
            return _bound(self.methods[name])
        if name not in self.fields:
            raise TemplateError(f"can't evaluate field {name}: there are {', '.join([*self.fields, *self.methods])}")
        return self[name]

    def __str__(self) -> str:
        return "{" + " ".join(map(go_text, self.fields.values())) + "}" if self.text is None else self.text

    def __go_format_value__(self, kind: str, _mode: str, *, nested: bool) -> str:
        return "struct" if kind == "type" else str(self)

    def __go_format__(self, spec: GoFormatSpec) -> str:
        precision = "" if spec.precision is None else f".{spec.precision}"
        return sprintf(f"%{spec.flags}{spec.width or ''}{precision}{spec.verb}", str(self))


class TypedMap(dict[str, Any]):
    """A key that is not there gives `zero`, or with `strict`, an error."""

    def __init__(
        self, entries: Mapping[str, object], zero: object, strict: bool, methods: Methods | None = None
    ) -> None:
        super().__init__(entries)
        self.zero, self.strict, self.methods = zero, strict, methods or {}

    def __gotemplate_lookup__(self, name: str) -> object:
        if name in self.methods:
            return _bound(self.methods[name])
        return self[name] if self.strict else self.get(name, self.zero)


def index(collection: object, *keys: object) -> object:
    """Go's `index`, which knows a typed map's zero."""
    for key in keys:
        if isinstance(collection, dict):
            collection = collection.get(key, collection.zero if isinstance(collection, TypedMap) else None)
        elif isinstance(collection, list | tuple | str) and type(key) is int:
            items = collection.encode() if isinstance(collection, str) else collection
            if not 0 <= key < len(items):
                raise TemplateError(f"error calling index: index out of range: {key}")
            collection = items[key]
        else:
            raise TemplateError("error calling index: it takes a map, or a list and a whole number")
    return collection
