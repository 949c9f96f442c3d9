"""Decide what kind of cells a column holds, and turn its text into values of that kind."""

import re
import shlex
import warnings
from dataclasses import replace
from typing import Literal, NoReturn

import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from torch_clr.notices import FitWarning
from torch_clr.tabular.reading.formats import TEXT
from torch_clr.tabular.reading.layout import tidy
from torch_clr.tabular.reading.options import ReadOptions

Kind = Literal["number", "date", "boolean", "text"]

# These mark a missing cell in any column but a text one, where each may be a category.
_MARKERS = ("na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none")
_BOOLEANS = {"true": True, "false": False}
_SPACES = " \u00a0\u202f\u2009"
_CURRENCY = "[$€£¥₹₩₽]"
_DIGITS = rf"[-+−]?[.,]?\d[\d.,'’{_SPACES}]*(?:[eE][-+]?\d+)?"
_LIKE_NUMBER = rf"[-+−(']?(?:{_CURRENCY}[{_SPACES}]?)?{_DIGITS}(?:{_CURRENCY}|%)?[-)]?"
_WITH_UNIT = rf"^(?:([A-Z]{{3}})[{_SPACES}]{_DIGITS}|{_DIGITS}([^\d\s.,]\D{{0,5}}))$"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_ISO_DATE = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
_OTHER_DATE = rf"\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}}"
_LIKE_DATE = rf"(?:{_ISO_DATE}|{_OTHER_DATE})(?:[T, ].*)?"
_FEW_CATEGORIES = 20


def infer_kind(cells: pd.Series, options: ReadOptions) -> Kind | None:
    """The kind that most of a column's distinct cells look like, or None if all are missing.

    Looking alike is enough: the cells that then fail to parse are reported, and do not become categories.
    """
    if stored := _stored_kind(cells):
        return stored
    seen = _without_markers(_trimmed(cells, options)).dropna().drop_duplicates()
    if seen.empty:
        return None
    if seen.str.lower().isin(_BOOLEANS).mean() > 0.5:
        return "boolean"
    if _mostly(seen, _LIKE_DATE) or (options.date_format and _dates(seen, options.date_format).notna().mean() > 0.5):
        return "date"
    codes = seen[seen.str.fullmatch(r"0\d+")]
    if len(codes) and seen.str.isdigit().all():
        notice = f"column {cells.name!r} is read as text, as {codes.iloc[0]!r} has a leading zero"
        warnings.warn(f"{notice}; {_flag('number', cells.name)} reads it as numbers", FitWarning, stacklevel=2)
        return "text"
    bare = _without_units(seen, options)
    if _mostly(bare, _LIKE_NUMBER) or (len(bare) > _FEW_CATEGORIES and _shared_unit(bare)):
        return "number"
    _warn_of_spellings(seen)
    return "text"


def parse(cells: pd.Series, kind: Kind, options: ReadOptions, may_be_text: bool) -> pd.Series:
    """The column as float64, datetime64, nullable Booleans or strings. A cell that is none of these is an error."""
    stored = _stored_kind(cells)
    if kind == "text":
        text = _trimmed(cells, options)
        return text.map({cell: tidy(cell) for cell in text.dropna().unique()}).astype(TEXT)
    if kind == stored == "date":
        return pd.to_datetime(cells.astype(pd.ArrowDtype(pa.timestamp("us")))).astype("datetime64[us]")
    if kind == "number" and stored in ("number", "boolean"):
        values = cells.astype("float64")
    else:
        text = _without_markers(_trimmed(cells, options))
        values = _values(text, kind, options)
        failed = text[values.isna() & text.notna()]
        if len(failed):
            _refuse(failed, text, kind, options, may_be_text)
    if kind == "number" and options.missing:
        # The marker -999 also stands for -999.0.
        return values.mask(values.isin(_numbers(pd.Series(options.missing, dtype=TEXT), options)))
    return values


