"""The strategies for the two objectives: "error", where an equation fits best, and "gain", where it is different."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.protocol import Equation
from torch_clr.search.bins import ConditionBatch
from torch_clr.search.cover import HARD, LOOSE, STIFF, CoverGoal, cover, sharpened
from torch_clr.search.one_rule.refinement import jump_evidence, leak_evidence, misfit_goal, smoothed_cover, widened
from torch_clr.search.one_rule.regressions import (
    NEAR_COPY,
    Design,
    FittedConditions,
    RegressionProblems,
    SearchPolicy,
    distinct,
)
from torch_clr.search.one_rule.starts import PairFits
from torch_clr.search.problems import OUTLIER, TIE, first_least
from torch_clr.support.tensors import map_tensors, take

_SURE_JUMP = 3.0  # the standard errors of a jump in the error that make a widened condition a regime
_SURE_LEAK = 1.0  # the log odds from which a regime's edge counts as slanted
_SELECTION_BIAS = 4.0  # the most standard errors by which the best part of a regime looks better than the whole
_LITTLE = 0.1  # a regime with a smaller share of its rows to spare leaves no room to keep away from its edge
_COMPARABLE = 0.7  # two gains count as about equal if the smaller is this share of the larger


@dataclass(frozen=True, eq=False)
class Strategy(ABC):
    """The steps of the search for one rule that depend on its objective. A lower rating is always better."""

    equation: Equation
    policy: SearchPolicy

    @abstractmethod
    def rate(self, pairs: PairFits) -> Tensor:
        """Rate each of the (B, P) terms as one part of a condition."""

    def rate_as_condition(self, pairs: PairFits) -> Tensor:
        """Rate each of the (B, P) terms as a whole condition."""
        return self.rate(pairs)

    @abstractmethod
    def goal(self, problems: RegressionProblems, errors: Tensor, covered: Tensor) -> CoverGoal:
        """Return what `cover` should minimise, given the (B, S, N) errors of equations fitted on `covered`."""

    @abstractmethod
    def best_conditions(
        self,
        problems: RegressionProblems,
        design: Design,
        initial: FittedConditions,
        optima: FittedConditions,
        slack: Tensor,
    ) -> ConditionBatch:
        """Choose the conditions that head the result.

        Parameters
        ----------
        initial : FittedConditions
            The best pair of literals, the caller's earlier condition, or both.
        optima : FittedConditions
            The covers for `goal` from every start, best first.
        slack : (B,)
            If the rows are a sample, a condition with a sharp edge may cover this much less than μ of them.
        """


class LeastError(Strategy):
    """The strategy that looks for the rows on which an equation's mean cost is least."""

    def rate(self, pairs: PairFits) -> Tensor:
        """Rate each term by the log of Akaike's final prediction error, plus a standard error."""
        rows, unknowns = pairs.mass.clamp(min=1e-3), pairs.unknowns
        inflation = (rows + unknowns) / (rows - unknowns).clamp(min=1e-3)
        return self.rate_as_condition(pairs) + inflation.log() + 2 * rows.rsqrt()

    def rate_as_condition(self, pairs: PairFits) -> Tensor:
        """Rate each term by its log mean cost, taking its fit to lower the deviance as it lowers the squared error."""
        return (pairs.error * (pairs.deviance / pairs.overall).nan_to_num(1, 1).clamp(min=TIE)).log()

    def goal(self, problems: RegressionProblems, errors: Tensor, covered: Tensor) -> CoverGoal:
        """Return a goal in which each row costs its error, since outliers sway a mean error less than a mean square."""
        return CoverGoal(problems.capped(errors, covered), self.policy.raw_charge)

    def best_conditions(
        self,
        problems: RegressionProblems,
        design: Design,
        initial: FittedConditions,
        optima: FittedConditions,
        slack: Tensor,
    ) -> ConditionBatch:
        """Return (B, 2) conditions, the better first: the cover of the smoothed costs, and a whole regime if any."""
        best = optima.conditions[:1]
        if self.policy.smoothing:
            fitted = map_tensors(lambda *both: torch.cat(both, 1), optima, initial)
            starts = ConditionBatch.joined(initial.conditions, best)
            best = smoothed_cover(problems, design, fitted, starts, self.equation.degree, self.policy.smooth_charge)
        regime = self._regime(replace(problems, mu=problems.mu - slack), optima) if self.policy.regimes else None
        if regime is None:
            # The list has as many places as in a batch in which another problem has a regime.
            return ConditionBatch.joined(best, best)
        conditions, is_regime = ConditionBatch.joined(best, regime.conditions), regime.valid
        covered = conditions.rows(problems.ranked)
        typical = problems.typical(problems.held_out_errors(covered), covered).log()
        # The cover is the best of many subsets of the regime, so its error is biased low, and more so the more rows the
        # regime has to spare.
        spare = (1 - problems.needed[:, None] / problems.mass(covered[:, 1:])).clamp(min=0)
        is_as_good = typical[:, 1] < typical[:, 0] + TIE + _SELECTION_BIAS * spare.sqrt() * problems.unit[:, None]
        # New rows would cross an edge that thresholds can't follow. The cover keeps away from it, at a cost in rows.
        leaks = (leak_evidence(problems, regime.conditions, regime.errors) > _SURE_LEAK) & (spare > _LITTLE)
        wins = is_regime & is_as_good & ~leaks
        return take(conditions, torch.cat([wins, is_regime & ~wins], 1).long())

    def _regime(self, problems: RegressionProblems, optima: FittedConditions) -> FittedConditions | None:
        """Widen the two best covers, and return the (B, 1) better regime, or None if no problem has one.

        A regime is `valid` only if the error jumps at its edge.
        """
        unlike, valid = distinct(optima.covered, problems.weight, optima.valid, NEAR_COPY, 2)
        # A misfit's cost is on the scale of a squared error, so a literal pays twice what it does in a cover of errors.
        regime, penalty = replace(take(optima, unlike), valid=valid), 2 * self.policy.raw_charge
        for _ in range(self.policy.refits + 1):
            regime = widened(problems, regime, penalty)
            regime = replace(regime, valid=regime.valid & (jump_evidence(problems, regime) > _SURE_JUMP))
            if not regime.valid.any():
                return None
        # A threshold leaves the grid only for more than rounding, so that a round one is kept where it does as well.
        goal = replace(misfit_goal(problems, regime, penalty), least_gain=0.02)
        return replace(regime, conditions=sharpened(goal, problems, regime.conditions, regime.valid))


