"""Running a command inside a task, over a websocket of Nomad's JSON frames."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Annotated, Any, Final

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from steppe.api.authorisers import SUBPROTOCOL
from steppe.api.bodies import Body, decode_body
from steppe.api.call import Call, encode_json
from steppe.api.lookups import asked_alloc
from steppe.api.permissions import Permission, Source, in_namespace
from steppe.api.table import Routes
from steppe.api.views.common import Json
from steppe.errors import Invalid, SteppeError, Unavailable
from steppe.model.alloc import Alloc
from steppe.rpc.allocs import EXEC, Exec, ExecInput, ExecOutput
from steppe.rpc.channel import Channel
from steppe.state.queries import group_of

ROUTES = Routes()
RUN_INSIDE: Final = in_namespace("alloc-exec", source=Source.OBJECT)
RUN_ON_NODE: Final = in_namespace("alloc-node-exec", source=Source.OBJECT)
RECHECK_S: Final = 1
MAX_FRAME_BYTES: Final = 1 << 20
_CLOSE_REASON_BYTES: Final = 123

Cells = Annotated[int, msgspec.Meta(ge=0, le=65535)]
Session = Channel[ExecInput, ExecOutput]


class Stdin(Body, frozen=True):
    data: bytes = b""
    close: bool = False


class Size(Body, frozen=True):
    height: Cells = 0
    width: Cells = 0


class InputFrame(Body, frozen=True):
    stdin: Stdin | None = None
    tty_size: Size | None = msgspec.field(default=None, name="tty_size")


@ROUTES.get("/v1/client/allocation/{alloc}/exec", "Run a command in a task", RUN_INSIDE, "task", "command", "tty")
async def run_command(call: Call) -> web.StreamResponse:
    alloc = asked_alloc(call, call.view)
    try:
        command = msgspec.json.decode(call.needed("command"), type=tuple[str, ...])
    except msgspec.DecodeError:
        command = ()
    if not command:
        raise Invalid("the query parameter 'command' must be a JSON list of words, such as [\"/bin/sh\"]")
    return await _serve(call, alloc, Exec(alloc.id, call.text("task"), command, tty=call.flag("tty")))


@ROUTES.get("/v1/job/{job*}/action", "Run one of a job's actions", RUN_INSIDE, "action", "allocID", "task", "tty")
async def run_action(call: Call) -> web.StreamResponse:
    alloc = asked_alloc(call, call.view, call.needed("allocID"))
    if alloc.job.id != call.path("job"):
        raise Invalid(f"allocation {alloc.id[:8]} does not belong to this job")
    request = Exec(alloc.id, call.needed("task"), action=call.needed("action"), tty=call.flag("tty"))
    return await _serve(call, alloc, request)


async def _serve(call: Call, alloc: Alloc, request: Exec) -> web.StreamResponse:
    tasks = [task for task in group_of(call.view, alloc).tasks if request.task in ("", task.name)]
    # A task with no isolation gives the whole machine away.
    needs = (RUN_INSIDE, RUN_ON_NODE) if any(task.driver == "raw_exec" for task in tasks) else (RUN_INSIDE,)
    _check(call, alloc, needs)
    socket = web.WebSocketResponse(protocols=(SUBPROTOCOL,), max_msg_size=MAX_FRAME_BYTES)
    if not socket.can_prepare(call.request):
        raise Invalid("this route takes a websocket")
    with call.server.clients.stream(alloc.node_id, EXEC, request) as session:
        call.stream = socket
        await socket.prepare(call.request)
        code, reason = WSCloseCode.OK, ""
        try:
            await _until_one_ends(
                _send_input(socket, session), _send_output(session, socket), _guard(call, alloc, needs)
            )
        except SteppeError as error:
            code, reason = WSCloseCode.INTERNAL_ERROR, str(error)
    await socket.close(code=code, message=reason.encode()[:_CLOSE_REASON_BYTES].decode(errors="ignore").encode())
    return socket


async def _until_one_ends(*work: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome


async def _send_input(socket: web.WebSocketResponse, session: Session) -> None:
    async for message in socket:
        if message.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
            return
        frame = decode_body(message.data.encode() if message.type is WSMsgType.TEXT else message.data, InputFrame)
        if frame.stdin is not None or frame.tty_size is not None:
            stdin, size = frame.stdin or Stdin(), frame.tty_size
            with contextlib.suppress(SteppeError):  # The command has ended, and its output says how.
                await session.send(
                    ExecInput(stdin.data, stdin.close, None if size is None else (size.height, size.width))
                )


async def _send_output(session: Session, socket: web.WebSocketResponse) -> None:
    async def send(frame: Json) -> None:
        await socket.send_str(encode_json(frame).decode())

    async for output in session:
        for name, data in (("stdout", output.stdout), ("stderr", output.stderr)):
            if data:
                await send({name: {"data": data}})
        if output.exit_code is not None:
            await send({"stdout": {"close": True}})
            await send({"stderr": {"close": True}})
            await send({"exited": True, "result": {"exit_code": output.exit_code} if output.exit_code else {}})
            return
    raise Unavailable("the node ended the session without an exit code")


async def _guard(call: Call, alloc: Alloc, needs: tuple[Permission, ...]) -> None:
    while True:
        await asyncio.sleep(RECHECK_S)
        call.identify_again()
        _check(call, alloc, needs)


def _check(call: Call, alloc: Alloc, needs: tuple[Permission, ...]) -> None:
    for permission in needs:
        call.require(alloc.job.namespace, permission)
