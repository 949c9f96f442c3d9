"""Find the header among the first rows of a text file or a sheet, and the row at which the values begin."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import takewhile
from statistics import median_high, mode

import numpy as np

from torch_clr.cli.reading.options import ReadOptions
from torch_clr.rules.values import tidy
from torch_clr.tabular.coding.spelling import MARKERS

_VALUE = re.compile(r"[-+−$€£]?[.,]?\d[-+\d.,:/eET%\s]*")
_WORD = re.compile(r"\W*[^\W\d]")
_MOST_DESCRIPTIONS = 3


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
        self._options, body = options, rows[len(rows) // 2 :]
        self.usual, self._filled = mode(map(len, body)), median_high(sum(map(bool, row)) for row in body)
        votes = Counter(column for row in body[:30] for column, cell in enumerate(row) if _VALUE.fullmatch(cell))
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
            self.names = [f"column{column + 1}" for column in range(used + 1)]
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
        self.widest = max(len(self.names), self.usual)
        while len(self.names) > len(options.names) > 0 and not self.names[-1]:
            self.names.pop()
        self.names += [""] * (min(len(options.names), self.widest) - len(self.names))

    def has_values(self, row: list[str]) -> bool:
        """Return whether the row has numbers or dates in the columns where the other rows do."""
        cells = self._numeric_cells(row)
        return sum(bool(_VALUE.fullmatch(cell)) for cell in cells) > (0 if self._options.names else len(cells) / 2)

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
        if len(cells) < 2 or any(map(_VALUE.fullmatch, cells)) or not any(map(_WORD.match, cells)):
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


def _lines(count: int) -> str:
    return f"{count} line{'s' * (count > 1)}"
