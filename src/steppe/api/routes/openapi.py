"""The API's description of itself, made from the route table."""

import re

import msgspec

from steppe.api.call import Call
from steppe.api.permissions import PUBLIC, Scope, Source
from steppe.api.table import Route, Routes
from steppe.api.views.common import Json
from steppe.version import VERSION

ROUTES = Routes()
_RESPONSES = {
    "200": {"description": "Success. Objects have the fields that they have in Nomad's API."},
    "default": {"description": "The cause of the failure.", "content": {"text/plain": {"schema": {"type": "string"}}}},
}


@ROUTES.get("/v1/openapi.json", "Describe this API in OpenAPI 3.1", PUBLIC)
async def read_description(call: Call) -> Json:
    return describe(call.host.routes)


def describe(routes: list[Route]) -> Json:
    bodies = list(dict.fromkeys(route.body for route in routes if route.body is not None))
    references, schemas = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    reference_of = dict(zip(bodies, references, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        operation = _operation(route)
        if route.body is not None:
            operation["requestBody"] = {"content": {"application/json": {"schema": reference_of[route.body]}}}
        paths.setdefault(route.path.replace("*}", "}"), {}).update((m.lower(), operation) for m in route.methods)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Steppe", "version": VERSION},
        "paths": dict(sorted(paths.items())),
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "apiKey", "in": "header", "name": "X-Nomad-Token"}},
        },
    }


def _operation(route: Route) -> Json:
    permission, text = route.permission, {"type": "string"}
    by_namespace = permission.scope is Scope.NAMESPACE and permission.source is not Source.OBJECT
    in_query = dict.fromkeys((*route.params, "namespace") if by_namespace else route.params)
    return {
        "summary": route.summary,
        "parameters": [
            *({"name": n, "in": "path", "required": True, "schema": text} for n in re.findall(r"\{(\w+)", route.path)),
            *({"name": name, "in": "query", "schema": text} for name in in_query),
        ],
        "responses": _RESPONSES,
        "security": [] if permission.scope is Scope.PUBLIC else [{"token": []}],
        "x-permission": {"scope": permission.scope, "anyOf": permission.any_of, "subjectFrom": permission.source},
    }
