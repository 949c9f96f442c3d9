"""The baseline that a rule must beat: one additive equation for all rows, which may use every column.

It is a ridge regression on the numbers and the missing cells, with random effects for each category. Its penalties are
estimated from the rows. Rows with an outlying cell, count or amount are left out, and where the cost is a squared
error, residuals are clipped as in Huber's fit. The public figures call it "plain", as in `Figures.plain_error`.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor

from torch_clr.equations.generalised import LastStep, irls
from torch_clr.equations.intercept import Origin
from torch_clr.equations.outliers import WIDE_GAP, Ranges, huber_weights, outlying_targets
from torch_clr.equations.protocol import effective_rows, shares_of
from torch_clr.equations.shrinkage import Category, Regression, Solution, first_blocks, revised_blocks
from torch_clr.losses import gram
from torch_clr.support.tensors import added_at, summed_by
from torch_clr.tabular.coding.coded import as_tensor
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.residuals import constant_fit, quantile, residuals
from torch_clr.tabular.validation.folding import Sample
from torch_clr.tabular.validation.trial import Trial

# Beside the predictors, the design takes columns as long as it stays within both of these sizes.
_MOST_COLUMNS, _MOST_CELLS = 600, 2 * 10**7
# Residuals are clipped at this multiple of their 90th percentile: four standard deviations, if they are normal.
_BEND = 2.5
_PRICE = 2.0  # as in `Category`, for a category that the model doesn't use
_STEPS, _POOLING = 6, 1.0  # each step also updates the penalties, as in `Regression.updated`
_Step = tuple[Regression, Solution]


def baseline_residuals(model: Model, trial: Trial) -> tuple[np.ndarray, float]:
    """Return the ridge baseline's residuals on the trial's entries, and the folds' mean of `chance_gain`."""
    sample, values, gains = trial.sample, [], []
    first = {model.place(name) for name in model.in_conditions}
    baseline = RidgeBaseline.of(sample, model, first, residuals(model.family, sample.rows, trial.runs[0].global_linear))
    for run in trial.runs:
        linear, last = baseline.fit(run.fold.train)
        values.append(linear[run.fold.test])
        gains.append(baseline.chance_gain(last, sample.rows.weight * (run.rule >= 0)))
    return residuals(model.family, trial.rows, np.concatenate(values)), float(np.mean(gains))


