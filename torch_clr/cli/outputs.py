"""Where results go: paths that are checked before any work, and tables that are written chunk by chunk."""

import csv
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from torch_clr.cli.messages import notice
from torch_clr.cli.reading.formats import as_text
from torch_clr.support.files import replacing

# A spreadsheet runs a cell that begins like this, unless it is a signed number or a lone sign.
# With \s in a pattern, pandas leaves Arrow's matcher for Python's, which is ten times slower.
_FORMULA = "[ \n]*[-+=@\t\r]"
_SIGNED_NUMBER = " *[-+][$€£]?[0-9.,'\u00a0\u202f ]*(?:[0-9][eE][-+]?[0-9]+)?[%$€£]? *"


def check_outputs(outputs: Mapping[str, str | None], inputs: Sequence[str] = ()) -> None:
    """Refuse, by its flag, an output that cannot be written or that would replace another file of the command."""
    taken = [Path(name) for name in inputs if name != "-"]
    for flag, name in outputs.items():
        if name is None:
            continue
        path = Path(name)
        if name == "-" or name.endswith(os.sep) or (path.exists() and not path.is_file()):
            raise ValueError(f"{flag} {name}: this must be the name of a file")
        if not path.parent.is_dir():
            raise ValueError(f"{flag} {name}: the folder {path.parent} does not exist")
        if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
            raise ValueError(f"{flag} {name}: no permission to write there")
        if any(_same_file(path, other) for other in taken) or ("-" in inputs and _is_standard_input(path)):
            raise ValueError(f"{flag} {name}: this would overwrite an input or another output; choose another name")
        taken.append(path)


def check_suffix(flag: str, name: str | None, suffixes: Sequence[str]) -> None:
    if name is not None and Path(name).suffix.lower() not in suffixes:
        raise ValueError(f"{flag} {name}: the name must end in one of {', '.join(suffixes)}")


def check_table_output(out: str | None, as_json: bool) -> None:
    check_suffix("--out", out, (".json",) if as_json else (".csv", ".tsv", ".txt", ".parquet", ".json"))


def fresh_names(wanted: list[str], taken: Iterable[str]) -> list[str]:
    """The names for new columns. If any is taken, all get one number, so that they are seen to belong together."""
    folded = {name.casefold() for name in taken}
    choices = chain([wanted], ([f"{name}_{number}" for name in wanted] for number in count(2)))
    names = next(names for names in choices if folded.isdisjoint(names))
    if names != wanted:
        clash = min(folded.intersection(wanted))
        notice(f"the table has a column {clash!r}, so the new ones are {', '.join(names)}")
    return names


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False))


def write_table(
    chunks: Iterator[pd.DataFrame], out: str | None, as_json: bool = False, sep: str = ",", decimal: str = "."
) -> None:
    """Write one chunk or more to the file `out`, in the format that its name says, or to standard output."""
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
    with replacing(out) as path:
        if suffix == ".parquet":
            _write_parquet(chunks, path)
        else:
            with path.open("w", encoding="utf-8", newline="") as file:
                write(chunks, file)


def _write_csv(chunks: Iterable[pd.DataFrame], file: IO[str], sep: str, decimal: str) -> None:
    for number, chunk in enumerate(chunks):
        safe = pd.concat([_for_spreadsheets(cells) for _, cells in chunk.items()], axis=1)
        header = _for_spreadsheets(chunk.columns.to_series()).tolist()
        write = partial(safe.to_csv, sep=sep, decimal=decimal, index=False, lineterminator="\n")
        text = write(header=number == 0 and header)
        # The writer leaves a carriage return bare, and readers would take it for the end of a row.
        file.write(write(header=number == 0 and header, quoting=csv.QUOTE_ALL) if "\r" in text else text)


def _for_spreadsheets(cells: pd.Series) -> pd.Series:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells
    text = as_text(cells)
    suspect = text.str.match(_FORMULA, na=False)
    if not suspect.any():
        return text
    return text.mask(suspect & ~text.str.fullmatch(_SIGNED_NUMBER, na=False), "'" + text)


def _write_json(chunks: Iterable[pd.DataFrame], file: IO[str]) -> None:
    """An array with one object to a line. pandas' own writer would round the floats."""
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
    """Separators at the end of each line leave several empty columns without a name."""
    return chunk.loc[:, ~chunk.columns.duplicated()]


def _same_file(path: Path, other: Path) -> bool:
    return path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve()


def _is_standard_input(path: Path) -> bool:
    """Whether the shell redirected this file into the command."""
    return path.exists() and os.path.samestat(path.stat(), os.fstat(0))
