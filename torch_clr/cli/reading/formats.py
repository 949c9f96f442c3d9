"""The rows of a CSV, Excel or Parquet file, in chunks, before anything is made of them."""

import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from gzip import BadGzipFile
from lzma import LZMAError
from pathlib import Path
from tarfile import TarError
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from torch_clr.cli.reading.options import ReadOptions
from torch_clr.support.notices import FitWarning

TEXT = pd.StringDtype("pyarrow")
PARQUET_SUFFIXES = (".parquet", ".pq")
EXCEL_SUFFIXES = (".xlsx", ".xlsm")
CHUNK_CELLS = 500_000


def separator(path: Path, options: ReadOptions) -> str:
    return options.sep or ("\t" if {".tsv", ".tab"} & {suffix.lower() for suffix in path.suffixes} else ",")


def csv_rows(path: Path, options: ReadOptions, mark_absent: bool = False) -> Iterator[pd.DataFrame]:
    """Every cell as text, from the header on.

    The fast parser pads a short row with empty cells. With `mark_absent` the slow one runs, which pads it with NA.
    """
    sep = separator(path, options)
    with (
        _csv_errors(options),
        pd.read_csv(
            path,
            sep=sep,
            encoding=options.encoding,
            skiprows=options.skip_rows,
            skipinitialspace=True,
            header=None,
            dtype=TEXT,
            na_filter=False,
            iterator=True,
            engine="python" if mark_absent else "c",
        ) as reader,
    ):
        header = reader.get_chunk(1)
        if options.sep is None:
            _check_separator(header.iloc[0].tolist(), sep)
        yield header
        reader.chunksize = _chunk_rows(header.shape[1])
        yield from reader


def excel_rows(path: Path, options: ReadOptions) -> pd.DataFrame:
    """One sheet with every cell as text, from the header on. A workbook cannot be read in parts."""
    try:
        with pd.ExcelFile(path, engine="openpyxl") as book:
            names = [str(name) for name in book.sheet_names]
            if options.sheet is None and len(names) > 1:
                notice = f"read the first of the sheets {names}; --sheet chooses another"
                warnings.warn(notice, FitWarning, stacklevel=2)
            if options.sheet not in (None, *names):
                raise ValueError(f"there is no sheet {options.sheet!r}; --sheet takes one of {names}")
            sheet = pd.read_excel(
                book, options.sheet or 0, header=None, skiprows=options.skip_rows, dtype=object, na_filter=False
            )
    except (BadZipFile, KeyError, ParseError) as error:
        raise ValueError(f"this is not an Excel workbook, or it is damaged ({error})") from None
    return sheet.map(lambda cell: _as_text(cell, options.point)).astype(TEXT)


def parquet_rows(path: Path) -> Iterator[pd.DataFrame]:
    """Chunks with the file's own names and types. There is one at least, so that an empty file has names too."""
    try:
        # Without these two settings, Arrow holds whole row groups in memory.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16) as file:
            batches = file.iter_batches(_chunk_rows(len(file.schema_arrow)), use_threads=False)
            for batch in batches if file.metadata.num_rows else [file.schema_arrow.empty_table()]:
                yield batch.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    except pa.ArrowException as error:
        raise ValueError(f"this is not a Parquet file, or it is damaged ({error})") from None


def _chunk_rows(columns: int) -> int:
    return max(CHUNK_CELLS // max(columns, 10), 1)


def _as_text(cell: object, point: str) -> str:
    if isinstance(cell, float):
        return "" if pd.isna(cell) else repr(cell).replace(".", point)
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, datetime) else str(cell)


def _check_separator(names: list[str], sep: str) -> None:
    line = sep.join(names)
    other = max(",;\t|".replace(sep, ""), key=line.count)
    if line.count(other) >= len(names):
        flag = "tab" if other == "\t" else repr(other)
        flag += " (and --decimal ',' for numbers like 1,5)" if other == ";" else ""
        raise ValueError(
            f"the first line, {line[:60]!r}, seems to be separated by {other!r}: pass --sep {flag}, "
            "or --skip-rows if it is a title"
        )


@contextmanager
def _csv_errors(options: ReadOptions) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise ValueError(
            f"this is not {options.encoding} text: pass --encoding, such as cp1252 or utf-16 for a file from Windows "
            "(Parquet and Excel files must be named .parquet and .xlsx)"
        ) from None
    except (BadGzipFile, BadZipFile, EOFError, LZMAError, TarError, zlib.error) as error:
        raise ValueError(f"the compressed file is damaged ({error})") from None
    except pd.errors.EmptyDataError:
        raise ValueError("there is no header and no row") from None
    except pd.errors.ParserError as error:
        ragged = re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error))
        if not ragged:
            raise ValueError(f"a quotation mark is misplaced or never closed ({error})") from None
        expected, line, found = map(int, ragged.groups())
        advice = "quote the cells that hold the separator, or pass --sep"
        if expected < found - 1 or expected == 1:
            advice = f"if the lines above it are a title, pass --skip-rows {line - 1}; otherwise {advice}"
        raise ValueError(f"line {line} has {found} cells, but the first line has {expected}: {advice}") from None
