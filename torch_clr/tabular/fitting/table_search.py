"""`TableSearch`: the search for one rule on NumPy arrays, with a switch for each stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from torch_clr.conditional_regression import ConditionalLinearRegression
from torch_clr.equations import Huber, LeastSquares
from torch_clr.paper.results import Candidate
from torch_clr.rules.columns import Columns
from torch_clr.rules.literals import covered_rows
from torch_clr.search.one_rule.regressions import SearchPolicy
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.checks import require, require_count, require_finite
from torch_clr.support.status import Status, warn_of_flags
from torch_clr.tabular.coding.coded import CodedCondition, CodedRows
from torch_clr.tabular.fitting.find_conditions import NOTICES, SCREENED, called

SOURCES = ("list", "term_fits", "trimmed_fits")
_ADVICE = NOTICES | {
    Status.SCREENED: f"{SCREENED} To search more closely, pass fewer columns in cells and y.",
    Status.COVERAGE_MISSED: "No condition reached the coverage mu: lower mu, or raise max_terms.",
    Status.OVERFLOW: "A loss or a coefficient is not finite: rescale y and z.",
}


@stored_part
@dataclass(frozen=True, eq=False)
class Segment:
    """A result of `TableSearch`: an OR of `terms`, and its rows' equation, with any (d, 2) `limits` on `y`."""

    terms: CodedCondition
    coef: np.ndarray
    intercept: float
    limits: np.ndarray | None = None

    def covers(self, coded: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of the rows of the (N, C) cells on which the condition holds."""
        return covered_rows(self.terms, coded)


@public("torch_clr")
class TableSearch(nn.Module):
    """Run `ConditionalLinearRegression` on arrays of real columns, with an intercept added.

    Parameters
    ----------
    mu, k, max_terms, solver
        As for `ConditionalRegressor`.
    starts : sequence of "list", "term_fits", "trimmed_fits"
        Where covers start, besides the best pair of literals: Algorithm 4's list, and the terms' own fits.
    refits : int
        How often the cover of a whole regime is repeated with the fit on its own rows.
    smoothing : bool
        Cover for a forest's estimate of each row's error.
    robust : bool
        Use a shrunken Huber fit in place of least squares.
    selection : bool
        Let a condition widen past `mu` to all the rows on which its equation holds, if the error jumps beyond them.
    seed : int
    progress : bool

    Raises
    ------
    ValueError
        If a setting is out of its range.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 200)[:, None]
    >>> best = TableSearch(mu=0.5)(x, x, np.where(x > 0, 2 * x, np.cos(40 * x))[:, 0])[0]
    >>> best.terms, best.coef.round(3)
    (((Split(column=0, operator='>', value=0.0),),), array([2.]))
    """

    # The policy holds the switches that are no attributes.
    _stored_settings = ("policy",)

    def __init__(
        self,
        mu: float,
        k: int = 3,
        max_terms: int = 4,
        solver: str = "native",
        *,
        starts: Sequence[str] = SOURCES,
        refits: int = 1,
        smoothing: bool = True,
        robust: bool = True,
        selection: bool = True,
        seed: int = 0,
        progress: bool = False,
    ) -> None:
        super().__init__()
        require_count("seed", seed, least=0)
        if not set(starts) <= set(SOURCES):
            raise ValueError(f"starts must be some of {SOURCES}, got {starts!r}")
        self.mu, self.k, self.max_terms, self.seed, self.progress = mu, k, max_terms, seed, progress
        self.solver, self.starts, self.robust = solver, tuple(starts), robust
        off: dict[str, Any] = {} if "term_fits" in starts else {"term_points": 0, "group_points": 0}
        off |= {} if "trimmed_fits" in starts else {"trimmed_terms": 0}
        self.policy = SearchPolicy(refits=refits, smoothing=smoothing, regimes=selection, **off)
        self._module(Columns(1))

    def forward(self, cells: Any, y: Any, z: Any, sample_weight: Any = None, categorical: Any = ()) -> list[Segment]:
        """Search the rows for segments.

        Parameters
        ----------
        cells : (N, C) array
            The columns that a condition may use, with NaN in missing cells.
        y, z, sample_weight : (N, d), (N,), (N,) arrays
            The predictors, without a column of ones; the target; and positive weights.
        categorical : indices, or a (C,) mask
            The columns of `cells` that hold codes of categories.

        Returns
        -------
        list of Segment
            Up to ten, best first. Each has `terms`, `coef`, `intercept` and `covers(cells)`.

        Raises
        ------
        ValueError
            If the shapes don't match, there are fewer than 8 rows, or a value is not finite or a weight not positive.
        """
        cells, y, z, weight = _checked(cells, y, z, sample_weight)
        if not cells.shape[1]:
            cells, categorical = np.zeros((len(z), 1)), ()
        result = called(self._module(Columns(cells.shape[1], categorical)), CodedRows(cells, y, z, weight), weight)
        warn_of_flags(result.status, _ADVICE)
        return [_segment(each) for each in result.candidates]

    def _module(self, columns: Columns) -> ConditionalLinearRegression:
        return ConditionalLinearRegression(
            self.mu,
            self.k,
            self.solver,
            int(self.seed) % 2**63,
            columns=columns,
            max_terms=self.max_terms,
            policy=self.policy,
            equation=Huber() if self.robust else LeastSquares(),
            list_regression="list" in self.starts,
            max_candidates=10,
            progress=self.progress,
        )


def _segment(candidate: Candidate) -> Segment:
    coefficients = candidate.weights.numpy(force=True) + 0.0
    limits = None if candidate.limits is None else candidate.limits[:-1].numpy(force=True)
    return Segment(candidate.condition.terms, coefficients[:-1], float(coefficients[-1]), limits)


def _checked(cells: Any, y: Any, z: Any, sample_weight: Any) -> tuple[np.ndarray, ...]:
    cells, y, z = (np.asarray(values, np.float64) for values in (cells, y, z))
    weight = np.ones(z.shape) if sample_weight is None else np.asarray(sample_weight, np.float64)
    if (cells.ndim, y.ndim, z.ndim) != (2, 2, 1) or not len(cells) == len(y) == len(z) or weight.shape != z.shape:
        shapes = ", ".join(str(values.shape) for values in (cells, y, z, weight))
        raise ValueError(f"cells, y, z and sample_weight must have shapes (N, C), (N, d), (N,), (N,), got {shapes}")
    if len(z) < 8:
        raise ValueError(f"a search needs at least 8 rows, got {len(z)}")
    given_cells, given_y, given_weight = (torch.from_numpy(each.copy()) for each in (cells, y, weight))
    require(~given_cells.isinf(), "cells", given_cells, "finite or NaN")
    require_finite("y", given_y)
    require((given_weight > 0) & given_weight.isfinite(), "sample_weight", given_weight, "positive and finite")
    return cells, y, z, weight
