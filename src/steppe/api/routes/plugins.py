"""CSI plugins. They are not stored: a plugin exists while some node runs it."""

from aiohttp import web

from steppe.api.call import Call
from steppe.api.lists import LIST_PARAMS, Listing, list_rows
from steppe.api.permissions import PLUGIN_LIST, PLUGIN_READ, in_namespace
from steppe.api.table import Routes
from steppe.api.views.common import Json
from steppe.api.views.volumes import plugin_document, plugin_stub
from steppe.errors import Invalid, NotFound
from steppe.state.snapshot import View
from steppe.state.volumes import NODES_BY_PLUGIN

ROUTES = Routes()
LISTING: Listing[str] = Listing(str, plugin_stub)
READ_JOBS = in_namespace("read-job")


@ROUTES.get("/v1/plugins", "List CSI plugins", PLUGIN_LIST, *LIST_PARAMS, "type")
async def plugins(call: Call) -> web.StreamResponse:
    if call.text("type", "csi") != "csi":
        raise Invalid('the query parameter "type" must be csi')
    return await list_rows(call, LISTING, lambda view: view.groups(NODES_BY_PLUGIN))


@ROUTES.get("/v1/plugin/csi/{plugin*}", "Read a CSI plugin", PLUGIN_READ)
async def plugin(call: Call) -> Json:
    def read(view: View) -> Json:
        if not view.count(NODES_BY_PLUGIN, call.path("plugin")):
            raise NotFound("plugin not found")
        return plugin_document(view, call.path("plugin"), lambda namespace: call.may(namespace, READ_JOBS))

    return await call.read(read)
