"""Host volumes, CSI volumes, and what ties replicas and nodes to them."""

from enum import StrEnum

from steppe.model.job.placement import Constraint
from steppe.model.record import Record

VolumeKey = tuple[str, str]  # Namespace and ID.


class VolumeState(StrEnum):
    PENDING = "pending"  # Recorded, and not made yet.
    READY = "ready"
    DELETING = "deleting"


class Capability(Record):
    access_mode: str
    attachment_mode: str


class HostVolume(Record):
    id: str
    namespace: str
    name: str
    node_id: str
    node_pool: str = ""
    plugin_id: str = ""
    state: VolumeState = VolumeState.PENDING
    host_path: str = ""
    capabilities: tuple[Capability, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    parameters: dict[str, str] = {}
    capacity_min_bytes: int = 0
    capacity_max_bytes: int = 0
    capacity_bytes: int = 0
    create_time_ns: int = 0
    modify_time_ns: int = 0
    create_index: int = 0
    modify_index: int = 0


class StickyClaim(Record):
    """Ties one replica's `volume` block, `label`, to one host volume."""

    id: str
    namespace: str
    job_id: str
    group: str
    volume_id: str
    index: int
    label: str
    volume_name: str
    node_id: str
    alloc_id: str = ""
    create_index: int = 0
    modify_index: int = 0


class CsiVolume(Record):
    id: str
    namespace: str
    plugin_id: str
    name: str = ""
    external_id: str = ""
    state: VolumeState = VolumeState.READY
    capabilities: tuple[Capability, ...] = ()
    topologies: tuple[dict[str, str], ...] = ()  # Where it can be reached from: any one of these. None is anywhere.
    create_time_ns: int = 0
    modify_time_ns: int = 0
    create_index: int = 0
    modify_index: int = 0

    @property
    def key(self) -> VolumeKey:
        return self.namespace, self.id


class Attachment(Record):
    """A CSI volume on a node: written before the first call, and holding all that is needed to undo it."""

    namespace: str
    volume_id: str
    node_id: str
    plugin_id: str
    create_index: int = 0
    modify_index: int = 0
