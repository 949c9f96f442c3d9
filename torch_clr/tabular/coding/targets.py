"""Read a target and its exposure as numbers that their family can have."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torch_clr.families import Family
from torch_clr.logic.values import level_text
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.cells import distinct, label_of, plain, read_numbers, refuse
from torch_clr.tabular.coding.coded import as_tensor
from torch_clr.tabular.coding.frames import read_series, read_target, target_name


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
        """The (N,) target. It must suit the family on the rows in the mask `counted`."""
        if self.classes is not None and target is not None:
            return self._codes(target, rows, self.classes)
        values = read_target(target, rows)
        cells, family = pd.Series(values, rows, name=target_name(target)), self.family
        reason = f"but the target must be {family.requirement} in the {family.name} family"
        refuse(cells, ~family.accepts(as_tensor(values)).numpy() & counted, reason)
        return values

    def in_sorted_order(self, codes: np.ndarray) -> np.ndarray:
        """Once every label has been met: sort the classes, so that the event is the later, and recode these rows."""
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
    """The (N,) exposures, or None. One number stands for every row's."""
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
