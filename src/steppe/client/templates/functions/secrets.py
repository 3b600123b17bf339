"""The functions that read Vault."""

import copy
from typing import Any

from steppe.client.templates.scope import SCOPE
from steppe.specs.gotemplate import Functions, TemplateError
from steppe.specs.govalues import Struct


def _fetch(path: str, arguments: tuple[str, ...]) -> dict[str, Any] | None:
    """With arguments of the form NAME=VALUE it writes them, and gives Vault's reply."""
    if any(argument and "=" not in argument for argument in arguments):
        raise TemplateError(f"the arguments after {path!r} must each be NAME=VALUE")
    pairs = tuple((name.strip(), value.strip()) for name, _, value in (a.partition("=") for a in arguments if a))
    found: dict[str, Any] | None = SCOPE.get().reading.from_vault(path, pairs if arguments else None) if path else None
    return copy.deepcopy(found)


def _secret(path: str = "", *arguments: str) -> Struct | None:
    if (secret := _fetch(path, arguments)) is None:
        return None
    fields = {
        "LeaseID": secret.get("lease_id", ""),
        "LeaseDuration": secret.get("lease_duration", 0),
        "Renewable": secret.get("renewable", False),
        "Data": secret.get("data") or {},
        "Warnings": secret.get("warnings") or [],
        "Auth": _struct(secret.get("auth")),
        "WrapInfo": _struct(secret.get("wrap_info")),
    }
    return Struct(fields)


def _struct(part: dict[str, Any] | None) -> Struct | None:
    return None if part is None else Struct({name.title().replace("_", ""): value for name, value in part.items()})


def _secrets(path: str = "") -> list[str]:
    listed = SCOPE.get().reading.from_vault(path, listing=True) if path else None
    return sorted(listed["data"]["keys"]) if listed else []


def _certificate(path: str, *arguments: str) -> Struct | None:
    if (secret := _fetch(path, arguments)) is None:
        return None
    data = secret["data"]
    names = {"Cert": "certificate", "Key": "private_key", "CA": "issuing_ca"}
    parts = {field: f"{data[name].rstrip()}\n" if data.get(name) else "" for field, name in names.items()}
    return Struct({**parts, "CAChain": data.get("ca_chain") or []}, {"Data": lambda: Struct(parts)})


SECRET_FUNCTIONS: Functions = {"secret": _secret, "secrets": _secrets, "pkiCert": _certificate}
