"""What a task costs under Steppe and under Nomad: `python -m bench.tasks`.

Each runs one agent that is both server and client, with `raw_exec` tasks.

- Start: from submitting a job of one task until that task's program has run, as the median of several jobs.
- Memory: the growth of the agent and all its helper processes, but not the tasks, for each of 50 tasks. It is
  proportional set size, which counts a shared page once; resident set size counts it in every process.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tests.support import nomad
from tests.support.cluster import Cluster, end_processes_under, job_text, unmount_under, until

MB = 1 << 20
SETTLE_S = 3
SLEEP = ["sleep", "86399"]
Api = Callable[..., Any]


class Figures(NamedTuple):
    start_s: float
    all_started_s: float
    pss_mb: float
    rss_mb: float


@contextlib.contextmanager
def steppe_agent(home: Path) -> Iterator[Api]:
    with Cluster(home, client=True, env={"STEPPE_CHECK_INVARIANTS": ""}) as cluster:
        yield cluster.api


@contextlib.contextmanager
def nomad_agent(home: Path) -> Iterator[Api]:
    room = "client {\n cpu_total_compute = 4000\n memory_total_mb = 4096\n}"
    try:
        with nomad.agent(home / "agent", room, client=True) as (address, _):
            yield lambda *request: nomad.call(address, *request)
    finally:
        end_processes_under(home)
        unmount_under(home)


def overhead(home: Path) -> tuple[int, int]:
    """The proportional and resident set sizes of all that serves the agent in `home`."""
    ours: set[psutil.Process] = set()
    for process in psutil.process_iter(["cmdline"]):
        if any(f"{home}/" in word for word in process.info["cmdline"] or ()):
            with contextlib.suppress(psutil.Error):
                ours |= {process, *process.children(recursive=True)}
    sizes = []
    for process in ours:
        with contextlib.suppress(psutil.Error):
            if process.cmdline() != SLEEP:
                sizes.append(process.memory_full_info())
    return sum(size.pss for size in sizes), sum(size.rss for size in sizes)


def time_to_start(api: Api, home: Path, name: str, count: int) -> float:
    (marks := home / name).mkdir()
    script = f"date +%s.%N > {marks}/$NOMAD_ALLOC_INDEX; exec {' '.join(SLEEP)}"
    logs = "logs {\n max_files = 1\n max_file_size = 1\n}"
    text = job_text(name, script, count=count, group="ephemeral_disk {\n size = 10\n}", task=logs)
    job = api("PUT", "jobs/parse", {"JobHCL": text, "Canonicalize": True})
    submitted = time.time()
    api("PUT", "jobs", {"Job": job})
    until(f"{name} to start", lambda: sum(mark.stat().st_size > 0 for mark in marks.iterdir()) == count, 300)
    return max(float(mark.read_text()) for mark in marks.iterdir()) - submitted


def stop(api: Api, name: str) -> None:
    api("DELETE", f"job/{name}")
    until(
        f"{name} to stop", lambda: all(a["ClientStatus"] == "complete" for a in api("GET", f"job/{name}/allocations"))
    )


def measure(agent: Callable[[Path], contextlib.AbstractContextManager[Api]], tasks: int, starts: int) -> Figures:
    with tempfile.TemporaryDirectory(prefix="steppe-bench-") as folder, agent(home := Path(folder)) as api:
        until("a ready node", lambda: any(node["Status"] == "ready" for node in api("GET", "nodes")))
        singles = []
        for number in range(starts + 1):
            singles.append(time_to_start(api, home, f"one-{number}", 1))
            stop(api, f"one-{number}")
        time.sleep(SETTLE_S)
        before = overhead(home)
        all_started_s = time_to_start(api, home, "many", tasks)
        time.sleep(SETTLE_S)
        pss, rss = ((after - earlier) / tasks / MB for after, earlier in zip(overhead(home), before, strict=True))
        stop(api, "many")
    return Figures(statistics.median(singles[1:]), all_started_s, pss, rss)  # The first start warms up.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=50)
    parser.add_argument("--starts", type=int, default=7)
    options = parser.parse_args()
    ours, theirs = (measure(agent, options.tasks, options.starts) for agent in (steppe_agent, nomad_agent))
    labels = ("Submit to one started task (s)", f"Submit to {options.tasks} started tasks (s)")
    labels += ("Overhead per task, proportional (MB)", "Overhead per task, resident (MB)")
    print(f"{'':40}{'Steppe':>10}{'Nomad':>10}{'Ratio':>10}")
    for label, mine, other in zip(labels, ours, theirs, strict=True):
        print(f"{label:40}{mine:10.3f}{other:10.3f}{mine / other:10.3f}")


if __name__ == "__main__":
    main()
