"""Each invariant notices the damage that it is for."""

import pytest

from steppe.model.alloc import Resources
from steppe.model.node import NodeStatus
from steppe.model.record import replace
from steppe.state.invariants import violations
from steppe.state.tables import ALLOCS, DEPLOYMENTS, JOB_VERSIONS, JOBS, NODES, SLOTS, version_key
from steppe.state.transaction import Txn
from tests.sim.cluster import SimCluster, job

DAMAGE = {
    "holds no role": lambda tx, a: tx.put(ALLOCS, replace(a, id="twin")),
    "not a live allocation": lambda tx, a: tx.delete(ALLOCS, a.id),
    "two roles": lambda tx, a: tx.put(SLOTS, replace(tx.ordered(SLOTS)[0], canary=a.id)),
    "overcommitted: memory": lambda tx, a: tx.put(ALLOCS, replace(a, resources=Resources(1, 10**6))),
    "port collision": lambda tx, a: tx.put(ALLOCS, replace(a, ports=a.ports * 2)),
    "version that is gone": lambda tx, a: tx.delete(JOB_VERSIONS, version_key(a.job)),
    "node is gone": lambda tx, a: tx.delete(NODES, a.node_id),
    "on a node that is down": lambda tx, a: tx.put(NODES, replace(tx.need(NODES, "n1"), status=NodeStatus.DOWN)),
    "has no job": lambda tx, a: tx.delete(JOBS, a.job.key),
    "has 2 deployments": lambda tx, a: tx.put(DEPLOYMENTS, replace(tx.need(DEPLOYMENTS, a.deployment_id), id="twin")),
}


@pytest.mark.parametrize("complaint", DAMAGE)
def test_damage_is_named(complaint):
    with SimCluster() as sim:
        sim.add_node("n1")
        sim.run(job("web", group='network {\nport "http" {}\n}'))
        sim.wait(5)
        tx = Txn(sim.view)
        assert not list(violations(tx))
        DAMAGE[complaint](tx, sim.live("web")[0])
        assert any(complaint in found for found in violations(tx))
