"""Whether a set of allocations fits on a node."""

from collections.abc import Iterable

from steppe.model.alloc import Alloc
from steppe.model.node import Node


def capacity(node: Node) -> tuple[int, int, int]:
    """The CPU, memory and disk that jobs may use."""
    has, kept = node.resources, node.reserved
    return has.cpu_mhz - kept.cpu_mhz, has.memory_mb - kept.memory_mb, has.disk_mb - kept.disk_mb


def reservable_cores(node: Node) -> set[int]:
    return set(node.resources.cores).difference(node.reserved.cores)


def is_reserved(node: Node, ip: str, port: int) -> bool:
    """Whether the operator keeps this port back from jobs."""
    if port in node.reserved.ports:
        return True
    for address in node.resources.addresses:  # noqa: SIM110 (every port comes here, and a loop is faster)
        if port in address.reserved_ports and address.ip == ip:
            return True
    return False


def misfit(node: Node, allocs: Iterable[Alloc]) -> str | None:
    """The first dimension in which `allocs` together are too much for `node`, or None if they fit.

    One that is stored already may keep a port or a core that the operator has reserved since. Otherwise it would
    close the node to everything else.
    """
    cpu, memory, disk = capacity(node)
    ports: list[tuple[str, int]] = []
    cores: list[int] = []
    port_refused = core_refused = False
    for alloc in allocs:
        used = alloc.resources
        cpu -= used.cpu_mhz
        memory -= used.memory_mb
        disk -= used.disk_mb
        for port in alloc.ports:
            if not port.ignore_collision:
                ports.append((port.host_ip, port.value))
                port_refused |= not alloc.create_index and is_reserved(node, port.host_ip, port.value)
        for held in alloc.cores:
            cores += held.ids
            core_refused |= not alloc.create_index and not reservable_cores(node).issuperset(held.ids)
    if cpu < 0 or memory < 0 or disk < 0:
        return "cpu" if cpu < 0 else "memory" if memory < 0 else "disk"
    if cores and (core_refused or len(set(cores)) < len(cores)):
        return "cores"
    if ports and (port_refused or len(set(ports)) < len(ports)):
        return "network: port collision"
    return None
