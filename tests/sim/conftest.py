import pytest

from tests.sim.cluster import SimCluster


@pytest.fixture
def sim():
    with SimCluster() as cluster:
        yield cluster
