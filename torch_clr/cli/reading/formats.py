"""What the readers of all formats share: the user's options, the file that is read, and cells as text."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from itertools import chain
from math import nan
from pathlib import Path
from typing import IO, Any

import pandas as pd

from torch_clr.rules.columns import tidy
from torch_clr.tabular.coding.spelling import TEXT, Hints

CHUNK_CELLS, HEAD_ROWS, LONGEST_CELL = 500_000, 500, 10_000_000
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# In characters. Blocks start small, since often only the first lines are wanted.
_FIRST_BLOCK, _LARGEST_BLOCK = 1 << 13, 1 << 20


@dataclass(frozen=True)
class ReadOptions(Hints):
    """How a file is written. What the user has not said is taken from the file, unless that leaves a doubt."""

    sep: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    skip_rows: int = 0
    skip_footer: int | None = None
    skip_word: tuple[str, ...] = ()
    keep_totals: bool = False
    first_year: int | None = None
    short_rows: bool = False
    names: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.sep is not None and not (len(self.sep) == 1 and self.sep.isascii() and self.sep not in '"\r\n'):
            raise ValueError(f"--sep must be one ASCII character, 'tab' or 'space', got {self.sep!r}")
        if self.thousands and self.thousands == self.decimal:
            raise ValueError(f"--decimal and --thousands are both {self.decimal!r}")
        for pattern in self.date_format:
            if re.search(r"(%[^%]).*\1", pattern):
                raise ValueError(f"--date-format {pattern} has a field twice: %m is the month, and %M the minute")
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ValueError(f"--encoding {self.encoding!r} is unknown; try utf-8, cp1252 or utf-16") from None


class TableFile:
    """A file to read, with all that the user or a model has said of it.

    Attributes
    ----------
    wanted, mentioned : set of str
        In lower case: the names that the table must have, which help to find its header, and all the names that the
        user or the model calls a column by.
    suffix : str
        The suffix that names the format, without any such as ".gz". A folder counts as Parquet.
    remarks : list of str
        What the readers have found without a flag.
    """

    def __init__(
        self, path: Path, options: ReadOptions, wanted: Iterable[str] = (), mentioned: Iterable[str] = ()
    ) -> None:
        self.path, self.options = path, options
        self.wanted = set(map(folded, wanted))
        self.mentioned = self.wanted | set(map(folded, mentioned))
        self.remarks: list[str] = []
        name = path.stem if path.suffix.lower() in (*_OPENERS, ".zip", ".tar") else path.name
        self.suffix = ".parquet" if path.is_dir() else Path(name).suffix.lower()

    def wants(self, cells: Iterable[str]) -> bool:
        """Return whether any of the cells is a `wanted` name."""
        return not self.wanted.isdisjoint(map(folded, cells))

    def blocks(self) -> Iterator[str]:
        """Yield the file's text, which may be compressed, in blocks of whole lines and without a byte-order mark."""
        with read_as("what its name says", self.options.encoding), _unpacked(self.path) as data:
            file, size = io.TextIOWrapper(data, self.options.encoding, newline=""), _FIRST_BLOCK
            yield file.readline().removeprefix("\ufeff")
            while block := file.read(size) + file.readline():
                yield block
                size = min(2 * size, _LARGEST_BLOCK)

    def lines(self) -> Iterator[str]:
        return chain.from_iterable(map(lines_of, self.blocks()))


def lines_of(block: str) -> list[str]:
    """Return the lines of a block. Unlike `str.splitlines`, split only at line feeds and carriage returns."""
    return io.StringIO(block, newline="").readlines()


@contextmanager
def read_as(form: str, encoding: str | None = None) -> Iterator[None]:
    """Within the block, turn any library's error into a ValueError that says the file is not a valid `form`.

    If the file's text is decoded by the user's `encoding`, a failure of that raises a UnicodeError with advice.
    """
    try:
        yield
    except ImportError as error:
        raise ValueError(f"reading {form} needs another package ({error})") from None
    except Exception as error:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.filename):
            raise
        if isinstance(error, UnicodeError) and encoding:
            raise UnicodeError(
                f"this is not {encoding} text: pass --encoding, such as cp1252 (Western Europe), cp1251 (Cyrillic), "
                "gb18030 (Chinese), cp932 (Japanese), cp949 (Korean) or utf-16. The name of a file that is not text "
                "must end in .xlsx, .xlsm, .xls, .parquet, .dta, .sav, .zsav or .sas7bdat"
            ) from None
        raise ValueError(f"this is not {form}, or it is damaged ({error})") from error


@contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    """Open a file's bytes, or those that it holds if its name says that it is compressed, or an archive of one file."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            yield zipped.open(_only_file([each.filename for each in zipped.infolist() if not each.is_dir()]))
    elif ".tar" in map(str.lower, path.suffixes[-2:]):
        with tarfile.open(path) as tar:
            yield tar.extractfile(_only_file([each.name for each in tar if each.isfile()])) or io.BytesIO()
    else:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file


def _only_file(names: list[str]) -> str:
    """Return the one name of a file in an archive. The hidden files that macOS adds don't count."""
    if len(shown := [name for name in names if not Path(name).name.startswith(".")]) != 1:
        raise ValueError(f"the archive must hold one file, but holds {len(shown)}: unpack it")
    return shown[0]


def folded(name: str) -> str:
    """Return a column's name in the form in which names are compared: tidied, and in lower case."""
    return tidy(name).casefold()


def chunk_rows(columns: int) -> int:
    """Return the number of rows in a chunk of a table that has this many columns."""
    return max(CHUNK_CELLS // max(columns, 10), 1)


def as_strings(cells: pd.Series) -> pd.Series:
    """Return a column of any dtype as text."""
    if cells.dtype.kind == "f" and cells.dtype.itemsize < 8:
        # Widened, a float32's 0.2 would be written 0.20000000298023224.
        printed = cells.to_numpy("float32", na_value=nan).astype(str)
        return pd.Series(printed, cells.index, TEXT, cells.name).mask(cells.isna())
    if cells.dtype == object or "binary" in str(cells.dtype):
        cells = cells.astype(object).map(as_written, na_action="ignore")
    return cells if cells.dtype == TEXT else cells.astype(TEXT)


def as_written(cell: Any, point: str = ".") -> str:
    """Return a typed cell as a text file would have it. A duration or a time of day becomes seconds."""
    if isinstance(cell, time) and not cell.tzinfo:
        cell = datetime.combine(datetime.min, cell) - datetime.min
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return "" if pd.isna(cell) else repr(float(cell)).removesuffix(".0").replace(".", point)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, datetime) else str(cell)
