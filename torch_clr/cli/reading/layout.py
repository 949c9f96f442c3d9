"""Find the table among a file's rows: its header, its body, and nothing above or below them."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from torch_clr.cli.reading import formats
from torch_clr.cli.reading.options import ReadOptions
from torch_clr.support.notices import FitWarning

_NO_NAME = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
_OTHER_FORMATS = (".xls", ".ods", ".json", ".jsonl", ".feather", ".zst")


def tidy(text: str) -> str:
    """A name or a category without the differences that no one can see."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()


def is_unnamed(name: str) -> bool:
    """Whether this is no name, or the one that pandas gives to a saved index."""
    return bool(_NO_NAME.fullmatch(name))


class Cells:
    """A file's cells under their names, in chunks that can be read again.

    Cells are text, untrimmed, except in Parquet's typed columns. Empty rows are dropped, and the index numbers
    the other rows from 1, below the header.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.options = path, options
        suffix = path.suffix.lower()
        if suffix in _OTHER_FORMATS:
            raise ValueError(f"{suffix} files are not read: save the table as .csv, .xlsx or .parquet")
        self._sheet = formats.excel_rows(path, options) if suffix in formats.EXCEL_SUFFIXES else None
        self._is_parquet = suffix in formats.PARQUET_SUFFIXES
        self._may_have_short_rows = self._sheet is None and not self._is_parquet and not options.short_rows

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for chunk in self._chunks():
            _check_names(list(chunk.columns))
            if self._may_have_short_rows and (chunk.iloc[:, -1] == "").any():
                self._refuse_short_rows()
            if self._sheet is None and not self._is_parquet:
                _warn_of_swallowed_rows(chunk, formats.separator(self.path, self.options))
            yield chunk

    def _chunks(self, mark_absent: bool = False) -> Iterator[pd.DataFrame]:
        if self._is_parquet:
            chunks = formats.parquet_rows(self.path)
        elif self._sheet is not None:
            chunks = _under_header([self._sheet], self.options.skip_rows)
        else:
            chunks = _under_header(formats.csv_rows(self.path, self.options, mark_absent), self.options.skip_rows)
        first = 1
        for chunk in _without_footer(chunks, self.options.skip_footer or 0):
            chunk.index = pd.RangeIndex(first, first + len(chunk))
            chunk.columns = pd.Index([tidy(name) for name in chunk.columns])
            first += len(chunk)
            yield chunk

    def _refuse_short_rows(self) -> None:
        """A row that lost a cell has its other cells under the wrong names."""
        for chunk in self._chunks(mark_absent=True):
            short = chunk[chunk.iloc[:, -1].isna()]
            if len(short):
                cells = short.iloc[0].dropna()
                raise ValueError(
                    f"row {short.index[0]}, which begins {cells.iloc[0][:40]!r}, has {len(cells)} of "
                    f"{chunk.shape[1]} cells: pass --short-rows if its last cells are the missing ones, "
                    "or --skip-footer N if the last N rows are notes"
                )
        self._may_have_short_rows = False


def _under_header(chunks: Iterable[pd.DataFrame], skipped: int) -> Iterator[pd.DataFrame]:
    """Drop the empty rows, and name the columns after the first row that is left."""
    header = None
    for chunk in chunks:
        filled = chunk.apply(lambda cells: cells.str.strip().fillna("") != "").astype(bool)
        chunk = chunk[filled.any(axis=1)]
        if header is None and len(chunk):
            header, chunk = chunk.iloc[0].fillna(""), chunk.iloc[1:]
        if header is not None:
            _check_header(header, filled, skipped)
            yield chunk.set_axis(header.tolist(), axis=1)
    if header is None:
        raise ValueError("there is no header and no row")


def _check_header(header: pd.Series, filled: pd.DataFrame, skipped: int) -> None:
    """Every column with cells has a name. The first may do without: that is how an index is saved."""
    named = header.str.strip() != ""
    used = named.index[named | filled.any()]
    nameless = [column for column in used[1:] if not named[column]]
    if nameless:
        fullest = int(filled.sum(axis=1).idxmax())
        count = skipped + fullest if 0 < fullest < 50 else "N"
        raise ValueError(
            f"column {nameless[0] + 1} has cells but no name in the header, which begins {header[named].iloc[0][:40]!r}"
            f": name it, or pass --skip-rows {count} if that line is a title"
        )


def _check_names(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1 and name:
            raise ValueError(f"{count} columns are named {name!r}: rename them, or pass --skip-rows if it is a title")


def _warn_of_swallowed_rows(chunk: pd.DataFrame, sep: str) -> None:
    """Two stray quotation marks in a column make one cell of all between them, and leave a well-formed table."""
    for name, cells in chunk.items():
        long = cells[cells.str.contains("\n", regex=False)]
        swallowed = [row for row, cell in long.items() if cell.count(sep) == (chunk.shape[1] - 1) * cell.count("\n")]
        if swallowed:
            notice = (
                f"column {name!r}, row {swallowed[0]}: the cell seems to hold other rows of the table, which are "
                "then lost. If a stray quotation mark begins it, correct the file"
            )
            warnings.warn(notice, FitWarning, stacklevel=2)


def _without_footer(chunks: Iterator[pd.DataFrame], footer: int) -> Iterator[pd.DataFrame]:
    """All but the last `footer` rows. No chunk is empty, unless it is the only one."""
    held = next(chunks)
    for chunk in chunks:
        if len(held) and len(chunk) > footer:
            yield held
            held = chunk
        else:
            held = pd.concat([held, chunk]) if len(held) else chunk
    yield held.iloc[: max(len(held) - footer, 0)]
