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
_BY_HAND = "if it has data, tie it to that volume before you start the job, with PUT /v1/volumes/claims"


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
            (claim["Namespace"], claim["JobID"], claim["TaskGroupName"], claim["VolumeID"]): claim["Index"]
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
            known = (*self._volumes.on_nomad.get((job.namespace, name), ()), *self._volumes.static.get(name, ()))
            volumes = {volume["NodeID"]: volume for volume in known}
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
            unowned = sorted((v for v in claimed if v["NodeID"] not in owners), key=lambda v: v.get("CreateIndex", 0))
            replicas = [index for index in range(group.count) if request.source_for(index) == name]
            free = (index for index in (replicas if request.per_alloc else count()) if index not in owners.values())
            for volume, index in zip(unowned, free, strict=False):
                owners[volume["NodeID"]] = index
                outcome = bring(index, volume, is_guess=True)
                yield outcome.noting(["Nomad no longer says which replica this is; it gets a free index"])
            for index in sorted({*replicas} - {*owners.values()}):
                cause = f'Nomad does not say where its data is, so it takes any free volume "{name}", even an empty one'
                yield Outcome(_KIND, f"{job.namespace}/{job.id}.{group.name}[{index}]", Result.NOTE, (cause, _BY_HAND))

    def _bring(self, job: Job, group: str, label: str, index: int, volume: Document, is_guess: bool = False) -> Outcome:
        name, volume_id = _title(job, group, index, volume), self._volumes.arrived.get(volume["ID"])
        if volume_id is None:
            cause = self._volumes.obstacles.get(volume["ID"], "its volume is not here yet")
            return Outcome(_KIND, name, Result.WAITING, (cause,))
        if (owner := self._here.get((*job.key, group, volume_id))) is not None:
            if owner == index or is_guess:
                return Outcome(_KIND, name, Result.PRESENT)
            cause = f"index {owner} claims that volume here; `steppe volume claim delete` gives its claim up"
            return Outcome(_KIND, name, Result.REFUSED, (cause,))
        claim = {"JobID": job.id, "TaskGroupName": group, "Index": index, "Label": label, "VolumeID": volume_id}
        scope = {"namespace": job.namespace}
        return self._target.write(_KIND, name, lambda: self._target.api.put("/v1/volumes/claims", claim, scope))


def _title(job: Job, group: str, index: int, volume: Document) -> str:
    return f"{job.namespace}/{job.id}.{group}[{index}] to {volume['Name']} on {volume['NodeName']}"
