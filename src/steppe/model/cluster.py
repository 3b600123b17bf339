"""How the cluster is divided, and how it schedules."""

from enum import StrEnum

from steppe.model.record import Record

DEFAULT = "default"
ALL_POOLS = "all"


class Algorithm(StrEnum):
    BINPACK = "binpack"
    SPREAD = "spread"


class Namespace(Record, frozen=True):
    """A list that is None restricts nothing."""

    name: str
    description: str = ""
    meta: dict[str, str] = {}
    default_pool: str = DEFAULT
    allowed_pools: tuple[str, ...] | None = None  # Globs.
    denied_pools: tuple[str, ...] = ()
    enabled_drivers: tuple[str, ...] = ()
    disabled_drivers: tuple[str, ...] = ()
    enabled_network_modes: tuple[str, ...] = ()
    disabled_network_modes: tuple[str, ...] = ()
    create_index: int = 0
    modify_index: int = 0


class NodePool(Record, frozen=True):
    """A scheduler setting that is None leaves the global one in force."""

    name: str
    description: str = ""
    meta: dict[str, str] = {}
    algorithm: Algorithm | None = None
    memory_oversubscription: bool | None = None
    create_index: int = 0
    modify_index: int = 0


class SchedulerConfig(Record, frozen=True):
    algorithm: Algorithm = Algorithm.BINPACK
    memory_oversubscription: bool = False
    preempt_for: tuple[str, ...] = ("system",)  # Job types.
    reject_job_registration: bool = False
    pause_eval_broker: bool = False
    create_index: int = 0
    modify_index: int = 0
