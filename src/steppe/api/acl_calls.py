"""What the routes of policies, roles and tokens share."""

from steppe.api.call import Call
from steppe.errors import Invalid
from steppe.model.access import Access


def access_of(call: Call) -> Access:
    """Each of these routes begins with it."""
    if call.caller.access is None:
        raise Invalid("ACL support disabled: set `acl.enabled` on the servers")
    return call.caller.access
