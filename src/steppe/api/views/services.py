"""Services and checks in Nomad's JSON."""

from steppe.api.views.common import Json
from steppe.model.alloc import Alloc
from steppe.model.record import SECOND_NS
from steppe.model.service import Health, Registration
from steppe.rpc.services import CheckReport
from steppe.state.snapshot import View

_STATUSES = {Health.PASSING: "success", Health.WARNING: "warning", Health.CRITICAL: "failure", None: "pending"}


def registration_document(_: View, each: Registration) -> Json:
    return {
        "ID": each.id,
        "ServiceName": each.name,
        "Namespace": each.namespace,
        "NodeID": each.node_id,
        "Datacenter": each.datacenter,
        "JobID": each.job_id,
        "AllocID": each.alloc_id,
        "Tags": each.tags,
        "Address": each.address,
        "Port": each.port,
        "CreateIndex": each.create_index,
        "ModifyIndex": each.modify_index,
        "Provider": each.provider,
        "Health": each.health,
        "Meta": each.meta,
    }


def check_document(alloc: Alloc, report: CheckReport) -> Json:
    result = report.result
    return {
        "ID": report.id,
        "Check": report.name,
        "Service": report.service,
        "Group": alloc.name,
        "Mode": "healthiness" if report.required else "readiness",
        "Status": _STATUSES[result.health],
        "Output": result.output,
        "Timestamp": result.time_ns // SECOND_NS,
        **({"Task": report.task} if report.task else {}),
        **({"StatusCode": result.status_code} if result.status_code else {}),
    }
