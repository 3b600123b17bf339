from datetime import datetime

import pytest

from steppe.errors import Invalid
from steppe.model.job.policies import Periodic
from steppe.model.matching import matches
from steppe.specs.cron import next_launch_ns
from steppe.specs.filters import compile_filter

RECORD = {"ID": "web", "N": 50, "Stop": False, "Nil": None, "Meta": {"x.y": "z"}, "L": ["a"], "G": [{"Name": "g"}]}


@pytest.mark.parametrize(
    ("operand", "left", "right", "expected"),
    [
        ("=", None, None, False),
        ("!=", None, "a", True),
        ("is_not_set", None, "", True),
        ("<", "9", "10", True),
        ("<", "9.5", "1e1", True),
        ("<", "9a", "10a", False),
        (">=", None, "1", False),
        ("regexp", "linux-6", "x-[0-9]$", True),
        ("regexp", "a" * 9999 + "!", "^(a+)+$", False),
        ("regexp", "a", "(", False),
        ("set_contains", "a, b,c", "c ,a", True),
        ("set_contains_any", "a,b", "c,d", False),
        ("version", "v1.9", "~> 1.2", True),
        ("version", "1.3.0", "~> 1.2.0", False),
        ("version", "1.7.0-rc1", ">= 1.6", False),
        ("semver", "1.7.0-rc1", ">= 1.6, < 1.7.0", True),
        ("semver", "1.0.0-rc.10", "> 1.0.0-rc.9", True),
        ("semver", "1.0+build", "1.0.0", True),
    ],
    ids=lambda value: str(value)[:20],
)
def test_operators(operand, left, right, expected):
    assert matches(operand, left, right) is expected


def launch(specs, after="2026-12-25T06:19Z", zone="UTC"):
    return next_launch_ns(Periodic(specs=tuple(specs.split(";")), time_zone=zone), nanoseconds(after))


def nanoseconds(text):
    return text and int(datetime.fromisoformat(text).timestamp()) * 10**9


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        ("* * * * *", "2026-12-25T06:20Z"),
        ("@yearly;5/20 * * * *", "2026-12-25T06:25Z"),
        ("@weekly", "2026-12-27T00:00Z"),
        ("5 4 * * * 2030", "2030-01-01T04:05Z"),
        ("7 5 4 * * * 2030", "2030-01-01T04:05:07Z"),
        ("0 0 1 1 * */7", "2033-01-01T00:00Z"),
        ("0 0 L * *", "2026-12-31T00:00Z"),
        ("0 0 LW 1 *", "2027-01-29T00:00Z"),
        ("0 0 3W 1 *", "2027-01-04T00:00Z"),
        ("0 0 1W 5 *", "2027-05-03T00:00Z"),
        ("0 0 * 1 FRIL", "2027-01-29T00:00Z"),
        ("0 0 * 1 tue#5", "2029-01-30T00:00Z"),
        ("0 0 15 1 MON", "2027-01-04T00:00Z"),
        ("0 0 */10 2 THU", "2027-02-01T00:00Z"),
        ("0 0 * * fri-sun", "2026-12-26T00:00Z"),
        ("0 0 29 2 *", "2028-02-29T00:00Z"),
        ("0 0 30 2 *", None),
        ("0 0 1 1 * 2020", None),
    ],
)
def test_launches(specs, expected):
    assert launch(specs) == nanoseconds(expected)


def test_daylight_saving():
    zone = "America/New_York"
    assert launch("30 2 14,15 3 *", zone=zone) == nanoseconds("2027-03-15T02:30-04:00")
    assert launch("30 1 7 11 *", zone=zone) == nanoseconds("2027-11-07T01:30-04:00")
    assert launch("*/30 * * * *", "2027-11-07T01:30-04:00", zone) == nanoseconds("2027-11-07T01:00-05:00")


@pytest.mark.parametrize("specs", ["* * * *", "60 * * * *", "*/0 * * * *", "50-10 * * * *", "0 0 * * 2#6", ", * * * *"])
def test_bad_schedules(specs):
    with pytest.raises(Invalid, match="Invalid cron spec"):
        launch(specs)


@pytest.mark.parametrize(
    "text",
    [
        'ID == web and N == "50" and Stop == false',
        "ID == x and ID == y or ID != `x`",
        'Meta["x.y"] == "\\x7a" and "/Meta/x.y" == z and G.0.Name == g and G["0"].Name == g',
        "Meta.q is empty and Nil is nil and L is not empty and Nil.Enabled != true",
        'a in L and b not in L and Meta contains "x.y" and ID not contains z',
        "ID matches `^w\\w+`",
        "(any G as g { g.Name == g }) and (all L as i, v { i == 0 and v == a })",
        'any Meta as k { k == "x.y" }',
    ],
)
def test_filters(text):
    assert compile_filter(text)(RECORD) is True
    assert compile_filter(f"not ({text})")(RECORD) is False


@pytest.mark.parametrize(
    "text",
    [
        *("", "ID", "N > 5", "ID == 'a'", "Nope == 1", "N == x", "N is empty", "G.Name == g", "ID matches `(`"),
        pytest.param("(" * 99 + "ID == a" + ")" * 99, id="deep"),
        pytest.param("ID == a or " * 999 + "ID == a", id="long"),
        pytest.param("any L as x { " * 9 + "x == z" + " }" * 9, id="explosive"),
    ],
)
def test_bad_filters(text):
    with pytest.raises(Invalid):
        compile_filter(text)(RECORD | {"L": ["a"] * 20})
