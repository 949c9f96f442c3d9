"""Find the table in a text file or a sheet: its `Header`, and below that its `Body` of checked rows."""

import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from itertools import chain, islice, takewhile
from statistics import median_high, mode

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torch_clr.cli.messages import notice
from torch_clr.cli.reading import formats
from torch_clr.cli.reading.delimited import VALUE, Delimited, Row
from torch_clr.cli.reading.formats import ReadOptions
from torch_clr.cli.reading.totals import TOTAL
from torch_clr.rules.columns import tidy
from torch_clr.tabular.coding.spelling import MARKERS, TEXT

_WORD = re.compile(r"\W*[^\W\d]")
_MOST_DESCRIPTIONS = 3

_COMMENT = re.compile(r"#+(\s|$|[^\W\d]+\s)|```")
_BLANK = " \t\n\r\u00a0-=+:"
# After an error, this many rows are searched for its cause.
_SEARCHED_ROWS = 100_000


class Header:
    """The column names and the layout of a table, as inferred from the first rows of its file.

    Parameters
    ----------
    wanted, mentioned : collection of str
        In lower case: the names that the header should have, and all that the user or the model calls a column by.
    is_from_r : bool
        Whether a first column that the header gives no place may be R's row names.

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
    remarks : list of str
        What was left out.
    """

    def __init__(
        self,
        rows: list[list[str]],
        options: ReadOptions,
        wanted: Collection[str],
        mentioned: Collection[str],
        is_from_r: bool,
    ) -> None:
        if not rows:
            raise ValueError("there is no header and no row")
        self._rows = rows = [[cell.strip() for cell in row] for row in rows]
        self._options, body = options, _typical_rows(rows)
        self.usual, self._filled = mode(map(len, body)), median_high(sum(map(bool, row)) for row in body)
        votes = Counter(column for row in body[:30] for column, cell in enumerate(row) if VALUE.fullmatch(cell))
        self.numeric = [column for column, count in sorted(votes.items()) if 2 * count > len(body[:30])]

        place, self.is_present = self._place(wanted)
        self._row = rows[place] if self.is_present else []
        self.start, self.remarks = (
            place + self.is_present,
            [f"{_lines(place)} of text left out above the table"] * (place > 0),
        )
        if not self.is_present:
            self.widest = len(rows[place])
            used = max(column for row in rows[place:] for column, cell in enumerate(row[: self.widest]) if cell)
            count = max(used + 1, len(options.names) * options.short_rows)
            self.names, self.widest = [f"column{column + 1}" for column in range(count)], max(self.widest, count)
            self.remarks += ["no header, so the columns are column1, column2 and so on"] * (not options.names)
            return
        names = self._uncommented(rows[place], mentioned)
        if skipped := list(takewhile(self._describes, rows[self.start : -1][:_MOST_DESCRIPTIONS])):
            self.start += len(skipped)
            example = next(filter(None, skipped[0]))[:40]
            self.remarks.append(f"{_lines(len(skipped))} of units or notes left out under the header, from {example!r}")
        labels = [row[0] for row in rows[self.start :] if len(row) == len(names) + 1 and row[-1]]
        self.names = [""] * (is_from_r and len(set(labels)) == len(rows) - self.start > 0) + names
        # Separators may end the header, the other rows, or both.
        self.widest = max(len(self.names), self.usual, len(options.names) * options.short_rows)
        while len(self.names) > len(options.names) > 0 and not self.names[-1]:
            self.names.pop()
        self.names += [""] * (min(len(options.names), self.widest) - len(self.names))

    def has_values(self, row: list[str]) -> bool:
        """Return whether most of the row's filled cells in the `numeric` columns are numbers or dates.

        If the user has given the columns' names, one such cell is enough.
        """
        cells = self._numeric_cells(row)
        return sum(bool(VALUE.fullmatch(cell)) for cell in cells) > (0 if self._options.names else len(cells) / 2)

    def is_another(self, row: list[str], follows_gap: bool) -> bool:
        """Return whether the row is a second table's header: this header again, or words after an empty line."""
        if list(filter(None, map(str.strip, row))) == list(filter(None, self._row)):
            return True
        cells = [cell for cell in self._numeric_cells(row) if cell not in self._options.missing]
        return follows_gap and len(set(cells)) == len(cells) > 1 and all(map(_WORD.match, cells))

    def _numeric_cells(self, row: list[str]) -> list[str]:
        cells = (row[column].strip() for column in self.numeric if column < len(row))
        return [cell for cell in cells if cell.lower() not in ("", *MARKERS)]

    def _describes(self, row: list[str]) -> bool:
        """Return whether a row under the header holds units or notes, and not data.

        A lone stray word, or a word that recurs in other rows, may mark a missing cell instead.
        """
        cells = [cell for cell in self._numeric_cells(row) if cell not in self._options.missing]
        if len(cells) < 2 or any(map(VALUE.fullmatch, cells)) or not any(map(_WORD.match, cells)):
            return False
        return sum(not set(cells).isdisjoint(self._numeric_cells(other)) for other in self._rows[self.start :]) == 1

    def _uncommented(self, row: list[str], mentioned: Collection[str]) -> list[str]:
        """Return the header without the "#" that NumPy puts before it. In "# of rooms" the sign is kept."""
        if row[0] == "#" and len(row) > self.usual:
            return row[1:]
        name = re.sub(r"^#+(?: (?!of )|(?=[^\W\d]))", "", row[0])
        return [row[0] if tidy(row[0]).casefold() in mentioned or name in row else name, *row[1:]]

    def _place(self, wanted: Collection[str]) -> tuple[int, bool]:
        """Return the index of the header row and True or, if there is none, that of the first data row and False."""
        rows, width = self._rows, self.usual

        def fullness(place: int) -> tuple[bool, int]:
            # The first column may have no name.
            row = rows[place]
            return not row[0].startswith("#") or len(row) == width + (row[0] == "#"), sum(map(bool, row[1:width]))

        wide = [place for place, row in enumerate(rows) if 2 * sum(map(bool, row)) > self._filled]
        first = next((place for place in wide if self.has_values(rows[place])), len(rows))
        naming = [place for place, row in enumerate(rows) if any(tidy(cell).casefold() in wanted for cell in row)]
        above = [place for place in wide if place < first and fullness(place)[0]]
        if any(re.fullmatch(r"column\d+", name) for name in wanted):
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


