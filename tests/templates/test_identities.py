import http.client
import os
import socket

import jwt

from tests.support import needs
from tests.support.cluster import Cluster, job_text, until
from tests.templates.rig import await_file, await_message, folder, put, started, state, template


def claims_of(cluster, token, audience):
    keys = jwt.PyJWKSet.from_dict(cluster.get("/.well-known/jwks.json"))
    key = keys[jwt.get_unverified_header(token)["kid"]]
    return jwt.decode(token, key, ["RS256"], audience=audience, issuer="https://steppe.test", leeway=600)


def ask(secrets, path, token=None):
    """A request through the task API."""
    connection, where = http.client.HTTPConnection("localhost"), os.open(secrets, os.O_PATH)
    connection.sock = socket.socket(socket.AF_UNIX)
    try:
        connection.sock.settimeout(60)
        connection.sock.connect(f"/proc/self/fd/{where}/api.sock")
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()
    finally:
        connection.close()
        os.close(where)


def test_a_task_that_uses_none_of_this_gets_nothing_and_costs_no_key():
    with Cluster(client=True) as cluster:
        alloc = started(cluster, "plain", job_text("plain"))
        assert list((folder(cluster, alloc) / "secrets").iterdir()) == []
        assert not (cluster.server.data_dir / "keys").exists()
        assert cluster.request("GET", "/.well-known/openid-configuration").status == 404


def test_an_identity_verifies_against_the_published_keys_and_is_renewed(cluster):
    block = """identity {
      name = "cloud"
      aud = ["cloud.test"]
      file = true
      ttl = "2s"
      change_mode = "signal"
      change_signal = "SIGCONT"
      extra_claims = { where = "$${node.datacenter}/$${task.name}" }
    }"""
    alloc = started(cluster, "renewed", job_text("renewed", task=block))
    file = folder(cluster, alloc) / "secrets/nomad_cloud.jwt"
    first = file.read_text()
    claims = claims_of(cluster, first, "cloud.test")
    assert claims["sub"] == "global:default:renewed:g:t:cloud" and claims["exp"] - claims["iat"] == 2
    assert (claims["nomad_allocation_id"], claims["extra_claims"]) == (alloc["ID"], {"where": "dc1/t"})
    assert cluster.get("/.well-known/openid-configuration")["jwks_uri"] == "https://steppe.test/.well-known/jwks.json"
    until("a new token", lambda: file.read_text() != first)
    await_message(cluster, alloc, "SIGCONT")
    assert "another audience" in ask(file.parent, "/v1/jobs", file.read_text())[1]
    assert state(cluster, alloc)["Restarts"] == 0
    cluster.stop_job("renewed")


def test_the_task_api_takes_only_the_token_of_a_live_allocation(cluster):
    put(cluster, "nomad/jobs/first", v="mine")
    block, script = (
        "identity {\n env = true\n file = true\n}",
        "echo -n $NOMAD_TOKEN > $NOMAD_TASK_DIR/out; exec sleep 600",
    )
    first, second = (started(cluster, name, job_text(name, script, task=block)) for name in ("first", "second"))
    secrets, token = folder(cluster, second) / "secrets", (folder(cluster, first) / "secrets/nomad_token").read_text()
    until("the token in the environment", lambda: (folder(cluster, first) / "local/out").read_text() == token)
    assert claims_of(cluster, token, "nomadproject.io")["nomad_job_id"] == "first"
    status, body = ask(secrets, "/v1/var/nomad/jobs/first", token)
    assert status == 200 and "mine" in body
    head, _, signature = token.split(".")
    other_claims = (secrets / "nomad_token").read_text().split(".")[1]
    wrong = (None, "made-up", "a.b.c", f"{head}.{other_claims}.{signature}")
    assert [ask(secrets, "/v1/jobs", each)[0] for each in wrong] == [401, 403, 403, 403]
    cluster.put("operator/keyring/rotate?full=true")
    assert ask(secrets, "/v1/jobs", token)[0] == 200
    key_id = jwt.get_unverified_header(token)["kid"]
    assert "running tasks may hold identities" in cluster.request("DELETE", f"operator/keyring/key/{key_id}").text
    cluster.stop_job("first")
    assert "has ended" in ask(secrets, "/v1/jobs", token)[1]


def test_an_isolated_task_reads_its_token_and_private_files_as_its_own_user(cluster):
    needs.root()
    needs.program("runc", "runc")
    blocks = "identity {\n file = true\n}\n" + template('{{ env "NOMAD_TASK_DIR" }}', "secrets/a", 'perms = "600"')
    blocks += template("shared", "${NOMAD_ALLOC_DIR}/b")
    script = "cd /secrets; [ -w api.sock ] && echo $(id -un) $(cat a /alloc/b) $(head -c 2 nomad_token) > /local/out"
    alloc = started(
        cluster, "boxed", job_text("boxed", f"{script}; sleep 600", task=blocks).replace("raw_exec", "exec")
    )
    await_file(cluster, alloc, "nobody /localshared ey\n")
    cluster.stop_job("boxed")
