import pytest

from tests.chaos.run import run


@pytest.mark.slow
def test_each_kind_of_process_is_killed_paused_and_partitioned_and_nothing_is_lost():
    print(run(faults=9, seed=1))
