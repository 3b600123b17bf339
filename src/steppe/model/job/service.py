"""Services and their health checks."""

from typing import Any

from msgspec import field

from steppe.model.job.block import Block
from steppe.model.job.identity import Identity
from steppe.model.record import SECOND_NS


class CheckRestart(Block, frozen=True):
    limit: int = 0
    grace_ns: int = SECOND_NS
    ignore_warnings: bool = False


class Check(Block, frozen=True):
    """The service's `check_restart` and `on_update` are already merged in."""

    name: str = ""
    type: str = ""
    command: str = ""
    args: tuple[str, ...] = ()
    path: str = ""
    protocol: str = ""
    port_label: str = ""
    expose: bool = False
    address_mode: str = ""
    interval_ns: int = 0
    timeout_ns: int = 0
    initial_status: str = ""
    notes: str = ""
    tls_server_name: str = ""
    tls_skip_verify: bool = False
    method: str = ""
    header: dict[str, tuple[str, ...]] = field(default_factory=dict)
    body: str = ""
    check_restart: CheckRestart | None = None
    grpc_service: str = ""
    grpc_use_tls: bool = False
    task_name: str = ""
    success_before_passing: int = 0
    failures_before_critical: int = 0
    failures_before_warning: int = 0
    on_update: str = "require_healthy"


class ServiceWeights(Block, frozen=True):
    passing: int = 1
    warning: int = 1


class Service(Block, frozen=True):
    name: str = ""
    task_name: str = ""
    port_label: str = ""
    address_mode: str = "auto"
    address: str = ""
    enable_tag_override: bool = False
    tags: tuple[str, ...] = ()
    canary_tags: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    connect: dict[str, Any] | None = None
    meta: dict[str, str] = field(default_factory=dict)
    canary_meta: dict[str, str] = field(default_factory=dict)
    tagged_addresses: dict[str, str] = field(default_factory=dict)
    weights: ServiceWeights | None = None
    namespace: str = "default"
    on_update: str = "require_healthy"
    provider: str = "consul"
    cluster: str = "default"
    identity: Identity | None = None
    kind: str = ""
