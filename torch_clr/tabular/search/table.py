"""A coded table as a problem for the stages, and their answers back in the table's units."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.moments import origin_of
from torch_clr.tabular.search.grid import Grid, make_grid
from torch_clr.tabular.search.literals import Dnf, dnf
from torch_clr.tabular.search.problem import Problem
from torch_clr.tabular.search.simplify import simplified
from torch_clr.tabular.segment import Segment, Term

_SEARCH_BINS = 32
_FINE_BINS = 1024


@dataclass(frozen=True, eq=False)
class Table:
    """The `problem` that the `rows` pose on a `grid`. Predictors and target are less `origin`, and over `scale`."""

    rows: CodedRows
    categorical: np.ndarray
    grid: Grid
    origin: np.ndarray
    scale: np.ndarray
    problem: Problem

    @classmethod
    def of(cls, rows: CodedRows, categorical: np.ndarray, mu: float, k: int, max_terms: int) -> "Table":
        grid = make_grid(rows.cells, categorical, rows.weight, dict.fromkeys(range(len(categorical)), _SEARCH_BINS))
        origin = origin_of(rows)
        offsets = np.column_stack([rows.predictors, rows.target]) - origin
        scale = _scale(offsets, rows.weight)
        standard = torch.from_numpy(offsets / scale)
        design = torch.nn.functional.pad(standard[:, :-1], (1, 0), value=1.0)
        # Penalties count in rows, so a row weighs 1 on average.
        weight = torch.from_numpy(rows.weight / rows.weight.mean())
        # With fewer rows than this, any equation would fit.
        mu = min(max(mu, (design.shape[1] + 2) / len(rows)), 1.0)
        problem = Problem(grid.literals, design, standard[:, -1].clone(), weight, mu, k, max_terms)
        return cls(rows, categorical, grid, origin, scale, problem)

    def zoomed(self, condition: Dnf) -> tuple["Table", Dnf]:
        """The table with only the columns of the condition, on a far finer grid, and the condition there."""
        terms = self.terms(condition)
        columns = sorted({split.column for term in terms for split in term})
        grid = make_grid(self.rows.cells, self.categorical, self.rows.weight, dict.fromkeys(columns, _FINE_BINS))
        table = replace(self, grid=grid, problem=replace(self.problem, literals=grid.literals))
        return table, dnf(*(tuple(map(grid.splits.index, term)) for term in terms))

    def terms(self, condition: Dnf) -> tuple[Term, ...]:
        """The condition as comparisons, with its largest term first."""
        sizes = {term: float(self.problem.mass(self.problem.literals.term_rows(term))) for term in condition}
        ordered = sorted(condition, key=lambda term: -round(math.log(sizes[term] + 1e-300), 9))
        return simplified(tuple(filter(None, (self.grid.splits[literal] for literal in term))) for term in ordered)

    def segment(self, condition: Dnf, weights: Tensor) -> Segment:
        standard = weights.numpy() * self.scale[-1]
        coef = standard[1:] / self.scale[:-1]
        return Segment(self.terms(condition), coef, float(standard[0] + self.origin[-1] - coef @ self.origin[:-1]))


def _scale(offsets: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, but for wild cells, which would squeeze the rest into rounding."""
    reach = 100 * np.quantile(np.abs(offsets), 0.9, axis=0)
    reach[reach == 0] = np.inf
    offsets = offsets.clip(-reach, reach)
    scale = np.sqrt(np.average((offsets - np.average(offsets, axis=0, weights=weight)) ** 2, axis=0, weights=weight))
    return np.where(scale > 0, scale, 1.0)
