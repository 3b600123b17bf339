"""Turns this process into a task, or into a command beside a task.

    launcher.py task LIFELINE_FD            in the task's run folder, under its parent shell
    launcher.py beside FOLDER PID ARG...    from the agent; PID is the task's

It runs as a script under `python -I -S`, and imports little, because each start of a task waits for it.
"""

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CLONE_NEWNS, CLONE_NEWNET = 0x20000, 0x40000000
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_SLAVE = 1, 32, 1 << 12, 1 << 14, 1 << 19
KEPT_ON_REMOUNT = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC
SIGKILL, SIGPIPE, SIGXFSZ = 9, 13, 25


def call(what: str, function: str, *arguments: int | bytes | None) -> None:
    import ctypes

    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)


def write(path: str, data: bytes) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(data)


def read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def hold_lifeline(fd: int) -> None:
    """Has the kernel kill this process when the pipe's only writer, the supervisor, ends."""
    import fcntl

    fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETSIG, SIGKILL)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(fd, 1)
    except BlockingIOError:
        os.close(fd)  # The parent shell keeps the pipe open, and with it these settings.
    else:
        os.kill(os.getpid(), SIGKILL)


def mount_privately(mounts: "list[tuple[str, str, bool]]") -> None:
    call("a private mount namespace", "unshare", CLONE_NEWNS)
    call("/", "mount", None, b"/", None, MS_REC | MS_SLAVE, None)
    for source, target, read_only in mounts:
        call(target, "mount", os.fsencode(source), os.fsencode(target), None, MS_BIND | MS_REC, None)
        if read_only:
            flags = MS_BIND | MS_REMOUNT | MS_RDONLY | os.statvfs(target).f_flag & KEPT_ON_REMOUNT
            call(target, "mount", None, os.fsencode(target), None, flags, None)


def enter(path: str, kind: int) -> None:
    call(path, "setns", os.open(path, os.O_RDONLY), kind)


def confine(spec: "dict[str, Any]") -> None:
    for path in spec["cgroup_files"]:
        write(path, b"0")
    if spec["oom_score_adj"] is not None:
        write("/proc/self/oom_score_adj", b"%d" % spec["oom_score_adj"])
    if spec["network_namespace"]:
        enter(spec["network_namespace"], CLONE_NEWNET)


def become(spec: "dict[str, Any]", argv: list[str]) -> None:
    # Python ignores these two, and a program inherits that. The module `signal` takes longer to load than all else.
    signals = sys.modules["_signal"]
    for number in (SIGPIPE, SIGXFSZ):
        signals.signal(number, signals.SIG_DFL)
    if spec["user"]:
        uid, gid, groups = spec["user"]
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
    os.chdir(spec["cwd"])
    try:
        (os.execve if "/" in argv[0] else os.execvpe)(argv[0], argv, spec["env"])
    except OSError as error:
        raise OSError(error.errno, error.strerror, argv[0]) from None


def describe(error: Exception) -> str:
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)


def run_task(lifeline: int) -> None:
    os.open("ready", os.O_RDWR)  # Closed by exec or by exit, which is what the supervisor waits for.
    errors = os.open("error", os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        if lifeline >= 0:
            hold_lifeline(lifeline)
        spec = marshal.loads(read("spec"))
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDWR), 0)
        if spec["logs"]:
            os.dup2(os.open("stdout.pipe", os.O_WRONLY), 1)
            os.dup2(os.open("stderr.pipe", os.O_WRONLY), 2)
        confine(spec)
        if spec["mounts"]:
            mount_privately(spec["mounts"])
        write("pid", read("/proc/self/stat"))
        become(spec, spec["argv"])
    except (OSError, ValueError) as error:
        os.write(errors, describe(error).encode(errors="replace"))


def run_beside(folder: str, pid: str, argv: list[str]) -> None:
    try:
        spec = marshal.loads(read(f"{folder}/spec"))
        if os.isatty(0):
            os.close(os.open(os.ttyname(0), os.O_RDWR))  # This makes it the controlling terminal.
        confine(spec)
        if spec["mounts"]:
            enter(f"/proc/{pid}/ns/mnt", CLONE_NEWNS)
        become(spec, argv)
    except (OSError, ValueError) as error:
        print(describe(error), file=sys.stderr)


if __name__ == "__main__":
    if sys.argv[1] == "task":
        run_task(int(sys.argv[2]))
    else:
        run_beside(sys.argv[2], sys.argv[3], sys.argv[4:])
    sys.exit(127)
