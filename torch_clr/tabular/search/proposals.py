"""One run of the search: a condition for each way of trading fit against simplicity."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from torch_clr.tabular.search.fit import RobustFit, leverages
from torch_clr.tabular.search.literals import ALWAYS, Dnf, length
from torch_clr.tabular.search.local import Costs, LocalSearch
from torch_clr.tabular.search.pairs import PairFits
from torch_clr.tabular.search.problem import EXACT, Problem
from torch_clr.tabular.search.smoothing import SmoothedCosts
from torch_clr.tabular.search.starts import Starts

# A literal must save this share of the cost, times 1/√(covered rows).
_RAW_CHARGE = 0.25
_SMOOTH_CHARGES = (0.5, 0.15, 0.05)
_MARGIN = 0.2  # standard errors of the coverage
# From no condition at all, a loose first phase finds a pure term before the coverage forces a mixed one.
_FROM_SCRATCH = (0.5, 4.0)
# A plateau takes in rows that cost up to 1.5 times its mean. At a cliff, the cheapest fifth more costs 2.25 times it.
PLATEAU_REWARD = 0.5
_BEYOND, _CLIFF = 1.2, 2.25


@dataclass(frozen=True, eq=False)
class Proposals:
    """The conditions of one run.

    Attributes
    ----------
    pair
        The best term of at most two literals.
    smooth, raw
        Conditions for smoothed costs, ever longer; and for raw costs, best first.
    plateau, cliff
        The best raw condition, widened for as long as its equation holds; and whether the error jumps past its edge.
    """

    pair: Dnf
    smooth: list[Dnf]
    raw: list[Dnf]
    plateau: Dnf
    cliff: bool

    @property
    def contenders(self) -> list[tuple[Dnf, float]]:
        """The favourite first. Each comes with the standard errors by which it must beat that on held-out rows.

        A simpler condition needs little. One for raw costs needs much, as it has usually overfitted. A plateau that
        ends in a cliff is a real feature of the table, and has the benefit of the doubt.
        """
        raw = [(self.raw[0], 2.5), (self.plateau, -2.0 if self.cliff else 2.5)]
        if not self.smooth:
            return [(self.raw[0], 0.0), (self.pair, 0.0), raw[1]]
        *shorter, longest = self.smooth
        return [(longest, 0.0), *((each, 0.3) for each in reversed(shorter)), (self.pair, 0.5), *raw]


class Proposer(nn.Module):
    """Pairs, starts, covers with refits, and covers for smoothed costs."""

    def __init__(self, starts: Starts, fit: RobustFit, smoothing: SmoothedCosts | None, refits: int) -> None:
        super().__init__()
        self.pairs, self.starts, self.cover = PairFits(), starts, LocalSearch()
        self.fit, self.quick_fit = fit, RobustFit([(0.0, 0.0), (0.0, 0.01)], rounds=1)
        self.smoothing, self.refits = smoothing, refits

    def forward(self, problem: Problem, generator: torch.Generator, effort: float = 1.0) -> Proposals:
        """`effort` scales the limit on the work that the pairs may take."""
        # Smaller terms than mu asks for are starts: one of them may be part of the condition.
        pairs = self.pairs(problem, problem.needed / min(problem.max_terms, 3), effort)
        pair = pairs[pairs.mass >= problem.needed].condition(0)

        starts = [(pair, self.quick_fit(problem, problem.literals.rows(pair)).residuals)]
        starts += [(ALWAYS, problem.target - problem.design @ w) for w in self.starts(problem, pairs, generator)]
        raw = self._cover_and_refit(problem, starts, self.raw_charge(problem))
        smooth = [] if self.smoothing is None else self._smooth(problem, [pair, raw[0]], generator)
        return Proposals(pair, smooth, raw, *self._plateau(problem, raw[0]))

    def raw_charge(self, problem: Problem) -> float:
        return _RAW_CHARGE * _unit(problem)

    def _cover_and_refit(self, problem: Problem, starts: list[tuple[Dnf, Tensor]], charge: float) -> list[Dnf]:
        """From each start's residuals, alternate a cover and a fit. Absolute residuals are the costs."""
        scores: dict[Dnf, float] = {}
        for condition, residuals in starts:
            stiffness = _FROM_SCRATCH if condition == ALWAYS else (4.0,)
            for _ in range(self.refits + 1):
                costs = Costs.raw(problem, residuals)
                condition, _ = self.cover(problem, costs, condition, charge, (*stiffness, math.inf))
                if condition in scores:
                    break
                covered, stiffness = problem.literals.rows(condition), (4.0,)
                residuals = self.quick_fit(problem, covered).residuals
                error = problem.mean(residuals.abs().clamp(min=EXACT), covered)
                scores[condition] = math.log(error) + charge * length(condition)
        return sorted(scores, key=lambda condition: round(scores[condition], 5))

    def _plateau(self, problem: Problem, condition: Dnf) -> tuple[Dnf, bool]:
        charge = self.raw_charge(problem)
        for _ in range(self.refits + 1):
            residuals = self.quick_fit(problem, problem.literals.rows(condition)).residuals
            costs = Costs.raw(problem, residuals)
            condition, _ = self.cover(
                problem, costs, condition, 2 * charge, (*_FROM_SCRATCH, math.inf), reward=PLATEAU_REWARD
            )
        inside = problem.literals.rows(condition)
        mu = _BEYOND * float(problem.mass(inside) / problem.weight.sum())
        if mu >= 1:
            return condition, False
        wider, _ = self.cover(replace(problem, mu=mu), costs, condition, charge)
        beyond = problem.literals.rows(wider) & ~inside
        # The mean alone would take a few outliers that the plateau steers around for a cliff.
        mean_jumps = problem.mean(costs.cost, beyond) > _CLIFF * problem.mean(costs.cost, inside)
        most_jump = problem.mean((costs.cost > 2 * costs.cost[inside].median()).double(), beyond) > 0.5
        return condition, bool(mean_jumps & most_jump)

    def _smooth(self, problem: Problem, guides: list[Dnf], generator: torch.Generator) -> list[Dnf]:
        """Cover for the errors that the fits on the `guides` make on average, with ever lower charges."""
        assert self.smoothing is not None
        covered = torch.stack([problem.literals.rows(guide) for guide in guides])
        errors = torch.stack([self.fit(problem, rows).residuals.abs() for rows in covered]).clamp(min=EXACT)
        # A guide that fits far worse has another equation, and an average would suit neither.
        own = problem.mean(errors, covered)
        covered, errors = covered[own <= 3 * own.min()], errors[own <= 3 * own.min()]
        noise = problem.mean(errors.square() - EXACT**2, covered).mean()
        risk = noise * torch.stack([leverages(problem, rows) for rows in covered]).amin(0)
        costs = self.smoothing(problem, errors.mean(0), risk, generator)
        # Where a few rows carry the error, a search gains much by luck. This ratio is 0.57 for normal noise.
        spread = float((problem.mean(errors.square(), covered) / problem.mean(errors, covered).square()).mean()) - 1
        unit = _unit(problem) * min(max(1.0, spread / 0.7), 4.0) ** 2
        # A condition that was chosen to just cover mu of these rows covers a little less of new ones.
        problem = replace(problem, mu=min(problem.mu + _MARGIN * problem.coverage_error, 1.0))
        found: list[Dnf] = []
        for level, charge in enumerate(_SMOOTH_CHARGES):
            starts = [[guides[0], ALWAYS], [*found[-1:], guides[1]], found[-1:]][level]
            runs = [self.cover(problem, costs, start, charge * unit) for start in dict.fromkeys(starts)]
            found.append(min(runs, key=lambda run: round(run[1], 5))[0])
        return found


def _unit(problem: Problem) -> float:
    return (problem.mu * problem.effective_rows) ** -0.5
