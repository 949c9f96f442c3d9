"""Readers of the formats whose cells have types: Parquet, Stata, SPSS, SAS, JSON Lines, svmlight, ARFF and Excel.

Only Parquet is read in chunks.
"""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from torch_clr.cli.messages import notice
from torch_clr.cli.reading.formats import (
    HEAD_ROWS,
    ReadOptions,
    as_text,
    cell_text,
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

_ATTRIBUTE = re.compile(
    r"""(?i)@attribute\s+(?P<name>'.*?'|".*?"|[^\s{]+)\s*"""
    r"(?:(?P<date>date)\b|(?P<number>integer|real|numeric)\b)?(?P<rest>.*)"
)
_JAVA_FIELDS = {"yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "dd": "%d", "HH": "%H", "hh": "%I"}
_JAVA_FIELDS |= {"mm": "%M", "ss": "%S", "SSS": "%f", "a": "%p", "M": "%m", "d": "%d", "H": "%H", "h": "%I"}
_JAVA_FIELDS |= dict.fromkeys(["Z", "X", "XX", "XXX"], "%z")

NO_VALUE = "#NO VALUE"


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


def arff_table(path: Path, encoding: str) -> pd.DataFrame:
    """Return the whole table of an ARFF file. Nominal attributes become categories."""
    import arff

    lines, rows = [line.strip() for line in text_lines(path, encoding)], []
    declared = filter(None, map(_ATTRIBUTE.match, lines))
    patterns = {each["name"].strip("'\""): _strptime_pattern(each["rest"].strip()) for each in declared if each["date"]}
    remaining = map(_strict, lines)
    try:
        content = arff.load(remaining, return_type=arff.DENSE_GEN)
        rows.extend(content["data"])
    except (arff.ArffException, ValueError) as error:
        number = len(lines) - len(list(remaining))
        line = "".join(lines[number - 1 : number])
        problem = f"this is not an ARFF file, or it is damaged (line {number} is {line[:60]!r})"
        if isinstance(error, arff.BadDataFormat) and not line.startswith("{"):
            cells = next(csv.reader([_strict(line)], quotechar="'", escapechar="\\", skipinitialspace=True))
            problem = f"row {len(rows) + 1} has {len(cells)} cells for {len(content['attributes'])} columns: correct it"
        raise ValueError(problem) from None
    frame = pd.DataFrame(rows, columns=[name for name, _ in content["attributes"]], dtype=object)
    for name, kind in content["attributes"]:
        frame[name] = frame[name].astype({"NUMERIC": float, "STRING": TEXT}.get(str(kind), "category"))
        if patterns.get(name):
            with read_as("an ARFF file"):
                frame[name] = pd.to_datetime(frame[name], format=patterns[name], utc="%z" in patterns[name])
    return frame


def _strict(line: str) -> str:
    """Return a line in the form that the `arff` library needs.

    That library knows no dates, truncates integers, and is strict about quotes and commas.
    """
    if line.lower().startswith("@relation"):
        return "@relation table"
    if declared := _ATTRIBUTE.match(line):
        kind = "string" if declared["date"] else "numeric" if declared["number"] else declared["rest"]
        return f"@attribute {declared['name']} " + re.sub(r"(?<=^{).*(?=}$)", lambda cells: _quoted(cells[0]), kind)
    return line if line[:1] in ("", "@", "%", "{") else _quoted(line.removesuffix(","))


def _quoted(cells: str) -> str:
    if "'" in cells or '"' in cells:
        return cells
    bare = map(str.strip, cells.split("," if "," in cells else "\t"))
    return ",".join(f"'{cell}'" if " " in cell else cell for cell in bare)


def _strptime_pattern(java: str) -> str:
    """Return the `strptime` pattern for a date pattern in Java's notation, which ARFF uses."""
    pattern = java[1:-1].replace("\\'", "'") if java[:1] in ("'", '"') else java
    return re.sub(r"'([^']*)'|([A-Za-z])\2*", lambda field: field[1] or _JAVA_FIELDS.get(field[0], field[0]), pattern)


def sheet_rows(path: Path, options: ReadOptions, wanted: Collection[str]) -> list[list[str]]:
    """Return the rows of one sheet of a workbook as text, after any that the `options` skip.

    Without --sheet, it is the first sheet that has a `wanted` column name near its top, or else the first of all.
    """
    with path.open("rb") as file:
        # The first bytes tell, since a workbook in the old format may hold a zip archive further on.
        engine = "openpyxl" if file.read(2) == b"PK" else "calamine"
    with read_as("an Excel workbook"), pd.ExcelFile(path, engine) as book:
        names, point = book.sheet_names, options.spellings("number")[0].decimal

        def read(name: str, rows: int | None = None) -> list[list[str]]:
            sheet = pd.read_excel(book, name, header=None, dtype=object, na_filter=False, nrows=rows)
            return [[cell_text(cell, point) for cell in row] for row in sheet.to_numpy()]

        naming = (name for name in names if any(cell.strip().casefold() in wanted for cell in chain(*read(name, 50))))
        name = options.sheet or next(naming, names[0])
        rows = read(name) if name in names else []
        if any("" in row for row in rows):
            if engine == "openpyxl":
                _mark_formulas(rows, path, book.book[name])
            _fill_merged(rows, path, name)
    if name not in names:
        raise ValueError(f"there is no sheet {name!r}; --sheet takes one of {names}")
    if options.sheet is None and len(names) > 1:
        notice(f"read {name!r}, of the sheets {names}; --sheet chooses another")
    return rows[options.skip_rows :]


def _mark_formulas(rows: list[list[str]], path: Path, values: Any) -> None:
    """Write `NO_VALUE` into the cells whose formulas have no stored result, which would otherwise look empty."""
    from openpyxl import load_workbook

    with path.open("rb") as file, closing(load_workbook(file, read_only=True)) as book:
        book[values.title].reset_dimensions()
        for row, stored, written in zip(rows, values.rows, book[values.title].rows, strict=False):
            for place, (value, formula) in enumerate(zip(stored[: len(row)], written, strict=False)):
                if formula.data_type == "f" and value.value is None and value.data_type == "n":
                    row[place] = NO_VALUE


def _fill_merged(rows: list[list[str]], path: Path, name: str) -> None:
    """Repeat a merged cell's text in each row that it spans, except empty rows. It is not repeated across columns."""
    from python_calamine import CalamineWorkbook

    with path.open("rb") as file:
        merged = CalamineWorkbook.from_filelike(file).get_sheet_by_name(name).merged_cell_ranges
    for (top, column), (bottom, _) in merged or ():
        for row in rows[top + 1 : bottom + 1]:
            if any(row) and column < len(row):
                row[column] = rows[top][column]
