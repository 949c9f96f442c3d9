"""The plain alternative to a rule: one additive equation for all rows, which may use every column.

It is a ridge regression on the numbers, the categories and the missing cells, with its penalty chosen by generalised
cross-validation. Residuals are clipped, as in Huber's fit, and rows with a wild cell are left out. Where the cost is a
deviance it takes Newton steps, and clips nothing.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from torch_clr.families import Family
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.moments import products, quantile
from torch_clr.tabular.model.residuals import constant_fit, working_rows

# Beside the predictors, the design takes columns as long as it stays within both of these sizes.
_MOST_COLUMNS, _MOST_CELLS = 600, 2 * 10**7
# Residuals are clipped at this multiple of their 90th percentile: four standard deviations, if they are normal.
_BEND = 2.5
# A cell is wild if it lies outside the middle 98% of its column by the first multiple of their width, or outside the
# middle 80% by the second. That one still holds where over 1% of the cells are a code such as -999.
_FENCES = {0.01: 3.0, 0.1: 30.0}
# A category with more levels than this enters only if they differ in their residuals, by this many standard errors.
_MANY_LEVELS, _EVIDENT = 30, 2.0
_NEWTON_STEPS, _LONGEST_STEP = 5, 3.0
_PENALTIES = np.logspace(-10, 3, 40)
_ROUNDS = 12


@dataclass(frozen=True, eq=False)
class PlainDesign:
    """The (n, p) `values` of a sample's rows, with the numbers standardised, and the (n,) mask of the `ordinary` rows,
    which have no wild cell.
    """

    values: np.ndarray
    ordinary: np.ndarray

    @classmethod
    def of(cls, rows: CodedRows, schema: Schema, first: Collection[int], residual: np.ndarray) -> "PlainDesign":
        """If not all columns fit, those at the places `first` go first. `residual` is that of the global fit."""
        room = min(_MOST_COLUMNS, _MOST_CELLS // len(rows))
        regressed = {predictor.column for predictor in schema.predictors}
        columns = list(rows.predictors.T)
        places = sorted(range(len(schema.columns)), key=lambda at: (at not in first, len(schema.columns[at].levels)))
        for place in places:
            column, cells = schema.columns[place], rows.cells[:, place]
            missing, left = np.isnan(cells), room - len(columns) + room // 2 * (place in first)
            is_idle = len(column.levels) > _MANY_LEVELS and place not in first and not _levels_differ(cells, residual)
            if left <= 0 or missing.all() or is_idle:
                continue
            if column.name not in regressed and column.categorical:
                levels, counts = np.unique(cells[~missing], return_counts=True)
                columns += [cells == level for level in levels[np.argsort(-counts, kind="stable")[:left]]]
            elif column.name not in regressed:
                columns.append(np.where(missing, column.code(column.typical), cells))
            if missing.any():
                columns.append(missing)
        values, ordinary = np.array(columns, np.float64).reshape(len(columns), len(rows)).T, np.ones(len(rows), bool)
        numbers = ((values != 0) & (values != 1)).any(0)
        if numbers.any():
            offsets = values[:, numbers] - np.quantile(values[:, numbers], 0.5, axis=0, method="nearest")
            wild = np.zeros(offsets.shape, bool)
            for tail, fence in _FENCES.items():
                cut = max(tail, min(2 / len(rows), 0.25))
                low, high = np.quantile(offsets, [cut, 1 - cut], axis=0, method="nearest")
                width = np.where(high > low, high - low, np.inf)
                wild |= (offsets < low - fence * width) | (offsets > high + fence * width)
            scale = np.sqrt(np.where(wild, 0, offsets**2).mean(0))
            values[:, numbers], ordinary[:] = offsets / np.where(scale > 0, scale, 1), ~wild.any(1)
        return cls(values, ordinary)


@dataclass(frozen=True, eq=False)
class PlainFit:
    """The (n,) values on the link's scale, the (n, p) design, and the sandwich covariance of the coefficients."""

    predicted: np.ndarray
    design: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, plain: PlainDesign, rows: CodedRows, train: np.ndarray, draw: np.ndarray, family: Family) -> "PlainFit":
        train = train & plain.ordinary if (train & plain.ordinary).sum() > train.sum() / 2 else train
        linear, count = np.full(len(rows), constant_fit(family, rows[train])), rows.weight[train]
        count = float(count.sum() ** 2 / (count @ count))
        if family.is_quadratic:
            return cls._ridge(plain, working_rows(family, rows, linear), train, draw, count, _BEND)
        for _ in range(_NEWTON_STEPS):
            step = working_rows(family, rows, linear)
            fit = cls._ridge(plain, step, train, draw, count, np.inf)
            linear = linear + (fit.predicted - linear).clip(-_LONGEST_STEP, _LONGEST_STEP)
        # With the root of the curvature in the design, a quadratic form in it is a deviance.
        return cls(linear, fit.design * np.sqrt(step.weight / rows.weight)[:, None], fit.noise)

    @classmethod
    def _ridge(
        cls, plain: PlainDesign, rows: CodedRows, train: np.ndarray, draw: np.ndarray, count: float, clipped_at: float
    ) -> "PlainFit":
        target, share = rows.target[train], rows.weight[train] / rows.weight[train].sum()
        design = np.column_stack([plain.values - share @ plain.values[train], np.ones(len(rows))])
        seen = design[train]
        variances, axes = np.linalg.eigh(products(seen[:, :-1], share))
        variances = variances.clip(min=0)
        shrunk = variances / (variances + _PENALTIES[:, None])
        left = (1 - (1 + shrunk.sum(1)) / count).clip(min=1e-6)
        fitted = np.full(len(target), quantile(target, 0.5, share))
        for _ in range(_ROUNDS):
            bend = clipped_at * (quantile(np.abs(target - fitted), 0.9, share) or np.inf)
            clipped = fitted + (target - fitted).clip(-bend, bend)
            mean = share @ clipped
            moments = (share * (clipped - mean)) @ seen[:, :-1] @ axes
            explained = (moments**2 / (variances + _PENALTIES[:, None]) * (2 - shrunk)).sum(1)
            scores = (share @ (clipped - mean) ** 2 - explained).clip(min=0) / left**2
            best = int(np.where(left > 0.1, scores, np.inf)[::-1].argmin())
            penalty, free = _PENALTIES[::-1][best], left[::-1][best]
            coef = np.append(axes @ (moments / (variances + penalty)), mean)
            before, fitted = fitted, seen @ coef
            if np.abs(fitted - before).max() < 0.01 * bend:
                break
        inverse = np.eye(design.shape[1])
        inverse[:-1, :-1] = (axes / (variances + penalty)) @ axes.T
        influences, labels = seen * (share * (clipped - fitted))[:, None], draw[train]
        order = np.argsort(labels, kind="stable")
        influences = np.add.reduceat(influences[order], np.unique(labels[order], return_index=True)[1])
        return cls(design @ coef, design, inverse @ products(influences, np.full(len(influences), 1 / free)) @ inverse)

    def chance_gain(self, weight: np.ndarray) -> float:
        """The squared error that this fit's sampling noise adds on rows with these weights, at its 99th percentile.

        A fit on quiet rows wins this much even if one equation holds everywhere, for it is spared the noise of the
        rest. The quadratic form of the noise is taken as a scaled chi-square (Satterthwaite).
        """
        inside = weight > 0
        if not inside.any():
            return 0.0
        form = products(self.design[inside], weight[inside] / weight.sum()) @ self.noise
        if not (expected := form.trace()) > 0:
            return 0.0
        freedom = 1 / np.sum(form / expected * form.T / expected)
        return float(expected * chdtri(freedom, 0.01) / freedom)


def _levels_differ(cells: np.ndarray, residual: np.ndarray) -> bool:
    """The Kruskal–Wallis test, by the normal approximation to its chi-square."""
    level, ranks = (
        np.unique(cells, return_inverse=True)[1],
        residual.argsort(kind="stable").argsort() - (len(residual) - 1) / 2,
    )
    sizes = np.bincount(level)
    statistic = (np.bincount(level, ranks) ** 2 / sizes).sum() / ranks.var()
    return bool(statistic > len(sizes) - 1 + _EVIDENT * np.sqrt(2 * (len(sizes) - 1)))
