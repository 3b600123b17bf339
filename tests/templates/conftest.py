import pytest

from tests.support.cluster import Cluster


@pytest.fixture(scope="module")
def cluster():
    with Cluster(client=True, server='oidc_issuer = "https://steppe.test"') as running:
        yield running
