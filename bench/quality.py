"""How full the fleet is at the first failed placement, under Steppe and under Nomad: `python -m bench.scale quality`.

Both get the same fleet of three machine sizes, and the same stream of services and batch jobs, one at a time. A few
of the jobs need half of the largest machine, and so fail early if the small ones were scattered.
"""

import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bench.rig import PASSIVE, Json, job, node, server
from tests.support import needs, nomad
from tests.support.cluster import until

NODES = 120
SEEDS = range(5)
MACHINES = ((8_192, 4_000), (16_384, 8_000), (32_768, 16_000))  # MB, MHz
SHAPES = ((256, 100), (512, 500), (1024, 250), (2048, 1000), (4096, 2000), (16_384, 4000))
WEIGHTS = (10, 10, 10, 10, 10, 1)


def stream(seed: int) -> Iterator[Json]:
    rng = random.Random(seed)
    for number in range(10**6):
        (shape,) = rng.choices(SHAPES, WEIGHTS)
        yield job(f"job-{number}", rng.randint(1, 5), *shape, kind=rng.choice(("service", "batch")))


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


def fill_nomad(fleet: list[Json], seed: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as home, nomad.agent(Path(home), f"server {{\n{PASSIVE}\n}}") as found:
        address, rpc_port = found
        nomad.register_nodes(address, rpc_port, fleet)
        return fill(partial(nomad.call, address), seed)


def quality() -> None:
    """How full the fleet is at the first failed placement."""
    fleet = [node(number, *MACHINES[number % len(MACHINES)]) for number in range(NODES)]
    for seed in SEEDS:
        with server() as rig:
            rig.register(fleet)
            filled = {"Steppe": fill(rig.call, seed)}
        if needs.SHARED.is_dir():
            filled["Nomad"] = fill_nomad(fleet, seed)
        shares = (f"{name} {memory:.1%} of memory, {cpu:.1%} of CPU" for name, (memory, cpu) in filled.items())
        print(f"  stream {seed}: {'; '.join(shares)}", flush=True)
    if not needs.SHARED.is_dir():
        print("  Nomad was not run: it needs the folder ../shared")
