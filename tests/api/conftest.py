import pytest

from tests.api.inside import serve_in_process
from tests.support.cluster import Cluster


@pytest.fixture(scope="package")
def cluster():
    """A server, and the client `n1`. Each test uses jobs of its own."""
    with Cluster(settings="telemetry {\n prometheus_metrics = true\n}") as running:
        running.add_client(
            "n1", settings="telemetry {\n publish_node_metrics = true\n publish_allocation_metrics = true\n}"
        )
        yield running


@pytest.fixture
async def api():
    async with serve_in_process() as served:
        yield served
