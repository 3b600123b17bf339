"""A client asks what a secret gives access to, for the routes that it answers itself."""

from steppe.model.access import Access
from steppe.model.record import Record
from steppe.rpc.methods import Method


class Resolved(Record, frozen=True):
    enforced: bool  # Whether the cluster has ACLs.
    access: Access | None = None  # None for a secret that is no good.


RESOLVE = Method("acl.resolve", str, Resolved)
