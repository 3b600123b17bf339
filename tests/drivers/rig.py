"""One client's drivers, without the rest of the client."""

import asyncio
import contextlib
import http.client
import os
import signal
import time
import uuid
from pathlib import Path

import psutil

from steppe.client.drivers.base import Isolation, Limits, Logs, Stream, TaskLaunch
from steppe.client.drivers.registry import load_drivers
from steppe.specs.agent_config import AgentConfig, ClientConfig
from tests.support import docker, needs


async def until(what, check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := check()):
        assert time.monotonic() < deadline, f"waited {seconds} s for: {what}"
        await asyncio.sleep(0.01)
    return found


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def output_of(session):
    parts = {Stream.STDOUT: b"", Stream.STDERR: b""}
    try:
        while item := await session.read():
            parts[item[0]] += item[1]
        return parts[Stream.STDOUT].decode(), parts[Stream.STDERR].decode(), await session.wait()
    finally:
        await session.close()


class Rig:
    def __init__(self, home, name, engine=None):
        self.home, self.name, self.engine, self.events = home, name, engine, []
        self.alloc_id, self.alloc_dir = str(uuid.uuid4()), home / "alloc-dir"
        self.shared, self.logs = self.alloc_dir / "alloc", self.alloc_dir / "alloc" / "logs"
        self.drivers = None
        self.configure()

    def configure(self, client=None, **settings):
        """Takes effect at the next `restart`."""
        plugins = {"raw_exec": {"enabled": True}}
        if self.engine:
            plugins["docker"] = {"endpoint": self.engine.endpoint}
        plugins[self.name] = plugins.get(self.name, {}) | settings
        client = dict(client or {})
        allowed = "raw_exec,exec,docker" if self.engine else "raw_exec,exec"
        client["options"] = {"driver.allowlist": allowed, **client.get("options", {})}
        if self.name == "exec" or self.engine:
            client.setdefault("chroot_env", {needs.program("busybox", "busybox-static"): "/bin/busybox"})
        self.config = AgentConfig(plugins=plugins, client=ClientConfig(**client))

    async def restart(self, **settings):
        """As a new agent would find things."""
        if settings:
            self.configure(**settings)
        if self.drivers:
            await self.drivers.close()
        self.drivers = load_drivers(self.config, self.home / "drivers")
        await self.drivers.open()

    async def close(self):
        await self.drivers.sweep(())
        await self.drivers.close()

    @property
    def driver(self):
        return self.drivers.get(self.name)

    @property
    def shell(self):
        return ("/bin/sh",) if self.name == "raw_exec" else ("/bin/busybox", "sh")

    def launch(self, script, task="t", config=None, driver=None, **fields):
        """The script finds the shared folder in $SHARED."""
        name, task_dir = driver or self.name, self.alloc_dir / task
        for folder in (self.shared, self.logs, task_dir, task_dir / "local", task_dir / "secrets"):
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o777)
        command, *args = ("/bin/sh",) if name == "raw_exec" else ("/bin/busybox", "sh")
        base = {"command": command, "args": [*args, "-c", script]}
        if name == "docker":
            base["image"] = docker.IMAGE
        sees_host = self.drivers.get(name).isolation is Isolation.NONE
        env = {"PATH": "/usr/bin:/bin", "SHARED": str(self.shared) if sees_host else "/alloc"}
        defaults = {"id": str(uuid.uuid4()), "logs": Logs(folder=str(self.logs)), "limits": Limits(memory_mb=64)}
        return TaskLaunch(
            alloc_id=self.alloc_id,
            task_name=task,
            config=base | (config or {}),
            env=env | fields.pop("env", {}),
            task_dir=str(task_dir),
            shared_dir=str(self.shared),
            secrets_dir=str(task_dir / "secrets"),
            **defaults | fields,
        )

    def progress(self, text, details):
        self.events.append(text)

    async def start(self, script, driver=None, **fields):
        launch = self.launch(script, driver=driver, **fields)
        return await self.drivers.get(driver or self.name).start(launch, self.progress)

    async def run(self, script, **fields):
        """Runs a script that must succeed, and gives what it printed."""
        handle = await self.start(script, task=(task := fields.pop("task", uuid.uuid4().hex[:8])), **fields)
        result = await self.drivers.get(handle.driver).wait(handle)
        assert result.successful, (result, self.log("stderr", task))
        return self.log("stdout", task)

    def log_files(self, stream="stdout", task="t"):
        return sorted(self.logs.glob(f"{task}.{stream}.*"), key=lambda path: int(path.suffix[1:]))

    def log(self, stream="stdout", task="t"):
        return "".join(path.read_text() for path in self.log_files(stream, task))

    async def printed(self, text, task="t"):
        await until(f"{text!r} in the log of {task}", lambda: text in self.log(task=task))

    def release(self, name="go"):
        (self.shared / name).touch()

    def supervisor_pid(self):
        return int(Path(self.home, "drivers/supervisor/lock").read_text())

    async def kill_supervisor(self):
        os.kill(pid := self.supervisor_pid(), signal.SIGKILL)
        await until("the supervisor's end", lambda: not alive(pid))


def awaiting(name="go"):
    """Shell that waits for `Rig.release`."""
    return f"until [ -e $SHARED/{name} ]; do sleep 0.02; done"


async def fetch(host, port, path):
    """The body of a page, once a server gives one."""

    def ask():
        connection = http.client.HTTPConnection(host, port, timeout=5)
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
            connection.request("GET", path)
            return connection.getresponse().read().decode()
        return None

    return await until(f"a page from {host}:{port}", ask)
