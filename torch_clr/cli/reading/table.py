"""A file of any format as a `Table` of parsed values."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torch_clr.cli.messages import flag, notice
from torch_clr.cli.reading import advice, totals, typed
from torch_clr.cli.reading.cells import Cells
from torch_clr.cli.reading.delimited import Delimited
from torch_clr.cli.reading.formats import HEAD_ROWS, ReadOptions, TableFile, as_strings
from torch_clr.cli.reading.weka import arff_table
from torch_clr.cli.reading.workbooks import Sheet
from torch_clr.rules.columns import tidy
from torch_clr.tabular.coding import spelling
from torch_clr.tabular.coding.spelling import TEXT, Spelling, TextKind

_READERS: dict[tuple[str, ...], Callable[[TableFile], Cells]] = {
    (".xlsx", ".xlsm", ".xls"): Sheet,
    (".parquet", ".pq"): lambda source: typed.Typed(source, lambda: typed.parquet_chunks(source)),
    (".dta",): typed.stata,
    (".sav", ".zsav"): typed.spss,
    (".sas7bdat",): typed.sas,
    (".jsonl", ".ndjson"): typed.json_lines,
    (".arff",): lambda source: typed.Typed(source, arff_table(source)),
}


def _cells_of(source: TableFile) -> Cells:
    """Return the file's cells from the reader that its suffix names. Any other file is text."""
    if source.suffix in (".ods", ".xlsb", ".json", ".feather", ".zst", ".rds", ".rdata"):
        raise ValueError(f"{source.suffix} files are not read: save the table as .csv, .xlsx or .parquet")
    for suffixes, read in _READERS.items():
        if source.suffix in suffixes:
            return read(source)
    return typed.svmlight(source) if not source.options.sep and typed.is_svmlight(source) else Delimited(source)


