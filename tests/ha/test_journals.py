"""What both journals must do."""

import asyncio
import random

import pytest

from steppe.errors import SteppeError
from steppe.journal.sqlite import SqliteJournal
from steppe.state import codec
from steppe.state.tables import NAMESPACES
from steppe.state.transaction import Txn
from tests.ha.stores import leading, put, rows


@pytest.fixture(params=["sqlite", pytest.param("etcd", marks=pytest.mark.slow)])
def journal(request, tmp_path):
    """Opens the same journal anew at each call."""
    if request.param == "sqlite":
        return lambda: SqliteJournal(tmp_path / "db")
    etcd = request.getfixturevalue("etcd")
    return lambda: etcd.journal(f"/{tmp_path.name}")


async def test_random_writes_and_checkpoints_come_back_after_each_restart(journal):
    rng, expected, index = random.Random(1), {}, 0
    for _ in range(4):
        async with leading(journal()) as store:
            assert (rows(store.snapshot), store.snapshot.index) == (expected, index)
            store.min_log_bytes = 20_000
            for _ in range(15):
                batch = {f"n{rng.randrange(30)}": rng.randbytes(rng.randrange(500)).hex() for _ in range(5)}
                await asyncio.gather(*(store.write(put, *row) for row in batch.items()))
                expected |= batch
                await store.write(Txn.delete, NAMESPACES, min(expected))
                del expected[min(expected)]
            index = store.snapshot.index


async def test_an_entry_and_a_chunk_far_over_a_request_of_etcd_come_back(journal):
    large = {f"n{number}": random.Random(number).randbytes(400_000).hex() for number in range(5)}
    async with leading(journal()) as store:
        await store.write(lambda tx: [put(tx, *row) for row in large.items()])
    async with leading(journal()) as store:
        assert rows(store.snapshot) == large
        await store.checkpoint()
        assert all([entry.checkpoint async for entry in store.journal.read()])
    async with leading(journal()) as store:
        assert rows(store.snapshot) == large


async def test_a_checkpoint_that_breaks_off_changes_nothing(journal):
    async def half():
        yield bytes(700_000)
        raise OSError

    async with leading(journal()) as store:
        await store.write(put, "kept")
        with pytest.raises(OSError):
            await store.journal.checkpoint(1, half())
    async with leading(journal()) as store:
        assert rows(store.snapshot) == {"kept": ""}
        await store.checkpoint()
    async with leading(journal()) as store:
        assert rows(store.snapshot) == {"kept": ""}


async def test_replacing_the_state_wakes_watchers_and_lasts(journal):
    async with leading(journal()) as store:
        await store.write(put, "a", "old")
        saved = store.snapshot
        await store.write(put, "b")
        seen = (await store.write(put, "a", "new")).modify_index
        parked = asyncio.create_task(store.query(lambda view: view.need(NAMESPACES, "a").description, seen, 60))
        await asyncio.sleep(0)
        index = await store.replace_all(lambda _: saved, 1000)
        assert index > 1000 and await parked == ("old", index)
        await store.write(put, "c")
    async with leading(journal()) as store:
        assert (rows(store.snapshot), store.snapshot.index) == ({"a": "old", "c": ""}, index + 1)


async def test_a_newer_format_is_refused(journal):
    newer = journal()
    await newer.open(codec.FORMAT + 1)
    await newer.close()
    with pytest.raises(SteppeError, match=f"format version {codec.FORMAT + 1}"):
        async with leading(journal()):
            pass
