"""Bring the user's table, target and weights into one form."""

from typing import Any

import numpy as np
import pandas as pd

from torch_clr.support.quoting import listing
from torch_clr.tabular.coding.cells import distinct, read_numbers, refuse


def has_names(table: Any) -> bool:
    return isinstance(table, pd.DataFrame) or hasattr(type(table), "columns")


def as_frame(table: Any) -> pd.DataFrame:
    """A pandas frame whose column names are distinct strings. An array's columns are called x0, x1 and so on."""
    if not has_names(table) and type(table) is not dict:
        # scikit-learn takes a second to import, and a frame does not need it.
        from sklearn.utils import check_array

        if isinstance(table, list | tuple):
            # NumPy would otherwise turn every cell into text as soon as one is.
            table = np.array(table, dtype=object)
        array = check_array(table, dtype=None, ensure_all_finite=False, ensure_min_samples=0)
        if np.ma.isMaskedArray(table):
            array = np.ma.masked_array(array, table.mask)
        return pd.DataFrame(array, columns=[f"x{place}" for place in range(array.shape[1])], copy=False)
    frame = table.to_pandas() if hasattr(type(table), "to_pandas") else table
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"X must be a pandas or polars DataFrame, or an array, got {type(table).__name__}")
    names = pd.Index([str(name) for name in frame.columns], dtype=object)
    if names.has_duplicates:
        raise ValueError(f"more than one column is named {listing(list(names[names.duplicated()].unique()))}")
    return frame.set_axis(names, axis=1)


def target_name(target: Any) -> str:
    name = target.columns[0] if hasattr(type(target), "columns") else getattr(target, "name", None)
    return "y" if name is None or name == "" else str(name)


def read_target(target: Any, rows: pd.Index) -> np.ndarray:
    """The target as (N,) finite numbers."""
    if target is None:
        raise ValueError("fit requires y to be passed, but the target y is None")
    vector = target
    if np.ndim(_shaped(target)) != 1:
        from sklearn.utils import column_or_1d

        vector = column_or_1d(target, warn=True)
    cells = read_series(vector, "y", rows).rename(target_name(target))
    has_labels = cells.dtype.kind not in "biuf" and len(distinct(cells)[1]) == 2
    values = read_numbers(cells, ". For two labels, use SegmentedClassifier or ConditionalClassifier" * has_labels)
    refuse(cells, np.isnan(values), "but the target must not be missing: drop such rows first")
    return values


def read_weight(weight: Any, rows: pd.Index) -> np.ndarray:
    """The weights as (N,) numbers that are finite and not negative."""
    if weight is None:
        return np.ones(len(rows))
    cells = read_series(np.full(len(rows), weight) if np.isscalar(weight) else weight, "sample_weight", rows)
    cells = cells.rename(getattr(weight, "name", None) or cells.name)
    values = read_numbers(cells)
    refuse(cells, ~(values >= 0), "but a weight must be zero or more")
    return values


def _shaped(vector: Any) -> Any:
    return vector if hasattr(vector, "shape") else np.asarray(vector)


def read_series(vector: Any, name: str, rows: pd.Index) -> pd.Series:
    """Match `vector` with the table's rows by position, as scikit-learn does."""
    vector = _shaped(vector)
    if vector.shape != (len(rows),):
        raise ValueError(f"{name} must have one value for each of the {len(rows)} rows, got shape {vector.shape}")
    return pd.Series(vector.array if isinstance(vector, pd.Series) else np.asanyarray(vector), index=rows, name=name)
