"""Starts a server and three clients, and shows each replica of a job return to its own data. It needs no root."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

STEPPE = str(Path(sys.executable).with_name("steppe"))
JOB = os.path.relpath(Path(__file__).with_name("ledger.nomad.hcl"))
CLIENTS = ("north", "east", "west")
VOLUME = """
type      = "host"
name      = "ledger"
plugin_id = "mkdir"
node_id   = "{node_id}"
capability {{
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}}
"""


def steppe(*arguments: str, stdin: str = "") -> str:
    done = subprocess.run([STEPPE, *arguments], input=stdin, capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise RuntimeError(f"steppe {' '.join(arguments)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def show(*arguments: str) -> None:
    print(f"\n$ steppe {' '.join(arguments)}", flush=True)
    print(steppe(*arguments), end="", flush=True)


def get(path: str) -> Any:
    return json.loads(steppe("operator", "api", f"/v1/{path}"))


def wait_for(what: str, check: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with contextlib.suppress(RuntimeError):
            if check():
                return
        time.sleep(0.2)
    raise RuntimeError(f"gave up waiting for {what}")


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as probes:
        return [probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def agent(home: Path, name: str, settings: dict[str, Any]) -> Iterator[None]:
    file = home / f"{name}.json"
    file.write_text(json.dumps({"name": name, "data_dir": str(home / name), "bind_addr": "127.0.0.1", **settings}))
    with open(home / f"{name}.log", "wb") as log:
        # In a session of its own, so that Ctrl-C reaches only this script, which stops the job first.
        process = subprocess.Popen([STEPPE, "agent", "-config", file], stdout=log, stderr=log, start_new_session=True)
    try:
        yield
    finally:
        if process.poll() is not None:
            print((home / f"{name}.log").read_text(), file=sys.stderr)
        process.terminate()
        process.wait()


@contextlib.contextmanager
def cluster(home: Path) -> Iterator[None]:
    http, rpc, *others = free_ports(2 + len(CLIENTS))
    for name in [name for name in os.environ if name.startswith("NOMAD_")]:
        del os.environ[name]
    os.environ["NOMAD_ADDR"] = f"http://127.0.0.1:{http}"
    with contextlib.ExitStack() as agents:
        agents.enter_context(agent(home, "server", {"ports": {"http": http, "rpc": rpc}, "server": {"enabled": True}}))
        for name, port in zip(CLIENTS, others, strict=True):
            client = {"enabled": True, "servers": [f"127.0.0.1:{rpc}"], "options": {"driver.allowlist": "raw_exec"}}
            raw_exec = {"raw_exec": {"config": {"enabled": True}}}
            agents.enter_context(agent(home, name, {"ports": {"http": port}, "client": client, "plugin": raw_exec}))
        wait_for("three nodes", lambda: [node["Status"] for node in get("nodes")] == ["ready"] * len(CLIENTS))
        agents.callback(stop_everything)  # Tasks outlive their agents.
        yield


def stop_everything() -> None:
    for job in get("jobs?namespace=*"):
        steppe("job", "stop", "-detach", "-yes", f"-namespace={job['Namespace']}", job["ID"])
    unfinished = {"pending", "running"}
    wait_for("the tasks to stop", lambda: not unfinished & {a["ClientStatus"] for a in get("allocations?namespace=*")})


def ledgers() -> dict[str, list[str]]:
    running = [alloc for alloc in get("job/ledger/allocations") if alloc["ClientStatus"] == "running"]
    return {a["Name"]: steppe("alloc", "logs", a["ID"]).splitlines() for a in sorted(running, key=lambda a: a["Name"])}


def tour() -> None:
    for node in get("nodes"):
        steppe("volume", "create", "-", stdin=VOLUME.format(node_id=node["ID"]))
    show("node", "status")
    show("volume", "status", "-type=host")
    show("job", "run", JOB)
    first = ledgers()
    show("volume", "claim", "list")
    print("\nStopping the job, and running it again.", flush=True)
    stop_everything()
    steppe("job", "run", JOB)
    second = ledgers()
    for name, lines in second.items():
        print(f"\n{name} finds in its volume:", *lines, sep="\n  ")
    if len(second) != 2 or any(len(lines) != 2 or lines[:1] != first[name] for name, lines in second.items()):
        raise RuntimeError("a replica is not on its own data")
    print("\nEach replica is back on its own data.")


def linger() -> None:
    address = os.environ["NOMAD_ADDR"]
    print(f"""
The cluster is still up. In another terminal, try:

  export NOMAD_ADDR={address} PATH={Path(STEPPE).parent}:$PATH
  steppe job status ledger
  steppe node drain -enable -yes NODE_ID   # a replica will wait for its data, and not start afresh
  steppe job why ledger

The web UI is at {address}/ui. Press Ctrl-C to stop everything.""")
    signal.pause()


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="steppe-demo-") as home,
        cluster(Path(home)),
    ):
        tour()
        if sys.stdin.isatty() and sys.stdout.isatty():
            linger()


if __name__ == "__main__":
    try:
        main()
    except RuntimeError as error:
        sys.exit(f"The demo failed: {error}")
