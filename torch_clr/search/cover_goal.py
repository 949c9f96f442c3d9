"""What a cover minimises."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.problems import Problems

# How stiffly a phase penalises too small a coverage. From no condition at all, a loose first phase finds a pure term
# before the coverage forces a mixed one.
LOOSE, STIFF, HARD = 0.5, 2.0, math.inf
SHORTFALL = 1e-6  # the sums are in float32, so a coverage this close to μ counts as reached
LEAST_GAIN = 1e-4  # an edit that lowers the objective by less is not made


@dataclass(frozen=True, eq=False)
class CoverGoal:
    """What (B, S) covers minimise: the log of the mean cost of the covered rows, plus a penalty for each literal.

    Attributes
    ----------
    costs : (B, S, N) or (B, 1, N)
    penalty : float
        What a literal must save, in units of `Problems.unit`. A set of categories pays its optimism besides.
    phases : sequence of float
        The search runs once for each, with this factor on the squared log of a shortfall in coverage. If the last is
        `HARD`, it ends on a condition that reaches the coverage.
    total : bool
        Minimise the sum of the costs over the weight to be covered instead. Costs may then be negative.
    least_gain : float
        Once the coverage is reached, an edit must also save this many units.
    bandwidth : (B,), optional
        Smooth each threshold with a normal kernel, whose standard deviation is this share of the rows.
    """

    costs: Tensor
    penalty: float
    phases: Sequence[float] = (STIFF, HARD)
    total: bool = False
    least_gain: float = 0.0
    bandwidth: Tensor | None = None

    def value(self, problems: Problems, conditions: ConditionBatch, covered: Tensor) -> Tensor:
        """The (B, S) objective of conditions that hold on the rows `covered`, apart from any shortfall."""
        cost = problems.mass(self.costs * covered)
        cost = cost / problems.needed[:, None] if self.total else (cost / problems.mass(covered)).log()
        penalties = ((self.penalty + conditions.optimism) * conditions.used).sum((-2, -1))
        return cost + penalties * problems.unit[:, None]
