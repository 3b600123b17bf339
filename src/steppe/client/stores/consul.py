"""The Consul agent that the `consul` block names."""

import base64
import os
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from steppe.client.stores.http import JsonApi, Reply, Tls
from steppe.model.record import SECOND_NS, replace
from steppe.specs.agent_config import ConsulConfig

WAIT_S = 300
# As in Nomad, a setting that the agent file leaves out may be in the agent's environment. An address never is.
_VARIABLES = {
    "token": "CONSUL_HTTP_TOKEN",
    "auth": "CONSUL_HTTP_AUTH",
    "ca_file": "CONSUL_CACERT",
    "cert_file": "CONSUL_CLIENT_CERT",
    "key_file": "CONSUL_CLIENT_KEY",
}
Params = Mapping[str, str] | list[tuple[str, str]]


class Consul(JsonApi):
    def __init__(self, config: ConsulConfig) -> None:
        settings = {
            name: getattr(config, name) or os.environ.get(variable, "") for name, variable in _VARIABLES.items()
        }
        config = replace(config, **settings)
        address = (
            config.address if "://" in config.address else f"{'https' if config.ssl else 'http'}://{config.address}"
        )
        tls = Tls(config.ca_file, cert_file=config.cert_file, key_file=config.key_file, verify=config.verify_ssl)
        super().__init__("Consul", address, tls)
        self._config = config

    async def call(
        self, method: str, path: str, body: object = None, params: Params | None = None, wait_s: float = 0
    ) -> Reply:
        config = self._config
        headers = {
            "X-Consul-Token": config.token,
            "Authorization": config.auth and f"Basic {base64.b64encode(config.auth.encode()).decode()}",
        }
        return await self.send(method, path, body, params or {}, headers, config.timeout_ns / SECOND_NS + wait_s)

    async def follow(self, path: str, params: tuple[tuple[str, str], ...]) -> AsyncGenerator[Any, None]:
        """What is at `path` now, and again whenever it may have changed."""
        index = 0
        while True:
            asked = [*params, ("index", str(index)), ("wait", f"{WAIT_S}s")]
            reply = await self.call("GET", path, params=asked, wait_s=WAIT_S * 1.1 if index else 0)
            # An index that goes back means that Consul's state was restored.
            index = 0 if reply.index < index else max(reply.index, 1)
            yield reply.data
