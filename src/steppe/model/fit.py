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
    for address in node.resources.addresses:  # noqa: SIM110 (a loop is three times as fast, and every port comes here)
        if port in address.reserved_ports and address.ip == ip:
            return True
    return False


def misfit(node: Node, allocs: Iterable[Alloc]) -> str | None:
    """The first dimension in which `allocs` together are too much for `node`, or None if they fit."""
    cpu, memory, disk = capacity(node)
    ports: list[tuple[str, int]] = []
    cores: list[int] = []
    for alloc in allocs:
        used = alloc.resources
        cpu -= used.cpu_mhz
        memory -= used.memory_mb
        disk -= used.disk_mb
        for port in alloc.ports:
            if not port.ignore_collision:
                ports.append((port.host_ip, port.value))
        for held in alloc.cores:
            cores += held.ids
    for dimension, left in (("cpu", cpu), ("memory", memory), ("disk", disk)):
        if left < 0:
            return dimension
    if cores and (len(set(cores)) < len(cores) or not set(cores) <= reservable_cores(node)):
        return "cores"
    if ports and (len(set(ports)) < len(ports) or _any_reserved(node, ports)):
        return "network: port collision"
    return None


def _any_reserved(node: Node, ports: list[tuple[str, int]]) -> bool:
    if not node.reserved.ports and not any(address.reserved_ports for address in node.resources.addresses):
        return False
    return any(is_reserved(node, ip, port) for ip, port in ports)
