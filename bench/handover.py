"""How long a single-writer volume takes to pass from one task to the next: `python -m bench.handover`.

Steppe and Nomad each run one agent, the built-in CSI plugin, and a service on one volume. The service's allocation
is stopped, and the clock runs until its replacement has written to the volume. It needs root.
"""

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tests.support import nomad
from tests.support.cluster import Cluster, until
from tests.volumes import rig

Api = Callable[..., Any]
SCRIPT = "trap exit TERM INT; echo $NOMAD_ALLOC_ID > /data/writer; sleep 3600 & wait"
SETTLE_S = 2


@contextlib.contextmanager
def steppe_agent() -> Iterator[tuple[Api, Path]]:
    with Cluster(client=True, settings=rig.CONFINED_CLIENT, env={"STEPPE_CHECK_INVARIANTS": ""}) as cluster:
        cluster.run(rig.plugin_job(cluster.home / "pool"))
        rig.await_plugin(cluster.api, 1)
        yield cluster.api, cluster.home


@contextlib.contextmanager
def nomad_agent() -> Iterator[tuple[Api, Path]]:
    with rig.nomad_with_plugin() as (address, home):
        yield functools.partial(nomad.call, address), home


def writer(home: Path) -> str:
    """The allocation that last wrote to the volume, read where the plugin has staged it."""
    for line in Path("/proc/mounts").read_text().splitlines():
        if (path := line.split()[1]).startswith(f"{home}/") and "/staging/" in path:
            return Path(path, "writer").read_text().strip()
    return ""


def measure(api: Api, home: Path, rounds: int) -> list[float]:
    rig.create(api, "v")
    api("PUT", "jobs", {"Job": api("PUT", "jobs/parse", {"JobHCL": rig.confined("db", "v", SCRIPT, "service")})})
    old, times = until("the first writer", lambda: writer(home)), []
    for _ in range(rounds):
        time.sleep(SETTLE_S)
        began = time.perf_counter()
        api("PUT", f"allocation/{old}/stop")
        old = until("the next writer", lambda old=old: (new := writer(home)) != old and new)
        times.append(time.perf_counter() - began)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, medians = parser.parse_args().rounds, []
    print("system   median s   least s   most s")
    for name, agent in (("Nomad", nomad_agent), ("Steppe", steppe_agent)):
        with agent() as (api, home):
            times = measure(api, home, rounds)
        medians.append(statistics.median(times))
        print(f"{name:8} {medians[-1]:8.2f} {min(times):9.2f} {max(times):8.2f}", flush=True)
    print(f"Steppe takes {medians[1] / medians[0]:.2f} of Nomad's time.")


if __name__ == "__main__":
    main()
