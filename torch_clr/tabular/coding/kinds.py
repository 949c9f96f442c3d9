"""What kind of column this is, and how its cells are coded as numbers."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from torch_clr.tabular.coding import cells as reader
from torch_clr.tabular.coding.cells import Value

Kind = Literal["number", "boolean", "category", "date"]

_FEW_VALUES = 20
_CODE = re.compile(r"\s*0\d+\s*")
_DRESSED_NUMBER = re.compile(r"\s*[-+(]?[$€£¥]?\s*[-+]?\d+([,'’\s]\d+|\.\d{3}(?!\d))*(\.\d+)?\s*[$€£¥%)]?\s*")
_UNDRESS = (
    "which looks like a number with a decimal comma, a thousands separator or a unit. "
    "Convert the column to plain numbers, or mark it as a category"
)
_ADVICE = ", though most of the column is. Correct or empty the cell, or mark the column as a category"


@dataclass(frozen=True)
class Column:
    """A column that the model may read.

    Attributes
    ----------
    levels : tuple
        The categories seen in training.
    zoned : bool
        Whether the dates have a time zone.
    typical : Value
        The median, or the commonest category. It stands in for a missing cell in the equations.
    missing : int
        The number of training rows in which the cell was missing.
    """

    name: str
    kind: Kind
    levels: tuple[Value, ...] = ()
    zoned: bool = False
    typical: Value = 0.0
    missing: int = 0

    @property
    def categorical(self) -> bool:
        return self.kind in ("boolean", "category")

    def read(self, cells: pd.Series, advice: str = "") -> np.ndarray:
        """Code the cells as `segment.py` describes: (N,) float64."""
        if self.kind == "number":
            return reader.read_numbers(cells, advice)
        if self.kind == "date":
            return reader.read_dates(cells, self.zoned, advice)
        return reader.read_booleans(cells) if self.kind == "boolean" else reader.read_levels(cells, self.levels)

    def decode(self, code: float) -> Value:
        """One coded cell in the user's terms. A date is ISO 8601 text."""
        if self.kind == "date":
            return reader.iso_text(code, self.zoned)
        if self.kind == "category":
            return self.levels[int(code)]
        return bool(code) if self.kind == "boolean" else float(code)

    def code(self, value: Value) -> float:
        """The inverse of `decode`."""
        if self.kind == "category" and value in self.levels:
            return float([reader.level_text(level) for level in self.levels].index(reader.level_text(value)))
        if self.kind == "date" and (moment := reader.to_moment(value)):
            return reader.days(moment)
        if self.kind in ("number", "boolean") and not isinstance(value, str):
            return float(value)
        raise ValueError(f"{value!r} is not a value of the {self.kind} column {self.name!r}")


def infer_column(cells: pd.Series, weight: np.ndarray) -> tuple[Column, np.ndarray]:
    """Describe a column, and code it."""
    column = _describe(cells)
    coded = column.read(cells, _ADVICE)
    present = ~np.isnan(coded)
    if not present.any():
        return column, coded
    values, places = np.unique(coded[present], return_inverse=True)
    mass = np.bincount(places, weight[present])
    # The allowance keeps a tie from turning on the scale of the weights.
    middle = mass.argmax() if column.categorical else np.searchsorted(mass.cumsum(), mass.sum() * (0.5 - 1e-12))
    return replace(column, typical=column.decode(values[middle])), coded


def _describe(cells: pd.Series) -> Column:
    name = str(cells.name)
    if cells.dtype.kind == "b":
        return Column(name, "boolean")
    if cells.dtype.kind in "iufm":
        return Column(name, "number")
    if cells.dtype.kind == "M":
        return Column(name, "date", zoned=pd.DatetimeIndex(cells).tz is not None)
    places, values = reader.distinct(cells)
    if not isinstance(cells.dtype, pd.CategoricalDtype):
        counts = np.bincount(places[places >= 0], minlength=len(values))
        filled = [place for place, value in enumerate(values) if str(value).strip()]
        if (column := _disguised(cells, [values[place] for place in filled], counts[filled])) is not None:
            return column
    levels = {reader.level_text(value): _storable(reader.plain(value)) for value in values}
    return Column(name, "category", tuple(levels[text] for text in sorted(levels)))


def _disguised(cells: pd.Series, values: list[Any], counts: np.ndarray) -> Column | None:
    """Recognise Booleans, numbers and dates that are held as text or as objects."""

    def mostly(matches: list[bool]) -> bool:
        # A few codes such as 2, 3, 4 and "5+" are categories. Many different numbers never are.
        return bool(counts[matches].sum() >= (0.5 if sum(matches) > _FEW_VALUES else 0.8) * counts.sum())

    name = str(cells.name)
    if not values:
        return Column(name, "number")
    if all(str(value).strip().lower() in ("true", "false") for value in values):
        return Column(name, "boolean")
    texts = [value for value in values if isinstance(value, str)]
    if any(map(_CODE.fullmatch, texts)) and len({len(text) for text in texts if text.strip().isdigit()}) == 1:
        # Postcodes and their like: digits of one width, some with a leading zero.
        return None
    numbers = [reader.to_number(value) is not None for value in values]
    if mostly(numbers):
        return Column(name, "number")
    dressed = {text for text in texts if reader.to_number(text) is None and _DRESSED_NUMBER.fullmatch(text)}
    if mostly([number or value in dressed for number, value in zip(numbers, values, strict=True)]):
        reader.refuse(cells, cells.isin(dressed).to_numpy(), _UNDRESS)
    moments = [reader.to_moment(value) for value in values]
    if mostly([moment is not None for moment in moments]):
        zones = [moment.tzinfo is not None for moment in moments if moment is not None]
        return Column(name, "date", zoned=2 * sum(zones) > len(zones))
    return None


def _storable(level: Any) -> Value:
    """A category as a value that JSON and SQL can hold."""
    if isinstance(level, float) and math.isfinite(level):
        return int(level) if level.is_integer() else level
    return level if isinstance(level, bool | int) else str(level)
