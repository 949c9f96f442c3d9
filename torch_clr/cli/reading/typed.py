"""Readers of the formats whose cells have types: Parquet, Stata, SPSS, SAS, JSON Lines and svmlight.

Only Parquet is read in chunks.
"""

import io
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from torch_clr.cli.messages import flag, notice
from torch_clr.cli.reading.cells import Cells
from torch_clr.cli.reading.formats import HEAD_ROWS, TableFile, as_strings, chunk_rows, read_as
from torch_clr.tabular.coding.spelling import MARKERS, TEXT, Spelling, TextKind, trimmed

SVMLIGHT = "the svmlight format, so column1 is the target, column2 is feature 1 and so on"
# pandas can't compute on Arrow's views, so they become the types that they show.
_VIEWS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
_SVMLIGHT_LINE = re.compile(r"[-+.\deE]+(?:\s+qid:\d+)?(?:\s+\d+:[-+.\deE]+)*")
_CLOCK = re.compile(r"\d\d?:[0-5]\d")
_MOST_SPARSE_CELLS = 10**8
# A column is one of numbers if no more than this share of its distinct values have a label.
_LABELLED_SHARE = 0.75
# "None" is how a count labels its 0.
_MARKERS = frozenset(MARKERS) - {"none"}


class Typed(Cells):
    """The cells of a format that stores types. `table` is the whole frame, or a function that reads its chunks anew."""

    def __init__(self, source: TableFile, table: pd.DataFrame | Callable[[], Iterator[pd.DataFrame]]) -> None:
        if not callable(table):
            texts = {name: as_strings(cells) for name, cells in table.items() if cells.dtype == object}
            table = partial(iter, [table.assign(**texts)])
        self._frames, self._stored_names = table, list(next(table()))
        super().__init__(source, self._stored_names)

    def _chunks(self) -> Iterator[pd.DataFrame]:
        left = sum(map(len, self._frames())) - footer if (footer := self.options.skip_footer) else sys.maxsize
        for frame in self._frames():
            if list(frame) != self._stored_names:
                raise ValueError(f"this folder's files differ in their columns: {self._stored_names}, {list(frame)}")
            yield frame.iloc[: max(left, 0)]
            left -= len(frame)


class Labelled(Typed):
    """The cells of a Stata or SPSS file, which show a value's label where it has one, such as "agree" for 1.

    `labels` has, for each column with any, the label of each value that has one.
    """

    def __init__(self, source: TableFile, frame: pd.DataFrame, labels: Mapping[str, Mapping[Any, str]]) -> None:
        frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1))
        shown = {name: frame[name].map(labels[name]).astype(TEXT) for name in frame if name in labels}
        super().__init__(source, frame.assign(**{name: shown[name].fillna(as_strings(frame[name])) for name in shown}))
        names = dict(zip(frame, self.names, strict=True))
        self._coded = {names[name]: (frame[name], shown[name]) for name in shown if frame[name].dtype.kind in "iuf"}

    def stored_kind(self, cells: pd.Series) -> TextKind | None:
        """Take a column for a quantity if its labels only annotate some values, such as the ends of a scale."""
        if cells.name not in self._coded:
            return super().stored_kind(cells)
        values, labels = self._coded[cells.name]
        return "number" if values[labels.notna()].nunique() <= _LABELLED_SHARE * values.nunique() else None

    def stored_values(self, cells: pd.Series, kind: TextKind) -> pd.Series | None:
        """Let a label that is a number, or marks a missing cell, overrule its value. Warn of any other label."""
        if cells.name not in self._coded or kind != "number":
            return super().stored_values(cells, kind)
        values, labels = self._coded[cells.name]
        values, labels = values.loc[cells.index].astype(float), trimmed(labels.loc[cells.index], markers=False)
        values = values.mask(labels.isin(self.options.missing) | labels.str.lower().isin(_MARKERS))
        spelled = Spelling("number").read(labels).where(values.notna())
        # A code such as 99 for "refused" is no quantity, and only its owner can know.
        if len(words := labels[values.notna() & spelled.isna()].dropna().drop_duplicates()):
            listed = ", ".join(f"{values[row]:g} for {word!r}" for row, word in words[:5].items())
            advice = f"if a label marks a missing cell, pass it as in {flag('missing', words.iloc[0])}"
            notice(f"column {cells.name!r} is read as numbers, with {listed}; {advice}")
        return spelled.fillna(values)


