"""The baseline that a rule must beat: one additive equation for all rows, which may use every column.

It is a ridge regression on the numbers and the missing cells, with random effects for each category. Its penalties are
estimated from the rows. Rows with an outlying cell are left out, and where the cost is a squared error, residuals are
clipped as in Huber's fit. The public figures call it "plain", as in `Figures.plain_error`.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor

from torch_clr.equations.generalised import irls
from torch_clr.equations.intercept import Origin
from torch_clr.equations.outliers import WIDE_GAP, Ranges, huber_weights
from torch_clr.equations.protocol import effective_rows, shares_of
from torch_clr.equations.shrinkage import Block, Category, Regression, Solution, first_blocks, revised_blocks
from torch_clr.families import Family
from torch_clr.losses import gram
from torch_clr.support.tensors import added_at, summed_by
from torch_clr.tabular.coding.coded import CodedRows, as_tensor
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.residuals import constant_fit, quantile

# Beside the predictors, the design takes columns as long as it stays within both of these sizes.
_MOST_COLUMNS, _MOST_CELLS = 600, 2 * 10**7
# Residuals are clipped at this multiple of their 90th percentile: four standard deviations, if they are normal.
_BEND = 2.5
_PRICE = 2.0  # as in `Category`, for a category that the model doesn't use
_STEPS, _POOLING = 6, 1.0  # each step also updates the penalties, as in `Regression.updated`


@dataclass(frozen=True, eq=False)
class BaselineDesign:
    """The design of the ridge baseline for a sample.

    It has (n, p) `columns` with the intercept first, `blocks` of random effects, and the (n,) mask of the `ordinary`
    rows, which have no outlying cell.
    """

    columns: Tensor
    blocks: list[Block]
    ordinary: np.ndarray

    @classmethod
    def of(cls, rows: CodedRows, schema: Schema, first: Collection[int], residual: np.ndarray) -> "BaselineDesign":
        """Return the design for these rows. If there are too many columns, those at the indices `first` have priority.

        `residual` is the global fit's residual on each row. A category that the model doesn't use enters only if its
        levels differ in that residual.
        """
        # A table of effects was fitted on all rows, so a fold's fit takes the category's own levels in its place.
        numbers = [at for at, each in enumerate(schema.predictors) if not each.is_indicator and each.ends is None]
        as_numbers = {schema.predictors[at].column for at in numbers}
        as_levels = {each.column for each in schema.predictors if each.level is not None or each.transform == "effects"}
        columns, room = [np.ones(len(rows)), *rows.predictors.T[numbers]], min(_MOST_COLUMNS, _MOST_CELLS // len(rows))
        mass, categories = _mass(as_tensor(rows.weight)), []
        for place in sorted(range(len(schema.columns)), key=lambda at: at not in first):
            column, cells = schema.columns[place], rows.cells[:, place]
            is_used = place in first or column.name in as_levels
            if len(columns) >= room + room // 2 * is_used:
                continue
            if column.categorical or column.name in as_levels:
                levels, codes = np.unique(cells, return_inverse=True)
                category = Category(as_tensor(codes), len(levels), _PRICE)
                if len(levels) <= 2:
                    columns.append(codes)
                elif is_used or _earns_a_place(category, as_tensor(residual), mass):
                    categories.append(category)
                continue
            if column.name not in as_numbers:
                columns.append(Predictor(column.name).values(column, cells))
            if (missing := Predictor(column.name, transform="missing").values(column, cells)).any():
                columns.append(missing)
        return cls.on(columns, categories, rows.weight)

    @classmethod
    def on(cls, columns: list[np.ndarray], categories: list[Category], weight: np.ndarray) -> "BaselineDesign":
        """Return the design of these (n,) columns, of which the first is the intercept, and of these categories."""
        values, mass = as_tensor(np.array(columns, np.float64).T), _mass(as_tensor(weight))
        values = Origin.of(values, mass).moved(values, mass)[0]
        outlying = Ranges.of(values.mT, shares_of(mass), WIDE_GAP).outlying.any(0)
        return cls(values, first_blocks(categories, mass), ~outlying.numpy())


@dataclass(frozen=True, eq=False)
class RidgeBaseline:
    """The ridge baseline of one fold: its (n,) `predicted` values on the link's scale, and their sampling noise.

    Attributes
    ----------
    curvature : (n,)
        With this factor on the rows' weights, a squared difference of two fits is a deviance.
    noise : (p, p)
        The sandwich covariance of the coefficients.
    level_noise : list of (L,)
        For each block, the sandwich variances of the effects of its levels, which are taken as independent of all else.
    """

    predicted: np.ndarray
    design: BaselineDesign
    curvature: Tensor
    noise: Tensor
    level_noise: list[Tensor]

    @classmethod
    def of(
        cls,
        design: BaselineDesign,
        rows: CodedRows,
        train: np.ndarray,
        cluster: np.ndarray,
        family: Family,
        prior: np.ndarray | None = None,
    ) -> "RidgeBaseline":
        """Return the baseline that IRLS fits on the rows `train`. The rows of one `cluster` may err together.

        With the (n,) `prior` predictions of another model, the fit is a correction to those.
        """
        train = train & design.ordinary if (train & design.ordinary).sum() > train.sum() / 2 else train
        z, offset, mass = as_tensor(rows.target), as_tensor(rows.offset), _mass(as_tensor(rows.weight * train))
        start = as_tensor(
            np.full(len(rows), 0.0 if family.is_quadratic else constant_fit(family, rows[train]))
            if prior is None
            else prior
        )
        if family.is_quadratic:
            start += quantile((family.link(z) - start).numpy()[train], 0.5, rows.weight[train])

        def working(linear: Tensor) -> tuple[Tensor, Tensor]:
            """Return the working response as a distance from the start, as `linear` is, and the curvature."""
            response, curvature = family.working(linear + start + offset, z)
            residuals = (response - start - offset - linear) * (mass > 0)
            if family.is_quadratic and (bend := quantile(residuals.abs().numpy(), 0.9, mass.numpy())):
                residuals = residuals * huber_weights(residuals, z.new_tensor(_BEND * bend))
            return linear + residuals, curvature

        def solve(response: Tensor, curvature: Tensor, last: _Step | None) -> tuple[_Step, Tensor]:
            regression = Regression(
                design.columns, response, shares_of(mass * curvature) * mass.sum(), 1, design.blocks
            )
            penalties = regression.first_penalties() if last is None else last[0].updated(last[1], _POOLING)
            solution = regression.solved(penalties)
            return (regression, solution), response - regression.residuals(solution)

        last = irls(family, working, solve, torch.zeros_like(z), _STEPS)
        return cls((last.linear + start).numpy(), design, last.curvature, *_sandwich(*last.fit, cluster))

    def chance_gain(self, weight: np.ndarray) -> float:
        """Return the 99th percentile of the squared error that sampling noise adds to this fit, on these weighted rows.

        A fit on rows with little noise wins this much even if one equation holds everywhere, for it is spared the noise
        of the rest. The quadratic form of the noise is taken as a scaled chi-square (Satterthwaite).
        """
        share = (shares_of(as_tensor(weight)) * self.curvature).where(as_tensor(weight > 0), 0)
        form, blocks = gram(self.design.columns, share) @ self.noise, self.design.blocks
        by_level = (summed_by(b.codes, share, b.levels) * own for b, own in zip(blocks, self.level_noise, strict=True))
        levels = torch.cat([share[:0], *by_level])
        if not (expected := form.trace() + levels.sum()) > 0:
            return 0.0
        freedom = float(1 / ((form / expected * form.T / expected).sum() + (levels / expected).square().sum()))
        return float(expected) * float(chdtri(freedom, 0.01)) / freedom


_Step = tuple[Regression, Solution]


def _mass(weight: Tensor) -> Tensor:
    """Return the sample weights, scaled to add up to the effective number of rows."""
    return shares_of(weight) * effective_rows(shares_of(weight))


def _earns_a_place(category: Category, residuals: Tensor, mass: Tensor) -> bool:
    """Return whether the category's levels differ in the ranks of the residuals."""
    ranks = residuals.argsort(stable=True).argsort().double()
    ranks = ranks - shares_of(mass) @ ranks
    return bool(revised_blocks([category], (), (), ranks, mass, (mass >= 0)[None], may_enter=True))


def _sandwich(regression: Regression, solution: Solution, cluster: np.ndarray) -> tuple[Tensor, list[Tensor]]:
    """Return the `noise` and the `level_noise` of `RidgeBaseline`. Rows with the same `cluster` may err together."""
    residuals, mass = regression.residuals(solution), regression.mass
    # A residual understates a row's error, and its leave-one-out residual overstates it.
    pulls = mass * (residuals * regression.left_out(solution, residuals)).abs().sqrt() * residuals.sign()
    clusters = as_tensor(cluster).unique(return_inverse=True)[1]
    count, level_noise = int(clusters.max()) + 1, []
    for block, penalty in zip(regression.blocks, solution.penalties.blocks, strict=True):
        cells, cell = (block.codes * count + clusters).unique(return_inverse=True)
        squares = summed_by(cells // count, summed_by(cell, pulls, len(cells)).square(), block.levels)
        level_noise.append(squares / (summed_by(block.codes, mass, block.levels) + penalty).square())
    inverse = replace(regression, blocks=()).solved(solution.penalties).inverse
    by_cluster = added_at(pulls.new_zeros(count, len(inverse)), clusters, regression.columns * pulls[:, None])
    return inverse @ gram(by_cluster) @ inverse, level_noise
