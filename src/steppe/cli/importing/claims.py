"""Which replica's data is on which host volume.

Nomad ties a volume to a group, and Steppe ties it to one replica. The replica is the one that last ran on the volume's
node, since a node has only one volume of a name.
"""

import functools
from collections.abc import Iterator
from itertools import count

from steppe.cli.importing.ends import EVERYWHERE, Outcome, Result, Source, Target
from steppe.cli.importing.volumes import Volumes
from steppe.model.job.group import TaskGroup
from steppe.model.job.job import Job
from steppe.model.job.volumes import VolumeRequest
from steppe.transport import Document, segment

_KIND = "sticky claim"


def _index(alloc: Document) -> int:
    return int(alloc["Name"].rpartition("[")[2].rstrip("]"))


class Claims:
    def __init__(self, source: Source, target: Target, volumes: Volumes) -> None:
        self._source, self._target, self._volumes = source, target, volumes
        self._on_nomad = {
            (claim["Namespace"], claim["JobID"], claim["TaskGroupName"], claim["VolumeID"])
            for claim in source.rows("/v1/volumes/claims", EVERYWHERE)
        }
        self._here = {
            (claim["Namespace"], claim["JobID"], claim["TaskGroupName"], claim["VolumeID"])
            for claim in target.api.get("/v1/volumes/claims", EVERYWHERE)
        }

    def import_for(self, job: Job) -> Iterator[Outcome]:
        sticky = [
            (group, label, request)
            for group in job.task_groups
            for label, request in group.volumes.items()
            if request.sticky and request.type != "csi" and not job.is_system
        ]
        if sticky:
            allocs = self._source.rows(f"/v1/job/{segment(job.id)}/allocations", {"namespace": job.namespace})
            newest_first = sorted(
                allocs, key=lambda a: (a["ClientStatus"] == "running", a["CreateIndex"]), reverse=True
            )
            for group, label, request in sticky:
                own = [alloc for alloc in newest_first if alloc["TaskGroup"] == group.name]
                yield from self._import_block(job, group, label, request, own)

    def _import_block(
        self, job: Job, group: TaskGroup, label: str, request: VolumeRequest, allocs: list[Document]
    ) -> Iterator[Outcome]:
        bring = functools.partial(self._bring, job, group.name, label)
        for name in dict.fromkeys(request.source_for(index) for index in range(max(group.count, 1))):
            users = [alloc for alloc in allocs if request.source_for(_index(alloc)) == name]
            volumes = {volume["NodeID"]: volume for volume in self._volumes.on_nomad.get((job.namespace, name), ())}
            owners: dict[str, int] = {}  # By node.
            for alloc in users:
                node, index = alloc["NodeID"], _index(alloc)
                if node not in volumes:
                    continue
                if node not in owners and index not in owners.values():
                    owners[node] = index
                    yield bring(index, volumes[node])
                elif alloc["ClientStatus"] == "running" and index not in owners.values():
                    cause = "on Nomad it shares its volume with another replica, and here each has its own"
                    yield Outcome(_KIND, _title(job, group.name, index, volumes[node]), Result.REFUSED, (cause,))
            claimed = [v for v in volumes.values() if (*job.key, group.name, v["ID"]) in self._on_nomad]
            unowned = sorted((v for v in claimed if v["NodeID"] not in owners), key=lambda v: v["CreateIndex"])
            indexes = (i for i in range(group.count) if request.source_for(i) == name) if request.per_alloc else count()
            for volume, index in zip(unowned, (i for i in indexes if i not in owners.values()), strict=False):
                yield bring(index, volume).noting(["Nomad no longer says which replica this is; it gets a free index"])

    def _bring(self, job: Job, group: str, label: str, index: int, volume: Document) -> Outcome:
        name, volume_id = _title(job, group, index, volume), self._volumes.arrived.get(volume["ID"])
        if volume_id is None:
            return Outcome(_KIND, name, Result.WAITING, ("its volume is not here yet",))
        if (*job.key, group, volume_id) in self._here:
            return Outcome(_KIND, name, Result.PRESENT)
        claim = {"JobID": job.id, "TaskGroupName": group, "Index": index, "Label": label, "VolumeID": volume_id}
        scope = {"namespace": job.namespace}
        return self._target.write(_KIND, name, lambda: self._target.api.put("/v1/volumes/claims", claim, scope))


def _title(job: Job, group: str, index: int, volume: Document) -> str:
    return f"{job.namespace}/{job.id}.{group}[{index}] to {volume['Name']} on {volume['NodeName']}"
