"""Find the rows of a table that are not independent, although no `groups` say so: near copies, panels and series."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.stats import rankdata

from torch_clr.tabular.coding.coded import CodedRows, distinct_rows
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.coding.predictors import MOST_LEVELS
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.residuals import residuals

# Near copies leave at least this many originals, and the ranks of their targets have this intraclass correlation.
_LEAST_ORIGINALS, _SAME_TARGET = 20, 0.95
_LEAST_SHARE, _LARGEST_SHARE = 0.05, 0.1  # of the rows: the least that are copies, and the most that one original has
_BEYOND_CHANCE = 10.0  # copies make this many times as many equal pairs as independent columns would
_MOST_STAMPS = 3
# A row's jittered copies are this many times nearer than the next row, in a few of the columns that have many values.
_GAP, _MOST_COLUMNS, _MANY_VALUES = 3.0, 8, 20
_MOST_COPIES, _PROBES = 24, 100
# A panel has this many units. Its residuals have this intraclass correlation, by this many standard errors.
_LEAST_UNITS, _LEAST_CORRELATION, _STANDARD_ERRORS = 10, 0.15, 4.0
_ROUGH = 0.4  # neighbouring codes of units differ at least this much, as a share of what unrelated ones do
_UNEVEN = 0.75  # labels whose numbers of rows have this coefficient of variation, as those of cities do, are no units
_UNITS = "id|nr|no|unit|firm|company|subject|patient|person|store|shop|site|school|state|county|country"
_UNIT = re.compile(rf"(?i:(^|[\W_])({_UNITS})$)|[a-z]I[dD]$")
_PERIOD = re.compile(r"(?i)(^|[\W_])(year|yr|quarter|month|week|day|date|hour|time|period|wave|age)s?($|[\W_])")
_ALIKE, _LEAST_DATES = 0.5, 30  # the rank correlation of residuals between neighbours in a time series, and its length


def near_copies(cells: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Return an (N,) label for each row, which near copies share, or None if the (N, C) `cells` have no near copies.

    Near copies have nearly the same target, and cells that are equal but for a stamp, such as the time of loading, or
    equal but for a small jitter. The labels depend on the cells alone. Rows that were held out together because their
    targets agree would be harder to predict than new rows are.
    """
    first, row_of = distinct_rows(cells, target)
    if len(first) <= _LEAST_ORIGINALS or not cells.shape[1]:
        return None
    cells, ranks, best = cells[first], rankdata(target[first]), np.arange(len(first))
    codes = np.array([pd.factorize(column, use_na_sentinel=False)[0].astype(np.int32) for column in cells.T])
    order = np.argsort(-codes.max(1), kind="stable")
    varied = order[codes.max(1)[order] >= _MANY_VALUES][:_MOST_COLUMNS]
    for labels in (*_equal_but_for_stamps(codes[order]), *_equal_but_for_jitter(cells[:, varied])):
        is_wider = _LEAST_ORIGINALS <= labels.max() + 1 < min(best.max() + 1, (1 - _LEAST_SHARE) * len(labels))
        is_spread = is_wider and np.bincount(labels[row_of]).max() <= _LARGEST_SHARE * len(row_of)
        if is_spread and intraclass_correlation(ranks, labels) >= _SAME_TARGET:
            best = labels
    return best[row_of] if best.max() + 1 < len(best) else None


def intraclass_correlation(values: np.ndarray, labels: np.ndarray) -> float:
    """Return the share of the values' variance that rows with one label have in common. Labels count from 0."""
    sizes = np.bincount(labels)
    within = np.square(values - (np.bincount(labels, values) / sizes)[labels]).sum() / max(len(values) - len(sizes), 1)
    return float(1 - within / values.var(ddof=1)) if np.ptp(values) else 0.0


