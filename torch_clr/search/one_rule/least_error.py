"""The objective "error": where an equation fits best."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.cover_goal import CoverGoal
from torch_clr.search.edges import sharpened
from torch_clr.search.one_rule.design import Design
from torch_clr.search.one_rule.pairs import Pairs
from torch_clr.search.one_rule.regimes import jump_evidence, leak_evidence, misfit_goal, widened
from torch_clr.search.one_rule.smoothing import smoothed_cover
from torch_clr.search.one_rule.strategy import Fitted, Objective
from torch_clr.search.problems import NEAR_COPY, TIE, Regressions, distinct
from torch_clr.support.records import map_tensors, take

_SURE_JUMP = 3.0  # the standard errors of a jump in the error that make a widened condition a regime
_SURE_LEAK = 1.0  # the log odds from which a regime's edge counts as slanted
_SELECTION_BIAS = 4.0  # the most standard errors by which the best part of a regime looks better than the whole
_LITTLE = 0.1  # a regime with a smaller share of its rows to spare leaves no room to keep away from its edge


class LeastError(Objective):
    """The rows on which an equation's mean cost is least."""

    def rate(self, pairs: Pairs) -> Tensor:
        """The log of a term's cost on new rows, as Akaike's final prediction error has it, plus a standard error."""
        rows, unknowns = pairs.mass.clamp(min=1e-3), pairs.unknowns
        inflation = (rows + unknowns) / (rows - unknowns).clamp(min=1e-3)
        return self.rate_as_condition(pairs) + inflation.log() + 2 * rows.rsqrt()

    def rate_as_condition(self, pairs: Pairs) -> Tensor:
        """The log of a term's mean cost. Its fit is taken to lower the deviance as it lowers the squared residuals."""
        return (pairs.error * (pairs.deviance / pairs.overall).nan_to_num(1, 1).clamp(min=TIE)).log()

    def goal(self, problems: Regressions, errors: Tensor, covered: Tensor) -> CoverGoal:
        """Each row costs its error. A mean of errors is swayed less by one outlier than a mean of their squares."""
        return CoverGoal(problems.capped(errors, covered), self.policy.raw_charge)

    def best_conditions(
        self, problems: Regressions, design: Design, initial: Fitted, optima: Fitted, slack: Tensor
    ) -> ConditionBatch:
        """The cover for the smoothed costs and, if there is one, a whole regime, in their order of merit."""
        cover = optima.conditions[:1]
        if self.policy.smoothing:
            fitted = map_tensors(lambda *both: torch.cat(both, 1), optima, initial)
            starts = ConditionBatch.joined(initial.conditions, cover)
            cover = smoothed_cover(problems, design, fitted, starts, self.equation.degree, self.policy.smooth_charge)
        regime = self._regime(replace(problems, mu=problems.mu - slack), optima) if self.policy.regimes else None
        if regime is None:
            # The list has as many places as in a batch in which another problem has a regime.
            return ConditionBatch.joined(cover, cover)
        conditions, is_regime = ConditionBatch.joined(cover, regime.conditions), regime.valid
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

    def _regime(self, problems: Regressions, optima: Fitted) -> Fitted | None:
        """Widen the two best covers. The (B, 1) result is valid where it ends at a jump, or None if none does."""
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
        return replace(regime, conditions=sharpened(problems, goal, regime.conditions, regime.valid))
