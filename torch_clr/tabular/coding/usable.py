"""Choose the columns for the condition and for the regression, and set aside those that are of no use."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from torch_clr.logic.columns import MAX_COLUMNS
from torch_clr.support.notices import ArgumentError
from torch_clr.support.quoting import listing, unknown_column
from torch_clr.tabular.coding.cells import as_text
from torch_clr.tabular.coding.chunks import Chunk
from torch_clr.tabular.coding.coded import CodedRows, distinct_rows
from torch_clr.tabular.coding.kinds import Column, conversion, infer_column
from torch_clr.tabular.coding.predictors import candidate_predictors, plain_predictors
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.coding.spelling import Hints, judge

_ROWS_TO_JUDGE = 20
_FEW_LEVELS = 30
_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|pid|uid|idx|index|key|no|nr|number|code|parcel|serial)\W*$|"
    r"^id[\W_]|^row([\W_]|(names?)?$)|^unnamed: \d+$)|[a-z]I[dD]$"
)
_TIME = re.compile(r"(?i:(^|[\W_])(years?|yr|quarter|month|week|day|date|time|timestamp|epoch|period|age)([\W_]|$))")
_OVERRIDE = "Name a column in condition_on or regress_on (--condition-on, --regress-on) to use it all the same"

Names = tuple[int | str, ...] | None


@dataclass(frozen=True, eq=False)
class Selection:
    """The training table, coded. `conditional` (C,) marks the columns that may enter the condition."""

    schema: Schema
    conditional: np.ndarray
    rows: CodedRows
    notices: tuple[str, ...]


def select_columns(
    chunk: Chunk,
    named: bool,
    condition_on: Names,
    regress_on: Names,
    select: bool,
    table_rows: int | None = None,
    mentioned: Iterable[str] = (),
    with_categories: bool = False,
) -> Selection:
    """Code the usable columns. If the chunk is a sample, `table_rows` is the size of the whole table.

    A column `mentioned` in a given condition counts as chosen. `with_categories` makes default predictors of the
    Booleans and of the categories with few levels.
    """
    names = list(chunk.frame.columns)
    conditions = resolve_names(condition_on, "condition_on", names)
    regressors = resolve_names(regress_on, "regress_on", names)
    if (count := len(names if conditions is None else conditions)) > MAX_COLUMNS:
        template = (
            "{count:,} columns could enter the condition, and the limit is {most:,}: name fewer in {condition_on}"
        )
        raise ArgumentError(template, count=count, most=MAX_COLUMNS)
    chosen = {*(conditions or ()), *(regressors or ()), *mentioned}

    def is_default(column: Column) -> bool:
        if select:
            return column.kind != "date"
        return column.kind == "number" or (with_categories and column.categorical and len(column.levels) <= _FEW_LEVELS)

    columns, coded = [], []
    for name in names:
        if conditions is None or regressors is None or name in chosen:
            column, cells = infer_column(chunk.frame[name], chunk.weight)
            if conditions is None or name in chosen or is_default(column):
                columns.append(column)
                coded.append(cells)
    table = np.array(coded).reshape(len(columns), len(chunk)).T

    # Repeated rows would hide an identifier, and they must act as weights do.
    flaws = _flaws(columns, table[distinct_rows(table, chunk.target, chunk.exposure)[0]], chosen, table_rows)
    usable = {column.name: column for column in columns if column.name not in flaws}
    defaults = [name for name, column in usable.items() if is_default(column)]
    table = table[:, [column.name in usable for column in columns]]
    sources = [usable[name] for name in (defaults if regressors is None else regressors) if name in usable]
    if select:
        places = {name: place for place, name in enumerate(usable)}
        cells = table[:, [places[each.name] for each in sources]]
        predictors = candidate_predictors(sources, cells, chunk.weight, named=regressors or ())
    else:
        predictors = plain_predictors(sources)
    schema = Schema(tuple(names), named, tuple(usable.values()), predictors)
    rows = schema.coded_rows(table, chunk)
    conversions = {name: remark for name, each in usable.items() if (remark := conversion(each, chunk.frame[name]))}
    notices = (*_notices("Set aside", flaws), *_notices("Converted", conversions))
    if copies := [name for name, cells in zip(usable, rows.cells.T, strict=True) if (cells == rows.target).all()]:
        notices += (f"The target is also among the columns, as {listing(copies)}, and explains itself: leave it out.",)
    measured = tuple(
        each.measured(values, rows.weight) for each, values in zip(predictors, rows.predictors.T, strict=True)
    )
    conditional = np.array([conditions is None or name in conditions for name in usable], bool)
    return Selection(replace(schema, predictors=measured), conditional, rows, notices)


def named_columns(names: Any) -> Names:
    if names is None:
        return None
    entries = [names] if isinstance(names, str) or not isinstance(names, Iterable) else names
    return tuple(
        int(name) if isinstance(name, Integral) and not isinstance(name, bool) else str(name) for name in entries
    )


def resolve_names(wanted: tuple[int | str, ...] | None, argument: str, names: list[str]) -> list[str] | None:
    """The names that an argument lists. An integer is a position, unless the table has integers for names."""
    if wanted is None:
        return None
    positions = {} if any(name.isdigit() for name in names) else dict[int | str, str](enumerate(names))
    resolved = [positions.get(entry, str(entry)) for entry in wanted]
    for name in resolved:
        if name not in names:
            raise ArgumentError(f"{{{argument}}}: {{flaw}}", flaw=unknown_column(name, names))
    return list(dict.fromkeys(resolved))


def _flaws(columns: list[Column], table: np.ndarray, chosen: set[str], table_rows: int | None) -> dict[str, str]:
    """The reason to set aside each column that has one. A column that the user chose is never an identifier."""
    lone_number = sum(column.kind == "number" for column in columns) == 1
    flaws = {}
    for column, cells in zip(columns, table.T, strict=True):
        flaw = _uninformative(cells)
        if flaw is None and column.name not in chosen:
            flaw = _identifying(column, cells, table_rows or len(table), lone_number)
        if flaw is not None:
            flaws[column.name] = flaw
    return flaws


def _notices(action: str, reasons: dict[str, str]) -> list[str]:
    """One notice for all the columns that share a reason."""
    return [
        f"{action} {listing([name for name in reasons if reasons[name] == reason])}: {reason}."
        for reason in dict.fromkeys(reasons.values())
    ]


def _uninformative(cells: np.ndarray) -> str | None:
    if np.isnan(cells).all():
        return "every cell is missing"
    return "every row has the same value" if (cells == cells[0]).all() else None


def _identifying(column: Column, cells: np.ndarray, table_rows: int, lone_number: bool) -> str | None:
    """Say why a column seems to name its rows and not to measure them."""
    cells = cells[~np.isnan(cells)]
    if len(cells) < _ROWS_TO_JUDGE:
        return None
    if column.kind == "category" and len(column.levels) > _ROWS_TO_JUDGE:
        if any(each.kind == "date" for each in judge(as_text(list(column.levels)), Hints())):
            return "text that looks like dates, in an order that is unclear. Write them as 2024-03-31 to use them"
        if len(column.levels) > len(cells) / 2:
            return f"most values occur once, as an identifier's do. {_OVERRIDE}"
    if column.kind == "number" and (cells == cells.round()).all() and len(np.unique(cells)) == len(cells):
        low, high = cells.min(), cells.max()
        is_time = _TIME.search(column.name) or (low >= 1500 and high <= 2200) or _is_epoch(low, high)
        # A run of integers that is the only number in the table is more likely the x axis than a row count.
        counts_rows = high - low < table_rows and not lone_number
        is_long_code = low >= 1e8 and high < 10 * low and not lone_number
        if _IDENTIFIER.search(column.name) or ((counts_rows or is_long_code) and not is_time):
            return f"a different integer on every row, as an identifier has. {_OVERRIDE}"
    return None


def _is_epoch(low: float, high: float) -> bool:
    """Whether both could be seconds since 1970, or thousandths of them and so on, in the years 2001 to 2039."""
    return any(unit * 1e9 <= low and high <= unit * 2.2e9 for unit in (1, 1e3, 1e6, 1e9))
