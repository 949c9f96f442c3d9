"""What the search asks of an objective."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from torch_clr.equations.protocol import Equation
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.cover_goal import CoverGoal
from torch_clr.search.one_rule.design import Design
from torch_clr.search.one_rule.pairs import Pairs
from torch_clr.search.one_rule.policy import SearchPolicy
from torch_clr.search.problems import Regressions


@dataclass(frozen=True, eq=False)
class Fitted:
    """(B, S) conditions, each with an equation fitted on its rows.

    Attributes
    ----------
    covered, errors : (B, S, N)
        The rows on which each holds, and every row's held-out error under its equation.
    starts : (B, S, D)
        The weights on the `Design` from which the search for it began.
    valid : (B, S) bool
        False for a place that only pads the batch.
    """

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
        """Rate each of the (B, P) terms as one part of a condition."""

    def rate_as_condition(self, pairs: Pairs) -> Tensor:
        """Rate each of the (B, P) terms as a whole condition."""
        return self.rate(pairs)

    @abstractmethod
    def goal(self, problems: Regressions, errors: Tensor, covered: Tensor) -> CoverGoal:
        """What a cover should minimise, given the (B, S, N) errors of equations that were fitted on `covered`."""

    @abstractmethod
    def best_conditions(
        self, problems: Regressions, design: Design, initial: Fitted, optima: Fitted, slack: Tensor
    ) -> ConditionBatch:
        """Choose the conditions that head the result.

        Parameters
        ----------
        initial : Fitted
            The best pair of literals, the caller's earlier condition, or both.
        optima : Fitted
            The covers for `goal` from every start, best first.
        slack : (B,)
            If the rows are a sample, a condition with a sharp edge may cover this much less than μ of them.
        """
