import asyncio
import contextlib
import json
import os
import random
import signal

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steppe.client.drivers.base import Logs, StartError
from steppe.client.supervisor.processes import ProcessId
from steppe.client.supervisor.rotation import RotatingLog
from tests.drivers.rig import alive, awaiting, until

both_drivers = pytest.mark.parametrize("driver_name", ["raw_exec", "exec"])


def run_folder(rig, handle):
    return rig.home / "drivers/supervisor/tasks" / f"{handle.driver}-{handle.launch_id}"


def family(handle):
    return [handle.pid, *(child.pid for child in psutil.Process(handle.pid).children(recursive=True))]


@both_drivers
async def test_a_task_outlives_the_supervisor(rig):
    handle = await rig.start(f"echo before; {awaiting()}; echo after; exit 4")
    waiting = asyncio.create_task(rig.driver.wait(handle))
    await rig.printed("before")
    await rig.kill_supervisor()
    rig.release()
    assert (await waiting).code == 4
    assert rig.log() == "before\nafter\n"


@both_drivers
async def test_a_task_writes_and_ends_with_neither_agent_nor_supervisor(rig):
    handle = await rig.start(f"{awaiting()}; seq 400000; exit 6")
    await rig.drivers.close()
    await rig.kill_supervisor()
    rig.release()
    await until("the task's end", lambda: not alive(handle.pid))
    await rig.restart()
    assert (await rig.driver.wait(handle)).code == 6
    assert rig.log().split() == [str(number) for number in range(1, 400_001)]


@pytest.mark.slow
@both_drivers
async def test_supervisors_killed_at_random_run_no_task_twice_and_lose_no_code(rig):
    async def run(code):
        while True:
            launch = rig.launch(f"echo {code} >> $SHARED/runs; sleep 0.0{code}; exit {code}", task=f"t{code}")
            with contextlib.suppress(StartError):
                return (await rig.driver.wait(await rig.driver.start(launch, rig.progress))).code
            await rig.driver.destroy(launch.id)

    async def lane(first):
        return [await run(code) for code in range(first, first + 10)]

    await rig.run("true")
    chance, lanes = random.Random(1), asyncio.gather(lane(1), lane(11), lane(21))
    for _ in range(12):
        await asyncio.sleep(chance.uniform(0, 0.06))
        killed = rig.supervisor_pid()
        await rig.kill_supervisor()
        await until("another supervisor", lambda killed=killed: rig.supervisor_pid() != killed)
    assert [code for codes in await lanes for code in codes] == list(range(1, 31))
    assert sorted(map(int, (rig.shared / "runs").read_text().split())) == list(range(1, 31))


async def test_the_supervisor_leaves_with_the_last_task_and_agent(rig):
    handle = await rig.start(f"{awaiting()}; echo late; exit 2")
    supervisor = rig.supervisor_pid()
    await rig.drivers.close()
    rig.release()
    await until("the supervisor's end", lambda: not alive(supervisor))
    assert rig.log() == "late\n"
    await rig.restart()
    assert (await rig.driver.wait(handle)).code == 2


async def test_without_its_parent_a_task_runs_on_and_its_status_is_unknown(rig):
    handle = await rig.start(f"{awaiting()}; echo still here")
    os.kill(parent := psutil.Process(handle.pid).ppid(), signal.SIGKILL)
    await until("the parent's end", lambda: not alive(parent))
    rig.release()
    result = await rig.driver.wait(handle)
    assert (result.unknown, result.successful, rig.log()) == (True, False, "still here\n")


async def test_a_reused_process_id_is_not_taken_for_the_task(rig):
    handle = await rig.start(awaiting())
    await rig.drivers.close()
    await rig.kill_supervisor()
    parent = psutil.Process(handle.pid).ppid()
    for pid in (parent, handle.pid):
        os.kill(pid, signal.SIGKILL)
    stranger = await asyncio.create_subprocess_exec("sleep", "600")
    try:
        folder = run_folder(rig, handle)
        record, stat = json.loads((folder / "record").read_text()), (folder / "pid").read_text()
        record["parent"][0] = stranger.pid
        (folder / "record").write_text(json.dumps(record))
        (folder / "pid").write_text(f"{stranger.pid} {stat.partition(' ')[2]}")
        assert ProcessId.of(stranger.pid).start_ticks != record["parent"][1]
        await rig.restart()
        await rig.driver.stop(handle, "SIGKILL", 0)
        assert (await rig.driver.wait(handle)).unknown
        assert alive(stranger.pid)
    finally:
        stranger.kill()
        await stranger.wait()


