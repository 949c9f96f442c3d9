"""Text with a separator between its cells. Arrow parses the regular parts of a file, and Python's `csv` the rest."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torch_clr.cli.messages import notice
from torch_clr.cli.reading import formats
from torch_clr.cli.reading.advice import place_of
from torch_clr.cli.reading.formats import TableFile, lines_of
from torch_clr.cli.reading.layout import BLANK, VALUE, Body, Part, Row, has_cells
from torch_clr.tabular.coding.spelling import may_hold

# Of two separators that fit equally well, the one that text is less likely to hold comes first.
_SEPARATORS = "\t;|, "
_SNIFFED_CHARACTERS, _SNIFFED_CELLS = 20_000, 50  # of each line
_COMMENT = re.compile(r"#+(\s|$|[^\W\d]+\s)|```")


class Delimited(Body):
    """The cells of a text file. As the separator, a space stands for any run of blanks."""

    sep: str

    def __init__(self, source: TableFile) -> None:
        csv.field_size_limit(formats.LONGEST_CELL)
        self.sep = source.options.sep or _sniffed_separator(source)
        if not (source.options.sep or self.sep == "," or ".tsv" in source.path.name.lower()):
            source.remarks.append({"\t": "tabs", " ": "spaces"}.get(self.sep, repr(self.sep)) + " between the cells")
        # One comma too many may be a decimal one, unless the names are in quotes as R's are.
        is_from_r = self.sep != "," or next(source.blocks()).startswith('"')
        super().__init__(source, chain.from_iterable(parts(source, self.sep, source.options.skip_rows)), is_from_r)
        self.pointed = range(len(self.names) * (self.sep == ";"))

    def check(self, chunk: pd.DataFrame, used: Collection[str]) -> None:
        """Warn of a cell that seems to hold whole rows, as two stray quotation marks in a column would cause."""
        for _, cells in chunk.items():
            long = cells[cells.str.contains("\n", regex=False)].items() if may_hold(cells, "\n") else ()
            if rows := [row for row, cell in long if cell.count(self.sep) == (self._count - 1) * cell.count("\n")]:
                advice = "If a stray quotation mark begins it, correct that"
                notice(f"{place_of(cells[rows])} seems to hold other rows, which are then lost. {advice}")

    def _parts(self) -> Iterator[Part]:
        for part in parts(self.source, self.sep, self._start, self._regular_table):
            yield list(filter(self._is_row, part)) if isinstance(part, list) else part

    def _is_row(self, row: Row) -> bool:
        """Return whether the row is neither blank nor a comment. A row of full width that starts with # may be data."""
        if not (row and _COMMENT.match(row[0])):
            return has_cells(row)
        return len(row) == self._count and (0 not in self._header.numeric or self._header.has_values(["", *row[1:]]))

    def _regular_table(self, block: str) -> pa.Table | None:
        """Return the block as a table if every row is sure to pass `_is_row` and `_checked`, and otherwise None."""
        width = self._header.usual
        if not self._fewest <= width <= self._header.widest or (table := arrow_table(block, self.sep, width)) is None:
            return None
        strays = (pc.not_equal(table[place], "") for place in self._must_be_empty if place < width)
        if any(pc.any(each).as_py() for each in chain(strays, (pc.starts_with(table[0], sign) for sign in "#`"))):
            return None
        blank = table
        for place in range(width):
            if not len(blank := blank.filter(pc.equal(pc.utf8_trim(blank[place], BLANK), ""))):
                return table
        return None


def _sniffed_separator(source: TableFile) -> str:
    """Return the separator that cuts the file's first lines into wanted column names, values and rows of one length.

    Blanks also cut titles and notes into words, so any other separator that yields a wanted name is preferred. The
    lines that a separator leaves whole say nothing for it or against it.
    """
    usual = "\t" if source.suffix in (".tsv", ".tab") else ","
    head = islice(source.lines(), source.options.skip_rows, formats.HEAD_ROWS)
    lines = [line[:_SNIFFED_CHARACTERS].rstrip("\r\n") for line in head if line.strip()]

    def evidence(mark: str) -> tuple[int, ...]:
        spaced = map(_single_spaced, lines) if mark == " " else lines
        rows = [row for row in csv.reader(spaced, delimiter=mark, skipinitialspace=True) if len(row) > 1]
        if len(rows) < min(len(lines), 2) or not rows:
            # The file may be a single column.
            return False, mark == usual and source.wants(line.strip('"# \t') for line in lines), mark == usual, 0
        cells = (cell.strip() for row in rows for cell in row[:_SNIFFED_CELLS])
        has_values = any(VALUE.fullmatch(cell) and "  " not in cell for cell in cells)
        is_named, is_mark = source.wants(cell.strip("# \t") for row in rows for cell in row), mark != " "
        return is_named and is_mark, is_named + has_values, is_mark, max(Counter(map(len, rows)).values())

    return max(_SEPARATORS, key=evidence)


def parts(source: TableFile, sep: str, skip: int, as_table: Callable[[str], Any] | None = None) -> Iterator[Part]:
    """Yield each block of a file as the table that `as_table` makes of its text, or else as a list of rows.

    The first `skip` rows are left out.
    """
    blocks, waiting = source.blocks(), deque[str]()

    def lines() -> Iterator[str]:
        # The reader asks for more lines than are waiting only within a quoted cell.
        while True:
            if not waiting:
                waiting.extend(lines_of(next(blocks, "")))
            if not waiting:
                raise csv.Error
            yield waiting.popleft().replace("\t", " ").strip() + "\n" if sep == " " else waiting.popleft()

    reader = csv.reader(lines(), delimiter=sep, skipinitialspace=True)
    for block in blocks:
        if as_table and not skip and (table := as_table(block)) is not None:
            yield table
            continue
        rows = []
        waiting.extend(lines_of(block))
        try:
            while waiting:
                start = waiting[0]
                rows.append(next(reader))
        except csv.Error:
            cause = f"a quotation mark is never closed, or a cell has over {formats.LONGEST_CELL:,} characters"
            raise ValueError(f"in the row that begins {start[:40]!r}, {cause}: correct the file") from None
        yield rows[skip:]
        skip = max(skip - len(rows), 0)


def arrow_table(block: str, sep: str, width: int) -> pa.Table | None:
    """Return the block as `width` columns of text, or None if Arrow might parse it differently from Python's `csv`."""
    if len(block) > formats.LONGEST_CELL or block.startswith("\ufeff") or (sep == " " and '"' in block):
        return None
    # The added row comes out as the last one, unless the block ends within a quoted cell.
    data = f"{_single_spaced(block) if sep == ' ' else block}\n{sep.join('.' * width)}".encode()
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=sep, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    if not len(table) or table.columns[-1][-1].as_py() != ".":
        return None
    table = table[:-1]
    if any(may_hold(cells, " ") and pc.any(pc.starts_with(cells, " ")).as_py() for cells in table.columns):
        # Arrow does not skip the spaces before a cell, and so would miss a quotation mark that follows them.
        return None if '"' in block else pa.table([pc.ascii_ltrim(cells, " ") for cells in table.columns], names)
    return table


def _single_spaced(block: str) -> str:
    """Return text in aligned columns with one space between the cells, and none at the ends of a line."""
    block = block.replace("\t", " ").replace("\r", "\n")
    while "  " in block:
        block = block.replace("  ", " ")
    return block.replace("\n ", "\n").replace(" \n", "\n").strip(" ")
