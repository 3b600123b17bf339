"""A restore moves no disk, so it must not forget where one is."""

import io

import pytest

from steppe.server.allocs import replace_alloc
from steppe.server.snapshots.archive import write_archive
from steppe.server.snapshots.restore import restore
from tests.sim.cluster import job
from tests.sim.storage import StorageCluster, csi


@pytest.mark.parametrize(("attaches", "cut_off"), [(True, False), (False, False), (False, True)])
def test_a_volume_that_moved_since_the_snapshot_keeps_one_writer(attaches, cut_off):
    with StorageCluster(attaches=attaches) as sim:
        sim.add_nodes("n1", "n2")
        sim.csi_volume("v")
        sim.run(job("db", group=csi("v")))
        sim.wait(15)
        (first,), file = sim.live("db"), io.BytesIO()
        write_archive(file, sim.view, sim.now_ns())
        sim.drain("n1")
        sim.wait(150)
        assert (first.node_id, sim.places("db")) == ("n1", {0: "n2"})
        sim.cut("n2", cut_off)
        file.seek(0)
        sim.do(restore(sim.server, file))
        sim.wait(2)
        sim.write(replace_alloc, first.id)
        sim.wait(400)
        assert sum(len(node.running()) for node in sim.nodes.values()) == 1 and not sim.breaches
        assert [link.state for link in sim.links() if link.node_id == "n2"] == ["needs-fence"] or not cut_off
