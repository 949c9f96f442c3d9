"""The layer's search among its remembered rows, and the test of whether to replace the condition in use."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.conditional_regression import ConditionalLinearRegression
from torch_clr.equations.quadratic import LeastSquares, Ridge, is_least_squares
from torch_clr.families import Family
from torch_clr.layer.fitter import Batch, Fitter
from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition
from torch_clr.rules.literals import Split
from torch_clr.rules.thresholds import short_thresholds
from torch_clr.search.one_rule.column_search import ColumnSearch
from torch_clr.search.slices import find_slice

_MARGINS = (0.012, 0.006, 0.003)  # shares of the rows, of which a threshold passes at least half
_LEAST_VALUES = 4  # with fewer in the margin, a column has steps of its own, and the threshold is already exact
_SHORTFALL = 3.0  # standard errors by which a condition may fall short of its coverage on the rows remembered
# The challenger was chosen on the rows that judge it. Among equally good conditions, it then leads by up to about this
# many standard errors. The search on real columns discounts such leads itself.
_SELECTION_BIAS_ON_BOOLEAN = 4.5
_SELECTION_BIAS_ON_REAL = 1.5
_ROUNDS = 3  # of fitting, and of covering the rows that cost least under that fit
_MAX_TERMS = 4  # of such a cover, where the module's search has no limit


def make_searcher(
    mu: float, columns: Columns | None, family: Family, equation: LeastSquares | None, settings: dict[str, Any]
) -> ConditionalLinearRegression:
    """Return the module that searches for a layer's condition. Settings that don't suit a layer raise a ValueError."""
    equation = Ridge() if equation is None else equation
    if not isinstance(equation, LeastSquares) or not is_least_squares(equation):
        raise ValueError(
            f"equation must be one that loss matrices can fit: LeastSquares, Ridge or Sparse, got {equation!r}"
        )
    if "search" not in settings:
        settings = {"columns": columns, "progress": False, "list_regression": False, **settings}
    if columns is not None and not family.is_quadratic and not family.has_classes:
        settings = {"family": family, **settings}
    searcher = ConditionalLinearRegression(mu, equation=equation, **settings)
    if isinstance(searcher.search, ColumnSearch) and searcher.search.objective != "error":
        raise ValueError(f"objective must be 'error', which the layer's loss lowers, got {searcher.search.objective!r}")
    if searcher.search.columns != columns:
        raise ValueError(f"search must be on the layer's columns, {columns}, got one on {searcher.search.columns}")
    return searcher


class Revision:
    """One search among the layer's remembered `rows` for a better condition on a share `mu` of them.

    Each condition is judged by the leave-one-out error of its own equation. IRLS begins at the coefficients `start`.
    """

    def __init__(
        self, searcher: ConditionalLinearRegression, fitter: Fitter, rows: Batch, start: Tensor, mu: float
    ) -> None:
        self.searcher, self.fitter, self.rows, self.start, self.mu = searcher, fitter, rows, start, mu
        self.x = rows.x.bool() if searcher.search.columns is None else rows.x
        self.weight = rows.weight / rows.weight[rows.weight > 0].mean()

    def better_than(self, held: Condition, min_gain: float) -> Condition | None:
        """Return a condition that should replace the one in use, `held`, or None if the search finds none.

        `min_gain` is the share by which the error must fall, unless `held` has lost its coverage or is always true.
        """
        if not self.rows.weight.any():
            return None
        proposed = [with_margin(each, self.x, self.weight, self.mu) for each in self._proposals(held)]
        conditions = list(dict.fromkeys([held, *proposed]))
        if len(conditions) == 1:
            return None
        mass = torch.stack([each(self.x) for each in conditions]) * self.weight
        errors = (self._costs(mass) * mass).sum(-1) / mass.sum(-1)
        best = 1 + int(errors[1:].nan_to_num(math.inf).argmin())
        replaces = not any(held.terms) or self._should_replace(mass[[0, best]], errors[0], errors[best], min_gain)
        return conditions[best] if replaces else None

    def _proposals(self, held: Condition) -> Iterator[Condition]:
        """Yield candidates to replace the condition `held`. The first comes from `searcher`, if it supports the family.

        That search handles one output. For several outputs or other families, further candidates come from alternating
        a fit with a cover of the rows of least cost.
        """
        family, searcher, x, weight, rows = self.fitter.family, self.searcher, self.x, self.weight, self.rows
        if family.is_quadratic or searcher.family == family:
            y = pad(rows.features, (0, 1), value=1.0)
            z = self._worst_direction(y, family.link(rows.z), held(x) * weight) if family.is_quadratic else rows.z[:, 0]
            exposure = None if rows.offset is None else rows.offset[:, 0].exp()
            # A condition that the user gave may be longer than any that the search can hold.
            k, max_terms = searcher.search.k, searcher.search.max_terms or math.inf
            fits = 0 < max(map(len, held.terms)) <= k and len(held.terms) <= max_terms
            held = searcher(x, y, z, weight, exposure=exposure, start=held if fits else None).best.condition
            yield held
            if rows.z.shape[1] == 1:
                return
        for _ in range(_ROUNDS):
            costs = self._costs((held(x) * weight if weight[held(x)].any() else weight)[None])[0]
            before, held = held, self._cheapest(costs)
            yield held
            if held == before:
                return

    def _worst_direction(self, y: Tensor, z: Tensor, mass: Tensor) -> Tensor:
        """Return the (N,) values of the linear combination of the outputs `z` that the predictors `y` fit worst.

        Worst means with the largest residual variance, under the row weights `mass`. Wherever all outputs are linear in
        the predictors, so is this combination.
        """
        if z.shape[1] == 1:
            return z[:, 0]
        residuals = z - y @ self.fitter.equation(y.expand(z.shape[1], -1, -1), z.mT, mass).mT
        return z @ torch.linalg.eigh((residuals.mT * mass) @ residuals).eigenvectors[:, -1]

    def _cheapest(self, costs: Tensor) -> Condition:
        """Return the condition that covers a share `mu` of the rows with the least mean of these `costs`."""
        search = self.searcher.search
        columns, k, terms = search.columns, search.k, search.max_terms or _MAX_TERMS
        found = find_slice(
            self.x, costs, self.mu, columns=columns, worst=False, sample_weight=self.weight, k=k, max_terms=terms
        ).condition
        if columns is not None or found.columns is None:
            return found
        # On Boolean x, a slice compares each attribute with True or False.
        true = self.rows.x.new_ones(1, self.x.shape[1])
        return Condition([[(split.column, bool(split.holds(true))) for split in term] for term in found.terms])

    def _costs(self, mass: Tensor) -> Tensor:
        """Return each row's (K, N) leave-one-out cost under the fits with the (K, N) row weights `mass`."""
        return self.fitter.left_out_costs(self.rows, mass, self.start).where(self.weight > 0, 0)

    def _should_replace(self, mass: Tensor, old: Tensor, new: Tensor, min_gain: float) -> bool:
        """Return whether the second of two conditions, whose rows have the (2, N) weights `mass`, should take over.

        If the first has lost its coverage, the second need only cover more. Otherwise its error `new` must be below the
        first's, `old`, by the share `min_gain` and by more than chance.
        """
        sizes, total = mass.sum(-1), self.weight.sum()
        standard_error = math.sqrt(self.mu * (1 - self.mu)) * self.weight.norm() / total
        if sizes[0] / total < (self.mu - _SHORTFALL * standard_error).clamp(min=self.mu / 2):
            return bool(sizes[1] > sizes[0])
        # A normal residual's square has a standard deviation of √2 times its mean. The shared rows cancel.
        noise = math.sqrt(2) * (mass[0] / sizes[0] - mass[1] / sizes[1]).norm()
        bias = (_SELECTION_BIAS_ON_BOOLEAN if self.searcher.search.columns is None else _SELECTION_BIAS_ON_REAL) * noise
        return bool(new < old * (-bias).exp().clamp(max=1 - min_gain))


