"""Figures of a model by the values of each column: where the training rows lie, and actual against expected.

Both are saved with the model, so they tell of groups of rows, at round values and by the labels that the model uses.
"""

import math
from dataclasses import replace
from functools import partial
from itertools import pairwise, product

import numpy as np

from torch_clr.rules.columns import Value
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.kinds import Column, level_places
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.effects import Effects, coded_text, effects_of
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import LEAST_GROUP_ROWS, Band, Distribution, Estimate, Figures
from torch_clr.tabular.validation.estimates import calibration, observed_rate, rate_estimate
from torch_clr.tabular.validation.folding import Trial

# A number's histogram has up to about this many bins, and leaves out this share of the rows at each end.
_BINS, _TAIL = 30, 0.005
_MOST_LEVELS = 30
# The rows come in random order, and the histograms are of this many.
_MOST_ROWS = 20_000
# Actual is set against expected in this many columns, each cut into this many bands of about this many rows or more.
_MOST_COLUMNS, _MOST_BANDS, _ROWS_A_BAND = 24, 10, 30


def with_distributions(model: Model, schema: Schema, rows: CodedRows, rule: np.ndarray) -> Model:
    """Return the model with a `Distribution` of each column that its equations or its conditions read.

    The training `rows` are coded by the `schema`, and `rule` has the index of each one's rule, or -1.
    """
    weight, rule, effects, found = rows.weight[:_MOST_ROWS], rule[:_MOST_ROWS], effects_of(model), []
    for column in map(model.column, dict.fromkeys([*_by_size(effects), *sorted(model.in_conditions)])):
        cells = _recoded(effects[0], column, schema, rows.cells[:_MOST_ROWS])
        if column.categorical:
            values = _commonest(cells, weight, _MOST_LEVELS)
        else:
            cells, values = _binned(cells, weight, column.code(column.typical))
        places = np.where(np.isnan(cells), len(values), _places(values, cells))
        shares = np.zeros((len(model.rules) + 1, len(values) + 2))
        np.add.at(shares, (rule, places), weight / weight.sum())
        listed: list[float | None] = [*values.tolist(), *[None] * bool(np.isnan(cells).any())]
        found.append(
            Distribution(column.name, tuple(listed), tuple(map(tuple, shares[:, : len(listed)].round(4).tolist())))
        )
    return replace(model, distributions=tuple(found))


def with_bands(figures: Figures, model: Model, schema: Schema, rows: CodedRows, trial: Trial) -> Figures:
    """Return the figures with `by_column`: the mean held-out target and prediction in bands of each column's values.

    The sample's `rows` are coded by the `schema`. The columns with the largest effects come first. Unused columns
    follow, since they may show what the model lacks. Each of several classes is measured as an event, and so gets a
    calibration too.
    """
    trials: dict[Value | None, Trial] = {None: trial}
    if model.scores:
        classes = enumerate(model.classes or ())
        trials = {
            label: replace(trial, actual=1.0 * (trial.actual == at), predicted=trial.predicted[:, at])
            for at, label in classes
        }
        points = (replace(point, event=label) for label, own in trials.items() for point in calibration(own, True))
        figures = replace(figures, calibration=tuple(points))
    effects, bands = effects_of(model), []
    names = [*_by_size(effects), *sorted(model.in_conditions)]
    names += [each.name for each in model.columns if each.kind != "category"]
    for name in list(dict.fromkeys(names))[:_MOST_COLUMNS]:
        column = model.column(name)
        cells = _recoded(effects[0], column, schema, rows.cells)[trial.row]
        if column.categorical:
            codes = [code for code in _commonest(cells, trial.weight, _MOST_BANDS) if code >= 0]
            groups = [(str(column.decode(code)), cells == code) for code in codes]
            groups = [(label, mask) for label, mask in groups if mask.sum() >= LEAST_GROUP_ROWS]
            groups.append(("(other)", ~np.any([np.isnan(cells), *(mask for _, mask in groups)], axis=0)))
        else:
            groups = list(_intervals(column, cells, trial.weight).items())
        groups.append(("(missing)", np.isnan(cells)))
        groups = [(label, mask) for label, mask in groups if mask.sum() >= LEAST_GROUP_ROWS]
        for (event, own), (label, mask) in product(trials.items(), groups if len(groups) > 1 else ()):
            share = float(np.average(mask, weights=trial.weight))
            bands.append(
                Band(name, label, share, *_means(own, mask, model.family.has_events or event is not None), event)
            )
    return replace(figures, by_column=tuple(bands))


def _by_size(effects: list[Effects]) -> list[str]:
    """Return the names of the columns that have an effect, the largest first."""
    columns = sorted((each for own in effects for each in own.columns), key=lambda each: -each.size())
    return list(dict.fromkeys(each.column.name for each in columns))


