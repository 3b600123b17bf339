"""`status`, which finds out what an ID belongs to."""

from steppe.cli import catalog, text
from steppe.cli.command import FORMATS, UI, VERBOSE, Call, command
from steppe.errors import Invalid, NotFound

# A search context, and the command that shows what is found there.
_SHOWN_BY = {
    "jobs": "job status",
    "allocs": "alloc status",
    "nodes": "node status",
    "evals": "eval status",
    "deployment": "deployment status",
    "volumes": "volume status",
    "host_volumes": "volume status",
    "plugins": "plugin status",
    "namespaces": "namespace status",
    "node_pools": "node pool info",
}


@command("[<id>]", VERBOSE, *FORMATS, UI, examples=("", "web", "c62ca920"), doing="querying search")
def status(call: Call) -> int | None:
    """Takes the ID, or a prefix of the ID, of a job, allocation, node, evaluation, deployment, volume or plugin.
    With none, lists the jobs."""
    context = _context(call, call.args[0]) if call.args else "jobs"
    return catalog.load(_SHOWN_BY[context]).handler(call)


def _context(call: Call, prefix: str) -> str:
    matches = call.api.put("/v1/search", {"Prefix": prefix, "Context": "all"}).get("Matches") or {}
    found = [(context, each) for context in _SHOWN_BY for each in matches.get(context) or () if each.startswith(prefix)]
    exact = [context for context, each in found if each == prefix]
    if exact or len(found) == 1:
        return exact[0] if exact else found[0][0]
    if not found:
        raise NotFound(f'Unable to resolve ID: "{prefix}"')
    raise Invalid(f'Multiple matches found for id: "{prefix}"\n\n{text.table("Kind|ID", found)}')
