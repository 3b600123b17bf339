"""Allocations, and the states of their tasks."""

from typing import Final

from steppe.api.views.common import Json, optional_timestamp
from steppe.api.views.jobs import version_document
from steppe.api.views.placement import allocated_resources, metrics_document, older_resource_fields
from steppe.model.alloc import Alloc, ClientStatus, Desired, NetworkStatus, TaskEvent, TaskState
from steppe.model.job.group import TaskGroup
from steppe.model.job.job import Job
from steppe.model.metrics import Metrics
from steppe.state.snapshot import View
from steppe.state.tables import JOB_VERSIONS, NODES, OPEN_EVALS, version_key

# An event's older fields, and the detail that each repeats.
_EVENT_TEXTS: Final = {
    "Message": "message",
    "DownloadError": "download_error",
    "DriverError": "driver_error",
    "DriverMessage": "driver_message",
    "FailedSibling": "failed_sibling",
    "GenericSource": "generic_source",
    "KillError": "kill_error",
    "KillReason": "kill_reason",
    "RestartReason": "restart_reason",
    "SetupError": "setup_error",
    "TaskSignal": "task_signal",
    "TaskSignalReason": "task_signal_reason",
    "ValidationError": "validation_error",
    "VaultError": "vault_error",
}
_EVENT_NUMBERS: Final = {
    "ExitCode": "exit_code",
    "Signal": "signal",
    "StartDelay": "start_delay",
    "KillTimeout": "kill_timeout",
    "DiskLimit": "disk_limit",
}


def alloc_stub(view: View, alloc: Alloc, *, resources: bool = False, task_states: bool = True) -> Json:
    job = view.need(JOB_VERSIONS, version_key(alloc.job))
    stub = _common(view, alloc, task_states)
    stub["JobType"], stub["JobVersion"] = job.type, job.version
    if resources:
        stub["AllocatedResources"] = allocated_resources(alloc, _group(job, alloc))
    return stub


def alloc_document(view: View, alloc: Alloc, *, with_job: bool = True) -> Json:
    job = view.need(JOB_VERSIONS, version_key(alloc.job))
    allocated = allocated_resources(alloc, _group(job, alloc))
    network = alloc.network or NetworkStatus()
    return {
        **_common(view, alloc, task_states=True),
        "Job": version_document(job) if with_job else None,
        "AllocatedResources": allocated,
        **older_resource_fields(allocated),
        "Metrics": metrics_document(alloc.metrics or Metrics(), alloc.scores),
        "DeploymentID": alloc.deployment_id,
        "PreviousAllocation": alloc.previous_id,
        "NetworkStatus": {
            "InterfaceName": network.interface,
            "Address": network.address,
            "AddressIPv6": "",
            "DNS": None,
        },
        "AllocModifyIndex": alloc.order_index,
    }


def _group(job: Job, alloc: Alloc) -> TaskGroup:
    return job.group(alloc.group) or TaskGroup()


def _common(view: View, alloc: Alloc, task_states: bool) -> Json:
    node = view.get(NODES, alloc.node_id)
    tasks = alloc.tasks if task_states else None
    return {
        "ID": alloc.id,
        "Name": alloc.name,
        "Namespace": alloc.job.namespace,
        "JobID": alloc.job.id,
        "TaskGroup": alloc.group,
        "EvalID": alloc.eval_id,
        "NodeID": alloc.node_id,
        "NodeName": "" if node is None else node.name,
        "DesiredStatus": alloc.desired,
        "DesiredDescription": alloc.desired_description,
        "DesiredTransition": {
            "Migrate": alloc.migrate or None,
            "NoShutdownDelay": alloc.no_shutdown_delay or None,
            "Reschedule": None,
            "ForceReschedule": None,
            "MigrateDisablePlacement": None,
        },
        "ClientStatus": alloc.status,
        "ClientDescription": alloc.description,
        "TaskStates": {name: _task_state(state) for name, state in tasks.items()} if tasks else None,
        "DeploymentStatus": _deployment_status(alloc),
        "FollowupEvalID": follow_up_id(view, alloc),
        "NextAllocation": alloc.next_id,
        "RescheduleTracker": _reschedules(alloc),
        "PreemptedAllocations": alloc.preempted or None,
        "PreemptedByAllocation": alloc.preempted_by,
        "CreateIndex": alloc.create_index,
        "ModifyIndex": alloc.modify_index,
        "CreateTime": alloc.create_time_ns,
        "ModifyTime": alloc.modify_time_ns,
    }


def follow_up_id(view: View, alloc: Alloc) -> str:
    """The delayed evaluation that a failed allocation's replacement waits for."""
    if alloc.status is not ClientStatus.FAILED or alloc.next_id or alloc.desired is not Desired.RUN:
        return ""
    delayed = [(e.wait_until_ns, e.id) for e in view.find(OPEN_EVALS, alloc.job.key) if e.wait_until_ns]
    return min(delayed)[1] if delayed else ""


def _deployment_status(alloc: Alloc) -> Json | None:
    if alloc.healthy is None and not alloc.canary:
        return None
    return {
        "Healthy": alloc.healthy,
        "Canary": alloc.canary,
        "Timestamp": optional_timestamp(alloc.health_time_ns),
        "ModifyIndex": alloc.modify_index,
    }


def _reschedules(alloc: Alloc) -> Json | None:
    if not alloc.reschedules:
        return None
    events = [
        {
            "RescheduleTime": attempt.time_ns,
            "PrevAllocID": attempt.previous_alloc_id,
            "PrevNodeID": attempt.previous_node_id,
            "Delay": attempt.delay_ns,
        }
        for attempt in alloc.reschedules
    ]
    return {"Events": events, "LastReschedule": "ok"}


def _task_state(state: TaskState) -> Json:
    return {
        "State": state.phase,
        "Failed": state.failed,
        "Paused": "",
        "Restarts": state.restarts,
        "LastRestart": optional_timestamp(state.last_restart_ns),
        "StartedAt": optional_timestamp(state.started_ns),
        "FinishedAt": optional_timestamp(state.finished_ns),
        "Events": [_task_event(event) for event in state.events] or None,
    }


def _task_event(event: TaskEvent) -> Json:
    details = event.details
    document: Json = {
        "Type": event.type,
        "Time": event.time_ns,
        "DisplayMessage": event.message,
        "Details": details,
        "FailsTask": event.fails_task,
    }
    for field, key in _EVENT_TEXTS.items():
        document[field] = details.get(key, "")
    for field, key in _EVENT_NUMBERS.items():
        text = details.get(key, "")
        document[field] = int(text) if text.removeprefix("-").isdecimal() else 0
    return document
