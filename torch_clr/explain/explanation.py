"""Shapley values as they are returned."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np
from torch import Tensor

from torch_clr.stored.pickles import public

Array = TypeVar("Array", Tensor, np.ndarray)
# The fields of an explanation that have no dimension of rows.
_SHARED = ("calls", "names")


@public("torch_clr.explain")
@dataclass(frozen=True, eq=False)
class Explanation(Generic[Array]):
    """Shapley values of one row or many.

    Attributes
    ----------
    values : (..., d)
        What each column adds to the prediction, over `base_value`.
    standard_errors : (..., d)
        The sampling error of `values`. Zero if they are exact, infinite if the budget left no way to tell.
    base_value : (...)
        The prediction at the baseline, or its mean over the background set.
    prediction : (...)
        The prediction at the row.
    calls : int
        The most coalitions evaluated for any one row. Zero if the values come from a model's structure.
    names : tuple of str
        The d column names.
    """

    values: Array
    standard_errors: Array
    base_value: Array
    prediction: Array
    calls: int
    names: tuple[str, ...]

    def __getitem__(self, rows: Any) -> Self:
        """Return the explanation of the selected `rows`. An explanation of a single row raises an IndexError."""
        if self.values.ndim == 1:
            raise IndexError("this explanation is of one row; index its values instead")
        return self._mapped(lambda array: array[rows])

    def numpy(self) -> Any:
        """Return the same explanation, holding NumPy arrays."""
        return self._mapped(_to_numpy)

    def to_shap(self, data: Any = None) -> Any:
        """Return a `shap.Explanation`. Its plots label the columns with `data`, the (..., d) explained rows.

        The columns of a frame, or the labels of one of its rows, are matched by name.

        Raises
        ------
        ValueError
            If `data` lacks a column.
        ImportError
            If shap is not installed.
        """
        try:
            import shap
        except ImportError as error:
            raise ImportError("to_shap needs the shap package: pip install shap") from error
        return shap.Explanation(
            values=_to_numpy(self.values),
            base_values=_to_numpy(self.base_value)[()],
            data=None if data is None else _in_order(data, self.names),
            feature_names=list(self.names),
            error_std=_to_numpy(self.standard_errors),
        )

    def _mapped(self, change: Callable[[Any], Any]) -> Self:
        arrays = {name: change(value) for name, value in vars(self).items() if name not in _SHARED}
        return replace(self, **arrays)


@public("torch_clr.explain")
@dataclass(frozen=True, eq=False)
class RuleExplanation(Explanation[Array]):
    """Exact Shapley values of a conditional linear model, in two parts that add up to `values`.

    Attributes
    ----------
    through_condition : (..., d)
        The part of a column's value that comes from changing which equation applies.
    through_coefficients : (..., d)
        The part that comes from the column as a predictor in the equation that applies.
    """

    through_condition: Array
    through_coefficients: Array


def highest(first: RuleExplanation[np.ndarray], second: RuleExplanation[np.ndarray]) -> RuleExplanation[np.ndarray]:
    """Return for each of N rows the explanation with the higher prediction. The first wins a tie."""
    is_second, arrays = second.prediction > first.prediction, vars(second).items()
    chosen = {name: np.where(is_second, own.T, getattr(first, name).T).T for name, own in arrays if name not in _SHARED}
    return replace(first, **chosen)


def column_names(names: Any, columns: int) -> tuple[str, ...]:
    """Return `names` as strings, or x0, x1 and so on for None. Other than `columns` names raise a ValueError."""
    if names is None:
        return tuple(f"x{column}" for column in range(columns))
    if len(names) != columns:
        raise ValueError(f"names must have one entry for each of the {columns} columns, got {len(names)}")
    return tuple(map(str, names))


def _in_order(data: Any, names: tuple[str, ...]) -> np.ndarray:
    """Return `data` as an array with its columns in the order of `names`. A missing column raises a ValueError."""
    cells = _to_numpy(data)
    labels = getattr(data, "columns", data.keys() if hasattr(data, "keys") else names)
    places = {str(label): place for place, label in enumerate(labels)}
    if set(names) <= places.keys() and len(labels) == cells.shape[-1]:
        return cells[..., [places[name] for name in names]]
    if names == column_names(None, cells.shape[-1]):
        return cells
    lacking = [name for name in names if name not in places]
    raise ValueError(f"data lacks the column {lacking[0]!r}" if lacking else f"data must have {len(names)} columns")


def _to_numpy(array: Any) -> np.ndarray:
    return array.numpy(force=True) if isinstance(array, Tensor) else np.asarray(array)
