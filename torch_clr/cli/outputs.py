"""Where results go: paths that are checked before any work, and tables that are written chunk by chunk."""

import csv
import io
import json
import math
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow.csv import WriteOptions, write_csv

from torch_clr.cli.messages import notice
from torch_clr.cli.reading.formats import as_strings
from torch_clr.support.files import FileKind, check_replaceable, replacing
from torch_clr.tabular.coding.spelling import may_hold

# A spreadsheet runs a cell that begins like this, unless it is a signed number or a lone sign.
# With \s in a pattern, pandas leaves Arrow's matcher for Python's, which is ten times slower.
_SIGNS = "-+=@\t\r"
_FORMULA = f"[ \n]*[{_SIGNS}]"
_SIGNED_NUMBER = " *[-+][$€£]?[0-9.,'\u00a0\u202f ]*(?:[0-9][eE][-+]?[0-9]+)?[%$€£]? *"
# The first record of a CSV file ends at the first line break outside quotes.
_FIRST_RECORD = re.compile(r'(?:"[^"]*"|[^"\r\n])*+')
_LONGEST_HEADER = 1 << 22


def table_kind(name: str, has_header: Callable[[list[str]], bool]) -> FileKind:
    """Return a `FileKind` called `name`, which matches a table file if `has_header` accepts its list of column names.

    A file that holds an empty JSON array matches too.
    """

    def matches(path: Path) -> bool:
        try:
            names = _column_names(path)
        except ValueError:
            return False
        return names is None or has_header(names)

    return FileKind(name, matches)


def check_outputs(arguments: Namespace, **kinds: FileKind) -> None:
    """Raise an error if an output is unwritable, or would replace an input, another output or a foreign file.

    Each keyword is the name of a flag that takes an output file, with the kind of file that the output may replace.
    """
    inputs = [getattr(arguments, key) for key in ("model", "table") if key in arguments]
    taken = [Path(name) for name in inputs if name != "-"]
    for key, kind in kinds.items():
        if (name := getattr(arguments, key)) is None:
            continue
        path = Path(name)
        if name == "-" or name.endswith((os.sep, "/")) or (path.exists() and not path.is_file()):
            raise ValueError(f"--{key} {name}: this must be the name of a file")
        if not path.parent.is_dir():
            raise ValueError(f"--{key} {name}: the folder {path.parent} does not exist")
        if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
            raise ValueError(f"--{key} {name}: no permission to write there")
        if any(_same_file(path, other) for other in taken) or ("-" in inputs and _is_standard_input(path)):
            raise ValueError(f"--{key} {name}: this would overwrite an input or another output; choose another name")
        check_replaceable(name, kind)
        taken.append(path)


def check_json_output(arguments: Namespace) -> None:
    """Raise a ValueError if --json is given with an --out whose suffix names another format."""
    if arguments.json and arguments.out and not arguments.out.lower().endswith(".json"):
        raise ValueError(f"--out {arguments.out}: with --json, the name must end in .json")


def fresh_names(wanted: list[str], taken: Iterable[str]) -> list[str]:
    """Return names for new columns that differ, in any letter case, from the existing names `taken`.

    They are the `wanted` names or, with a notice if any of those is taken, all of them with one suffix such as "_2".
    """
    folded = {name.casefold() for name in taken}
    choices = chain([wanted], ([f"{name}_{number}" for name in wanted] for number in count(2)))
    names = next(names for names in choices if folded.isdisjoint(map(str.casefold, names)))
    if names != wanted:
        clash = min(folded.intersection(map(str.casefold, wanted)))
        notice(f"the table has a column {clash!r}, so the new ones are {', '.join(names)}")
    return names


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False))


def write_table(
    chunks: Iterator[pd.DataFrame],
    out: str | None,
    kind: FileKind,
    as_json: bool = False,
    sep: str = ",",
    decimal: str = ".",
) -> None:
    """Write one chunk of rows or more as a table to the file `out`, or for None to standard output.

    The file's suffix decides the format. Standard output gets CSV, or JSON with `as_json`. `sep` and `decimal` are the
    separator and the decimal mark of text, but a .tsv file always has tabs and a .csv file never. An existing file is
    replaced only if it is of this `kind`.
    """
    # The first chunk shows most bad input, and by then nothing has been printed.
    chunks = chain([next(chunks)], chunks)
    suffix = Path(out or "").suffix.lower()
    if suffix == ".tsv":
        sep = "\t"
    elif suffix == ".csv" and sep == "\t":
        sep = ","
    write = _write_json if as_json or suffix == ".json" else partial(_write_csv, sep=sep, decimal=decimal)
    if out is None:
        write(chunks, sys.stdout)
        return
    with replacing(out, kind) as path:
        if suffix == ".parquet":
            _write_parquet(chunks, path)
        else:
            with path.open("w", encoding="utf-8", newline="") as file:
                write(chunks, file)


