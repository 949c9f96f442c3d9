"""Say how far each term of an equation is trusted, and let each column go on in a straight line beyond its range."""

from collections.abc import Collection
from dataclasses import replace
from itertools import compress

import numpy as np
import torch

from torch_clr.equations import LeastSquares, Ridge
from torch_clr.equations.outliers import GAP
from torch_clr.families import Family
from torch_clr.tabular.coding.coded import CodedRows, as_tensor, input_tensors
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.fitting.equation_set import EquationSet
from torch_clr.tabular.model.residuals import working_rows

WIDTHS = 2.0  # a column that is not endless goes on for this many widths of its range
_LEAST_SPAN = 0.4  # a segment's own slope goes on only if its rows span this share of the column's range
_MARGIN = 0.1  # any other term of a segment's own is read this share of its width beyond that segment's rows
# The straight fit's ridge, times the share of the curves that it leaves unexplained. The ridge keeps columns that move
# together from getting opposite slopes.
_RIDGE_ROWS = 200.0


def with_trends(
    found: EquationSet,
    schema: Schema,
    rows: CodedRows,
    masks: np.ndarray,
    endless: Collection[str],
    family: Family,
    may_add: bool,
) -> EquationSet:
    """Return equations that were fitted within the range of all rows, with what each does away from its own rows.

    A straight term goes on at its own slope. A bend's slope may rest on a few rows, and so may a slope that only a
    narrow segment has. Such terms stay at the end of their rows' range. Beyond the range of all rows, their column goes
    on at its slope in a straight fit. A curve may level off, so unless the column is endless that slope is no steeper
    than the equation's own over the upper half of the rows.

    Parameters
    ----------
    masks : (S, N) bool
        The rows of each equation.
    endless : names of columns
        Those that go on without end.
    may_add : bool
        Whether an equation may get the further predictors that a straight fit's slopes need.
    """
    offered = {each.column for each in schema.predictors if each == Predictor(each.column)}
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
            elif has_own:
                limits[segment, terms] = _widened(design[mask][:, terms], limits[segment, terms])
    found = replace(found, limits=limits)
    if not (may_add and stops.any()):
        return found
    columns = np.array([each.column if not each.is_indicator else None for each in found.predictors], object)
    slopes, is_stopped = np.zeros(len(names)), stops.sum(0) > 0
    slopes[is_stopped] = _straight_slopes(found, schema, rows, masks, list(compress(names, is_stopped)), family)
    for name, values, reach, coef in zip(names, cells.T, reaches, (slopes * stops).T, strict=True):
        if coef.any() and name not in endless:
            chord = _chord(found, schema, name, np.array([np.median(values), values.max()]))
            coef = coef.clip(chord.clip(max=0), chord.clip(min=0))
            # A straight term that is no steeper than that slope may as well go on by itself.
            terms = _numeric_terms(found, name)
            is_line = np.array([each == Predictor(name) for each in found.predictors], bool)
            goes_on = (coef == chord) & (coef != 0) & ~found.coef[:, terms & ~is_line].any(1)
            found.limits[np.ix_(goes_on, is_line)], coef = (values.min() - reach, values.max() + reach), coef * ~goes_on
        if name in endless:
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
    """Return the equations with one segment going on at this slope, from its `own` cells out to any far `values`."""
    for start, end, is_below in ((own.max(), values.max(), False), (values.min(), own.min(), True)):
        if end - start > GAP * np.ptp(own):
            bend, coef = Predictor(name, transform="bend", knot=float(start)), slope * np.eye(len(found.coef))[segment]
            found = found.plus([bend], coef[:, None])
            found.limits[segment, found.predictors.index(bend)] = 0, end - start
            found = replace(found, intercepts=found.intercepts - coef * (end - start) * is_below)
    return found


def _chord(found: EquationSet, schema: Schema, name: str, ends: np.ndarray) -> np.ndarray:
    """Return each equation's (S,) mean slope in one column between its two `ends`."""
    places = np.flatnonzero(_numeric_terms(found, name))
    values = np.array([found.predictors[place].values(schema.column(name), ends) for place in places]).reshape(-1, 2)
    return found.coef[:, places] @ np.diff(values)[:, 0] / (np.ptp(ends) or np.inf)


def _widened(values: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Return the (k, 2) ranges of (n, k) values, with a margin that stays `within` other ranges."""
    low, high = values.min(0), values.max(0)
    return np.column_stack([low - _MARGIN * (high - low), high + _MARGIN * (high - low)]).clip(*within.T[..., None])


def _straight_slopes(
    found: EquationSet, schema: Schema, rows: CodedRows, masks: np.ndarray, names: list[str], family: Family
) -> np.ndarray:
    """Return the slopes of a straight fit to the terms of the columns with these names, on all rows.

    The other columns go on at their own slopes, so they have no part in that fit.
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
