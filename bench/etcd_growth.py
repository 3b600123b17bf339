"""The size of etcd's database over many writes: `python -m bench.etcd_growth`. It fails unless that levels off."""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from tests.ha.stores import leading, put
from tests.support.etcd import EtcdCluster

WRITERS = 500
STEPS = 10
ROW_BYTES = 400


async def measure(etcd: EtcdCluster, writes: int) -> list[float]:
    sizes_mib = []
    async with leading(etcd.journal("/growth")) as store:

        async def write(writer: int) -> None:
            for number in range(writes // STEPS // WRITERS):
                await store.write(put, f"n{writer}-{number % 20}", f"{number:0{ROW_BYTES}}")

        for _ in range(STEPS):
            await asyncio.gather(*map(write, range(WRITERS)))
            sizes_mib.append(etcd.members[0].metric("etcd_mvcc_db_total_size_in_bytes") / (1 << 20))
            print(f"{store.snapshot.index:9,} writes {sizes_mib[-1]:7.1f} MiB", flush=True)
    return sizes_mib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--writes", type=int, default=1_000_000)
    writes = parser.parse_args().writes
    with tempfile.TemporaryDirectory(prefix="steppe-growth-") as home, EtcdCluster.of(Path(home)) as etcd:
        sizes_mib = asyncio.run(measure(etcd, writes))
    if sizes_mib[-1] > 1.25 * sizes_mib[STEPS // 2 - 1]:
        sys.exit("etcd went on growing in the second half")


if __name__ == "__main__":
    main()
