"""Following Consul and Vault, below the level of tasks."""

import asyncio

import pytest

from steppe.client.stores import needs, vault
from steppe.client.stores.consul import Consul
from steppe.client.stores.feeds import Feeds, Follower
from steppe.rpc.templates import Reader
from steppe.specs.agent_config import ConsulConfig, TemplateRetry
from tests.client.rig import until
from tests.support import hashicorp


class Overheard(Consul):
    """Keeps the last answer that it got."""

    last = None

    async def call(self, *arguments, **options):
        reply = await super().call(*arguments, **options)
        self.last = reply.data
        return reply


def names(entries):
    return [entry["Service"]["ID"] for entry in entries or ()]


@pytest.mark.slow
async def test_a_consul_that_comes_back_has_time_to_fill_up_again(tmp_path, monkeypatch):
    monkeypatch.setattr(needs, "REFILL_S", 600)
    with hashicorp.Consul(tmp_path) as server:
        consul, feeds = Overheard(ConsulConfig(address=server.address)), Feeds()
        need = needs.FromConsul(TemplateRetry(max_backoff_ns=10**8), consul, "/v1/health/service/web")

        async def register(name, status="passing"):
            check = {"TTL": "1h", "Status": status}
            server.call("PUT", "agent/service/register", {"ID": name, "Name": "web", "Check": check})
            await until(f"{name} to be heard of", lambda: name in names(consul.last))

        async def restart():
            server.kill()
            await until("the outage", lambda: feed.trouble)
            await asyncio.to_thread(server.start)

        feed = feeds.join(need, Follower(Reader("", "", "", ""), lambda: None))
        try:
            await register("old")
            await until("it to pass", lambda: all(each["Status"] == "passing" for each in feed.value[0]["Checks"]))
            await restart()
            await register("unchecked", "critical")
            assert names(feed.value) == ["old"]
            await register("new")
            await until("the refill", lambda: "new" in names(feed.value))
            monkeypatch.setattr(needs, "REFILL_S", 0.2)
            await restart()
            await until("patience to end", lambda: feed.value == [])
        finally:
            await feeds.close()
            await consul.close()


@pytest.mark.parametrize(("ttl", "longest_s"), [("10s", 10), (10, 10), (0, 300), ("0s", 300), ("soon", 300)])
def test_a_secret_without_a_lease_is_read_again_by_its_ttl(ttl, longest_s):
    assert longest_s / 2 < vault._lifetime_s({"data": {"ttl": ttl}}) < longest_s
