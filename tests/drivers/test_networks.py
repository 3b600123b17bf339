import json
import subprocess
from pathlib import Path

import pytest

from steppe.client.drivers.base import Dns, PortMapping, StartError
from steppe.client.network import cni
from steppe.client.network.manager import NetworkRequest, Networks
from tests.drivers.rig import fetch
from tests.support import needs, netns

WEB = PortMapping(label="web", host_ip="127.0.0.1", host_port=20080, to=80)


@pytest.fixture
def driver_name():
    return "exec"


@pytest.fixture
async def networks(rig):
    """Gives the manager that a new agent would have."""
    needs.program("iptables", "iptables")
    if not Path("/usr/lib/cni/bridge").exists():
        pytest.skip("needs the package containernetworking-plugins")

    def manager():
        return Networks(rig.config, rig.home / "network", rig.drivers, str(rig.home / "addresses"))

    with netns.entered(rig.engine.namespace) if rig.engine else netns.private():
        yield manager
        await rig.drivers.sweep(())
        await manager().sweep(())


def traces(rig):
    def output(program, *arguments):
        return subprocess.check_output([needs.program(program, program), *arguments], text=True)

    found = [line for line in output("iptables-save").splitlines() if rig.alloc_id in line or "172.26.64.2" in line]
    found += [line for line in Path("/proc/self/mounts").read_text().splitlines() if str(rig.home) in line]
    found += [path.name for path in rig.home.glob("addresses/*/172.*")]
    return found + output("ip", "-o", "link", "show", "type", "veth").splitlines()


async def test_a_bridge_is_shared_mapped_and_removed(rig, networks):
    assert (await networks().fingerprint()).modes == ("bridge", "none")
    dns = Dns(servers=("127.0.0.9",), searches=("inside",))
    request = NetworkRequest(alloc_id=rig.alloc_id, mode="bridge", ports=(WEB,), hostname="group", dns=dns)
    network = await networks().setup(request)
    assert (network.address, network.interface) == ("172.26.64.2", "eth0")
    await rig.start("hostname > /local/name; cat /etc/hosts >> /local/name; exec httpd -f -h /local", network=network)
    page = await fetch("127.0.0.1", 20080, "/name")
    assert page.startswith("group\n")
    assert page.endswith("172.26.64.2 group\n")
    script = "busybox wget -qO- http://127.0.0.1/name; cat /etc/resolv.conf"
    assert f"{page}nameserver 127.0.0.9\nsearch inside\n" in await rig.run(script, driver="raw_exec", network=network)

    assert await networks().setup(request) == network
    await networks().sweep({rig.alloc_id})
    assert await fetch("127.0.0.1", 20080, "/name") == page
    assert traces(rig)
    await rig.drivers.sweep(())
    for _ in range(2):
        await networks().teardown(rig.alloc_id)
    assert traces(rig) == []


@pytest.mark.slow
@pytest.mark.parametrize("driver_name", ["docker"])
async def test_docker_and_exec_share_a_bridge(rig, networks):
    request = NetworkRequest(alloc_id=rig.alloc_id, mode="bridge", ports=(WEB,), drivers=("docker", "exec"))
    network = await networks().setup(request)
    script = """echo {0} > /local/name; httpd -p {1} -h /local
        until wget -qO- http://localhost:{2}/name; do sleep 0.05; done; exec sleep 600"""
    await rig.start(script.format("docker", 80, 81), task="d", network=network, ports=(WEB,), config={"ports": ["web"]})
    await rig.start(
        script.format("exec", 81, 80).replace("localhost", "127.0.0.1"), task="e", driver="exec", network=network
    )
    await rig.printed("exec", task="d")
    await rig.printed("docker", task="e")
    assert await fetch("127.0.0.1", 20080, "/name") == "docker\n"
    await rig.drivers.sweep(())
    await networks().teardown(rig.alloc_id)
    assert (traces(rig), rig.engine.containers()) == ([], [])


async def test_a_crash_during_setup_is_cleaned_up(rig, networks, monkeypatch):
    add = cni.add

    async def add_and_crash(*arguments):
        await add(*arguments)
        raise RuntimeError("crash")

    monkeypatch.setattr(cni, "add", add_and_crash)
    with pytest.raises(RuntimeError):
        await networks().setup(NetworkRequest(alloc_id=rig.alloc_id, mode="bridge", ports=(WEB,)))
    assert traces(rig)
    await networks().sweep(())
    assert traces(rig) == []


async def test_none_has_only_loopback(rig, networks):
    network = await networks().setup(NetworkRequest(alloc_id=rig.alloc_id, mode="none"))
    printed = await rig.run("ip -o -4 address", network=network)
    assert [line.split()[1:4] for line in printed.splitlines()] == [["lo", "inet", "127.0.0.1/8"]]


async def test_a_network_of_the_operators(rig, networks, tmp_path):
    ipam = {"type": "host-local", "subnet": "10.99.0.0/24", "dataDir": str(tmp_path / "leases")}
    plugin = {"type": "ptp", "ipam": ipam, "dns": {"nameservers": ["10.99.0.1"]}}
    (folder := tmp_path / "cni").mkdir()
    (folder / "a.conflist").write_text(json.dumps({"cniVersion": "0.4.0", "name": "own", "plugins": [plugin]}))
    (folder / "b.conf").write_text(json.dumps({"cniVersion": "0.4.0", "name": "odd", "type": "no-such-plugin"}))
    (folder / "c.conf").write_text("[")
    await rig.restart(client={"cni_config_dir": str(folder)})
    assert (await networks().fingerprint()).modes == ("bridge", "cni/own", "none")
    for mode, cause in (("cni/odd", "no-such-plugin"), ("cni/absent", "no file in")):
        with pytest.raises(StartError, match=cause):
            await networks().setup(NetworkRequest(alloc_id=rig.alloc_id, mode=mode))

    network = await networks().setup(
        NetworkRequest(alloc_id=rig.alloc_id, mode="cni/own", cni_args={"IP": "10.99.0.7"})
    )
    assert network.address == "10.99.0.7"
    assert "nameserver 10.99.0.1" in await rig.run("cat /etc/resolv.conf", network=network)
    (folder / "a.conflist").unlink()
    await networks().teardown(rig.alloc_id)
    assert traces(rig) == list(tmp_path.glob("leases/own/10.*")) == []
