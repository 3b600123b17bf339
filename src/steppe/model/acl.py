"""Policies, roles and tokens, as they are stored."""

from typing import Final

from steppe.model.keys import Sealed
from steppe.model.record import Record
from steppe.model.workload import Workload

ANONYMOUS: Final = "anonymous"  # The policy of requests that carry no token.


class JobBinding(Record, frozen=True):
    """The tasks that hold a policy through their identity. An empty field takes in all."""

    namespace: str = ""
    job_id: str = ""
    group: str = ""
    task: str = ""

    def covers(self, workload: Workload) -> bool:
        pairs = (self.job_id, workload.job_id), (self.group, workload.group), (self.task, workload.task)
        return self.namespace == workload.namespace and all(wanted in ("", given) for wanted, given in pairs)


class Policy(Record, frozen=True):
    name: str
    description: str = ""
    rules: str = ""
    binding: JobBinding | None = None
    create_index: int = 0
    modify_index: int = 0


class Role(Record, frozen=True):
    id: str
    name: str
    description: str = ""
    policies: tuple[str, ...] = ()
    create_index: int = 0
    modify_index: int = 0


class Token(Record, frozen=True):
    """A request is matched by the secret's hash. The sealed secret serves only to show it to a management token."""

    accessor_id: str
    secret_hash: str = ""
    secret: Sealed | None = None
    name: str = ""
    management: bool = False
    policies: tuple[str, ...] = ()
    role_ids: tuple[str, ...] = ()
    is_global: bool = False
    create_time_ns: int = 0
    expires_ns: int = 0
    ttl_ns: int = 0
    create_index: int = 0
    modify_index: int = 0

    @property
    def purpose(self) -> str:
        """What its secret is sealed for."""
        return f"token/{self.accessor_id}"


class Bootstrap(Record, frozen=True):
    """Says that the first token has been made. It stays when that token is deleted."""

    accessor_id: str
    create_index: int = 0
    modify_index: int = 0
