"""A file of any format as a table: first as `Cells` under their names, and then as a `Table` of parsed values."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torch_clr.cli.messages import notice
from torch_clr.cli.reading import advice, formats, totals, typed
from torch_clr.cli.reading.delimited import Delimited, sniff_separator
from torch_clr.cli.reading.formats import ReadOptions, as_text
from torch_clr.cli.reading.layout import Body, Header, has_cells
from torch_clr.cli.reading.typed import Labelled
from torch_clr.cli.reading.weka import arff_table
from torch_clr.cli.reading.workbooks import NO_VALUE, Sheet
from torch_clr.rules.columns import tidy
from torch_clr.tabular.coding import spelling
from torch_clr.tabular.coding.spelling import TEXT, TRUTHS, Spelling, TextKind

_NO_NAME = re.compile(r"|Unnamed: \d+|__index_level_\d+__")

_STORED: dict[str, TextKind] = {**dict.fromkeys("iufm", "number"), "M": "date", "b": "boolean"}


def is_unnamed(name: str) -> bool:
    """Return whether a column's name is empty, or is one that pandas gives to a saved index."""
    return bool(_NO_NAME.fullmatch(name))


class Cells:
    """A file's cells under their names, in chunks that can be read again. Only an empty file gives an empty chunk.

    Cells are text, untrimmed, except in the formats that have types. Empty rows are dropped, and the index numbers the
    other rows from 1.

    Parameters
    ----------
    wanted : collection of str
        The names that the table must have. They help to find the header.
    mentioned : collection of str
        The other names that the user or the model calls a column by.

    Attributes
    ----------
    body : Body or None
        The rows of a text file or a sheet.
    labelled : dict of str to Labelled
        The columns of numbers whose cells show labels.
    pointed : set of str
        The columns in which the point of a cell such as 1.234 may well stand between thousands.
    remarks : list of str
        What was found without a flag.
    """

    def __init__(
        self, path: Path, options: ReadOptions, wanted: Collection[str] = (), mentioned: Collection[str] = ()
    ) -> None:
        self.path, self.options, self.sep, self.has_header = path, options, options.sep or ",", True
        self.remarks: list[str] = []
        self.pointed: set[str] = set()
        self.body: Body | None = None
        self.labelled: dict[str, Labelled] = {}
        self._wanted = {tidy(name).casefold() for name in wanted}
        self._mentioned = self._wanted | {tidy(name).casefold() for name in mentioned}
        suffix = formats.suffix_of(path)
        if suffix in formats.NOT_READ:
            raise ValueError(f"{suffix} files are not read: save the table as .csv, .xlsx or .parquet")
        self.is_sheet, self.is_csv, self.is_svmlight = suffix in formats.WORKBOOKS, False, False
        self._whole, labels = self._read_whole(suffix)
        if self._whole is not None or suffix in formats.PARQUET:
            self._stored_names = list(next(self._typed()))
            self.names = self._names(self._stored_names)
        else:
            self._open_rows()
        if self._whole is not None:
            self._whole = self._labelled(self._whole, labels)

    def __iter__(self) -> Iterator[pd.DataFrame]:
        first, footer, is_empty = 1, self.options.skip_footer, True
        skipped: Counter[str] = Counter()
        last = sum(map(len, self._typed())) - footer if self.body is None and footer else None
        for chunk in self.body or self._typed():
            if self.body is None and list(chunk) != self._stored_names:
                names = f"{self._stored_names}, {list(chunk)}"
                raise ValueError(f"the files of this folder differ in their columns: {names}")
            chunk = chunk.set_axis(self.names, axis=1).set_axis(pd.RangeIndex(first, first + len(chunk))).loc[:last]
            first += len(chunk)
            for word in self.options.skip_word:
                has_word = totals.rows_with(chunk, totals.whole_word(word))
                chunk, skipped[word] = chunk[~has_word], skipped[word] + has_word.sum()
            if len(chunk):
                yield chunk
                is_empty = False
        for word, rows in (+skipped).items():
            notice(f"left out {rows:,} row{'s' * int(rows > 1)} with the word {word!r}")
        if is_empty:
            yield chunk

    def _typed(self) -> Iterator[pd.DataFrame]:
        return typed.parquet_chunks(self.path) if self._whole is None else iter([self._whole])

    def _read_whole(self, suffix: str) -> tuple[pd.DataFrame | None, typed.Labels]:
        """Return the table and its value labels if the format is read all at once, and otherwise None and no labels."""
        path, options = self.path, self.options
        if suffix in (".dta", ".sav", ".zsav"):
            return (typed.stata_table if suffix == ".dta" else typed.spss_table)(path)
        readers = {".sas7bdat": typed.sas_table, ".arff": arff_table}
        if reader := (readers | dict.fromkeys(formats.JSON_LINES, typed.json_table)).get(suffix):
            return reader(path, options.encoding), {}
        is_text = suffix not in (*formats.PARQUET, *formats.WORKBOOKS)
        if is_text and not options.sep and typed.is_svmlight(path, options.encoding):
            self.is_svmlight = True
            self.remarks.append("the svmlight format, so column1 is the target, column2 is feature 1 and so on")
            last = [f"column{len(options.names)}"] * bool(options.names)
            return typed.svmlight_table(path, options.encoding, [*self._mentioned, *last]), {}
        return None, {}

    def _labelled(self, frame: pd.DataFrame, labels: typed.Labels) -> pd.DataFrame:
        """Return the frame with labels in place of the values that have them, and record those in `labelled`."""
        frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1))
        for stored, name in zip(self._stored_names, self.names, strict=True):
            if stored in labels:
                column = Labelled(frame[stored], labels[stored])
                self.labelled |= {name: column} if frame[stored].dtype.kind in "iuf" else {}
                frame[stored] = column.text
        return typed.with_text(frame)

    def _open_rows(self) -> None:
        """Find the separator and the header of a text file or a sheet, and set `names`, `body` and `remarks`."""
        path, options, self.is_csv = self.path, self.options, not self.is_sheet
        if self.is_csv and not options.sep:
            self.sep = sniff_separator(path, options, self._wanted)
            if self.sep != "," and ".tsv" not in path.name.lower():
                self.remarks.append({"\t": "tabs", " ": "spaces"}.get(self.sep, repr(self.sep)) + " between the cells")
        sheet = Sheet(path, options, self._wanted) if self.is_sheet else None
        rows = sheet.rows.__iter__ if sheet else partial(Delimited, path, options, self.sep)
        head = list(islice(filter(has_cells, rows()), formats.HEAD_ROWS))
        # One comma too many may be a decimal one, unless the names are in quotes as R's are.
        is_from_r = self.is_csv and (self.sep != "," or next(formats.text_blocks(path, options.encoding))[:1] == '"')
        header = Header(head, options, self._wanted, self._mentioned, is_from_r)
        self.remarks += header.remarks
        self.has_header, self.names = header.is_present, self._names(header.names)
        self.body = Body(rows, header, self.names, options, self.is_sheet)
        pointed = sheet.pointed_columns if sheet else range(len(self.names) * (self.sep == ";"))
        self.pointed = {name for place, name in enumerate(self.names) if place in pointed}

    def _names(self, header: list[str]) -> list[str]:
        """Return the names from --names or else the `header`, with repeats numbered as in pandas: `note`, `note.1`.

        A repeat of a wanted name raises a ValueError, unless its numbered name is mentioned too.
        """
        if (given := self.options.names) and len(given) != len(header):
            raise ValueError(f"--names gives {len(given)} names, but the table has {len(header)} columns")
        names = [tidy(name) for name in given or header]
        taken, seen = set(names), set()
        for place, name in enumerate(names):
            if name in seen and name:
                names[place] = new = next(new for number in count(1) if (new := f"{name}.{number}") not in taken)
                if name.casefold() in self._wanted and new.casefold() not in self._mentioned:
                    raise ValueError(f"2 columns are named {name!r}: rename them, or name all columns with --names")
                self.remarks.append(f"{new!r} for another column named {name!r}")
                taken.add(new)
            elif name in seen and self.is_sheet:
                names[place] = f"Unnamed: {place}"
            seen.add(name)
        return names


