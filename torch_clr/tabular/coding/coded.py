"""A table's rows as arrays of numbers, and those arrays as the tensors that the modules take."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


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
        return CodedRows(**{name: values[rows] for name, values in vars(self).items() if values is not None})

    @property
    def offset(self) -> np.ndarray:
        """The logarithm of each row's exposure, which is added to its linear predictor. It is 0 without an exposure."""
        return np.zeros(len(self)) if self.exposure is None else np.log(self.exposure)

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return `x`, `y`, `z` and the sample weights, as the modules take them."""
        return *input_tensors(self.cells, self.predictors), as_tensor(self.target), as_tensor(self.weight)


def as_tensor(values: np.ndarray) -> Tensor:
    """Return a tensor that is a copy of the array, since pandas hands out arrays that torch may not share."""
    return torch.from_numpy(np.array(values, order="C"))


def input_tensors(cells: np.ndarray, predictors: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return `x`, which has one empty column if there are no cells, and `y`, which ends in a column of ones."""
    y = np.ones((*predictors.shape[:-1], predictors.shape[-1] + 1))
    y[..., :-1] = predictors
    return as_tensor(cells if cells.shape[1] else np.full((len(cells), 1), np.nan)), torch.from_numpy(y)


def distinct_rows(cells: np.ndarray, *others: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of one row in each group of equal rows, and each row's group. `others` are further columns."""
    # Rows are compared as bytes, so -0.0 and the many spellings of NaN must go first.
    table = np.column_stack([cells, *(each for each in others if each is not None)])
    table = np.nan_to_num(table + 0.0, copy=False, nan=np.inf)
    records = np.ascontiguousarray(table).view(f"V{table.itemsize * table.shape[1]}")[:, 0]
    _, first, group = np.unique(records, return_index=True, return_inverse=True)
    return first, group
