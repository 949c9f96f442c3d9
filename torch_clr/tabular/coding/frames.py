"""Check the user's table, target, weights and exposure, and read them as a pandas frame and arrays of numbers."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torch_clr.families import Family
from torch_clr.rules.values import level_text
from torch_clr.support.notices import ArgumentError
from torch_clr.support.quoting import listing
from torch_clr.tabular.coding.cells import distinct, label_of, plain, read_numbers, refuse
from torch_clr.tabular.coding.coded import as_tensor


def has_names(table: Any) -> bool:
    """Return whether the table is a frame, whose columns have names, and not an array."""
    return isinstance(table, pd.DataFrame) or hasattr(type(table), "columns")


def as_frame(table: Any) -> pd.DataFrame:
    """Return the table as a pandas frame with distinct strings for names. An array's columns are x0, x1 and so on."""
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
    """Return the target as (N,) finite numbers."""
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
    """Return the weights as (N,) numbers that are finite and not negative."""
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
    """Return `vector` as a series on the table's index, matched with the rows by position as scikit-learn does."""
    vector = _shaped(vector)
    if vector.shape != (len(rows),):
        raise ValueError(f"{name} must have one value for each of the {len(rows)} rows, got shape {vector.shape}")
    return pd.Series(vector.array if isinstance(vector, pd.Series) else np.asanyarray(vector), index=rows, name=name)


@dataclass(eq=False)
class TargetReader:
    """Reads the target of each chunk of a table.

    Attributes
    ----------
    classes : list, optional
        For a classifier, the labels that have been met. Each is coded as its place here.
    """

    family: Family
    classes: list[Any] | None = None

    def read(self, target: Any, rows: pd.Index, counted: np.ndarray) -> np.ndarray:
        """Return the (N,) target. It must suit the family on the rows in the mask `counted`."""
        if self.classes is not None and target is not None:
            return self._codes(target, rows, self.classes)
        values = read_target(target, rows)
        cells, family = pd.Series(values, rows, name=target_name(target)), self.family
        reason = f"but the target must be {family.requirement} in the {family.name} family"
        refuse(cells, ~family.accepts(as_tensor(values)).numpy() & counted, reason)
        return values

    def in_sorted_order(self, codes: np.ndarray) -> np.ndarray:
        """Sort `classes`, so that the event is the later label, and return the codes in that order. Call it last."""
        if self.classes is None or not len(codes):
            return codes
        if len(np.unique(codes)) < 2:
            raise ValueError(
                f"a classifier needs two labels, but every row is of one class: {self.classes[int(codes[0])]!r}"
            )
        first, second = ((isinstance(label, str), label) for label in self.classes)
        if first < second:
            return codes
        self.classes.reverse()
        return 1 - codes

    def _codes(self, target: Any, rows: pd.Index, classes: list[Any]) -> np.ndarray:
        vector = target if hasattr(target, "shape") else np.array(target, object if isinstance(target, list) else None)
        if vector.shape[1:] == (1,):
            from sklearn.exceptions import DataConversionWarning

            message = "A column-vector y was passed when a 1d array was expected. Its one column is used."
            warnings.warn(message, DataConversionWarning, stacklevel=4)
            vector = np.asarray(vector)[:, 0]
        cells = read_series(vector, "y", rows).rename(target_name(target))
        places, labels = distinct(cells)
        refuse(cells, places < 0, "but the target must not be missing: drop such rows first")
        known, texts = ([level_text(label_of(label)) for label in each] for each in (classes, labels))
        # The commonest labels come first, so that a stray one is blamed wherever it stands.
        for place in np.argsort(-np.bincount(places), kind="stable"):
            if texts[place] in known:
                continue
            if len(classes) == 2:
                is_continuous = any(isinstance(each, float) and not each.is_integer() for each in labels)
                cause = "Unknown label type: continuous" if is_continuous else "Only binary classification is supported"
                refuse(cells, places == place, f"a third label besides {classes[0]!r} and {classes[1]!r}. {cause}.")
            classes.append(plain(labels[place]))
            known.append(texts[place])
        return np.array([known.index(text) for text in texts], np.float64)[places]


def read_exposure(
    exposure: Any, rows: pd.Index, family: Family, counted: np.ndarray | bool = True
) -> np.ndarray | None:
    """Return the (N,) positive exposures, or None if none is given. A single number is every row's exposure."""
    if exposure is None:
        return None
    if not family.takes_exposure:
        template = "{exposure} is for counts and amounts: it needs a {family} such as poisson, and not {name}"
        raise ArgumentError(template, name=family.name)
    if isinstance(exposure, str):
        raise ValueError(f"exposure takes a value for each row, and not a name: pass exposure=table[{exposure!r}]")
    cells = read_series(np.full(len(rows), exposure) if np.isscalar(exposure) else exposure, "exposure", rows)
    cells = cells.rename(getattr(exposure, "name", None) or cells.name)
    values = read_numbers(cells)
    refuse(cells, ~(values > 0) & counted, "but an exposure must be above zero")
    return values
