"""Record the range of the rows that an equation was fitted on, and measure how far outside it a new row lies."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from torch_clr.equations.outliers import THINNEST, Scatter
from torch_clr.families import Family
from torch_clr.stored.pickles import stored_part
from torch_clr.support.transforming import no_derivatives
from torch_clr.tabular.coding.coded import CodedRows, as_tensor
from torch_clr.tabular.coding.kinds import OFTEN_UNLISTED, Column
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.residuals import constant_fit, leading_log_odds, quantile, working_rows

# The joint measures use this many predictors, those with the largest effects. Every predictor has a range.
_JOINT = 64
# The bound on each joint measure is this quantile of its leave-one-out values in training, times a margin.
# Few rows estimate that quantile badly, so the margin grows by `_FEW_ROWS` over their number.
_QUANTILE, _MARGIN, _FEW_ROWS = 0.995, 1.05, 20
# A cell is a gross error if it lies this many times the range of the other rows away from them.
_GROSS_ERROR = 10.0
# A row without a gross error lies this far away only in a direction in which the other rows hardly vary.
_FLAT_DISTANCE = 0.1 / THINNEST**0.5
# The rows come in random order, and the bounds on the numbers are estimated from this many.
_MOST_ROWS = 5000
# The oddness of a row with a level that the equation never saw, or with a stray cell outside the fences.
_UNSEEN = 2.0


@dataclass(frozen=True, eq=False)
class Located:
    """Rows that a model was applied to: their coded `cells` (N, C), and their predictors `design` (N, d).

    `rule` (N,) is the index of each row's rule, or -1. `linear` (N,) is the value of that rule's equation, and `value`
    adds the logarithm of the exposure. With T classes both are (N, T).
    """

    cells: np.ndarray
    design: np.ndarray
    rule: np.ndarray
    linear: np.ndarray
    value: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Located":
        return Located(*(values[rows] for values in vars(self).values()))


@stored_part
@dataclass(frozen=True)
class Domain:
    """Bounds that nearly all of a rule's training rows keep. A new row beyond them is unusual.

    Attributes
    ----------
    places : tuple of int
        The indices of the numeric predictors that have bounds, by falling size of their effect.
    low, high : tuple of float
        The range of each of those predictors, with a margin.
    centre, whitening : (m,), (m, m)
        The mean and the whitening matrix of the first m of them.
        A row's Mahalanobis distance is the length of `(row - centre) @ whitening`.
    distance : float
        The largest usual Mahalanobis distance.
    sway : float
        The most that one cell may move the prediction by differing from what the row's other cells suggest.
    levels : dict, optional
        For each column that enters by level, the codes that the rows had or that a table of effects lists.
    values : (float, float), optional
        The range of the plausible values of the linear predictor, which is at least twice as wide as those seen.
    special : dict, optional
        For each column that has any, the values outside its fences that the rows often had, such as 999.
    constant : float, optional
        The constant, on the link's scale, that fitted the rows best.
    """

    places: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    centre: tuple[float, ...]
    whitening: tuple[tuple[float, ...], ...]
    distance: float
    sway: float
    levels: dict[str, tuple[int, ...]] | None = None
    values: tuple[float, float] | None = None
    special: dict[str, tuple[float, ...]] | None = None
    constant: float | None = None

    @classmethod
    def of(
        cls, rows: CodedRows, linear: np.ndarray, coef: np.ndarray, schema: Schema, family: Family, is_sparse: bool
    ) -> "Domain | None":
        """Return the domain of a rule's distinct training `rows`, or None if they are fewer than three.

        `linear` (N,) is the rule's linear predictor on those rows, and `coef` (d,) are its slopes. With `is_sparse`, a
        predictor whose slope is 0 gets no bounds.
        """
        if len(rows) < 3:
            return None
        steps = working_rows(family, rows, linear)
        # A count or an event is no value on the link's scale, so there the fitted values stand in for the targets.
        seen = steps.target if family.is_quadratic else np.quantile(linear, [0.001, 0.999], method="nearest")
        margin = max(np.ptp(seen) / 2, 1e-9 * np.abs(seen).max() if family.is_quadratic else 1.0)
        some = np.arange(min(len(rows), _MOST_ROWS))
        residuals = np.abs(steps.target - linear)[some]
        bounds = cls._of_numbers(rows[some], residuals, coef, schema, is_sparse)
        values = float(seen.min() - margin), float(seen.max() + margin)
        levels, special = _known_levels(rows, schema), _special_values(rows, schema)
        return replace(bounds, levels=levels, values=values, special=special, constant=constant_fit(family, rows))

    @classmethod
    @no_derivatives()
    def _of_numbers(
        cls, rows: CodedRows, residuals: np.ndarray, coef: np.ndarray, schema: Schema, is_sparse: bool
    ) -> "Domain":
        """Return the bounds on the numeric predictors: a range for each, and leave-one-out bounds on them jointly.

        `residuals` (N,) are the rule's absolute residuals. The other arguments are as in `of`.
        """
        spread = np.array([predictor.spread or 1.0 for predictor in schema.predictors])
        watched = np.array([not each.is_indicator and each.transform != "beyond" for each in schema.predictors], bool)
        if is_sparse:
            watched &= coef != 0
        places = np.argsort(-np.abs(coef) * spread, kind="stable")
        places = places[watched[places]]
        if not len(places):
            return cls((), (), (), (), (), 1.0, 0.0)
        error = 1.5 * quantile(residuals, 0.5, rows.weight)
        joint = places[: min(_JOINT, max(len(rows) // 3, 1))]
        values = rows.predictors[:, joint]
        points, unit = as_tensor(values), as_tensor(spread[joint])
        scatter = Scatter.of(points, as_tensor(rows.weight), unit)
        far = scatter.far.numpy()
        # A far row does not widen the bounds if the equation also fails on it, or if it has a gross error.
        width, offsets = np.ptp(values[~far], axis=0), np.abs(values - scatter.centre.numpy())
        has_gross_error = (offsets > _GROSS_ERROR * np.where(width > 0, width, np.inf)).any(1)
        sound, counted = ~(far & (has_gross_error | (residuals > 5 * error))), ~far
        if (scatter.distances(points).numpy()[sound] > _FLAT_DISTANCE).any():
            # Only trimmed rows vary in some direction, as beyond a bend near the end of a range. They give it a scale.
            scatter, counted = Scatter.of(points, as_tensor(rows.weight * sound), unit, rounds=1), sound
        centre, whitening = scatter.centre[0].numpy(), scatter.whitening.numpy()
        distances, sways = _measures(values - centre, whitening, coef[joint])
        share = rows.weight * counted / rows.weight[counted].sum()
        free = (1 - share * (1 + distances**2)).clip(min=THINNEST)
        distance, sway = (
            (_MARGIN + _FEW_ROWS / len(rows)) * quantile(measure[sound], _QUANTILE, rows.weight[sound])
            for measure in (distances / np.sqrt(free), sways / free)
        )
        low, high = rows.predictors[sound].min(0)[places], rows.predictors[sound].max(0)[places]
        harmless = np.divide(error, np.abs(coef[places]), out=spread[places].copy(), where=coef[places] != 0)
        margin = np.maximum((high - low) / 2, np.minimum(harmless, 100 * spread[places])) + 1e-9 * spread[places]
        return cls(
            tuple(places.tolist()),
            tuple((low - margin).tolist()),
            tuple((high + margin).tolist()),
            tuple(centre.tolist()),
            tuple(map(tuple, whitening.tolist())),
            max(distance, 1.0),
            max(sway, error),
        )

    @classmethod
    def of_magnitudes(cls, predictors: tuple[Predictor, ...]) -> "Domain":
        """Return the bounds for a rule that has no domain: twice each predictor's largest magnitude."""
        high = tuple(2 * predictor.largest for predictor in predictors)
        return cls(tuple(range(len(high))), tuple(-each for each in high), high, (), (), 1.0, 0.0)

    def oddness(self, rows: Located, coef: np.ndarray, schema: Schema, needed: Collection[str]) -> np.ndarray:
        """Return how far out each of N rows lies, as a multiple of the bound that it comes nearest to or exceeds most.

        Above 1 the row is unusual. `coef` are the slopes of the rows' equation. Only the cells of the `needed` columns
        are compared with their fences.
        """
        oddness = np.maximum(self._oddness_of_numbers(rows.design, coef), _oddness_of_trends(rows.design, coef, schema))
        oddness = np.maximum(oddness, _UNSEEN * self._has_unseen_cell(rows.cells, schema, needed))
        if self.values is not None:
            low, high = self.values
            linear = rows.linear if rows.linear.ndim == 1 else leading_log_odds(rows.linear)
            oddness = np.maximum(oddness, np.abs(2 * linear - low - high) / (high - low or np.inf))
        return oddness

    def _has_unseen_cell(self, cells: np.ndarray, schema: Schema, needed: Collection[str]) -> np.ndarray:
        """Return the mask of the rows with an unknown level, or with a value outside the fences that is not special."""
        is_unseen = np.zeros(len(cells), bool)
        for name, codes in (self.levels or {}).items():
            own = schema.column(name).within_fences(cells[:, schema.place(name)])
            is_unseen |= ~(np.isin(own, codes) | np.isnan(own))
        for place, column in enumerate(schema.columns):
            if column.name in needed and column.fences != (None, None):
                special = (self.special or {}).get(column.name, ())
                is_unseen |= _is_outside_fences(column, cells[:, place]) & ~np.isin(cells[:, place], special)
        return is_unseen

    def _oddness_of_numbers(self, design: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """Return each row's largest ratio to a bound: a predictor's range, `distance` or `sway`."""
        values, low, high = design[:, list(self.places)], np.array(self.low), np.array(self.high)
        size = len(self.centre)
        whitening, joint = np.reshape(self.whitening, (size, size)), list(self.places[:size])
        distances, sways = _measures(values[:, :size] - self.centre, whitening, coef[joint])
        ranges = np.abs(2 * values - low - high) / np.where(high > low, high - low, np.inf)
        return np.max([ranges.max(1, initial=0), distances / self.distance, sways / (self.sway or np.inf)], axis=0)


def _known_levels(rows: CodedRows, schema: Schema) -> dict[str, tuple[int, ...]]:
    """Return, for each column that enters by level, the codes in these rows or in its table of effects.

    A table of effects knows its levels from all rows, and not only from one rule's."""
    listed: dict[str, list[float]] = {}
    for each in schema.predictors:
        if each.levels:
            codes = schema.column(each.column).codes([level for level, _ in each.effects])
            listed.setdefault(each.column, []).extend(codes)
    levels = {}
    for name, codes in listed.items():
        column = schema.column(name)
        cells = np.nan_to_num(column.within_fences(rows.cells[:, schema.place(name)]), nan=column.code(column.typical))
        levels[name] = tuple(np.union1d(cells, codes).astype(int).tolist())
    return levels


def _special_values(rows: CodedRows, schema: Schema) -> dict[str, tuple[float, ...]]:
    """Return, by column name, the values outside the fences that many of the rows have, such as a code of 999.

    A typing error seldom repeats, and a code does. A column without such values is not listed.
    """
    special = {}
    for place, column in enumerate(schema.columns):
        if column.fences == (None, None):
            continue
        is_outside = _is_outside_fences(column, rows.cells[:, place])
        values, groups, counts = np.unique(rows.cells[is_outside, place], return_inverse=True, return_counts=True)
        shares = np.bincount(groups, rows.weight[is_outside]) / rows.weight.sum()
        if len(often := values[(counts > 1) & (shares > OFTEN_UNLISTED)]):
            special[column.name] = tuple(often.tolist())
    return special


def _is_outside_fences(column: Column, cells: np.ndarray) -> np.ndarray:
    return np.isnan(column.within_fences(cells)) & ~np.isnan(cells)


def _oddness_of_trends(design: np.ndarray, coef: np.ndarray, schema: Schema) -> np.ndarray:
    """Return how far each row lies beyond the training range, in the "beyond" predictors whose `coef` is not 0.

    The result is 0 within the range. Outside, it is 0.5 plus the largest distance in widths of the range, so that it
    passes 1 at half a width.
    """
    oddness = np.zeros(len(design))
    for place in np.flatnonzero(coef):
        if (ends := schema.predictors[place].ends) is not None:
            widths = np.abs(design[:, place]) / (ends[1] - ends[0] or np.inf)
            oddness = np.maximum(oddness, np.where(widths > 0, widths + 0.5, 0))
    return oddness


def _measures(offsets: np.ndarray, whitening: np.ndarray, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's Mahalanobis distance, and the most that one surprising cell moves its prediction.

    Both are (N,). `offsets` (N, m) are the predictors less their mean, and `coef` (m,) are their slopes. A cell's
    surprise is its residual in a regression on the row's other cells, which is (P x)_j / P_jj for the row x and the
    precision matrix P = `whitening @ whitening.T`. The move is the absolute value of surprise times slope.
    """
    # Unlike a matrix product, this gives a row the same last digits whatever other rows come with it.
    white = np.einsum("ni,ij->nj", np.ascontiguousarray(offsets), whitening)
    surprise = np.einsum("nj,ij->ni", white, whitening) / np.square(whitening).sum(1).clip(min=np.finfo(float).tiny)
    return np.linalg.norm(white, axis=1), np.abs(surprise * coef).max(1, initial=0)
