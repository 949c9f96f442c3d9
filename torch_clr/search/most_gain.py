"""The objective "gain": where the relationship is different."""

import torch
from torch import Tensor

from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.design import Design
from torch_clr.search.local import CoverGoal, local_search
from torch_clr.search.objective import LocalOptima, Objective
from torch_clr.search.pairs import Pairs
from torch_clr.search.problems import Problems, first_least
from torch_clr.search.regimes import sharpened
from torch_clr.support.records import take

_LEVEL = 0.7  # a gain of this share of another is about as much
_OUTLIER = 5.0  # in a gain, no error counts for more than this many times the mean


class MostGain(Objective):
    """The rows on which an equation of their own saves most, in all, beside one equation for every row."""

    def rate(self, pairs: Pairs) -> Tensor:
        # Each unknown gains one row's noise by chance, and loses as much on new rows.
        return pairs.error * (pairs.mass + 2 * pairs.unknowns) - (pairs.base * pairs.mass).nan_to_num(0)

    def task(self, problems: Problems, errors: Tensor, afresh: bool) -> CoverGoal:
        everywhere = torch.ones_like(errors[:, :1], dtype=torch.bool)
        overall = problems.errors(self.equation.rough(), everywhere)
        usual = problems.usual(overall, everywhere)
        own, overall = ((each / usual).clamp(max=_OUTLIER) ** self.equation.degree for each in (errors, overall))
        costs = (own - overall) / problems.mean(overall, everywhere)[..., None]
        return CoverGoal(costs, self.phases(self.policy.gain_charge, afresh), total=True)

    def best_conditions(
        self, problems: Problems, design: Design, guides: ConditionBatch, raw: LocalOptima, slack: Tensor
    ) -> ConditionBatch:
        # Where some rows differ, so do the rest. A search that found the lesser side must be shown the other.
        rough, going, other = self.equation.rough(), raw.valid[:, :1], raw.conditions[:1].always_true()
        errors = problems.errors(rough, ~raw.covered[:, :1])
        for refit in range(self.policy.refits + 1):
            other = local_search(problems, self.task(problems, errors, not refit), other, going, self.policy)[0]
            errors = problems.errors(rough, other.rows(problems.ranked))
        both = ConditionBatch.joined(raw.conditions[:1], other)
        task = self.task(problems, torch.cat([raw.errors[:, :1], errors], 1), afresh=False)
        covered = both.rows(problems.ranked)
        value, mass = task.value(problems, both, covered, self.policy), problems.mass(covered)
        # Two sides that gain about as much say the same. The one with fewer terms, or else fewer rows, says it better.
        are_sides = problems.mass(covered[:, :1] & covered[:, 1:]) < mass.amin(1, keepdim=True) / 2
        are_level = value.amax(1, keepdim=True) < _LEVEL * value.amin(1, keepdim=True)
        plainness = both.active.sum(-1) + mass / problems.weight.sum(-1, keepdim=True)
        best = first_least(plainness.where(are_sides & are_level, value))[:, None]
        task = CoverGoal(take(task.costs, best), task.phases[-1:], total=True, least_gain=self.policy.gain_charge / 2)
        return sharpened(problems, task, take(both, best), going, self.policy)
