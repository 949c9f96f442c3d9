"""One sheet of an Excel workbook, as rows of text."""

import posixpath
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from xml.etree.ElementTree import fromstring

import pandas as pd
from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from torch_clr.cli.messages import notice
from torch_clr.cli.reading.formats import HEAD_ROWS, ReadOptions, TableFile, as_written, read_as
from torch_clr.cli.reading.layout import Body, Header, Part, has_cells

_NO_VALUE = "#NO VALUE"
_POINTED = re.compile(r"[1-9]\d{0,2}\.\d{3}")
# The type "str" marks a formula whose stored result is text, and that text may be empty.
_UNSTORED = rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f(?:[^>]*/>|[^>]*>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'


class Sheet(Body):
    """The cells of the sheet that --sheet names, or else of the first visible sheet that has a wanted column name.

    A merged cell is repeated in each row that it spans. The `pointed` columns are those with a cell such as 1.325 that
    is stored as text.
    """

    def __init__(self, source: TableFile) -> None:
        sheet, point = _chosen_sheet(source), source.options.spellings("number")[0].decimal
        cells = sheet.to_python(skip_empty_area=False)
        texts = ((column, cell) for row in cells for column, cell in enumerate(row) if isinstance(cell, str))
        self.pointed = {column for column, cell in texts if _POINTED.search(cell)}
        self._rows = rows = [[as_written(cell, point) for cell in row] for row in cells]
        for number, column in _unstored_formulas(source.path, sheet.name):
            for row in rows[number : number + 1]:
                row += [""] * (column + 1 - len(row))
                row[column] = _NO_VALUE
        for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
            for row in rows[top + 1 : bottom + 1]:
                if any(row) and column < len(row):
                    row[column] = rows[top][column]
        super().__init__(source, rows[source.options.skip_rows :])
        # No cell of a sheet is pushed aside, so the columns without a name may hold anything, and must be told apart.
        self._must_be_empty = list(range(self._count, self._header.widest))
        for place in [place for place, name in enumerate(self.names) if not name][1:]:
            self.names[place] = f"Unnamed: {place}"

    def check(self, chunk: pd.DataFrame, used: Collection[str]) -> None:
        """Raise a ValueError if a column that is used has a formula with no stored value."""
        for name in used:
            if len(rows := chunk.index[chunk[name] == _NO_VALUE]):
                advice = "open the workbook in a spreadsheet program, and save it again"
                raise ValueError(f"column {name!r}, row {rows[0]} is a formula with no stored value: {advice}")

    def _parts(self) -> Iterator[Part]:
        yield list(filter(has_cells, self._rows[self._start :]))


def _chosen_sheet(source: TableFile) -> CalamineSheet:
    asked = source.options.sheet
    with read_as("an Excel workbook"), source.path.open("rb") as file:
        # Given a path, calamine would go by the suffix, which is often wrong.
        book = CalamineWorkbook.from_filelike(file)
        sheets = {each.name: each.visible for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet}
        visible = [name for name in sheets if sheets[name] == SheetVisibleEnum.Visible]
        chosen = sheets.keys() & {asked} if asked else visible or sheets
        loaded = (book.get_sheet_by_name(name, load_merged_cells=True) for name in chosen)
        sheet = max(loaded, key=lambda each: _suitability(each, source), default=None)
    if sheet is None:
        raise ValueError(f"there is no sheet {asked!r}; --sheet takes one of {list(sheets)}")
    if asked is None and len(sheets) > 1:
        notice(f"read {sheet.name!r}, of the sheets {list(sheets)}; --sheet chooses another")
    return sheet


def _suitability(sheet: CalamineSheet, source: TableFile) -> tuple[bool, ...]:
    """Return a key that is greatest for a sheet with numbers under a header that has a wanted name.

    A sheet that describes the columns has their names too, but in its rows and not in its header.
    """
    rows = ([as_written(cell) for cell in row] for row in sheet.to_python(nrows=HEAD_ROWS))
    if not (head := list(filter(has_cells, rows))):
        return ()
    header = Header(head, TableFile(source.path, ReadOptions()))
    return source.wants(header.names) and bool(header.numeric), source.wants(header.names), source.wants(chain(*head))


def _unstored_formulas(path: Path, sheet: str) -> Iterator[tuple[int, int]]:
    """Yield the row and the column, from 0, of each formula in the named sheet that has no stored result.

    Only a program that does not calculate saves such a formula, and calamine gives it as an empty cell.
    """
    # An old workbook is no archive, though it may hold one.
    with read_as("an Excel workbook"), suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(path) as archive:
        book, links = (fromstring(archive.read(name)) for name in ("xl/workbook.xml", "xl/_rels/workbook.xml.rels"))
        sheets = {each.get("name"): each.attrib for each in book.iterfind(".//{*}sheet")}
        parts = {each.get("Id"): each.attrib["Target"] for each in links}
        link = next(value for key, value in sheets[sheet].items() if key.endswith("}id"))
        for letters, number in re.findall(_UNSTORED, archive.read(posixpath.join("/xl", parts[link])[1:])):
            column = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1]))
            yield int(number) - 1, column - 1
