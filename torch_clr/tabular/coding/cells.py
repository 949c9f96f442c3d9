"""Read the cells of one column as numbers. A missing cell is NaN, and a cell of the wrong kind is an error."""

import math
import re
from collections.abc import Callable
from datetime import UTC
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from torch_clr.rules.values import MICROSECONDS_A_DAY, Value, days, level_text, tidy, to_moment
from torch_clr.tabular.coding.spelling import TEXT, TRUTHS, Spelling, has_zone, trimmed

_WHOLE = re.compile(r"^(-?\d+)\.0+$")
_LONG_DECIMAL = re.compile(r"-?[0-9]+\.[0-9]{10,}")
_NUMBERS = (float, np.floating, bool, np.bool_, Decimal, Fraction)


def refuse(cells: pd.Series, bad: np.ndarray, reason: str) -> None:
    """Raise a `ValueError` that names the first of the cells that are `bad`, if any is, with the `reason`."""
    if not bad.any():
        return
    first, others = int(bad.argmax()), int(bad.sum()) - 1
    row, value = plain(cells.index[first]), plain(cells.iloc[first])
    more = f" (and {others:,} more)" if others else ""
    raise ValueError(f"column {cells.name!r}, row {row}{more} holds {value!r}, {reason}")


def plain(cell: Any) -> Any:
    """Return a NumPy scalar as the Python value that it stands for, and any other cell as it is."""
    return cell.item() if isinstance(cell, np.number | np.bool_ | np.str_) else cell


def distinct(cells: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Return each cell's place among the distinct values (-1 if it is missing), and the list of those values."""
    try:
        places, values = pd.factorize(cells)
    except TypeError:
        row, cell = next(pair for pair in cells.items() if not pd.api.types.is_hashable(pair[1]))
        raise TypeError(
            f"column {cells.name!r}, row {row} holds {cell!r}, but each cell of the argument must be "
            "a string, a number, a Boolean or a date"
        ) from None
    # `tolist` would widen a float32, whose 0.2 then prints as 0.20000000298023224.
    held = np.asarray(values)
    return places, list(held) if held.dtype in (np.float16, np.float32) else values.tolist()


def label_of(cell: Any) -> Value:
    """Return a cell's category, as a value that JSON and SQL can hold. A blank cell gives empty text.

    Text loses what no one can see, and a float is the number that it prints as, whatever its precision.
    """
    cell = float(str(cell)) if isinstance(cell, np.floating) else plain(cell)
    if isinstance(cell, float) and math.isfinite(cell):
        return int(cell) if cell.is_integer() else cell
    return cell if isinstance(cell, bool | int) else tidy(str(cell))


def as_text(values: list[Any], markers: bool = True) -> pd.Series:
    """Return values as trimmed text. A blank is missing, and with `markers` so is a word such as "n/a"."""
    return trimmed(pd.Series([str(value) for value in values], dtype=TEXT), markers=markers)


def read_numbers(cells: pd.Series, advice: str = "", spelling: Spelling | None = None) -> np.ndarray:
    """Return the cells as float64. A cell that is not a number raises a `ValueError` that ends in the `advice`."""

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


def read_booleans(cells: pd.Series) -> np.ndarray:
    """Return the cells as 1, 0 or NaN. A cell that is neither true nor false raises a `ValueError`."""
    if cells.dtype.kind == "b":
        return cells.to_numpy(np.float64, na_value=np.nan)
    return _read_each(cells, lambda _, text: text.str.lower().map(TRUTHS), "which is neither true nor false")


def read_levels(cells: pd.Series, levels: tuple[Value, ...]) -> np.ndarray:
    """Return the place of each cell in `levels`: -1 if it has none, and NaN if it is missing or blank."""
    places, values = distinct(cells)
    return np.array([*level_places(values, levels), math.nan])[places]


def level_places(values: list[Any], levels: tuple[Value, ...]) -> list[float]:
    """Return the place in `levels` of each value: -1 if it has none, and NaN if it is blank.

    A value takes the level that is written as it is, or else that of its label. The first rule is for loaded
    models, whose levels may be padded. The text 3.0 stands for the level 3, and a float for its float32.
    """
    known = {level_text(level): float(place) for place, level in enumerate(levels)}
    for place, level in enumerate(levels):
        for text in _other_texts(level):
            known.setdefault(text, float(place))

    def place_of(value: Any) -> float:
        if (text := level_text(value)) in known:
            return known[text]
        if not (text := level_text(label_of(value))):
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


def read_dates(cells: pd.Series, zoned: bool, advice: str = "", spelling: Spelling | None = None) -> np.ndarray:
    """Return the cells as days since 1970, to the microsecond. Times with and without a zone must not mix."""
    if cells.dtype.kind == "M":
        moments = pd.DatetimeIndex(cells)
        if (moments.tz is not None) == zoned:
            ticks = moments.as_unit("us").asi8
            return np.where(moments.isna(), np.nan, ticks / MICROSECONDS_A_DAY)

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
    """Return the cells as numbers, by calling `read` on the distinct values. A NaN from `read` is an error."""
    places, values = distinct(cells)
    text = as_text(values)
    # Missing cells have the place -1, and so take the last entry.
    results = np.append(np.array(read(values, text) if values else [], np.float64), np.nan)
    refuse(cells, (np.isnan(results) & np.append(text.notna(), False))[places], reason)
    return results[places]
