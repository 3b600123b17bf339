"""The walk through docs/storage.md: three databases in three zones lose no row to a drain or a dead node."""

import pytest

from tests.support import needs
from tests.support.cluster import Cluster, until
from tests.volumes import rig

EXAMPLE = needs.ROOT / "examples" / "postgres-zones"
HEARTBEATS = 'min_heartbeat_ttl = "4s"\n heartbeat_grace = "8s"'


def sql(cluster, index, query):
    def answer():
        alloc = cluster.running("pg", 3)[index]
        done = cluster.cli("alloc", "exec", "-i=false", "-t=false", alloc["ID"], "psql", "-Atc", query, check=False)
        return done.returncode == 0 and done.stdout.strip()

    return until(f"instance {index} to answer", answer, 180)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_no_committed_row_is_lost():
    rig.need_loop_devices()
    needs.program("psql", "postgresql")
    needs.program("runc", "runc")
    with Cluster(server=HEARTBEATS) as cluster:
        for name in ("a1", "a2", "b1", "b2", "c1"):
            cluster.add_client(name, settings=f'datacenter = "{name[0]}"', wait=False)
        for name in cluster.clients:
            cluster.await_node(name)
        shared = ["-var", f"folder={cluster.home}/shared", "-var", f"steppe={rig.PROGRAM}"]
        cluster.cli("job", "run", "-detach", *shared, EXAMPLE / "plugin.nomad.hcl")
        rig.await_plugin(cluster.api, 5)
        cluster.cli("job", "run", "-detach", EXAMPLE / "postgres.nomad.hcl")
        for index in range(3):
            sql(cluster, index, f"create table t as select {index} as owner from generate_series(1, 1000)")
        before = [alloc["NodeName"] for alloc in cluster.running("pg", 3)]
        drained, dead, _ = sorted(before)

        cluster.cli("node", "drain", "-enable", "-yes", cluster.clients[drained].node_id)

        cluster.clients[dead].power_off()
        volume = f"volume/csi/pg%5B{before.index(dead)}%5D"
        until("a refused fence", lambda: "still has the volume open" in str(cluster.get(volume)["Attachments"]))
        rig.lose_mounts(cluster.home / dead)
        declaration = ("csi-plugin", "-dir", cluster.home / "shared" / dead[0], "-powered-off", dead)
        until("the word to be taken", lambda: cluster.cli(*declaration, check=False).returncode == 0)

        for index in range(3):
            assert sql(cluster, index, "select count(*), max(owner) from t") == f"1000|{index}"
        after = [alloc["NodeName"] for alloc in cluster.running("pg", 3)]
        assert [name[0] for name in after] == [name[0] for name in before] and not {drained, dead} & set(after)
