"""Many templates on one variable: the queries that each client holds, and the time to render them all again.

Run it from the repository's root: python -m bench.templates
"""

import argparse
import statistics
import time
from pathlib import Path

import psutil

from tests.support.cluster import Cluster, job_text, until
from tests.templates.rig import folder, put, template

CLIENTS = ("n1", "n2")
ROUNDS = 5


def metric(cluster: Cluster, name: str) -> int:
    return next(int(each["Value"]) for each in cluster.get("metrics")["Gauges"] if each["Name"] == name)


def cpu_s(cluster: Cluster) -> float:
    agents = (cluster.server, *cluster.clients.values())
    return sum(sum(psutil.Process(agent.process.pid).cpu_times()[:2]) for agent in agents)


def render_again(cluster: Cluster, files: list[Path], value: str) -> float:
    """Seconds from before the write until the last file holds the new value."""
    began_s = time.monotonic()
    put(cluster, "shared", v=value)
    for file in files:
        while not file.read_text().endswith(f" {value}"):
            if time.monotonic() - began_s > 60:
                raise TimeoutError(f"{file} was not rendered again")
            time.sleep(0.005)
    return time.monotonic() - began_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100)
    parser.add_argument("--templates", type=int, default=10, help="in each task")
    options = parser.parse_args()
    text = '{{ env "NOMAD_ALLOC_ID" }} {{ with nomadVar "shared" }}{{ .v }}{{ end }}'
    blocks = [template(f"{n} {text}", f"local/{n}", 'change_mode = "noop"') for n in range(options.templates)]
    spread = 'spread {\n attribute = "${node.unique.id}"\n}\n ephemeral_disk {\n size = 10\n}'
    logs = "logs {\n max_files = 1\n max_file_size = 1\n}\n"
    with Cluster(env={"STEPPE_CHECK_INVARIANTS": "0"}) as cluster:
        cluster.add_clients(*CLIENTS)
        put(cluster, "shared", v="first")
        cluster.run(job_text("readers", count=options.tasks, group=spread, task=logs + "".join(blocks), memory=10))
        allocs = cluster.running("readers", options.tasks)
        files = [folder(cluster, alloc) / "local" / str(n) for alloc in allocs for n in range(options.templates)]
        before_s = cpu_s(cluster)
        times_s = [render_again(cluster, files, f"round{number}") for number in range(ROUNDS)]
        used_s = (cpu_s(cluster) - before_s) / ROUNDS
        until("the clients to ask again", lambda: metric(cluster, "steppe.variables.queries") >= len(CLIENTS))
        queries = metric(cluster, "steppe.variables.queries")
    print(f"{len(files)} templates in {len(allocs)} tasks on {len(CLIENTS)} clients")
    print(f"queries per client: {queries / len(CLIENTS):g}")
    print(f"all rendered again: median {statistics.median(times_s):.2f} s, slowest {max(times_s):.2f} s")
    print(f"CPU time of all agents for one change: {used_s:.2f} s")


if __name__ == "__main__":
    main()
