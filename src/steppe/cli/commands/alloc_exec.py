"""`alloc exec` and `job action`."""

import json
import sys

from steppe.cli import lookup
from steppe.cli.command import Call, command
from steppe.cli.flags import UsageError, option, switch
from steppe.transport import Query

_FLAGS = (
    option("task", "NAME", "The task, if the allocation has several."),
    option("group", "NAME", "The group from which to pick an allocation."),
    switch("i", "Pass standard input on. Default: true."),
    switch("t", "Give the command a terminal. Default: true if this is one."),
    option("e", "CHARACTER", "At the start of a line, this and a full stop end the session. Default: ~. Or: none."),
)


def _attach(call: Call, path: str, query: Query) -> int:
    interactive = call.flags.on("i", True)
    tty = call.flags.on("t", interactive and sys.stdin.isatty() and sys.stdout.isatty())
    escape = call.flags.text("e", "~")
    if tty and not interactive:
        raise UsageError("-i must be enabled if running with tty")
    if tty and not sys.stdin.isatty():
        raise UsageError("-t needs a terminal on standard input")
    if escape != "none" and len(escape.encode()) != 1:
        raise UsageError("-e requires 'none' or a single character")
    from steppe.cli.session import attach

    target = call.api.target(path, {**query, "tty": tty})
    return attach(call, target, interactive=interactive, tty=tty, escape=b"" if escape == "none" else escape.encode())


@command(
    "<allocation> <command>...",
    switch("job", "Take the first argument as a job, and use one of its allocations."),
    *_FLAGS,
    examples=("c62ca920 /bin/sh", "-job -task redis cache redis-cli ping"),
    doing="executing command",
    flags_first=True,
)
def execute(call: Call) -> int:
    """The command runs in the task's environment, and its exit code becomes this one's."""
    alloc = lookup.allocation_or_job(call, call.flags.text("task"))
    query = {
        "namespace": alloc["Namespace"],
        "task": lookup.task(alloc, call.flags.text("task")),
        "command": json.dumps(call.args[1:]),
    }
    return _attach(call, f"/v1/client/allocation/{alloc['ID']}/exec", query)


@command(
    "<action>",
    option("job", "ID", "The job that defines the action. Required."),
    option("alloc", "ID", "The allocation to run it in. Default: one of the job's."),
    *_FLAGS,
    examples=("-job db -group main -task postgres vacuum",),
    doing="running action",
)
def action(call: Call) -> int:
    """An action is a command that a task names in an `action` block. Its exit code becomes this one's."""
    flags = call.flags
    if not flags.text("job"):
        raise UsageError("A job ID is required: give it with -job")
    ref = lookup.job(call, flags.text("job"))
    if flags.text("alloc"):
        alloc = lookup.allocation(call, flags.text("alloc"))
    else:
        alloc = lookup.allocation_of_job(call, ref.id, flags.text("group"), flags.text("task"))
    query = {
        **ref.scope,
        "action": call.args[0],
        "allocID": alloc["ID"],
        "group": alloc["TaskGroup"],
        "task": lookup.task(alloc, flags.text("task")),
    }
    return _attach(call, f"{ref.path}/action", query)
