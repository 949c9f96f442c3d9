"""The stages of the search for one rule that depend on its objective.

`Strategy` serves any `Objective`, and needs nothing but its costs. The two that are built in know more about their
costs, which lets them rate all pairs of literals from sums, and refine a cover in ways of their own.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.search.bins import ALWAYS, ConditionBatch
from torch_clr.search.cover import HARD, LOOSE, ROUGHLY, STIFF, CoverGoal, cover, sharpened
from torch_clr.search.one_rule.objectives import LeastError, MostGain, Objective, Regressions, RuleFit
from torch_clr.search.one_rule.refinement import (
    best_refit,
    jump_evidence,
    leak_evidence,
    misfit_goal,
    smoothed_cover,
    widened,
)
from torch_clr.search.one_rule.regressions import NEAR_COPY, Design, FittedConditions, SearchPolicy, dissimilar_sets
from torch_clr.search.one_rule.starts import RATED_ROWS, PairFits
from torch_clr.search.problems import SHORTFALL, TIE, CoverProblems, first_least, ranking, some_rows
from torch_clr.search.slices import least_mean_goal, standardised, whole_region
from torch_clr.support.checks import LARGEST_VALUE
from torch_clr.support.objective_names import ObjectiveName
from torch_clr.support.tensors import block_size, map_tensors, take

_FIRST_COLUMNS = 3  # for an objective of the user's, the search starts from literals of so many columns
_BLOCK = 2**18  # the costs that exist at once while those literals are rated
_SURE_JUMP = 3.0  # the standard errors of a jump in the error that make a widened condition a regime
_POSSIBLE_JUMP = 1.0  # with fewer under the equation from before the widening, it is not worth a refit
_SURE_LEAK = 1.0  # the log odds from which a regime's edge counts as slanted
_SELECTION_BIAS = 4.0  # the most standard errors by which the best part of a regime looks better than the whole
_LITTLE = 0.1  # a regime with a smaller share of its rows to spare leaves no room to keep away from its edge
_COMPARABLE = 0.7  # two gains count as about equal if the smaller is this share of the larger


@dataclass(frozen=True, eq=False)
class Strategy:
    """The stages for any objective, on the regressions `rows`. A lower rating is always better.

    Every single literal is rated by its rows' costs under its own fit. From the best few, fits and covers alternate.
    """

    objective: Objective
    rows: Regressions
    policy: SearchPolicy
    # Whether `rate` needs only the least-squares fits of the terms, and so can rate all pairs of literals.
    rates_pairs: ClassVar[bool] = False

    @staticmethod
    def of(objective: Objective | ObjectiveName, rows: Regressions, policy: SearchPolicy) -> "Strategy":
        """Return the strategy that suits the `objective`: the general one for a user's, or else a built-in one."""
        if isinstance(objective, Objective):
            return Strategy(objective, rows, policy)
        if objective.compares_equations:
            return GainStrategy(MostGain(rows.equation.degree), rows, policy)
        return ErrorStrategy(LeastError(), rows, policy)

    def rate(self, pairs: PairFits) -> Tensor:
        """Return a (B, P) rating of each term, by how far its rows' costs under its own fit lie below the usual.

        Lower is better. A term that is too small is rated infinite.
        """
        device, problems = pairs.mass.device, len(pairs.mass)
        rows = self.rows.of_rows(some_rows(self.rows.z.shape[1], RATED_ROWS, device))
        some, weight = some_rows(pairs.bins.of_row.shape[-1], RATED_ROWS, device), rows.weight[:, None]
        usual = (self._costs(rows.overall) * weight).sum(-1) / weight.sum(-1)
        is_large, ratings = pairs.error.isfinite(), torch.full_like(pairs.mass, torch.inf)
        step = max(block_size(_BLOCK, device) // (problems * len(some)), 1)
        for places in is_large.any(0).nonzero()[:, 0].split(step):
            # A term that is too small in one problem stands for all its rows there, so that every fit is sound.
            covered = pairs.rows(places.expand(problems, -1), some) | ~is_large[:, places, None]
            total, mass = (self._costs(rows.fitted(covered)) * covered * weight).sum(-1), (covered * weight).sum(-1)
            ratings[:, places] = total if self.objective.total else (total - usual * mass) * mass.rsqrt()
        # Ratings that differ by less than `TIE` count as equal, so they must have no unit.
        is_rated = is_large & ratings.isfinite()
        largest = ratings.where(is_rated, 0).abs().amax(-1, keepdim=True)
        ratings = ratings / largest.where(largest > 0, 1)
        return ratings.where(is_rated, torch.inf)

    def first_terms(self, problems: CoverProblems, pairs: PairFits, ratings: Tensor) -> Tensor:
        """Return the (B, S) indices of the terms that are the initial conditions: two literals of each top column.

        Where some rows differ from the rest, the rest differ from them. So a column's second literal is its best among
        those that share no row with its first.
        """
        size = pairs.bins.code.shape[2]
        own = ratings.unflatten(1, (-1, size)).index_fill(2, ratings.new_tensor([ALWAYS], dtype=torch.int64), torch.inf)
        column = ranking(own.amin(-1))[:, :_FIRST_COLUMNS]
        own, table = take((own, pairs.bins.table.mT), column)
        first = first_least(own)
        overlaps = (table * table.take_along_dim(first[..., None, None], 2)).any(-1)
        places = torch.cat([column * size + each for each in (first, first_least(own.where(~overlaps, torch.inf)))], 1)
        return places.where(ratings.gather(1, places).isfinite(), ALWAYS)

    def goal(self, problems: CoverProblems, fit: RuleFit) -> CoverGoal:
        """Return what `cover` should minimise under the (B, S) rules of `fit`. All rules share one unit of cost."""
        costs, weight = self._costs(fit), fit.sample_weight.expand_as(fit.errors)
        if not self.objective.total:
            return least_mean_goal(standardised(costs.flatten(1), weight.flatten(1), problems.mu).view_as(costs))
        costs = costs / costs.abs().amax((1, 2), keepdim=True).clamp(min=1 / LARGEST_VALUE)
        unit = problems.mean(costs.square(), fit.covered).mean(1).sqrt()[:, None, None]
        return CoverGoal(costs / unit.where(unit > 0, 1), self.policy.gain_charge, total=True)

    def best_conditions(
        self,
        problems: CoverProblems,
        design: Design,
        initial: FittedConditions,
        optima: FittedConditions,
        slack: Tensor,
    ) -> ConditionBatch:
        """Return the conditions that head the result: here the (B, 1) best, after further fits and covers in turn.

        Parameters
        ----------
        initial : FittedConditions
            Those of `first_terms`, the caller's earlier condition, or both.
        optima : FittedConditions
            The covers for `goal` from every start, best first.
        slack : (B,)
            If the rows are a sample, a condition with a sharp edge may cover this much less than μ of them.
        """
        conditions, fit = optima.conditions, optima.fit
        for _ in range(self.policy.refits + 1):
            conditions = cover(self.goal(problems, fit), problems, conditions)[0]
            fit = self.rows.fitted(conditions.rows(problems.ranked))
        best = first_least(self.goal(problems, fit).value(problems, conditions, fit.covered))[:, None]
        conditions, goal = take(conditions, best), self.goal(problems, take(fit, best))
        if not goal.total:
            return whole_region(problems, goal.costs, conditions)
        return sharpened(replace(goal, least_gain=goal.penalty / 2), problems, conditions, optima.valid[:, :1])

    def _costs(self, fit: RuleFit) -> Tensor:
        """Return the objective's (B, S, N) costs, with 0 on rows of no weight. Unusable costs raise a ValueError."""
        costs, name = self.objective.costs(fit), type(self.objective).__name__
        problems, rules, rows = fit.errors.shape
        if not isinstance(costs, Tensor) or costs.shape not in ((problems, rules, rows), (problems, 1, rows)):
            found = tuple(costs.shape) if isinstance(costs, Tensor) else type(costs).__name__
            raise ValueError(
                f"{name}.costs must return a tensor of shape (B, S, N) = {(problems, rules, rows)} or (B, 1, N), got "
                f"{found}. The rows may be a sample, so take their values from the fit and from its row_data"
            )
        # An objective may compare the covered rows with the others, of which a rule for all rows has none.
        has_others = ((fit.sample_weight > 0) & ~fit.covered).any(-1, keepdim=True)
        costs = costs.double().where((fit.sample_weight > 0) & (has_others | costs.isfinite()), 0)
        if not costs.isfinite().all():
            raise ValueError(f"{name}.costs must be finite on every row, but gave {costs[~costs.isfinite()][0].item()}")
        return costs


class PairStrategy(Strategy):
    """The base of the strategies that rate every pair of literals, and start from the best pair."""

    rates_pairs = True

    def first_terms(self, problems: CoverProblems, pairs: PairFits, ratings: Tensor) -> Tensor:
        """Return the (B, 1) index of the best pair that covers μ by itself. Of equally good pairs, the largest wins."""
        ratings = ratings.where(pairs.mass >= problems.needed[:, None] * (1 - SHORTFALL), torch.inf)
        return first_least((-pairs.mass).where(ratings <= ratings.amin(-1, keepdim=True) + TIE, torch.inf))[:, None]


class ErrorStrategy(PairStrategy):
    """The strategy for `LeastError`."""

    def rate(self, pairs: PairFits) -> Tensor:
        """Return each term's (B, P) log of Akaike's final prediction error, plus about one standard error of that."""
        rows, unknowns = pairs.mass.clamp(min=1e-3), pairs.unknowns
        inflation = (rows + unknowns) / (rows - unknowns).clamp(min=1e-3)
        return _log_mean_cost(pairs) + inflation.log() + 2 * rows.rsqrt()

    def first_terms(self, problems: CoverProblems, pairs: PairFits, ratings: Tensor) -> Tensor:
        return super().first_terms(problems, pairs, _log_mean_cost(pairs))

    def goal(self, problems: CoverProblems, fit: RuleFit) -> CoverGoal:
        return CoverGoal(self.objective.costs(fit), self.policy.raw_charge)

    def best_conditions(
        self,
        problems: CoverProblems,
        design: Design,
        initial: FittedConditions,
        optima: FittedConditions,
        slack: Tensor,
    ) -> ConditionBatch:
        """Return (B, 2) conditions, the better first: the cover of the smoothed costs, and a whole regime if any.

        A regime is a condition widened to all the rows on which its equation holds. Without one, the cover comes twice.
        """
        best, degree = optima.conditions[:1], self.rows.equation.degree
        if self.policy.smoothing:
            fitted = map_tensors(lambda *both: torch.cat(both, 1), optima, initial)
            starts = ConditionBatch.joined(initial.conditions, best)
            best = smoothed_cover(problems, design, fitted, starts, degree, self.policy.smooth_charge)
        regime = self._regime(replace(problems, mu=problems.mu - slack), optima) if self.policy.regimes else None
        if regime is None:
            # The list has as many places as in a batch in which another problem has a regime.
            return ConditionBatch.joined(best, best)
        conditions, is_regime = ConditionBatch.joined(best, regime.conditions), regime.valid
        covered = conditions.rows(problems.ranked)
        typical = problems.typical(self.rows.fitted(covered).errors, covered).log()
        # The cover is the best of many subsets of the regime, so its error is biased low, and more so the more rows the
        # regime has to spare.
        spare = (1 - problems.needed[:, None] / problems.mass(covered[:, 1:])).clamp(min=0)
        is_as_good = typical[:, 1] < typical[:, 0] + TIE + _SELECTION_BIAS * spare.sqrt() * problems.unit[:, None]
        # New rows would cross an edge that thresholds can't follow. The cover keeps away from it, at a cost in rows.
        leaks = (leak_evidence(problems, regime.conditions, regime.fit.errors) > _SURE_LEAK) & (spare > _LITTLE)
        wins = is_regime & is_as_good & ~leaks
        return take(conditions, torch.cat([wins, is_regime & ~wins], 1).long())

    def _regime(self, problems: CoverProblems, optima: FittedConditions) -> FittedConditions | None:
        """Widen the two best covers, and return the (B, 1) better regime, or None if no problem has one.

        A regime is `valid` only if the error jumps at its edge.
        """
        unlike, valid = dissimilar_sets(optima.fit.covered, problems.weight, optima.valid, NEAR_COPY, 2)
        # A misfit's cost is on the scale of a squared error, so a literal pays twice what it does in a cover of errors.
        regime, penalty = replace(take(optima, unlike), valid=valid), 2 * self.policy.raw_charge
        for remaining in reversed(range(self.policy.refits + 1)):
            regime = widened(problems, regime, penalty, ROUGHLY if remaining else 0.0)
            # Most tables have no regime. The errors from before the refit show that too, which saves the refit.
            may_jump = (regime.valid & (jump_evidence(problems, regime) > _POSSIBLE_JUMP)).any(1, keepdim=True)
            if not may_jump.any():
                return None
            regime = best_refit(problems, self.rows, replace(regime, valid=regime.valid & may_jump), penalty)
            regime = replace(regime, valid=regime.valid & (jump_evidence(problems, regime) > _SURE_JUMP))
            if not regime.valid.any():
                return None
        # A threshold leaves the grid only for more than rounding, so that a round one is kept where it does as well.
        goal = replace(misfit_goal(problems, regime, penalty), least_gain=0.02)
        return replace(regime, conditions=sharpened(goal, problems, regime.conditions, regime.valid))


def _log_mean_cost(pairs: PairFits) -> Tensor:
    """Return each term's (B, P) log mean cost under its own fit.

    For a GLM this is an estimate: the fit is taken to lower the deviance by the same factor as the squared error.
    """
    return (pairs.error * (pairs.deviance / pairs.overall).nan_to_num(1, 1).clamp(min=TIE)).log()


class GainStrategy(PairStrategy):
    """The strategy for `MostGain`."""

    def rate(self, pairs: PairFits) -> Tensor:
        """Return each term's (B, P) change in total squared error from the global fit to its own, by Mallows's Cp."""
        return pairs.error * (pairs.mass + 2 * pairs.unknowns) - (pairs.overall * pairs.mass).nan_to_num(0)

    def goal(self, problems: CoverProblems, fit: RuleFit) -> CoverGoal:
        return CoverGoal(self.objective.costs(fit), self.policy.gain_charge, total=True)

    def best_conditions(
        self,
        problems: CoverProblems,
        design: Design,
        initial: FittedConditions,
        optima: FittedConditions,
        slack: Tensor,
    ) -> ConditionBatch:
        """Refit every cover, also search the best one's complement, and return the (B, 1) side that gains more."""
        # Where some rows differ from the rest, the rest differ from them. So one more search starts from the equation
        # of the rows that the best cover leaves out.
        conditions = ConditionBatch.joined(optima.conditions[:1].always_true(), optima.conditions)
        fit = map_tensors(lambda *both: torch.cat(both, 1), self.rows.fitted(~optima.fit.covered[:, :1]), optima.fit)
        goal, going = self.goal(problems, fit), pad(optima.valid, (1, 0), value=True)
        for refit in range(self.policy.refits + 1):
            phases = (STIFF, HARD) if refit else (LOOSE, STIFF, HARD)
            conditions = cover(replace(goal, phases=phases), problems, conditions, going)[0]
            covered = conditions.rows(problems.ranked)
            goal = self.goal(problems, self.rows.fitted(covered))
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
