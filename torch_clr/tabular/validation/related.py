"""Find the rows of a table that are not independent, although no `groups` say so: near copies, and a panel's units."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.stats import rankdata

from torch_clr.tabular.coding.coded import distinct_rows

# Near copies leave at least this many originals, and the ranks of their targets have this intraclass correlation.
_LEAST_ORIGINALS, _SAME_TARGET = 20, 0.95
_LEAST_SHARE, _LARGEST_SHARE = 0.05, 0.1  # of the rows: the least that are copies, and the most that one original has
_BEYOND_CHANCE = 10.0  # copies make this many times as many equal pairs as independent columns would
_MOST_STAMPS = 3
# A row's jittered copies are this many times nearer than the next row, in a few of the columns that have many values.
_GAP, _MOST_COLUMNS, _MANY_VALUES = 3.0, 8, 20
_MOST_COPIES, _PROBES = 24, 100


def near_copies(cells: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Return (N,) labels that near copies share, or None if the rows with these (N, C) coded cells have none.

    Near copies have nearly the same target, and cells that are equal but for a stamp, such as the time of loading, or
    equal but for a small jitter. The labels depend on the cells alone. Rows that were held out together because their
    targets agree would be harder to predict than new rows are.
    """
    first, row_of = distinct_rows(cells, target)
    if len(first) <= _LEAST_ORIGINALS or not cells.shape[1]:
        return None
    cells, ranks, best = cells[first], rankdata(target[first]), np.arange(len(first))
    codes = np.array([pd.factorize(column, use_na_sentinel=False)[0] for column in cells.T])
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
    """Yield the labels of the rows that are equal without some columns, where chance can't explain that.

    The (C, N) `codes` have the columns with the most values first. The stamps are any one column, or the first few.
    """
    count = codes.shape[1]
    chances = np.log([np.square(np.bincount(column) / count).sum() for column in codes])
    # A row's hash is a sum over its cells, so that a subtraction takes a column out.
    random = np.random.default_rng(0)
    hashes = np.array([random.integers(2**63, size=column.max() + 1)[column] for column in codes])
    whole, leading = hashes.sum(0), ([*range(size)] for size in range(2, min(_MOST_STAMPS, len(codes)) + 1))
    for stamps in (*([place] for place in range(len(codes))), *leading):
        keys = whole - hashes[stamps].sum(0)
        sizes = np.unique(keys, return_counts=True)[1]
        by_chance = count**2 * np.exp(chances.sum() - chances[stamps].sum())
        if len(sizes) < (1 - _LEAST_SHARE) * count and sizes @ (sizes - 1) > _BEYOND_CHANCE * by_chance:
            yield pd.factorize(keys)[0]


def _equal_but_for_jitter(cells: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the labels of the clumps of rows that a gap parts from all others, if chance can't explain so many."""
    count, width = cells.shape
    if width < 2:
        return
    low, high = np.nanquantile(cells, [0.1, 0.9], axis=0)
    points = np.nan_to_num((cells - low) / np.where(high > low, high - low, np.nanstd(cells, axis=0)))
    tree = KDTree(points, balanced_tree=False)

    def links(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs of one of these rows and a neighbour that lies before the row's last gap."""
        distances, neighbours = tree.query(points[rows], range(2, min(_MOST_COPIES, count // 4) + 2))
        is_gap = distances[:, 1:] > _GAP * distances[:, :-1]
        row, rank = np.nonzero(is_gap[:, ::-1].cumsum(1)[:, ::-1])
        return rows[row], np.asarray(neighbours)[row, rank]

    probes = np.random.default_rng(0).permutation(count)[:_PROBES]
    if len(np.unique(links(probes)[0])) > len(probes) * (_LEAST_SHARE + 3 / _GAP**width):
        pairs = links(np.arange(count))
        yield connected_components(coo_array((np.ones(len(pairs[0])), pairs), (count, count)), directed=False)[1]
