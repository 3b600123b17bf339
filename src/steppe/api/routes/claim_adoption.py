"""Making a sticky claim by hand."""

from steppe.api.bodies import Body
from steppe.api.call import Call
from steppe.api.permissions import in_namespace
from steppe.api.table import Routes
from steppe.api.views.common import Json
from steppe.api.views.volumes import claim_document
from steppe.server.volumes.adoption import adopt_volume

ROUTES = Routes()


class ClaimRequest(Body, frozen=True):
    job_id: str = ""
    task_group_name: str = ""
    index: int = 0
    label: str = ""
    volume_id: str = ""


@ROUTES.put("/v1/volumes/claims", "Tie a replica to the host volume with its data", in_namespace("host-volume-write"))
async def adopt(call: Call, body: ClaimRequest) -> Json:
    job = call.namespace, body.job_id
    claim = await call.write(adopt_volume, job, body.task_group_name, body.index, body.label, body.volume_id)
    return claim_document(call.view, claim)