def refuse_ambiguous_points(columns: list[pd.Series]) -> None:
    """Refuse number columns in which every point could as well separate thousands, as in 1.234."""
    pointed = [cells[cells.str.contains(".", regex=False)].str.strip() for cells in columns]
    pointed = [cells for cells in pointed if len(cells)]
    if pointed and all(cells.str.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}").all() for cells in pointed):
        raise ValueError(f"{_place(pointed[0])} is ambiguous: pass --decimal '.' or --thousands '.'")


def _stored_kind(cells: pd.Series) -> Kind | None:
    """The kind of a typed Parquet column, or None for strings."""
    stored = getattr(cells.dtype, "pyarrow_dtype", pa.string())
    if pa.types.is_integer(stored) or pa.types.is_floating(stored) or pa.types.is_decimal(stored):
        return "number"
    if pa.types.is_timestamp(stored) or pa.types.is_date(stored):
        return "date"
    if pa.types.is_boolean(stored):
        return "boolean"
    return None if pa.types.is_string(stored) or pa.types.is_large_string(stored) else "text"


def _trimmed(cells: pd.Series, options: ReadOptions) -> pd.Series:
    text = cells.astype(TEXT).str.strip()
    return text.mask(text.isin(["", *options.missing]))


def _without_markers(text: pd.Series) -> pd.Series:
    return text.mask(text.str.lower().isin(_MARKERS))


def _without_units(text: pd.Series, options: ReadOptions) -> pd.Series:
    for unit in options.unit:
        text = text.str.replace(rf"^([-+]?){re.escape(unit)}|{re.escape(unit)}$", r"\1", regex=True).str.strip()
    return text


def _mostly(text: pd.Series, pattern: str) -> bool:
    return bool(text.str.fullmatch(pattern).mean() > 0.5)


def _shared_unit(text: pd.Series) -> str | None:
    """The word that stands beside most of the numbers, as in '12 kg' or 'USD 12'."""
    found = text.iloc[:200].str.extract(_WITH_UNIT)
    counts = found[0].fillna(found[1]).value_counts()
    return str(counts.index[0]) if len(counts) and counts.iloc[0] > len(found) / 2 else None


def _warn_of_spellings(distinct: pd.Series) -> None:
    spellings = distinct.map(tidy).drop_duplicates()
    plain = spellings.str.normalize("NFKC").str.lower().str.rstrip(".")
    if plain.duplicated().any():
        first, second = spellings[plain == plain[plain.duplicated()].iloc[0]].iloc[:2]
        notice = f"column {distinct.name!r} has both {first!r} and {second!r}, which count as different categories"
        warnings.warn(notice, FitWarning, stacklevel=2)


def _values(text: pd.Series, kind: Kind, options: ReadOptions) -> pd.Series:
    if kind == "number":
        return _numbers(text, options)
    if kind == "boolean":
        return text.str.lower().map(_BOOLEANS | {"1": True, "0": False, "1.0": True, "0.0": False}).astype("boolean")
    return _dates(text, options.date_format).fillna(_dates(text.where(text.str.match(_ISO_DATE)), ("ISO8601",)))


def _numbers(text: pd.Series, options: ReadOptions) -> pd.Series:
    """NaN where a cell is no number. Separators must stand where thousands do, so that 1,5 never becomes 15."""
    text = _without_units(text, options).str.replace("−", "-", regex=False)
    point, whole = re.escape(options.point), r"\d+"
    if options.thousands:
        mark = {" ": f"[{_SPACES}]", "'": "['’]"}.get(options.thousands, re.escape(options.thousands))
        whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{mark}\d{{2,3}})*{mark}\d{{3}})"
    text = text.where(text.str.fullmatch(rf"[-+]?(?:{whole}(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?"))
    if options.thousands:
        text = text.str.replace(mark, "", regex=True)
    if options.point != ".":
        text = text.str.replace(options.point, ".", regex=False)
    # Arrow's parser gives the nearest float, and pandas' own may miss it by one bit.
    return text.astype(pd.ArrowDtype(pa.float64())).astype("float64")


