"""Find the table in a text file or a sheet: its `Header`, and below that its `Body` of checked rows."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice, takewhile
from statistics import median_high, mode
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from torch_clr.cli.messages import counted, notice
from torch_clr.cli.reading.cells import Cells
from torch_clr.cli.reading.formats import HEAD_ROWS, TableFile, chunk_rows, folded
from torch_clr.cli.reading.totals import TOTAL
from torch_clr.tabular.coding.spelling import MARKERS, TEXT

Row = list[str]
# A piece of a file: a table whose rows need no check, or else a list of rows.
Part: TypeAlias = pa.Table | list[Row]

# A cell that is a number or a date.
VALUE = re.compile(r"[-+−$€£]?[.,]?\d[-+\d.,:/eET%\s]*")
# The characters of a blank row or a ruled line.
BLANK = " \t\n\r\u00a0-=+:"
_WORD = re.compile(r"\W*[^\W\d]")
_MOST_DESCRIPTIONS = 3
_LONGEST_FOOTER = 100_000


class Header:
    """The column names and the layout of a table, as inferred from the first `rows` of its file that have cells.

    `is_from_r` says whether a first column that the header gives no place may be R's row names. What is left out is
    added to the remarks of the `source`.

    Attributes
    ----------
    names : list of str
        Those of the header if there `is_present` one, or else column1, column2 and so on.
    start : int
        The number of rows above the values.
    usual, widest : int
        The number of cells that most rows have, and that a row may have.
    numeric : list of int
        The columns that hold mostly numbers or dates.
    """

    def __init__(self, rows: list[Row], source: TableFile, is_from_r: bool = False) -> None:
        if not rows:
            raise ValueError("there is no header and no row")
        self._rows = rows = [[cell.strip() for cell in row] for row in rows]
        self._source, self._options, body = source, source.options, _typical_rows(rows)
        self.usual, self._filled = mode(map(len, body)), median_high(sum(map(bool, row)) for row in body)
        votes = Counter(column for row in body[:30] for column, cell in enumerate(row) if VALUE.fullmatch(cell))
        self.numeric = [column for column, count in sorted(votes.items()) if 2 * count > len(body[:30])]

        place, self.is_present = self._place()
        self.start = place + self.is_present
        source.remarks += [f"{counted(place, 'line')} of text left out above the table"] * (place > 0)
        given = len(self._options.names)
        least = given * self._options.short_rows
        if not self.is_present:
            self.widest = max(len(rows[place]), least)
            used = max(column for row in rows[place:] for column, cell in enumerate(row[: self.widest]) if cell)
            self.names = [f"column{column + 1}" for column in range(max(used + 1, least))]
            source.remarks += ["no header, so the columns are column1, column2 and so on"] * (not given)
            return
        names = self._uncommented(rows[place])
        if skipped := list(takewhile(self._describes, rows[self.start : -1][:_MOST_DESCRIPTIONS])):
            self.start += len(skipped)
            lines, first = counted(len(skipped), "line"), next(filter(None, skipped[0]))[:40]
            source.remarks.append(f"{lines} of units or notes left out under the header, from {first!r}")
        labels = [row[0] for row in rows[self.start :] if len(row) == len(names) + 1 and row[-1]]
        self.names = [""] * (is_from_r and len(set(labels)) == len(rows) - self.start > 0) + names
        # Separators may end the header, the other rows, or both.
        self.widest = max(len(self.names), self.usual, least)
        while len(self.names) > given > 0 and not self.names[-1]:
            self.names.pop()
        self.names += [""] * (min(given, self.widest) - len(self.names))

    def has_values(self, row: Row) -> bool:
        """Return whether most of the row's filled cells in the `numeric` columns are numbers or dates.

        If the user has given the columns' names, one such cell is enough.
        """
        cells = self._numeric_cells(row)
        return sum(bool(VALUE.fullmatch(cell)) for cell in cells) > (0 if self._options.names else len(cells) / 2)

    def _numeric_cells(self, row: Row) -> list[str]:
        cells = (row[column].strip() for column in self.numeric if column < len(row))
        return [cell for cell in cells if cell.lower() not in ("", *MARKERS)]

    def _describes(self, row: Row) -> bool:
        """Return whether a row under the header holds units or notes, and not data.

        A lone stray word, or a word that recurs in other rows, may mark a missing cell instead.
        """
        cells = [cell for cell in self._numeric_cells(row) if cell not in self._options.missing]
        if len(cells) < 2 or any(map(VALUE.fullmatch, cells)) or not any(map(_WORD.match, cells)):
            return False
        return sum(not set(cells).isdisjoint(self._numeric_cells(other)) for other in self._rows[self.start :]) == 1

    def _uncommented(self, row: Row) -> Row:
        """Return the header without the "#" that NumPy puts before it. In "# of rooms" the sign is kept."""
        if row[0] == "#" and len(row) > self.usual:
            return row[1:]
        name = re.sub(r"^#+(?: (?!of )|(?=[^\W\d]))", "", row[0])
        return [row[0] if folded(row[0]) in self._source.mentioned or name in row else name, *row[1:]]

    def _place(self) -> tuple[int, bool]:
        """Return the index of the header row and True or, if there is none, that of the first data row and False."""
        rows, width = self._rows, self.usual

        def fullness(place: int) -> tuple[bool, int]:
            # The first column may have no name.
            row = rows[place]
            return not row[0].startswith("#") or len(row) == width + (row[0] == "#"), sum(map(bool, row[1:width]))

        wide = [place for place, row in enumerate(rows) if 2 * sum(map(bool, row)) > self._filled]
        first = next((place for place in wide if self.has_values(rows[place])), len(rows))
        naming = [place for place, row in enumerate(rows) if self._source.wants(row)]
        above = [place for place in wide if place < first and fullness(place)[0]]
        if any(re.fullmatch(r"column\d+", name) for name in self._source.wanted):
            # Only the user can know that a comment with one word for each column is no header.
            above = [place for place in above if not rows[place][0].startswith("#")]
        # Names can look like values. They are known by being asked for, or by counting up from 0 or from a year.
        numbers = [int(cell) for row in rows[first : first + 1] for cell in row if re.fullmatch("[0-9]{1,4}", cell)]
        counts = set(np.diff(numbers)) == {1} and len(numbers) >= len(self.numeric) and not 0 < numbers[0] < 1800
        is_named = first in naming or (counts and not self._options.names)
        for places in ([place for place in naming if not self.has_values(rows[place])], above, [first] * is_named):
            if places:
                return max(places, key=fullness), True
        return next((place for place, row in enumerate(rows) if len(row) == width and self.has_values(row)), 0), False


def _typical_rows(rows: list[Row]) -> list[Row]:
    """Return the later half of the rows, which is below any title. Notes at the end, however many, are left out."""
    filled = [sum(map(bool, row)) for row in rows]
    most = max(filled)
    end = max(place for place, row in enumerate(rows) if 2 * filled[place] > most or any(map(VALUE.fullmatch, row)))
    return rows[(end + 1) // 2 : end + 1]


def has_cells(row: Row) -> bool:
    """Return whether a row holds data, and is neither blank nor a ruled line. Short dashes count as missing cells."""
    return bool("".join(row).strip(BLANK)) or 0 < max(map(len, map(str.strip, ["", *row]))) < 3


class Body(Cells):
    """The cells below the header of a text file or a sheet. `rows` has all rows after those that the user skips."""

    def __init__(self, source: TableFile, rows: Iterable[Row], is_from_r: bool = False) -> None:
        numbered = enumerate(rows, source.options.skip_rows + 1)
        head = dict(islice(((number, row) for number, row in numbered if has_cells(row)), HEAD_ROWS))
        self._header = header = Header(list(head.values()), source, is_from_r)
        super().__init__(source, header.names)
        self.has_header, self._count = header.is_present, len(self.names)
        # The number of the file's rows, empty ones included, that are above the values.
        self._start = [self.options.skip_rows, *head][header.start]
        named = [place for place, name in enumerate(self.names) if name] or range(self._count)
        self._fewest = named[-1] + 1
        # A cell without a name may have been pushed there by a separator too many.
        self._must_be_empty = [place for place in range(named[0], header.widest) if place not in named]

    def _parts(self) -> Iterator[Part]:
        """Yield the rows below the header in parts, without the empty rows and the comments."""
        raise NotImplementedError

    def _chunks(self) -> Iterator[pd.DataFrame]:
        size, held, read = chunk_rows(self._count), self._table([], 0), 0
        for part in self._parts():
            # The footer may be ragged, so it is cut before any check.
            part = part[: max(self._kept - read, 0)] if self.options.skip_footer else part
            held, read = pa.concat_tables([held, self._table(part, read)]), read + len(part)
            while len(held) >= size:
                yield _frame(held[:size])
                held = held[size:]
        yield _frame(held)

    def as_footer(self, row: Row, number: int) -> str:
        count, longest = 1 - number, 0 if number == 1 else 1 if self._has_data(row) else _LONGEST_FOOTER
        for part in self._parts():
            if (count := count + len(part)) > longest:
                return ""
        return f"pass --skip-footer {count} if totals, notes or a second table begin there, or "

    @cached_property
    def _kept(self) -> int:
        """The number of rows above the footer. Counting them takes one pass over the file."""
        footer, count = self.options.skip_footer or 0, 0
        last: deque[Row] = deque(maxlen=footer)
        for part in self._parts():
            count, end = count + len(part), part[max(len(part) - footer, 0) :]
            last.extend(end if isinstance(end, list) else (list(row.values()) for row in end.to_pylist()))
        if footer > 1 and (lost := len(list(takewhile(self._has_data, last)))):
            notice(f"--skip-footer dropped {counted(lost, 'row')} that may be data: it counts no empty line or comment")
        return count - footer

    def _has_data(self, row: Row) -> bool:
        """Return whether the row is of full width and has a number or a date, but no label such as "Total"."""
        return len(row) >= self._fewest and any(map(VALUE.fullmatch, row)) and not any(map(TOTAL.fullmatch, row))

    def _table(self, part: Part, above: int) -> pa.Table:
        """Return a part as a table with one column for each name. `above` counts the rows before the part."""
        if isinstance(part, list):
            rows = (self._checked(row, number) for number, row in enumerate(part, above + 1))
            cells = pa.array(list(chain.from_iterable(rows)), pa.large_string())
            columns = [cells.take(np.arange(place, len(cells), self._count)) for place in range(self._count)]
        else:
            empty = [pa.repeat(pa.scalar("", pa.large_string()), len(part))] if part.num_columns < self._count else []
            columns = (part.columns + empty * self._count)[: self._count]
        return pa.table(columns, list(map(str, range(self._count))))

    def _checked(self, row: Row, number: int) -> Row:
        """Return the row with one cell for each name, or raise a ValueError if it has lost or gained a cell."""
        is_long = len(row) > self._header.widest or (not self.options.names and "".join(row[self._count :]).strip())
        if is_long or (len(row) < self._fewest and not self.options.short_rows):
            advice = (
                "quote those that hold the separator, or pass another --sep. If only some rows have the last columns, "
                f"name all {len(row)} with --names, and pass --short-rows"
            )
            if len(row) == number == 1:
                advice = "pass --sep if another separator stands between them, as in --sep space"
            elif len(row) < self._fewest:
                advice = "pass --short-rows if the row lacks its last cells"
            size = f"{counted(len(row), 'cell')} for {self._count} columns"
            advice = self.as_footer(row, number) + advice
            raise ValueError(f"row {number}, which begins {row[0][:40]!r}, has {size}: {advice}")
        for place in self._must_be_empty:
            if place < len(row) and row[place].strip():
                raise ValueError(
                    f"column {place + 1} has cells but no name, as in row {number}: quote any cell there that holds "
                    f"the separator, or name all {max(place + 1, self._count)} columns with --names"
                )
        return row if len(row) == self._count else (row + [""] * self._count)[: self._count]


def _frame(table: pa.Table) -> pd.DataFrame:
    return table.combine_chunks().to_pandas(types_mapper=lambda _: TEXT, use_threads=False)