class MostGain(Strategy):
    """The strategy that looks for the rows whose own equation saves most cost, against one equation for all rows."""

    def rate(self, pairs: PairFits) -> Tensor:
        """Rate each term by how its own fit changes its total squared error, as Mallows's Cp estimates it."""
        return pairs.error * (pairs.mass + 2 * pairs.unknowns) - (pairs.overall * pairs.mass).nan_to_num(0)

    def goal(self, problems: RegressionProblems, errors: Tensor, covered: Tensor) -> CoverGoal:
        """Return a goal in which each row costs the change in its winsorised cost from the overall fit to its own."""
        everywhere, overall = torch.ones_like(covered[:, :1]), problems.overall_errors
        typical = problems.typical(overall, everywhere)
        own, overall = ((each / typical).clamp(max=OUTLIER) ** self.equation.degree for each in (errors, overall))
        return CoverGoal(
            (own - overall) / problems.mean(overall, everywhere)[..., None], self.policy.gain_charge, total=True
        )

    def best_conditions(
        self,
        problems: RegressionProblems,
        design: Design,
        initial: FittedConditions,
        optima: FittedConditions,
        slack: Tensor,
    ) -> ConditionBatch:
        """Refit every cover, also search the best one's complement, and return the (B, 1) side that gains more."""
        # Where some rows differ from the rest, the rest differ from them. So one more search starts from the equation
        # of the rows that the best cover leaves out.
        conditions = ConditionBatch.joined(optima.conditions[:1].always_true(), optima.conditions)
        covered = torch.cat([~optima.covered[:, :1], optima.covered], 1)
        errors = torch.cat([problems.held_out_errors(covered[:, :1]), optima.errors], 1)
        goal, going = self.goal(problems, errors, covered), pad(optima.valid, (1, 0), value=True)
        for refit in range(self.policy.refits + 1):
            phases = (STIFF, HARD) if refit else (LOOSE, STIFF, HARD)
            conditions = cover(replace(goal, phases=phases), problems, conditions, going)[0]
            covered = conditions.rows(problems.ranked)
            goal = self.goal(problems, problems.held_out_errors(covered), covered)
            value = goal.value(problems, conditions, covered).where(going, torch.inf)
            sides = pad(first_least(value[:, 1:])[:, None] + 1, (1, 0))
            conditions, covered, value, going, costs = take((conditions, covered, value, going, goal.costs), sides)
            goal = replace(goal, costs=costs)
        mass = problems.mass(covered)
        # Two complementary sides with about equal gains say the same. Prefer fewer terms, and then fewer rows.
        are_sides = problems.mass(covered[:, :1] & covered[:, 1:]) < mass.amin(1, keepdim=True) / 2
        are_equal = value.amax(1, keepdim=True) < _COMPARABLE * value.amin(1, keepdim=True)
        complexity = conditions.active.sum(-1) + mass / problems.weight.sum(-1, keepdim=True)
        chosen = first_least(complexity.where(are_sides & are_equal, value))[:, None]
        goal = replace(goal, costs=take(goal.costs, chosen), least_gain=goal.penalty / 2)
        return sharpened(goal, problems, take(conditions, chosen), going[:, :1])
