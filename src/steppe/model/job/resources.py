"""What a task or a group asks of a node."""

from msgspec import field

from steppe.model.job.block import Block
from steppe.model.job.placement import Affinity, Constraint


class Port(Block, frozen=True):
    """`value` is the static port on the host, and `to` the port inside the allocation; -1 means the host's."""

    label: str = ""
    value: int = 0
    to: int = 0
    host_network: str = "default"
    ignore_collision: bool = False


class DNSConfig(Block, frozen=True):
    servers: tuple[str, ...] = ()
    searches: tuple[str, ...] = ()
    options: tuple[str, ...] = ()


class CNIConfig(Block, frozen=True):
    args: dict[str, str] = field(default_factory=dict)


class Network(Block, frozen=True):
    """An empty `mode` means `host`."""

    mode: str = ""
    device: str = ""
    cidr: str = ""
    ip: str = ""
    hostname: str = ""
    mbits: int = 0
    dns: DNSConfig | None = None
    reserved_ports: tuple[Port, ...] = ()
    dynamic_ports: tuple[Port, ...] = ()
    cni: CNIConfig | None = None

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.reserved_ports + self.dynamic_ports


class Device(Block, frozen=True):
    name: str = ""
    count: int = 1
    constraints: tuple[Constraint, ...] = ()
    affinities: tuple[Affinity, ...] = ()


class NUMA(Block, frozen=True):
    affinity: str = "none"
    devices: tuple[str, ...] = ()


class Resources(Block, frozen=True):
    """`cpu` is in MHz, and 0 when whole `cores` are asked for. A `memory_max_mb` of -1 means no limit."""

    cpu: int = 100
    cores: int = 0
    memory_mb: int = 300
    memory_max_mb: int = 0
    disk_mb: int = 0
    iops: int = 0
    secrets_mb: int = 0
    networks: tuple[Network, ...] = ()
    devices: tuple[Device, ...] = ()
    numa: NUMA | None = None


class EphemeralDisk(Block, frozen=True):
    sticky: bool = False
    size_mb: int = 300
    migrate: bool = False
