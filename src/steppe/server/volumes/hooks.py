"""What placing allocations and purging jobs and nodes do to volumes. All run in the caller's transaction."""

from collections.abc import Container, Iterable

from steppe.model.alloc import Alloc, VolumeBinding, VolumeKind
from steppe.model.job.job import Job
from steppe.model.job.volumes import VolumeCreate, VolumeRequest
from steppe.model.node import Node
from steppe.model.record import replace
from steppe.model.slot import slot_key
from steppe.model.volume import (
    FILE_SYSTEM,
    Capability,
    CsiVolume,
    HostVolume,
    Maker,
    StickyClaim,
    VolumeState,
    reaches,
)
from steppe.state.snapshot import View
from steppe.state.tables import NODES
from steppe.state.transaction import Txn
from steppe.state.volume_rules import (
    csi_obstacle,
    csi_users,
    csi_volumes_on,
    describe_claim,
    host_obstacle,
    host_users,
    request_of,
    use_of,
)
from steppe.state.volumes import (
    ALLOCS_BY_VOLUME,
    ATTACHMENTS,
    ATTACHMENTS_BY_NODE,
    BINDINGS_BY_NODE,
    CLAIMS,
    CLAIMS_BY_JOB,
    CLAIMS_BY_VOLUME,
    CSI_VOLUMES,
    CSI_VOLUMES_BY_MAKER,
    HOST_VOLUMES,
    HOST_VOLUMES_BY_MAKER,
    HOST_VOLUMES_BY_NAME,
)


def volume_conflict(view: View, alloc: Alloc, leaving: Container[str] = ()) -> str | None:
    """Why a planned allocation cannot have its volumes after all. The one that it replaces counts as leaving."""
    stopped = _Leaving(leaving, {alloc.previous_id, *alloc.preempted})
    for binding in alloc.volumes:
        if binding.kind is VolumeKind.STATIC:
            continue
        check = _csi_conflict if binding.kind is VolumeKind.CSI else _host_conflict
        if conflict := check(view, alloc, binding, stopped):
            return conflict
    return None


class _Leaving:
    def __init__(self, *groups: Container[str]) -> None:
        self._groups = groups

    def __contains__(self, alloc_id: object) -> bool:
        return any(alloc_id in group for group in self._groups)


def _csi_conflict(view: View, alloc: Alloc, binding: VolumeBinding, leaving: Container[str]) -> str | None:
    key = (alloc.job.namespace, binding.volume_id)
    if (volume := view.get(CSI_VOLUMES, key)) is not None:
        if obstacle := csi_obstacle(view, volume, use_of(binding), slot_key(alloc), leaving):
            return obstacle.sentence
        plugin_id, topologies = volume.plugin_id, volume.topologies
    elif (request := request_of(view, alloc, binding.label)) and request.create:
        plugin_id, topologies = request.create.plugin_id, ()
    else:
        return f'volume "{binding.volume_id}" does not exist'
    node = view.get(NODES, alloc.node_id)
    plugin = node.csi_nodes.get(plugin_id) if node else None
    if plugin is None or not reaches(plugin.topology, topologies):
        return f'the node cannot reach volume "{binding.volume_id}"'
    if (
        0
        < plugin.max_volumes
        <= view.count(ATTACHMENTS_BY_NODE, alloc.node_id) + view.count(BINDINGS_BY_NODE, alloc.node_id)
    ):
        held = csi_volumes_on(view, alloc.node_id, plugin_id, leaving)
        if key not in held and len(held) >= plugin.max_volumes:
            return f"the node has all the volumes that plugin {plugin_id} allows"
    return None


