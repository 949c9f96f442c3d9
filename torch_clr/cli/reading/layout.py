"""A file of any format as cells under their names."""

import re
from collections.abc import Collection, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path

import pandas as pd

from torch_clr.cli.reading import formats, typed
from torch_clr.cli.reading.body import Body, has_cells
from torch_clr.cli.reading.delimited import Delimited, sniff_separator
from torch_clr.cli.reading.header import Header
from torch_clr.cli.reading.options import ReadOptions
from torch_clr.cli.reading.typed import Labelled
from torch_clr.cli.reading.weka import arff_table
from torch_clr.cli.reading.workbooks import sheet_rows
from torch_clr.rules.values import tidy

_NO_NAME = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


def is_unnamed(name: str) -> bool:
    """Return whether a column's name is empty, or is one that pandas gives to a saved index."""
    return bool(_NO_NAME.fullmatch(name))


class Cells:
    """A file's cells under their names, in chunks that can be read again. Only an empty file gives an empty chunk.

    Cells are text, untrimmed, except in the formats that have types. Empty rows are dropped, and the index numbers the
    other rows from 1.

    Parameters
    ----------
    wanted : collection of str
        The names that the table must have. They help to find the header.
    mentioned : collection of str
        The other names that the user or the model calls a column by.

    Attributes
    ----------
    body : Body or None
        The rows of a text file or a sheet.
    labelled : dict of str to Labelled
        The columns of numbers whose cells show labels.
    remarks : list of str
        What was found without a flag.
    """

    def __init__(
        self, path: Path, options: ReadOptions, wanted: Collection[str] = (), mentioned: Collection[str] = ()
    ) -> None:
        self.path, self.options, self.sep, self.has_header = path, options, options.sep or ",", True
        self.remarks: list[str] = []
        self.body: Body | None = None
        self.labelled: dict[str, Labelled] = {}
        self._wanted = {tidy(name).casefold() for name in wanted}
        self._mentioned = self._wanted | {tidy(name).casefold() for name in mentioned}
        suffix = formats.suffix_of(path)
        if suffix in formats.NOT_READ:
            raise ValueError(f"{suffix} files are not read: save the table as .csv, .xlsx or .parquet")
        self.is_sheet, self.is_csv, self.is_svmlight = suffix in formats.WORKBOOKS, False, False
        self._whole, labels = self._read_whole(suffix)
        if self._whole is not None or suffix in formats.PARQUET:
            self._stored_names = list(next(self._typed()))
            self.names = self._names(self._stored_names)
        else:
            self._open_rows()
        if self._whole is not None:
            self._whole = self._labelled(self._whole, labels)

    def __iter__(self) -> Iterator[pd.DataFrame]:
        first, footer = 1, self.options.skip_footer
        last = sum(map(len, self._typed())) - footer if self.body is None and footer else None
        for chunk in self.body or self._typed():
            if self.body is None and list(chunk) != self._stored_names:
                names = f"{self._stored_names}, {list(chunk)}"
                raise ValueError(f"the files of this folder differ in their columns: {names}")
            chunk = chunk.set_axis(self.names, axis=1).set_axis(pd.RangeIndex(first, first + len(chunk))).loc[:last]
            first += len(chunk)
            if len(chunk):
                yield chunk
        if first == 1:
            yield chunk

    def _typed(self) -> Iterator[pd.DataFrame]:
        return typed.parquet_chunks(self.path) if self._whole is None else iter([self._whole])

    def _read_whole(self, suffix: str) -> tuple[pd.DataFrame | None, typed.Labels]:
        """Return the table and its value labels if the format is read all at once, and otherwise None and no labels."""
        path, options = self.path, self.options
        if suffix in (".dta", ".sav", ".zsav"):
            return (typed.stata_table if suffix == ".dta" else typed.spss_table)(path)
        readers = {".sas7bdat": typed.sas_table, ".arff": arff_table}
        if reader := (readers | dict.fromkeys(formats.JSON_LINES, typed.json_table)).get(suffix):
            return reader(path, options.encoding), {}
        is_text = suffix not in (*formats.PARQUET, *formats.WORKBOOKS)
        if is_text and not options.sep and typed.is_svmlight(path, options.encoding):
            self.is_svmlight = True
            self.remarks.append("the svmlight format, so column1 is the target, column2 is feature 1 and so on")
            last = [f"column{len(options.names)}"] * bool(options.names)
            return typed.svmlight_table(path, options.encoding, [*self._mentioned, *last]), {}
        return None, {}

    def _labelled(self, frame: pd.DataFrame, labels: typed.Labels) -> pd.DataFrame:
        """Return the frame with labels in place of the values that have them."""
        frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1))
        for stored, name in zip(self._stored_names, self.names, strict=True):
            if stored in labels:
                column = Labelled(frame[stored], labels[stored])
                self.labelled |= {name: column} if frame[stored].dtype.kind in "iuf" else {}
                frame[stored] = column.text
        return typed.with_text(frame)

    def _open_rows(self) -> None:
        """Find the header of a text file or a sheet."""
        path, options, self.is_csv = self.path, self.options, not self.is_sheet
        if self.is_csv and not options.sep:
            self.sep = sniff_separator(path, options, self._wanted)
            if self.sep != "," and ".tsv" not in path.name.lower():
                self.remarks.append({"\t": "tabs", " ": "spaces"}.get(self.sep, repr(self.sep)) + " between the cells")
        rows = (
            partial(Delimited, path, options, self.sep)
            if self.is_csv
            else sheet_rows(path, options, self._wanted).__iter__
        )
        head = list(islice(filter(has_cells, rows()), formats.HEAD_ROWS))
        # One comma too many may be a decimal one, unless the names are in quotes as R's are.
        is_from_r = self.is_csv and (self.sep != "," or next(formats.text_blocks(path, options.encoding))[:1] == '"')
        header = Header(head, options, self._wanted, self._mentioned, is_from_r)
        self.remarks += header.remarks
        self.has_header, self.names = header.is_present, self._names(header.names)
        self.body = Body(rows, header, self.names, options, self.is_sheet)

    def _names(self, header: list[str]) -> list[str]:
        """Return the column names, with repeats numbered as pandas does it: the second `note` is `note.1`."""
        if (given := self.options.names) and len(given) != len(header):
            raise ValueError(f"--names gives {len(given)} names, but the table has {len(header)} columns")
        names = [tidy(name) for name in given or header]
        taken, seen = set(names), set()
        for place, name in enumerate(names):
            if name in seen and name:
                names[place] = new = next(new for number in count(1) if (new := f"{name}.{number}") not in taken)
                if name.casefold() in self._wanted and new.casefold() not in self._mentioned:
                    raise ValueError(f"2 columns are named {name!r}: rename them, or name all columns with --names")
                self.remarks.append(f"{new!r} for another column named {name!r}")
                taken.add(new)
            elif name in seen and self.is_sheet:
                names[place] = f"Unnamed: {place}"
            seen.add(name)
        return names
