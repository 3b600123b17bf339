"""The network namespace of an allocation whose group asks for one."""

from collections.abc import Collection
from dataclasses import dataclass

from steppe.client.hooks import AllocContext, AllocHook, Extension, NodeContext
from steppe.client.launch import dns_of, port_mappings
from steppe.client.network.manager import NetworkRequest, Networks
from steppe.model.record import replace


class AllocNetworks(Extension):
    def __init__(self, client: NodeContext) -> None:
        self._client = client
        self._networks = Networks(client.config, client.folder / "network", client.drivers)

    async def open(self, alloc_ids: Collection[str]) -> None:
        await self._networks.sweep(alloc_ids)
        support = await self._networks.fingerprint()
        modes = tuple(mode for mode in support.modes if mode != "none")
        self._client.update_node(
            lambda node: replace(
                node,
                attributes=node.attributes | support.attributes,
                resources=replace(node.resources, network_modes=modes),
            )
        )

    def alloc_hook(self, alloc: AllocContext) -> AllocHook | None:
        networks = alloc.group.networks
        return _NetworkHook(alloc, self._networks) if networks and networks[0].mode not in ("", "host") else None


@dataclass(eq=False)
class _NetworkHook(AllocHook):
    owner: AllocContext
    networks: Networks

    async def setup(self) -> None:
        owner, env = self.owner, self.owner.env()
        network = owner.group.networks[0]
        request = NetworkRequest(
            alloc_id=owner.alloc.id,
            mode=network.mode,
            ports=port_mappings(owner),
            hostname=env.interpolate(network.hostname),
            dns=dns_of(owner.group, env),
            cni_args=env.interpolate_all(network.cni.args if network.cni else {}),
            drivers=tuple(dict.fromkeys(task.driver for task in owner.group.tasks)),
            namespace=owner.job.namespace,
            job_id=owner.job.id,
            group_name=owner.group.name,
        )
        owner.network = await self.networks.setup(request)

    async def teardown(self) -> None:
        await self.networks.teardown(self.owner.alloc.id)