@pytest.mark.slow
async def test_output_resumes_after_its_relay_dies(rig):
    handle = await rig.start(f"{awaiting()}; echo heard; {awaiting('end')}")
    os.kill(relay := int((run_folder(rig, handle) / "stdout.relay").read_text().split()[0]), signal.SIGKILL)
    await until("the relay's end", lambda: not alive(relay))
    rig.release()
    await rig.printed("heard")


@pytest.mark.slow
async def test_a_flood_stays_within_bounds_and_neighbours_are_heard(rig):
    logs = Logs(folder=str(rig.logs), max_files=2, max_file_bytes=1 << 20)
    flood = await rig.start("exec yes 'a flood of lines'", task="flood", logs=logs)
    await rig.start(f"{awaiting()}; echo quiet word; {awaiting('end')}", task="quiet")
    spool, sizes = run_folder(rig, flood) / "stdout.spool", []

    def flooded():
        sizes.append(spool.stat().st_size)
        return any(int(path.suffix[1:]) > 300 for path in rig.log_files(task="flood"))

    await until("300 MB of output", flooded)
    rig.release()
    await rig.printed("quiet word", task="quiet")
    assert alive(flood.pid)
    await rig.driver.stop(flood, "SIGKILL", 60)
    assert max(sizes) <= 256 << 20
    assert spool.stat().st_size == 0
    assert sum(path.stat().st_size for path in rig.log_files(task="flood")) <= 2 << 20


async def test_heavy_output_arrives_whole(rig):
    assert (await rig.run("seq 500000")).split() == [str(number) for number in range(1, 500_001)]


@both_drivers
async def test_a_lease_is_enforced_without_the_agent(rig):
    await rig.drivers.renew_leases(600)
    free = await rig.start(awaiting(), task="free")
    handle = await rig.start(f"trap 'echo told; exit 0' TERM; echo up; {awaiting()}", lease_ns=0, kill_signal="SIGTERM")
    await rig.printed("up")
    await rig.drivers.renew_leases(0.2)
    await rig.drivers.close()
    await rig.printed("told")
    await rig.restart()
    result = await rig.driver.wait(handle)
    assert (result.lease_expired, result.successful, alive(free.pid)) == (True, False, True)


@pytest.mark.slow
async def test_a_task_that_ignores_its_expired_lease_is_killed(rig):
    await rig.drivers.renew_leases(600)
    handle = await rig.start(f"trap '' INT; echo up; {awaiting()}", lease_ns=0)
    await rig.printed("up")
    await rig.drivers.renew_leases(0)
    result = await rig.driver.wait(handle)
    assert (result.signal, result.lease_expired) == (signal.SIGKILL, True)


@both_drivers
async def test_a_leased_task_and_its_children_die_with_the_supervisor(rig):
    await rig.drivers.renew_leases(600)
    handle = await rig.start("setsid sleep 600 & echo up; sleep 600", lease_ns=600 * 10**9)
    await rig.printed("up")
    members = family(handle)
    await rig.drivers.close()
    await rig.kill_supervisor()
    await until("the whole family's end", lambda: not any(map(alive, members)))
    await rig.restart()
    assert (await rig.driver.wait(handle)).lease_expired


async def test_a_leased_task_does_not_start_without_a_lease(rig):
    with pytest.raises(StartError, match="out of touch") as caught:
        await rig.start("true", lease_ns=10**9)
    assert caught.value.recoverable


@settings(max_examples=40)
@given(st.lists(st.binary(max_size=60), max_size=20), st.integers(1, 4), st.integers(1, 50), st.booleans())
def test_rotation_keeps_the_newest_bytes_in_order(tmp_path_factory, chunks, max_files, max_bytes, reopen):
    folder = tmp_path_factory.mktemp("logs")
    log = RotatingLog(str(folder), "t.stdout", max_files, max_bytes)
    for chunk in chunks:
        log = RotatingLog(str(folder), "t.stdout", max_files, max_bytes) if reopen else log
        log.write(chunk)
    files = sorted(folder.iterdir(), key=lambda path: int(path.suffix[1:]))
    kept, written = b"".join(path.read_bytes() for path in files), b"".join(chunks)
    assert all(path.stat().st_size <= max_bytes for path in files)
    assert written.endswith(kept)
    assert len(files) == max_files or (kept == written and len(files) < max_files)


def test_rotation_follows_no_link(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (tmp_path / "linked").symlink_to(outside)
    (tmp_path / "t.stdout.0").symlink_to(outside / "file")
    os.mkfifo(tmp_path / "t.stderr.0")
    RotatingLog(str(tmp_path / "linked"), "t.stdout", 2, 100).write(b"x")
    RotatingLog(str(tmp_path), "t.stdout", 2, 100).write(b"x")
    RotatingLog(str(tmp_path), "t.stderr", 2, 100).write(b"x")
    assert list(outside.iterdir()) == []
