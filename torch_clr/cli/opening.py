"""The table that a command reads, and its columns as a saved model needs them."""

import re
import shutil
import sys
import tempfile
import warnings
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace
from itertools import chain, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from pydantic import TypeAdapter, ValidationError
from tqdm import tqdm

from torch_clr.cli.messages import flag_of, notice, text_of
from torch_clr.cli.reading.formats import ReadOptions, TableFile, folded
from torch_clr.cli.reading.table import Table
from torch_clr.cli.reading.typed import SVMLIGHT
from torch_clr.rules.columns import tidy
from torch_clr.support.notices import unknown_column
from torch_clr.tabular.coding.spelling import TextKind
from torch_clr.tabular.present.formatting import missing_cells

if TYPE_CHECKING:
    from torch_clr.tabular.coding.kinds import Column
    from torch_clr.tabular.model.fitted import Model

# The training file's flags that would harm a file that is laid out otherwise. The first are taken over last.
_LAYOUT = ("skip_footer", "skip_rows", "sep", "names", "encoding", "sheet")
# These hold for every later file, unless the user gives another value.
_CARRIED = ("keep_totals", "first_year", "short_rows")
# What these are for may show only at the very end of a file.
_AT_THE_END = ("encoding", "skip_footer")
_BARE_DATE = re.compile(r"%[dmy][-/.]%[dm][-/.]%[dyY]")


@contextmanager
def opened(arguments: Namespace, model: "Model | None" = None) -> Iterator[Table]:
    """Open the table that the command's `arguments` name, and yield it as a `Table`.

    With a `model`, the reading options of its training file are tried too. A ValueError that is raised in the block
    gets the file's name as a prefix.
    """
    given = {field.name: getattr(arguments, field.name) for field in fields(ReadOptions)}
    if len(given["names"]) == 1:
        given["names"] = given["names"][0].split(",")
    # Python 3.11's argparse makes an empty list of --missing=--.
    given["missing"] = ["--" if marker == [] else marker for marker in given["missing"]]
    given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    options = ReadOptions(**given)
    try:
        with _on_disk(arguments.table) as path:
            if model is None:
                wanted = [getattr(arguments, key) for key in ("target", "cost") if key in arguments]
                yield Table(TableFile(path, options, wanted, _mentioned(arguments)))
            else:
                yield _like_training(path, options, model, _mentioned(arguments))
    except ValueError as error:
        source = "standard input" if arguments.table == "-" else arguments.table
        raise ValueError(f"{source}: {text_of(error)}") from error


def find_column(name: str, table: Table, role: str, taken: Collection[str] = ()) -> str:
    """Return the table's own name for the column `name`, ignoring letter case, or raise a ValueError.

    A column in `taken` matches only its exact name. `role` says in the error what the column is for. A match in another
    letter case is added to the table's remarks on how it was read.
    """
    if tidy(name) in table.names:
        return tidy(name)
    others = [other for other in table.names if other not in taken]
    if len(found := [other for other in others if folded(other) == folded(name)]) == 1:
        table.remarks.append("names in another letter case")
        return found[0]
    if table.cells.has_header or table.options.names:
        raise ValueError(unknown_column(name, others or table.names, role))
    advice = f"name its {len(table.names)} columns with --names, or call them column1, column2 and so on"
    raise ValueError(f"{role} {name!r} is not in the table, which has no header: {advice}")


