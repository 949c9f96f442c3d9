"""A file as a table: its names, the kind of each column, and chunks of values that can be read again."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torch_clr.cli.messages import notice
from torch_clr.cli.reading import advice
from torch_clr.cli.reading.formats import as_text
from torch_clr.cli.reading.layout import Cells, is_unnamed
from torch_clr.cli.reading.options import ReadOptions
from torch_clr.cli.reading.workbooks import NO_VALUE
from torch_clr.rules.values import tidy
from torch_clr.tabular.coding import spelling
from torch_clr.tabular.coding.spelling import TEXT, TRUTHS, Spelling, TextKind

_STORED: dict[str, TextKind] = {**dict.fromkeys("iufm", "number"), "M": "date", "b": "boolean"}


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
        """Return each column's kind, judged on the first chunk in which it has a value. An empty column is numeric."""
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
        totals, end = advice.RunningTotals(), pd.DataFrame()
        for cells, following in pairwise(chain(self.cells, [end])):
            values = self._values(cells, kinds)
            if self.options.skip_footer is None and not self._has_been_checked:
                totals.add(cells, values, check=following is end)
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
            values[name] = self._settle(name, doubtful).read(text) if len(doubtful) else read
        frame = pd.DataFrame(values, cells.index, copy=False)
        for name in self._zoned.intersection(name for name in kinds if kinds[name] == "date"):
            frame[name] = frame[name].dt.tz_localize("UTC")
        if not self.options.missing:
            return frame
        # The marker -999 also stands for -999.0.
        markers = Spelling("number", self.point).read(pd.Series(self.options.missing, dtype=TEXT))
        return frame.mask(frame.isin({name: list(markers) for name in frame.select_dtypes(float)}))

    def _unspelled(self, cells: pd.Series, kind: TextKind) -> pd.Series | None:
        """Return a column's values if they can be read only one way, and otherwise None.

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
        is_usual = spelling.has_bare_points(doubtful, self._open[name]) and self.cells.sep != ";"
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

    def _way(self, kind: TextKind) -> str | None:
        """Return the decimal mark, or the order of day and month, on which the columns agree, or else None."""
        ways = {best[0].way for best in self._open.values() if len(best) == 1 and best[0].kind == kind}
        return ways.pop() if len(ways) == 1 else None

    def _tell(self) -> None:
        """Give notice of the reading choices that were detected without a flag."""
        found = self.cells.remarks + ["decimal commas"] * (self.point == "," and not self.options.decimal)
        for name, (first, *_) in self._open.items():
            for symbol, factor in (spelling.unit_factor(unit) for unit in first.units if unit not in self.options.unit):
                found.append(f"{symbol!r} {'dropped' if factor == 1 else f'as {factor:,.0f}'} in {name!r}")
            if first.kind == "date" and not first.patterns and len(text := self._text(self._head[name]).dropna()[:1]):
                cell, day = text.iloc[0], str(first.read(text).iloc[0])[:10]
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
