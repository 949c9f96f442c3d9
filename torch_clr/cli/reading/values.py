"""Decide what kind of cells a column holds, and turn its text into values of that kind."""

import warnings
from typing import Literal

import pandas as pd
import pyarrow as pa

from torch_clr.cli.reading import advice, spelling
from torch_clr.cli.reading.formats import TEXT
from torch_clr.cli.reading.layout import tidy
from torch_clr.cli.reading.options import ReadOptions
from torch_clr.support.notices import FitWarning

Kind = Literal["number", "date", "boolean", "text"]

_FEW_CATEGORIES = 20
_NUMBER_TYPES = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_duration)


def infer_kind(cells: pd.Series, options: ReadOptions) -> Kind | None:
    """The kind that most of a column's distinct cells look like, or None if all are missing.

    Looking alike is enough: the cells that then fail to parse are reported, and do not become categories.
    """
    if stored := _stored_kind(cells):
        return stored
    seen = spelling.without_markers(spelling.trimmed(cells, options)).dropna().drop_duplicates()
    if seen.empty:
        return None
    if seen.str.lower().isin(["true", "false"]).mean() > 0.5:
        return "boolean"
    if _mostly(seen, spelling.LIKE_DATE) or (
        options.date_format and spelling.dates(seen, options.date_format).notna().mean() > 0.5
    ):
        return "date"
    codes = seen[seen.str.fullmatch(r"0\d+")]
    if len(codes) and seen.str.isdigit().all():
        notice = f"column {cells.name!r} is read as text, as {codes.iloc[0]!r} has a leading zero"
        warnings.warn(f"{notice}; {advice.flag('number', cells.name)} reads it as numbers", FitWarning, stacklevel=2)
        return "text"
    bare = spelling.without_units(seen, options)
    if _mostly(bare, spelling.LIKE_NUMBER) or (len(bare) > _FEW_CATEGORIES and spelling.shared_unit(bare)):
        return "number"
    _warn_of_spellings(seen)
    return "text"


def parse(cells: pd.Series, kind: Kind, options: ReadOptions, may_be_text: bool) -> pd.Series:
    """The column as float64, datetime64, nullable Booleans or strings. A cell that is none of these is an error."""
    stored = _stored_kind(cells)
    if kind == "text":
        text = spelling.trimmed(cells, options)
        places, distinct = text.factorize()
        tidied = pd.array(list(map(tidy, distinct.tolist())), dtype=TEXT)
        return pd.Series(tidied.take(places, allow_fill=True), cells.index)
    if kind == stored == "date":
        # The unsafe cast drops nanoseconds, where the safe one refuses them.
        moments = pa.array(cells).cast(pa.timestamp("us"), safe=False)
        return pd.Series(moments.to_numpy(zero_copy_only=False), cells.index)
    if kind == stored == "number" and cells.dtype.kind == "m":
        values = pd.Series(pd.TimedeltaIndex(cells).total_seconds(), cells.index)
    elif kind == "number" and stored in ("number", "boolean"):
        values = cells.astype("float64")
    elif kind == "number" and (plain := spelling.plain_numbers(cells, options)) is not None:
        values = plain
    else:
        text = spelling.without_markers(spelling.trimmed(cells, options))
        values = _values(text, kind, options)
        failed = text[values.isna() & text.notna()]
        if len(failed):
            advice.refuse(failed, text, kind, options, may_be_text)
    if kind == "number" and options.missing:
        # The marker -999 also stands for -999.0.
        return values.mask(values.isin(spelling.numbers(pd.Series(options.missing, dtype=TEXT), options)))
    return values


def _stored_kind(cells: pd.Series) -> Kind | None:
    """The kind of a typed Parquet column, or None for strings."""
    stored = getattr(cells.dtype, "pyarrow_dtype", pa.string())
    if any(is_type(stored) for is_type in _NUMBER_TYPES):
        return "number"
    if pa.types.is_timestamp(stored) or pa.types.is_date(stored):
        return "date"
    if pa.types.is_boolean(stored):
        return "boolean"
    return None if pa.types.is_string(stored) or pa.types.is_large_string(stored) else "text"


def _mostly(text: pd.Series, pattern: str) -> bool:
    return bool(text.str.fullmatch(pattern).mean() > 0.5)


def _warn_of_spellings(distinct: pd.Series) -> None:
    spellings = distinct.map(tidy).drop_duplicates()
    plain = spellings.str.normalize("NFKC").str.lower().str.rstrip(".")
    if plain.duplicated().any():
        first, second = spellings[plain == plain[plain.duplicated()].iloc[0]].iloc[:2]
        notice = f"column {distinct.name!r} has both {first!r} and {second!r}, which count as different categories"
        warnings.warn(notice, FitWarning, stacklevel=2)


def _values(text: pd.Series, kind: Kind, options: ReadOptions) -> pd.Series:
    if kind == "number":
        return spelling.numbers(text, options)
    if kind == "boolean":
        true, false = (text.str.lower().isin(words) for words in (["true", "1", "1.0"], ["false", "0", "0.0"]))
        return true.astype("boolean").where(true | false)
    return spelling.dates(text, options.date_format).fillna(
        spelling.dates(text.where(text.str.match(spelling.ISO_DATE)), ("ISO8601",))
    )
