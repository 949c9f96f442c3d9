"""Linear rules to start from: the paper's list regression on a varied handful of terms."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torch_clr.losses import TermLosses
from torch_clr.solvers import StructuredSolver
from torch_clr.stages.list_regression import ListRegression
from torch_clr.tabular.search.pairs import Pairs
from torch_clr.tabular.search.problem import Problem, first_least

SOURCES = ("list", "term_fits", "trimmed_fits")
_SHORTLIST = 100
# Past this, list regression would take longer than all the other stages together.
_MAX_LIST_WIDTH = 128
_TRIMMED_TERMS, _TRIMMED_ROWS, _TRIMMING_STEPS = 128, 500, 4


class Starts(nn.Module):
    """Screen the terms, and draw starting points from Algorithm 4's list and from the terms' own fits.

    Parameters
    ----------
    solver : "native" or "cvxpylayers"
    sources : sequence of "list", "term_fits", "trimmed_fits"
    count : int
        The most points from each source.
    terms : int
        The number of terms that list regression gets.
    """

    def __init__(self, solver: str = "native", sources: Sequence[str] = SOURCES, count: int = 2, terms: int = 16):
        super().__init__()
        if not set(sources) <= set(SOURCES):
            raise ValueError(f"sources must be some of {SOURCES}, got {sources!r}")
        # A start is refitted at once, so it needs few digits and few levels.
        rough = StructuredSolver(tolerance=1e-3) if solver == "native" else solver
        self.list_regression = ListRegression(rough, max_levels=3, decompositions=5)
        self.sources, self.count, self.terms = tuple(sources), count, terms

    def forward(self, problem: Problem, pairs: Pairs, generator: torch.Generator) -> Tensor:
        """(S, 1 + d) points, from terms that are large enough to be part of a condition."""
        covered = self._screen(problem, pairs)
        losses = _losses(problem, covered)
        points = [problem.design[:0]]
        if "term_fits" in self.sources:
            points.append(losses.least_squares()[problem.distinct(covered, 0.2, self.count)])
        if "trimmed_fits" in self.sources:
            points.append(_best_trimmed_fit(problem, pairs))
        if "list" in self.sources and problem.design.shape[1] <= _MAX_LIST_WIDTH:
            listed = self.list_regression(losses, min(problem.needed, float(losses.sizes.sum())), generator=generator)
            points.append(listed.points[listed.valid][: self.count])
        return torch.cat(points)

    def _screen(self, problem: Problem, pairs: Pairs) -> Tensor:
        """The rows of the terms that fit best, allowing for their size, without near copies."""
        rows, width = pairs.mass / problem.weight.mean(), problem.design.shape[1]
        expected = pairs.error * ((rows + width) / (rows - width).clamp(min=1e-3)) * (2 / rows.sqrt()).exp()
        order = expected.clamp(min=1e-9).log().round(decimals=5).argsort(stable=True)
        # Ever wider steps down the ranking reach past the many variants of the best terms.
        places = torch.logspace(0, 1, _SHORTLIST, base=len(order), dtype=torch.float64).long().unique() - 1
        covered = problem.literals.holds(pairs.literals[order[places]]).all(1)
        return covered[problem.distinct(covered, 0.5, self.terms)]


def _best_trimmed_fit(problem: Problem, pairs: Pairs) -> Tensor:
    """(1, 1 + d): fit the better half of many terms, and take the fit that best suits a share mu of all rows.

    If the condition needs three literals a term, no pair holds only its rows, and least squares on a pair is far off.
    """
    width = problem.design.shape[1]
    problem = problem[torch.arange(min(len(problem), max(_TRIMMED_ROWS, 30 * width)))]
    count = min(max(2**15 // width**2, 4), _TRIMMED_TERMS)
    places = torch.linspace(0, len(pairs.error) - 1, count, dtype=torch.float64).long()
    covered = problem.literals.holds(pairs.literals[places]).all(1)
    # A fit on all of a term's rows bends to the step between two equations, and trimming can't unbend it. Its rows
    # with high targets, or with low ones, are more often of one kind.
    high = problem.target > problem.target.where(covered, torch.nan).nanmedian(1, keepdim=True).values
    kept = covered & (high ^ (torch.arange(count) % 2 == 0)[:, None])
    for _ in range(_TRIMMING_STEPS + 1):
        weights = _losses(problem, kept).least_squares()
        errors = (problem.target - weights @ problem.design.T).abs()
        kept = covered & (errors <= errors.where(covered, torch.nan).nanmedian(1, keepdim=True).values + 1e-7)
    least = errors.topk(max(int(problem.mu * len(problem)), 1), largest=False, sorted=False).values
    return weights[None, first_least((least.mean(1) + 1e-9).log().nan_to_num(torch.inf))]


def _losses(problem: Problem, covered: Tensor) -> TermLosses:
    """The loss matrices of (m, N) sets of rows."""
    table = torch.cat([-problem.target[:, None], problem.design], 1) * problem.weight.sqrt()[:, None]
    sums = torch.cat([(table.T * some[:, None]) @ table for some in covered.split(max(2**20 // table.numel(), 1))])
    return TermLosses.from_sums(sums, problem.mass(covered))
