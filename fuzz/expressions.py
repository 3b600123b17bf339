"""Fuzzes the small languages that users write: python fuzz/expressions.py filters|versions|cron [libFuzzer flags]"""

import contextlib
import sys

import atheris

with atheris.instrument_imports(include=["steppe"]):
    from steppe.errors import Invalid
    from steppe.model.job.policies import Periodic
    from steppe.model.matching import matches
    from steppe.specs.cron import next_launch_ns
    from steppe.specs.filters import compile_filter

RECORD = {"a": "x", "n": 1, "f": 0.5, "b": True, "z": None, "l": ["x", 1, {"a": "x"}], "m": {"a": "x", "l": []}}
OPERATORS = ("version", "semver", "<", "regexp", "set_contains")
ZONES = ("UTC", "America/New_York", "America/Havana", "Australia/Lord_Howe")
WORDS = {
    "filters": ["a", "n", "f", "b", "z", "l", "m", " == ", " != ", " and ", " or ", "not ", " is ", "empty", "nil"],
    "versions": ["1", "0", "1.2", ".", ">=", "~>", ",", "-rc", "+", "\n"],
    "cron": ["* ", "* * ", "1", "0 ", "31", "2099", "L", "W", "#", "/", "-", ",", "sun", "feb", " "],
}
WORDS["filters"] += [" in ", " contains ", " matches ", "any ", "all ", " as ", "{", "}", '"']


def filters(text):
    with contextlib.suppress(Invalid):
        compile_filter(text)(RECORD)


def versions(text):
    left, _, right = text.partition("\n")
    for operator in OPERATORS:
        matches(operator, left, right)
    if matches("semver", left, f">{right}") and matches("semver", left, f"< {right}"):
        raise AssertionError("both before and after")


def cron(text):
    after_ns = 1_825_500_000 * 10**9
    with contextlib.suppress(Invalid):
        launch = next_launch_ns(Periodic(specs=(text,), time_zone=ZONES[len(text) % len(ZONES)]), after_ns)
        if launch is not None and launch <= after_ns:
            raise AssertionError("a launch in the past")


def main():
    name = sys.argv.pop(1)
    target, words = {"filters": filters, "versions": versions, "cron": cron}[name], WORDS[name]

    def run(data):
        # Most high bytes stand for whole words, so that the fuzzer gets past the first token.
        target("".join(words[byte % len(words)] if 128 <= byte < 240 else chr(byte) for byte in data))

    atheris.Setup([sys.argv[0], "-rss_limit_mb=1024", "-timeout=10", *sys.argv[1:]], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
