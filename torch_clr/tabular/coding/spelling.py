"""How text spells numbers, dates and truth values, and the one rule that gives a column of text its kind."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torch_clr.stored.pickles import stored_part

TextKind = Literal["number", "date", "boolean", "text"]

TEXT = pd.StringDtype("pyarrow")
FEW_VALUES = 20
# The characters that `str.strip` removes. They are no part of a name or a category at either of its ends.
BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001))))
# The suffixes that multiply a number, as `Spelling.units` holds them.
MAGNITUDES = {"k": "k=1000", "K": "K=1000", "M": "M=1000000", "B": "B=1000000000", "bn": "bn=1000000000"}
# These mark a missing cell in any column but one of text, where each may be a category.
MARKERS = ("na", "n/a", "<na>", "nan", "nat", "null", "none", "?", ".", "#n/a", "#div/0!", "#value!", "#ref!", "#num!")
TRUTHS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
# Each order of day, month and year, as a pattern that has it.
ORDERS = ("%d/%m/%Y", "%m/%d/%Y", "%y/%m/%d")
# Years of two digits are read as 1969 to 2068. Any that is not also in the century from this year on is in doubt.
FIRST_YEAR = 1940

_SPACES = " \u00a0\u202f\u2009"
_PLAIN_DIGITS = str.maketrans("−０１２３４５６７８９．", "-0123456789.")
_MARKS = {" ": _SPACES, "'": "'’"}
_CURRENCY = "[$€£¥₹₩₽]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD"
_UNIT = rf"^[-+−]?(?:({_CURRENCY})[{_SPACES}]?)?[-+−]?[.,]?\d[\d.,'’{_SPACES}]*([^\d\s.,][^\d]{{0,7}})?$"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_NAMED = rf"(?:[A-Za-z]{{3,9}},? )?(?:{_DAY}\.?[-/ ]?{_MONTH}[-/, ]*|{_MONTH}[-/ ]{_DAY}[-/, ]+)"
_TIME = r"(?:[T, ]+\d\d?(?::\d\d.*| ?[AaPp][Mm])?)?"
_DATE = rf"(?:\d{{4}}[-/.](?:\d\d?|{_MONTH})[-/.]\d\d?|{_NAMED}\d{{4}}){_TIME}|\d{{8}}T\d{{4}}.*"
_ZONE = r"\d:\d\d.*(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$|T\d+(?:Z|[-+]\d+)$"


@stored_part
@dataclass(frozen=True)
class Spelling:
    """One way to read a column of text.

    Attributes
    ----------
    decimal, thousands : str
        The decimal mark, and each of the marks that may stand between thousands.
    units : tuple of str
        Symbols that are dropped beside a number. One that is written as in `K=1000` also multiplies the number.
    patterns : tuple of str
        For `strptime`. A date that fits none must name its month, begin with its year, or be in the `order`.
    order : str
        One of `ORDERS`, or empty.
    """

    kind: TextKind
    decimal: str = "."
    thousands: str = ""
    units: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    order: str = ""

    @property
    def way(self) -> str:
        """The decimal mark of a spelling of numbers, or the order of day, month and year of one of dates."""
        return self.decimal if self.kind == "number" else self.order

    def read(self, text: pd.Series) -> pd.Series:
        """Return trimmed text as floats, times in UTC or Booleans, which are missing where a cell does not fit."""
        if self.kind == "boolean":
            return text.str.lower().map(TRUTHS).astype("boolean")
        if self.kind == "date":
            for zone in () if self.patterns else (None, "UTC"):
                if (times := _parsed(_arrow(text), pa.timestamp("us", zone))) is not None:
                    return pd.Series(times, text.index)
            places, distinct = text.factorize()
            return pd.Series(self._dates(pd.Series(distinct)).array.take(places, allow_fill=True), text.index)
        values = self._numbers(_arrow(text))
        return pd.Series(np.where(np.isfinite(values), values, np.nan), text.index, name=text.name)

    def _numbers(self, text: pa.Array) -> np.ndarray:
        """Return the text as floats.

        Arrow parses it, since pandas' own parser may miss the nearest float by one bit.
        """
        if self.decimal == "." or not pc.any(pc.match_substring(text, ".")).as_py():
            # The usual column, of bare numbers, is read ten times faster so.
            bare = text if self.decimal == "." else pc.replace_substring(text, self.decimal, ".")
            if (values := _parsed(bare, pa.float64())) is not None:
                return values
        if pc.any(pc.match_substring_regex(text, "[−０-９]")).as_py():
            text = pa.array([cell and cell.translate(_PLAIN_DIGITS) for cell in text.to_pylist()], text.type)
        factors = np.ones(len(text))
        for symbol, factor in sorted(map(unit_factor, self.units), key=lambda unit: len(unit[0]), reverse=True):
            beside = rf"^([-+]?){re.escape(symbol)}[{_SPACES}]*|[{_SPACES}]*{re.escape(symbol)}$"
            if factor != 1:
                factors[np.asarray(pc.match_substring_regex(text, beside).fill_null(False))] *= factor
            text = pc.replace_substring_regex(text, beside, r"\1")
        point, whole = re.escape(self.decimal), "[0-9]+"
        mark = f"[{''.join(_MARKS.get(mark, mark) for mark in self.thousands)}]"
        if self.thousands:
            # A mark must stand where thousands do, so that 1,5 never becomes 15. India writes 1,23,456.
            whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:(?:{mark}[0-9]{{3}})*|(?:{mark}[0-9]{{2}})+){mark}[0-9]{{3}})"
        number = rf"^[-+]?(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?$"
        text = pc.if_else(pc.match_substring_regex(text, number), text, None)
        text = pc.replace_substring_regex(text, mark, "") if self.thousands else text
        values = np.asarray(pc.replace_substring(text, self.decimal, ".").cast(pa.float64())) * factors
        # Rounding makes 4.1K the same float as 4100.
        values[factors != 1] = [float(f"{value:.15g}") for value in values[factors != 1]]
        return values

    def _dates(self, text: pd.Series) -> pd.Series:
        """Return the text as times in UTC, with NaT where a cell is not a date in this spelling."""
        found = pd.Series(pd.NaT, index=text.index, name=text.name, dtype="datetime64[us]")
        for pattern in self.patterns:
            found = found.fillna(_times(text, pattern))
        if not text.str.contains(r"\d\D+\d|\d{4}").any():
            # Labels such as "level 3" are spared the patterns below, which are slow to compile.
            return found
        if self.order:
            year, month, day = (self.order.lower().index(field) // 3 + 1 for field in "ymd")
            fields = self.order.replace("%Y", r"(\d{4}|\d\d)").replace("%y", r"(\d\d)").replace("/", "[-/.] ?")
            fields = fields.replace("%d", r"(\d\d?)").replace("%m", r"(\d\d?)")
            text = text.str.replace(rf"^{fields}($|[T, ])", rf"\{year}~\{month}~\{day}\4", regex=True)
        # Years of two digits are 1969 to 2068, as for strptime.
        for century, years in (("19", r"69|[7-9]\d"), ("20", r"\d\d")):
            text = text.str.replace(rf"^({_NAMED})?({years})(~|$|[T, ]+\d\d?:)", rf"\1#{century}\2\3", regex=True)
        text = text.str.replace("#", "", regex=False).str.replace("~", "-", regex=False)
        text = text[text.str.fullmatch(_DATE, na=False)]
        # The last pattern takes any date, and the others are there for their speed.
        for pattern in ("ISO8601", "%Y-%m-%d %I:%M %p", "%Y-%m-%d %I:%M:%S %p", "mixed"):
            text = text[found[text.index].isna()]
            found = found.fillna(_times(text, pattern)) if len(text) else found
        return found


@dataclass(frozen=True)
class Hints:
    """What a user has said of the spelling. Each field is the command-line flag of the same name."""

    decimal: str | None = None
    thousands: str | None = None
    unit: tuple[str, ...] = ()
    date_format: tuple[str, ...] = ()

    def spellings(self, kind: TextKind, found: Sequence[str] = ()) -> list[Spelling]:
        """Return the spellings of a `kind` that the hints allow. Given units override those `found` in the column."""
        if kind == "number":
            given = dict(map(unit_factor, self.unit))
            units = (*self.unit, *(unit for unit in found if unit_factor(unit)[0] not in given))
            return [
                Spelling(kind, point, self.thousands or f"{other} '", units)
                for point, other in (".,", ",.")
                if self.decimal in (None, point) and self.thousands != point
            ]
        if kind == "date":
            heads = [re.sub("[-.]", "/", pattern).lower()[:8] for pattern in self.date_format if pattern[:2] != "%Y"]
            orders = [order for head in heads for order in ORDERS if order.lower() == head][:1] or ORDERS
            return [Spelling(kind, patterns=self.date_format, order=order) for order in orders]
        return [Spelling(kind)]


def trimmed(text: pd.Series, missing: Sequence[str] = (), markers: bool = True) -> pd.Series:
    """Return text without the spaces around it. Blanks, the cells in `missing` and any `MARKERS` become missing."""
    cells = pc.utf8_trim_whitespace(_arrow(text))
    absent = pc.is_in(cells, pa.array(["", *missing]))
    absent = pc.or_(absent, pc.is_in(pc.ascii_lower(cells), pa.array(MARKERS))) if markers else absent
    return pd.Series(pd.array(pc.if_else(absent, None, cells), TEXT), text.index, name=text.name)


def judge(text: pd.Series, hints: Hints) -> list[Spelling]:
    """Return the spellings, all of one kind, that best suit a column of trimmed text. An empty column has none.

    A few cells that don't fit leave the kind as it is: they are to be reported, and not to become categories. The
    exception is a short scale of answers, such as 9, 10, 11, 12 and "other".
    """
    counts = trimmed(text).value_counts(sort=False)
    seen = pd.Series(counts.index, dtype=TEXT)
    if seen.empty:
        return hints.spellings("text") if text.nunique() > 1 else []
    if all(cell.lower() in ("true", "false") for cell in seen):
        return hints.spellings("boolean")
    if seen.str.contains("[0-9０-９]").mean() <= 0.5:
        return hints.spellings("text")
    kinds: list[TextKind] = ["date", "number"] if hints.date_format else ["number", "date"]
    found = shared_units(seen, FEW_VALUES)
    for kind in kinds:
        if kind == "number" and len(codes(seen)):
            continue
        best, values, _ = fitting(seen, hints.spellings(kind, found))
        fits = values.notna().to_numpy()
        is_scale = kind == "number" and fits.sum() <= min(FEW_VALUES, counts[fits].sum() / 3)
        if is_scale and not fits.all():
            # A word that is only in the first or the last rows is more likely a unit or a note.
            is_answer = seen.str.contains(r"\w") & (seen.isin(text.iloc[1:-3]) | (counts.to_numpy() > 1))
            if is_answer[~fits].any():
                continue
        # A few codes such as 2, 3, 4 and 5+ are categories. Many different numbers never are.
        if fits.mean() > 0.5 and counts[fits].sum() >= (0.5 if fits.sum() > FEW_VALUES else 0.8) * counts.sum():
            return best
    return hints.spellings("text")


def fitting(text: pd.Series, spellings: list[Spelling]) -> tuple[list[Spelling], pd.Series, pd.Series]:
    """Return the spellings that fit most cells, the values under the first, and the cells on which they disagree."""
    read = {spelling: spelling.read(text) for spelling in spellings}
    counts = {spelling: values.count() for spelling, values in read.items()}
    best = [spelling for spelling in read if counts[spelling] == max(counts.values())]
    first, differ = read[best[0]], np.zeros(len(text), bool)
    for spelling in best[1:]:
        differ |= first.to_numpy() != read[spelling].to_numpy()
    return best, first, text.take(np.flatnonzero(differ & first.notna().to_numpy()))


def has_bare_points(doubtful: pd.Series, spellings: list[Spelling]) -> bool:
    """Return whether the only ambiguous cells are numbers like 1.234, which are read as decimals by default."""
    return spellings[0].kind == "number" and not doubtful.str.contains(",", regex=False).any()


def outside_century(dates: pd.Series, text: pd.Series, first_year: int) -> pd.Series:
    """Return the `dates` that are not in the hundred years from `first_year`, and whose `text` has no full year."""
    since = dates.dt.year - first_year
    outside = dates[(since < 0) | (since >= 100)]
    # A time with a zone may lie in another year in UTC.
    years = ([str(year + step) for step in (-1, 0, 1)] for year in outside.dt.year)
    is_short = [not any(year in cell for year in near) for near, cell in zip(years, text[outside.index], strict=True)]
    return outside[np.array(is_short, bool)]


def codes(text: pd.Series) -> pd.Series:
    """Return the cells of `text` that are digits with a leading zero, as postcodes are, or with a mask, as in 606xx.

    There are none unless `text` has few cells, or all of its cells are whole numbers, with or without a suffix.
    """
    if len(text) > FEW_VALUES and not pc.all(pc.match_substring_regex(_arrow(text), r"^\d+[^\d\s]*$")).as_py():
        return text.iloc[:0]
    masked = r"|\d+[xX*#]+" if text.str.len().nunique() == 1 else ""
    return text[text.str.fullmatch(r"0\d+[^\d\s]*" + masked)]


def unit_factor(unit: str) -> tuple[str, float]:
    """Return the symbol and the factor of a unit such as `K=1000`. Without one, the factor is 1."""
    scaled = re.fullmatch(r"(.+)=(-?\d*\.?\d+(?:[eE][-+]?\d+)?)", unit)
    return (scaled[1], float(scaled[2])) if scaled else (unit, 1.0)


def units(text: pd.Series) -> list[str]:
    """Return the symbols that stand beside the numbers, as in '12 kg' or '$12'."""
    return list(text.str.extract(_UNIT).melt()["value"].dropna().unique())


def currencies(text: pd.Series) -> list[str]:
    return [unit for unit in units(text) if re.fullmatch(_CURRENCY, unit)]


def shared_units(text: pd.Series, few: int = 0) -> list[str]:
    """Return the units of a column of numbers: its one currency, a unit on every cell, or suffixes such as K and M.

    If `text` has at most `few` cells, words beside its numbers are taken for parts of categories. A lone K or M may be
    a unit, so it is not taken to multiply.
    """
    if not pc.any(pc.match_substring_regex(_arrow(text), "[^-+.,0-9]")).as_py():
        return []
    text = text.dropna().iloc[:1000]
    money = currencies(text)
    words = [unit for unit in units(text) if unit not in money]
    if len(money) > 1:
        return []
    if len(words) > 1 and set(words) <= set(MAGNITUDES) and len(text) > few:
        return [*money, *(MAGNITUDES[word] for word in words)]
    if not money and len(words) == 1 and text.str.endswith(words[0]).all() and (words == ["%"] or len(text) > few):
        return words
    return money


def bare_values(cells: pd.Series, spellings: Sequence[Spelling]) -> pd.Series | None:
    """Return untrimmed text as values if each cell is empty, or a bare number or truth value in all the spellings.

    Otherwise, and for dates, return None.
    """
    text, kind = _arrow(cells), spellings[0].kind
    if kind == "date" or (any(each.decimal != "." for each in spellings) and may_hold(cells, ".")):
        return None
    if pc.any(empty := pc.equal(text, "")).as_py():
        text = pc.if_else(empty, None, text)
    if kind == "boolean":
        return None if (truths := _parsed(text, pa.bool_())) is None else pd.Series(truths, cells.index, "boolean")
    values = _parsed(text, pa.float64())
    is_bare = values is not None and np.isfinite(values).sum() == len(text) - text.null_count
    return pd.Series(values, cells.index) if is_bare else None


def may_hold(text: pd.Series | pa.ChunkedArray, character: str) -> bool:
    """Return False only if no cell has the character. It searches the column's bytes once, which is quick."""
    cells = _arrow(text) if isinstance(text, pd.Series) else text
    return any(character.encode() in bytes(part.buffers()[2] or b"") for part in getattr(cells, "chunks", [cells]))


def has_zone(text: pd.Series) -> pd.Series:
    return text.str.contains(_ZONE, na=False)


def are_zoned(text: pd.Series) -> bool:
    """Return whether most of these dates, which are given as text, have a time zone."""
    return bool(2 * has_zone(text).sum() > text.count())


def _arrow(text: pd.Series) -> pa.Array:
    """Return the text as an Arrow array. On a wide table, pandas' own methods would take ten times as long."""
    return pa.array(text.array if text.dtype == TEXT else text.astype(TEXT).array)


def _parsed(text: pa.Array, kind: pa.DataType) -> np.ndarray | None:
    """Return bare numbers, truth values or ISO 8601 times as Arrow parses them, or None if any cell is not one."""
    try:
        # Arrow is slow to fail, since it words an error for every cell.
        text[:20].cast(kind)
        return text.cast(kind).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def _times(text: pd.Series, pattern: str) -> pd.Series:
    return pd.to_datetime(text, format=pattern, errors="coerce", utc=True).dt.tz_localize(None).astype("datetime64[us]")
