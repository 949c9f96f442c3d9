"""Fence each number, so that a code or a mistyped cell counts as missing in an equation and a real far cell stays."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from torch_clr.equations.outliers import WIDE_GAP, Ranges, followed_columns
from torch_clr.tabular.coding.coded import as_tensor
from torch_clr.tabular.coding.kinds import Column, typical_code

# A fence stands at least this many times the width of the middle 80% of the cells away from their median.
_WIDTHS = 10.0
_LEAST_VALUES = 4  # with fewer distinct values, none of them can be told to lie apart


def fenced(
    columns: Sequence[Column], table: np.ndarray, response: np.ndarray, counts: np.ndarray, endless: Collection[str]
) -> tuple[list[Column], set[str]]:
    """Return numbers and dates with their fences, and the names of the columns that are endless.

    The typical values lie within the fences. A column whose far cells the target follows becomes endless too.
    Only a table with a code or a mistyped cell gives a reason to doubt a new cell, so no other table gets fences.

    Parameters
    ----------
    table : (N, C)
        The coded cells of these columns.
    response, counts : (N,)
        The target on a scale on which a line could fit it, and how much evidence each row is.
    endless : names of columns
        Those that have no fence on a side where no training cell calls for one.
    """
    if not columns:
        return [], set(endless)
    far = np.array([_far_cells(cells, counts) for cells in table.T])
    typical = np.array([[typical_code(cells[~own], counts[~own])] for cells, own in zip(table.T, far, strict=True)])
    filled = np.where(np.isnan(table.T), typical, table.T)
    is_code = np.array([_codes(*each) for each in zip(filled - typical, far, strict=True)])
    endless = set(endless)
    if (tested := far & ~is_code).any():
        given = np.where(is_code, typical, filled), tested, response, counts / counts.sum()
        is_followed = followed_columns(*map(as_tensor, given)).numpy()
        far = is_code | (tested & ~is_followed[:, None])
        endless |= {column.name for column in compress(columns, is_followed)}
    if not far.any():
        return list(columns), endless
    each = zip(columns, table.T, far, strict=True)
    return [_with_fences(column, cells, own, counts, column.name in endless) for column, cells, own in each], endless


def _far_cells(cells: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the (N,) mask of the cells that are outlying among the rows, or among the column's distinct values.

    The second test finds a code however many rows have that code.
    """
    present, far = ~np.isnan(cells), np.zeros(len(cells), bool)
    values, places = np.unique(cells[present], return_inverse=True)
    shares = np.array([np.bincount(places, counts[present]), np.ones(len(values))])
    if len(values) < _LEAST_VALUES:
        shares = shares[:1]
    else:
        shares[1, [0, -1]] = 1e-9
    ranges = Ranges.of(as_tensor(values)[None], as_tensor(shares / shares.sum(1, keepdims=True)), WIDE_GAP)
    far[present] = ranges.outlying.any(0)[0].numpy()[places]
    return far


def _codes(offsets: np.ndarray, far: np.ndarray) -> np.ndarray:
    """Return the (N,) mask of the far cells that are one repeated value, on their side of the typical value."""
    sides = far & (offsets < 0), far & (offsets > 0)
    return np.any([side & (side.sum() > 1 and np.ptp(offsets[side]) == 0) for side in sides], axis=0)


def _with_fences(column: Column, cells: np.ndarray, far: np.ndarray, counts: np.ndarray, is_endless: bool) -> Column:
    is_trusted = ~(far | np.isnan(cells))
    trusted, beyond = cells[is_trusted], cells[far]
    low, middle, high = np.quantile(trusted, [0.1, 0.5, 0.9], method="inverted_cdf", weights=counts[is_trusted])
    reach = max(WIDE_GAP * np.abs(trusted - middle).max(), _WIDTHS * (high - low))
    fences = []
    for side in (-1.0, 1.0):
        end = (side * trusted).max()
        nearest = (side * beyond).min(where=side * beyond > end, initial=np.inf)
        fence = min(np.inf if is_endless else side * middle + reach, (end + nearest) / 2)
        fences.append(float(side * fence) if np.isfinite(fence) and reach else None)
    typical = column.decode(middle) if far.any() else column.typical
    column = replace(column, fences=(fences[0], fences[1]), typical=typical)
    return replace(column, has_outliers=bool(np.isnan(column.within_fences(beyond)).any()))