def _equal_but_for_stamps(codes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield (N,) labels that rows share if they are equal but for some columns, where chance can't explain that.

    The (C, N) `codes` have the columns with the most values first. The columns that are left out, as a time stamp would
    be, are any one column, or the first few.
    """
    count = codes.shape[1]
    chances = np.log([np.square(np.bincount(column) / count).sum() for column in codes])
    # A row's hash is a sum over its cells, so that a subtraction takes a column out.
    random = np.random.default_rng(0)
    hashes = np.empty(codes.shape, np.int64)
    for own, column in zip(hashes, codes, strict=True):
        own[:] = random.integers(2**63, size=column.max() + 1)[column]
    whole, leading = hashes.sum(0), ([*range(size)] for size in range(2, min(_MOST_STAMPS, len(codes)) + 1))
    for stamps in (*([place] for place in range(len(codes))), *leading):
        keys = whole - hashes[stamps].sum(0)
        sizes = np.unique(keys, return_counts=True)[1]
        by_chance = count**2 * np.exp(chances.sum() - chances[stamps].sum())
        if len(sizes) < (1 - _LEAST_SHARE) * count and sizes @ (sizes - 1) > _BEYOND_CHANCE * by_chance:
            yield pd.factorize(keys)[0]


def _equal_but_for_jitter(cells: np.ndarray) -> Iterator[np.ndarray]:
    """Yield at most one (N,) array of labels, which rows share if they are far closer to each other than to the rest.

    Nothing is yielded if chance can explain the number of such clumps in the (N, C) `cells`.
    """
    count, width = cells.shape
    if width < 2:
        return
    low, high = np.nanquantile(cells, [0.1, 0.9], axis=0)
    points = np.nan_to_num((cells - low) / np.where(high > low, high - low, np.nanstd(cells, axis=0)))
    tree = KDTree(points, balanced_tree=False)

    def links(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return two arrays of row indices, which pair these rows with their close neighbours.

        A neighbour is close if the row's sorted distances jump somewhere after that neighbour.
        """
        distances, neighbours = tree.query(points[rows], range(2, min(_MOST_COPIES, count // 4) + 2))
        is_gap = distances[:, 1:] > _GAP * distances[:, :-1]
        row, rank = np.nonzero(is_gap[:, ::-1].cumsum(1)[:, ::-1])
        return rows[row], np.asarray(neighbours)[row, rank]

    probes = np.random.default_rng(0).permutation(count)[:_PROBES]
    if len(np.unique(links(probes)[0])) > len(probes) * (_LEAST_SHARE + 3 / _GAP**width):
        pairs = links(np.arange(count))
        yield connected_components(coo_array((np.ones(len(pairs[0])), pairs), (count, count)), directed=False)[1]


def unit_column(model: Model, rows: CodedRows, linear: np.ndarray) -> str | None:
    """Return the name of the column that identifies the units of a panel, such as its shops or patients, or None.

    The rows of a unit share a good part of what the global fit leaves without the units' own effects. An ordinary
    predictor may do so too, so the column must also look like a list of units, as `_names_units` tells. `linear` is
    the global fit's linear predictor.
    """
    best, found = _LEAST_CORRELATION, None
    for place, column in enumerate(model.columns):
        present = ~np.isnan(rows.cells[:, place])
        values, labels = np.unique(rows.cells[present, place], return_inverse=True)
        is_whole = column.kind == "number" and (values == values.round()).all()
        if not (is_whole or column.kind == "category") or not _LEAST_UNITS <= len(values) <= present.sum() / 2:
            continue
        by_level = [each.column == column.name and each.is_indicator for each in model.predictors]
        effects = rows.predictors[:, by_level] @ np.array(model.global_fit.coef).T[by_level]
        ranks = rankdata(residuals(model.family, rows, linear - effects)[present])
        means = np.bincount(labels, ranks) / np.bincount(labels)
        # A number whose neighbouring values have like effects is a quantity with a curve.
        if is_whole and np.square(np.diff(means)).mean() < _ROUGH * 2 * means.var():
            continue
        correlation = intraclass_correlation(ranks, labels)
        is_clear = correlation > max(best, _STANDARD_ERRORS * np.sqrt(2 * len(values)) / (len(ranks) - len(values)))
        if is_clear and _names_units(column, labels, np.delete(rows.cells[present], place, 1)):
            best, found = correlation, column.name
    return found


def _names_units(column: Column, labels: np.ndarray, others: np.ndarray) -> bool:
    """Return whether a column with these (n,) `labels` looks like a list of units, beside the `others` columns.

    The signs are its name, a long list of labels of like size, or another column, such as the year, that tells each
    unit's rows apart.
    """
    if _PERIOD.search(column.name):
        return False
    sizes = np.bincount(labels)
    if _UNIT.search(column.name) or (len(column.levels) > MOST_LEVELS and sizes.std() < _UNEVEN * sizes.mean()):
        return True
    pairs = sizes @ (sizes - 1) / 2
    for cells in others.T:
        codes = pd.factorize(cells, use_na_sentinel=False)[0]
        by_chance = pairs * (np.bincount(codes) @ (np.bincount(codes) - 1)) / len(codes) ** 2
        repeats = len(codes) - len(np.unique(labels * len(codes) + codes))
        if _BEYOND_CHANCE * (repeats + 1) < min(by_chance, len(codes)):
            return True
    return False


def series_column(model: Model, rows: CodedRows, residual: np.ndarray) -> str | None:
    """Return the name of a column of dates along which the global fit's `residual` is autocorrelated, or None.

    The rows may be one series, or one for each value of another column, such as a city. A column of dates with a
    missing cell, or with few dates, is not considered.
    """
    dates = [
        (column.name, cells)
        for column, cells in zip(model.columns, rows.cells.T, strict=True)
        if column.kind == "date" and not np.isnan(cells).any() and len(np.unique(cells)) >= _LEAST_DATES
    ]
    if not dates or np.ptp(residual) <= 1e-7 * model.target_spread:
        return None
    ranks = rankdata(residual)
    for cells in (np.zeros(len(ranks)), *rows.cells.T):
        series, names = pd.factorize(cells, use_na_sentinel=False)
        if len(names) * _LEAST_DATES > len(ranks):
            continue
        offsets = ranks - (np.bincount(series, ranks) / np.bincount(series))[series]
        for name, days in dates:
            ordered = offsets[np.lexsort((days, series))]
            if np.mean(ordered[1:] * ordered[:-1]) > _ALIKE * np.mean(offsets**2):
                return name
    return None
