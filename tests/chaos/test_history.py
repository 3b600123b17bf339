import pytest

from tests.chaos.history import ABSENT, Operation, Version, violations

A, B = Version(5, "a"), Version(9, "b")
WROTE_A = Operation(0, 1, A, "a", 0)


@pytest.mark.parametrize(
    "history",
    [
        [WROTE_A, Operation(0.5, 2, ABSENT), Operation(2, 3, A)],
        [WROTE_A, Operation(2, 3, A, "b", 0)],
        [WROTE_A, Operation(2, 3, None, "b", 5), Operation(4, 5, A), Operation(6, 7, B)],
        [WROTE_A, Operation(2, 3, None, "b", 5), Operation(4, 5, A)],
    ],
)
def test_a_history_that_one_register_could_give_passes(history):
    assert violations(history) == []


@pytest.mark.parametrize(
    ("history", "fault"),
    [
        ([WROTE_A, Operation(2, 3, ABSENT)], "is behind"),
        ([WROTE_A, Operation(2, 9, B, "b", 5), Operation(3, 4, B), Operation(5, 6, A)], "is behind"),
        ([WROTE_A, Operation(2, 3, B), Operation(4, 5, None, "b", 5)], "is behind"),
        ([WROTE_A, Operation(0, 1, B, "b", 0)], "both replaced"),
        ([WROTE_A, Operation(2, 3, A, "b", 0), Operation(4, 5, B)], "refused or never sent"),
        ([WROTE_A, Operation(2, 3, A, "b", 5)], "was current"),
        ([WROTE_A, Operation(2, 3, Version(5, "b"), "b", 0)], "two values"),
        ([WROTE_A, Operation(2, 3, B, "b", 7)], "never was"),
    ],
)
def test_any_other_is_caught(history, fault):
    assert fault in violations(history)[0]
