"""A cover by local search: from each row's cost to a short DNF whose rows cost little."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from torch_clr.tabular.search.literals import BinnedLiterals, Dnf, Term, dnf, length
from torch_clr.tabular.search.problem import EXACT, Problem, first_least

# The soft phases aim a little high, so that they end near the coverage rather than below it.
_AIM = 1.06
_FRESH_STEMS = 4
_MAX_STEPS = 60
_LEAST_GAIN = 1e-4


@dataclass(frozen=True, eq=False)
class Costs:
    """Rows to search on.

    Attributes
    ----------
    cost, weight : (N,)
        The error to expect on each row, which is positive, and the row's weight in the mean.
    counted : (N,), optional
        The weight that counts towards the coverage, if some of the rows are made up.
    """

    literals: BinnedLiterals
    cost: Tensor
    weight: Tensor
    counted: Tensor | None = None
    # Each phase of a search, and often the next search, starts where the last one ended.
    _last: "dict[Dnf, _Neighbours]" = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def raw(cls, problem: Problem, residuals: Tensor) -> "Costs":
        """Absolute residuals, which one outlier sways less than squares."""
        return cls(problem.literals, residuals.abs().clamp(min=EXACT), problem.weight)

    @cached_property
    def channels(self) -> Tensor:
        """(2 or 3, N): the weighted cost, the weight, and last the counted weight."""
        # Within this range, no sum is lost in the rounding of the others.
        cost = (self.cost / self.cost.kthvalue(len(self.cost) // 10 + 1).values).clamp(max=1e9)
        return torch.stack([cost * self.weight, self.weight, *([] if self.counted is None else [self.counted])]).float()


@dataclass(frozen=True)
class _Objective:
    """The logarithm of the mean cost, a charge for each literal, and a penalty on a shortfall in coverage."""

    needed: float
    charge: float
    stiffness: float
    reward: float

    def __call__(self, sums: Tensor, literals: Tensor | int) -> Tensor:
        """`sums` holds the channels in its first dimension."""
        cost, weight, counted = sums[0], sums[1], sums[-1]
        value = (cost / weight).log_().nan_to_num_(torch.inf, torch.inf, torch.inf).add_(self.charge * literals)
        if self.reward:
            value.sub_(weight.clamp(min=1e-30).log_(), alpha=self.reward)
        if self.stiffness < math.inf:
            shortfall = (self.needed * _AIM / counted).log_().clamp_(min=0).nan_to_num_(1e3, 1e3)
            return value.addcmul_(shortfall, shortfall, value=self.stiffness)
        shortfall = (1 - 1e-7 - counted / self.needed).clamp_(min=0)
        return value.add_(shortfall.sign() + shortfall, alpha=100)


class LocalSearch(nn.Module):
    """Make the best edit until none helps: change, add or drop a literal, or add or drop a term.

    One histogram gives an edit's value for every literal at once, so terms of any length are reached without being
    listed. A hard limit on the coverage would block most edits, since few keep the number of rows. So the limit starts
    as a soft penalty, and stiffens.
    """

    def forward(
        self,
        problem: Problem,
        costs: Costs,
        start: Dnf,
        charge: float,
        stiffness: Sequence[float] = (4.0, math.inf),
        *,
        reward: float = 0.0,
        least_gain: float = _LEAST_GAIN,
    ) -> tuple[Dnf, float]:
        """The condition, and its value. `charge` is the share of the cost that a literal must save.

        There is one phase for each `stiffness`. An infinite one ends on a condition that reaches the coverage.
        With a `reward`, rows past the coverage are taken in too if they cost less than 1 + reward times the mean.
        """
        condition = start
        for each in stiffness:
            objective = _Objective(problem.needed, charge, each, reward)
            sums = (costs.channels * costs.literals.rows(condition)).sum(1).double()
            value = float(objective(sums, length(condition)))
            for _ in range(_MAX_STEPS):
                edited, lower = _Neighbours.of(problem, costs, condition).best(objective)
                if lower >= value - least_gain:
                    break
                condition, value = edited, lower
        return condition, value


def _edits(problem: Problem, costs: Costs, condition: Dnf) -> list[tuple[Dnf, Term]]:
    """Each edit keeps some terms, and adds a stem with one more literal, which may be the one that is always true."""

    def stems(term: Term) -> Iterable[Term]:
        return [*(term[:i] + term[i + 1 :] for i in range(len(term))), *([term] if len(term) < problem.k else [])]

    edits = [(condition[:i] + condition[i + 1 :], stem) for i, term in enumerate(condition) for stem in stems(term)]
    if len(condition) < problem.max_terms and () not in condition:
        related = [stem for term in condition for stem in stems(term) if stem != term]
        fresh = _fresh_stems(costs, condition) if problem.k > 1 else []
        edits += [(condition, stem) for stem in dict.fromkeys([(), *related, *fresh])]
    return edits


def _fresh_stems(costs: Costs, condition: Dnf) -> list[Term]:
    """The literals, each from another column, that best split off cheap rows from those not yet covered."""
    literals = costs.literals
    cost, weight = literals.sums(torch.stack([*(costs.channels[:2] * ~literals.rows(condition))], 1)).T
    saved = weight * (cost[0] / weight[0]) - cost
    gain = (saved / (weight * (weight[0] - weight)).sqrt()).nan_to_num_(0, 0, 0).float()
    best = gain.new_zeros(len(literals.bins)).scatter_reduce_(0, literals.column, gain, "amax")
    leaders = ((gain == best[literals.column]) & (gain > 0)).nonzero()[:, 0]
    return [
        (literal,) for literal in leaders[gain[leaders].argsort(descending=True, stable=True)[:_FRESH_STEMS]].tolist()
    ]


@dataclass(frozen=True, eq=False)
class _Neighbours:
    """The conditions one edit away: the channels' `sums` (channels, L, edits), and those of the `kept` terms alone."""

    edits: list[tuple[Dnf, Term]]
    sums: Tensor
    kept: list[Dnf]
    kept_sums: Tensor

    @classmethod
    def of(cls, problem: Problem, costs: Costs, condition: Dnf) -> "_Neighbours":
        if condition in costs._last:
            return costs._last[condition]
        literals, channels, edits = costs.literals, costs.channels, _edits(problem, costs, condition)
        kept = {terms: literals.rows(terms) for terms in dict.fromkeys(terms for terms, _ in edits)}
        kept_sums = (channels @ torch.stack(list(kept.values())).float().T).double()
        added = torch.stack([literals.term_rows(stem) > kept[terms] for terms, stem in edits]).T.contiguous().float()
        sums = literals.sums((added[:, None] * channels.T[..., None]).reshape(len(added), -1).contiguous())
        sums = sums.view(-1, len(channels), len(edits)) + kept_sums[:, [list(kept).index(terms) for terms, _ in edits]]
        costs._last.clear()
        return costs._last.setdefault(condition, cls(edits, sums.transpose(0, 1).contiguous(), list(kept), kept_sums))

    def best(self, objective: _Objective) -> tuple[Dnf, float]:
        scores = objective(self.sums, torch.tensor([length(terms) + len(stem) + 1 for terms, stem in self.edits]))
        scores[0] -= objective.charge
        dropped = objective(self.kept_sums, torch.tensor([*map(length, self.kept)]))
        if dropped.min() <= scores.min() + 1e-6:
            return self.kept[first_least(dropped)], float(dropped.min())
        literal, edit = divmod(first_least(scores), len(self.edits))
        terms, stem = self.edits[edit]
        return dnf(*terms, (*stem, literal)), float(scores[literal, edit])
