"""Three etcd members, three servers and three clients, each in a network namespace, on a bridge in a private one."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support import needs, netns
from tests.support.cluster import Agent, _client_role, end_processes_under, unmount_under, until
from tests.support.etcd import EtcdCluster, Member

SUBNET = "10.77.0"
# No fault lasts long enough for a node to count as down, however loaded the machine is.
HEARTBEATS = 'min_heartbeat_ttl = "2s"\nheartbeat_grace = "5m"\n'


def _run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, text=True, **options)


class Machine:
    """A network namespace with one address. It lasts as long as its holder's input is open."""

    def __init__(self, number):
        self.ip = f"{SUBNET}.{number}"
        ip, unshare = needs.program("ip", "iproute2"), needs.program("unshare", "util-linux")
        self._holder = subprocess.Popen([unshare, "--net", "cat"], stdin=subprocess.PIPE)
        path = f"/proc/{self._holder.pid}/ns/net"
        until("a namespace", lambda: os.readlink(path) != os.readlink("/proc/thread-self/ns/net"))
        self.wrapper = [needs.program("nsenter", "util-linux"), f"--net={path}"]
        _run(ip, "link", "add", f"v{number}", "type", "veth", "peer", "name", "eth0", "netns", self._holder.pid)
        _run(ip, "link", "set", f"v{number}", "master", "hub", "up")
        inside = f"addr add {self.ip}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
        _run(*self.wrapper, ip, "-batch", "-", input=inside)

    def cut_off_from(self, machines):
        rules = "flush ruleset\n"
        if others := ", ".join(machine.ip for machine in machines):
            rules += f"""table ip cut {{
              chain in {{ type filter hook input priority 0; ip saddr {{ {others} }} drop; }}
              chain out {{ type filter hook output priority 0; ip daddr {{ {others} }} drop; }}
            }}\n"""
        _run(*self.wrapper, needs.program("nft", "nftables"), "-f", "-", input=rules)

    def close(self):
        self._holder.kill()
        self._holder.wait()


class RemoteAgent(Agent):
    def __init__(self, home, machine, role):
        super().__init__(home, f'bind_addr = "{machine.ip}"\n{role}')
        self.machine, self.address = machine, f"http://{machine.ip}:{self.http}"
        self.rpc_address = f"{machine.ip}:{self.rpc}"

    @property
    def command(self):
        return [*self.machine.wrapper, *super().command]

    def start(self, *flags, wait=False):
        return super().start(*flags, wait=wait)

    def healthy(self):
        return self.request("GET", "agent/health").status == 200


@dataclass
class World:
    home: Path
    machines: dict  # By the name of the process.
    etcd: list
    servers: list
    clients: list

    @property
    def processes(self):
        return [*self.etcd, *self.servers, *self.clients]


@contextlib.contextmanager
def world():
    """If anything fails, the logs are kept."""
    with netns.private(), contextlib.ExitStack() as stack:
        home = Path(tempfile.mkdtemp(prefix="steppe-chaos-"))
        home.chmod(0o711)
        stack.push(lambda failure, *_: _clean_up(home, keep=failure is not None))
        bridge = f"link add hub type bridge\naddr add {SUBNET}.1/24 dev hub\nlink set hub up\n"
        _run(needs.program("ip", "iproute2"), "-batch", "-", input=bridge)
        names = [f"{kind}{number}" for kind in ("etcd", "server", "client") for number in (1, 2, 3)]
        on = {name: stack.enter_context(contextlib.closing(Machine(10 + n))) for n, name in enumerate(names)}
        etcd = EtcdCluster([Member(home / name, on[name].ip, wrapper=on[name].wrapper) for name in names[:3]])
        stack.enter_context(etcd)
        role = f"server {{\n enabled = true\n{HEARTBEATS}{etcd.settings('/chaos', home / 'root.key')}}}\n"
        servers = [RemoteAgent(home / name, on[name], role) for name in names[3:6]]
        clients = [
            RemoteAgent(home / name, on[name], _client_role(f'servers = ["{server.rpc_address}"]'))
            for name, server in zip(names[6:], servers, strict=True)
        ]
        for agent in (*servers, *clients):
            stack.callback(agent.start().stop, signal.SIGKILL)
        for agent in (*servers, *clients):
            agent.wait_until_healthy()
        yield World(home, on, etcd.members, servers, clients)


def _clean_up(home, keep):
    end_processes_under(home)
    unmount_under(home)
    if keep:
        print(f"The logs are in {home}")
    else:
        shutil.rmtree(home, ignore_errors=True)
