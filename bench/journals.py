"""What etcd costs, beside SQLite: `python -m bench.scale etcd`."""

import shutil
from collections.abc import Callable

from bench.rig import Json, Rig, job, node, server, stateful_jobs

NODES = 5000
PORT = [{"Mode": "host", "DynamicPorts": [{"Label": "http"}]}]
RACKS = [{"Attribute": "${meta.rack}", "Weight": 50}]
WORKLOADS: dict[str, Callable[[Rig], list[Json]]] = {
    "bulk": lambda _: [job(f"bulk-{n}", 1000, Networks=PORT) for n in range(20)],
    "batch": lambda _: [job(f"batch-{n}", 1000, kind="batch") for n in range(30)],
    "spread": lambda _: [job(f"spread-{n}", 100, Spreads=RACKS) for n in range(20)],
    "small": lambda _: [job(f"small-{n}", 1) for n in range(2000)],
    "stateful": lambda rig: stateful_jobs(rig, 2000),
    "system": lambda _: [job(f"system-{n}", 1, kind="system") for n in range(2)],
}


def rate(workload: str, etcd_members: int) -> float:
    """Allocations placed and durable, per second."""
    with server(etcd_members=etcd_members) as rig:
        rig.register([node(n) for n in range(NODES)])
        jobs = WORKLOADS[workload](rig)
        took_s = rig.submit(jobs)
        wanted = sum(NODES if spec["Type"] == "system" else spec["TaskGroups"][0]["Count"] for spec in jobs)
        rig.check(jobs, "Starting", wanted)
        return wanted / took_s


def etcd() -> None:
    """Placement on three etcd members, as a ratio to SQLite."""
    if shutil.which("etcd") is None:
        print("  not run: it needs etcd, from the package etcd-server")
        return
    for workload in WORKLOADS:
        alone, shared = rate(workload, 0), rate(workload, 3)
        print(f"  {workload}: {shared:,.0f}/s on etcd, {alone:,.0f}/s on SQLite ({shared / alone:.2f})", flush=True)
