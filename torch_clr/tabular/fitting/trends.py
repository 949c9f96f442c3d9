"""Let each column go on in a straight line beyond its training range."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from torch_clr.equations import Ridge
from torch_clr.tabular.coding.coded import CodedRows, as_tensor, input_tensors
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.fitting.equation_set import EquationSet

WIDTHS = 2.0  # a column other than a time goes on for this many widths of its range
_LEAST_SPAN = 0.4  # a segment's own slope goes on only if its rows span this share of the column's range


def with_trends(
    found: EquationSet, schema: Schema, rows: CodedRows, masks: np.ndarray, times: Collection[str], may_add: bool
) -> EquationSet:
    """Return equations that were fitted within the range of their rows, with what each does beyond that range.

    A straight term goes on at its own slope. A bend's slope may rest on a few rows, and so may that of a narrow segment.
    There the term stays at the end of the range, and the column goes on at its slope in a straight fit of all rows.

    Parameters
    ----------
    masks : (S, N) bool
        The rows of each equation.
    times : names of columns
        Those that go on without end.
    may_add : bool
        Whether an equation may get the further predictors that the second case needs.
    """
    offered = {each.column for each in schema.predictors if each == Predictor(each.column)}
    used = {each.column for each in found.used().predictors if each.transform != "missing"}
    names = [name for name in schema.names if name in offered and (name in used or name in times)]
    cells = replace(schema, predictors=tuple(map(Predictor, names))).design(rows.cells)
    straight = _straight_slopes(found, schema, rows, masks, cells)
    for name, values, slope in zip(names, cells.T, straight, strict=True):
        low, high = float(values.min()), float(values.max())
        reach = np.inf if name in times else WIDTHS * (high - low)
        is_line = np.array([each == Predictor(name) for each in found.predictors], bool)
        is_curve = np.array(
            [each.column == name and each.transform in ("bend", "log") for each in found.predictors], bool
        )
        own = found.coef[:, is_line].sum(1)
        is_wide = np.array([np.ptp(values[mask]) >= _LEAST_SPAN * (high - low) for mask in masks])
        goes_on = ~found.coef[:, is_curve].any(1) & (is_wide | ((own == own[0]) & (own != 0)).all())
        found = replace(
            found, limits=np.where((goes_on[:, None] & is_line)[..., None], [low - reach, high + reach], found.limits)
        )
        if may_add and high > low and slope and not goes_on.all():
            found = found.plus([Predictor(name, transform="beyond", ends=(low, high))], slope * ~goes_on[:, None])
            found.limits[:, -1] = -reach, reach
    return found


def _straight_slopes(
    found: EquationSet, schema: Schema, rows: CodedRows, masks: np.ndarray, cells: np.ndarray
) -> np.ndarray:
    """Return the slopes of the (N, m) `cells` in a straight fit of the equations' values, less the categories' part."""
    is_number = np.array([not schema.column(each.column).categorical for each in found.predictors], bool)
    is_number &= np.array([each.transform != "missing" for each in found.predictors], bool)
    values = found.terms(schema, rows.cells, masks)[:, is_number].sum(1) + found.intercepts[masks.argmax(0)]
    y = input_tensors(cells[:, :0], cells)[1]
    return Ridge()(y, as_tensor(values), y[:, -1]).numpy()[:-1]
