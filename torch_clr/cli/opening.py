"""The table that a command reads, and its columns as a saved model needs them."""

import sys
from argparse import Namespace
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields

import pandas as pd
from tqdm import tqdm

from torch_clr.cli.messages import text_of
from torch_clr.cli.outputs import notice
from torch_clr.cli.reading.layout import tidy
from torch_clr.cli.reading.options import ReadOptions
from torch_clr.cli.reading.table import Table, open_table
from torch_clr.cli.reading.values import Kind
from torch_clr.tabular.coding.cells import level_text, to_number
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.coding.labels import missing_cells, unknown_column
from torch_clr.tabular.model.fitted import Model


@contextmanager
def opened(arguments: Namespace) -> Iterator[Table]:
    """Open the command's table. An error in the block is about its content, and so begins with its name."""
    given = {field.name: getattr(arguments, field.name) for field in fields(ReadOptions)}
    given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    options = ReadOptions(**given)
    try:
        with open_table(arguments.table, options) as table:
            yield table
    except ValueError as error:
        source = "standard input" if arguments.table == "-" else arguments.table
        raise ValueError(f"{source}: {text_of(error)}") from error


def find_column(name: str, table: Table, role: str, taken: Collection[str] = ()) -> str:
    """The table's spelling of a name. The columns that are `taken` are not suggested for a wrong one."""
    if tidy(name) not in table.names:
        raise ValueError(
            unknown_column(name, [other for other in table.names if other not in taken] or table.names, role)
        )
    return tidy(name)


def model_chunks(table: Table, model: Model) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Pairs of a chunk's cells and the frame that the model reads, in which each column has the model's kind."""
    sources = _sources(table, model)
    columns = [model.column(name) for name in model.needed]
    kinds: dict[str, Kind] = {sources[c.name]: "text" if c.kind == "category" else c.kind for c in columns}
    unseen: set[str] = set()
    missing, incomplete = pd.Series(0, model.needed), 0
    with tqdm(unit=" rows", unit_scale=True, leave=False, delay=1, disable=not sys.stderr.isatty()) as bar:
        for cells, values in table.chunks(kinds):
            read = {column.name: _as_trained(values[sources[column.name]], column, unseen) for column in columns}
            frame = pd.DataFrame(read, index=cells.index)
            gaps = frame.isna()
            missing, incomplete = missing + gaps.sum(), incomplete + gaps.any(axis=1).sum()
            yield cells, frame.reindex(columns=model.names)
            bar.update(len(cells))
    if incomplete:
        notice(missing_cells(incomplete, missing.to_dict()))


def _sources(table: Table, model: Model) -> dict[str, str]:
    """The table's name for each column that the model reads. A model of an array takes them by position."""
    if not model.named and len(table.names) == len(model.names) and set(table.names) != set(model.names):
        return dict(zip(model.names, table.names, strict=True))
    known = {tidy(name) for name in (*model.names, model.target)}
    return {name: find_column(name, table, "the model's column", known) for name in model.needed}


def _as_trained(values: pd.Series, column: Column, unseen: set[str]) -> pd.Series:
    """Undo what a file does to a model fitted in Python: it has no time zones, padding or categories of numbers."""
    if column.zoned:
        return values.dt.tz_localize("UTC")
    if column.kind != "category":
        return values
    by_text = {tidy(level_text(level)): level_text(level) for level in column.levels}
    by_number: dict[float | None, str] = {
        level: level_text(level) for level in column.levels if not isinstance(level, str)
    }
    levels = {cell: by_text.get(cell) or by_number.get(to_number(cell)) for cell in values.dropna().unique()}
    new = [cell for cell, level in levels.items() if level is None]
    if new and column.name not in unseen:
        unseen.add(column.name)
        place = f"column {column.name!r}, row {(values == new[0]).fillna(False).idxmax()}"
        notice(f"{place}: the category {new[0]!r} is new, and equals none of the model's")
    return values.map({cell: level or cell for cell, level in levels.items()})