def _means(trial: Trial, mask: np.ndarray, has_events: bool) -> tuple[float, Estimate]:
    """Return the mean prediction, and the mean target with its confidence interval, on the trial's rows in `mask`.

    Unless the target is an event, the interval is as wide as that of the mean residual, which varies less.
    """
    part = trial[mask]
    predicted = rate_estimate(part.predicted, part).value
    if has_events:
        return predicted, observed_rate(part, True)
    gap, least = rate_estimate(part.actual - part.predicted, part), 0.0 if trial.actual.min() >= 0 else -math.inf
    return predicted, Estimate(*(max(predicted + each, least) for each in (gap.value, gap.low, gap.high)))


def _recoded(effects: Effects, column: Column, schema: Schema, table: np.ndarray) -> np.ndarray:
    """Return the (N,) cells of a model's `column`, in that column's codes, from a `table` that the `schema` coded.

    A level that the model does not name becomes -1, and a cell outside the fences NaN.
    """
    cells = column.within_fences(table[:, schema.place(column.name)])
    if column.kind != "category":
        return cells
    codes = np.array(level_places(list(schema.column(column.name).levels), column.levels))
    codes = np.where(np.isin(codes, effects.named_levels(column.name)), codes, -1)
    return np.append(codes, [np.nan, -1])[np.nan_to_num(cells, nan=-2).astype(int)]


def _commonest(cells: np.ndarray, weight: np.ndarray, count: int) -> np.ndarray:
    """Return the codes of the `count` levels with the most weight, in rising order of code."""
    codes, places = np.unique(cells[~np.isnan(cells)], return_inverse=True)
    mass = np.bincount(places, weight[~np.isnan(cells)]) / weight.sum()
    return np.sort(codes[np.argsort(-mass.round(9), kind="stable")[:count]])


def _places(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return the place of each cell among the rising `values`, or -1."""
    return np.where(np.isin(cells, values), np.searchsorted(values, cells), -1)


def _quantiles(cells: np.ndarray, weight: np.ndarray, levels: np.ndarray) -> np.ndarray:
    present = ~np.isnan(cells)
    return np.quantile(cells[present], levels * (1 - 1e-12), method="inverted_cdf", weights=weight[present])


def _binned(cells: np.ndarray, weight: np.ndarray, typical: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells rounded to the centres of a histogram's bins, and the centres that span nearly all the rows.

    The centres are the multiples of a round step. If every cell is missing, `typical` is the only centre.
    """
    if np.isnan(cells).all():
        return cells, np.array([typical])
    low, high = _quantiles(cells, weight, np.array([_TAIL, 1 - _TAIL]))
    low, high = (low, high) if low < high else (np.nanmin(cells), np.nanmax(cells))
    is_whole = not np.nansum(cells % 1)
    least = max((high - low) / _BINS, float(is_whole)) or 1.0
    decimals = -math.floor(math.log10(least))
    step = next(step for each in (1, 2, 5, 10) if (step := each * 10.0**-decimals) >= least * (1 - 1e-9))
    multiples = np.arange(np.floor(low / step + 0.5), high / step + 0.5 + 1e-9)
    return (np.floor(cells / step + 0.5) * step).round(decimals), (multiples * step).round(decimals)


def _intervals(column: Column, cells: np.ndarray, weight: np.ndarray) -> dict[str, np.ndarray]:
    """Cut a number or a date into bands of about equal weight, and return each band's (N,) mask by its label."""
    present = np.sort(cells[~np.isnan(cells)])
    count = min(len(present) // _ROWS_A_BAND, _MOST_BANDS)
    if count < 2 or present[0] == present[-1]:
        return {"(present)": ~np.isnan(cells)}
    # If most rows have the highest value, the band below them ends at the next value.
    edges = np.unique(
        _quantiles(cells, weight, np.arange(1, count) / count).clip(max=present[present < present[-1]][-1])
    )
    # An edge is rounded by a small part of the distance to its neighbours.
    gaps = np.diff(edges, prepend=edges[0] - np.ptp(present), append=edges[-1] + np.ptp(present))
    decimals = np.ceil(-np.log10(np.minimum(gaps[:-1], gaps[1:]) / 3) - 1e-9).astype(int)
    edges = np.array(list(map(round, edges.tolist(), decimals.tolist())))
    ends, start = [-math.inf], 0
    for edge, stop in zip(edges, np.searchsorted(present, edges, side="right"), strict=True):
        if min(stop - start, len(present) - stop) >= LEAST_GROUP_ROWS:
            ends, start = [*ends, float(edge)], stop
    if len(ends) == 1:
        return {"(present)": ~np.isnan(cells)}
    text = partial(coded_text, column)
    bands = {}
    for low, high in pairwise([*ends, math.inf]):
        own = cells[mask := (cells > low) & (cells <= high)]
        label = f"> {text(low)}" if high == math.inf else f"≤ {text(high)}" if low == -math.inf else ""
        bands[text(own[0]) if np.ptp(own) == 0 else label or f"({text(low)}, {text(high)}]"] = mask
    return bands
