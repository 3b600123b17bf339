"""The service catalogue, and the results of checks."""

import re
from collections import defaultdict

from aiohttp import web

from steppe.api.call import ALL_NAMESPACES, Call
from steppe.api.lists import LIST_PARAMS, Listing, list_rows, matching_rows
from steppe.api.lookups import READ_ITS_JOB, READ_JOB, asked_alloc, asked_job
from steppe.api.permissions import Source, in_namespace
from steppe.api.table import Routes
from steppe.api.views.common import Json
from steppe.api.views.services import check_document, registration_document
from steppe.errors import Invalid
from steppe.model.access import READ_SERVICES
from steppe.model.service import Registration, choose
from steppe.rpc.services import READ_CHECKS
from steppe.server.services.changes import delete_registration
from steppe.state.services import SERVICES, SERVICES_BY_ALLOC, SERVICES_BY_JOB, SERVICES_BY_NAMESPACE, instances_of
from steppe.state.snapshot import View

ROUTES = Routes()
LIST = in_namespace("read-job", READ_SERVICES, source=Source.ROWS)
READ = in_namespace("read-job", READ_SERVICES)
DELETE = in_namespace("submit-job", "delete-service-registration")
_CHOICE = re.compile(r"([0-9]{1,9})\|(.+)", re.DOTALL)
_BY_NAME: Listing[Registration] = Listing(lambda each: each.name, registration_document, lambda each: each.namespace)
_BY_ID: Listing[Registration] = Listing(lambda each: each.id, registration_document, lambda each: each.namespace)


@ROUTES.get("/v1/services", "List the services' names and tags", LIST, "prefix", "filter")
async def list_services(call: Call) -> list[Json]:
    def rows(view: View) -> list[Registration]:
        everywhere = call.namespace == ALL_NAMESPACES
        return list(view.rows(SERVICES)) if everywhere else view.find(SERVICES_BY_NAMESPACE, call.namespace)

    tags: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for each in await matching_rows(call, _BY_NAME, rows, call.text("filter")):
        tags[each.namespace][each.name].update(each.tags)
    return [
        {"Namespace": space, "Services": [{"ServiceName": name, "Tags": sorted(named[name])} for name in sorted(named)]}
        for space, named in sorted(tags.items())
    ]


@ROUTES.get("/v1/service/{service}", "List a service's instances", READ, *LIST_PARAMS, "choose")
async def read_service(call: Call) -> web.StreamResponse:
    def rows(view: View) -> list[Registration]:
        return instances_of(view, call.namespace, call.path("service"))

    if not (text := call.text("choose")):
        return await list_rows(call, _BY_ID, rows)
    if (choice := _CHOICE.fullmatch(text)) is None:
        raise Invalid(f"malformed choose parameter {text[:40]!r}: it must be NUMBER|KEY")
    chosen = choose(await matching_rows(call, _BY_ID, rows, call.text("filter")), int(choice[1]), choice[2])
    return call.reply([registration_document(call.view, each) for each in chosen])


@ROUTES.delete("/v1/service/{service}/{registration*}", "Remove one instance", DELETE)
async def delete_instance(call: Call) -> None:
    await call.write(delete_registration, call.namespace, call.path("service"), call.path("registration"))


@ROUTES.get("/v1/job/{job*}/services", "List a job's service instances", READ_JOB)
async def job_services(call: Call) -> list[Json]:
    return await call.read(lambda view: _documents(view, view.find(SERVICES_BY_JOB, asked_job(call, view).key)))


@ROUTES.get("/v1/allocation/{alloc}/services", "List an allocation's service instances", READ_ITS_JOB)
async def alloc_services(call: Call) -> list[Json]:
    return await call.read(lambda view: _documents(view, view.find(SERVICES_BY_ALLOC, asked_alloc(call, view).id)))


@ROUTES.get("/v1/client/allocation/{alloc}/checks", "Read the results of an allocation's checks", READ_ITS_JOB)
@ROUTES.get("/v1/allocation/{alloc}/checks", "Read the results of an allocation's checks", READ_ITS_JOB)
async def alloc_checks(call: Call) -> Json:
    alloc = asked_alloc(call, call.view)
    reports = await call.server.clients.call(alloc.node_id, READ_CHECKS, alloc.id)
    return {report.id: check_document(alloc, report) for report in reports}


def _documents(view: View, found: list[Registration]) -> list[Json]:
    return [registration_document(view, each) for each in found]
