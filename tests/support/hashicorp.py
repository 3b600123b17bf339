"""Real Consul and Vault on loopback. Neither checks for updates."""

import json
import os
import re
import shutil
import signal
import subprocess
import urllib.request

import pytest

from tests.support import needs
from tests.support.cluster import free_port, until

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    path = shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), str(needs.ROOT / ".tools" / "bin")]))
    if path is None:
        pytest.skip(f"needs {name}, on PATH or in .tools/bin")
    return path


class _Server:
    headers = {}

    def __init__(self, home, more=None):
        """`more` adds to its settings."""
        self.home, self.port, self.more = home, free_port(), more or {}
        self.address = f"http://127.0.0.1:{self.port}"
        home.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        env = {"HOME": str(self.home), "PATH": os.environ.get("PATH", ""), "CHECKPOINT_DISABLE": "1"}
        with open(self.home / "log", "ab") as log:
            self.process = subprocess.Popen(self.command(), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)
        try:
            until(f"{type(self).__name__} to start", lambda: self.process.poll() is not None or self.ready())
            assert self.process.poll() is None, (self.home / "log").read_text()
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def call(self, method, path, body=None):
        """`body` is sent as JSON unless it is bytes."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.address}/v1/{path}", data, self.headers, method=method)
        with _OPENER.open(request, timeout=60) as reply:
            return json.loads(reply.read() or "null")


class Consul(_Server):
    """Keeps nothing over a restart."""

    @property
    def headers(self):
        return {"X-Consul-Token": "root"} if "acl" in self.more else {}

    def command(self):
        ports = {"http": self.port, "server": free_port(), "serf_lan": free_port()}
        settings = {
            "bind_addr": "127.0.0.1",
            "node_name": "consul-node",
            "disable_update_check": True,
            "connect": {"enabled": False},
            "log_level": "warn",
            "ports": ports | dict.fromkeys(("dns", "grpc", "serf_wan"), -1),
        }
        if self._version() >= (1, 14):
            settings["ports"]["grpc_tls"] = -1
        settings |= self.more | {"ports": settings["ports"] | self.more.get("ports", {})}
        (self.home / "consul.json").write_text(json.dumps(settings))
        return [program("consul"), "agent", "-dev", "-config-file", self.home / "consul.json"]

    def _version(self):
        command, env = [program("consul"), "version"], {"CHECKPOINT_DISABLE": "1"}
        found = re.search(r"v(\d+)\.(\d+)", subprocess.run(command, capture_output=True, text=True, env=env).stdout)
        return int(found[1]), int(found[2])

    def ready(self):
        return self.call("GET", "catalog/service/consul")

    @property
    def settings(self):
        return f'consul {{\n address = "127.0.0.1:{self.port}"\n}}\n'


class Vault(_Server):
    """In development mode: unsealed, with a KV version 2 engine at secret/."""

    headers = {"X-Vault-Token": "root"}

    def command(self):
        listen = f"-dev-listen-address=127.0.0.1:{self.port}"
        (self.home / "vault.json").write_text(json.dumps(self.more))
        flags = ["-dev-root-token-id=root", "-dev-no-store-token", listen, f"-config={self.home}/vault.json"]
        return [program("vault"), "server", "-dev", *flags]

    def ready(self):
        return self.call("GET", "secret/config")

    @property
    def settings(self):
        return f'vault {{\n enabled = true\n address = "{self.address}"\n}}\n'

    def unseal(self):
        key = re.search(r"Unseal Key: (\S+)", (self.home / "log").read_text())[1]
        self.call("PUT", "sys/unseal", {"key": key})
        until("Vault to be unsealed", self.ready)

    def trust(self, cluster_address, policy, **role):
        """Lets the cluster's tasks log in, with a policy of this text."""
        self.call("PUT", "sys/policies/acl/tasks", {"policy": policy})
        self.call("POST", "sys/auth/jwt-nomad", {"type": "jwt"})
        jwks = {"jwks_url": f"{cluster_address}/.well-known/jwks.json", "default_role": "tasks"}
        self.call("POST", "auth/jwt-nomad/config", jwks)
        usual = {"role_type": "jwt", "bound_audiences": ["vault.io"], "user_claim": "nomad_job_id"}
        self.call("POST", "auth/jwt-nomad/role/tasks", usual | {"token_policies": ["tasks"], **role})