class Table:
    """One file as named columns of typed values. Memory does not grow with the rows of a CSV or Parquet file.

    Each column starts with all the spellings that the flags leave open, and loses those that its cells rule out. What
    doubt is left is settled by the other columns, or else by `like`: how a model's training file was read.
    `head` holds the cells of the first chunk.
    """

    def __init__(self, source: TableFile, like: ReadOptions | None = None) -> None:
        self.options, self.remarks, self.cells, self._like = source.options, source.remarks, _cells_of(source), like
        self.names, self.head = self.cells.names, next(iter(self.cells))
        self._open: dict[str, list[Spelling]] = {}
        # The columns that --text could make categories of.
        self._free: set[str] = set()
        # The columns that `infer_kinds` found to have times with a zone. Any other's times are given without one.
        self._zoned: set[str] = set()
        self._has_been_checked = False

    @property
    def point(self) -> str:
        """The decimal mark, as far as the file has been read."""
        return self._way("number") or "."

    def infer_kinds(self, names: Iterable[str]) -> dict[str, TextKind]:
        """Return each column's kind, judged on the first chunk in which it has a value. An empty column is numeric.

        It also notes each column's possible spellings and any time zone, and warns of text that may be meant as
        numbers.
        """
        kinds = {name: self.cells.stored_kind(self.head[name]) for name in names}
        self._free = set() if self._like else set(kinds)
        for chunk in chain([self.head], self.cells):
            for name in [name for name, kind in kinds.items() if kind is None]:
                if best := spelling.judge(self._text(chunk[name], markers=False), self.options):
                    kinds[name], self._open[name] = best[0].kind, best
                if kinds[name] == "text":
                    advice.explain_text(self._text(chunk[name]), self.options)
            if None not in kinds.values():
                break
        dates = {name: self.head[name].drop_duplicates()[:HEAD_ROWS] for name in kinds if kinds[name] == "date"}
        self._zoned |= {name for name, cells in dates.items() if spelling.are_zoned(self._text(cells))}
        return {name: kind or "number" for name, kind in kinds.items()}

    def chunks(self, kinds: Mapping[str, TextKind]) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        """Yield for each chunk its cells as they stand in the file, and the parsed values of the columns in `kinds`."""
        running, end = totals.RunningTotals(), pd.DataFrame()
        seeks_totals = not (self._has_been_checked or self.options.keep_totals or self.options.skip_footer == 0)
        for cells, following in pairwise(chain(self.cells, [end])):
            if not self._has_been_checked:
                self.cells.check(cells, kinds)
            values = self._values(cells, kinds)
            if seeks_totals and cells.index.equals(self.head.index):
                totals.refuse_subtotals(cells, values)
            if seeks_totals and self.options.skip_footer is None:
                running.add(cells, values, check=following is end)
            self._tell()
            yield cells, values
        self._has_been_checked = True

    def reading(self) -> ReadOptions:
        """Return the options under which the file was read, whether the user gave them or they were detected."""
        return replace(
            self.options,
            sep=self.cells.sep,
            names=self.options.names if self.cells.has_header else tuple(self.names),
            decimal=self._way("number"),
            unit=tuple(dict.fromkeys(chain(self.options.unit, *(best[0].units for best in self._open.values())))),
            date_format=self.options.date_format or tuple(filter(None, [self._way("date")])),
        )

    def _values(self, cells: pd.DataFrame, kinds: Mapping[str, TextKind]) -> pd.DataFrame:
        values = {name: self._unspelled(cells[name], kinds[name]) for name in kinds}
        texts = {name: self._text(cells[name]) for name in kinds if values[name] is None}
        # All columns are narrowed first, since one may settle the doubt of another.
        narrowed = {name: self._narrow(text, kinds[name]) for name, text in texts.items()}
        for name, (read, doubtful) in narrowed.items():
            text = texts[name]
            if read.count() < text.count():
                failed = text[read.isna()].dropna()
                footer = self.cells.as_footer(cells.loc[failed.index[0]].tolist(), failed.index[0])
                raise self._refusal(failed, advice.misfit(failed, text, kinds[name], self.options, footer))
            read = self._settle(name, doubtful).read(text) if len(doubtful) else read
            values[name] = self._in_century(read, text) if kinds[name] == "date" else read
        frame = pd.DataFrame(values, cells.index, copy=False)
        for name in self._zoned.intersection(name for name in kinds if kinds[name] == "date"):
            frame[name] = frame[name].dt.tz_localize("UTC")
        if not self.options.missing:
            return frame
        # The marker -999 also stands for -999.0.
        markers = Spelling("number", self.point).read(pd.Series(self.options.missing, dtype=TEXT))
        return frame.mask(frame.isin({name: list(markers) for name in frame.select_dtypes(float)}))

    def _unspelled(self, cells: pd.Series, kind: TextKind) -> pd.Series | None:
        """Return a column's values if no choice of decimal mark or date order can affect them, and otherwise None.

        That is so for categories, for cells that the file stores with a type, and for bare numbers and truth values.
        """
        if kind == "text":
            return _categories(as_strings(cells), self.options.missing)
        if (values := self.cells.stored_values(cells, kind)) is not None or cells.dtype != TEXT:
            return values
        spellings = self._open.get(str(cells.name), ())
        return spelling.bare_values(cells, spellings) if spellings and spellings[0].kind == kind else None

    def _text(self, cells: pd.Series, markers: bool = True) -> pd.Series:
        return spelling.trimmed(as_strings(cells), self.options.missing, markers)

    def _narrow(self, text: pd.Series, kind: TextKind) -> tuple[pd.Series, pd.Series]:
        """Drop the column's candidate spellings that this text rules out.

        Return the parsed values, and the cells that the remaining spellings would read differently.
        """
        if (name := str(text.name)) not in self._open or self._open[name][0].kind != kind:
            # Another unit than in training would need a conversion.
            self._open[name] = self.options.spellings(kind, () if self._like else spelling.shared_units(text))
        self._open[name], values, doubtful = spelling.fitting(text, self._open[name])
        return values, doubtful

    def _settle(self, name: str, doubtful: pd.Series) -> Spelling:
        """Return the spelling for a column's ambiguous cells, or raise a ValueError.

        The later rows decide first, then the other columns, then the training file, and last the usual decimal point.
        """
        kind, like = self._open[name][0].kind, self._like or ReadOptions()
        is_pointed = self.names.index(name) in self.cells.pointed
        is_usual = spelling.has_bare_points(doubtful, self._open[name]) and not is_pointed
        for chunk in () if is_usual else self.cells:
            for other in [other for other, best in self._open.items() if best[0].kind == kind and len(best) > 1]:
                self._narrow(self._text(chunk[other]), kind)
            if len(self._open[name]) == 1:
                return self._open[name][0]
        # A workbook's own numbers have a point, whatever its text has. Another separator is another program's.
        others = self._way(kind) if self.cells.sep or kind == "date" else None
        is_alike = kind == "date" or (like.sep or ",") == (self.cells.sep or ",")
        trained = [each.way for each in like.spellings(kind) if is_alike]
        for way in (others, trained[0] if len(trained) == 1 else None, "." if is_usual else None):
            if best := [each for each in self._open[name] if each.way == way]:
                self._open[name] = best
                self.remarks += ["commas between thousands"] * (way == "." and "," in doubtful.iloc[0])
                return best[0]
        raise self._refusal(doubtful, f"is ambiguous: pass {advice.choices(self._open[name], doubtful)}")

    def _in_century(self, dates: pd.Series, text: pd.Series) -> pd.Series:
        """Return the `dates` that were read from `text`, with each year of two digits in the century of --first-year.

        Without that flag, a year whose century is in doubt raises a ValueError.
        """
        first = self.options.first_year or spelling.FIRST_YEAR
        if not len(moved := spelling.outside_century(dates, text, first)):
            return dates
        if self.options.first_year is None:
            problem = "has a year of two digits: pass the earliest year that the dates can have"
            examples = "--first-year 1930 for births, or --first-year 2000 for due dates"
            raise self._refusal(text[moved.index], f"{problem}, as in {examples}")
        shifted = [date - pd.DateOffset(years=(date.year - first) // 100 * 100) for date in moved]
        return pd.Series(shifted, moved.index, dates.dtype).combine_first(dates)

    def _refusal(self, cells: pd.Series, problem: str) -> ValueError:
        """Return the error that names the first of a column's `cells`, and says what the `problem` with it is."""
        way_out = f" (if the column holds categories, pass {flag('text', cells.name)})" * (cells.name in self._free)
        return ValueError(f"{advice.place_of(cells)} {problem}{way_out}")

    def _way(self, kind: TextKind) -> str | None:
        """Return the decimal mark, or the order of day and month, on which the columns agree, or else None."""
        ways = {best[0].way for best in self._open.values() if len(best) == 1 and best[0].kind == kind}
        return ways.pop() if len(ways) == 1 else None

    def _tell(self) -> None:
        """Warn of how the file is read, where that was detected and not set by a flag."""
        found = self.remarks + ["decimal commas"] * (self.point == "," and not self.options.decimal)
        for name, (first, *_) in self._open.items():
            for symbol, factor in (spelling.unit_factor(unit) for unit in first.units if unit not in self.options.unit):
                found.append(f"{symbol!r} {'dropped' if factor == 1 else f'as {factor:,.0f}'} in {name!r}")
            if first.kind == "date" and not first.patterns and len(text := self._text(self.head[name]).dropna()[:1]):
                cell, day = text.iloc[0], str(self._in_century(first.read(text), text).iloc[0])[:10]
                found += [f"{cell!r} in {name!r} as {day}"] * (not re.match(r"\d{4}-\d\d-\d\d", cell))
        if found:
            notice(f"read with {', '.join(dict.fromkeys(found))}")


def _categories(text: pd.Series, missing: tuple[str, ...]) -> pd.Series:
    """Return the cells as a categorical column, so that labels such as "1" are not later taken for numbers."""
    places, written = text.factorize()
    labels = spelling.trimmed(pd.Series(written), missing, markers=False)
    if not pc.all(pc.string_is_ascii(pa.array(labels.array)), min_count=0).as_py():
        labels = labels.map(tidy, na_action="ignore").astype(TEXT)
    codes, labels = labels.factorize()
    return pd.Series(pd.Categorical.from_codes(np.append(codes, -1)[places], labels, validate=False), text.index)