class Table:
    """One file as named columns of typed values. Memory does not grow with the rows of a CSV or Parquet file.

    Each column starts with all the spellings that the flags leave open, and loses those that its cells rule out. What
    doubt is left is settled by the other columns, or else by `like`: how a model's training file was read. `wanted`
    and `mentioned` are as for `Cells`.
    """

    def __init__(
        self,
        path: Path,
        options: ReadOptions,
        wanted: Collection[str] = (),
        mentioned: Collection[str] = (),
        like: ReadOptions | None = None,
    ) -> None:
        self.options, self.cells, self._like = options, Cells(path, options, wanted, mentioned), like
        self.names, self.sep = self.cells.names, options.sep or self.cells.sep.replace(" ", ",")
        self._head = next(iter(self.cells))
        # The nameless columns that hold something. A separator at the end of each line leaves one that does not.
        self.unnamed = [name for name, cells in self._head.items() if is_unnamed(name) and as_text(cells).ne("").any()]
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
        kinds = {name: _stored_kind(self._head[name]) for name in names}
        kinds |= {name: "number" for name, column in self.cells.labelled.items() if name in kinds and column.is_number}
        self._zoned |= {name for name, kind in kinds.items() if kind == "date" and _has_stored_zone(self._head[name])}
        self._free = set() if self._like else set(kinds)
        for chunk in chain([self._head], self.cells):
            for name in [name for name, kind in kinds.items() if kind is None]:
                if best := spelling.judge(self._text(chunk[name], markers=False), self.options):
                    kinds[name], self._open[name] = best[0].kind, best
                if kinds[name] == "date" and spelling.has_zone(self._text(chunk[name]).dropna()).mean() > 0.5:
                    self._zoned.add(name)
                if kinds[name] == "text":
                    advice.explain_text(self._text(chunk[name]), self.options)
            if None not in kinds.values():
                break
        return {name: kind or "number" for name, kind in kinds.items()}

    def chunks(self, kinds: Mapping[str, TextKind]) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        """Yield for each chunk its cells as they stand in the file, and the parsed values of the columns in `kinds`."""
        running, end = totals.RunningTotals(), pd.DataFrame()
        seeks_totals = not (self._has_been_checked or self.options.keep_totals or self.options.skip_footer == 0)
        for cells, following in pairwise(chain(self.cells, [end])):
            values = self._values(cells, kinds)
            if seeks_totals and cells.index.equals(self._head.index):
                totals.refuse_subtotals(cells, values)
            if seeks_totals and self.options.skip_footer is None:
                running.add(cells, values, check=following is end)
            if self.cells.is_csv and not self._has_been_checked:
                advice.warn_of_swallowed_rows(cells, self.cells.sep)
            self._tell()
            yield cells, values
        self._has_been_checked = True

    def reading(self) -> ReadOptions:
        """Return the options under which the file was read, whether the user gave them or they were detected."""
        return replace(
            self.options,
            sep=self.cells.sep if self.cells.is_csv else None,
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
                if self.cells.body:
                    self.cells.body.refuse_second_table()
                raise advice.misfit(text[read.isna()].dropna(), text, kinds[name], self.options, name in self._free)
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

        That is so for categories, for cells that the file stores with a type, and for bare numbers.
        """
        name = str(cells.name)
        if kind == "text":
            return _categories(as_text(cells), self.options.missing)
        if kind == "boolean":
            return cells.astype("boolean") if cells.dtype.kind == "b" else _truths(as_text(cells))
        if kind == "number" and name in self.cells.labelled:
            return self.cells.labelled[name].numbers(cells.index, name, self.options.missing)
        if cells.dtype.kind in "mM" and kind == _stored_kind(cells):
            # The unsafe cast drops nanoseconds, where the safe one refuses them.
            times = pa.array(cells).cast(pa.timestamp("us") if kind == "date" else pa.duration("us"), safe=False)
            return pd.Series(times.to_numpy(zero_copy_only=False), cells.index)
        if kind == "number" and cells.dtype == TEXT and name in self._open and self._open[name][0].kind == kind:
            numbers = spelling.bare_numbers(cells, self._open[name])
            return None if numbers is None else pd.Series(numbers, cells.index)
        return cells.astype("float64") if kind == "number" and cells.dtype.kind in "iufb" else None

    def _text(self, cells: pd.Series, markers: bool = True) -> pd.Series:
        text = spelling.trimmed(as_text(cells), self.options.missing, markers)
        if self.cells.is_sheet and len(empty := text[text.isin([NO_VALUE])]):
            cause = "is a formula with no stored value: open the workbook in a spreadsheet program, and save it again"
            raise ValueError(f"column {text.name!r}, row {empty.index[0]} {cause}")
        return text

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
        is_usual = spelling.has_bare_points(doubtful, self._open[name]) and name not in self.cells.pointed
        for chunk in () if is_usual else self.cells:
            for other in [other for other, best in self._open.items() if best[0].kind == kind and len(best) > 1]:
                self._narrow(self._text(chunk[other]), kind)
            if len(self._open[name]) == 1:
                return self._open[name][0]
        # A workbook's own numbers have a point, whatever its text has. Another separator is another program's.
        others = self._way(kind) if self.cells.is_csv or kind == "date" else None
        trained = [each.way for each in like.spellings(kind) if kind == "date" or (like.sep or ",") == self.cells.sep]
        for way in (others, trained[0] if len(trained) == 1 else None, "." if is_usual else None):
            if best := [each for each in self._open[name] if each.way == way]:
                self._open[name] = best
                self.cells.remarks += ["commas between thousands"] * (way == "." and "," in doubtful.iloc[0])
                return best[0]
        raise advice.doubt(doubtful, self._open[name], name in self._free)

    def _in_century(self, dates: pd.Series, text: pd.Series) -> pd.Series:
        """Return the `dates` that were read from `text`, with each year of two digits in the century of --first-year.

        Without that flag, a year whose century is in doubt raises a ValueError.
        """
        first = self.options.first_year or spelling.FIRST_YEAR
        if not len(moved := spelling.outside_century(dates, text, first)):
            return dates
        if self.options.first_year is None:
            raise advice.doubt_of_century(text[moved.index], text.name in self._free)
        shifted = [date - pd.DateOffset(years=(date.year - first) // 100 * 100) for date in moved]
        return pd.Series(shifted, moved.index, dates.dtype).combine_first(dates)

    def _way(self, kind: TextKind) -> str | None:
        """Return the decimal mark, or the order of day and month, on which the columns agree, or else None."""
        ways = {best[0].way for best in self._open.values() if len(best) == 1 and best[0].kind == kind}
        return ways.pop() if len(ways) == 1 else None

    def _tell(self) -> None:
        """Warn of how the file is read, where that was detected and not set by a flag."""
        found = self.cells.remarks + ["decimal commas"] * (self.point == "," and not self.options.decimal)
        for name, (first, *_) in self._open.items():
            for symbol, factor in (spelling.unit_factor(unit) for unit in first.units if unit not in self.options.unit):
                found.append(f"{symbol!r} {'dropped' if factor == 1 else f'as {factor:,.0f}'} in {name!r}")
            if first.kind == "date" and not first.patterns and len(text := self._text(self._head[name]).dropna()[:1]):
                cell, day = text.iloc[0], str(self._in_century(first.read(text), text).iloc[0])[:10]
                found += [f"{cell!r} in {name!r} as {day}"] * (not re.match(r"\d{4}-\d\d-\d\d", cell))
        if found:
            notice(f"read with {', '.join(dict.fromkeys(found))}")


def _stored_kind(cells: pd.Series) -> TextKind | None:
    is_category = pa.types.is_dictionary(getattr(cells.dtype, "pyarrow_dtype", pa.string()))
    return "text" if is_category or isinstance(cells.dtype, pd.CategoricalDtype) else _STORED.get(cells.dtype.kind)


def _has_stored_zone(cells: pd.Series) -> bool:
    return getattr(pa.array(cells).type, "tz", None) is not None


def _categories(text: pd.Series, missing: tuple[str, ...]) -> pd.Series:
    """Return the cells as a categorical column, so that labels such as "1" are not later taken for numbers."""
    places, written = text.factorize()
    labels = spelling.trimmed(pd.Series(written), missing, markers=False)
    if not pc.all(pc.string_is_ascii(pa.array(labels.array)), min_count=0).as_py():
        labels = labels.map(tidy, na_action="ignore").astype(TEXT)
    codes, labels = labels.factorize()
    return pd.Series(pd.Categorical.from_codes(np.append(codes, -1)[places], labels, validate=False), text.index)


def _truths(text: pd.Series) -> pd.Series | None:
    """Return the cells as Booleans, or None if any cell is neither empty nor a word for true or false."""
    places, written = text.factorize()
    if any(cell and cell.lower() not in TRUTHS for cell in written):
        return None
    truths = pd.array([TRUTHS.get(cell.lower()) for cell in written], "boolean")
    return pd.Series(truths.take(places, allow_fill=True), text.index)
