"""Leases, rotation and what a node may ask for, on a simulated clock."""

import pytest

from steppe.errors import Conflict, PermissionDenied, SteppeError
from steppe.model.keys import KeyState
from steppe.model.record import SECOND_NS, replace
from steppe.model.variable import Lock
from steppe.model.workload import Workload
from steppe.rpc.identities import Signing
from steppe.server.variables import changes
from steppe.state.variables import KEYS, VARIABLES
from tests.sim.cluster import SimCluster, job

KEY = ("default", "leader")
LOCK = Lock("mine", ttl_ns=10 * SECOND_NS, delay_ns=5 * SECOND_NS)


@pytest.fixture
def sim():
    with SimCluster() as cluster:
        yield cluster


def put(sim, key, **items):
    return sim.write(changes.put_variable, key, items, sim.do(sim.server.keyring.sealer()))


def acquire(sim):
    sim.write(changes.acquire_lock, KEY, {}, sim.do(sim.server.keyring.sealer()), LOCK)


def renew(sim):
    async def within_the_loop():
        sim.server.variables.leases.renew(sim.view, KEY, LOCK.id)

    sim.do(within_the_loop())


def is_locked(sim):
    return sim.view.get(VARIABLES, KEY).lock is not None


def test_a_lock_lasts_while_it_is_renewed_and_is_free_only_after_its_delay(sim):
    acquire(sim)
    for _ in range(5):
        sim.wait(9)
        renew(sim)
    sim.wait(14)
    with pytest.raises(Conflict, match="lapsed"):
        renew(sim)
    assert is_locked(sim)
    sim.wait(2)
    assert not is_locked(sim)


def test_a_new_leader_gives_a_lock_its_whole_time_again(sim):
    acquire(sim)
    sim.wait(9)
    sim.crash_server()
    sim.wait(12)
    assert is_locked(sim)
    sim.wait(5)
    assert not is_locked(sim)


def test_ciphertext_opens_only_at_its_own_path(sim):
    stored = put(sim, ("default", "a"), v="1")
    assert sim.server.variables.items(stored) == {"v": "1"}
    for moved in (replace(stored, path="b"), replace(stored, namespace="other")):
        with pytest.raises(SteppeError, match="cannot be decrypted"):
            sim.server.variables.items(moved)


def test_keys_rotate_by_themselves_and_stay_while_they_are_used():
    periods = {"root_key_rotation_threshold_ns": 2000, "root_key_gc_threshold_ns": 100, "root_key_gc_interval_ns": 50}
    with SimCluster(**{name: seconds * SECOND_NS for name, seconds in periods.items()}) as sim:
        first = put(sim, KEY, v="1").items.key_id
        sim.wait(1500)
        assert sorted(key.state for key in sim.view.rows(KEYS)) == [KeyState.ACTIVE, KeyState.PREPUBLISHED]
        sim.wait(1000)
        assert sim.view.get(KEYS, first).state is KeyState.INACTIVE
        assert sim.server.variables.items(sim.view.get(VARIABLES, KEY)) == {"v": "1"}
        put(sim, KEY, v="2")
        sim.wait(100)
        assert sim.view.get(KEYS, first) is None


def test_identities_are_signed_only_for_a_nodes_own_live_allocations_and_expire(sim):
    sim.add_nodes("n1", "n2")
    sim.run(job("web", task='identity {\n name = "brief"\n aud = ["nomadproject.io"]\n ttl = "1m"\n}'))
    sim.wait(5)
    (alloc,), identities = sim.live("web"), sim.server.identities
    assert sim.view.size(KEYS) == 0  # Placement has signed nothing.
    (other,) = {sim.node(name).id for name in ("n1", "n2")} - {alloc.node_id}
    with pytest.raises(PermissionDenied):
        sim.do(identities.sign(other, Signing(alloc.id, "t")))
    lasting, brief = (sim.do(identities.sign(alloc.node_id, Signing(alloc.id, "t", n))) for n in ("default", "brief"))
    assert identities.verify(brief.token) == Workload("default", "web", "g", "t", alloc.id)
    sim.wait(61)
    with pytest.raises(PermissionDenied, match="expired"):
        identities.verify(brief.token)
    identities.verify(lasting.token)
    sim.stop("web")
    sim.wait(30)
    with pytest.raises(PermissionDenied, match="has ended"):
        identities.verify(lasting.token)
    with pytest.raises(PermissionDenied):
        sim.do(identities.sign(alloc.node_id, Signing(alloc.id, "t")))


def test_a_workload_owns_only_the_paths_of_its_own_names():
    paths = ["nomad/jobs", *(f"nomad/jobs/{rest}" for rest in ("a", "a/g", "a/g/t", "a/g/u", "a/g/t/x", "ab"))]
    assert [path for path in paths if Workload("n", "a", "g", "t").owns_variable("n", path)] == paths[:4]
    assert [path for path in paths if Workload("n", "a/g", "t", "x").owns_variable("n", path)] == paths[:1]
    assert not Workload("n", "a", "g", "t").owns_variable("other", "nomad/jobs/a")
