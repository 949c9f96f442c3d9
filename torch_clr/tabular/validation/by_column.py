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
from torch_clr.tabular.model.rules import as_tuples
from torch_clr.tabular.validation.estimates import wide_edges
from torch_clr.tabular.validation.trial import Trial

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
    for column in map(model.column, _by_size(model, effects)):
        cells = _recoded(effects[0], column, schema, rows.cells[:_MOST_ROWS])
        if column.categorical:
            values = _commonest(cells, weight, _MOST_LEVELS)
        else:
            cells, values = _binned(cells, weight, column.code(column.typical))
        # Missing cells come after the values, and the cells that are not listed come last.
        places = np.where(np.isin(cells, values) | np.isnan(cells), np.searchsorted(values, cells), -1)
        shares = np.zeros((len(model.rules) + 1, len(values) + 2))
        np.add.at(shares, (rule, places), weight / weight.sum())
        listed: list[float | None] = [*values.tolist(), *[None] * bool(np.isnan(cells).any())]
        found.append(Distribution(column.name, tuple(listed), as_tuples(shares[:, : len(listed)].round(4))))
    return replace(model, distributions=tuple(found))


def with_bands(figures: Figures, model: Model, schema: Schema, trial: Trial) -> Figures:
    """Return the figures with the mean held-out target and prediction in bands: their `calibration` and `by_column`.

    The trial's sample is coded by the `schema`. The columns with the largest effects come first. Unused columns follow,
    since they may show what the model lacks. Each of several classes is measured as an event.
    """
    trials: dict[Value | None, Trial] = {} if model.scores else {None: trial}
    for at, label in enumerate(model.classes or () if model.scores else ()):
        trials[label] = replace(trial, actual=1.0 * (trial.actual == at), predicted=trial.predicted[:, at])
    effects, bands, has_events = effects_of(model), [], model.family.predicts_probabilities
    names = _by_size(model, effects) + [each.name for each in model.columns if each.kind != "category"]
    for column in map(model.column, list(dict.fromkeys(names))[:_MOST_COLUMNS]):
        cells = _recoded(effects[0], column, schema, trial.sample.rows.cells)[trial.row]
        groups = (_levels if column.categorical else _intervals)(column, cells, trial.weight)
        groups = [each for each in [*groups, ("(missing)", np.isnan(cells))] if each[1].sum() >= LEAST_GROUP_ROWS]
        for (event, own), (label, mask) in product(trials.items(), groups if len(groups) > 1 else ()):
            share = float(np.average(mask, weights=trial.weight))
            bands.append(Band(column.name, label, share, *_means(own, mask, has_events), event))
    calibration = (point for event, own in trials.items() for point in own.calibration(has_events, event))
    return replace(figures, calibration=tuple(calibration), by_column=tuple(bands))


def _by_size(model: Model, effects: list[Effects]) -> list[str]:
    """Return the names of the columns that have an effect, the largest first, and then of the others in conditions."""
    columns = sorted((each for own in effects for each in own.columns), key=lambda each: -each.size())
    return list(dict.fromkeys([*(each.column.name for each in columns), *sorted(model.in_conditions)]))


def _means(trial: Trial, mask: np.ndarray, has_events: bool) -> tuple[float, Estimate]:
    """Return the mean prediction, and the mean target with its confidence interval, on the trial's rows in `mask`.

    Unless the target is an event, the interval is as wide as that of the mean residual, which varies less.
    """
    part = trial[mask]
    predicted = part.rate(part.predicted).value
    if has_events:
        return predicted, part.observed_rate(True)
    gap, least = part.rate(part.actual - part.predicted), 0.0 if trial.actual.min() >= 0 else -math.inf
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


def _levels(column: Column, cells: np.ndarray, weight: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Return the label and the (N,) mask of each of a category's commonest levels, and of all the others together."""
    codes = _commonest(cells, weight, _MOST_BANDS)
    codes = np.array([code for code in codes if code >= 0 and (cells == code).sum() >= LEAST_GROUP_ROWS])
    others = ~(np.isin(cells, codes) | np.isnan(cells))
    return [*((str(column.decode(code)), cells == code) for code in codes), ("(other)", others)]


def _intervals(column: Column, cells: np.ndarray, weight: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Cut a number or a date into bands of about equal weight, and return each band's label and (N,) mask."""
    present = np.sort(cells[~np.isnan(cells)])
    count = min(len(present) // _ROWS_A_BAND, _MOST_BANDS)
    if count < 2 or present[0] == present[-1]:
        return [("(present)", ~np.isnan(cells))]
    # If most rows have the highest value, the band below them ends at the next value.
    edges = _quantiles(cells, weight, np.arange(1, count) / count)
    edges = np.unique(edges.clip(max=present[present < present[-1]][-1]))
    # An edge is rounded by a small part of the distance to its neighbours.
    gaps = np.diff(edges, prepend=edges[0] - np.ptp(present), append=edges[-1] + np.ptp(present))
    decimals = np.ceil(-np.log10(np.minimum(gaps[:-1], gaps[1:]) / 3) - 1e-9).astype(int)
    if not (ends := wide_edges(present, np.array(list(map(round, edges.tolist(), decimals.tolist()))))):
        return [("(present)", ~np.isnan(cells))]
    text, bands = partial(coded_text, column), {}
    for low, high in pairwise([-math.inf, *ends, math.inf]):
        own = cells[mask := (cells > low) & (cells <= high)]
        label = f"> {text(low)}" if high == math.inf else f"≤ {text(high)}" if low == -math.inf else ""
        bands[text(own[0]) if np.ptp(own) == 0 else label or f"({text(low)}, {text(high)}]"] = mask
    return list(bands.items())
