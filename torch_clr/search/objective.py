"""What the search asks of an objective."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from torch_clr.equations.protocol import Equation
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.design import Design
from torch_clr.search.local import HARD, CoverGoal
from torch_clr.search.pairs import Pairs
from torch_clr.search.policy import SearchPolicy
from torch_clr.search.problems import Problems


@dataclass(frozen=True, eq=False)
class LocalOptima:
    """The (B, S) conditions that covers and refits came to, best first, with their rows, errors, starts and mask."""

    conditions: ConditionBatch
    covered: Tensor
    errors: Tensor
    starts: Tensor
    valid: Tensor


@dataclass(frozen=True, eq=False)
class Objective(ABC):
    """What makes a condition good. Every rating is lower for a better condition."""

    equation: Equation
    policy: SearchPolicy

    @abstractmethod
    def rate(self, pairs: Pairs) -> Tensor:
        """(B, P): each term as a part of a condition."""

    def rate_as_condition(self, pairs: Pairs) -> Tensor:
        return self.rate(pairs)

    def errors(self, problems: Problems, covered: Tensor, equation: Equation) -> Tensor:
        """Every row's error under the fit on each of (B, S, N) sets of rows, as the covers take it."""
        return problems.errors(equation, covered)

    @abstractmethod
    def task(self, problems: Problems, errors: Tensor, afresh: bool) -> CoverGoal:
        """The cover for equations with these (B, S, N) errors, from no condition at all or from a good one."""

    @abstractmethod
    def best_conditions(
        self, problems: Problems, design: Design, guides: ConditionBatch, raw: LocalOptima, slack: Tensor
    ) -> ConditionBatch:
        """The conditions that head the list, given the best pair or earlier condition and the best from `task`.

        On a sample, a condition with a sharp edge may cover a share `slack` (B,) less than it was asked to.
        """

    def phases(self, charge: float, afresh: bool) -> list[tuple[float, float]]:
        """From no condition at all, a loose first phase finds a pure term before the coverage forces a mixed one."""
        phases = [(charge, self.policy.stiffness), (charge, HARD)]
        return [(charge, self.policy.stiffness / 4), *phases] if afresh else phases