def _host_conflict(view: View, alloc: Alloc, binding: VolumeBinding, leaving: Container[str]) -> str | None:
    request = request_of(view, alloc, binding.label)
    name = request.source_for(alloc.index) if request else ""
    if binding.sticky and (conflict := _claim_conflict(view, alloc, binding, name)):
        return conflict
    if (volume := view.get(HOST_VOLUMES, binding.volume_id)) is not None:
        obstacle = host_obstacle(view, volume, use_of(binding), slot_key(alloc), leaving)
        return obstacle.sentence if obstacle else None
    if request is None or request.create is None:
        return f'host volume "{name}" does not exist'
    one_for_each_node = alloc.per_node or (binding.sticky and not request.per_alloc)
    for namesake in view.find(HOST_VOLUMES_BY_NAME, (alloc.job.namespace, name)):
        if namesake.node_id == alloc.node_id or not one_for_each_node:
            return f'host volume "{name}" was made meanwhile'
    return None


def _claim_conflict(view: View, alloc: Alloc, binding: VolumeBinding, name: str) -> str | None:
    claim = view.get(CLAIMS, (*alloc.job.key, alloc.group, binding.volume_id))
    if claim is not None:
        return None if claim.index == alloc.index else f"{describe_claim(claim)} holds the volume"
    wanted = (alloc.group, alloc.index, name)
    for claim in view.find(CLAIMS_BY_JOB, alloc.job.key):
        if (claim.group, claim.index, claim.volume_name) == wanted:
            return f"{describe_claim(claim)} ties the replica to another volume"
    for other in view.find(ALLOCS_BY_VOLUME, (VolumeKind.HOST, alloc.job.namespace, binding.volume_id)):
        # A running replica whose claim was deleted is still on its data.
        if other.live and (other.job.key, other.group) == (alloc.job.key, alloc.group) and other.index != alloc.index:
            return f"{other.name} runs on the volume"
    return None


def bind_volumes(tx: Txn, job: Job, allocs: Iterable[Alloc]) -> None:
    """Records the volumes that new allocations make, and their sticky claims."""
    for alloc in allocs:
        for binding in alloc.volumes:
            if binding.kind is VolumeKind.CSI:
                if tx.get(CSI_VOLUMES, (job.namespace, binding.volume_id)) is None:
                    _make_csi_volume(tx, alloc, binding)
            elif binding.kind is VolumeKind.HOST:
                volume = tx.get(HOST_VOLUMES, binding.volume_id) or _make_host_volume(tx, alloc, binding)
                if binding.sticky:
                    _claim(tx, alloc, binding, volume)


def _recipe(view: View, alloc: Alloc, binding: VolumeBinding) -> tuple[VolumeRequest, VolumeCreate, Maker]:
    request = request_of(view, alloc, binding.label)
    if request is None or request.create is None:
        raise KeyError(f"{alloc.name} was placed on volume {binding.volume_id}, which does not exist")
    return request, request.create, Maker(alloc.job.id, alloc.group, binding.label, alloc.node_id)


def _make_csi_volume(tx: Txn, alloc: Alloc, binding: VolumeBinding) -> None:
    request, create, maker = _recipe(tx, alloc, binding)
    topology = tx.need(NODES, alloc.node_id).csi_nodes[create.plugin_id].topology
    here = (topology,) if topology else ()
    volume = CsiVolume(
        id=binding.volume_id,
        namespace=alloc.job.namespace,
        plugin_id=create.plugin_id,
        name=f"steppe-{tx.new_id()}",  # A plugin answers a name that it knows with the volume that has it.
        state=VolumeState.PENDING,
        capabilities=(Capability(use_of(binding).access_mode, request.attachment_mode or FILE_SYSTEM),),
        topologies=here,
        required_topologies=here,
        preferred_topologies=here,
        fs_type=request.mount_options.fs_type if request.mount_options else "",
        parameters=create.parameters,
        capacity_min_bytes=create.capacity_min,
        capacity_max_bytes=create.capacity_max,
        snapshot_id=create.snapshot_id,
        maker=maker,
        create_time_ns=tx.now_ns,
        modify_time_ns=tx.now_ns,
    )
    tx.put(CSI_VOLUMES, volume)


