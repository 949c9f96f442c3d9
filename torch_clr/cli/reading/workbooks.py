"""One sheet of an Excel workbook, as rows of text."""

import re
import zipfile
from collections.abc import Collection
from itertools import chain, islice
from pathlib import Path

from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from torch_clr.cli.messages import notice
from torch_clr.cli.reading.delimited import Row
from torch_clr.cli.reading.formats import HEAD_ROWS, ReadOptions, cell_text, read_as
from torch_clr.cli.reading.layout import Header, has_cells
from torch_clr.rules.columns import tidy

NO_VALUE = "#NO VALUE"

_POINTED = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_FORMULA = rb"<f(?:[^>]*/>|[^>]*>[^<]*</f>)"
# The type "str" marks a formula whose stored result is text, and that text may be empty.
_UNSTORED = re.compile(rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*>' + _FORMULA + rb"(?:<v ?/>|<v></v>)?</c>")


class Sheet:
    """The sheet that --sheet names, or else the first visible sheet that has a `wanted` column name.

    Attributes
    ----------
    rows : list of list of str
        The rows after any that the `options` skip. A merged cell is repeated in each row that it spans.
    pointed_columns : set of int
        The columns with a cell such as 1.325 that is stored as text, so that its point may stand between thousands.
    """

    def __init__(self, path: Path, options: ReadOptions, wanted: Collection[str]) -> None:
        point = options.spellings("number")[0].decimal
        with read_as("an Excel workbook"), path.open("rb") as file:
            # Given a path, calamine would go by the suffix, which is often wrong.
            book = CalamineWorkbook.from_filelike(file)
            sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
            names = [each.name for each in sheets]
            visible = [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
            chosen = [name for name in names if name == options.sheet] if options.sheet else visible or names
            loaded = (book.get_sheet_by_name(name, load_merged_cells=True) for name in chosen)
            sheet = max(loaded, key=lambda each: _suitability(each, wanted), default=None)
        if sheet is None:
            raise ValueError(f"there is no sheet {options.sheet!r}; --sheet takes one of {names}")
        if options.sheet is None and len(names) > 1:
            notice(f"read {sheet.name!r}, of the sheets {names}; --sheet chooses another")
        cells = sheet.to_python(skip_empty_area=False)
        self.pointed_columns = {
            column
            for row in cells
            for column, cell in enumerate(row)
            if isinstance(cell, str) and _POINTED.search(cell)
        }
        rows = [[cell_text(cell, point) for cell in row] for row in cells]
        _mark_unstored_formulas(rows, path)
        for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
            for row in rows[top + 1 : bottom + 1]:
                if any(row) and column < len(row):
                    row[column] = rows[top][column]
        self.rows = rows[options.skip_rows :]


def _suitability(sheet: CalamineSheet, wanted: Collection[str]) -> tuple[bool, ...]:
    """Return a key that is greatest for a sheet with numbers under a header that has a `wanted` name.

    A sheet that describes the columns has their names too, but in its rows and not in its header.
    """
    rows = ([cell_text(cell) for cell in row] for row in sheet.to_python(nrows=HEAD_ROWS))
    if not (head := list(islice(filter(has_cells, rows), HEAD_ROWS))):
        return ()
    header = Header(head, ReadOptions(), (), (), is_from_r=False)
    in_header, anywhere = (
        any(tidy(cell).casefold() in wanted for cell in cells) for cells in (header.names, chain(*head))
    )
    return in_header and bool(header.numeric), in_header, anywhere


def _mark_unstored_formulas(rows: list[Row], path: Path) -> None:
    """Write `NO_VALUE` into each empty cell at which any sheet of the workbook has a formula with no stored result.

    Only a program that does not calculate saves such a formula, and calamine gives it as an empty cell.
    """
    if not zipfile.is_zipfile(path):
        return
    with read_as("an Excel workbook"), zipfile.ZipFile(path) as archive:
        parts = (archive.read(name) for name in archive.namelist() if name.startswith("xl/worksheets/"))
        for letters, number in chain.from_iterable(map(_UNSTORED.findall, parts)):
            column = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1])) - 1
            for row in rows[int(number) - 1 : int(number)]:
                row += [""] * (column + 1 - len(row))
                row[column] = row[column] or NO_VALUE
