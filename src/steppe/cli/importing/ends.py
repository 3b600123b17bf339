"""The two clusters of an import, and what became of each thing."""

import enum
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from steppe.errors import Invalid, SteppeError
from steppe.transport import ApiError, Document, Query, Settings, Transport, Unreachable

EVERYWHERE = {"namespace": "*"}


class Result(enum.StrEnum):
    IMPORTED = "imported"  # In a dry run: it would be.
    PRESENT = "present"
    KEPT = "kept"  # It differs here, and was left alone.
    WAITING = "waiting"  # A later import can bring it.
    REFUSED = "refused"
    NOTE = "note"


class Outcome(NamedTuple):
    kind: str
    name: str
    result: Result
    notes: tuple[str, ...] = ()

    def noting(self, notes: Iterable[str]) -> "Outcome":
        return self._replace(notes=(*self.notes, *notes))


class Source:
    """Nomad. Nothing here can send it anything but GET."""

    def __init__(self, settings: Settings) -> None:
        self._api = Transport(settings)
        self.address = self._api.address

    def get(self, path: str, query: Query | None = None) -> Any:
        """None for what is not there: it was deleted meanwhile, this Nomad is too old for it, or ACLs are off."""
        try:
            return self._api.find(path, query)
        except (ApiError, Unreachable) as error:
            if isinstance(error, ApiError) and is_acl_off(error):
                return None
            refused = isinstance(error, ApiError) and error.status in (401, 403)
            cure = "Give a management token with -from-token." if refused else "Check -from, and its TLS flags."
            raise SteppeError(f"Cannot read {path} from Nomad: {error}\n{cure} Importing again is safe.") from error

    def rows(self, path: str, query: Query | None = None) -> list[Document]:
        return self.get(path, query) or []


class Target:
    """Steppe. In a dry run it is only read."""

    def __init__(self, api: Transport, *, dry_run: bool, overwrite: bool) -> None:
        self.api, self.dry_run, self.overwrite = api, dry_run, overwrite
        # NOMAD_ADDR is likely to name Nomad still, and nothing may be written there.
        description = api.find("/v1/openapi.json")
        if not isinstance(description, dict) or "/v1/operator/doctor" not in description.get("paths", ()):
            raise Invalid(f"{api.address} is not Steppe. Name the cluster to import into with NOMAD_ADDR or -address")
        self.nodes: list[Document] = [node for node in api.get("/v1/nodes") if node["Status"] == "ready"]

    def write(self, kind: str, name: str, send: Callable[[], object]) -> Outcome:
        try:
            if not self.dry_run:
                send()
        except ApiError as error:
            if error.status not in (400, 404, 409, 413):
                raise
            # A variable's conflict is answered with its items.
            cause = (
                "it was changed meanwhile, or is locked" if kind == "variable" and error.status == 409 else error.text
            )
            return Outcome(kind, name, Result.REFUSED, (" ".join(cause.split()),))
        return Outcome(kind, name, Result.IMPORTED)

    def settled(self, kind: str, name: str, *, same: bool) -> Outcome | None:
        """For a thing that is here already: its outcome, or None if it is to be replaced."""
        if same:
            return Outcome(kind, name, Result.PRESENT)
        return (
            None if self.overwrite else Outcome(kind, name, Result.KEPT, ("it differs here; -overwrite replaces it",))
        )


def is_acl_off(error: ApiError) -> bool:
    return "ACL support disabled" in error.text


def picked(document: Document, *keys: str) -> Document:
    return {key: document.get(key) for key in keys}
