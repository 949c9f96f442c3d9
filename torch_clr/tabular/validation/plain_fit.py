"""The plain alternative to a rule: one additive equation for all rows, which may use every column.

It is a ridge regression on the numbers, the categories and the missing cells, with its penalty chosen by generalised
cross-validation. Residuals are clipped, as in Huber's fit, and rows with a wild cell are left out.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.domain import quantile
from torch_clr.tabular.model.sums import products

# Beside the predictors, the design takes columns as long as it stays within both of these sizes.
_MOST_COLUMNS, _MOST_CELLS = 600, 2 * 10**7
# Residuals are clipped at this multiple of their 90th percentile: four standard deviations, if they are normal.
_BEND = 2.5
# A cell is wild if it lies outside the middle 98% of its column by this many times their width.
_FENCE = 3.0
_PENALTIES = np.logspace(-10, 3, 40)
_ROUNDS = 12


@dataclass(frozen=True, eq=False)
class PlainDesign:
    """The (n, p) `values` of a sample's rows, with the numbers standardised, and the (n,) mask of the `tame` rows."""

    values: np.ndarray
    tame: np.ndarray

    @classmethod
    def of(cls, rows: CodedRows, schema: Schema, first: Collection[int]) -> "PlainDesign":
        """If not all columns fit, those at the places `first` are taken before the others."""
        room = min(_MOST_COLUMNS, _MOST_CELLS // len(rows))
        regressed = {predictor.column for predictor in schema.predictors}
        columns = list(rows.predictors.T)
        places = sorted(range(len(schema.columns)), key=lambda at: (at not in first, len(schema.columns[at].levels)))
        for place in places:
            column, cells = schema.columns[place], rows.cells[:, place]
            missing, left = np.isnan(cells), room - len(columns) + room // 2 * (place in first)
            if left <= 0 or missing.all():
                continue
            if column.name not in regressed and column.categorical:
                levels, counts = np.unique(cells[~missing], return_counts=True)
                columns += [cells == level for level in levels[np.argsort(-counts, kind="stable")[:left]]]
            elif column.name not in regressed:
                columns.append(np.where(missing, column.code(column.typical), cells))
            if missing.any():
                columns.append(missing)
        values, tame = np.array(columns, np.float64).reshape(len(columns), len(rows)).T, np.ones(len(rows), bool)
        numbers = ((values != 0) & (values != 1)).any(0)
        if numbers.any():
            cut = max(0.01, min(2 / len(rows), 0.25))
            low, middle, high = np.quantile(values[:, numbers], [cut, 0.5, 1 - cut], axis=0, method="nearest")
            offsets, width = values[:, numbers] - middle, np.where(high > low, high - low, np.inf)
            wild = (offsets < low - middle - _FENCE * width) | (offsets > high - middle + _FENCE * width)
            scale = np.sqrt(np.where(wild, 0, offsets**2).mean(0))
            values[:, numbers], tame = offsets / np.where(scale > 0, scale, 1), ~wild.any(1)
        return cls(values, tame)


@dataclass(frozen=True, eq=False)
class PlainFit:
    """The (n,) predictions, the (n, p) design, and the sandwich covariance of the coefficients."""

    predicted: np.ndarray
    design: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, plain: PlainDesign, rows: CodedRows, train: np.ndarray, draw: np.ndarray) -> "PlainFit":
        train = train & plain.tame if (train & plain.tame).sum() > train.sum() / 2 else train
        target, share = rows.target[train], rows.weight[train] / rows.weight[train].sum()
        design = np.column_stack([plain.values - share @ plain.values[train], np.ones(len(rows))])
        seen = design[train]
        variances, axes = np.linalg.eigh(products(seen[:, :-1], share))
        variances, count = variances.clip(min=0), 1 / float(share @ share)
        shrunk = variances / (variances + _PENALTIES[:, None])
        left = (1 - (1 + shrunk.sum(1)) / count).clip(min=1e-6)
        fitted = np.full(len(target), quantile(target, 0.5, share))
        for _ in range(_ROUNDS):
            bend = _BEND * quantile(np.abs(target - fitted), 0.9, share) or np.inf
            tamed = fitted + (target - fitted).clip(-bend, bend)
            mean = share @ tamed
            pull = (share * (tamed - mean)) @ seen[:, :-1] @ axes
            explained = (pull**2 / (variances + _PENALTIES[:, None]) * (2 - shrunk)).sum(1)
            scores = (share @ (tamed - mean) ** 2 - explained).clip(min=0) / left**2
            best = int(np.where(left > 0.1, scores, np.inf)[::-1].argmin())
            penalty, free = _PENALTIES[::-1][best], left[::-1][best]
            coef = np.append(axes @ (pull / (variances + penalty)), mean)
            before, fitted = fitted, seen @ coef
            if np.abs(fitted - before).max() < 0.01 * bend:
                break
        inverse = np.eye(design.shape[1])
        inverse[:-1, :-1] = (axes / (variances + penalty)) @ axes.T
        pulls, labels = seen * (share * (tamed - fitted))[:, None], draw[train]
        order = np.argsort(labels, kind="stable")
        pulls = np.add.reduceat(pulls[order], np.unique(labels[order], return_index=True)[1])
        return cls(design @ coef, design, inverse @ products(pulls, np.full(len(pulls), 1 / free)) @ inverse)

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
