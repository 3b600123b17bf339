"""A command inside a running task, with its input and output on a stream."""

import asyncio
import contextlib

from steppe.client.drivers.base import ExecSession, Stream
from steppe.client.hooks import TaskContext
from steppe.errors import Conflict, Invalid, NotFound
from steppe.rpc.allocs import Exec, ExecInput, ExecOutput
from steppe.rpc.channel import Channel
from steppe.waiting import first_of


async def run_command(task: TaskContext, request: Exec, channel: Channel[ExecOutput, ExecInput]) -> None:
    command = _action(task, request.action) if request.action else request.command
    if not command:
        raise Invalid("command is not present")
    if task.handle is None:
        raise Conflict(f'task "{task.name}" is not running')
    session = await task.driver.exec(task.handle, command, tty=request.tty)
    try:
        await first_of(_pass_output(session, channel), _pass_input(session, channel))
    finally:
        await session.close()


def _action(task: TaskContext, name: str) -> tuple[str, ...]:
    for action in task.task.actions:
        if action.name == name:
            return tuple(map(task.env().interpolate, (action.command, *action.args)))
    raise NotFound(f'action {name} not found in task "{task.name}"')


async def _pass_output(session: ExecSession, channel: Channel[ExecOutput, ExecInput]) -> None:
    while (output := await session.read()) is not None:
        stream, data = output
        await channel.send(ExecOutput(stdout=data) if stream is Stream.STDOUT else ExecOutput(stderr=data))
    await channel.send(ExecOutput(exit_code=await session.wait()))


async def _pass_input(session: ExecSession, channel: Channel[ExecOutput, ExecInput]) -> None:
    """It never returns: the command decides when the stream ends."""
    async for item in channel:
        with contextlib.suppress(OSError):  # The command has closed its input.
            if item.size is not None:
                await session.resize(*(min(max(0, length), 0xFFFF) for length in item.size))
            if item.stdin:
                await session.write(item.stdin)
            if item.close_stdin:
                await session.close_stdin()
    await asyncio.Event().wait()