def with_margin(condition: Condition, x: Tensor, weight: Tensor, mu: float) -> Condition:
    """Return the condition with its thresholds tightened a little, as long as it still covers the share `mu` of `x`.

    The widest of a few fixed margins is taken. If none keeps the coverage, or `x` is Boolean, the condition is returned
    unchanged. The reason is that a few thousand rows place the edge of a segment only to within a few rows, and each
    new row that is let in by mistake can cost as much as hundreds of the segment's own.
    """
    if condition.columns is None:
        return condition
    for margin in _MARGINS:
        rows, dates = round(margin * len(x)), condition.columns.dates
        terms = [[_moved(split, x, rows, split.column in dates) for split in term] for term in condition.terms]
        narrower = Condition(terms, condition.columns)
        if weight[narrower(x)].sum() >= mu * weight.sum():
            return narrower
    return condition


def _moved(split: Split, x: Tensor, rows: int, is_date: bool) -> Split:
    """Return `split` with its threshold tightened, to exclude at least half of the `rows` covered rows nearest to it.

    `rows` is a count of rows of `x`. A split that is no threshold, or whose nearest rows have few distinct values, is
    returned unchanged.
    """
    if split.operator not in ("<=", ">"):
        return split
    nearest = x[split.holds(x), split.column].sort(descending=split.operator == "<=").values[:rows]
    if len(nearest.unique()) < _LEAST_VALUES:
        return split
    below, above = nearest[len(nearest) // 2 :].aminmax()
    if below == above:
        return split
    return replace(split, value=short_thresholds(below, above, below.new_tensor(is_date).bool()).item())
