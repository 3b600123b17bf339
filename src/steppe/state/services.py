"""The service catalogue. It holds the services of serving allocations, and no others."""

from collections.abc import Iterable, Iterator

from steppe.model.alloc import Alloc, JobKey
from steppe.model.service import Registration
from steppe.state.schema import Index, Table
from steppe.state.snapshot import View
from steppe.state.tables import ALLOCS
from steppe.state.transaction import Txn

SERVICES: Table[str, Registration] = Table("services", Registration, lambda each: each.id)
SERVICES_BY_NAMESPACE: Index[str, Registration] = Index(SERVICES, lambda each: (each.namespace,))
SERVICES_BY_JOB: Index[JobKey, Registration] = Index(SERVICES, lambda each: ((each.namespace, each.job_id),))
SERVICES_BY_ALLOC: Index[str, Registration] = Index(SERVICES, lambda each: (each.alloc_id,))
# These two go by namespace and a name in lower case, as DNS needs.
SERVICES_BY_NAME: Index[tuple[str, str], Registration] = Index(
    SERVICES, lambda each: ((each.namespace.lower(), each.name.lower()),)
)
SERVICES_BY_REPLICA: Index[tuple[str, str], Registration] = Index(
    SERVICES, lambda each: ((each.namespace.lower(), each.replica),)
)


def instances_of(view: View, namespace: str, name: str) -> list[Registration]:
    alike = view.find(SERVICES_BY_NAME, (namespace.lower(), name.lower()))
    return [each for each in alike if (each.namespace, each.name) == (namespace, name)]


def drop_unserved(tx: Txn, changed: Iterable[Alloc]) -> None:
    """Removes the services of those allocations that were told to stop, have ended, or are out of reach."""
    if tx.size(SERVICES):
        leaving = (alloc.id for alloc in changed if not alloc.serving)
        tx.delete(SERVICES, *(each.id for alloc_id in leaving for each in tx.find(SERVICES_BY_ALLOC, alloc_id)))


def violations(view: View) -> Iterator[str]:
    for each in view.rows(SERVICES):
        alloc = view.get(ALLOCS, each.alloc_id)
        if alloc is None or not alloc.serving:
            yield f"service {each.id} is in the catalogue, but its allocation does not serve"
        elif (each.node_id, (each.namespace, each.job_id)) != (alloc.node_id, alloc.job.key):
            yield f"service {each.id} names another node or job than its allocation does"
