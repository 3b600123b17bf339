"""Keeps a web page from using its visitor's browser against an agent that the visitor can reach."""

import functools
import ipaddress
from typing import Final

from aiohttp import web

from steppe.errors import PermissionDenied
from steppe.model.access import glob_matches
from steppe.specs.agent_config import AgentConfig

_OWN_PAGE: Final = ("same-origin", "none")


def check_origin(request: web.Request, config: AgentConfig) -> None:
    """For a request that can change something. A browser sends those anywhere, but says where the page came from."""
    headers = request.headers
    origin, site = headers.get("Origin"), headers.get("Sec-Fetch-Site")
    if origin is not None and origin == config.http_api_response_headers.get("Access-Control-Allow-Origin"):
        return
    if site is not None:
        foreign = site not in _OWN_PAGE
    elif origin is not None:
        foreign = origin.partition("://")[2] != headers.get("Host")
    elif request.method == "GET" and "Upgrade" not in headers and headers.get("User-Agent", "").startswith("Mozilla"):
        # Over plain HTTP, the request for an image says nothing of its page.
        raise PermissionDenied("Permission denied: a browser may not change anything with GET; use PUT")
    else:
        foreign = False
    if foreign:
        raise PermissionDenied(
            f"Permission denied: a page from {(origin or 'another site')[:200]} may not change this cluster"
        )


def check_host(request: web.Request, own_names: tuple[str, ...]) -> None:
    """For an agent on loopback. A page whose name was made to resolve to 127.0.0.1 passes for the agent's own."""
    named = request.headers.get("Host", "")
    # A tunnelled request has no address. It comes from a task, or from a client that has made this check.
    if not _is_own(named, own_names) and request.remote:
        raise PermissionDenied(
            f"Permission denied: this agent is not known as {named[:200]!r}; "
            "use its address, or add the name to `http_allowed_hosts`"
        )


@functools.lru_cache(64)
def _is_own(header: str, own_names: tuple[str, ...]) -> bool:
    name = (header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]).lower().rstrip(".")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return not name or any(glob_matches(pattern.lower(), name) for pattern in own_names)
    return True
