"""`Cells`, which the reader of each format extends: a file's cells under their names, before any is parsed."""

from collections.abc import Collection, Iterator
from itertools import count

import pandas as pd
import pyarrow as pa

from torch_clr.cli.messages import counted, notice
from torch_clr.cli.reading import totals
from torch_clr.cli.reading.formats import TableFile, folded
from torch_clr.rules.columns import tidy
from torch_clr.tabular.coding.spelling import TextKind

_STORED: dict[str, TextKind] = {**dict.fromkeys("iufm", "number"), "M": "date", "b": "boolean"}


class Cells:
    """A file's cells in chunks that can be read again. Only an empty file gives an empty chunk.

    Cells are text, untrimmed, except in the formats that have types. Empty rows are dropped, and the index numbers the
    other rows from 1.

    Attributes
    ----------
    names : list of str
        Those of --names, or else of the `header`. Repeats are numbered as in pandas: `note`, `note.1`. A repeat of a
        wanted name is refused, unless its numbered name is mentioned too.
    sep : str or None
        The separator of delimited text.
    pointed : collection of int
        The columns in which the point of a cell such as 1.234 may well stand between thousands.
    """

    sep: str | None = None
    has_header = True
    pointed: Collection[int] = ()

    def __init__(self, source: TableFile, header: list[str]) -> None:
        self.source, self.options = source, source.options
        if (given := self.options.names) and len(given) != len(header):
            raise ValueError(f"--names gives {len(given)} names, but the table has {len(header)} columns")
        self.names = [tidy(name) for name in given or header]
        taken, seen = set(self.names), set()
        for place, name in enumerate(self.names):
            if name in seen and name:
                self.names[place] = new = next(new for number in count(1) if (new := f"{name}.{number}") not in taken)
                if folded(name) in source.wanted and folded(new) not in source.mentioned:
                    raise ValueError(f"2 columns are named {name!r}: rename them, or name all columns with --names")
                source.remarks.append(f"{new!r} for another column named {name!r}")
                taken.add(new)
            seen.add(name)

    def __iter__(self) -> Iterator[pd.DataFrame]:
        read, kept, words = 0, 0, self.options.skip_word
        for chunk in self._chunks():
            chunk = chunk.set_axis(self.names, axis=1).set_axis(pd.RangeIndex(read + 1, read + 1 + len(chunk)))
            read += len(chunk)
            if words:
                chunk = chunk[~totals.has_word(totals.row_texts(chunk), *words)]
            kept += len(chunk)
            if len(chunk):
                yield chunk
        if kept < read:
            notice(f"left out {counted(read - kept, 'row')} with the word {' or '.join(map(repr, words))}")
        if not kept:
            yield chunk

    def _chunks(self) -> Iterator[pd.DataFrame]:
        """Yield at least one frame of the rows above any footer, with a column for each name."""
        raise NotImplementedError

    def stored_kind(self, cells: pd.Series) -> TextKind | None:
        """Return the kind that the file gives a column of a chunk, or None if the column's text must tell."""
        is_category = pa.types.is_dictionary(getattr(cells.dtype, "pyarrow_dtype", pa.string()))
        return "text" if is_category or isinstance(cells.dtype, pd.CategoricalDtype) else _STORED.get(cells.dtype.kind)

    def stored_values(self, cells: pd.Series, kind: TextKind) -> pd.Series | None:
        """Return a column of a chunk as values of this `kind`, or None if the column's text must be parsed for them."""
        if cells.dtype.kind in "mM" and kind == _STORED[cells.dtype.kind]:
            # The unsafe cast drops nanoseconds, where the safe one refuses them.
            times = pa.array(cells).cast(pa.timestamp("us") if kind == "date" else pa.duration("us"), safe=False)
            return pd.Series(times.to_numpy(zero_copy_only=False), cells.index)
        if kind == "boolean" and cells.dtype.kind == "b":
            return cells.astype("boolean")
        return cells.astype("float64") if kind == "number" and cells.dtype.kind in "iufb" else None

    def check(self, chunk: pd.DataFrame, used: Collection[str]) -> None:
        """Report what only this format can get wrong in a chunk, of which the columns `used` are about to be parsed."""

    def as_footer(self, row: list[str], number: int) -> str:
        """Return the start of a sentence of advice, on dropping a `row` that does not fit and all rows below it.

        It is empty unless the row, which has this `number`, follows others and is the last or looks like a note.
        """
        return ""
