"""examples/web.nomad.hcl, under steady requests."""

import contextlib
import http.client
import threading

import pytest

from tests.support import needs
from tests.support.cluster import Cluster, free_port, until
from tests.support.hashicorp import Consul

pytestmark = pytest.mark.slow

EXAMPLE = needs.ROOT / "examples" / "web.nomad.hcl"


def fetch(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/")
        reply = connection.getresponse()
        return reply.status, reply.read().decode().strip()


@contextlib.contextmanager
def steady_requests(port):
    """Yields the list of their outcomes."""
    outcomes, done = [], threading.Event()

    def keep_asking():
        while not done.wait(0.01):
            try:
                outcomes.append(fetch(port))
            except (OSError, http.client.HTTPException) as error:
                outcomes.append((0, repr(error)))

    thread = threading.Thread(target=keep_asking)
    thread.start()
    try:
        yield outcomes
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("with_consul", [False, True], ids=["alone", "consul"])
def test_an_update_a_drain_and_a_bad_version_fail_no_request(with_consul, tmp_path):
    needs.program("nginx", "nginx-light")
    port = free_port()
    with contextlib.ExitStack() as stack:
        consul = stack.enter_context(Consul(tmp_path)) if with_consul else None
        cluster = stack.enter_context(Cluster())
        agents = cluster.add_clients("n1", "n2", settings=consul.settings if consul else "")

        def run(*variables):
            flags = [word for variable in (f"port={port}", *variables) for word in ("-var", variable)]
            cluster.cli("job", "run", "-detach", *flags, EXAMPLE)

        def deployed(version):
            def outcome():
                found = {each["JobVersion"]: each["Status"] for each in cluster.get("job/web/deployments")}
                return found.get(version) in ("successful", "failed") and found[version]

            return until(f"the deployment of version {version}", outcome)

        def all_serve(release):
            wanted = {(200, f"release {release}, replica {index}") for index in range(3)}
            until(f"all to serve release {release}", lambda: {fetch(port) for _ in range(12)} == wanted)

        run()
        assert deployed(0) == "successful"
        all_serve(1)
        assert len(consul.call("GET", "catalog/service/web") if consul else cluster.get("service/web")) == 3
        with steady_requests(port) as outcomes:
            run("release=2")
            assert deployed(1) == "successful"
            all_serve(2)

            allocs = cluster.running("web", 4)
            proxy = next(alloc for alloc in allocs if alloc["TaskGroup"] == "proxy")
            other = next(agent.node_id for agent in agents if agent.node_id != proxy["NodeID"])
            assert other in {alloc["NodeID"] for alloc in allocs}
            cluster.put(f"node/{other}/drain", {"DrainSpec": {"Deadline": 600 * 10**9}})
            until("the drain to end", lambda: not cluster.get(f"node/{other}")["DrainStrategy"])
            assert other not in {alloc["NodeID"] for alloc in cluster.running("web", 4)}
            all_serve(2)

            run("release=3", "broken=true")
            assert (deployed(2), deployed(3)) == ("failed", "successful")
            all_serve(2)
    print(f"{len(outcomes)} requests")
    assert len(outcomes) > 200
    assert [outcome for outcome in outcomes if outcome[0] != 200] == []
