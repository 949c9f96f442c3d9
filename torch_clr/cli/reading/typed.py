"""Readers of the formats whose cells have types: Parquet, Stata, SPSS, SAS, JSON Lines and svmlight.

Only Parquet is read in chunks.
"""

import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from torch_clr.cli.messages import notice
from torch_clr.cli.reading.formats import (
    HEAD_ROWS,
    as_text,
    chunk_rows,
    flag,
    read_as,
    text_blocks,
    text_lines,
)
from torch_clr.tabular.coding.spelling import MARKERS, TEXT, Spelling, trimmed

# For each column that has them, the label of each value that has one.
Labels = dict[str, dict[Any, str]]

_SVMLIGHT = re.compile(r"[-+.\deE]+(?:\s+qid:\d+)?(?:\s+\d+:[-+.\deE]+)*")
_CLOCK = re.compile(r"\d\d?:[0-5]\d")
_MOST_SPARSE_CELLS = 10**8
# A column is one of numbers if no more than this share of its distinct values have a label.
_LABELLED_SHARE = 0.75
# "None" is how a count labels its 0.
_MARKERS = frozenset(MARKERS) - {"none"}


def parquet_chunks(path: Path) -> Iterator[pd.DataFrame]:
    """Yield at least one chunk of a Parquet file or a folder of them. A subfolder named key=value adds a column."""
    import pyarrow.dataset
    import pyarrow.parquet as pq

    with read_as("a Parquet file or a folder of them"):
        for name in pyarrow.dataset.dataset(path, format="parquet").files or [path]:
            keys = [unquote(part).split("=", 1) for part in Path(name).relative_to(path).parent.parts if "=" in part]
            # Without the first two settings, Arrow holds whole row groups in memory. Without the last, it reads the
            # times that Spark writes as nanoseconds, which overflow after the year 2262.
            with pq.ParquetFile(name, pre_buffer=False, buffer_size=1 << 16, coerce_int96_timestamp_unit="us") as file:
                batches = file.iter_batches(chunk_rows(len(file.schema_arrow)), use_threads=False)
                for batch in batches if file.metadata.num_rows else [file.schema_arrow.empty_table()]:
                    chunk = _frame(batch)
                    for key, value in keys:
                        chunk[key] = pd.Series(value.replace("__HIVE_DEFAULT_PARTITION__", ""), chunk.index, TEXT)
                    yield chunk


def stata_table(path: Path) -> tuple[pd.DataFrame, Labels]:
    """Return the table of a Stata file, and the labels of its values."""
    with read_as("a Stata file"), pd.read_stata(path, convert_categoricals=False, iterator=True) as reader:
        frame, sets = reader.read(), reader.value_labels()
        # pandas has no public record of which set of labels a column uses, and refuses to apply a label twice.
        return frame, {name: sets[used] for name, used in zip(frame, reader._lbllist, strict=True) if used in sets}


def spss_table(path: Path) -> tuple[pd.DataFrame, Labels]:
    """Return the table of an SPSS file, and the labels of its values."""
    with read_as("an SPSS file"):
        from pyreadstat import read_sav

        frame, meta = read_sav(path)
        # As times of day, durations would lose their whole days.
        if durations := [name for name, form in meta.original_variable_types.items() if re.match("D?TIME", form or "")]:
            frame[durations] = read_sav(path, usecols=durations, disable_datetime_conversion=True)[0][durations]
        return frame, meta.variable_value_labels


def sas_table(path: Path, encoding: str) -> pd.DataFrame:
    with read_as("a SAS file"):
        return pd.read_sas(path, format="sas7bdat", encoding="infer" if encoding == "utf-8" else encoding)


def json_table(path: Path, encoding: str) -> pd.DataFrame:
    """Return the table of a JSON Lines file. pandas' own reader would round floats, and take numbers for dates."""
    records = []
    for number, line in enumerate(text_lines(path, encoding), 1):
        if line.strip():
            try:
                records.append({**json.loads(line)})
            except (ValueError, TypeError, RecursionError):
                raise ValueError(f"this is not JSON Lines, or it is damaged (line {number} is no object)") from None
    if not records:
        raise ValueError("there are no rows")
    return pd.DataFrame(records)


