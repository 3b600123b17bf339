"""Where a job may run, and where it would rather run."""

from steppe.model.job.block import Block


class Constraint(Block, frozen=True):
    l_target: str = ""
    r_target: str = ""
    operand: str = ""

    def __str__(self) -> str:
        return f"{self.l_target} {self.operand} {self.r_target}"


class Affinity(Block, frozen=True):
    l_target: str = ""
    r_target: str = ""
    operand: str = ""
    weight: int = 50


class SpreadTarget(Block, frozen=True):
    value: str = ""
    percent: int = 0


class Spread(Block, frozen=True):
    attribute: str = ""
    weight: int = 50
    spread_target: tuple[SpreadTarget, ...] = ()
