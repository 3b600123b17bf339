import pytest

from tests.support.etcd import EtcdCluster


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with EtcdCluster.of(tmp_path_factory.mktemp("etcd")) as cluster:
        yield cluster
