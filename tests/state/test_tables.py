"""Indexes, tallies, the stored form and read tracking, against a plain dictionary."""

from collections import Counter
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from steppe.model.alloc import Alloc, ClientStatus, JobRef, Resources
from steppe.state import codec
from steppe.state.snapshot import Snapshot
from steppe.state.tables import ALLOC_STATUSES, ALLOCS, ALLOCS_BY_NODE
from steppe.state.tracking import TrackingView, touched
from steppe.state.transaction import Txn

NODES = ("n1", "n2", "n3")
ids = st.sampled_from(["aa1", "aa2", "aa3", "bb1", "c"])
allocs = st.builds(
    lambda name, node, status: Alloc(
        name, JobRef("default", "web", 1, 0), "g", 0, node, "e", Resources(), status=status
    ),
    ids,
    st.sampled_from(NODES),
    st.sampled_from(ClientStatus),
)
histories = st.lists(st.lists(st.lists(allocs, min_size=1, max_size=3) | ids, min_size=1, max_size=4), max_size=8)


def play(history):
    """Yields the snapshot before, the one after, the commit, and what a dictionary holds."""
    before, expected = Snapshot(), {}
    for steps in history:
        tx = Txn(before)
        for step in steps:
            if isinstance(step, str):
                tx.delete(ALLOCS, step)
                expected.pop(step, None)
            else:
                expected |= {alloc.id: alloc for alloc in tx.put_all(ALLOCS, step)}
        after, commit = tx.finish()
        yield before, after, commit, dict(expected)
        before = after


def assert_holds(view, expected):
    assert view.ordered(ALLOCS) == [expected[key] for key in sorted(expected)]
    assert view.size(ALLOCS) == len(list(view.rows(ALLOCS))) == len(expected)
    for node in NODES:
        assert view.find(ALLOCS_BY_NODE, node) == [alloc for alloc in view.ordered(ALLOCS) if alloc.node_id == node]
    counts = {group[-1]: view.count(ALLOC_STATUSES, group) for group in view.groups(ALLOC_STATUSES)}
    assert counts == Counter(alloc.status for alloc in expected.values())


@given(histories, st.integers(0, 5))
def test_every_snapshot_keeps_what_it_held(history, longest_tuple):
    with mock.patch.object(ALLOCS_BY_NODE, "longest_tuple", longest_tuple):
        for _, snapshot, _, expected in list(play(history)):
            assert_holds(snapshot, expected)
            assert snapshot.groups(ALLOCS_BY_NODE) == sorted({alloc.node_id for alloc in expected.values()})
            for node in NODES:
                assert snapshot.count(ALLOCS_BY_NODE, node) == len(snapshot.find(ALLOCS_BY_NODE, node))


@given(histories)
def test_the_log_and_a_checkpoint_each_restore_the_state(history):
    log = []
    for _, snapshot, commit, expected in play(history):
        log.append(codec.encode_commits([commit]))
        for parts in (log, codec.encode_snapshot(snapshot)):
            loader = codec.Loader()
            for part in parts:
                loader.add(part)
            restored = loader.finish()
            assert restored.index == snapshot.index
            assert_holds(restored, expected)


@given(histories, st.sampled_from(NODES), ids)
def test_a_changed_answer_always_wakes_its_query_with_a_higher_index(history, node, name):
    for read in (lambda view: view.find(ALLOCS_BY_NODE, node), lambda view: view.get(ALLOCS, name)):
        for before, after, commit, _ in play(history):
            old, new = TrackingView(before), TrackingView(after)
            if read(old) != read(new):
                assert new.read_index > old.read_index or after.index == 1
                assert old.topics & set(touched(commit, {ALLOCS, ALLOCS_BY_NODE}))


def test_a_write_elsewhere_wakes_nothing():
    here, there = (Alloc(node, JobRef("default", "web", 1, 0), "g", 0, node, "e", Resources()) for node in NODES[:2])
    *_, (before, after, commit, _) = play([[[here]], [[there]]])
    old, new = TrackingView(before), TrackingView(after)
    assert old.find(ALLOCS_BY_NODE, "n1") == new.find(ALLOCS_BY_NODE, "n1") and old.read_index == new.read_index
    assert not old.topics & set(touched(commit, {ALLOCS, ALLOCS_BY_NODE}))
