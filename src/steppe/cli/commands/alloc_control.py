"""Commands that act on one allocation."""

from steppe.cli import lookup, monitor
from steppe.cli.command import DETACH, VERBOSE, Call, command
from steppe.cli.flags import UsageError, option, switch
from steppe.transport import Document

_TASK = option("task", "NAME", "Only this task.")


def _ask_node(call: Call, action: str, task_field: str, request: Document) -> None:
    name = lookup.task_argument(call)
    alloc = lookup.allocation(call, call.args[0])
    request = {**request, task_field: name and lookup.task(alloc, name)}
    with call.out.waiting("Waiting for the node"):
        call.api.put(f"/v1/client/allocation/{alloc['ID']}/{action}", request, {"namespace": alloc["Namespace"]})


@command(
    "<allocation> [<task>]",
    option("s", "SIGNAL", "The signal. Default: SIGKILL."),
    _TASK,
    VERBOSE,
    examples=("-s SIGHUP c62ca920 nginx",),
    doing="signalling allocation",
)
def send_signal(call: Call) -> None:
    """With no task, every running task gets the signal."""
    _ask_node(call, "signal", "Task", {"Signal": call.flags.text("s", "SIGKILL")})


@command(
    "<allocation> [<task>]",
    switch("all-tasks", "Also run again the tasks that have finished, such as prestart tasks."),
    _TASK,
    VERBOSE,
    examples=("c62ca920", "c62ca920 nginx"),
    doing="restarting allocation",
)
def restart(call: Call) -> None:
    """With no task, every running task is restarted."""
    if call.flags.on("all-tasks") and lookup.task_argument(call):
        raise UsageError("-all-tasks cannot be used with a task's name")
    _ask_node(call, "restart", "TaskName", {"AllTasks": call.flags.on("all-tasks")})


@command(
    "<allocation>",
    switch("no-shutdown-delay", "Skip the shutdown_delay of the group and its tasks."),
    DETACH,
    VERBOSE,
    examples=("c62ca920",),
    doing="stopping allocation",
)
def stop(call: Call) -> int:
    alloc = lookup.allocation(call, call.args[0])
    scope = {"namespace": alloc["Namespace"]}
    query = {**scope, "no_shutdown_delay": call.flags.on("no-shutdown-delay") or None}
    eval_id = call.api.put(f"/v1/allocation/{alloc['ID']}/stop", None, query)["EvalID"]
    if call.flags.on("detach"):
        call.out.say(eval_id)
        return 0
    return monitor.follow_evaluation(call, eval_id, scope)