def _dates(text: pd.Series, patterns: tuple[str, ...]) -> pd.Series:
    """NaT where no pattern fits. A time with an offset becomes UTC."""
    dates = pd.Series(pd.NaT, index=text.index, name=text.name, dtype="datetime64[us]")
    for pattern in patterns:
        parsed = pd.to_datetime(text, format=pattern, errors="coerce", utc=True)
        dates = dates.fillna(parsed.dt.tz_localize(None).astype("datetime64[us]"))
    return dates


def _refuse(failed: pd.Series, text: pd.Series, kind: Kind, options: ReadOptions, may_be_text: bool) -> NoReturn:
    flags = _number_flags(failed, text, options) if kind == "number" else _date_flags(failed) if kind == "date" else []
    if flags:
        advice = f"pass {' or '.join(flags)}"
    else:
        advice = f"correct it, or pass {_flag('missing', failed.iloc[0][:40])} if it marks a missing cell"
        if options.skip_footer is None and failed.index[0] == text.index[-1]:
            advice += ", or --skip-footer 1 if the row is a total or a note"
    if may_be_text:
        advice += f" (if the column holds categories, pass {_flag('text', failed.name)})"
    expected = {"number": "a number", "boolean": "true or false", "date": "a date in a known format"}[kind]
    raise ValueError(f"{_place(failed)} is not {expected}: {advice}")


def _number_flags(failed: pd.Series, text: pd.Series, options: ReadOptions) -> list[str]:
    """The flags under which the first failed cell is a number, and the fewest of the column's cells fail."""
    symbol = re.search(f"{_CURRENCY}|%", failed.iloc[0])
    unit = symbol.group() if symbol else _shared_unit(text.dropna())
    if unit and unit not in options.unit:
        return [_flag("unit", unit)]
    failures: dict[str, list[tuple[int, int, str]]] = {}
    for decimal, thousands in [(",", None), (".", None), (".", ","), (",", "."), (".", " "), (",", " "), (".", "'")]:
        values = _numbers(text, replace(options, decimal=decimal, thousands=thousands))
        if pd.notna(values[failed.index[0]]):
            flags = _flag("decimal", decimal) + (f" {_flag('thousands', thousands)}" if thousands else "")
            failures.setdefault(decimal, []).append((values.isna().sum(), len(flags), flags))
    best = [min(found) for found in failures.values()]
    return [flags for count, _, flags in best if count == min(best)[0]]


def _date_flags(failed: pd.Series) -> list[str]:
    """The formats that fit most of the failed cells: two, if the day and the month could be either way round."""
    cell = failed.iloc[0]
    if not re.fullmatch(_OTHER_DATE + ".*", cell):
        return []
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(cell, dayfirst=dayfirst) for dayfirst in (True, False)} - {None}
    if mark := re.fullmatch(r"\d\d?(\D)\d\d?\D\d\d", cell):
        guesses = {mark[1].join(order) for order in (("%d", "%m", "%y"), ("%m", "%d", "%y"))}
    fits = {pattern: _dates(failed, (pattern,)).notna().sum() for pattern in sorted(map(str, guesses))}
    best = [_flag("date-format", pattern) for pattern, count in fits.items() if count == max(fits.values())]
    return best or ["--date-format with a pattern such as '%d-%b-%y'"]


def _place(cells: pd.Series) -> str:
    return f"column {cells.name!r}, row {cells.index[0]}: {cells.iloc[0][:40]!r}"


def _flag(name: str, value: object) -> str:
    """A flag as it is typed in a shell."""
    text = str(value)
    return f"--{name}{'=' if text.startswith('-') else ' '}{repr(text) if text in '.,' else shlex.quote(text)}"
