"""Decide how far beyond its rows each term of an equation is trusted, and at what slope a column then goes on."""

from dataclasses import replace

import numpy as np
import torch

from torch_clr.equations import LeastSquares, Ridge
from torch_clr.equations.outliers import GAP
from torch_clr.families import Family
from torch_clr.support.transforming import no_derivatives
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.fitting.equation_set import EquationSet
from torch_clr.tabular.fitting.training_table import TrainingTable
from torch_clr.tabular.model.residuals import working_rows

WIDTHS = 2.0  # a column that is not endless goes on for this many widths of its range
_LEAST_SPAN = 0.4  # a segment's own slope goes on only if its rows span this share of the column's range
_MARGIN = 0.1  # any other term of a segment's own is read this share of its width beyond that segment's rows
# The straight fit's ridge, times the share of the curves that it leaves unexplained. The ridge keeps columns that move
# together from getting opposite slopes.
_RIDGE_ROWS = 200.0


def with_trends(found: EquationSet, rows: CodedRows, masks: np.ndarray, table: TrainingTable) -> EquationSet:
    """Return the `found` equations with the limits and further terms that say how each extrapolates beyond its rows.

    A straight term goes on at its own slope. A bend's slope may rest on a few rows, and so may a slope that only a
    narrow segment has. Such terms stay at the end of their rows' range. Beyond the range of all rows, their column goes
    on at its slope in a straight fit. A curve may level off, so unless the column is endless that slope is no steeper
    than the equation's own over the upper half of the rows.

    A column that is not endless stops `WIDTHS` widths beyond its range. All terms of a monotonic column stop at the
    same cells, and that column goes on only in its own direction. `masks` (S, N) mark each equation's `rows`. The
    limits of `found` are changed in place.
    """
    given, signs = table.parameters, table.constraints.signs
    lines = {each.column for each in table.schema.predictors if each == Predictor(each.column)}
    used = {each.column for each in found.used().predictors if each.transform != "missing"} | set(table.endless)
    names = [name for name in table.schema.names if name in (lines & used) - set(table.constraints.trusted)]
    cells = replace(table.schema, predictors=tuple(map(Predictor, names))).design(rows.cells)
    design = found.schema.design(rows.cells)
    # The classes share their limits, so a term goes on only if it may in all of them.
    coef = found.magnitudes().coef if given.family.has_classes else found.coef
    reaches = np.where([name in table.endless for name in names], np.inf, WIDTHS * np.ptp(cells, axis=0))
    # For each column and equation: whether its terms stop at the end of their rows, and whether its curve is its own.
    stops, has_own = np.zeros((2, len(names), len(masks)), bool)
    for place, (name, values, reach) in enumerate(zip(names, cells.T, reaches, strict=True)):
        is_line, curves = _numeric_terms(found, name)
        # A shared term that one segment cancels with a term of its own rests on the other segments' rows alone.
        slopes = coef[:, terms := is_line | curves]
        has_own[place] = slopes.any(1) & ((slopes[:, None] == slopes).all(-1).sum(1) < min(2, len(masks)))
        is_narrow = np.array([np.ptp(values[mask]) < _LEAST_SPAN * np.ptp(values) for mask in masks])
        stops[place] = coef[:, curves].any(1) | (is_narrow & (has_own[place] | ~slopes.any(1)))
        found.limits[np.ix_(~stops[place], is_line)] = values.min() - reach, values.max() + reach
        for segment in np.flatnonzero(stops[place] & has_own[place] & (name not in signs)).tolist():
            found.limits[segment, terms] = _widened(design[masks[segment]][:, terms], found.limits[segment, terms])
    # A straight fit's slopes need further predictors, for which a cap or several classes leave no room.
    if given.family.has_classes or given.max_predictors is not None or not stops.any():
        return found
    places = np.flatnonzero(stops.any(1)).tolist()
    slopes = _straight_slopes(found, rows, masks, [names[place] for place in places], given.family)
    for place, slope in zip(places, slopes, strict=True):
        name, values, reach = names[place], cells[:, place], reaches[place]
        coef = slope * (stops[place] & (slope * signs.get(name, 0) >= 0))
        ends = float(values.min()), float(values.max())
        if name not in table.endless:
            chord = _chord(found, name, np.array([np.median(values), values.max()]))
            coef = coef.clip(chord.clip(max=0), chord.clip(min=0))
            is_line, curves = _numeric_terms(found, name)
            # A straight term that is no steeper than that slope may as well go on by itself.
            goes_on = (coef == chord) & (coef != 0) & ~found.coef[:, curves].any(1)
            found.limits[np.ix_(goes_on, is_line)], coef[goes_on] = (ends[0] - reach, ends[1] + reach), 0
        elif name not in signs:
            for segment in np.flatnonzero(coef * has_own[place]).tolist():
                found = _bridged(found, name, segment, coef[segment], values[masks[segment]], values)
        if coef.any():
            found = found.plus([Predictor(name, transform="beyond", ends=ends)], coef[:, None])
            found.limits[:, -1] = -reach, reach
    return found


