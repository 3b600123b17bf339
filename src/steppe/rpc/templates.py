"""What templates ask of the servers: variables, and a turn to restart."""

from enum import StrEnum

from steppe.model.record import Record
from steppe.rpc.methods import NOTHING, Method, StreamMethod

LONGEST_WAIT_S = 300.0


class Reach(StrEnum):
    ONE = "one"
    LIST = "list"  # The paths with a prefix, without their items.
    FOLDER = "folder"  # All under one first name.


class Reader(Record, frozen=True):
    """A task, of whichever of its replicas run on the asking node."""

    namespace: str
    job_id: str
    group: str
    task: str


class VariableQuery(Record, frozen=True):
    """One query serves every task of a node that reads the same thing. It blocks as `after` does in the API."""

    namespace: str
    path: str
    reach: Reach
    readers: tuple[Reader, ...]
    after: int = 0


class OpenVariable(Record, frozen=True):
    namespace: str
    path: str
    items: dict[str, str] = {}
    create_time_ns: int = 0
    modify_time_ns: int = 0
    create_index: int = 0
    modify_index: int = 0

    def __repr__(self) -> str:
        return f"OpenVariable({self.path})"


class VariableAnswer(Record, frozen=True):
    """`shares` has, for each reader in turn, the positions in `variables` that it may see, or None if it is refused."""

    index: int
    variables: tuple[OpenVariable, ...]
    shares: tuple[tuple[int, ...] | None, ...]


READ_VARIABLES = Method("variables.read", VariableQuery, VariableAnswer)
# Given an allocation's ID, sends True when it may restart. Its turn lasts until the caller ends the stream.
RESTART_TURN = StreamMethod("alloc.restart_turn", str, NOTHING, bool)
