"""What live allocations hold, by node."""

from typing import Final

from steppe.model.alloc import Alloc
from steppe.model.fit import Load

# The dimensions, in the order of every list and column of amounts.
DIMENSIONS: Final = ("cpu", "memory", "disk", "cores")
CPU, MEMORY, DISK, CORES = range(4)

Amounts = tuple[int, int, int, int]
NOTHING: Final[Amounts] = (0, 0, 0, 0)
Endpoint = tuple[str, str]  # A node's ID and one of its addresses.


def amounts_of(alloc: Alloc) -> Amounts:
    used = alloc.resources
    cores = sum(len(held.ids) for held in alloc.cores) if alloc.cores else 0
    return used.cpu_mhz, used.memory_mb, used.disk_mb, cores


class Usage:
    """Ports and cores are toggled, not added and removed.

    So a port that passes from one allocation to another comes out right in either order, and a plan's own `Usage`
    is exactly its difference from the fleet's.
    """

    __slots__ = ("amounts", "cores", "ports")

    def __init__(self) -> None:
        self.amounts: dict[str, Amounts] = {}
        self.ports: dict[int, set[Endpoint]] = {}
        self.cores: dict[str, frozenset[int]] = {}

    def add_load(self, node_id: str, load: Load) -> None:
        """As `count`, for all the allocations of a node that has none here yet."""
        if (amounts := (load.cpu_mhz, load.memory_mb, load.disk_mb, len(load.cores))) != NOTHING:
            self.amounts[node_id] = amounts
        if load.cores:
            self.cores[node_id] = frozenset(load.cores)
        for ip, port in load.ports:
            self._toggle(port, (node_id, ip))

    def count(self, alloc: Alloc, sign: int) -> None:
        """Adds an allocation, or with a `sign` of -1 takes it away."""
        node_id, used = alloc.node_id, alloc.resources
        cpu, memory, disk, cores = self.amounts.get(node_id, NOTHING)
        for held in alloc.cores:
            cores += sign * len(held.ids)
            self.cores[node_id] = self.cores.get(node_id, frozenset()).symmetric_difference(held.ids)
        amounts = cpu + sign * used.cpu_mhz, memory + sign * used.memory_mb, disk + sign * used.disk_mb, cores
        if amounts == NOTHING:
            self.amounts.pop(node_id, None)
        else:
            self.amounts[node_id] = amounts
        if alloc.cores and not self.cores[node_id]:
            del self.cores[node_id]
        for port in alloc.ports:
            if not port.ignore_collision:
                self._toggle(port.value, (node_id, port.host_ip))

    def _toggle(self, port: int, endpoint: Endpoint) -> None:
        holders = self.ports.get(port)
        if holders is None:
            self.ports[port] = {endpoint}
        elif endpoint not in holders:
            holders.add(endpoint)
        elif len(holders) == 1:
            del self.ports[port]
        else:
            holders.remove(endpoint)