def _numeric_terms(found: EquationSet, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the (d,) masks of the predictors that read this column as a number: its straight term, and its curves."""
    is_line = found.where(lambda each: each == Predictor(name))
    return is_line, found.where(lambda each: each.column == name and not each.is_indicator) & ~is_line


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


def _chord(found: EquationSet, name: str, ends: np.ndarray) -> np.ndarray:
    """Return each equation's (S,) mean slope in the column `name`, between the two coded values `ends`."""
    places, column = np.flatnonzero(np.logical_or(*_numeric_terms(found, name))), found.schema.column(name)
    rises = [np.diff(found.predictors[place].values(column, ends)).item() for place in places]
    return found.coef[:, places] @ rises / (np.ptp(ends) or np.inf)


def _widened(values: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Return the (k, 2) ranges of the (n, k) `values` with a margin added, clipped to the (k, 2) ranges `within`."""
    low, high = values.min(0), values.max(0)
    return np.column_stack([low - _MARGIN * (high - low), high + _MARGIN * (high - low)]).clip(*within.T[..., None])


@no_derivatives()
def _straight_slopes(
    found: EquationSet, rows: CodedRows, masks: np.ndarray, names: list[str], family: Family
) -> np.ndarray:
    """Return one slope for each column in `names`, from a linear fit to what those columns add to the predictions.

    The fit is on all rows, of which `masks` (S, N) mark each equation's. The other columns are extrapolated at their
    own slopes, so they have no part in it.
    """
    terms, own = found.terms(rows.cells, masks), masks.argmax(0)
    is_named, mean_row = found.where(lambda each: each.column in names), found.schema.design(rows.cells).mean(0)
    # A segment's intercept offsets its own slopes, so the other terms count at their values for the mean row.
    values = terms[:, is_named].sum(1) + (found.intercepts + found.coef @ (mean_row * ~is_named))[own]
    steps = working_rows(family, replace(rows, weight=np.ones(len(rows))), terms.sum(1) + found.intercepts[own])
    cells = replace(found.schema, predictors=tuple(map(Predictor, names))).design(rows.cells)
    _, y, z, weight = CodedRows(cells[:, :0], cells, values, steps.weight / steps.weight.mean()).tensors()
    unexplained = weight @ (z - y @ LeastSquares()(y, z, weight)).square() / (weight @ (z - z.mean()).square() + 1e-300)
    slopes = Ridge(_RIDGE_ROWS * float(unexplained) + 1e-9)(y, z, weight)
    # The ridge only shares the trend out among the columns, so one more regression restores the trend's size.
    size = LeastSquares()(torch.stack([y @ slopes, y[:, -1]], -1), z, weight)[0]
    return (size * slopes[:-1]).numpy()
