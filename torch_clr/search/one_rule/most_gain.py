"""The objective "gain": where the relationship is different."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.cover import local_search
from torch_clr.search.cover_goal import HARD, LOOSE, STIFF, CoverGoal
from torch_clr.search.edges import sharpened
from torch_clr.search.one_rule.design import Design
from torch_clr.search.one_rule.pairs import Pairs
from torch_clr.search.one_rule.strategy import Fitted, Objective
from torch_clr.search.problems import OUTLIER, Regressions, first_least
from torch_clr.support.records import take

_COMPARABLE = 0.7  # two gains count as about equal if the smaller is this share of the larger


class MostGain(Objective):
    """The rows on which an equation of their own lowers the total cost most, beside one equation for all rows."""

    def rate(self, pairs: Pairs) -> Tensor:
        """The change in a term's total squared error on new rows, as Mallows's Cp estimates it."""
        return pairs.error * (pairs.mass + 2 * pairs.unknowns) - (pairs.overall * pairs.mass).nan_to_num(0)

    def goal(self, problems: Regressions, errors: Tensor, covered: Tensor) -> CoverGoal:
        """Each row costs the difference between its own equation's cost and the overall one's, both winsorised."""
        everywhere, overall = torch.ones_like(covered[:, :1]), problems.overall_errors
        typical = problems.typical(overall, everywhere)
        own, overall = ((each / typical).clamp(max=OUTLIER) ** self.equation.degree for each in (errors, overall))
        return CoverGoal(
            (own - overall) / problems.mean(overall, everywhere)[..., None], self.policy.gain_charge, total=True
        )

    def best_conditions(
        self, problems: Regressions, design: Design, initial: Fitted, optima: Fitted, slack: Tensor
    ) -> ConditionBatch:
        """Refit every cover, search the other side of the best one, and return the side that gains more."""
        # Where some rows differ from the rest, the rest differ from them. So one more search starts from the equation
        # of the rows that the best cover leaves out.
        conditions = ConditionBatch.joined(optima.conditions[:1].always_true(), optima.conditions)
        covered = torch.cat([~optima.covered[:, :1], optima.covered], 1)
        errors = torch.cat([problems.held_out_errors(covered[:, :1]), optima.errors], 1)
        goal, going = self.goal(problems, errors, covered), pad(optima.valid, (1, 0), value=True)
        for refit in range(self.policy.refits + 1):
            phases = (STIFF, HARD) if refit else (LOOSE, STIFF, HARD)
            conditions = local_search(problems, replace(goal, phases=phases), conditions, going)[0]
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
        return sharpened(problems, goal, take(conditions, chosen), going[:, :1])
