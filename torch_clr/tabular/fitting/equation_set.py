"""The arrays of several equations while they are being fitted, and how far beyond its rows each term is trusted."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch

from torch_clr.equations import LeastSquares, Ridge
from torch_clr.equations.outliers import GAP
from torch_clr.equations.protocol import Fit
from torch_clr.families import Family
from torch_clr.rules.rule_model import RuleModel
from torch_clr.support.transforming import no_derivatives
from torch_clr.tabular.coding.coded import CodedCondition, CodedRows, as_tensor, input_tensors
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.fitting.constraints import Constraints
from torch_clr.tabular.model.residuals import working_rows
from torch_clr.tabular.model.rules import rule_model_of

WIDTHS = 2.0  # a column that is not endless goes on for this many widths of its range
_LEAST_SPAN = 0.4  # a segment's own slope goes on only if its rows span this share of the column's range
_MARGIN = 0.1  # any other term of a segment's own is read this share of its width beyond that segment's rows
# The straight fit's ridge, times the share of the curves that it leaves unexplained. The ridge keeps columns that move
# together from getting opposite slopes.
_RIDGE_ROWS = 200.0


@dataclass(frozen=True, eq=False)
class EquationSet:
    """S equations on d `predictors`, with their (S, d) `coef`, their (S,) `intercepts` and their (S, d, 2) `limits`.

    With T classes, `coef` and `intercepts` have a last dimension for them.
    `set_aside` marks the fitted rows that were left out as outliers.
    """

    predictors: tuple[Predictor, ...]
    coef: np.ndarray
    intercepts: np.ndarray
    limits: np.ndarray
    set_aside: np.ndarray

    @classmethod
    def of(cls, predictors: Sequence[Predictor], fit: Fit, lift: np.ndarray | None = None) -> "EquationSet":
        """Return the equations of a `fit`, whose last coefficient is the intercept.

        The fit was made on these `predictors` or, with a (d, D) matrix `lift`, on their product with that matrix.
        """
        coefficients = fit.weights.numpy(force=True)
        coef = coefficients[:, :-1] if lift is None else coefficients[:, :-1] @ lift.T
        limits = np.full((*coef.shape, 2), [-np.inf, np.inf])
        if fit.limits is not None:
            has_range = np.flatnonzero([not each.is_indicator for each in predictors])
            limits[:, has_range] = fit.limits.numpy(force=True)[..., has_range, :]
        count = fit.values.shape[-1]
        left = np.zeros(count, bool) if fit.set_aside is None else fit.set_aside.reshape(-1, count).any(0).numpy()
        return cls(tuple(predictors), coef + 0.0, coefficients[:, -1] + 0.0, limits, left)

    @classmethod
    def stacked(cls, sets: Sequence["EquationSet"]) -> "EquationSet":
        """Return the equations of several classes, from a set for each. The classes share the narrowest limits."""
        predictors = tuple(dict.fromkeys(predictor for each in sets for predictor in each.predictors))
        parts = zip(
            *((own.coef, own.intercepts, own.limits) for own in (each.on(predictors) for each in sets)), strict=True
        )
        coef, intercepts, limits = (np.stack(each, -1) for each in parts)
        limits = np.stack([limits[..., 0, :].max(-1), limits[..., 1, :].min(-1)], -1)
        return cls(predictors, coef, intercepts, limits, sets[0].set_aside)

    def magnitudes(self) -> "EquationSet":
        """Return equations of one output, whose slopes are the sums over the classes of the absolute slopes.

        So a slope is 0 only if it is 0 in every class. The intercepts are 0.
        """
        return replace(self, coef=np.abs(np.atleast_3d(self.coef)).sum(-1), intercepts=np.zeros(len(self.coef)))

    def on(self, predictors: Sequence[Predictor]) -> "EquationSet":
        """Return the same equations on other predictors, which include all that have a coefficient."""
        own = {predictor: place for place, predictor in enumerate(self.predictors)}
        places, count = [own.get(each, len(own)) for each in predictors], len(self.coef)
        coef = np.concatenate([self.coef, np.zeros_like(self.intercepts)[:, None]], 1)[:, places]
        limits = np.concatenate([self.limits, np.full((count, 1, 2), [-np.inf, np.inf])], 1)[:, places]
        return replace(self, predictors=tuple(predictors), coef=coef, limits=limits)

    def used(self) -> "EquationSet":
        """Return the equations without the predictors that have no coefficient."""
        return self.on([self.predictors[place] for place in np.flatnonzero(self.magnitudes().coef.any(0))])

    def plus(self, predictors: Sequence[Predictor], coef: np.ndarray) -> "EquationSet":
        """Return the equations with the (S, k) `coef` added to the slopes of these k `predictors`, which may be new."""
        whole = self.on(list(dict.fromkeys([*self.predictors, *predictors])))
        whole.coef[:, [whole.predictors.index(each) for each in predictors]] += coef
        return whole

    def terms(self, schema: Schema, cells: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """Return each row's (N, d) terms: its predictors, clamped to the limits, times its own equation's slopes.

        `cells` (N, C) are coded by the `schema`, and `masks` (S, N) mark the rows of each equation. With T classes the
        result is (N, d, T).
        """
        own, design = masks.argmax(0), replace(schema, predictors=self.predictors).design(cells)
        return (design.clip(self.limits[own, :, 0], self.limits[own, :, 1]).T * self.coef[own].T).T

    def without_constants(self, schema: Schema, cells: np.ndarray, masks: np.ndarray, names: set[str]) -> "EquationSet":
        """Return the equations with each indicator that is constant on an equation's rows moved into its intercept.

        Only the indicators of the columns in `names` are moved. `masks` (S, N) mark each equation's rows in `cells`.
        """
        design = replace(schema, predictors=self.predictors).design(cells)
        is_named = np.array([each.is_indicator and each.column in names for each in self.predictors], bool)
        constants = self.coef * is_named * np.array([np.ptp(design[mask], axis=0) == 0 for mask in masks])
        added = (constants * design[masks.argmax(1)]).sum(1)
        return replace(self, coef=self.coef - constants, intercepts=self.intercepts + added)

    def borrow(self, place: int, other: "EquationSet", schema: Schema, name: str, cells: np.ndarray) -> None:
        """Copy the slopes of the column `name` from the one equation in `other` to the equation at `place`, in place.

        Nothing is done unless that equation has no slope in the column, and the column is constant in the coded `cells`
        of its rows. The intercept is adjusted, so that the predictions of those rows stay as they are.
        """
        own, values = np.array([each.column == name for each in self.predictors], bool), cells[:, schema.place(name)]
        if self.coef[place, own].any() or len(np.unique(values)) > 1:
            return
        self.coef[place, own], self.limits[place, own] = other.coef[0, own], other.limits[0, own]
        self.intercepts[place] -= other.terms(schema, cells[:1], np.ones((1, 1), bool))[0, own].sum(0)

    def __getitem__(self, places: Sequence[int] | np.ndarray | slice) -> "EquationSet":
        """Return the equations at these places, which may repeat."""
        return replace(self, coef=self.coef[places], intercepts=self.intercepts[places], limits=self.limits[places])

    def __setitem__(self, places: Sequence[int] | np.ndarray, other: "EquationSet") -> None:
        """Put other equations, on the same predictors, at these places."""
        self.coef[places], self.intercepts[places], self.limits[places] = other.coef, other.intercepts, other.limits

    def rule_model(self, conditions: Sequence[CodedCondition], family: Family) -> RuleModel:
        """Return the model of S - 1 conditions, in which the last equation is for the rows that none covers."""
        return rule_model_of(conditions, self.coef, self.intercepts, self.limits, family=family)


def aligned(schema: Schema, sets: Sequence[EquationSet]) -> tuple[Schema, list[EquationSet]]:
    """Return the schema of all the predictors that these sets have, and each set on those predictors.

    The predictors are in the order of the schema's own, and the tables of effects of each column are numbered.
    """
    rank = {predictor: place for place, predictor in enumerate(schema.predictors)}
    predictors = list(dict.fromkeys(predictor for each in sets for predictor in each.predictors))
    by_level = {each.column for each in predictors if each.level is not None and each not in rank}

    def position(each: Predictor) -> tuple[float, ...]:
        """Return a sort key by which a column's random effects stand together, after the other terms."""
        if each.level is not None and each.column in by_level:
            return len(rank), schema.place(each.column), schema.column(each.column).code(each.level)
        return (rank.get(each, len(rank) + 1),)

    predictors.sort(key=position)
    tables: Counter[str] = Counter()
    numbered = []
    for each in predictors:
        tables[each.column] += each.transform == "effects"
        numbered.append(replace(each, number=tables[each.column]) if each.transform == "effects" else each)
    sets = [replace(each.on(predictors), predictors=tuple(numbered)) for each in sets]
    return replace(schema, predictors=tuple(numbered)), sets


