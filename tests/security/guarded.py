"""Servers with ACLs on."""

import contextlib
import itertools

from steppe.specs.agent_config import AclConfig
from tests.api.inside import Served, serve_in_process
from tests.support.cluster import Cluster

ACL = 'bind_addr = "127.0.0.1"\nacl {\n enabled = true\n token_min_expiration_ttl = "1ms"\n}\n'
_numbers = itertools.count()


def as_token(secret):
    return {"X-Nomad-Token": secret}


class Guarded(Served):
    """Its plain calls use a management token."""

    async def token(self, *rules, **fields):
        names = [f"p{next(_numbers)}" for _ in rules]
        for name, text in zip(names, rules, strict=True):
            await self.put(f"acl/policy/{name}", {"Rules": text})
        return await self.put("acl/token", {"Type": "client", "Policies": names or ["missing"], **fields})

    async def secret(self, *rules, **fields):
        return (await self.token(*rules, **fields))["SecretID"]

    async def status(self, secret, method, path, body=None):
        async with self.http.request(method, f"/v1/{path}", json=body, headers=as_token(secret)) as reply:
            return reply.status

    async def get_as(self, secret, path):
        async with self.http.get(f"/v1/{path}", headers=as_token(secret)) as reply:
            assert reply.status == 200, await reply.text()
            return await reply.json()


@contextlib.asynccontextmanager
async def guarded_api(**settings):
    async with serve_in_process(acl=AclConfig(enabled=True, token_min_expiration_ttl_ns=1), **settings) as served:
        api = Guarded(served.host, served.http)
        api.root = await api.put("acl/bootstrap")
        api.http.session.headers.update(as_token(api.root["SecretID"]))
        yield api


@contextlib.contextmanager
def guarded_cluster(settings="", **options):
    """A real server, whose plain calls use a management token."""
    with Cluster(settings=ACL + settings, **options) as cluster:
        cluster.root = cluster.put("acl/bootstrap")["SecretID"]
        cluster.server.headers = as_token(cluster.root)
        yield cluster


def new_token(cluster, rules, **fields):
    name = f"p{next(_numbers)}"
    cluster.put(f"acl/policy/{name}", {"Rules": rules})
    return cluster.put("acl/token", {"Type": "client", "Policies": [name], **fields})
