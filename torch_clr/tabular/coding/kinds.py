"""Infer whether a column holds numbers, Booleans, categories or dates, and code its cells as numbers.

A missing cell is coded as NaN, and a cell of the wrong kind is an error.
"""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from torch_clr.rules.columns import MICROSECONDS_A_DAY, Value, days, iso_text, level_text, tidy, to_moment
from torch_clr.stored.pickles import stored_part
from torch_clr.support.checks import LARGEST_VALUE
from torch_clr.support.notices import FitWarning
from torch_clr.tabular.coding.spelling import (
    FIRST_YEAR,
    TEXT,
    TRUTHS,
    Hints,
    Spelling,
    are_zoned,
    fitting,
    has_bare_points,
    has_zone,
    judge,
    outside_century,
    trimmed,
    unit_factor,
)

Kind = Literal["number", "boolean", "category", "date"]

# Stands for a commonest category that the model does not keep. No level is blank, since a blank cell is missing.
UNLISTED = ""
# Where a greater share of the training rows had a label that the model does not keep, such a label is no surprise.
OFTEN_UNLISTED = 0.02

_AMBIGUOUS = (
    "which may have a decimal comma or a thousands separator. "
    "Convert the column to plain numbers, or mark it as a category"
)
_ADVICE = ", though most of the column is. Correct or empty the cell, or mark the column as a category"

_WHOLE = re.compile(r"^(-?\d+)\.0+$")
_LONG_DECIMAL = re.compile(r"-?[0-9]+\.[0-9]{10,}")
_NUMBERS = (float, np.floating, bool, np.bool_, Decimal, Fraction)


@stored_part
@dataclass(frozen=True)
class Column:
    """A column that the model may read.

    Attributes
    ----------
    levels : tuple
        The categories seen in training. A fitted model keeps only those that it uses.
    zoned : bool
        Whether the dates have a time zone.
    typical : Value
        The median, or the commonest category. It stands in for a missing cell in the equations. It is blank
        if that category is not among the levels.
    missing : int
        The number of training rows in which the cell was missing.
    spelling : Spelling, optional
        How the training cells were written, if they were text other than bare numbers or ISO 8601 dates.
    duration : bool
        Whether the numbers are durations, in seconds.
    unlisted : float
        The share of the training weight whose category is not among the levels.
    fences : (float or None, float or None)
        In an equation, a number or a date below the first fence or above the second counts as missing. A condition
        reads every cell as it is.
    has_outliers : bool
        Whether any training cell lay outside the fences.
    """

    name: str
    kind: Kind
    levels: tuple[Value, ...] = ()
    zoned: bool = False
    typical: Value = 0.0
    missing: int = 0
    spelling: Spelling | None = None
    duration: bool = False
    unlisted: float = 0.0
    fences: tuple[float | None, float | None] = (None, None)
    has_outliers: bool = False

    @property
    def categorical(self) -> bool:
        return self.kind in ("boolean", "category")

    def read(self, cells: pd.Series, advice: str = "") -> np.ndarray:
        """Return the (N,) cells as floats: NaN if missing, a date in days since 1970, a category as its code.

        An unknown category gives -1. A cell of the wrong kind raises a ValueError, to which `advice` is added for a
        number or a date.
        """
        if self.kind == "number":
            return read_numbers(cells, advice, self.spelling)
        if self.kind == "date":
            return _read_dates(cells, self.zoned, advice, self.spelling)
        if self.kind == "category":
            places, values = distinct(cells)
            return np.array([*level_places(values, self.levels), math.nan])[places]
        if cells.dtype.kind == "b":
            return cells.to_numpy(np.float64, na_value=np.nan)
        return _read_each(cells, lambda _, text: text.str.lower().map(TRUTHS), "which is neither true nor false")

    def within_fences(self, coded: np.ndarray) -> np.ndarray:
        """Return the coded cells as an equation reads them, with NaN in place of those outside the fences."""
        if self.fences == (None, None):
            return coded
        low, high = self.plausible_range
        return np.where((coded < low) | (coded > high), np.nan, coded)

    @property
    def plausible_range(self) -> tuple[float, float]:
        """The two fences, with an infinity in place of a fence that the column lacks."""
        low, high = self.fences
        return -np.inf if low is None else low, np.inf if high is None else high

    def warn_of_new(self, cells: pd.Series, coded: np.ndarray) -> None:
        """Warn of one cell whose category training did not have, unless such cells were common in training too.

        `coded` is the result of `read` on the `cells`.
        """
        if self.kind != "category" or not self.levels or self.unlisted > OFTEN_UNLISTED:
            return
        places, values = distinct(cells)
        known = set(map(label_text, self.levels))
        new = np.array([label_text(value) not in known for value in values] + [False])[places]
        # A category that was matched after all matters less.
        new = coded < 0 if (coded < 0).any() else new & ~np.isnan(coded)
        if new.any():
            first = int(new.argmax())
            row, cell = plain(cells.index[first]), plain(cells.iloc[first])
            fate = "equals none of the model's" if coded[first] < 0 else f"is taken for {self.decode(coded[first])!r}"
            state = "new or was rare in training" if self.unlisted else "new"
            notice = FitWarning(f"column {self.name!r}, row {row}: the category {cell!r} is {state}, and {fate}")
            notice.subject = (self.name, coded[first] < 0)
            warnings.warn(notice, stacklevel=2)

    def decode(self, code: float) -> Value:
        """Return the value that one coded cell stands for. A date is ISO 8601 text."""
        if self.kind == "date":
            return iso_text(code, self.zoned)
        if self.kind == "category":
            return self.levels[int(code)]
        return bool(code) if self.kind == "boolean" else float(code)

    def code(self, value: Value) -> float:
        """Return the number that codes a value, as the inverse of `decode`. An unknown value raises a ValueError."""
        if self.kind == "category" and (level := value if value in self.levels else label_of(value)) in self.levels:
            return self._codes_by_text[level_text(level)]
        if self.kind == "category" and value == self.typical == UNLISTED:
            return -1.0
        if self.kind == "date" and (moment := to_moment(value)):
            return days(moment)
        if self.kind in ("number", "boolean") and not isinstance(value, str):
            return float(value)
        raise ValueError(f"{value!r} is not a value of the {self.kind} column {self.name!r}")

    def codes(self, values: Sequence[Value]) -> list[float]:
        """Return the `code` of each of many values, in time that is linear in the number of levels."""
        places = self._codes_by_text
        return [places[text] if (text := level_text(value)) in places else self.code(value) for value in values]

    @cached_property
    def _codes_by_text(self) -> dict[str, float]:
        return {level_text(level): float(place) for place, level in enumerate(self.levels)}