def _lines(count: int) -> str:
    return f"{count} line{'s' * (count > 1)}"


def has_cells(row: Row) -> bool:
    """Return whether a row holds data, and is neither blank nor a ruled line. Short dashes count as missing cells."""
    return bool("".join(row).strip(_BLANK)) or 0 < max(map(len, map(str.strip, ["", *row]))) < 3


class Body:
    """The rows below the header, as chunks of text with a column for each name.

    The last chunk may be empty. Each call of `rows` must read the file anew.
    """

    def __init__(
        self, rows: Callable[[], Iterator[Row]], header: Header, names: list[str], options: ReadOptions, is_sheet: bool
    ) -> None:
        self._rows, self._header, self._options, self._is_sheet = rows, header, options, is_sheet
        self._count = len(names)
        named = [place for place, name in enumerate(names) if name] or range(self._count)
        self._fewest = named[-1] + 1
        # In a text file, a cell without a name may have been pushed there by a separator too many.
        self._must_be_empty = [place for place in range(named[0], header.widest) if place not in named]
        if is_sheet:
            self._must_be_empty = list(range(self._count, header.widest))

    def __iter__(self) -> Iterator[pd.DataFrame]:
        size, held, read = formats.chunk_rows(self._count), self._table([], 0), 0
        for part in self._parts():
            # The footer may be ragged, so it is cut before any check.
            part = part[: max(self._kept - read, 0)] if self._options.skip_footer else part
            held, read = pa.concat_tables([held, self._table(part, read)]), read + len(part)
            while len(held) >= size:
                yield _frame(held[:size])
                held = held[size:]
        yield _frame(held)

    def refuse_second_table(self) -> None:
        """Raise a ValueError if a second header follows, which would explain a row that does not fit."""
        number, last_values, follows_gap = 0, 0, False
        for row in islice(self._below_header(), _SEARCHED_ROWS):
            if not self._is_row(row):
                follows_gap = True
                continue
            number += 1
            if self._options.skip_footer and number > self._kept:
                return
            if self._header.is_another(row, follows_gap):
                raise ValueError(
                    f"row {number} looks like a header, so a second table seems to begin at row {last_values + 1}: "
                    f"pass {self._as_footer(last_values + 1)}, or delete that header if both are one table"
                )
            if len(row) >= self._fewest and self._header.has_values(row):
                last_values, follows_gap = number, False

    @cached_property
    def _kept(self) -> int:
        """The number of rows above the footer. Counting them takes one pass over the file."""
        footer, count = self._options.skip_footer or 0, 0
        last: deque[Row] = deque(maxlen=footer)
        for part in self._parts():
            count, end = count + len(part), part[max(len(part) - footer, 0) :]
            last.extend(end if isinstance(end, list) else (list(row.values()) for row in end.to_pylist()))
        if footer > 1 and (lost := len(list(takewhile(self._is_data, last)))):
            rows = "1 row that looks" if lost == 1 else f"{lost:,} rows that look"
            notice(f"--skip-footer {footer} dropped {rows} like data; it does not count empty lines and comments")
        return count - footer

    def _is_data(self, row: Row) -> bool:
        return len(row) >= self._fewest and self._header.has_values(row) and not any(map(TOTAL.fullmatch, row))

    def _below_header(self) -> Iterator[Row]:
        rows = self._rows()
        deque(islice(filter(has_cells, rows), self._header.start), maxlen=0)
        return rows

    def _parts(self) -> Iterator[pa.Table | list[Row]]:
        rows = self._below_header()
        for part in rows.parts(self._header.usual, self._is_regular) if isinstance(rows, Delimited) else [list(rows)]:
            yield list(filter(self._is_row, part)) if isinstance(part, list) else part

    def _is_row(self, row: Row) -> bool:
        """Return whether the row is neither blank nor a comment. A row of full width that starts with # may be data."""
        if not has_cells(row):
            return False
        if self._is_sheet or not _COMMENT.match(row[0]):
            return True
        return len(row) == self._count and (0 not in self._header.numeric or self._header.has_values(["", *row[1:]]))

    def _is_regular(self, table: pa.Table) -> bool:
        """Return whether every row is sure to pass `_is_row` and `_checked`, so that no row needs its own check."""
        columns = table.columns
        if not self._fewest <= len(columns) <= self._header.widest:
            return False
        if any(
            pc.any(pc.not_equal(columns[place], "")).as_py() for place in self._must_be_empty if place < len(columns)
        ):
            return False
        if any(pc.any(pc.starts_with(columns[0], sign)).as_py() for sign in "#`"):
            return False
        for place in range(len(columns)):
            table = table.filter(pc.equal(pc.utf8_trim(table[place], _BLANK), ""))
            if not len(table):
                return True
        return False

    def _table(self, part: pa.Table | list[Row], above: int) -> pa.Table:
        """Return a block of rows as a table with one column for each name. `above` counts the rows before it."""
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
        is_long = len(row) > self._header.widest or (not self._options.names and "".join(row[self._count :]).strip())
        if is_long or (len(row) < self._fewest and not self._options.short_rows):
            self.refuse_second_table()
            advice = (
                "quote those that hold the separator, or pass another --sep. If only some rows have the last columns, "
                f"name all {len(row)} with --names, and pass --short-rows"
            )
            if len(row) == number == 1:
                advice = "pass --sep if another separator stands between them, as in --sep space"
            elif len(row) < self._fewest:
                advice = f"pass {self._as_footer(number)}, or --short-rows if the row lacks its last cells"
            size = f"{len(row)} cell{'s' * (len(row) > 1)} for {self._count} columns"
            raise ValueError(f"row {number}, which begins {row[0][:40]!r}, has {size}: {advice}")
        for place in self._must_be_empty:
            if place < len(row) and row[place].strip():
                raise ValueError(
                    f"column {place + 1} has cells but no name, as in row {number}: quote any cell there that holds "
                    f"the separator, or name all {max(place + 1, self._count)} columns with --names"
                )
        return row if len(row) == self._count else (row + [""] * self._count)[: self._count]

    def _as_footer(self, number: int) -> str:
        count = sum(1 for _ in islice(filter(self._is_row, self._below_header()), _SEARCHED_ROWS))
        if count < _SEARCHED_ROWS:
            return f"--skip-footer {count - number + 1} if the table ends above it"
        return "--skip-footer N if the last N rows are no part of the table"


def _frame(table: pa.Table) -> pd.DataFrame:
    columns = {place: pd.array(cells.combine_chunks(), TEXT) for place, cells in enumerate(table.columns)}
    return pd.DataFrame(columns, copy=False)
