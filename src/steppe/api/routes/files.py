"""An allocation's files and logs."""

import asyncio
from typing import TypeVar

from aiohttp import web

from steppe.api.call import Call
from steppe.api.frames import send_chunks
from steppe.api.lookups import asked_alloc
from steppe.api.permissions import Source, in_namespace
from steppe.api.table import Routes
from steppe.api.views.common import Json
from steppe.api.views.usage import file_document
from steppe.errors import Invalid, Unavailable
from steppe.model.alloc import Alloc
from steppe.rpc import allocs as rpc
from steppe.rpc.channel import Channel
from steppe.rpc.methods import StreamMethod
from steppe.rpc.peer import CALL_TIMEOUT_S

Request = TypeVar("Request")

ROUTES = Routes()
READ_FS = in_namespace("read-fs", source=Source.OBJECT)
READ_LOGS = in_namespace("read-logs", "read-fs", source=Source.OBJECT)


@ROUTES.get("/v1/client/fs/ls/{alloc}", "List a folder of an allocation", READ_FS, "path")
async def list_files(call: Call) -> list[Json]:
    alloc = asked_alloc(call, call.view)
    found = await call.server.clients.call(
        alloc.node_id, rpc.LIST_FILES, rpc.FilePath(alloc.id, call.text("path", "/"))
    )
    return [file_document(info) for info in found.files]


@ROUTES.get("/v1/client/fs/stat/{alloc}", "Describe a file of an allocation", READ_FS, "path")
async def stat_file(call: Call) -> Json:
    alloc = asked_alloc(call, call.view)
    request = rpc.FilePath(alloc.id, call.text("path", "/"))
    return file_document(await call.server.clients.call(alloc.node_id, rpc.STAT_FILE, request))


@ROUTES.get("/v1/client/fs/cat/{alloc}", "Read a file of an allocation", READ_FS, "path")
async def read_file(call: Call) -> web.StreamResponse:
    alloc = asked_alloc(call, call.view)
    return await _relay(call, alloc, rpc.READ_FILE, rpc.ReadFile(alloc.id, call.needed("path")), plain=True)


@ROUTES.get("/v1/client/fs/readat/{alloc}", "Read part of a file", READ_FS, "path", "offset", "limit")
async def read_part(call: Call) -> web.StreamResponse:
    alloc = asked_alloc(call, call.view)
    limit = 0 if call.text("limit") == "-1" else call.number("limit")  # Nomad's CLI says -1 for no limit.
    request = rpc.ReadFile(alloc.id, call.needed("path"), call.number("offset"), limit)
    return await _relay(call, alloc, rpc.READ_FILE, request, plain=True)


@ROUTES.get("/v1/client/fs/stream/{alloc}", "Follow a file", READ_FS, "path", "offset", "origin", "follow")
async def follow_file(call: Call) -> web.StreamResponse:
    alloc = asked_alloc(call, call.view)
    path, offset = call.needed("path"), call.number("offset")
    request = rpc.ReadFile(alloc.id, path, offset, from_end=_from_end(call), follow=call.flag("follow", True))
    return await _relay(call, alloc, rpc.READ_FILE, request, plain=False)


@ROUTES.get(
    "/v1/client/fs/logs/{alloc}",
    "Read or follow a task's log",
    READ_LOGS,
    *("task", "type", "offset", "origin", "follow", "plain"),
)
async def read_logs(call: Call) -> web.StreamResponse:
    alloc = asked_alloc(call, call.view)
    if (kind := call.text("type")) not in ("stdout", "stderr"):
        raise Invalid("the query parameter 'type' must be stdout or stderr")
    request = rpc.ReadLogs(
        alloc.id, call.needed("task"), kind, call.number("offset"), _from_end(call), call.flag("follow")
    )
    return await _relay(call, alloc, rpc.READ_LOGS, request, plain=call.flag("plain"))


def _from_end(call: Call) -> bool:
    if (origin := call.text("origin", "start")) not in ("start", "end"):
        raise Invalid("the query parameter 'origin' must be start or end")
    return origin == "end"


async def _relay(
    call: Call, alloc: Alloc, method: StreamMethod[Request, None, rpc.FileChunk], request: Request, *, plain: bool
) -> web.StreamResponse:
    with call.server.clients.stream(alloc.node_id, method, request) as channel:
        await _first_word(channel)
        return await send_chunks(call, channel.receive, plain=plain, subject=alloc.job.namespace)


async def _first_word(channel: Channel[None, rpc.FileChunk]) -> None:
    """The node's first chunk is empty. Waiting for it lets a refusal be an HTTP error."""
    try:
        async with asyncio.timeout(CALL_TIMEOUT_S):
            await channel.receive()
    except TimeoutError:
        raise Unavailable(f"the node did not answer within {CALL_TIMEOUT_S} s") from None
