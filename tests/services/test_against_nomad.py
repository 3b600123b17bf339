"""One job's registrations and check results, on Nomad and on Steppe."""

import json
import re

import pytest

from tests.services.parts import PORT, Web, check, service
from tests.support import nomad
from tests.support.cluster import Cluster, end_processes_under, job_text, unmount_under, until

pytestmark = pytest.mark.nomad

OWN = 'provider = "nomad"'
VARYING = ("CreateIndex", "ModifyIndex", "Timestamp", "NodeID")
ADDED = ("Health", "Meta", "Provider")


def observe(address, jobspec):
    def get(path):
        return nomad.call(address, "GET", path)

    def results():
        found = list(get(f"client/allocation/{alloc['ID']}/checks").values())
        return [each["Status"] for each in found] == ["success"] * 2 and found

    job = nomad.call(address, "PUT", "jobs/parse", {"JobHCL": jobspec})
    nomad.call(address, "PUT", "jobs", {"Job": job})
    until("the services", lambda: len(get("job/app/services") or ()) == 3)
    (alloc,) = get("job/app/allocations")
    port = get("service/web")[0]["Port"]
    rows = [*get("job/app/services"), *({**each, "ID": ""} for each in until("the checks", results)), *get("services")]
    for each in rows[-1]["Services"]:
        each["Tags"].sort()
    rows[-1]["Services"].sort(key=lambda each: each["ServiceName"])
    texts = (json.dumps({k: v for k, v in row.items() if k not in VARYING + ADDED}, sort_keys=True) for row in rows)
    return sorted(re.sub(rf"{alloc['ID']}|\b{port}\b", "*", text) for text in texts)


def test_the_documents_are_nomads(tmp_path):
    shared = service(OWN, 'tags = ["b", "${NOMAD_JOB_ID}"]', check(kind="tcp"))
    shared += service(OWN, 'address = "db.example"', name="far", port="5432")
    own = service(OWN, check('name = "up"', 'on_update = "ignore"'), name="${TASK}-own")
    jobspec = job_text("app", Web(tmp_path).script, group=PORT + shared, task=own)
    try:
        with nomad.agent(tmp_path / "nomad", "client {\n cpu_total_compute = 4000\n}", client=True) as (address, _):
            theirs = observe(address, jobspec)
    finally:
        end_processes_under(tmp_path)
        unmount_under(tmp_path)
    with Cluster(client=True) as cluster:
        assert observe(cluster.server.address, jobspec) == theirs