def with_levels_of(column: Column, cells: pd.Series) -> Column:
    """Return the column with the new categories in `cells` added after its own levels, which keep their codes."""
    unknown = cells[column.read(cells) < 0]
    return replace(column, levels=(*column.levels, *_levels(distinct(unknown)[1])))


def infer_column(cells: pd.Series, weight: np.ndarray) -> tuple[Column, np.ndarray]:
    """Return the `Column` that describes these cells, and the (N,) cells coded as numbers.

    The sample weights `weight` decide the column's typical value.
    """
    column = _describe(cells)
    coded = column.read(cells, _ADVICE)
    if np.isnan(coded).all():
        return column, coded
    return replace(column, typical=column.decode(typical_code(coded, weight, column.categorical))), coded


def typical_code(coded: np.ndarray, weight: np.ndarray, is_categorical: bool = False) -> float:
    """Return the weighted median of the coded cells that are not NaN or, if `is_categorical`, their weighted mode."""
    present = ~np.isnan(coded)
    if not (is_categorical or np.ptp(weight)):
        return np.quantile(coded[present], 0.5, method="lower")
    values, places = np.unique(coded[present], return_inverse=True)
    mass = np.bincount(places, weight[present])
    # The allowance keeps a tie from turning on the scale of the weights.
    return values[mass.argmax() if is_categorical else np.searchsorted(mass.cumsum(), mass.sum() * (0.5 - 1e-12))]


def conversion(column: Column, cells: pd.Series) -> str | None:
    """Return a remark on how the cells were read, or None if they were read as their owner would expect."""
    held, spelling = pd.api.types.infer_dtype(cells), column.spelling or Spelling("number")
    if held == "timedelta64":
        return "a duration is read as seconds"
    if column.kind == "category" and held != "categorical" and any(map(str.isdigit, str(column.levels))):
        labels = as_text(list(column.levels)).dropna()
        others = labels[spelling.read(labels).isna()]
        if 0 < len(others) < len(labels) / 2:
            # A model keeps its notices, so this one quotes no cell.
            return "read as categories, as some cells are not numbers. For numbers, correct or empty those cells"
    if held == "string" and column.kind == "number":
        marks = ", with a decimal comma" * (spelling.decimal == ",")
        for symbol, factor in map(unit_factor, spelling.units):
            marks += f", without {symbol!r}" if factor == 1 else f", with {symbol!r} as {factor:,.0f}"
        return f"text is read as numbers{marks}. If they are codes, mark the column as a category"
    return f"text is read as dates, in the order {spelling.order}" if held == "string" and spelling.order else None


