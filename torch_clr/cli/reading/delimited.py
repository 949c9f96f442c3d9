"""Text with a separator between its cells. Arrow parses the regular parts of a file, and Python's `csv` the rest."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torch_clr.cli.reading import formats
from torch_clr.cli.reading.formats import ReadOptions

Row = list[str]

# A cell that is a number or a date.
VALUE = re.compile(r"[-+−$€£]?[.,]?\d[-+\d.,:/eET%\s]*")
# Of two separators that fit equally well, the one that text is less likely to hold comes first.
_SEPARATORS = "\t;|, "
_SNIFFED_CHARACTERS, _SNIFFED_CELLS = 20_000, 50  # of each line


def sniff_separator(path: Path, options: ReadOptions, wanted: Collection[str]) -> str:
    """Return the separator that cuts the file's first lines into `wanted` column names, values and rows of one length.

    A space stands for any run of blanks. Blanks also cut titles and notes into words, so any other separator that
    yields a wanted name is preferred. The lines that a separator leaves whole say nothing for it or against it.
    """
    usual = "\t" if {".tsv", ".tab"} & {suffix.lower() for suffix in path.suffixes} else ","
    head = islice(formats.text_lines(path, options.encoding), options.skip_rows, formats.HEAD_ROWS)
    lines = [line[:_SNIFFED_CHARACTERS].rstrip("\r\n") for line in head if line.strip()]
    csv.field_size_limit(formats.LONGEST_CELL)

    def has_name(rows: list[Row]) -> bool:
        return any(cell.strip("# \t").casefold() in wanted for row in rows for cell in row)

    def evidence(mark: str) -> tuple[int, ...]:
        spaced = (line.replace("\t", " ").strip() for line in lines) if mark == " " else lines
        rows = [row for row in csv.reader(spaced, delimiter=mark, skipinitialspace=True) if len(row) > 1]
        if len(rows) < min(len(lines), 2) or not rows:
            # The file may be a single column.
            return False, mark == usual and has_name([[line.strip('"') for line in lines]]), mark == usual, 0
        cells = (cell.strip() for row in rows for cell in row[:_SNIFFED_CELLS])
        has_values = any(VALUE.fullmatch(cell) and "  " not in cell for cell in cells)
        is_named, is_mark = has_name(rows), mark != " "
        return is_named and is_mark, is_named + has_values, is_mark, max(Counter(map(len, rows)).values())

    return max(_SEPARATORS, key=evidence)


class Delimited:
    """An iterator over the rows of a delimited text file, from its first line that is not skipped."""

    def __init__(self, path: Path, options: ReadOptions, sep: str) -> None:
        self._blocks, self._sep = formats.text_blocks(path, options.encoding), sep
        # The lines that have left `_blocks` and are not yet parsed.
        self._waiting: deque[str] = deque()
        self._has_ended = False
        csv.field_size_limit(formats.LONGEST_CELL)
        self._reader = csv.reader(self._lines(), delimiter=sep, skipinitialspace=True)
        deque(islice(self, options.skip_rows), maxlen=0)

    def __iter__(self) -> Iterator[Row]:
        return self

    def __next__(self) -> Row:
        try:
            row = next(self._reader)
        except csv.Error:
            longest = f"{formats.LONGEST_CELL:,}"
            raise ValueError(f"a cell has over {longest} characters, or a quotation mark is never closed") from None
        if row and self._has_ended:
            raise ValueError(f"a quotation mark is never closed, before {row[-1][:40]!r}: correct the file")
        return row

    def parts(self, width: int, accepts: Callable[[pa.Table], bool]) -> Iterator[pa.Table | list[Row]]:
        """Yield the remaining rows in blocks.

        A block is an Arrow table if its rows all have `width` cells and `accepts` passes it, and otherwise a list of
        rows.
        """
        while True:
            rows = []
            while self._waiting:
                rows.append(next(self))
            yield rows
            if (block := next(self._blocks, None)) is None:
                return
            if (table := self._table(block, width)) is not None and accepts(table):
                yield table
            else:
                self._waiting.extend(formats.lines_of(block))

    def _lines(self) -> Iterator[str]:
        while True:
            while self._waiting:
                line = self._waiting.popleft()
                yield line.replace("\t", " ").strip() + "\n" if self._sep == " " else line
            if (block := next(self._blocks, None)) is None:
                self._has_ended = True
                return
            self._waiting.extend(formats.lines_of(block))

    def _table(self, block: str, width: int) -> pa.Table | None:
        """Return the block as columns of text, or None if Arrow might parse it differently from Python's `csv`."""
        if len(block) > formats.LONGEST_CELL or block.startswith("\ufeff") or (self._sep == " " and '"' in block):
            return None
        block = _single_spaced(block) if self._sep == " " else block
        # The added row comes out as the last one, unless the block ends within a quoted cell.
        data = f"{block}\n{self._sep.join('.' * width)}".encode()
        names = list(map(str, range(width)))
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=self._sep,
                    quote_char='"',
                    double_quote=True,
                    escape_char=False,
                    newlines_in_values=True,
                    ignore_empty_lines=True,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.large_string()), strings_can_be_null=False, check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        if not len(table) or table.columns[-1][-1].as_py() != ".":
            return None
        table = table[:-1]
        if " " in block and any(pc.any(pc.starts_with(cells, " ")).as_py() for cells in table.columns):
            # Arrow does not skip the spaces before a cell, and so would miss a quotation mark that follows them.
            return None if '"' in block else pa.table([pc.ascii_ltrim(cells, " ") for cells in table.columns], names)
        return table


def _single_spaced(block: str) -> str:
    """Return text in aligned columns with one space between the cells, and none at the ends of a line."""
    block = block.replace("\t", " ").replace("\r", "\n")
    while "  " in block:
        block = block.replace("  ", " ")
    return block.replace("\n ", "\n").replace(" \n", "\n").strip(" ")
