"""Known ways in which a filter on volumes has been wrong."""

import random

import pytest

from steppe.model.node import StaticVolume
from steppe.model.record import replace
from tests.sim.cluster import job
from tests.sim.storage import PLUGIN, StorageCluster, csi, host


@pytest.mark.parametrize("seed", range(5))
def test_first_miss_ends_search(seed):
    with StorageCluster(seed) as sim:
        for number, zone in enumerate(random.Random(seed).sample("abcd" * 3, 12)):
            sim.add_node(f"n{number}", datacenter=zone, node_class="same")
        sim.csi_volume("v[0]", "a")
        sim.csi_volume("v[1]", "b")
        sim.run(job("db", 2, group=csi("v", per_alloc=True)))
        sim.wait(3)
        assert {index: sim.nodes[name].zone for index, name in sim.places("db").items()} == {0: "a", 1: "b"}


def test_topology_exact_match():
    with StorageCluster() as sim:
        for name, zone in (("n1", "b"), ("n2", "a")):
            node = sim.add_node(name, datacenter=zone)
            node.power_off()
            upgraded = replace(node.node.csi_nodes[PLUGIN], topology={"Zone": zone, "os": "linux"})
            node.node = replace(node.node, csi_nodes={PLUGIN: upgraded})
            node.power_on()
        sim.wait(3)
        assert sim.node("n2").csi_nodes[PLUGIN].topology["os"] == "linux"
        sim.csi_volume("v", "a")
        sim.run(job("db", group=csi("v")))
        sim.wait(3)
        assert sim.places("db") == {0: "n2"}


@pytest.mark.parametrize("labels", ["ab", "ba"])
def test_one_volume_passes_all(labels):
    with StorageCluster() as sim:
        sim.add_node("n1", cpu=200, memory=200)
        sim.add_node("n2", static_volumes={"logs": StaticVolume("/logs")})
        sim.host_volume("data", "n1")
        sim.host_volume("data", "n2")
        sim.run(job("db", group=host("data", label=labels[0], sticky=True) + host("logs", label=labels[1])))
        sim.wait(3)
        assert sim.places("db") == {0: "n2"}
