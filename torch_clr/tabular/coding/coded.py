"""A table's rows as arrays of numbers: their tensors, and how many independent rows they stand for.

The coded table is a float64 matrix with one column per column of the user's. A number is itself, a date is days since
1970, a category is the index of its level (-1 if unseen), and a missing cell is NaN.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_clr.rules.literals import Split

# A condition on a coded table, as it was found or written: an OR of terms, each an AND of splits. A `Condition` would
# simplify it, and the figures of a rule refer to its terms as they are printed.
Term = tuple[Split, ...]
CodedCondition = tuple[Term, ...]
ALWAYS: CodedCondition = ((),)
# Chance explains equal rows unless they make this many times as many pairs as independent columns would.
_BEYOND_CHANCE = 10.0
# Frequencies are spelled out as at most about this many rows, each of which then stands for several.
_MOST_ROWS = 2**16


@dataclass(frozen=True, eq=False)
class CodedRows:
    """N rows as numbers: coded `cells` (N, C), `predictors` (N, d), the target, positive weights and any exposure."""

    cells: np.ndarray
    predictors: np.ndarray
    target: np.ndarray
    weight: np.ndarray
    exposure: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, rows: np.ndarray) -> "CodedRows":
        """Return some of the rows. A mask that takes all of them makes no copy."""
        if rows.dtype == bool and rows.all():
            return self
        return CodedRows(**{name: values[rows] for name, values in vars(self).items() if values is not None})

    @property
    def offset(self) -> np.ndarray:
        """The logarithm of each row's exposure, which is added to its linear predictor. It is 0 without an exposure."""
        return np.zeros(len(self)) if self.exposure is None else np.log(self.exposure)

    def with_offset(self, linear: np.ndarray) -> np.ndarray:
        """Return the (N,) linear predictors plus `offset`. Without an exposure, any array is returned as it is."""
        return linear if self.exposure is None else linear + self.offset

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return `x`, `y`, `z` and the sample weights, as the modules take them."""
        return *input_tensors(self.cells, self.predictors), as_tensor(self.target), as_tensor(self.weight)


def as_tensor(values: np.ndarray) -> Tensor:
    """Return a tensor that is a copy of the array, since pandas hands out arrays that torch may not share."""
    return torch.from_numpy(np.array(values, order="C"))


def input_tensors(cells: np.ndarray, predictors: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the tensors `x`, a copy of the (N, C) `cells`, and `y`, the `predictors` and then a column of ones.

    If C is 0, then `x` has one column of NaN.
    """
    y = np.ones((*predictors.shape[:-1], predictors.shape[-1] + 1))
    y[..., :-1] = predictors
    return as_tensor(cells if cells.shape[1] else np.full((len(cells), 1), np.nan)), torch.from_numpy(y)


def distinct_rows(cells: np.ndarray, *others: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the first row of each group of equal rows, and the (N,) number of each row's group.

    `others` are further columns that must be equal too. Missing cells count as equal to each other.
    """
    # Rows are compared as bytes, so -0.0 and the many spellings of NaN must go first.
    table = np.column_stack([cells, *(each for each in others if each is not None)])
    table = np.add(table, 0.0, out=table) if table.dtype == np.float64 else table + 0.0
    table[np.isnan(table)] = np.inf
    records = np.ascontiguousarray(table).view(f"V{table.itemsize * table.shape[1]}")[:, 0]
    # `np.unique` would make three more copies of the table.
    order, is_new = records.argsort(kind="stable"), np.arange(len(table)) == 0
    for column in table.T:
        is_new[1:] |= (cells := column[order])[1:] != cells[:-1]
        if is_new.all():
            break
    return order[is_new], (is_new.cumsum() - 1)[order.argsort()]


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
        """Return the `Evidence` of rows with these (N, C) coded `cells`.

        Equal rows are copies only if chance can't explain them. Whole weights on distinct rows are frequencies if
        chance explains the equal rows that they would stand for. Any other weight says how much one row matters.
        `all_labels` says that every column is a category.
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
    """Return whether chance can explain how often the rows of a table repeat.

    `cells` and `target` hold the distinct rows, and each occurs `counts` times. The share of equal pairs of rows is
    compared with the share that independent rows would give. `all_labels` says that every column is a category.
    """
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
