"""Secrets that were planted, used and misused turn up nowhere."""

import base64

import pytest

from tests.security.guarded import as_token, guarded_cluster, new_token
from tests.support.cluster import job_text, until
from tests.volumes import rig

VERBOSE = 'log_level = "trace"\n'
SETTINGS = VERBOSE + "audit {\n enabled = true\n}"
PLANTED = "planted-8c1f2a77d0e94b35"


def use_tokens_and_variables(cluster):
    token = new_token(cluster, 'namespace "*" { policy = "read" }')
    secret = token["SecretID"]
    for agent in (cluster.server, cluster.clients["n1"]):
        assert agent.request("GET", "acl/token/self", headers=as_token(secret)).status == 200
        assert agent.request("GET", "agent/self", headers=as_token(secret)).status == 403
        assert agent.request("GET", f"jobs?token={secret}", headers=as_token(PLANTED)).status == 403
    assert cluster.request("GET", f"acl/token/{secret}").status == 404
    cluster.put(f"acl/token/{token['AccessorID']}", token | {"Name": "renamed"})
    cluster.delete(f"acl/token/{token['AccessorID']}")
    cluster.put("var/nomad/jobs/web", {"Items": {"password": PLANTED}})
    assert cluster.request("PUT", "var/nomad/jobs/web?cas=1", {"Items": {"password": PLANTED}}).status == 409
    assert cluster.request("PUT", "jobs/parse", {"JobHCL": f'password = "{PLANTED}" {{'}).status == 400
    data = "P={{ with nomadVar `nomad/jobs/web` }}{{ .password }}{{ end }}"
    template = f'template {{\n destination = "secrets/env"\n env = true\n data = "{data}"\n}}'
    cluster.run(job_text("web", 'echo "$P" | wc -c; exec sleep 600', task=template))
    alloc = cluster.running("web")[0]["ID"]
    until("the task to have the secret", lambda: cluster.logs(alloc).strip() == str(len(PLANTED) + 1))
    return cluster.root, secret, PLANTED


def use_a_volume(cluster):
    rig.need_loop_devices()
    cluster.run(rig.plugin_job(cluster.home / "pool"))
    rig.await_plugin(cluster.api, 1)
    rig.create(cluster.api, "data", Secrets={"password": PLANTED})
    assert PLANTED not in cluster.request("GET", "volume/csi/data").text
    cluster.api("DELETE", "volume/csi/data/delete", headers={"X-Nomad-CSI-Secrets": f"password={PLANTED}"})
    return (PLANTED,)


@pytest.mark.parametrize("use", [use_tokens_and_variables, pytest.param(use_a_volume, marks=pytest.mark.slow)])
def test_a_secret_is_in_no_log_event_audit_line_or_file_of_the_server(use):
    with guarded_cluster(SETTINGS, server="event_buffer_size = 1000") as cluster:
        client = cluster.add_client("n1", settings=SETTINGS)
        secrets = use(cluster)
        cluster.put("node/pools", {"Name": "the-end"})
        with cluster.server.open("event/stream?index=1&namespace=*") as stream:
            events = b"".join(iter(lambda: line if b"the-end" not in (line := stream.readline()) else b"", b""))
        files = [*cluster.server.home.rglob("*"), client.home / "log", *(client.data_dir / "audit").iterdir()]
        places = {"events": events} | {file: file.read_bytes() for file in files if file.is_file()}
        assert b"ACLTokenUpserted" in events
        assert sum(b"the-end" in content for content in places.values()) >= 1  # So plain text would be found.
        for place, content in places.items():
            for secret in map(str.encode, secrets):
                assert secret not in content and base64.b64encode(secret)[:-4] not in content, place
