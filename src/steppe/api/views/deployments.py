"""Deployments."""

from steppe.api.views.common import Json, optional_timestamp
from steppe.model.deployment import Deployment, GroupRollout
from steppe.state.snapshot import View


def deployment_document(view: View, deployment: Deployment) -> Json:
    return {
        "ID": deployment.id,
        "Namespace": deployment.job.namespace,
        "JobID": deployment.job.id,
        "JobVersion": deployment.job.version,
        "JobCreateIndex": deployment.job.create_index,
        "JobModifyIndex": deployment.job_modify_index,
        "JobSpecModifyIndex": deployment.job_modify_index,
        "IsMultiregion": False,
        "TaskGroups": {name: _rollout(group) for name, group in deployment.groups.items()},
        "Status": deployment.status,
        "StatusDescription": deployment.description,
        "EvalPriority": deployment.priority,
        "CreateIndex": deployment.create_index,
        "ModifyIndex": deployment.modify_index,
        "CreateTime": deployment.create_time_ns,
        "ModifyTime": deployment.modify_time_ns,
    }


def _rollout(group: GroupRollout) -> Json:
    return {
        "AutoPromote": group.auto_promote,
        "AutoRevert": group.auto_revert,
        "Promoted": group.promoted,
        "ProgressDeadline": group.progress_deadline_ns,
        "RequireProgressBy": optional_timestamp(group.require_progress_by_ns),
        "DesiredCanaries": group.desired_canaries,
        "DesiredTotal": group.desired_total,
        "PlacedCanaries": group.placed_canaries or None,
        "PlacedAllocs": group.placed,
        "HealthyAllocs": group.healthy,
        "UnhealthyAllocs": group.unhealthy,
    }
