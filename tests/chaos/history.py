"""Checks that the history of one check-and-set register is linearizable.

Each write has a value of its own and names the version that it replaces. So the order of the writes is known, and
there is nothing to search: they must form one chain, and no operation may see less than one that ended before it began.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Version:
    index: int
    value: str


ABSENT = Version(0, "")


@dataclass(frozen=True)
class Operation:
    """A read has no `value`. `saw` is what was read, written or conflicted with, and None if there was no answer."""

    began_s: float
    ended_s: float
    saw: Version | None
    value: str = ""
    replaces: int = 0

    @property
    def wrote(self):
        return bool(self.value) and self.saw is not None and self.saw.value == self.value


def violations(history):
    answered = [op for op in history if op.saw is not None]
    versions = {op.saw for op in answered} - {ABSENT}
    writes = {op.value: op for op in history if op.value and (op.saw is None or op.wrote)}
    if faults := [*_of_versions(versions, writes), *_of_refusals(answered)]:
        return faults
    successors = {}
    for version in sorted(versions, key=lambda version: version.index):
        if (rival := successors.setdefault(writes[version.value].replaces, version)) != version:
            return [f"{rival} and {version} both replaced the same version"]
    places, index = {0: 0}, 0
    while (version := successors.pop(index, None)) is not None:
        index, places[version.index] = version.index, len(places)
    if successors:
        return [f"{version} replaced a version that never was" for version in successors.values()]
    # A write that had no answer may have taken effect at any time after it began.
    events = [(op, places[op.saw.index], op.ended_s, op.wrote) for op in answered]
    events += [(writes[v.value], places[v.index], math.inf, True) for v in versions if writes[v.value].saw is None]
    return list(_of_time(events))


def _of_versions(versions, writes):
    if not len(versions) == len({v.index for v in versions}) == len({v.value for v in versions}):
        yield "one index had two values, or one value was written twice"
    yield from (f"{version} was seen, but refused or never sent" for version in versions if version.value not in writes)


def _of_refusals(answered):
    for op in answered:
        if op.value and not op.wrote and op.saw.index == op.replaces:
            yield f"{op} was refused, though its version was current"


def _of_time(events):
    ended = sorted(events, key=lambda event: event[2], reverse=True)
    newest, witness = 0, None
    for op, place, _, wrote in sorted(events, key=lambda event: event[0].began_s):
        while ended and ended[-1][2] < op.began_s:
            earlier, earlier_place, *_ = ended.pop()
            if earlier_place > newest:
                newest, witness = earlier_place, earlier
        if place < newest + wrote:
            yield f"{op} is behind {witness}, which had ended before it began"