def with_trends(
    found: EquationSet,
    schema: Schema,
    rows: CodedRows,
    masks: np.ndarray,
    endless: Collection[str],
    family: Family,
    may_add: bool,
    constraints: Constraints,
) -> EquationSet:
    """Return the `found` equations with the limits and further terms that say how each extrapolates beyond its rows.

    A straight term goes on at its own slope. A bend's slope may rest on a few rows, and so may a slope that only a
    narrow segment has. Such terms stay at the end of their rows' range. Beyond the range of all rows, their column goes
    on at its slope in a straight fit. A curve may level off, so unless the column is endless that slope is no steeper
    than the equation's own over the upper half of the rows.

    Parameters
    ----------
    masks : (S, N) bool
        The rows of each equation.
    endless : names of columns
        The columns that are extrapolated without limit. Any other stops `WIDTHS` widths beyond its range.
    may_add : bool
        Whether an equation may get the further predictors that a straight fit's slopes need.
    constraints : Constraints
        All terms of a monotonic column stop at the same cells, and that column goes on only in its own direction.
    """
    offered = {each.column for each in schema.predictors if each == Predictor(each.column)} - set(constraints.trusted)
    used = {each.column for each in found.used().predictors if each.transform != "missing"}
    names = [name for name in schema.names if name in offered and (name in used or name in endless)]
    cells = replace(schema, predictors=tuple(map(Predictor, names))).design(rows.cells)
    design, limits = replace(schema, predictors=found.predictors).design(rows.cells), found.limits.copy()
    is_own = (found.coef != 0) & ((found.coef[:, None] == found.coef).sum(1) < min(2, len(masks)))
    stops, reaches = np.zeros((len(masks), len(names)), bool), []
    for place, (name, values) in enumerate(zip(names, cells.T, strict=True)):
        low, high = values.min(), values.max()
        reaches.append(reach := np.inf if name in endless else WIDTHS * (high - low))
        terms = _numeric_terms(found, name)
        curves = terms & np.array([each.transform is not None for each in found.predictors], bool)
        for segment, mask in enumerate(masks):
            has_own, coef = is_own[segment, terms].any(), found.coef[segment]
            is_narrow = np.ptp(values[mask]) < _LEAST_SPAN * (high - low)
            stops[segment, place] = coef[curves].any() or (is_narrow and (has_own or not coef[terms].any()))
            if not stops[segment, place]:
                limits[segment, terms & ~curves] = low - reach, high + reach
            elif has_own and name not in constraints.signs:
                limits[segment, terms] = _widened(design[mask][:, terms], limits[segment, terms])
    found = replace(found, limits=limits)
    if not (may_add and stops.any()):
        return found
    columns = np.array([each.column if not each.is_indicator else None for each in found.predictors], object)
    slopes, is_stopped = np.zeros(len(names)), stops.sum(0) > 0
    slopes[is_stopped] = _straight_slopes(found, schema, rows, masks, list(compress(names, is_stopped)), family)
    for name, values, reach, coef in zip(names, cells.T, reaches, (slopes * stops).T, strict=True):
        coef = coef * (coef * constraints.signs.get(name, 0) >= 0)
        if coef.any() and name not in endless:
            chord = _chord(found, schema, name, np.array([np.median(values), values.max()]))
            coef = coef.clip(chord.clip(max=0), chord.clip(min=0))
            # A straight term that is no steeper than that slope may as well go on by itself.
            terms = _numeric_terms(found, name)
            is_line = np.array([each == Predictor(name) for each in found.predictors], bool)
            goes_on = (coef == chord) & (coef != 0) & ~found.coef[:, terms & ~is_line].any(1)
            found.limits[np.ix_(goes_on, is_line)], coef = (values.min() - reach, values.max() + reach), coef * ~goes_on
        if name in endless and name not in constraints.signs:
            for segment in np.flatnonzero(coef * is_own[:, columns == name].any(1)).tolist():
                found = _bridged(found, name, segment, coef[segment], values[masks[segment]], values)
        if coef.any():
            ends = float(values.min()), float(values.max())
            found = found.plus([Predictor(name, transform="beyond", ends=ends)], coef[:, None])
            found.limits[:, -1] = -reach, reach
    return found


