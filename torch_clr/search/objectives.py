"""What makes a condition good: the least error on its rows, or the most gain over one equation for all."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_clr.equations.protocol import Equation
from torch_clr.losses import gram, quadratic_forms, solve
from torch_clr.search.design import Design
from torch_clr.search.drafts import Drafts
from torch_clr.search.local import HARD, Task, local_search
from torch_clr.search.pairs import Pairs
from torch_clr.search.policy import SearchPolicy
from torch_clr.search.problems import EXACT, Problems, first_least
from torch_clr.search.regimes import misfits, sharpened, widened
from torch_clr.search.smoothing import expected_errors
from torch_clr.support.records import take

_OUTLIER = 5.0  # in a gain, no error counts for more than this many times the mean


@dataclass(frozen=True, eq=False)
class Objective(ABC):
    """What the search asks of an objective. Every rating is lower for a better condition."""

    equation: Equation
    policy: SearchPolicy

    @abstractmethod
    def rate(self, pairs: Pairs) -> Tensor:
        """(B, P): each term as a part of a condition."""

    def rate_as_condition(self, pairs: Pairs) -> Tensor:
        return self.rate(pairs)

    @abstractmethod
    def task(self, problems: Problems, errors: Tensor, afresh: bool) -> Task:
        """The cover for equations with these (B, S, N) errors, from no condition at all or from a good one."""

    @abstractmethod
    def leaders(
        self, problems: Problems, design: Design, guides: Drafts, raw: Drafts, errors: Tensor, slack: Tensor
    ) -> Drafts:
        """The conditions that head the list, given the best pair or earlier condition and the best from `task`.

        On a sample, a condition with a sharp edge may cover a share `slack` (B,) less than it was asked to.
        """


class MostGain(Objective):
    """The rows on which an equation of their own saves most, in all, beside one equation for every row."""

    def rate(self, pairs: Pairs) -> Tensor:
        # Each unknown gains one row's noise by chance, and loses as much on new rows.
        return pairs.error * (pairs.mass + 2 * pairs.unknowns) - (pairs.base * pairs.mass).nan_to_num(0)

    def task(self, problems: Problems, errors: Tensor, afresh: bool) -> Task:
        everywhere = torch.ones_like(errors[:, :1], dtype=torch.bool)
        overall = problems.errors(self.equation.rough(), everywhere)
        usual = problems.mean(overall, everywhere)[..., None]
        own, overall = ((each / usual).clamp(max=_OUTLIER) ** self.equation.degree for each in (errors, overall))
        costs = (own - overall) / problems.mean(overall, everywhere)[..., None]
        return Task(costs, _phases(self.policy.gain_charge, self.policy, afresh), total=True)

    def leaders(
        self, problems: Problems, design: Design, guides: Drafts, raw: Drafts, errors: Tensor, slack: Tensor
    ) -> Drafts:
        task = replace(self.task(problems, errors, afresh=False), least_gain=self.policy.gain_charge / 2)
        going = torch.ones_like(raw.active[..., 0])
        return sharpened(problems, replace(task, phases=task.phases[-1:]), raw, going, self.policy)


class LeastError(Objective):
    """The rows on which an equation's mean cost is least."""

    def rate(self, pairs: Pairs) -> Tensor:
        """The log of its error on new rows, and more the fewer rows vouch for it."""
        rows, unknowns = pairs.mass.clamp(min=1e-3), pairs.unknowns
        return (pairs.error * (rows + unknowns) / (rows - unknowns).clamp(min=1e-3)).log() + 2 * rows.rsqrt()

    def rate_as_condition(self, pairs: Pairs) -> Tensor:
        return pairs.error.log()

    def task(self, problems: Problems, errors: Tensor, afresh: bool) -> Task:
        return Task(errors, _phases(self.policy.raw_charge, self.policy, afresh))

    def leaders(
        self, problems: Problems, design: Design, guides: Drafts, raw: Drafts, errors: Tensor, slack: Tensor
    ) -> Drafts:
        policy, eased = self.policy, replace(problems, mu=problems.mu - slack)
        regime, errors, cliff = widened(eased, self.equation.rough(), raw, errors, policy)
        cliff = cliff & policy.regimes
        inside = regime.rows(problems.ranked)
        task = Task(
            misfits(problems, errors, inside, policy), [(2 * policy.raw_charge, HARD)], total=True, least_gain=0.02
        )
        regime = sharpened(eased, task, regime, cliff, policy)
        smooth = self._smooth(problems, design, guides, raw) if policy.smoothing else raw
        both = Drafts.joined(smooth, regime)
        if cliff.any():
            covered = both.rows(problems.ranked)
            own = problems.mean(problems.errors(self.equation.rough(), covered), covered)
            cliff = cliff & (own[:, 1:] < 1.3 * own[:, :1])
        return take(both, torch.cat([cliff, ~cliff], 1).long())

    def _smooth(self, problems: Problems, design: Design, guides: Drafts, raw: Drafts) -> Drafts:
        """Cover for the errors that the fits on both guides make on average, with ever lower charges."""
        policy, guides = self.policy, Drafts.joined(guides, raw)
        covered = guides.rows(problems.ranked)
        errors = problems.errors(self.equation, covered)
        # A guide that fits far worse has another equation, and an average would suit neither.
        own = problems.mean(errors, covered)
        share = (own <= 3 * own.amin(1, keepdim=True)).double()
        share = share / share.sum(1, keepdim=True)
        squares = problems.mean(errors.square(), covered)
        matrices = gram(design.values[:, None, :, 1:], covered * problems.weight[:, None])
        eye = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
        leverage = quadratic_forms(design.values[:, None, :, 1:], solve(matrices + 0.1 * eye, eye.expand_as(matrices)))
        risk = (share * (squares - EXACT**2)).sum(1, keepdim=True) * leverage.where(
            share[..., None] > 0, torch.inf
        ).amin(1)
        blur = policy.blur * problems.rows.rsqrt()
        errors = (share[:, None] @ errors)[:, 0]
        bins = problems.bins.softened(problems.ranked, blur)[0]
        costs = expected_errors(bins, errors, problems.weight, policy)
        costs = ((1 - policy.own) * costs + policy.own * errors).square() + policy.risk * risk.clamp(min=0)
        # Where a few rows carry the error, a search gains much by luck. This ratio is 0.57 for normal noise.
        tails = (((share * squares / own.square()).sum(1) - 1) / 0.7).clamp(1, policy.tails)
        # A condition that was chosen to just cover μ of these rows covers a little less of new ones.
        mu = (problems.mu + policy.margin * (problems.mu * (1 - problems.mu) / problems.rows).sqrt()).clamp(max=1)
        asked = replace(problems, mu=mu, rows=problems.rows / tails**4)
        phases = [(charge, each) for charge in policy.smooth_charges for each in (policy.stiffness, HARD)]
        starts = Drafts.joined(guides, raw.always_true())
        going = torch.ones_like(starts.active[..., 0])
        found, values = local_search(asked, Task(costs[:, None], phases, blur=blur), starts, going, policy)
        found = take(found, first_least(values)[:, None])
        short = problems.mass(found.rows(problems.ranked)) < problems.needed[:, None]
        repair = Task(costs[:, None], phases[-1:], least_gain=torch.inf)
        return local_search(replace(asked, mu=problems.mu), repair, found, short, policy)[0]


OBJECTIVES: dict[str, Callable[[Equation, SearchPolicy], Objective]] = {"error": LeastError, "gain": MostGain}


def _phases(charge: float, policy: SearchPolicy, afresh: bool) -> list[tuple[float, float]]:
    """From no condition at all, a loose first phase finds a pure term before the coverage forces a mixed one."""
    return [(charge, each) for each in (policy.stiffness / 8, policy.stiffness, HARD)][not afresh :]
