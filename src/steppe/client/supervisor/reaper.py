"""Kills what a task left behind.

The task's parent shell becomes this script once the task has ended. The shell is a subreaper, so every process that
the task started is by then a child of this one, or becomes one as its own parent dies.
"""

import os
import time

PATIENCE_S = 10
SIGKILL = 9


def kill_children() -> None:
    me = b"%d" % os.getpid()
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                if stat.read().rpartition(b")")[2].split()[1:2] == [me]:
                    os.kill(int(name), SIGKILL)
        except OSError:
            continue


def has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


if __name__ == "__main__":
    deadline = time.monotonic() + PATIENCE_S
    while has_children() and time.monotonic() < deadline:
        kill_children()
        time.sleep(0.002)
