"""Services, checks and templates of tasks that have a root and a network of their own."""

import json
import shutil
import subprocess
import tempfile
import urllib.request
import uuid
from pathlib import Path

import pytest

from tests.services.parts import QUICK, check, service
from tests.support import docker, needs, netns
from tests.support.cluster import Cluster, until
from tests.templates.rig import await_file, await_message, put, template

pytestmark = pytest.mark.slow
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
SUBNET = "172.28.0."
BRIDGE = 'network {\n mode = "bridge"\n port "http" {\n to = 8080\n}\n}\n'
SERVE = "echo hello > /local/index.html; exec httpd -f -p 8080 -h /local"


@pytest.fixture(scope="module")
def home():
    """A shared mount, so that the engine, in its own mount namespace, sees tasks' secrets as a host's would."""
    needs.root()
    with tempfile.TemporaryDirectory(prefix="steppe-test-") as folder:
        Path(folder).chmod(0o711)
        subprocess.run(["mount", "--bind", "--make-shared", folder, folder], check=True)
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="module")
def engine(home):
    with docker.engine() as started:
        yield started


@pytest.fixture(scope="module")
def cluster(engine, home):
    needs.program("runc", "runc")
    bridge = f"t{uuid.uuid4().hex[:8]}"
    client = f'bridge_network_name = "{bridge}"\n bridge_network_subnet = "{SUBNET}0/24"\n'
    client += 'chroot_env {\n "/bin/busybox" = "/bin/busybox"\n}'
    plugin = f'plugin "docker" {{\n config {{\n endpoint = "{engine.endpoint}"\n}}\n}}'
    try:
        with netns.entered(engine.namespace), Cluster(home) as running:
            running.add_client("n1", client=client, settings=plugin)
            yield running
    finally:
        shutil.rmtree(Path("/var/run/cni", bridge), ignore_errors=True)


@pytest.fixture
def run(cluster, request):
    def start(driver, script, *, group="", task="", config=""):
        name = f"j{len(cluster.get('jobs'))}"
        config += f'\n image = "{docker.IMAGE}"' if driver == "docker" else ""
        body = f'driver = "{driver}"\n kill_timeout = "100ms"\n config {{\n {shell(script)}\n {config}\n}}\n{task}'
        request.addfinalizer(lambda: cluster.stop_job(name))
        cluster.run(f'job "{name}" {{\n group "g" {{\n {QUICK}{group}\n task "t" {{\n{body}\n}}\n}}\n}}')
        return cluster.running(name)[0]

    return start


def shell(script):
    return f'command = "/bin/busybox"\n args = {json.dumps(["sh", "-c", script])}'


def healthy_services(cluster, alloc):
    """Each one's address and port, by name. Each is known to lead to the task."""
    until("the deployment", lambda: cluster.get(f"job/{alloc['JobID']}/deployment")["Status"] == "successful")
    found = {
        each["ServiceName"]: (each["Address"], each["Port"])
        for each in cluster.get(f"allocation/{alloc['ID']}/services")
    }
    for address, port in found.values():
        assert OPENER.open(f"http://{address}:{port}", timeout=60).read() == b"hello\n"
    return found


def in_modes(*modes):
    checks = {mode: check() if mode == "auto" else check(f'address_mode = "{mode}"') for mode in modes}
    return "".join(service(f'address_mode = "{mode}"', checks[mode], name=mode) for mode in modes)


def host_endpoint(cluster, alloc):
    (port,) = cluster.get(f"allocation/{alloc['ID']}")["AllocatedResources"]["Shared"]["Ports"]
    return port["HostIP"], port["Value"]


@pytest.mark.parametrize(("driver", "user"), [("docker", 0), ("exec", 65534)])
def test_scripts_run_inside_the_task_and_files_have_their_owners(cluster, run, driver, user):
    put(cluster, driver, v="1")
    script = shell("echo $(cat ${NOMAD_SECRETS_DIR}/v) $WORD $(id -u) >> /local/out")
    text = f'{{{{ with nomadVar "{driver}" }}}}{{{{ .v }}}}{{{{ end }}}}'
    blocks = template(
        text, "secrets/v", f'perms = "600"\n change_mode = "script"\n change_script {{\n{script}\n timeout = "1m"\n}}'
    )
    blocks += template("x", "/local/given", "uid = 1234\n gid = 4321") + 'env {\n WORD = "word"\n}\n'
    probe = shell("stat -c %u:%g /local/given /secrets/v; exit $(($(cat /secrets/v) - 1))")
    alloc = run(
        driver,
        "exec sleep 600",
        group='network {\n port "http" {}\n}',
        task=blocks + service(check(probe, kind="script")),
    )

    def verdict():
        return [
            (each["Status"], each["Output"]) for each in cluster.get(f"client/allocation/{alloc['ID']}/checks").values()
        ]

    owners = f"1234:4321\n{user}:{user}\n"
    until("the check to pass", lambda: verdict() == [("success", owners)])
    put(cluster, driver, v="3")
    await_message(cluster, alloc, "successfully ran script")
    await_file(cluster, alloc, f"3 word {user}\n")
    until("the check to fail", lambda: verdict() == [("failure", owners)])


@pytest.mark.parametrize("driver", ["docker", "exec"])
def test_a_script_that_outlasts_its_timeout_is_ended(cluster, run, driver):
    slow = check(shell("echo $$ >> /local/pids; exec sleep 601"), kind="script").replace('"20s"', '"2s"')
    alloc = run(driver, "exec sleep 600", group='network {\n port "http" {}\n}', task=service(slow))
    pids = cluster.clients["n1"].data_dir / "alloc" / alloc["ID"] / "t/local/pids"
    until("a third try", lambda: len(pids.read_text().split()) >= 3)
    listed = cluster.cli("alloc", "exec", "-i=false", "-t=false", alloc["ID"], "/bin/busybox", "ps").stdout
    assert "sleep 600" in listed and listed.count("sleep 601") <= 1


@pytest.mark.parametrize("driver", ["docker", "exec"])
def test_address_modes_in_a_bridge_group(cluster, run, driver):
    inner = service('address_mode = "alloc"', check('address_mode = "alloc"', kind="tcp"), name="number", port="8080")
    own = service(check(), name="own")
    alloc = run(driver, SERVE, group=BRIDGE + in_modes("auto", "host", "alloc") + inner, task=own)
    found, host = healthy_services(cluster, alloc), host_endpoint(cluster, alloc)
    inside = (cluster.get(f"allocation/{alloc['ID']}")["NetworkStatus"]["Address"], 8080)
    assert inside[0].startswith(SUBNET)
    assert found == {"auto": host, "host": host, "own": host, "alloc": inside, "number": inside}


@pytest.mark.parametrize("network", ["bridge", "made-by-hand"])
def test_address_modes_in_dockers_own_networks(cluster, engine, run, network):
    if network != "bridge":
        engine.call("POST", "/networks/create", {"Name": network})
    config = f'ports = ["http"]\n network_mode = "{network}"'
    group = BRIDGE.replace('mode = "bridge"', "")
    alloc = run("docker", SERVE, group=group, task=in_modes("auto", "host", "driver"), config=config)
    found, host = healthy_services(cluster, alloc), host_endpoint(cluster, alloc)
    (container,) = (each for each in engine.containers() if alloc["ID"] in each["Names"][0])
    inside = (container["NetworkSettings"]["Networks"][network]["IPAddress"], 8080)
    assert found == {"auto": host if network == "bridge" else inside, "host": host, "driver": inside}
