"""How full the fleet is at the first failed placement, under Steppe and under Nomad: `python -m bench.scale quality`.

Both get the same fleet, and the same stream of services and batch jobs, one at a time. A few of the jobs need half of
the largest machine, and so fail early if the small ones were scattered.
"""

import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bench.rig import PASSIVE, Json, job, node, server
from tests.support import needs, nomad

NODES = 120
SEEDS = range(5)
FLEETS = {
    "three sizes": ((8_192, 4_000), (16_384, 8_000), (32_768, 16_000)),
    "one size": ((32_768, 16_000),),
}  # MB, MHz
SHAPES = ((256, 100), (512, 500), (1024, 250), (2048, 1000), (4096, 2000), (16_384, 4000))
WEIGHTS = (10, 10, 10, 10, 10, 1)


def stream(seed: int) -> Iterator[Json]:
    rng = random.Random(seed)
    for number in range(10**6):
        (shape,) = rng.choices(SHAPES, WEIGHTS)
        yield job(f"job-{number}", rng.randint(1, 5), *shape, kind=rng.choice(("service", "batch")))


def fill(api: Callable[..., Any], seed: int) -> int:
    """The memory that the jobs before the first failure hold. It runs out before CPU does."""
    memory_mb = 0
    for spec in stream(seed):
        path = f"evaluation/{api('PUT', 'jobs', {'Job': spec})['EvalID']}"
        evaluation = api("GET", path)
        while evaluation["Status"] == "pending":
            evaluation = api("GET", f"{path}?index={evaluation['ModifyIndex']}")
        if evaluation.get("FailedTGAllocs"):
            if not memory_mb:
                raise RuntimeError(f"the first job found no place: {evaluation['FailedTGAllocs']}")
            break
        group = spec["TaskGroups"][0]
        memory_mb += group["Count"] * group["Tasks"][0]["Resources"]["MemoryMB"]
    return memory_mb


def fill_nomad(fleet: list[Json], seed: int) -> int:
    with tempfile.TemporaryDirectory() as home, nomad.agent(Path(home), f"server {{\n{PASSIVE}\n}}") as found:
        address, rpc_port = found
        nomad.register_nodes(address, rpc_port, fleet)
        return fill(partial(nomad.call, address), seed)


def fill_steppe(fleet: list[Json], seed: int) -> int:
    with server() as rig:
        rig.register(fleet)
        return fill(rig.call, seed)


def quality() -> None:
    """How much of the fleet's memory is taken at the first failed placement."""
    systems = {"Steppe": fill_steppe, "Nomad": fill_nomad} if needs.SHARED.is_dir() else {"Steppe": fill_steppe}
    for kind, machines in FLEETS.items():
        fleet = [node(number, *machines[number % len(machines)]) for number in range(NODES)]
        all_mb = sum(each["NodeResources"]["Memory"]["MemoryMB"] for each in fleet)
        for name, run in systems.items():
            shares = [run(fleet, seed) / all_mb for seed in SEEDS]
            each = ", ".join(f"{share:.1%}" for share in shares)
            print(f"  {kind}, {name}: mean {sum(shares) / len(shares):.1%} ({each})", flush=True)
    if "Nomad" not in systems:
        print("  Nomad was not run: it needs the folder ../shared")
