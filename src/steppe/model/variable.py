"""A variable: named items under a path in a namespace."""

from steppe.model.keys import Sealed
from steppe.model.record import SECOND_NS, Record

VariableKey = tuple[str, str]  # Namespace and path.


class Lock(Record, frozen=True):
    """Unless it is renewed within `ttl_ns` it lapses, and can be taken again `delay_ns` later."""

    id: str = ""
    ttl_ns: int = 15 * SECOND_NS
    delay_ns: int = 15 * SECOND_NS


class Variable(Record, frozen=True):
    namespace: str
    path: str
    items: Sealed | None = None  # A variable that was made as a lock has none.
    lock: Lock | None = None
    create_time_ns: int = 0
    modify_time_ns: int = 0
    create_index: int = 0
    modify_index: int = 0

    @property
    def key(self) -> VariableKey:
        return self.namespace, self.path


def items_purpose(key: VariableKey) -> str:
    """Binds the ciphertext to its path, so that it cannot be moved to one that someone else may read."""
    return f"variable/{key[0]}/{key[1]}"
