"""Count the independent rows of a table, whose rows may be copies, equal by chance, or frequencies of many rows."""

from dataclasses import dataclass

import numpy as np

from torch_clr.tabular.coding.coded import distinct_rows

# Chance explains equal rows unless they make this many times as many pairs as independent columns would.
_BEYOND_CHANCE = 10.0
# Frequencies are spelled out as at most about this many rows, each of which then stands for several.
_MOST_ROWS = 2**16


@dataclass(frozen=True, eq=False)
class Evidence:
    """Which of a table's N rows are copies of each other, and how many independent rows each stands for.

    Attributes
    ----------
    original : (N,)
        Rows with the same number are copies of one row. The numbers count from 0.
    pieces : (N,)
        How many independent rows each row stands for. It is above 1 only where the weights are frequencies.
    """

    original: np.ndarray
    pieces: np.ndarray

    @classmethod
    def of(
        cls, cells: np.ndarray, target: np.ndarray, weight: np.ndarray, exposure: np.ndarray | None, all_labels: bool
    ) -> "Evidence":
        """Return the evidence of rows with these (N, C) coded cells. `all_labels` says that every column is a category.

        Equal rows are copies only if chance can't explain them. Whole weights on distinct rows are frequencies if
        chance explains the equal rows that they would stand for. Any other weight says how much one row matters.
        """
        cells = cells if exposure is None else np.column_stack([cells, exposure])
        first, group = distinct_rows(cells, target)
        each, ones = np.arange(len(target)), np.ones(len(target), np.int64)
        if len(first) < len(target):
            is_chance = _are_equal_by_chance(cells[first], target[first], np.bincount(group), all_labels)
            return cls(each if is_chance else group, ones)
        if weight.max() > 1 and (weight == weight.round()).all() and _are_equal_by_chance(cells, target, weight, False):
            return cls(each, np.ceil(weight * min(_MOST_ROWS / weight.sum(), 1)).astype(np.int64))
        return cls(each, ones)

    @property
    def counts(self) -> np.ndarray:
        """The (N,) number of independent rows that each row counts for. Copies share one between them."""
        return self.pieces / np.bincount(self.original)[self.original]


def _are_equal_by_chance(cells: np.ndarray, target: np.ndarray, counts: np.ndarray, all_labels: bool) -> bool:
    """Return whether independent draws could repeat distinct rows so many times, given how few values they have."""
    counts = counts.astype(np.float64)
    share, pattern = counts / counts.sum(), distinct_rows(cells, np.zeros(len(cells)))[1]

    def agreement(values: np.ndarray) -> float:
        """Return the chance that two rows have the same value."""
        return float(np.square(np.bincount(np.unique(values, return_inverse=True)[1], share)).sum())

    same_row, same_target = float(share @ share), agreement(target)
    # Columns that depend on each other agree more often than independent ones. Rows with other targets show how often.
    among_others = (agreement(pattern) - same_row) / max(1 - same_target, 1e-12)
    same_cells = max(float(np.prod([agreement(column) for column in cells.T])), among_others)
    # Where labels decide the target, as in a price list, rows with equal labels can't help having equal targets.
    is_decided = all_labels and pattern.max() + 1 == len(cells)
    observed = counts @ (counts - 1) / (counts.sum() * (counts.sum() - 1))
    return bool(observed <= _BEYOND_CHANCE * same_cells * (1 if is_decided else same_target))
