"""A sheet of an Excel workbook, as rows of text."""

from collections.abc import Collection
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from torch_clr.cli.messages import notice
from torch_clr.cli.reading.formats import cell_text, read_as
from torch_clr.cli.reading.options import ReadOptions

NO_VALUE = "#NO VALUE"


def sheet_rows(path: Path, options: ReadOptions, wanted: Collection[str]) -> list[list[str]]:
    """Return all rows of one sheet as text. Without --sheet, that is the first sheet with a `wanted` name."""
    with path.open("rb") as file:
        # The first bytes tell, since a workbook in the old format may hold a zip archive further on.
        engine = "openpyxl" if file.read(2) == b"PK" else "calamine"
    with read_as("an Excel workbook"), pd.ExcelFile(path, engine) as book:
        names, point = book.sheet_names, options.spellings("number")[0].decimal

        def read(name: str, rows: int | None = None) -> list[list[str]]:
            sheet = pd.read_excel(book, name, header=None, dtype=object, na_filter=False, nrows=rows)
            return [[cell_text(cell, point) for cell in row] for row in sheet.to_numpy()]

        naming = (name for name in names if any(cell.strip().casefold() in wanted for cell in chain(*read(name, 50))))
        name = options.sheet or next(naming, names[0])
        rows = read(name) if name in names else []
        if any("" in row for row in rows):
            if engine == "openpyxl":
                _mark_formulas(rows, path, book.book[name])
            _fill_merged(rows, path, name)
    if name not in names:
        raise ValueError(f"there is no sheet {name!r}; --sheet takes one of {names}")
    if options.sheet is None and len(names) > 1:
        notice(f"read {name!r}, of the sheets {names}; --sheet chooses another")
    return rows[options.skip_rows :]


def _mark_formulas(rows: list[list[str]], path: Path, values: Any) -> None:
    """Write `NO_VALUE` into the cells whose formulas have no stored result, which would otherwise look empty."""
    from openpyxl import load_workbook

    with path.open("rb") as file, closing(load_workbook(file, read_only=True)) as book:
        book[values.title].reset_dimensions()
        for row, stored, written in zip(rows, values.rows, book[values.title].rows, strict=False):
            for place, (value, formula) in enumerate(zip(stored[: len(row)], written, strict=False)):
                if formula.data_type == "f" and value.value is None and value.data_type == "n":
                    row[place] = NO_VALUE


def _fill_merged(rows: list[list[str]], path: Path, name: str) -> None:
    """Repeat a merged cell's text in each row that it spans, except empty rows. It is not repeated across columns."""
    from python_calamine import CalamineWorkbook

    with path.open("rb") as file:
        merged = CalamineWorkbook.from_filelike(file).get_sheet_by_name(name).merged_cell_ranges
    for (top, column), (bottom, _) in merged or ():
        for row in rows[top + 1 : bottom + 1]:
            if any(row) and column < len(row):
                row[column] = rows[top][column]
