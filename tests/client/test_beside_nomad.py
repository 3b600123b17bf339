import pytest

from tests.client.rig import job, task
from tests.support import nomad
from tests.support.cluster import Cluster, end_processes_under, unmount_under, until

pytestmark = pytest.mark.nomad

JOB = job(
    'network {\n port "a-b" {\n static = 29871\n}\n port "m" {\n static = 29872\n to = 80\n}\n}',
    'restart {\n attempts = 1\n delay = "10ms"\n}\nreschedule {\n attempts = 0\n}',
    task("t", "env; exit 3", 'env {\n NOMAD_X = "${node.pool} ${attr.nope} ${NOMAD_PORT_a-b} ${attr.cpu.arch}"\n}'),
    kind="batch",
    top='meta {\n a-b = "${NOMAD_TASK_NAME}"\n}',
)
# Steppe has no cgroup of that name, and sets the cores only for a task that has some.
NOT_IN_STEPPE = {"NOMAD_PARENT_CGROUP", "NOMAD_CPU_CORES"}


def observe(call, data_dir):
    until("a node", lambda: [node for node in call("GET", "nodes") if node["Status"] == "ready"])
    call("PUT", "jobs", {"Job": call("PUT", "jobs/parse", {"JobHCL": JOB})})
    (alloc,) = until("its failure", lambda: [a for a in call("GET", "allocations") if a["ClientStatus"] == "failed"])
    output = (data_dir / "alloc" / alloc["ID"] / "alloc/logs/t.stdout.0").read_text()
    output = output.replace(str(data_dir), "DATA").replace(alloc["ID"], "ID").replace(alloc["ID"][:8], "SHORT")
    env = dict(line.split("=", 1) for line in output.splitlines() if line.startswith("NOMAD_"))
    events = [
        (event["Type"], event["FailsTask"], set(event["Details"]), event["DisplayMessage"].partition(" restarting")[0])
        for event in alloc["TaskStates"]["t"]["Events"]
    ]
    return {name: value for name, value in env.items() if name not in NOT_IN_STEPPE}, events


def test_a_task_sees_nomads_environment_and_leaves_nomads_events(tmp_path):
    try:
        with nomad.agent(tmp_path, "client {\n cpu_total_compute = 4000\n}", client=True) as (address, _):
            their_env, their_events = observe(lambda *request: nomad.call(address, *request), tmp_path / "data")
    finally:
        end_processes_under(tmp_path)
        unmount_under(tmp_path)
    with Cluster(client=True) as cluster:
        env, events = observe(cluster.api, cluster.server.data_dir)
    assert len(their_env) > 25
    assert {name: env.get(name) for name in their_env} == their_env
    assert events == their_events