def _write_csv(chunks: Iterable[pd.DataFrame], file: IO[str], sep: str, decimal: str) -> None:
    for number, chunk in enumerate(chunks):
        tables = [_as_texts(pd.DataFrame([chunk.columns]), decimal)] if number == 0 else []
        # Arrow's writer garbles a table that begins with an empty piece.
        file.write(_lines(pa.concat_tables([*tables, _as_texts(chunk, decimal)]).combine_chunks(), sep))


def _as_texts(frame: pd.DataFrame, decimal: str) -> pa.Table:
    columns = [_cell_texts(cells, decimal).cast(pa.large_string()) for _, cells in frame.items()]
    return pa.table(columns, names=[str(place) for place in range(len(columns))])


def _lines(table: pa.Table, sep: str) -> str:
    """Return the table as CSV lines, written by Arrow unless a cell needs quotes.

    Arrow's writer is the quickest, but it can only quote all text or none.
    """
    with suppress(ValueError), io.BytesIO() as buffer:
        write_csv(table, buffer, WriteOptions(include_header=False, delimiter=sep, quoting_style="none"))
        return buffer.getvalue().decode()
    write = partial(table.to_pandas().to_csv, sep=sep, header=False, index=False, lineterminator="\n")
    # pandas leaves a carriage return bare, and readers would take it for the end of a row.
    return write(quoting=csv.QUOTE_ALL) if "\r" in (text := write()) else text


def _cell_texts(cells: pd.Series, decimal: str) -> pa.Array:
    """Return a column's `cells` as an Arrow array of the texts to write to a CSV file, with this `decimal` mark.

    Numbers look as in `DataFrame.to_csv`, which is several times slower. Text that a spreadsheet would run as a formula
    gets a leading apostrophe.
    """
    if cells.dtype.kind == "b":
        return pc.if_else(pa.array(cells), "True", "False")
    if cells.dtype.kind in "iu":
        return pa.array(cells).cast(pa.string())
    if cells.dtype.kind != "f":
        return pa.array(_for_spreadsheets(as_strings(cells)))
    values = cells.to_numpy(np.float32 if cells.dtype == np.float32 else np.float64, na_value=np.nan)
    # Arrow finds the same digits as NumPy, but writes whole, tiny and huge numbers in another form.
    differs = (np.abs(values) <= 1e-4) | (np.abs(values) >= 1e6) | (values == values.round())
    text = pa.array(values, mask=np.isnan(values)).cast(pa.string())
    text = pc.replace_with_mask(text, differs, pa.array(values[differs].astype(str), pa.string()))
    return text if decimal == "." else pc.replace_substring(text, ".", decimal)


def _for_spreadsheets(text: pd.Series) -> pd.Series:
    """Return the column with an apostrophe before any text that a spreadsheet would run as a formula."""
    if not any(may_hold(text, sign) for sign in _SIGNS) or not (suspect := text.str.match(_FORMULA, na=False)).any():
        return text
    return text.mask(suspect & ~text.str.fullmatch(_SIGNED_NUMBER, na=False), "'" + text)


def _write_json(chunks: Iterable[pd.DataFrame], file: IO[str]) -> None:
    """Write the rows as a JSON array with one object to a line. pandas' own writer would round the floats."""
    lead = "\n"
    file.write("[")
    for chunk in map(_distinct_columns, chunks):
        names, cells = list(chunk.columns), chunk.astype(object)
        for row in cells.mask(cells.isna() | cells.isin([math.inf, -math.inf, math.nan]), None).to_numpy().tolist():
            file.write(lead + json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False, default=str))
            lead = ",\n"
    file.write("\n]\n")


def _write_parquet(chunks: Iterator[pd.DataFrame], path: Path) -> None:
    frames = map(_distinct_columns, chunks)
    tables = (pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata() for frame in frames)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _distinct_columns(chunk: pd.DataFrame) -> pd.DataFrame:
    """Return the chunk with only the first column of each name.

    Names repeat if a file's lines end in several separators, each of which makes a column without a name.
    """
    return chunk.loc[:, ~chunk.columns.duplicated()]


def _column_names(path: Path) -> list[str] | None:
    """Return the column names of a file that `write_table` may have written, or None for an empty JSON array.

    A text file may have any separator, so the words of its header stand for the names.
    """
    if path.suffix.lower() == ".parquet":
        return pq.read_schema(path).names
    with path.open("rb") as file:
        start = file.read(_LONGEST_HEADER).decode(errors="replace")
    if path.suffix.lower() != ".json":
        return re.findall(r"\w+", next(_FIRST_RECORD.finditer(start)).group())
    if start.split() == ["[", "]"]:
        return None
    first, _ = json.JSONDecoder().raw_decode(start.removeprefix("[\n"))
    return list(first) if isinstance(first, dict) else []


def _same_file(path: Path, other: Path) -> bool:
    return path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve()


def _is_standard_input(path: Path) -> bool:
    """Return whether the shell redirected this file into the command."""
    return path.exists() and os.path.samestat(path.stat(), os.fstat(0))
