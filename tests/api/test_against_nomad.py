"""The same job on real Nomad and on Steppe gives JSON of the same shape."""

import pytest

from tests.support import needs, nomad
from tests.support.cluster import Cluster, job_text, unmount_under, until

pytestmark = pytest.mark.nomad

GROUP = 'network {\n port "http" {}\n}\nscaling {\n max = 3\n}\nupdate {\n min_healthy_time = "100ms"\n}'
JOB = job_text("web", group=GROUP, task='action "hi" {\n command = "/bin/echo"\n}')
# Maps whose keys are facts about the machine, not part of the API.
FREE_FORM = {"Attributes", "Meta", "Static", "Drivers", "Details"}
# Fields of Nomad's that describe its own workings. docs/compatibility.md lists them.
ABSENT = {
    *("Hash", "NodeIdentityTTL", "SigningKeyID", "IdentitySigningKeyID", "ComputedClass", "CgroupParent"),
    *("Processors", "MBits", "Speed", "MacAddress", "TotalTicks", "PlanAnnotations", "ClassEligibility"),
    *(
        "LastAllocUpdateIndex",
        "LastMissedHeartbeatIndex",
        "RescheduleNow",
        "RescheduleLater",
        "Disconnect",
        "Reconnect",
    ),
}


def documents(call):
    """What each route says of one healthy job."""
    node_id = until("a node", lambda: [node for node in call("GET", "nodes") if node["Status"] == "ready"])[0]["ID"]
    job = call("PUT", "jobs/parse", {"JobHCL": JOB})
    found = {"plan": call("PUT", "job/web/plan", {"Job": job}), "validate": call("PUT", "validate/job", {"Job": job})}
    found["run"] = call("PUT", "jobs", {"Job": job, "Submission": {"Source": JOB, "Format": "hcl2"}})
    try:
        until("the deployment", lambda: (call("GET", "job/web/deployment") or {}).get("Status") == "successful")
        ids = {"node": node_id, "eval": found["run"]["EvalID"], "alloc": call("GET", "allocations")[0]["ID"]}
        ids["policy"] = call("GET", "scaling/policies")[0]["ID"]
        paths = """
            jobs job/web job/web/summary job/web/scale job/web/actions job/web/submission?version=0 job/web/versions
            job/web/deployment allocations?resources=true allocation/{alloc} evaluation/{eval} nodes?resources=true
            node/{node} node/{node}/allocations node/pools namespaces scaling/policies scaling/policy/{policy}
            operator/scheduler/configuration client/stats client/metadata client/fs/ls/{alloc} agent/health
        """
        return found | {path: call("GET", path.format(**ids)) for path in paths.split()}
    finally:
        call("DELETE", "job/web")
        until("the task to stop", lambda: call("GET", "allocations")[0]["ClientStatus"] == "complete")


def differences(theirs, ours, where):
    """Whatever Nomad fills in, we have too, with the same JSON type. To a Go client, empty and missing are the same."""
    if not theirs:
        return
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key in theirs.keys() - ABSENT - FREE_FORM:
            yield from differences(theirs[key], ours.get(key), f"{where}.{key}")
    elif isinstance(theirs, list) and isinstance(ours, list):
        if ours:
            yield from differences(theirs[-1], ours[-1], f"{where}[]")
    elif type(theirs) is not type(ours) and {type(theirs), type(ours)} != {int, float}:
        yield f"{where}: Nomad has {str(theirs)[:60]}, and we have {str(ours)[:60]}"


def test_our_documents_have_nomads_fields(tmp_path):
    needs.root()
    try:
        with nomad.agent(tmp_path / "nomad", client=True) as (address, _):
            theirs = documents(lambda *request: nomad.call(address, *request))
    finally:
        unmount_under(tmp_path)
    with Cluster(client=True) as cluster:
        ours = documents(cluster.api)
    found = sorted(line for path in theirs for line in differences(theirs[path], ours[path], path))
    assert not found, "\n".join(found)