def _describe(cells: pd.Series) -> Column:
    """Return the `Column` with the name, the kind and the levels of these cells, but without its typical value."""
    name = str(cells.name)
    if cells.dtype.kind == "b":
        return Column(name, "boolean")
    if cells.dtype.kind in "iufm":
        return Column(name, "number", duration=cells.dtype.kind == "m")
    if cells.dtype.kind == "M":
        return Column(name, "date", zoned=pd.DatetimeIndex(cells).tz is not None)
    places, values = distinct(cells)
    if not isinstance(cells.dtype, pd.CategoricalDtype) and (column := _disguised(cells, places, values)):
        return column
    return Column(name, "category", _levels(values))


def _levels(values: list[Any]) -> tuple[Value, ...]:
    """Return the distinct labels of the values, sorted by their text. Blank values are left out."""
    levels = {level_text(label): label for label in map(label_of, values) if label != ""}
    return tuple(levels[text] for text in sorted(levels))


def _disguised(cells: pd.Series, places: np.ndarray, values: list[Any]) -> Column | None:
    """Return a `Column` of Booleans, numbers or dates if the text or objects in `cells` spell those, or else None.

    `places` and `values` are from `distinct`. Numbers whose decimal mark is ambiguous raise a ValueError.
    """
    name = str(cells.name)
    if pd.api.types.infer_dtype(values) in ("date", "datetime"):
        return Column(name, "date", zoned=are_zoned(as_text(values)))
    best = judge(as_text(values, markers=False).take(places[places >= 0]), Hints()) or [Spelling("number")]
    kind = best[0].kind
    if kind in ("text", "boolean"):
        return None if kind == "text" else Column(name, "boolean")
    text = as_text(values)
    best, read, doubtful = fitting(text, best)
    if kind == "date" and (len(doubtful) or len(outside_century(read, text, FIRST_YEAR))):
        # There is no flag here to give the order of day and month, or the century.
        return None
    if len(doubtful) and not has_bare_points(doubtful, best):
        refuse(cells, np.isin(places, doubtful.index), _AMBIGUOUS)
    # What the training cells leave open is not guessed for later ones.
    spelling = best[0] if len(best) == 1 else replace(best[0], thousands=" '", order="")
    if kind == "number":
        return Column(name, kind, spelling=None if Spelling(kind).read(text).equals(read) else spelling)
    is_iso = all(map(to_moment, text[read.notna()]))
    return Column(name, "date", zoned=are_zoned(text), spelling=None if is_iso else spelling)


def refuse(cells: pd.Series, bad: np.ndarray, reason: str) -> None:
    """Raise a `ValueError` that names the first cell in the mask `bad` and gives the `reason`, if any cell is bad."""
    if not bad.any():
        return
    first, others = int(bad.argmax()), int(bad.sum()) - 1
    row, value = plain(cells.index[first]), plain(cells.iloc[first])
    more = f" (and {others:,} more)" if others else ""
    raise ValueError(f"column {cells.name!r}, row {row}{more} holds {value!r}, {reason}")


def refuse_huge(cells: pd.Series, values: np.ndarray) -> None:
    """Raise a `ValueError` that names the first of the `cells` whose value in an equation is too large to fit."""
    reason = f"but a fit takes numbers up to {LARGEST_VALUE:g}: correct the cell, or use a larger unit for the column"
    refuse(cells, np.abs(values) > LARGEST_VALUE, reason)


def plain(cell: Any) -> Any:
    """Return a NumPy scalar as the Python value that it stands for, and any other cell as it is."""
    return cell.item() if isinstance(cell, np.number | np.bool_ | np.str_) else cell


