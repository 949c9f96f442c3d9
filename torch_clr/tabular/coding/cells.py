"""Read the cells of one column as numbers. A missing cell is NaN, and any other that won't do is an error."""

import math
import re
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd

Value = bool | int | float | str

MICROSECONDS_A_DAY = 86_400_000_000
_EPOCH = datetime(1970, 1, 1)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")
_TRUTHS = {"true": 1.0, "false": 0.0, "1": 1.0, "0": 0.0}


def refuse(cells: pd.Series, bad: np.ndarray, reason: str) -> None:
    """Raise for the first of the cells that are `bad`, if any is."""
    if not bad.any():
        return
    first, others = int(bad.argmax()), int(bad.sum()) - 1
    row, value = plain(cells.index[first]), plain(cells.iloc[first])
    more = f" (and {others:,} more)" if others else ""
    raise ValueError(f"column {cells.name!r}, row {row}{more} holds {value!r}, {reason}")


def plain(cell: Any) -> Any:
    """A NumPy number as the Python one."""
    return cell.item() if isinstance(cell, np.number | np.bool_ | np.str_) else cell


def distinct(cells: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Each cell's place among the distinct values, or -1 if it is missing; and those values."""
    try:
        places, values = pd.factorize(cells)
    except TypeError:
        row, cell = next(pair for pair in cells.items() if not pd.api.types.is_hashable(pair[1]))
        raise TypeError(
            f"column {cells.name!r}, row {row} holds {cell!r}, but each cell of the argument must be "
            "a string, a number, a Boolean or a date"
        ) from None
    return places, values.tolist()


def to_number(cell: Any) -> float | None:
    """The number that a cell spells, NaN if it is blank, or None."""
    if isinstance(cell, str) and (not cell.strip() or "_" in cell):
        # Python would read the code 2024_01 as a number.
        return None if "_" in cell else math.nan
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return None


def to_moment(cell: Any) -> datetime | None:
    """The time that a cell holds, or spells in ISO 8601; or None."""
    if isinstance(cell, np.datetime64):
        cell = cell.astype("datetime64[us]").item()
    text = cell.isoformat() if isinstance(cell, date) else str(cell).strip()
    try:
        return datetime.fromisoformat(text) if _ISO_DATE.fullmatch(text) else None
    except ValueError:
        return None


def days(moment: datetime) -> float:
    """Days since 1970, in UTC if the time has a zone."""
    origin = _EPOCH if moment.tzinfo is None else _EPOCH.replace(tzinfo=UTC)
    return float((moment - origin) // timedelta(microseconds=1)) / MICROSECONDS_A_DAY


def iso_text(day: float, zoned: bool) -> str:
    """The inverse of `days`."""
    moment = _EPOCH + timedelta(days=day)
    return f"{moment}+00:00" if zoned else str(moment).removesuffix(" 00:00:00")


def level_text(cell: Any) -> str:
    """What identifies a category. The code 3 stays the same when a blank cell turns its column into floats."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def read_numbers(cells: pd.Series, advice: str = "") -> np.ndarray:
    if cells.dtype.kind in "biuf":
        values = cells.to_numpy(np.float64, na_value=np.nan)
    elif cells.dtype.kind == "m":
        values = pd.TimedeltaIndex(cells).total_seconds().to_numpy(np.float64)
    else:
        values = _read_each(cells, to_number, f"which is not a number{advice}")
    # Squares of such numbers overflow.
    refuse(cells, np.abs(values) > 1e150, "which is infinite or too large to fit: replace it, or leave the cell empty")
    return values


def read_booleans(cells: pd.Series) -> np.ndarray:
    def truth(cell: Any) -> float | None:
        return _TRUTHS.get(level_text(cell).strip().lower()) if str(cell).strip() else math.nan

    return _read_each(cells, truth, "which is neither true nor false")


def read_levels(cells: pd.Series, levels: tuple[Value, ...]) -> np.ndarray:
    """The place of each cell in `levels`, or -1."""
    places = {level_text(level): float(place) for place, level in enumerate(levels)}
    return _read_each(cells, lambda cell: places.get(level_text(cell), -1.0))


def read_dates(cells: pd.Series, zoned: bool, advice: str = "") -> np.ndarray:
    """Days since 1970, to the microsecond. Times with and without a zone can't be compared, so they must not mix."""
    if cells.dtype.kind == "M":
        moments = pd.DatetimeIndex(cells)
        if (moments.tz is not None) == zoned:
            ticks = moments.as_unit("us").asi8
            return np.where(moments.isna(), np.nan, ticks / MICROSECONDS_A_DAY)

    def day(cell: Any) -> float | None:
        if not str(cell).strip():
            return math.nan
        moment = to_moment(cell)
        return days(moment) if moment is not None and (moment.tzinfo is not None) == zoned else None

    form = "with a time zone, such as 2024-03-31 12:00+01:00" if zoned else "without a time zone, such as 2024-03-31"
    return _read_each(cells, day, f"which is not a date {form}{advice}")


def _read_each(cells: pd.Series, read: Callable[[Any], float | None], reason: str = "") -> np.ndarray:
    """Apply `read` once to each distinct value."""
    places, values = distinct(cells)
    # Missing cells have the place -1, and so take the last entry.
    results = [*map(read, values), math.nan]
    refuse(cells, np.array([result is None for result in results])[places], reason)
    return np.array(results, np.float64)[places]
