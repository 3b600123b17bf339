"""A workload's identities, and the stores that it reaches with them."""

from typing import Any

from msgspec import field

from steppe.model.job.block import Block


class Identity(Block, frozen=True):
    name: str = ""
    audience: tuple[str, ...] = ()
    change_mode: str = ""
    change_signal: str = ""
    env: bool = False
    file: bool = False
    filepath: str = ""
    service_name: str = ""
    ttl_ns: int = 0
    extra_claims: dict[str, str] = field(default_factory=dict)


DEFAULT_IDENTITY = Identity(name="default", audience=("nomadproject.io",))


class Consul(Block, frozen=True):
    namespace: str = ""
    cluster: str = "default"
    partition: str = ""


class Vault(Block, frozen=True):
    role: str = ""
    namespace: str = ""
    cluster: str = "default"
    env: bool = True
    disable_file: bool = False
    change_mode: str = "restart"
    change_signal: str = "SIGHUP"
    allow_token_expiration: bool = False


class Secret(Block, frozen=True):
    name: str = ""
    provider: str = ""
    path: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
