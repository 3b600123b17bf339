"""A client's calls about its workloads' identities."""

from steppe.model.record import Record
from steppe.rpc.methods import NOTHING, Method


class Signing(Record, frozen=True):
    """Names an identity of a task. The server takes its terms from the job."""

    alloc_id: str
    task: str = ""
    identity: str = "default"


class Signed(Record, frozen=True):
    token: str
    expires_ns: int = 0
    ttl_ns: int = 0

    def __repr__(self) -> str:
        return "Signed(...)"


SIGN = Method("identity.sign", Signing, Signed)
CHECK_TOKEN = Method("identity.check", str, NOTHING)  # Raises PermissionDenied unless the token is valid.
