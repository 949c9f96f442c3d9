"""Training rows, coded as numbers."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class CodedRows:
    """The coded table (N, C), its predictors (N, d), the target (N,) and positive weights (N,)."""

    cells: np.ndarray
    predictors: np.ndarray
    target: np.ndarray
    weight: np.ndarray

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, rows: np.ndarray) -> "CodedRows":
        return CodedRows(self.cells[rows], self.predictors[rows], self.target[rows], self.weight[rows])


def distinct_rows(cells: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One row out of each group of identical rows, and every row's group."""
    # Rows are compared as bytes, so -0.0 and the many spellings of NaN must go first.
    table = np.nan_to_num(np.column_stack([cells, target]) + 0.0, copy=False, nan=np.inf)
    records = np.ascontiguousarray(table).view(f"V{table.itemsize * table.shape[1]}")[:, 0]
    _, first, group = np.unique(records, return_index=True, return_inverse=True)
    return first, group