def _numeric_terms(found: EquationSet, name: str) -> np.ndarray:
    """Return the (d,) mask of the predictors that read this column as a number, and not by its levels."""
    return np.array([each.column == name and not each.is_indicator for each in found.predictors], bool)


def _bridged(
    found: EquationSet, name: str, segment: int, slope: float, own: np.ndarray, values: np.ndarray
) -> EquationSet:
    """Return the equations with one segment extended at this `slope` in the column `name`, across gaps in its range.

    `own` are the column's cells in that segment, and `values` those in all rows. On each side where `values` reach far
    beyond `own`, the segment gets a bend that spans the gap.
    """
    for start, end, is_below in ((own.max(), values.max(), False), (values.min(), own.min(), True)):
        if end - start > GAP * np.ptp(own):
            bend, coef = Predictor(name, transform="bend", knot=float(start)), slope * np.eye(len(found.coef))[segment]
            found = found.plus([bend], coef[:, None])
            found.limits[segment, found.predictors.index(bend)] = 0, end - start
            found = replace(found, intercepts=found.intercepts - coef * (end - start) * is_below)
    return found


def _chord(found: EquationSet, schema: Schema, name: str, ends: np.ndarray) -> np.ndarray:
    """Return each equation's (S,) mean slope in the column `name`, between the two coded values `ends`."""
    places = np.flatnonzero(_numeric_terms(found, name))
    values = np.array([found.predictors[place].values(schema.column(name), ends) for place in places]).reshape(-1, 2)
    return found.coef[:, places] @ np.diff(values)[:, 0] / (np.ptp(ends) or np.inf)


