"""A file as a table: its names, the kind of each column, and chunks of values that can be read again."""

import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from torch_clr.cli.reading.advice import refuse_ambiguous_points
from torch_clr.cli.reading.formats import TEXT, separator
from torch_clr.cli.reading.layout import Cells, is_unnamed
from torch_clr.cli.reading.options import ReadOptions
from torch_clr.cli.reading.values import Kind, infer_kind, parse

_TOTAL = r"(?i)\s*(?:grand )?(?:totals?|sum)\s*:?\s*"
_FEWEST_SUMMANDS = 5


class Table:
    """One file. Memory does not grow with its rows, unless it is an Excel workbook."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.options = options
        self.sep = separator(path, options)
        self._cells = Cells(path, options)
        self._head = next(iter(self._cells))
        self.names: list[str] = list(self._head.columns)
        # Those that hold something. A separator at the end of each line leaves a nameless column that does not.
        self.unnamed = [
            name for name, cells in self._head.items() if is_unnamed(name) and cells.astype(TEXT).ne("").any()
        ]

    def infer_kinds(self, names: Iterable[str]) -> dict[str, Kind]:
        """Each column's kind, from the first chunk in which it has a value. An empty column counts as numbers."""
        kinds = {name: infer_kind(self._head[name], self.options) for name in names}
        if None in kinds.values():
            for chunk in self._cells:
                kinds = {name: kind or infer_kind(chunk[name], self.options) for name, kind in kinds.items()}
                if None not in kinds.values():
                    break
        return {name: kind or "number" for name, kind in kinds.items()}

    def chunks(
        self, kinds: Mapping[str, Kind], inferred: Iterable[str] = ()
    ) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        """Pairs of a chunk's cells as they stand in the file, and the values of the columns in `kinds`.

        An error about a column whose kind was `inferred` also says how to read it as text.
        """
        numbers = [name for name, kind in kinds.items() if kind == "number"]
        inferred = set(inferred)
        if self.sep == ";" and not (self.options.decimal or self.options.thousands):
            refuse_ambiguous_points([self._head[name] for name in numbers if self._head[name].dtype == TEXT])
        sums = _Sums(len(numbers))
        end = pd.DataFrame()
        for cells, following in pairwise(chain(self._cells, [end])):
            columns = {name: parse(cells[name], kind, self.options, name in inferred) for name, kind in kinds.items()}
            values = pd.DataFrame(columns, index=cells.index)
            sums.add(values[numbers].to_numpy())
            if following is end and self.options.skip_footer is None and len(cells) > 1:
                _refuse_total(cells, sums.ends_in_total(values[numbers].to_numpy()[-1]))
            yield cells, values


@contextmanager
def open_table(source: str, options: ReadOptions) -> Iterator[Table]:
    """Open a path, or standard input for '-'. A pipe is copied to a temporary file, since it is read more than once."""
    if source != "-" and Path(source).is_file():
        yield Table(Path(source).absolute(), options)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, Path(source).name)
        with nullcontext(sys.stdin.buffer) if source == "-" else open(source, "rb") as pipe, path.open("wb") as copy:
            shutil.copyfileobj(pipe, copy)
        yield Table(path, options)


class _Sums:
    """Running sums of the number columns, which recognise a row of totals in any language."""

    def __init__(self, columns: int) -> None:
        self.total, self.positive, self.negative = np.zeros((3, columns))

    def add(self, numbers: np.ndarray) -> None:
        self.total += np.where(np.isfinite(numbers), numbers, 0).sum(axis=0)
        self.positive += (numbers > 0).sum(axis=0)
        self.negative += (numbers < 0).sum(axis=0)

    def ends_in_total(self, last: np.ndarray) -> bool:
        # Among few cells, or cells of both signs, one may be the sum of the others by chance.
        telling = (self.positive > _FEWEST_SUMMANDS) & (self.negative == 0)
        return bool((telling & np.isclose(self.total, 2 * last, rtol=1e-5, atol=0)).any())


def _refuse_total(cells: pd.DataFrame, adds_up: bool) -> None:
    last = cells.iloc[-1]
    labels = [column for column, cell in enumerate(last) if isinstance(cell, str) and re.fullmatch(_TOTAL, cell)]
    if adds_up or any((cells.iloc[:, column] == last.iloc[column]).sum() == 1 for column in labels):
        raise ValueError(
            f"row {last.name}, the last, looks like a row of totals: "
            "pass --skip-footer 1 to drop it, or --skip-footer 0 to keep it"
        )