def model_chunks(
    table: Table, model: "Model", extra: Mapping[str, TextKind] | None = None, every: bool = False
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Return an iterator of pairs: a chunk's cells as in the file, and the frame of values that the model reads.

    The frame has a column for each of the model's names. Those that the model does not need are left empty, unless
    `every` is set and the table has them. `extra` maps further columns to the kind of value to read. The first chunk is
    read at once, so that the table knows its decimal mark. After the last, a notice counts any missing cells.
    """
    sources = _sources(table, model, every)
    columns = [model.column(name) for name in sources]
    kinds: dict[str, TextKind] = {sources[c.name]: "text" if c.kind == "category" else c.kind for c in columns}
    added = {name: find_column(name, table, "column") for name in extra or {} if name not in sources}
    kinds |= {source: (extra or {})[name] for name, source in added.items()}

    def chunks() -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        missing, incomplete = pd.Series(0, model.needed), 0
        with tqdm(unit=" rows", unit_scale=True, leave=False, delay=1, disable=not sys.stderr.isatty()) as bar:
            for cells, values in table.chunks(kinds):
                read = {column.name: _as_trained(values[sources[column.name]], column) for column in columns}
                frame = pd.DataFrame(read | {name: values[source] for name, source in added.items()}, cells.index)
                gaps = frame[list(model.needed)].isna()
                missing, incomplete = missing + gaps.sum(), incomplete + gaps.any(axis=1).sum()
                yield cells, frame.reindex(columns=list(dict.fromkeys([*model.names, *added])))
                bar.update(len(cells))
        if incomplete:
            notice(missing_cells(incomplete, missing.to_dict()))

    rest = chunks()
    return chain([next(rest)], rest)


def exposure_column(arguments: Namespace, model: "Model") -> str | None:
    """Return the name of the new rows' exposure column: the one given by --exposure, or else the model's, if any."""
    if model.exposure == "" and not arguments.exposure:
        raise ValueError("the model was fitted with an exposure that had no name: give its column with --exposure")
    return arguments.exposure or model.exposure


def reading_of(table: Table) -> dict[str, Any]:
    """Return the reading options that are not at their defaults, which the saved model keeps for later files."""
    return TypeAdapter(ReadOptions).dump_python(table.reading(), mode="json", exclude_defaults=True)


def _mentioned(arguments: Namespace) -> list[str]:
    """Return every text of the command that may name a column, including the names within a condition."""
    values = chain.from_iterable(value if isinstance(value, list) else [value] for value in vars(arguments).values())
    texts = [value for value in values if isinstance(value, str)]
    return [*texts, *(name for text in texts for name in re.split(r"[\s`()<>=!]+", text) + text.split("`"))]


@contextmanager
def _on_disk(source: str) -> Iterator[Path]:
    """Yield a path to the source, where "-" is standard input.

    A pipe is copied to a temporary file, since a table is read more than once.
    """
    if source != "-" and (Path(source).is_file() or Path(source).is_dir()):
        yield Path(source).absolute()
        return
    # Windows can't delete a file that a reader still has open, and that error must not hide the reader's own.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, Path(source).name)
        with nullcontext(sys.stdin.buffer) if source == "-" else open(source, "rb") as pipe, path.open("wb") as copy:
            shutil.copyfileobj(pipe, copy)
        yield path


def _like_training(path: Path, given: ReadOptions, model: "Model", mentioned: list[str]) -> Table:
    """Open the file as a table for `model`, taking over as few of its training file's reading options as are needed.

    `given` are the user's own options, and `mentioned` the texts of the command that may name a column. If no options
    give the model's columns, the error of an early attempt is raised.
    """
    try:
        trained = TypeAdapter(ReadOptions).validate_python(model.reading or {})
    except ValidationError as error:
        raise ValueError(f"the model's record of its training file is damaged: {error.errors()[0]['msg']}") from None
    errors = []
    for options in _attempts(given, trained, model.target):
        try:
            table = Table(TableFile(path, options, model.needed, [*mentioned, *model.names, model.target]), trained)
            if trained.sep == " " and not options.sep and SVMLIGHT in table.remarks:
                raise ValueError("the training file was read as text between blanks, and not as svmlight")
            if trained.names and not (table.cells.has_header or options.names):
                raise ValueError(f"there is no header: name the {len(table.names)} columns with --names")
            numbers = [source for name, source in _sources(table, model).items() if model.column(name).kind == "number"]
            if any(getattr(trained, name) not in (None, "utf-8", getattr(options, name)) for name in _AT_THE_END):
                with warnings.catch_warnings(action="ignore"):
                    deque(table.chunks(dict.fromkeys(numbers, "number")), maxlen=0)
        except ValueError as error:
            errors.append(error)
            continue
        if taken := [flag_of(name) for name in _LAYOUT if getattr(options, name) != getattr(given, name)]:
            table.remarks.append(f"the training file's {' and '.join(taken)}")
        return table
    raise min(errors, key=lambda error: isinstance(error, UnicodeError))


def _attempts(given: ReadOptions, trained: ReadOptions, target: str) -> list[ReadOptions]:
    """Return the reading options to try in turn: the user's own, `given`, then with more of the layout in `trained`.

    `trained` are the training file's options. A flag that the user gave holds in every attempt. The training file's
    column names are also tried without `target`, which a file of new rows may lack.
    """
    carried = {name: getattr(given, name) + getattr(trained, name) for name in ("missing", "unit", "skip_word")}
    carried |= {name: getattr(given, name) or getattr(trained, name) for name in _CARRIED}
    # The order of day and month and the decimal mark only settle doubts, so that the file's own prevail.
    patterns = tuple(pattern for pattern in trained.date_format if not _BARE_DATE.fullmatch(pattern))
    thousands = given.thousands or ("_" if trained.thousands == "_" else None)
    own = replace(given, **carried, date_format=given.date_format or patterns, thousands=thousands)

    def choices(name: str) -> list[Any]:
        if getattr(given, name) != getattr(ReadOptions, name):
            return [getattr(given, name)]
        found = [getattr(given, name), getattr(trained, name)]
        if name == "names":
            found.append(tuple(each for each in trained.names if each != target))
        # Another sheet may well have the same columns.
        return list(dict.fromkeys(found[::-1] if name == "sheet" else found))

    return [replace(own, **dict(zip(_LAYOUT, each, strict=True))) for each in product(*map(choices, _LAYOUT))]


def _sources(table: Table, model: "Model", every: bool = False) -> dict[str, str]:
    """Return a mapping from the name of each column that the model needs to that column's name in `table`.

    With `every`, it also has the model's other columns that the table has. A model that was fitted on an array matches
    columns by position. A needed column that the table lacks raises a ValueError.
    """
    present = {name.casefold() for name in table.names}
    optional = [column.name for column in model.columns if every and folded(column.name) in present]
    if not model.named and len(table.names) == len(model.names) and set(table.names) != set(model.names):
        by_place = dict(zip(model.names, table.names, strict=True))
        return {column.name: by_place[column.name] for column in model.columns if every or column.name in model.needed}
    known = {tidy(name) for name in (*model.names, model.target)}
    return {name: find_column(name, table, "the model's column", known) for name in (*model.needed, *optional)}


def _as_trained(values: pd.Series, column: "Column") -> pd.Series:
    """Return a file's `values` of the model's `column`, converted to match the training data.

    Dates, which a file gives in UTC, lose their time zone if the training dates had none. Categories that were numbers
    in training are matched by value, so that "1.0" becomes the level "1". Other columns are returned unchanged.
    """
    if column.kind == "date":
        return values.dt.tz_localize(None).dt.tz_localize("UTC" if column.zoned else None)
    by_number = {level: str(level) for level in column.levels if not isinstance(level, str)}
    if not by_number:
        return values
    by_text = {tidy(str(level)): str(level) for level in column.levels}
    cells = pd.Series(values.dropna().unique())
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    return values.map({c: by_text.get(c) or by_number.get(n) or c for c, n in zip(cells, numbers, strict=True)})