def _widened(values: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Return the (k, 2) ranges of the (n, k) `values` with a margin added, clipped to the (k, 2) ranges `within`."""
    low, high = values.min(0), values.max(0)
    return np.column_stack([low - _MARGIN * (high - low), high + _MARGIN * (high - low)]).clip(*within.T[..., None])


@no_derivatives()
def _straight_slopes(
    found: EquationSet, schema: Schema, rows: CodedRows, masks: np.ndarray, names: list[str], family: Family
) -> np.ndarray:
    """Return one slope for each column in `names`, from a linear fit to what those columns add to the predictions.

    The fit is on all rows, of which `masks` (S, N) mark each equation's. The other columns are extrapolated at their
    own slopes, so they have no part in it.
    """
    terms, own = found.terms(schema, rows.cells, masks), masks.argmax(0)
    is_named = np.array([each.column in names for each in found.predictors], bool)
    # A segment's intercept offsets its own slopes, so the other terms count at their values for the mean row.
    mean_row = replace(schema, predictors=found.predictors).design(rows.cells).mean(0)
    values = terms[:, is_named].sum(1) + (found.intercepts + found.coef @ (mean_row * ~is_named))[own]
    curvature = working_rows(
        family, replace(rows, weight=np.ones(len(rows))), terms.sum(1) + found.intercepts[own]
    ).weight
    cells = replace(schema, predictors=tuple(map(Predictor, names))).design(rows.cells)
    y = input_tensors(cells[:, :0], cells)[1]
    z, weight = as_tensor(values), as_tensor(curvature / curvature.mean())
    unexplained = weight @ (z - y @ LeastSquares()(y, z, weight)).square() / (weight @ (z - z.mean()).square() + 1e-300)
    slopes = Ridge(_RIDGE_ROWS * float(unexplained) + 1e-9)(y, z, weight)
    # The ridge only shares the trend out among the columns, so one more regression restores the trend's size.
    size = LeastSquares()(torch.stack([y @ slopes, y[:, -1]], -1), z, weight)[0]
    return (size * slopes[:-1]).numpy()
