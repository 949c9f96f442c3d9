"""Find the table among a file's rows: its header, its body, and nothing above or below them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from statistics import median_high, mode

import numpy as np
import pandas as pd
import pyarrow as pa

from torch_clr.cli.reading import formats
from torch_clr.cli.reading.options import ReadOptions
from torch_clr.tabular.coding.spelling import MARKERS, TEXT

_NO_NAME = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
_VALUE = re.compile(r"[-+−$€£]?[.,]?\d[-+\d.,:/eET%\s]*")
_COMMENT = re.compile(r"#+(\s|$|[^\W\d]+\s)|```")
_BLANK = " \t\n\r\u00a0-=+:"
_OTHER_FORMATS = (".ods", ".xlsb", ".json", ".jsonl", ".feather", ".zst", ".rds", ".rdata", ".sas7bdat")


def tidy(text: str) -> str:
    """A name or a category without the differences that no one can see."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()


def is_unnamed(name: str) -> bool:
    """Whether this is no name, or the one that pandas gives to a saved index."""
    return bool(_NO_NAME.fullmatch(name))


class Cells:
    """A file's cells under their names, in chunks that can be read again. No chunk is empty, but an only one.

    Cells are text, untrimmed, except in the formats that have types. Empty rows are dropped, and the index numbers the
    other rows from 1. The `wanted` names help to find the header. `remarks` says what was found without a flag.
    """

    def __init__(self, path: Path, options: ReadOptions, wanted: Collection[str] = ()) -> None:
        self.path, self.options, self.sep, self.has_header = path, options, options.sep or ",", True
        self.remarks: list[str] = []
        suffix = formats.PARQUET[0] if path.is_dir() else path.suffix.lower()
        wanted = {tidy(name).casefold() for name in wanted}
        if suffix in _OTHER_FORMATS:
            raise ValueError(f"{suffix} files are not read: save the table as .csv, .xlsx or .parquet")
        self._study = formats.study_table(path) if suffix in formats.STUDIES else None
        self._sheet = formats.sheet_rows(path, options, wanted) if suffix in formats.WORKBOOKS else None
        self._is_typed = self._study is not None or suffix in formats.PARQUET
        self.is_sheet, self.is_csv = self._sheet is not None, not self._is_typed and self._sheet is None
        if self.is_csv and not options.sep:
            self.sep = formats.sniff_separator(path, options, wanted)
            if self.sep != "," and ".tsv" not in path.name.lower():
                self.remarks.append({"\t": "tabs", " ": "spaces"}.get(self.sep, repr(self.sep)) + " between the cells")
        self._header = header = list(next(self._typed())) if self._is_typed else self._find_header(wanted)
        if options.names and len(options.names) != len(header):
            raise ValueError(f"--names gives {len(options.names)} names, but the table has {len(header)} columns")
        self.names = [tidy(name) for name in options.names or header]
        for name, count in Counter(self.names).items():
            if count > 1 and name:
                raise ValueError(f"{count} columns are named {name!r}: rename them, or name all columns with --names")

    def __iter__(self) -> Iterator[pd.DataFrame]:
        first, footer = 1, self.options.skip_footer
        last = sum(map(len, self._typed())) - footer if self._is_typed and footer else None
        for chunk in self._typed() if self._is_typed else self._text():
            if self._is_typed and list(chunk) != self._header:
                raise ValueError(f"the files of this folder differ in their columns: {self._header}, {list(chunk)}")
            chunk = chunk.set_axis(self.names, axis=1).set_axis(pd.RangeIndex(first, first + len(chunk))).loc[:last]
            first += len(chunk)
            if len(chunk):
                yield chunk
        if first == 1:
            yield chunk

    def _typed(self) -> Iterator[pd.DataFrame]:
        return formats.parquet_chunks(self.path) if self._study is None else iter([self._study])

    def _rows(self) -> Iterator[list[str]]:
        rows = formats.csv_rows(self.path, self.options, self.sep) if self._sheet is None else self._sheet
        # A row of long dashes is a line under the header, and one of short dashes has missing cells.
        return (row for row in rows if "".join(row).strip(_BLANK) or 0 < max(map(len, map(str.strip, ["", *row]))) < 3)

    def _find_header(self, wanted: set[str]) -> list[str]:
        rows = list(islice(self._rows(), formats.HEAD_ROWS))
        if not rows:
            raise ValueError("there is no header and no row")
        rows, width = [[cell.strip() for cell in row] for row in rows], mode(map(len, rows[len(rows) // 2 :]))
        place, self.has_header = _header_place(rows, wanted, bool(self.options.names))
        self._start, header = place + self.has_header, rows[place]
        if place:
            self.remarks.append(f"{place} line{'s' * (place > 1)} of text left out above the table")
        if not self.has_header:
            self._width = len(header)
            self.remarks += ["no header, so the columns are column1, column2 and so on"] * (not self.options.names)
            used = max(column for row in rows[place:] for column, cell in enumerate(row[: self._width]) if cell)
            return [f"column{column + 1}" for column in range(used + 1)]
        # NumPy writes the header as a comment. In "# of rooms", the sign is part of the name.
        if header[0] == "#" and len(header) > width:
            header = header[1:]
        elif header[0].casefold() not in wanted:
            header[0] = re.sub("^# (?!of )", "", header[0])
        # R gives the column of row names no place in the header.
        labels = [row[0] for row in rows[self._start :] if len(row) == len(header) + 1 and row[-1]]
        # One comma too many may be a decimal one, unless the names are in quotes as R's are.
        if len(set(labels)) == len(rows) - self._start > 0:
            header = [""] * (self.sep != "," or next(formats.text_lines(self.path, self.options))[0] == '"') + header
        # Separators may end the header, the other rows, or both.
        self._width = max(len(header), width)
        while self.options.names and header[-1:] == [""]:
            header.pop()
        return header

    def _text(self) -> Iterator[pd.DataFrame]:
        rows, size, count = self._body(), formats.chunk_rows(len(self.names)), len(self.names)
        while True:
            # Flat, since a chunk of lists would keep the garbage collector busy.
            cells = pa.array(list(chain.from_iterable(islice(rows, size))), pa.large_string())
            columns = {place: cells.take(np.arange(place, len(cells), count)) for place in range(count)}
            yield pd.DataFrame({place: pd.array(column, TEXT) for place, column in columns.items()})
            if len(cells) < size * count:
                return

    def _body(self) -> Iterator[list[str]]:
        """Rows with one cell for each name. A row that lost or gained a cell has the others under the wrong names."""
        count = len(self.names)
        named = [place for place, name in enumerate(self.names) if name] or range(count)
        nameless = [place for place in range(named[0], count) if place not in named]
        below = islice(self._rows(), self._start, None)
        # The footer may be ragged, so it is cut before any check: the rows end when those ahead of them do.
        rows, ahead = tee(row for row in below if len(row) == count or not _COMMENT.match(row[0]))
        for number, (row, _) in enumerate(zip(rows, islice(ahead, self.options.skip_footer, None), strict=False), 1):
            if len(row) != count:
                place = f"row {number}, which begins {row[0][:40]!r}, has {len(row)} cells for {count} columns"
                if len(row) > self._width or "".join(row[count:]).strip():
                    raise ValueError(f"{place}: quote those that hold the separator, or pass --sep, as in --sep space")
                if len(row) <= named[-1] and not self.options.short_rows:
                    advice = "--short-rows if it lacks the last ones, or --skip-footer N if the last N rows are notes"
                    raise ValueError(f"{place}: pass {advice}")
                row = (row + [""] * count)[:count]
            for column in nameless:
                if row[column].strip():
                    raise ValueError(f"column {column + 1} has cells but no name: name it, or all columns with --names")
            yield row


def _header_place(rows: list[list[str]], wanted: set[str], named: bool) -> tuple[int, bool]:
    """The index of the header and True, or that of the first row of values and False."""
    body = rows[len(rows) // 2 :]
    width, usual = mode(map(len, body)), median_high(sum(map(bool, row)) for row in body)
    votes = Counter(column for row in body[:30] for column, cell in enumerate(row) if _VALUE.fullmatch(cell))
    numeric = [column for column, count in sorted(votes.items()) if 2 * count > len(body[:30])]

    def has_values(row: list[str]) -> bool:
        cells = [row[column] for column in numeric if column < len(row) and row[column].lower() not in ("", *MARKERS)]
        return sum(bool(_VALUE.fullmatch(cell)) for cell in cells) > (0 if named else len(cells) / 2)

    def fullness(place: int) -> tuple[bool, int]:
        # The first column may have no name.
        row = rows[place]
        return not row[0].startswith("#") or len(row) == width + (row[0] == "#"), sum(map(bool, row[1:width]))

    wide = [place for place, row in enumerate(rows) if 2 * sum(map(bool, row)) > usual]
    first = next((place for place in wide if has_values(rows[place])), len(rows))
    naming = [place for place, row in enumerate(rows) if any(tidy(cell).casefold() in wanted for cell in row)]
    above = [place for place in wide if place < first and fullness(place)[0]]
    # Names can look like values. They are known by being asked for, or by counting up from 0 or from a year.
    numbers = [int(cell) for row in rows[first : first + 1] for cell in row if re.fullmatch("[0-9]{1,4}", cell)]
    counts = not named and set(np.diff(numbers)) == {1} and len(numbers) >= len(numeric) and not 0 < numbers[0] < 1800
    for places in ([p for p in naming if not has_values(rows[p])], above, [first] * (first in naming or counts)):
        if places:
            return max(places, key=fullness), True
    return next((place for place, row in enumerate(rows) if len(row) == width and has_values(row)), 0), False
