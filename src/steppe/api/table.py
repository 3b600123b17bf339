"""The route table. Dispatch, access control and the OpenAPI description are all made from it."""

import importlib
import pkgutil
import typing
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import steppe.api.routes
from steppe.api.bodies import Body
from steppe.api.permissions import Permission

Handler = Callable[..., Coroutine[Any, Any, object]]
H = TypeVar("H", bound=Handler)


@dataclass(frozen=True, slots=True)
class Route:
    """In `path`, `{name}` is one segment, and `{name*}` may hold slashes. `params` are its own query parameters."""

    methods: tuple[str, ...]
    path: str
    summary: str
    permission: Permission
    handler: Handler
    body: type[Body] | None
    params: tuple[str, ...]

    @property
    def writes(self) -> bool:
        return "GET" not in self.methods


class Routes(list[Route]):
    """A module's routes. A handler takes a `Call`, and a parameter `body` whose annotation is the body's type."""

    def get(self, path: str, summary: str, permission: Permission, *params: str) -> Callable[[H], H]:
        return self.add(("GET",), path, summary, permission, *params)

    def put(self, path: str, summary: str, permission: Permission, *params: str) -> Callable[[H], H]:
        return self.add(("PUT", "POST"), path, summary, permission, *params)

    def delete(self, path: str, summary: str, permission: Permission, *params: str) -> Callable[[H], H]:
        return self.add(("DELETE",), path, summary, permission, *params)

    def add(
        self, methods: tuple[str, ...], path: str, summary: str, permission: Permission, *params: str
    ) -> Callable[[H], H]:
        if not isinstance(permission, Permission):
            raise TypeError(f"the route {path} declares no permission")

        def register(handler: H) -> H:
            body: Any = typing.get_type_hints(handler).get("body")
            self.append(Route(methods, path, summary, permission, handler, body, params))
            return handler

        return register


def load_routes(modules: Iterable[str] | None = None) -> list[Route]:
    """The routes of the named modules of `steppe.api.routes`, or of all."""
    if modules is None:
        modules = [module.name for module in pkgutil.iter_modules(steppe.api.routes.__path__)]
    routes: list[Route] = []
    for name in modules:
        routes += importlib.import_module(f"steppe.api.routes.{name}").ROUTES
    seen = set()
    for key in ((method, route.path) for route in routes for method in route.methods):
        if key in seen:
            raise ValueError(f"two routes claim {' '.join(key)}")
        seen.add(key)
    return routes