def is_svmlight(path: Path, encoding: str) -> bool:
    """Return whether the first lines are each a number and then pairs such as 3:0.5, which are not all clock times."""
    lines = [line.partition("#")[0].strip() for line in islice(text_lines(path, encoding), HEAD_ROWS)]
    pairs = (pair for line in lines for pair in line.split()[1:])
    return all(_SVMLIGHT.fullmatch(line) for line in lines if line) and not all(map(_CLOCK.fullmatch, pairs))


def svmlight_table(path: Path, encoding: str, mentioned: Collection[str]) -> pd.DataFrame:
    """Return an svmlight file as a dense table: the target is column1, feature j is column j + 1, and 0 is column0.

    A feature that no row has is 0, and so every `mentioned` column is there.
    """
    from sklearn.datasets import load_svmlight_file

    data = io.BytesIO("".join(text_blocks(path, encoding)).encode())
    with read_as("an svmlight file"):
        features, target = load_svmlight_file(data, zero_based=True)
    asked = [int(name[6:]) for name in mentioned if re.fullmatch(r"column\d{1,9}", name)]
    count = max([features.shape[1], *asked])
    if (len(target) + HEAD_ROWS) * count > _MOST_SPARSE_CELLS:
        raise ValueError(f"{len(target):,} rows of {count - 1:,} features are too many to hold as a table")
    features.resize(len(target), count)
    cells = features.toarray()
    frame = pd.DataFrame(cells, columns=[f"column{place + 1}" for place in range(count)]).assign(column1=target)
    return frame.assign(column0=cells[:, 0]) if 0 in features.indices or 0 in asked else frame


def with_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the frame with its columns of Python objects converted to text."""
    return frame.assign(**{name: as_text(cells) for name, cells in frame.items() if cells.dtype == object})


def _frame(batch: Any) -> pd.DataFrame:
    # pandas can't compute on Arrow's views, so they become the types that they show.
    plain = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
    schema = pa.schema([field.with_type(plain.get(field.type, field.type)) for field in batch.schema])
    return batch.cast(schema).to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)


class Labelled:
    """A Stata or SPSS column in which some values have labels, such as "agree" for 1.

    Its `text` has the labels in place of those values.
    """

    def __init__(self, values: pd.Series, labels: Mapping[Any, str]) -> None:
        self._values, self._labels = values, values.map(labels).astype(TEXT)
        self.text = self._labels.fillna(as_text(values))

    @property
    def is_number(self) -> bool:
        """Whether the column is a quantity whose labels only annotate some values, such as the ends of a scale."""
        return self._values[self._labels.notna()].nunique() <= _LABELLED_SHARE * self._values.nunique()

    def numbers(self, rows: pd.Index, name: str, missing: Collection[str]) -> pd.Series:
        """Return the `rows` as numbers. A label that is a number, or that marks a missing cell, overrules its value.

        Values with any other label are kept, with a warning that calls the column `name`.
        """
        values, labels = self._values.loc[rows].astype(float), trimmed(self._labels.loc[rows], markers=False)
        values = values.mask(labels.isin(missing) | labels.str.lower().isin(_MARKERS))
        spelled = Spelling("number").read(labels).where(values.notna())
        # A code such as 99 for "refused" is no quantity, and only its owner can know.
        if len(words := labels[values.notna() & spelled.isna()].dropna().drop_duplicates()):
            listed = ", ".join(f"{values[row]:g} for {word!r}" for row, word in words[:5].items())
            advice = f"if a label marks a missing cell, pass it as in {flag('missing', words.iloc[0])}"
            notice(f"column {name!r} is read as numbers, with {listed}; {advice}")
        return spelled.fillna(values)
