"""What the agent serves for the UI, without a browser."""

import re

import pytest

from steppe.api.routes.ui import FOLDER
from tests.support.cluster import Cluster, job_text

OWN_SCRIPTS = [path for path in FOLDER.rglob("*.js") if "vendor" not in path.parts]


@pytest.fixture(scope="module")
def cluster():
    with Cluster(settings="ui {\n enabled = false\n}") as cluster:
        cluster.add_client("n1", client='meta {\n zone = "north"\n}\nreserved {\n memory = 96\n}')
        yield cluster


def test_each_agent_decides_for_itself_whether_it_serves_the_ui(cluster):
    for path in ("/", "/ui", "/ui/", "/ui/jobs/a%2Fb@default", "/ui/assets/main.js", "/ui/assets/settings.json"):
        assert cluster.clients["n1"].request("GET", path).status == 200, path
        refusal = cluster.request("GET", path)
        assert (refusal.status, "turned off" in refusal.text) == (404, True), path


def test_a_page_may_run_only_the_agents_own_files(cluster):
    policy = cluster.clients["n1"].request("GET", "/").headers["Content-Security-Policy"]
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert "unsafe" not in policy


@pytest.mark.parametrize("name", ["nothing.js", "..%2Fversion.py", "lib", "%00"])
def test_only_the_uis_own_files_are_served(cluster, name):
    assert cluster.clients["n1"].request("GET", f"/ui/assets/{name}").status == 404


def test_no_script_turns_text_into_markup_or_code():
    sinks = re.compile(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|DOMParser|srcdoc|\beval\(")
    assert OWN_SCRIPTS and [path.name for path in OWN_SCRIPTS if sinks.search(path.read_text())] == []


def test_overviews_count_what_is_live_and_wake_when_it_changes(cluster):
    cluster.run(job_text("web", count=3, memory=1500))
    cluster.running("web", 2)
    assert cluster.get("overview/job/web")["Replicas"] == {"g": {"queued": 1, "running": 2}}
    before = cluster.request("GET", "overview/nodes")
    (node,) = before.json()
    assert (node["Zone"], node["Allocations"], node["MemoryMB"]) == ("north", 2, [3000, 4000])
    cluster.stop_job("web")
    (node,) = cluster.get(f"overview/nodes?index={before.headers['X-Nomad-Index']}")
    assert (node["Allocations"], node["MemoryMB"]) == (0, [0, 4000])
    assert not any(cluster.get("overview/job/web")["Replicas"]["g"].values())
