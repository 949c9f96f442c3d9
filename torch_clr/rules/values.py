"""Dates as numbers and as text, and what tells one category from another."""

import re
import unicodedata
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np

Value = bool | int | float | str
EPOCH = datetime(1970, 1, 1)
MICROSECONDS_A_DAY = 86_400_000_000
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")


def to_moment(cell: Any) -> datetime | None:
    """Return the time that a cell holds, or spells in ISO 8601; or None."""
    if isinstance(cell, np.datetime64):
        cell = cell.astype("datetime64[us]").item()
    text = cell.isoformat() if isinstance(cell, date) else str(cell).strip()
    try:
        return datetime.fromisoformat(text) if _ISO_DATE.fullmatch(text) else None
    except ValueError:
        return None


def days(moment: datetime) -> float:
    """Return a time as days since 1970, in UTC if the time has a zone."""
    origin = EPOCH if moment.tzinfo is None else EPOCH.replace(tzinfo=UTC)
    return float((moment - origin) // timedelta(microseconds=1)) / MICROSECONDS_A_DAY


def iso_text(day: float, zoned: bool) -> str:
    """Return days since 1970 as ISO 8601 text."""
    try:
        moment = EPOCH + timedelta(days=day)
    except OverflowError:
        raise ValueError(f"a column in dates must hold days since 1970, in the years 1 to 9999, got {day!r}") from None
    return f"{moment}+00:00" if zoned else str(moment).removesuffix(" 00:00:00")


def level_text(cell: Any) -> str:
    """Return the text that identifies a category. 3.0 gives "3", since a blank cell turns a column into floats."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def tidy(text: str) -> str:
    """Return a name or a category without invisible differences: Unicode forms, no-break spaces and outer spaces."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()
