"""Giving a replica the volume that already holds its data, as when a job comes over from another cluster."""

from steppe.errors import Conflict, Invalid, NotFound
from steppe.model.alloc import JobKey
from steppe.model.volume import HostVolume, StickyClaim, VolumeState
from steppe.server.volumes.host import find_host_volume
from steppe.state.tables import ALLOCS_BY_JOB, NODES
from steppe.state.transaction import Txn
from steppe.state.volume_rules import describe_claim
from steppe.state.volumes import CLAIMS, CLAIMS_BY_JOB

MAX_NAME_CHARS = 512
MAX_INDEX = 2**31 - 1


def adopt_volume(tx: Txn, job: JobKey, group: str, index: int, label: str, volume_id: str) -> StickyClaim:
    """The job need not exist yet, so that there is no moment at which it could start without the claim."""
    if not all(0 < len(name) <= MAX_NAME_CHARS for name in (job[1], group, label)) or not 0 <= index <= MAX_INDEX:
        raise Invalid("a claim needs a JobID, a TaskGroupName, the Label of the volume block, and an Index from 0")
    volume = _static_volume(tx, job[0], volume_id) if "/" in volume_id else find_host_volume(tx, job[0], volume_id)
    if volume.state is not VolumeState.READY:
        raise Conflict(f'host volume "{volume.name}" is {volume.state}')
    for claim in tx.find(CLAIMS_BY_JOB, job):
        if claim.group == group:
            same_replica = (claim.index, claim.volume_name) == (index, volume.name)
            if same_replica and claim.volume_id == volume.id:
                return claim
            if same_replica or claim.volume_id == volume.id:
                raise Conflict(f"{describe_claim(claim)} is in the way; see `steppe volume claim list`")
    if any(alloc.group == group and not alloc.ended for alloc in tx.find(ALLOCS_BY_JOB, job)):
        raise Conflict(f'group "{group}" has allocations that have not ended; stop job "{job[1]}" first')
    return tx.put(CLAIMS, StickyClaim(tx.new_id(), *job, group, volume.id, index, label, volume.name, volume.node_id))


def _static_volume(tx: Txn, namespace: str, volume_id: str) -> HostVolume:
    """A volume from an agent's files is called NODE_ID/NAME. It has no row, so this one is not stored."""
    node_id, _, name = volume_id.partition("/")
    if (node := tx.get(NODES, node_id)) is None or name not in node.static_volumes:
        raise NotFound(f'no node has the static host volume "{volume_id[:100]}"; write it as NODE_ID/NAME')
    return HostVolume(volume_id, namespace, name, node_id, state=VolumeState.READY)
