"""The `spread` blocks of a group: how much each value of an attribute wants one more allocation."""

from typing import Final

import numpy as np

from steppe.model.job.placement import Spread
from steppe.scheduler.columns import Floats, Ints
from steppe.scheduler.context import Context
from steppe.scheduler.fleet import Fleet

# Taken off the rank, not the score, of a node whose target has its share. More than scores can differ by.
_PAST_ITS_SHARE: Final = -1e6


def shares(percents: list[int], count: int) -> list[int]:
    """Whole numbers that add up to `count`: the largest remainders round up, and the first of equal ones."""
    whole = [percent * count // 100 for percent in percents]
    by_remainder = sorted(range(len(percents)), key=lambda at: -(percents[at] * count % 100))
    for at in by_remainder[: max(count - sum(whole), 0)]:
        whole[at] += 1
    return whole


class EvenSpread:
    def __init__(self, fleet: Fleet, spread: Spread, rows: list[int]) -> None:
        column = fleet.column(spread.attribute)
        self.buckets: Ints = column.codes
        self.used: Ints = np.bincount(self.buckets[rows], minlength=len(column.values))
        self._missing = column.code_of(None)

    def boosts(self) -> Floats:
        """By bucket."""
        if self._missing >= 0:
            self.used[self._missing] = 0
        in_use = self.used[self.used > 0]
        if in_use.size:
            least, most = in_use.min(), in_use.max()
            boosts: Floats = (least - self.used) / least
            boosts[self.used == least] = -1.0 if least == most else (most - least) / least
        else:
            boosts = np.zeros(len(self.used))
        if self._missing >= 0:
            boosts[self._missing] = -1.0
        return boosts


class TargetSpread:
    """Has a bucket for each target, one that all other values share, and one for nodes without the attribute."""

    def __init__(self, fleet: Fleet, spread: Spread, rows: list[int], count: int, weight: float) -> None:
        column = fleet.column(spread.attribute)
        targets = [target for target in spread.spread_target if target.value != "*"]
        percents = [target.percent for target in targets]
        percents.append(max(100 - sum(percents), 0))
        bucket_of = np.full(len(column.values), len(targets))
        for bucket, value in (*enumerate(target.value for target in targets), (len(percents), None)):
            if (code := column.code_of(value)) >= 0:
                bucket_of[code] = bucket
        self.buckets: Ints = bucket_of.take(column.codes)
        self.used: Ints = np.bincount(self.buckets[rows], minlength=len(percents) + 1)
        self.shares = np.array([*shares(percents, count), 0])
        self._wanted = [percent * count / 100 for percent in (*percents, 0)]
        self._weight = weight

    def boosts(self) -> Floats:
        pairs = zip(self._wanted, self.used.tolist(), strict=True)
        return np.array([(wanted - used - 1) / wanted * self._weight if wanted else -1.0 for wanted, used in pairs])


class Spreads:
    """`rows` are those of the allocations that will still be there when the rollout is over."""

    def __init__(self, fleet: Fleet, context: Context, rows: list[int]) -> None:
        total_weight = sum(spread.weight for spread in context.spreads) or 1
        strongest_affinity = max((abs(affinity.weight) for affinity in context.affinities), default=0)
        self._blocks: list[EvenSpread | TargetSpread] = []
        self._exact: list[TargetSpread] = []
        for spread in context.spreads:
            if not spread.spread_target:
                self._blocks.append(EvenSpread(fleet, spread, rows))
                continue
            block = TargetSpread(fleet, spread, rows, context.group.count, spread.weight / total_weight)
            self._blocks.append(block)
            if spread.weight >= strongest_affinity:
                self._exact.append(block)

    def count(self, row: int, step: int) -> None:
        for block in self._blocks:
            block.used[block.buckets.item(row)] += step

    def term(self) -> Floats:
        """By row: the sum of all blocks."""
        first, *others = self._blocks
        term = first.boosts().take(first.buckets)
        for block in others:
            term += block.boosts().take(block.buckets)
        return term

    def demote(self, ranks: Floats) -> None:
        """Puts targets that have their share behind all others, since a mean of scores alone misses the counts."""
        for block in self._exact:
            ranks += np.where(block.used >= block.shares, _PAST_ITS_SHARE, 0.0).take(block.buckets)