class RidgeBaseline:
    """The ridge baseline on a sample's (n,) `columns`, to which it adds an intercept, and on some `categories`.

    `ordinary` is the (n,) mask of the rows that have no outlying cell, count or amount.
    """

    def __init__(self, sample: Sample, columns: list[np.ndarray], categories: list[Category]) -> None:
        values, mass = as_tensor(np.array([np.ones(len(sample.rows)), *columns]).T), _mass(sample.rows.weight)
        self.sample, self.columns = sample, Origin.of(values, mass).moved(values, mass)[0]
        self.blocks = first_blocks(categories, mass)
        self.ordinary = ~Ranges.of(self.columns.mT, shares_of(mass), WIDE_GAP).outlying.any(0).numpy()
        if sample.family.has_log_link and not sample.family.is_quadratic:
            self.ordinary &= ~outlying_targets(as_tensor(sample.rows.target), shares_of(mass), are_amounts=True).numpy()

    @classmethod
    def of(cls, sample: Sample, schema: Schema, first: Collection[int], residual: np.ndarray) -> "RidgeBaseline":
        """Return the baseline on all of the schema's columns. If they are too many, those at the indices `first` lead.

        `residual` is the global fit's residual on each row. A category that the model doesn't use enters only if its
        levels differ in that residual.
        """
        # A table of effects was fitted on all rows, so a fold's fit takes the category's own levels in its place.
        numbers = [at for at, each in enumerate(schema.predictors) if not each.is_indicator and each.ends is None]
        as_numbers = {schema.predictors[at].column for at in numbers}
        as_levels = {each.column for each in schema.predictors if each.level is not None or each.transform == "effects"}
        rows, room = sample.rows, min(_MOST_COLUMNS, _MOST_CELLS // len(sample.rows))
        columns, categories = [*rows.predictors.T[numbers]], []
        for place in sorted(range(len(schema.columns)), key=lambda at: at not in first):
            column, cells = schema.columns[place], rows.cells[:, place]
            is_used = place in first or column.name in as_levels
            if len(columns) + 1 >= room + room // 2 * is_used:
                continue
            if column.categorical or column.name in as_levels:
                levels, codes = np.unique(cells, return_inverse=True)
                category = Category(as_tensor(codes), len(levels), _PRICE)
                if len(levels) <= 2:
                    columns.append(codes)
                elif is_used or _earns_a_place(category, as_tensor(residual), _mass(rows.weight)):
                    categories.append(category)
                continue
            if column.name not in as_numbers:
                columns.append(Predictor(column.name).values(column, cells))
            if (missing := Predictor(column.name, transform="missing").values(column, cells)).any():
                columns.append(missing)
        return cls(sample, columns, categories)

    def fit(self, train: np.ndarray, prior: np.ndarray | None = None) -> tuple[np.ndarray, LastStep[_Step]]:
        """Fit the rows `train` by IRLS. Return all rows' (n,) values on the link's scale, and the last step.

        With the (n,) `prior` predictions of another model, the fit is a correction to those.
        """
        rows, family = self.sample.rows, self.sample.family
        train = train & self.ordinary if (train & self.ordinary).sum() > train.sum() / 2 else train
        z, offset, mass = as_tensor(rows.target), as_tensor(rows.offset), _mass(rows.weight * train)
        constant = 0.0 if family.is_quadratic else constant_fit(family, rows[train])
        start = torch.full_like(z, constant) if prior is None else as_tensor(prior)
        if family.is_quadratic:
            start += quantile((family.link(z) - start).numpy()[train], 0.5, rows.weight[train])

        def working(linear: Tensor) -> tuple[Tensor, Tensor]:
            """Return the working response as a distance from the start, as `linear` is, and the curvature."""
            response, curvature = family.working(linear + start + offset, z)
            errors = (response - start - offset - linear) * (mass > 0)
            if family.is_quadratic and (bend := quantile(errors.abs().numpy(), 0.9, mass.numpy())):
                errors = errors * huber_weights(errors, z.new_tensor(_BEND * bend))
            return linear + errors, curvature

        def solve(response: Tensor, curvature: Tensor, last: _Step | None) -> tuple[_Step, Tensor]:
            regression = Regression(self.columns, response, shares_of(mass * curvature) * mass.sum(), 1, self.blocks)
            penalties = regression.first_penalties() if last is None else last[0].updated(last[1], _POOLING)
            solution = regression.solved(penalties)
            return (regression, solution), response - regression.residuals(solution)

        last = irls(family, working, solve, torch.zeros_like(z), _STEPS)
        return (last.linear + start).numpy(), last

    def chance_gain(self, last: LastStep[_Step], weight: np.ndarray) -> float:
        """Return the 99th percentile of the squared error that sampling noise adds to a fit, on these weighted rows.

        A fit on rows with little noise wins this much even if one equation holds everywhere, for it is spared the noise
        of the rest. The noise is the sandwich covariance, in which the rows of a cluster may err together and the
        levels' effects are independent of all else. Its quadratic form is taken as a scaled chi-square (Satterthwaite).
        """
        (regression, solution), share = last.fit, shares_of(as_tensor(weight * self.ordinary))
        share, errors = (share * last.curvature).where(share > 0, 0), regression.residuals(solution)
        # A residual understates a row's error, and its leave-one-out residual overstates it.
        pulls = regression.mass * (errors * regression.left_out(solution, errors)).abs().sqrt() * errors.sign()
        labels, clusters = as_tensor(self.sample.cluster).unique(return_inverse=True)
        inverse, levels = replace(regression, blocks=()).solved(solution.penalties).inverse, share[:0]
        by_cluster = added_at(pulls.new_zeros(len(labels), len(inverse)), clusters, self.columns * pulls[:, None])
        form = gram(self.columns, share) @ inverse @ gram(by_cluster) @ inverse
        for block, penalty in zip(self.blocks, solution.penalties.blocks, strict=True):
            cells, cell = (block.codes * len(labels) + clusters).unique(return_inverse=True)
            squares = summed_by(cells // len(labels), summed_by(cell, pulls, len(cells)).square(), block.levels)
            tested, fitted = (summed_by(block.codes, each, block.levels) for each in (share, regression.mass))
            levels = torch.cat([levels, tested * squares / (fitted + penalty).square()])
        if not (expected := form.trace() + levels.sum()) > 0:
            return 0.0
        freedom = float(1 / ((form / expected * form.T / expected).sum() + (levels / expected).square().sum()))
        return float(expected) * float(chdtri(freedom, 0.01)) / freedom


def _mass(weight: np.ndarray) -> Tensor:
    """Return the sample weights, scaled to add up to the effective number of rows."""
    share = shares_of(as_tensor(weight))
    return share * effective_rows(share)


def _earns_a_place(category: Category, residual: Tensor, mass: Tensor) -> bool:
    """Return whether the category's levels differ in the ranks of the residuals."""
    ranks = residual.argsort(stable=True).argsort().double()
    ranks = ranks - shares_of(mass) @ ranks
    return bool(revised_blocks([category], (), (), ranks, mass, (mass >= 0)[None], may_enter=True))