def distinct(cells: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Return each cell's index among the distinct values (-1 if it is missing), and the list of those values."""
    try:
        places, values = pd.factorize(cells)
    except TypeError:
        row, cell = next(pair for pair in cells.items() if not pd.api.types.is_hashable(pair[1]))
        reason = "but each cell of the argument must be a string, a number, a Boolean or a date"
        raise TypeError(f"column {cells.name!r}, row {row} holds {cell!r}, {reason}") from None
    # `tolist` would widen a float32, whose 0.2 then prints as 0.20000000298023224.
    held = np.asarray(values)
    return places, list(held) if held.dtype in (np.float16, np.float32) else values.tolist()


def label_of(cell: Any) -> Value:
    """Return a cell's category, as a value that JSON and SQL can hold. A blank cell gives empty text.

    Text is trimmed and its Unicode normalised, and a float is the number that it prints as, whatever its precision.
    """
    cell = float(str(cell)) if isinstance(cell, np.floating) else plain(cell)
    if isinstance(cell, float) and math.isfinite(cell):
        return int(cell) if cell.is_integer() else cell
    return cell if isinstance(cell, bool | int) else tidy(str(cell))


def label_text(cell: Any) -> str:
    """Return the text by which a cell's category is matched with others."""
    return level_text(label_of(cell))


def as_text(values: list[Any], markers: bool = True) -> pd.Series:
    """Return values as trimmed text. A blank is missing, and with `markers` so is a word such as "n/a"."""
    return trimmed(pd.Series([str(value) for value in values], dtype=TEXT), markers=markers)


def read_numbers(cells: pd.Series, advice: str = "", spelling: Spelling | None = None) -> np.ndarray:
    """Return the cells as float64, with NaN in missing ones. Text is read by the `spelling`, and a duration as seconds.

    A cell that is not a number raises a `ValueError` that ends in the `advice`. An infinite or huge one raises too.
    """

    def numbers(values: list[Any], text: pd.Series) -> list[float]:
        spelled = (spelling or Spelling("number")).read(text).tolist()
        return [float(cell) if isinstance(cell, _NUMBERS) else read for cell, read in zip(values, spelled, strict=True)]

    if cells.dtype.kind in "biuf":
        values = cells.to_numpy(np.float64, na_value=np.nan)
    elif cells.dtype.kind == "m":
        values = pd.TimedeltaIndex(cells).total_seconds().to_numpy(np.float64)
    else:
        values = _read_each(cells, numbers, f"which is not a number{advice}")
    # Squares of such numbers overflow.
    refuse(cells, np.abs(values) > 1e150, "which is infinite or too large to fit: replace it, or leave the cell empty")
    return values


def level_places(values: list[Any], levels: tuple[Value, ...]) -> list[float]:
    """Return the index in `levels` of each value: -1 if it has none, and NaN if it is blank.

    A value is matched first as it is written, since a loaded model's levels may be padded, and then by `label_of`. The
    text 3.0 matches the level 3, and a float matches its float32.
    """
    known = {level_text(level): float(place) for place, level in enumerate(levels)}
    for place, level in enumerate(levels):
        for text in _other_texts(level):
            known.setdefault(text, float(place))

    def place_of(value: Any) -> float:
        if (text := level_text(value)) in known:
            return known[text]
        if not (text := label_text(value)):
            return math.nan
        return known.get(text, known.get(_WHOLE.sub(r"\1", text), -1.0))

    return list(map(place_of, values))


def _other_texts(level: Value) -> list[str]:
    """Return other spellings of a level: text without its padding, or a float at the precision of a float32."""
    if isinstance(level, str) and _LONG_DECIMAL.fullmatch(level):
        level = float(level)
    if isinstance(level, str):
        return [tidy(level)] if level.strip() else []
    if not isinstance(level, float) or abs(level) > 1e38:
        return []
    short, wide = float(str(np.float32(level))), float(np.float32(level))
    return [str(short), str(wide)] if level in (short, wide) else []


def _read_dates(cells: pd.Series, zoned: bool, advice: str = "", spelling: Spelling | None = None) -> np.ndarray:
    """Return the cells as days since 1970, to the microsecond, with NaN in missing ones.

    Every cell must have a time zone if `zoned` is true, and none may otherwise. Text is read by the `spelling`. A cell
    that is no such date raises a ValueError that ends in the `advice`.
    """
    if cells.dtype.kind == "M" and ((times := pd.DatetimeIndex(cells)).tz is not None) == zoned:
        return np.where(times.isna(), np.nan, times.as_unit("us").asi8 / MICROSECONDS_A_DAY)

    def day(values: list[Any], text: pd.Series) -> list[float]:
        # Python's own dates reach further than those of pandas 2.
        own = [to_moment(value) for value in values]
        text = text.where(has_zone(text) == zoned).mask([moment is not None for moment in own])
        spelled = (spelling or Spelling("date")).read(text).dt.tz_localize(UTC if zoned else None)
        moments = [moment or other for moment, other in zip(own, spelled, strict=True)]
        return [days(each) if each is not pd.NaT and bool(each.tzinfo) == zoned else math.nan for each in moments]

    form = "with a time zone, such as 2024-03-31 12:00+01:00" if zoned else "without a time zone, such as 2024-03-31"
    return _read_each(cells, day, f"which is not a date {form}{advice}")


def _read_each(cells: pd.Series, read: Callable[[list[Any], pd.Series], Any], reason: str) -> np.ndarray:
    """Return the cells as numbers, by calling `read` on the distinct values and their trimmed text.

    A missing cell gives NaN. Any other cell for which `read` gives NaN raises a ValueError with the `reason`.
    """
    places, values = distinct(cells)
    text = as_text(values)
    # Missing cells have the place -1, and so take the last entry.
    results = np.append(np.array(read(values, text) if values else [], np.float64), np.nan)
    refuse(cells, (np.isnan(results) & np.append(text.notna(), False))[places], reason)
    return results[places]