def parquet_chunks(source: TableFile) -> Iterator[pd.DataFrame]:
    """Yield at least one chunk of a Parquet file or a folder of them. A subfolder named key=value adds a column."""
    import pyarrow.dataset
    import pyarrow.parquet as pq

    with read_as("a Parquet file or a folder of them"):
        for name in pyarrow.dataset.dataset(source.path, format="parquet").files or [source.path]:
            folders = Path(name).relative_to(source.path).parent.parts
            # Without the first two settings, Arrow holds whole row groups in memory. Without the last, it reads the
            # times that Spark writes as nanoseconds, which overflow after the year 2262.
            with pq.ParquetFile(name, pre_buffer=False, buffer_size=1 << 16, coerce_int96_timestamp_unit="us") as file:
                schema = pa.schema([each.with_type(_VIEWS.get(each.type, each.type)) for each in file.schema_arrow])
                batches = file.iter_batches(chunk_rows(len(schema)), use_threads=False)
                for batch in batches if file.metadata.num_rows else [schema.empty_table()]:
                    chunk = batch.cast(schema).to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
                    for key, value in (unquote(each).split("=", 1) for each in folders if "=" in each):
                        chunk[key] = pd.Series(value.replace("__HIVE_DEFAULT_PARTITION__", ""), chunk.index, TEXT)
                    yield chunk


def stata(source: TableFile) -> Labelled:
    with read_as("a Stata file"), pd.read_stata(source.path, convert_categoricals=False, iterator=True) as reader:
        frame, sets = reader.read(), reader.value_labels()
        # pandas has no public record of which set of labels a column uses, and refuses to apply a label twice.
        labels = {name: sets[used] for name, used in zip(frame, reader._lbllist, strict=True) if used in sets}
    return Labelled(source, frame, labels)


def spss(source: TableFile) -> Labelled:
    with read_as("an SPSS file"):
        from pyreadstat import read_sav

        frame, meta = read_sav(source.path)
        # As times of day, durations would lose their whole days.
        if spans := [name for name, form in meta.original_variable_types.items() if re.match("D?TIME", form or "")]:
            frame[spans] = read_sav(source.path, usecols=spans, disable_datetime_conversion=True)[0][spans]
    return Labelled(source, frame, meta.variable_value_labels)


def sas(source: TableFile) -> Typed:
    encoding = "infer" if source.options.encoding == "utf-8" else source.options.encoding
    with read_as("a SAS file"):
        frame = pd.read_sas(source.path, format="sas7bdat", encoding=encoding)
    return Typed(source, frame)


def json_lines(source: TableFile) -> Typed:
    """Return the cells of a JSON Lines file. pandas' own reader would round floats, and take numbers for dates."""
    records = []
    for number, line in enumerate(source.lines(), 1):
        try:
            records += [{**json.loads(line)}] if line.strip() else []
        except (ValueError, TypeError, RecursionError):
            raise ValueError(f"this is not JSON Lines, or it is damaged (line {number} is no object)") from None
    if not records:
        raise ValueError("there are no rows")
    return Typed(source, pd.DataFrame(records))


def is_svmlight(source: TableFile) -> bool:
    """Return whether the first lines are each a number and then pairs such as 3:0.5, which are not all clock times."""
    lines = [line.partition("#")[0].strip() for line in islice(source.lines(), HEAD_ROWS)]
    pairs = (pair for line in lines for pair in line.split()[1:])
    return all(_SVMLIGHT_LINE.fullmatch(line) for line in lines if line) and not all(map(_CLOCK.fullmatch, pairs))


def svmlight(source: TableFile) -> Typed:
    """Return an svmlight file as a dense table: the target is column1, feature j is column j + 1, and 0 is column0.

    A feature that no row has is 0, and so every column is there that is mentioned or named.
    """
    from sklearn.datasets import load_svmlight_file

    data = io.BytesIO("".join(source.blocks()).encode())
    with read_as("an svmlight file"):
        features, target = load_svmlight_file(data, zero_based=True)
    asked = [int(name[6:]) for name in source.mentioned if re.fullmatch(r"column\d{1,9}", name)]
    count = max(features.shape[1], len(source.options.names), *asked)
    if (len(target) + HEAD_ROWS) * count > _MOST_SPARSE_CELLS:
        raise ValueError(f"{len(target):,} rows of {count - 1:,} features are too many to hold as a table")
    features.resize(len(target), count)
    cells = features.toarray()
    frame = pd.DataFrame(cells, columns=[f"column{place + 1}" for place in range(count)]).assign(column1=target)
    source.remarks.append(SVMLIGHT)
    return Typed(source, frame.assign(column0=cells[:, 0]) if 0 in features.indices or 0 in asked else frame)
