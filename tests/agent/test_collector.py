"""The cycle collector may pass over a growing state, and must still free garbage."""

import gc
import weakref

import pytest

from steppe.agent.collector import BURST_S, SKIPS_IN_A_BURST, YOUNG_OBJECTS, YOUNG_ROWS, Churn, Freezer


class Knot:
    def __init__(self):
        self.me = self


@pytest.fixture
def clock():
    """A list that holds the time. Collections happen only when a test asks for one."""
    now_s = [0.0]
    gc.collect()
    gc.freeze()
    gc.disable()
    gc.callbacks.append(freezer := Freezer(lambda: now_s[0]))
    yield now_s
    gc.callbacks.remove(freezer)
    gc.unfreeze()
    gc.enable()


def garbage_is_freed():
    knots = [Knot() for _ in range(YOUNG_OBJECTS)]
    probe = weakref.ref(knots[0])
    del knots
    gc.collect(0)
    return probe() is None


def test_steady_garbage_is_always_freed(clock):
    assert all(garbage_is_freed() for _ in range(3))


def test_garbage_that_begins_in_a_burst_is_noticed_within_the_skips(clock):
    gc.collect(0)
    freed = [garbage_is_freed() for _ in range(SKIPS_IN_A_BURST + 3)]
    assert freed == [False] * SKIPS_IN_A_BURST + [True] * 3


def test_nothing_is_passed_over_after_a_burst(clock):
    gc.collect(0)
    clock[0] += BURST_S
    assert garbage_is_freed()


def test_changed_rows_bring_a_collection_on(clock):
    gc.enable()
    gc.collect(0)
    clock[0] += BURST_S
    churn, probe = Churn(), weakref.ref(Knot())
    churn.add(YOUNG_ROWS - 1)
    assert probe() is not None
    churn.add(1)
    assert probe() is None
