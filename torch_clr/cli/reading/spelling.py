"""How numbers and dates are spelled in cells."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa

from torch_clr.cli.reading.formats import TEXT
from torch_clr.cli.reading.options import ReadOptions

# These mark a missing cell in any column but a text one, where each may be a category.
_MARKERS = ("na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none")
_SPACES = " \u00a0\u202f\u2009"
CURRENCY = "[$€£¥₹₩₽]"
_DIGITS = rf"[-+−]?[.,]?\d[\d.,'’{_SPACES}]*(?:[eE][-+]?\d+)?"
LIKE_NUMBER = rf"[-+−(']?(?:{CURRENCY}[{_SPACES}]?)?{_DIGITS}(?:{CURRENCY}|%)?[-)]?"
_WITH_UNIT = rf"^(?:([A-Z]{{3}})[{_SPACES}]{_DIGITS}|{_DIGITS}([^\d\s.,]\D{{0,5}}))$"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
ISO_DATE = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
OTHER_DATE = rf"\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}}"
LIKE_DATE = rf"(?:{ISO_DATE}|{OTHER_DATE})(?:[T, ].*)?"


def trimmed(cells: pd.Series, options: ReadOptions) -> pd.Series:
    text = cells.astype(TEXT).str.strip()
    return text.mask(text.isin(["", *options.missing]))


def without_markers(text: pd.Series) -> pd.Series:
    return text.mask(text.str.lower().isin(_MARKERS))


def without_units(text: pd.Series, options: ReadOptions) -> pd.Series:
    for unit in options.unit:
        text = text.str.replace(rf"^([-+]?){re.escape(unit)}|{re.escape(unit)}$", r"\1", regex=True).str.strip()
    return text


def shared_unit(text: pd.Series) -> str | None:
    """The word that stands beside most of the numbers, as in '12 kg' or 'USD 12'."""
    found = text.iloc[:200].str.extract(_WITH_UNIT)
    counts = found[0].fillna(found[1]).value_counts()
    return str(counts.index[0]) if len(counts) and counts.iloc[0] > len(found) / 2 else None


def plain_numbers(cells: pd.Series, options: ReadOptions) -> pd.Series | None:
    """A short cut, ten times faster than `numbers`, for the usual column in which each cell is a bare number."""
    try:
        values = _floats(cells) if options.point == "." else None
    except ValueError:
        return None
    return values if values is not None and np.isfinite(values).all() else None


def numbers(text: pd.Series, options: ReadOptions) -> pd.Series:
    """NaN where a cell is no number. Separators must stand where thousands do, so that 1,5 never becomes 15."""
    text = without_units(text, options).str.replace("−", "-", regex=False)
    point, whole = re.escape(options.point), r"[0-9]+"
    if options.thousands:
        mark = {" ": f"[{_SPACES}]", "'": "['’]"}.get(options.thousands, re.escape(options.thousands))
        whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{mark}[0-9]{{2,3}})*{mark}[0-9]{{3}})"
    text = text.where(text.str.fullmatch(rf"[-+]?(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?"))
    if options.thousands:
        text = text.str.replace(mark, "", regex=True)
    if options.point != ".":
        text = text.str.replace(options.point, ".", regex=False)
    return _floats(text)


def dates(text: pd.Series, patterns: tuple[str, ...]) -> pd.Series:
    """NaT where no pattern fits. A time with an offset becomes UTC."""
    found = pd.Series(pd.NaT, index=text.index, name=text.name, dtype="datetime64[us]")
    for pattern in patterns:
        try:
            parsed = pd.to_datetime(text, format=pattern, errors="coerce", utc=True)
        except re.error:
            raise ValueError(f"--date-format {pattern} has a field twice: %m is the month, and %M the minute") from None
        found = found.fillna(parsed.dt.tz_localize(None).astype("datetime64[us]"))
    return found


def _floats(text: pd.Series) -> pd.Series:
    # Arrow's parser gives the nearest float, and pandas' own may miss it by one bit.
    return text.astype(pd.ArrowDtype(pa.float64())).astype("float64")
