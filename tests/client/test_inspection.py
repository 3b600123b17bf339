import errno
import os
import threading
from pathlib import Path

import pytest

from steppe.client.beneath import open_beneath, write_beneath
from steppe.client.folders import is_secret
from steppe.client.inspection.files import list_files, read_file, stat_file
from steppe.client.inspection.logs import read_logs
from steppe.errors import Invalid, NotFound, PermissionDenied, SteppeError
from steppe.rpc import allocs as calls
from steppe.rpc.allocs import Exec, ExecInput, ReadFile, ReadLogs
from tests.client.rig import job, kinds, task, wait_for


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "alloc-id"
    for folder in ("alloc/logs", "t/local", "t/secrets"):
        (root / folder).mkdir(parents=True)
    (tmp_path / "outside").write_text("private")
    (root / "t/secrets/key").write_text("private")
    (root / "t/local/f").write_text("0123456789")
    return root


def read(root, path):
    with open_beneath(root, path, is_secret) as file:
        return os.read(file, 100)


async def gather(chunks):
    return b"".join([chunk.data async for chunk in chunks])


@pytest.mark.parametrize("target", ["../../../outside", "{root}/../outside", "{root.parent}/outside", "../secrets/key"])
def test_no_link_leads_out_or_into_secrets(root, target):
    (root / "t/local/link").symlink_to(target.format(root=root))
    for look in (read, stat_file, list_files):
        with pytest.raises(PermissionDenied):
            look(root, "t/local/link")


@pytest.mark.parametrize("path", ["t/secrets", "/t//./secrets/key", "t/local/../secrets/key", "../outside"])
def test_no_path_leads_out_or_into_secrets(root, path):
    with pytest.raises(PermissionDenied):
        stat_file(root, path)


def test_links_that_stay_inside_are_followed(root):
    (root / "alloc/near").symlink_to("../t/local")
    (root / "alloc/far").symlink_to(root / "t/local/f")
    assert read(root, "alloc/near/f") == read(root, "alloc/far") == b"0123456789"


def test_odd_files_and_paths_get_clear_errors(root):
    os.mkfifo(root / "t/local/pipe")
    (root / "t/local/loop").symlink_to("loop")
    (root / "t/local" / os.fsdecode(b"\xff")).touch()
    for path in ("t/local/pipe", "t/local/loop", "t/local", "a\0b", "x" * 5000):
        with pytest.raises(Invalid):
            read(root, path)
    with pytest.raises(NotFound, match="no such file or directory"):
        read(root, "t/local/f/g")
    assert [file.name for file in list_files(root, "t/local").files] == ["f", "loop", "pipe", "\ufffd"]


def test_swapping_a_folder_for_a_link_never_wins_the_race(root):
    local, done = root / "t/local", threading.Event()
    (local / "real").mkdir()
    (local / "real/outside").write_text("public")
    (local / "link").symlink_to(root.parent)

    def swap():
        while not done.is_set():
            for name in ("real", "link"):
                os.rename(local / name, local / "x")
                os.rename(local / "x", local / name)

    swapper = threading.Thread(target=swap)
    swapper.start()
    outcomes = []
    try:
        while len(outcomes) < 2000 or not {b"public", PermissionDenied} <= set(outcomes):
            try:
                outcomes.append(read(root, "t/local/x/outside"))
            except SteppeError as error:
                outcomes.append(type(error))
    finally:
        done.set()
        swapper.join()
    assert b"private" not in outcomes


def test_writing_replaces_a_link_and_never_follows_one(root):
    (root / "t/local/file").symlink_to(root.parent / "outside")
    (root / "t/local/folder").symlink_to(root.parent)
    write_beneath(root, "t/local/file", b"new")
    with pytest.raises(Invalid):
        write_beneath(root, "t/local/folder/outside", b"new")
    assert ((root.parent / "outside").read_text(), read(root, "t/local/file")) == ("private", b"new")


def test_a_durable_file_is_on_the_disk_before_its_name_is(root, monkeypatch):
    file, synced = root / "t/local/new", []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor), file.exists())))
    write_beneath(root, "t/local/new", b"text", durable=True)
    assert [(each.st_ino, named) for each, named in synced] == [
        (file.stat().st_ino, False),
        (file.parent.stat().st_ino, True),
    ]
    assert synced[0][0].st_size == 4


def test_the_folders_of_a_durable_file_are_synced_and_a_failure_there_is_no_failed_write(root, monkeypatch, caplog):
    folders = []

    def fail_on_folders(descriptor):
        if (path := Path(os.readlink(f"/proc/self/fd/{descriptor}"))).is_dir():
            folders.append(str(path.relative_to(root)))
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail_on_folders)
    write_beneath(root, "t/local/a/b/new", b"text", durable=True)
    assert folders == ["t/local", "t/local/a", "t/local/a/b"]
    assert read(root, "t/local/a/b/new") == b"text"
    assert "could not be synced" in caplog.text


