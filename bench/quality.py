"""How full the fleet is at the first failed placement, under Steppe and under Nomad: `python -m bench.quality`.

Both get the same fleet of three machine sizes, and the same stream of small services and batch jobs, one at a time.
"""

import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bench.rig import PASSIVE, Json, job, node, server
from tests.support import nomad
from tests.support.cluster import until

NODES = 60
SEEDS = range(3)
MACHINES = ((8_192, 4_000), (16_384, 8_000), (32_768, 16_000))  # MB, MHz
SHAPES = ((256, 100), (512, 500), (1024, 250), (2048, 1000), (4096, 2000))


def stream(seed: int) -> Iterator[Json]:
    rng = random.Random(seed)
    for number in range(10**6):
        yield job(f"job-{number}", rng.randint(1, 5), *rng.choice(SHAPES), kind=rng.choice(("service", "batch")))


def fill(api: Callable[..., Any], seed: int) -> tuple[float, float]:
    """The shares of memory and of CPU that the jobs before the first failure hold."""
    memory_mb = cpu_mhz = 0
    for spec in stream(seed):
        path = f"evaluation/{api('PUT', 'jobs', {'Job': spec})['EvalID']}"
        evaluation = until("an evaluation", lambda path=path: (e := api("GET", path))["Status"] != "pending" and e)
        if evaluation.get("FailedTGAllocs"):
            if not memory_mb:
                raise RuntimeError(f"the first job found no place: {evaluation['FailedTGAllocs']}")
            break
        group = spec["TaskGroups"][0]
        memory_mb += group["Count"] * group["Tasks"][0]["Resources"]["MemoryMB"]
        cpu_mhz += group["Count"] * group["Tasks"][0]["Resources"]["CPU"]
    all_mb, all_mhz = (sum(sizes) * NODES // len(MACHINES) for sizes in zip(*MACHINES, strict=True))
    return memory_mb / all_mb, cpu_mhz / all_mhz


def main() -> None:
    fleet = [node(number, *MACHINES[number % len(MACHINES)]) for number in range(NODES)]
    for seed in SEEDS:
        with server() as rig:
            rig.register(fleet)
            ours = fill(rig.call, seed)
        with tempfile.TemporaryDirectory() as home, nomad.agent(Path(home), f"server {{\n{PASSIVE}\n}}") as found:
            address, rpc_port = found
            nomad.register_nodes(address, rpc_port, fleet)
            theirs = fill(partial(nomad.call, address), seed)
        for name, (memory, cpu) in (("Steppe", ours), ("Nomad", theirs)):
            print(f"seed {seed}, {name}: {memory:.1%} of memory, {cpu:.1%} of CPU")


if __name__ == "__main__":
    main()
