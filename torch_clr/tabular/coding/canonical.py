"""Put a table in an order that its content decides.

The search breaks ties and assigns folds by position. After this step it can't tell the table from one with other
names, units, row order or column order, or from one in which repeated rows stand for weights.
"""

from dataclasses import replace

import numpy as np
from numpy import ndarray

from torch_clr.rules.literals import Split
from torch_clr.tabular.coding.coded import CodedCondition, CodedRows

# Sort keys are rounded to this many decimals, so that the order of a sum can't break a tie.
_DECIMALS = 9


class Canonical:
    """A table's distinct rows in an order that depends only on its content, with the maps back to the original.

    Rows with the same `group` (N,) are merged, and the rows are sorted and then shuffled by `seed`. The (C,) masks mark
    the `categorical` columns, and the `conditional` ones, which may enter a condition and alone are kept. The
    predictors in the mask `derived` come after the others.

    Attributes
    ----------
    rows : CodedRows
        The distinct rows. They hold no cells and no predictors, since a large table has no room for another copy.
    categorical : (C,) bool
        The categories among the canonical columns, which are those that may enter a condition.
    row_of : (N,)
        The canonical row into which each original row went.
    columns, predictors : (C,), (d,)
        The original index of each canonical column and predictor.
    levels : dict
        For each original categorical column, the original code of each canonical one.
    """

    def __init__(
        self, rows: CodedRows, group: ndarray, categorical: ndarray, conditional: ndarray, seed: int, derived: ndarray
    ) -> None:
        _, first, group = np.unique(group, return_index=True, return_inverse=True)
        weight = np.bincount(group, rows.weight)
        # With a typical weight of 1, the unit of the weights is of no account either.
        merged = replace(rows[first], weight=weight / np.quantile(weight, 0.5, method="lower"))
        share = merged.weight / merged.weight.sum()
        cells, target = merged.cells, _standardised(merged.target, share)

        self.levels: dict[int, ndarray] = {}
        for column in np.flatnonzero(categorical & conditional).tolist():
            cells[:, column], self.levels[column] = _order_levels(cells[:, column], target, share)
        self.columns = np.flatnonzero(conditional)[_order_columns(cells[:, conditional], target, share)]
        predictors = _order_columns(merged.predictors, target, share)
        self.predictors = predictors[np.argsort(derived[predictors], kind="stable")]
        keys = [*(cells[:, at] for at in self.columns), *(merged.predictors[:, at] for at in self.predictors)]
        order = _order_rows([merged.target, *keys, *cells[:, ~conditional].T, merged.offset, merged.weight])
        order = order[np.random.default_rng(seed).permutation(len(order))]
        self.rows = replace(merged, cells=cells[:, :0].copy(), predictors=cells[:, :0].copy())[order]
        self.categorical, self.row_of = categorical[self.columns], np.argsort(order)[group]

    def cells(self, original: ndarray, rows: ndarray) -> ndarray:
        """Return some `rows` of a table's `original` cells, with the canonical columns and the canonical codes."""
        cells = original[np.ix_(rows, self.columns)]
        for own, column in zip(cells.T, self.columns.tolist(), strict=True):
            if (codes := self.levels.get(column)) is not None:
                order, present = np.argsort(codes), ~np.isnan(own)
                own[present] = order[np.searchsorted(codes[order], own[present])]
        return cells

    def restore(self, condition: CodedCondition) -> CodedCondition:
        """Return a condition on the canonical table as one on the original table."""

        def original(split: Split) -> Split:
            column = int(self.columns[split.column])
            if column in self.levels and split.operator not in ("missing", "not missing"):
                return Split(column, split.operator, self.levels[column][np.array(split.value, int)].tolist())
            return replace(split, column=column)

        return tuple(tuple(map(original, term)) for term in condition)


def _standardised(values: ndarray, share: ndarray) -> ndarray:
    """Return the values centred under the weights `share`, with 0 in missing cells, and then scaled to variance 1."""
    present = ~np.isnan(values)
    offsets = np.where(present, values - np.fmin.reduce(values), 0)
    offsets -= present * (share @ offsets / (share @ present))
    return offsets / (np.sqrt(share @ offsets**2) or 1.0)


def _order_levels(cells: ndarray, target: ndarray, share: ndarray) -> tuple[ndarray, ndarray]:
    """Return a column's (N,) codes with the levels renumbered by mean target, and the old code of each new one.

    `share` is each row's share of the weight. Missing cells stay NaN.
    """
    present = ~np.isnan(cells)
    codes, level = np.unique(cells[present], return_inverse=True)
    mass, mean, square = (np.bincount(level, (share * target**power)[present]) for power in range(3))
    order = np.lexsort(np.round([square / mass, mass, mean / mass], _DECIMALS))
    recoded = np.full(len(cells), np.nan)
    recoded[present] = np.argsort(order)[level]
    return recoded, codes[order]


def _order_columns(table: ndarray, target: ndarray, share: ndarray) -> ndarray:
    """Return the indices of the (N, C) table's columns, by falling absolute correlation with the target.

    The `target` is standardised, and `share` is each row's share of the weight. Higher moments break ties.
    """
    keys = np.zeros((3, table.shape[1]))
    for place, cells in enumerate(table.T):
        values = _standardised(np.ascontiguousarray(cells), share)
        keys[:, place] = share @ (values**2) ** 2, share @ (values * target**2), share @ (values * target)
    return np.lexsort(-np.abs(keys).round(_DECIMALS))


def _order_rows(keys: list[ndarray]) -> ndarray:
    """Return the order of the rows by the first key, then by the second and so on, until no ties are left."""
    rank = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        rank = np.unique(rank * len(rank) + np.unique(key, return_inverse=True)[1], return_inverse=True)[1]
        if rank.max() == len(rank) - 1:
            break
    return np.argsort(rank, kind="stable")
