"""A copier that dies between writing a log and noting its place is followed by one that repeats and loses nothing."""

import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steppe.client.drivers.base import Logs
from steppe.client.drivers.docker.engine import FRAME_HEADER
from steppe.client.drivers.docker.logs import LogCopier
from steppe.client.supervisor import output
from steppe.client.supervisor.rotation import RotatingLog


def text(folder, name="t.stdout"):
    files = sorted(folder.glob(f"{name}.*"), key=lambda path: int(path.suffix[1:]))
    return b"".join(path.read_bytes() for path in files)


class SteppedLoop:
    def __init__(self):
        self.due = []

    def watch(self, path, callback):
        return 0

    def after(self, delay_s, callback):
        self.due.append(callback)

    def run(self):
        while self.due:
            self.due.pop(0)()


@pytest.fixture
def supervise(tmp_path):
    """Makes the output stream of one task anew, as each supervisor does, and gives its loop."""
    streams = []

    def make():
        loop = SteppedLoop()
        streams.append(output.Output(loop, tmp_path, "stdout", RotatingLog(str(tmp_path), "t.stdout", 9, 10), list))
        return loop

    output.prepare(tmp_path, "stdout")
    yield make
    for stream in streams:
        stream.finish()


def test_a_supervisor_repeats_nothing_that_the_last_one_had_written(tmp_path, supervise):
    (tmp_path / "t.stdout.0").write_bytes(b"tick\n")  # From the task's earlier run.
    spool, offset = tmp_path / "stdout.spool", tmp_path / "stdout.offset"
    loop = supervise()
    noted = offset.read_bytes()
    spool.write_bytes(b"tick\ntick\n")
    loop.run()
    offset.write_bytes(noted)
    spool.write_bytes(b"tick\ntick\ntick\nend\n")
    supervise().run()
    assert text(tmp_path) == b"tick\n" * 4 + b"end\n"


def test_a_spool_that_was_emptied_unnoted_is_read_from_its_start(tmp_path, supervise):
    (tmp_path / "stdout.offset").write_bytes((4).to_bytes(8))
    loop = supervise()
    (tmp_path / "stdout.spool").write_bytes(b"refilled\n")
    loop.run()
    assert text(tmp_path) == b"refilled\n"


def test_a_copy_of_a_log_under_a_long_number_is_left_alone(tmp_path, supervise):
    (copy := tmp_path / "t.stdout.20260101120000123456").write_bytes(b"old\n")
    (tmp_path / "stdout.spool").write_bytes(b"new\n")
    supervise().run()
    assert ((tmp_path / "t.stdout.0").read_bytes(), copy.read_bytes()) == (b"new\n", b"old\n")


def test_an_agent_repeats_nothing_of_a_container_that_the_last_one_had_written(tmp_path):
    def copier():
        return LogCopier(None, "id", "t", Logs(folder=str(tmp_path), max_files=9, max_file_bytes=10), cursor, False)

    def feed(copier, lines):
        for number, line in enumerate(lines):
            message = b"2026-01-01T00:00:0%dZ %s" % (number, line)
            copier._split_frames(FRAME_HEADER.pack(1, len(message)) + message)
            copier._flush()

    cursor = tmp_path / "cursor"
    first = copier()
    noted = cursor.read_bytes()
    feed(first, [b"tick\n", b"tick\n"])
    cursor.write_bytes(noted)
    feed(copier(), [b"tick\n", b"tick\n", b"tick\n", b"end\n"])
    assert text(tmp_path) == b"tick\n" * 3 + b"end\n"


@settings(max_examples=60)
@given(st.text("ab\n", max_size=80), st.lists(st.tuples(st.integers(1, 30), st.booleans())), st.integers(1, 20))
def test_deaths_at_any_write_leave_each_byte_once(tmp_path_factory, source, steps, max_bytes):
    folder, source = tmp_path_factory.mktemp("logs"), source.encode()
    log = RotatingLog(str(folder), "t.stdout", 100, max_bytes)
    offset, end = 0, log.end
    for size, dies in [*steps, (len(source), False)]:
        log.write(source[offset : offset + size])
        if dies:
            log = RotatingLog(str(folder), "t.stdout", 100, max_bytes)
            log.resume(*end)
        else:
            offset, end = offset + size, log.end
    assert text(folder) == source


def test_a_write_that_failed_half_way_costs_no_later_output(tmp_path):
    script = f"""
import resource
from steppe.client.supervisor.rotation import RotatingLog
log = RotatingLog({str(tmp_path)!r}, "t.stdout", 2, 100)
resource.setrlimit(resource.RLIMIT_FSIZE, (5, 5))
log.write(b"tick\\ntick\\n")
print(*log.end)
"""
    end = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, check=True).stdout.split()
    following = RotatingLog(str(tmp_path), "t.stdout", 2, 100)
    following.resume(*map(int, end))
    following.write(b"tick\n")
    assert text(tmp_path) == b"tick\ntick\n"


def test_what_another_wrote_to_the_log_costs_no_output(tmp_path):
    end = RotatingLog(str(tmp_path), "t.stdout", 2, 100).end
    (tmp_path / "t.stdout.0").write_bytes(b"by the task\n")
    log = RotatingLog(str(tmp_path), "t.stdout", 2, 100)
    log.resume(*end)
    log.write(b"by the relay\n")
    assert text(tmp_path) == b"by the task\nby the relay\n"


@pytest.mark.parametrize("plant", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("outside")])
def test_resuming_reads_only_plain_files(tmp_path, plant):
    (tmp_path / "outside").write_bytes(b"word")
    (tmp_path / "t.stdout.1").touch()
    plant(tmp_path / "t.stdout.0")
    log = RotatingLog(str(tmp_path), "t.stdout", 2, 100)
    log.resume(0, 0)
    log.write(b"word")
    assert (tmp_path / "t.stdout.1").read_bytes() == b"word"