async def test_a_file_is_read_from_either_end_and_followed_through_truncation(root):
    assert await gather(read_file(root, ReadFile("", "t/local/f", offset=2, limit=3))) == b"234"
    chunks = read_file(root, ReadFile("", "t/local/f", offset=2, from_end=True, follow=True))
    assert [(await anext(chunks)).data for _ in range(2)] == [b"", b"89"]
    (root / "t/local/f").write_text("ab")
    assert ((await anext(chunks)).event, (await anext(chunks)).data) == ("file truncated", b"ab")
    (root / "t/local/f").unlink()
    assert [chunk.event async for chunk in chunks] == ["file deleted"]


async def test_log_offsets_count_across_rotated_files(root):
    for number, text in ((9, "abc"), (10, ""), (11, "defg"), (12, "h")):
        (root / f"alloc/logs/t.stdout.{number}").write_text(text)
    (root / "alloc/logs/t.stdout.x.stdout.13").write_text("another task's")
    for offset in range(10):
        assert await gather(read_logs(root, ReadLogs("", "t", offset=offset), bool)) == b"abcdefgh"[offset:]
        tail = await gather(read_logs(root, ReadLogs("", "t", offset=offset, from_end=True), bool))
        assert tail == b"abcdefgh"[max(0, 8 - offset) :]


async def test_following_logs_crosses_rotation_and_ends_with_the_task(rig):
    script = f"echo first; {wait_for('local/go')}; seq 400000"
    alloc = await rig.run(job(task("t", script, "logs {\n max_file_size = 1\n}"), kind="batch"))
    with rig.gateway.stream(alloc.node_id, calls.READ_LOGS, ReadLogs(alloc.id, "t", follow=True)) as channel:
        assert [(await channel.receive()).data for _ in range(2)] == [b"", b"first\n"]
        (rig.folder(alloc) / "t/local/go").touch()
        chunks = [chunk async for chunk in channel]
    assert b"".join(chunk.data for chunk in chunks).split() == [b"%d" % number for number in range(1, 400001)]
    assert len({chunk.file for chunk in chunks}) > 1


async def run_command(rig, alloc, request, *inputs):
    with rig.gateway.stream(alloc.node_id, calls.EXEC, request) as channel:
        for item in inputs:
            await channel.send(item)
        outputs = [output async for output in channel]
    return b"".join(o.stdout for o in outputs), b"".join(o.stderr for o in outputs), outputs[-1].exit_code


async def test_an_operator_can_look_inside_and_act(rig):
    action = 'action "who" {\n command = "/bin/echo"\n args = ["${NOMAD_TASK_NAME}"]\n}'
    alloc = await rig.run(job(task("t", "trap 'echo hup' HUP; echo up; while :; do sleep 0.02; done", action)))
    await rig.printed(alloc, "up")

    piped = Exec(alloc.id, "t", ("/bin/sh", "-c", "cat; echo oh >&2; exit 3"))
    assert await run_command(rig, alloc, piped, ExecInput(b"in", close_stdin=True)) == (b"in", b"oh\n", 3)
    terminal = Exec(alloc.id, "t", ("/bin/sh", "-c", "read x; stty size"), tty=True)
    assert b"24 99" in (await run_command(rig, alloc, terminal, ExecInput(size=(24, 99)), ExecInput(b"\n")))[0]
    assert await run_command(rig, alloc, Exec(alloc.id, "t", action="who")) == (b"t\n", b"", 0)

    listing = await rig.call(alloc, calls.LIST_FILES, calls.FilePath(alloc.id))
    assert [file.name for file in listing.files] == ["alloc", "t"]
    assert await rig.read(alloc, calls.READ_FILE, ReadFile(alloc.id, "alloc/logs/t.stdout.0")) == b"up\n"
    with pytest.raises(Invalid, match="this allocation has: t"):
        await rig.read(alloc, calls.READ_LOGS, ReadLogs(alloc.id, "nope"))

    usage = await rig.call(alloc, calls.ALLOC_USAGE, calls.TaskName(alloc.id))
    assert usage.total.rss_bytes == usage.tasks["t"].rss_bytes > 0
    host = await rig.call(alloc, calls.HOST_USAGE, None)
    assert 0 < host.memory_available_bytes <= host.memory_total_bytes

    await rig.call(alloc, calls.SIGNAL, calls.Signal(alloc.id, signal="SIGHUP"))
    await rig.printed(alloc, "hup")
    for name in ("t", ""):  # The second would be refused if the first were still under way.
        await rig.call(alloc, calls.RESTART, calls.Restart(alloc.id, name))
    alloc = await rig.newest(lambda alloc: alloc.tasks["t"].restarts == 2 and alloc.status == "running")
    assert kinds(alloc)[-4:] == ["Restart Signaled", "Terminated", "Restarting", "Started"]


async def test_remote_exec_can_be_turned_off(bare):
    await bare.start_server()
    await bare.start_client(disable_remote_exec=True)
    alloc = await bare.run(job(task()))
    with pytest.raises(PermissionDenied, match="disable_remote_exec"):
        await run_command(bare, alloc, Exec(alloc.id, "t", ("/bin/true",)))