def _make_host_volume(tx: Txn, alloc: Alloc, binding: VolumeBinding) -> HostVolume:
    request, create, maker = _recipe(tx, alloc, binding)
    volume = HostVolume(
        id=binding.volume_id,
        namespace=alloc.job.namespace,
        name=request.source_for(alloc.index),
        node_id=alloc.node_id,
        node_pool=tx.need(NODES, alloc.node_id).node_pool,
        plugin_id=create.plugin_id or "mkdir",
        capabilities=(Capability(use_of(binding).access_mode, request.attachment_mode or FILE_SYSTEM),),
        parameters=create.parameters,
        capacity_min_bytes=create.capacity_min,
        capacity_max_bytes=create.capacity_max,
        maker=maker,
        create_time_ns=tx.now_ns,
        modify_time_ns=tx.now_ns,
    )
    return tx.put(HOST_VOLUMES, volume)


def _claim(tx: Txn, alloc: Alloc, binding: VolumeBinding, volume: HostVolume) -> None:
    held = tx.get(CLAIMS, (*alloc.job.key, alloc.group, volume.id))
    claim = StickyClaim(
        id=held.id if held else tx.new_id(),
        namespace=alloc.job.namespace,
        job_id=alloc.job.id,
        group=alloc.group,
        volume_id=volume.id,
        index=alloc.index,
        label=binding.label,
        volume_name=volume.name,
        node_id=volume.node_id,
        alloc_id=alloc.id,
        access_mode=use_of(binding).access_mode,
        read_only=binding.read_only,
    )
    tx.put(CLAIMS, claim)


def job_purged(tx: Txn, job: Job) -> int:
    """Deletes the job's claims, and returns how many. Of its data, only what says `on_purge = "delete"` goes."""
    claims = tx.find(CLAIMS_BY_JOB, job.key)
    tx.delete(CLAIMS, *(claim.key for claim in claims))
    for host in tx.find(HOST_VOLUMES_BY_MAKER, job.key):
        if _goes_with(job, host.maker, host_users(tx, host)) and not tx.count(CLAIMS_BY_VOLUME, host.id):
            tx.put(HOST_VOLUMES, replace(host, state=VolumeState.DELETING, failure=None, modify_time_ns=tx.now_ns))
        else:
            tx.put(HOST_VOLUMES, replace(host, maker=host.maker and replace(host.maker, job_id="")))
    for csi in tx.find(CSI_VOLUMES_BY_MAKER, job.key):
        if _goes_with(job, csi.maker, csi_users(tx, csi.key)):
            tx.put(CSI_VOLUMES, replace(csi, state=VolumeState.DELETING, failure=None, modify_time_ns=tx.now_ns))
        else:  # A later job of this name did not make it, and so cannot take it along.
            tx.put(CSI_VOLUMES, replace(csi, maker=csi.maker and replace(csi.maker, job_id="")))
    return len(claims)


def _goes_with(job: Job, maker: Maker | None, users: list[Alloc]) -> bool:
    group = job.group(maker.group) if maker else None
    request = group.volumes.get(maker.label) if group and maker else None
    if request is None or request.create is None or request.create.on_purge != "delete":
        return False
    return all(alloc.job.key == job.key for alloc in users if alloc.live)


def node_purged(tx: Txn, node: Node) -> None:
    """An operator says that the machine writes no more, which is a fence. Garbage collection must not call this.

    The node's host volumes and their claims stay, so that no replica starts on an empty volume unasked.
    """
    links = tx.find(ATTACHMENTS_BY_NODE, node.id)
    tx.put_all(ATTACHMENTS, [replace(link, released_by_operator=True, failure=None) for link in links])


def holds_volumes(view: View, node_id: str) -> bool:
    """Whether the node's plugins are still needed to let go of a CSI volume."""
    return any(link.holds for link in view.find(ATTACHMENTS_BY_NODE, node_id))
