"""What each format's own reader gives: rows of text from CSV files and workbooks, and typed chunks from the rest."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime, time, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from zipfile import is_zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
from pandas.io.common import get_handle

from torch_clr.cli.messages import notice
from torch_clr.cli.reading.options import ReadOptions
from torch_clr.tabular.coding.spelling import TEXT

WORKBOOKS = (".xlsx", ".xlsm", ".xls")
PARQUET = (".parquet", ".pq")
STUDIES = {".dta": "a Stata file", ".sav": "an SPSS file", ".zsav": "an SPSS file", ".arff": "an ARFF file"}
_ALIGNED = re.compile(r"\d\.? {2,}-?\d")
NO_VALUE = "#NO VALUE"
CHUNK_CELLS, HEAD_ROWS, LONGEST_CELL = 500_000, 500, 10_000_000


def chunk_rows(columns: int) -> int:
    return max(CHUNK_CELLS // max(columns, 10), 1)


def sniff_separator(path: Path, options: ReadOptions, wanted: Collection[str]) -> str:
    """The separator, among those that leave one of the `wanted` names whole. A space stands for any run of blanks."""
    usual = "\t" if {".tsv", ".tab"} & {suffix.lower() for suffix in path.suffixes} else ","
    lines = [line[:20_000] for line in islice(text_lines(path, options), options.skip_rows, HEAD_ROWS) if line.strip()]
    marks = [mark for mark in ",;\t| " if any(mark in line for line in lines)]
    cells = {mark: {cell.strip('"# \t\r\n').casefold() for row in lines for cell in row.split(mark)} for mark in marks}
    whole = [mark for mark in marks if not cells[mark].isdisjoint(wanted)]
    # In aligned columns a tab is one more blank. A word of a longer name is also whole between blanks.
    is_aligned = whole == [" "] or (not whole and all(_ALIGNED.search(line) for line in lines[-5:]))
    marks = [mark for mark in marks if mark != "\t"] if is_aligned else whole or marks
    if len(marks) == 1 and marks != [" "]:
        return marks[0]
    import clevercsv

    # The last of these lines are below any title.
    sample = "".join(lines[-30:] if len(lines) > 100 else lines).replace("\0", "")
    dialect = clevercsv.Sniffer().sniff(sample, marks) if marks else None
    return (dialect and dialect.delimiter) or usual


def csv_rows(path: Path, options: ReadOptions, sep: str) -> Iterator[list[str]]:
    lines: Iterable[str] = text_lines(path, options)
    if sep == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    csv.field_size_limit(LONGEST_CELL)
    # The added line comes out as an empty row, unless a quoted cell is still open.
    reader, row = csv.reader(chain(lines, ["\n"]), delimiter=sep, skipinitialspace=True), []
    try:
        for row in islice(reader, options.skip_rows, None):
            yield row
    except csv.Error:
        raise ValueError(f"a cell has over {LONGEST_CELL:,} characters, or a quotation mark is never closed") from None
    if row:
        raise ValueError(f"a quotation mark is never closed, before {row[-1][:40]!r}: correct the file")


def sheet_rows(path: Path, options: ReadOptions, wanted: Collection[str]) -> list[list[str]]:
    """One sheet with every cell as text: by default, the first that has a `wanted` name. It cannot be read in parts."""
    engine = "openpyxl" if is_zipfile(path) else "calamine"
    with _read_as("an Excel workbook"), pd.ExcelFile(path, engine) as book:
        names, point = book.sheet_names, options.spellings("number")[0].decimal

        def read(name: str, rows: int | None = None) -> list[list[str]]:
            sheet = pd.read_excel(book, name, header=None, dtype=object, na_filter=False, nrows=rows)
            return [[_cell_text(cell, point) for cell in row] for row in sheet.to_numpy()]

        naming = (name for name in names if any(cell.strip().casefold() in wanted for cell in chain(*read(name, 50))))
        name = options.sheet or next(naming, names[0])
        rows = read(name) if name in names else []
        if engine == "openpyxl" and any("" in row for row in rows):
            _mark_formulas(rows, path, book.book[name])
    if name not in names:
        raise ValueError(f"there is no sheet {name!r}; --sheet takes one of {names}")
    if options.sheet is None and len(names) > 1:
        notice(f"read {name!r}, of the sheets {names}; --sheet chooses another")
    return rows[options.skip_rows :]


def parquet_chunks(path: Path) -> Iterator[pd.DataFrame]:
    """A file, or a folder of them, in which a subfolder named key=value adds a column. There is a chunk at least."""
    with _read_as("a Parquet file or a folder of them"):
        for name in pyarrow.dataset.dataset(path, format="parquet").files or [path]:
            keys = [unquote(part).split("=", 1) for part in Path(name).relative_to(path).parent.parts if "=" in part]
            # Without these two settings, Arrow holds whole row groups in memory.
            with pq.ParquetFile(name, pre_buffer=False, buffer_size=1 << 16) as file:
                batches = file.iter_batches(chunk_rows(len(file.schema_arrow)), use_threads=False)
                for batch in batches if file.metadata.num_rows else [file.schema_arrow.empty_table()]:
                    chunk = _frame(batch)
                    for key, value in keys:
                        chunk[key] = pd.Series(value.replace("__HIVE_DEFAULT_PARTITION__", ""), chunk.index, TEXT)
                    yield chunk


def study_table(path: Path) -> pd.DataFrame:
    """A Stata, SPSS or ARFF file, whole. Labels take the place of the values that have them."""
    suffix = path.suffix.lower()
    with _read_as(STUDIES[suffix]):
        if suffix == ".arff":
            from scipy.io.arff import loadarff

            frame = pd.DataFrame(loadarff(path)[0]).replace(b"?", None)
        else:
            frame = pd.read_stata(path) if suffix == ".dta" else pd.read_spss(path)
        return frame.apply(lambda cells: as_text(cells) if cells.dtype.kind == "O" else cells)


def as_text(cells: pd.Series) -> pd.Series:
    has_bytes = cells.dtype == object or "binary" in str(cells.dtype)
    return (cells.astype(object).map(_cell_text, na_action="ignore") if has_bytes else cells).astype(TEXT)


def _frame(batch: Any) -> pd.DataFrame:
    # pandas can't compute on Arrow's views, so they become the types that they show.
    plain = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
    schema = pa.schema([field.with_type(plain.get(field.type, field.type)) for field in batch.schema])
    return batch.cast(schema).to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)


def text_lines(path: Path, options: ReadOptions) -> Iterator[str]:
    try:
        with _read_as("what its name says"), get_handle(path, "r", encoding=options.encoding, compression="infer") as f:
            yield f.handle.readline().removeprefix("\ufeff")
            yield from f.handle
    except ValueError as error:
        if not isinstance(error.__cause__, UnicodeError):
            raise
        raise UnicodeError(
            f"this is not {options.encoding} text: pass --encoding, such as cp1252 or utf-16 for a file from Windows. "
            f"The name of a file that is not text must end in {', '.join((*WORKBOOKS, PARQUET[0], *STUDIES))}"
        ) from None


def _cell_text(cell: Any, point: str = ".") -> str:
    if isinstance(cell, time) and not cell.tzinfo:
        cell = datetime.combine(datetime.min, cell) - datetime.min
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return "" if pd.isna(cell) else repr(float(cell)).removesuffix(".0").replace(".", point)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, datetime) else str(cell)


def _mark_formulas(rows: list[list[str]], path: Path, values: Any) -> None:
    """A program that writes formulas does not work them out, and they would pass for empty cells."""
    from openpyxl import load_workbook

    with path.open("rb") as file, closing(load_workbook(file, read_only=True)) as book:
        book[values.title].reset_dimensions()
        for row, stored, written in zip(rows, values.rows, book[values.title].rows, strict=False):
            for place, (value, formula) in enumerate(zip(stored[: len(row)], written, strict=False)):
                if formula.data_type == "f" and value.value is None and value.data_type == "n":
                    row[place] = NO_VALUE


@contextmanager
def _read_as(form: str) -> Iterator[None]:
    """Each library has errors of its own for a damaged file."""
    try:
        yield
    except ImportError as error:
        raise ValueError(f"reading {form} needs another package ({error})") from None
    except Exception as error:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.filename):
            raise
        raise ValueError(f"this is not {form}, or it is damaged ({error})") from error
