"""Linear rules to start from: the paper's list regression on a varied handful of terms."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torch_clr.losses import TermLosses
from torch_clr.solvers import StructuredSolver
from torch_clr.stages.list_regression import ListRegression
from torch_clr.tabular.search.pairs import Pairs
from torch_clr.tabular.search.problem import Problem

SOURCES = ("list", "term_fits")
_SHORTLIST = 300


class Starts(nn.Module):
    """Screen the terms, and draw starting points from Algorithm 4's list and from the terms' own fits.

    Parameters
    ----------
    solver : "native" or "cvxpylayers"
    sources : sequence of "list", "term_fits"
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
        grams = torch.stack([problem.gram(rows) for rows in covered])
        # [1, w] A [1, w]' is the loss when A is the Gram matrix of [-target, design].
        sums = grams.roll((1, 1), (1, 2))
        sums[:, 0, 1:] *= -1
        sums[:, 1:, 0] *= -1
        losses = TermLosses.from_sums(sums, grams[:, 0, 0])
        points = [problem.design[:0]]
        if "term_fits" in self.sources:
            points.append(losses.least_squares()[problem.distinct(covered, 0.2, self.count)])
        if "list" in self.sources:
            listed = self.list_regression(losses, min(problem.needed, float(losses.sizes.sum())), generator=generator)
            points.append(listed.points[listed.valid][: self.count])
        return torch.cat(points)

    def _screen(self, problem: Problem, pairs: Pairs) -> Tensor:
        """The rows of the terms that fit best, allowing for their size, without near copies."""
        rows, width = pairs.mass / problem.weight.mean(), problem.design.shape[1]
        expected = pairs.error * ((rows + width) / (rows - width).clamp(min=1e-3)) * (2 / rows.sqrt()).exp()
        order = (expected + 1e-9).log().round(decimals=5).argsort(stable=True)
        # Ever wider steps down the ranking reach past the many variants of the best terms.
        places = torch.logspace(0, 1, _SHORTLIST // 3, base=len(order), dtype=torch.float64).long().unique() - 1
        covered = problem.literals.holds(pairs.literals[order[places]]).all(1)
        return covered[problem.distinct(covered, 0.5, self.terms)]
