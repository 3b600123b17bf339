import pytest

from tests.support.cluster import Cluster


@pytest.fixture(scope="module")
def agent():
    """The environment for reaching an agent that is both server and client."""
    with Cluster(client=True) as cluster:
        yield {"NOMAD_ADDR": cluster.server.address}
