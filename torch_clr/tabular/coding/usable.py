"""Decide what of a training table is of use: set aside the columns that are not, and fence off stray cells."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from torch_clr.equations.outliers import WIDE_GAP, Ranges, followed_columns
from torch_clr.rules.columns import MAX_COLUMNS
from torch_clr.support.notices import ArgumentError, listing, unknown_column
from torch_clr.tabular.coding.chunks import Chunk
from torch_clr.tabular.coding.coded import Evidence, as_tensor
from torch_clr.tabular.coding.kinds import Column, as_text, conversion, infer_column, typical_code
from torch_clr.tabular.coding.spelling import Hints, judge

_ROWS_TO_JUDGE = 20
_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|pid|uid|idx|index|key|no|nr|number|code|parcel|serial)\W*$|"
    r"^id[\W_]|^row([\W_]|(names?)?$)|^unnamed: \d+$)|[a-z]I[dD]$"
)
_OVERRIDE = "Name a column in condition_on or regress_on (--condition-on, --regress-on) to use it all the same"

Names = tuple[int | str, ...] | None

_COMMON = 0.1  # the share of the rows from which far cells on both sides are no codes
# A fence stands at least this many times the width of the middle 80% of the cells away from their median.
_WIDTHS = 10.0
_LEAST_VALUES = 4  # with fewer distinct values, none of them can be told to lie apart


@dataclass(frozen=True, eq=False)
class UsableTable:
    """The columns of a training table that are of use, with their (N, C) coded `cells`.

    Attributes
    ----------
    names : tuple of str
        Every column of the table.
    conditional, regressors : set of str, list of str
        The names of the columns that may enter a condition, and of those that may enter an equation.
    endless : set of str
        The names of the columns whose trends go on without end: the dates, and the column that gives the rows' time.
    """

    names: tuple[str, ...]
    columns: tuple[Column, ...]
    cells: np.ndarray
    conditional: set[str]
    regressors: list[str]
    endless: set[str]
    evidence: Evidence
    notices: tuple[str, ...]

    @classmethod
    def of(cls, chunk: Chunk, condition_on: Names, regress_on: Names, mentioned: Iterable[str] = ()) -> "UsableTable":
        """Return the chunk's usable columns, coded, with notices of those that were set aside or converted.

        A column in `condition_on` or `regress_on`, or `mentioned` in the user's condition, is set aside only if it is
        constant or empty.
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
        wanted = [name for name in names if conditions is None or regressors is None or name in chosen]
        wanted = [name for name in wanted if name != chunk.exposure_column or name in chosen]
        inferred = [infer_column(chunk.frame[name], chunk.weight) for name in wanted]
        columns = [column for column, _ in inferred]
        cells = np.array([coded for _, coded in inferred]).reshape(len(columns), len(chunk)).T

        time = chunk.relations.time
        times = {each.name for each in columns if each.kind == "date" or _is_same(chunk.frame[each.name], time)}
        evidence = _evidence(columns, cells, chunk)
        flaws = _flaws(columns, cells, chunk.target, evidence, chosen, times)
        if flaws:
            is_usable = [column.name not in flaws for column in columns]
            columns, cells = list(compress(columns, is_usable)), cells[:, is_usable]
            evidence = _evidence(columns, cells, chunk)
        usable = [column.name for column in columns]
        # Sets of labels that have a row or two each could fit any target.
        rows = max(evidence.counts.sum() / 2, _ROWS_TO_JUDGE)
        defaults = [each.name for each in columns if len(each.levels) <= rows or each.name in chosen]
        conversions = {each.name: remark for each in columns if (remark := conversion(each, chunk.frame[each.name]))}
        return cls(
            names=tuple(names),
            columns=tuple(columns),
            cells=cells,
            conditional=set(defaults if conditions is None else conditions) & set(usable),
            regressors=[name for name in (usable if regressors is None else regressors) if name not in flaws],
            endless=times,
            evidence=evidence,
            notices=(*column_notices("Set aside", flaws), *column_notices("Converted", conversions)),
        )

    def part(self, names: Iterable[str]) -> tuple[list[Column], np.ndarray]:
        """Return the columns with these k names, and their (N, k) coded cells."""
        place = {column.name: place for place, column in enumerate(self.columns)}
        places = [place[name] for name in names]
        return [self.columns[each] for each in places], self.cells[:, places]


def named_columns(names: Any) -> Names:
    """Return an argument that lists columns as a tuple of names and positions, or None."""
    if names is None:
        return None
    entries = [names] if isinstance(names, str) or not isinstance(names, Iterable) else names
    return tuple(
        int(name) if isinstance(name, Integral) and not isinstance(name, bool) else str(name) for name in entries
    )


def resolve_names(wanted: Names, argument: str, names: list[str]) -> list[str] | None:
    """Return the distinct names of the `wanted` columns, among the table's `names`, or None if `wanted` is None.

    An integer is a position, unless the table has integers for names. An unknown column raises an error that names the
    estimator's `argument`.
    """
    if wanted is None:
        return None
    positions = {} if any(name.isdigit() for name in names) else dict[int | str, str](enumerate(names))
    resolved = [positions.get(entry, str(entry)) for entry in wanted]
    for name in resolved:
        if name not in names:
            raise ArgumentError(f"{{{argument}}}: {{flaw}}", flaw=unknown_column(name, names))
    return list(dict.fromkeys(resolved))


def column_notices(action: str, reasons: dict[str, str]) -> list[str]:
    """Return a notice "<action> <columns>: <reason>." for each distinct reason. `reasons` is keyed by column name."""
    return [
        f"{action} {listing([name for name in reasons if reasons[name] == reason])}: {reason}."
        for reason in dict.fromkeys(reasons.values())
    ]


def _is_same(cells: pd.Series, time: pd.Series | None) -> bool:
    """Return whether a column holds the same values as the `time` that the user gave, if there is one."""
    return time is not None and cells.dtype.kind == time.dtype.kind and np.array_equal(cells, time)


def _evidence(columns: list[Column], cells: np.ndarray, chunk: Chunk) -> Evidence:
    return Evidence.of(cells, chunk.target, chunk.weight, chunk.exposure, all(each.categorical for each in columns))


def _flaws(
    columns: list[Column], table: np.ndarray, target: np.ndarray, evidence: Evidence, chosen: set[str], times: set[str]
) -> dict[str, str]:
    """Return the reason to set aside each column that has one, by the column's name. `table` has the coded cells.

    The columns that the user has `chosen` only need to vary. Those named in `times` are never taken for identifiers.
    """
    # Copies of a row would hide an identifier.
    first = np.unique(evidence.original, return_index=True)[1]
    flaws, pieces, target = {}, evidence.pieces[first], target[first]
    for column, cells in zip(columns, table[first].T, strict=True):
        if np.isnan(cells).all():
            flaws[column.name] = "every cell is missing"
        elif (cells == cells[0]).all():
            flaws[column.name] = "every row has the same value"
        elif column.name not in chosen and len(columns) > 1 and (cells == target).all():
            flaws[column.name] = f"a copy of the target, which would only predict itself. {_OVERRIDE}"
        elif column.name not in chosen | times:
            flaws[column.name] = _identifying(column, cells, pieces, target if len(columns) > 1 else None)
    return {name: flaw for name, flaw in flaws.items() if flaw}


def _identifying(column: Column, cells: np.ndarray, pieces: np.ndarray, target: np.ndarray | None) -> str:
    """Return why a column seems to be an identifier, a rank or dates that can't be read, or else an empty text.

    Each of the coded `cells` stands for `pieces` independent rows. Without a `target`, ranks are not looked for.
    """
    present = ~np.isnan(cells)
    cells, pieces = cells[present], pieces[present]
    if len(cells) < _ROWS_TO_JUDGE or column.kind not in ("category", "number"):
        return ""
    rows = np.bincount(np.unique(cells, return_inverse=True)[1], pieces)
    if column.kind == "category" and len(column.levels) > _ROWS_TO_JUDGE:
        if any(each.kind == "date" for each in judge(as_text(list(column.levels)), Hints())):
            return "text that looks like dates, whose order or century is unclear. Write them as 2024-03-31 to use them"
        if (rows == 1).sum() > rows.sum() / 2:
            return f"most values occur once, as an identifier's do. {_OVERRIDE}"
    if column.kind == "number" and (rows == 1).all() and (cells == cells.round()).all():
        if _IDENTIFIER.search(column.name):
            return f"a different integer on every row, as an identifier has. {_OVERRIDE}"
        if target is not None and _numbers_sorted_rows(cells, target[present]):
            return f"a different integer on every row, in the order of the target, as a rank has. {_OVERRIDE}"
    return ""


def _numbers_sorted_rows(cells: np.ndarray, target: np.ndarray) -> bool:
    """Return whether the target only rises or only falls with the cells, and is no straight line in them."""
    order = np.argsort(cells)
    slopes = np.diff(target[order]) / np.diff(cells[order])
    return bool(((slopes >= 0).all() or (slopes <= 0).all()) and not np.allclose(slopes, slopes[0], atol=0))


def fenced(
    columns: Sequence[Column], table: np.ndarray, response: np.ndarray, counts: np.ndarray, endless: Collection[str]
) -> tuple[list[Column], set[str]]:
    """Return the `columns` with fences set against stray cells, and the names of the endless columns.

    In an equation, a cell outside the fences of its column counts as missing. An *endless* column is one whose effect
    is extrapolated without limit. The returned names are those of `endless`, and those of the columns whose outlying
    cells the target follows. Only a table with a code, such as 9999, or a mistyped cell gives a reason to doubt a new
    cell, so no other table gets fences.

    Parameters
    ----------
    table : (N, C)
        The coded cells of these columns.
    response, counts : (N,)
        The target on a scale on which a line could fit it, and the number of independent rows that each row stands for.
    endless : names of columns
        These get a fence only on a side that has an outlying training cell.
    """
    if not columns:
        return [], set(endless)
    far = np.array([_far_cells(cells, counts) for cells in table.T])
    typical = np.array([[typical_code(cells[~own], counts[~own])] for cells, own in zip(table.T, far, strict=True)])
    filled = np.where(np.isnan(table.T), typical, table.T)
    is_code = np.array([_codes(*each) for each in zip(filled - typical, far, strict=True)])
    endless = set(endless)
    if (tested := far & ~is_code).any():
        given = np.where(is_code, typical, filled), tested, response, counts / counts.sum()
        is_followed = followed_columns(*map(as_tensor, given)).numpy()
        far = is_code | (tested & ~is_followed[:, None])
        endless |= {column.name for column in compress(columns, is_followed)}
    if not far.any():
        return list(columns), endless
    each = zip(columns, table.T, far, strict=True)
    return [_with_fences(column, cells, own, counts, column.name in endless) for column, cells, own in each], endless


def _far_cells(cells: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the (N,) mask of the cells that are outlying among the rows, or among the column's distinct values.

    The rows are weighted by `counts`. The second test finds a code, such as 9999, however many rows have that code. No
    cell is marked if many rows lie far out on both sides.
    """
    present, far = ~np.isnan(cells), np.zeros(len(cells), bool)
    values, places = np.unique(cells[present], return_inverse=True)
    shares = np.array([np.bincount(places, counts[present]), np.ones(len(values))])
    if len(values) < _LEAST_VALUES:
        shares = shares[:1]
    else:
        shares[1, [0, -1]] = 1e-9
    ranges = Ranges.of(as_tensor(values)[None], as_tensor(shares / shares.sum(1, keepdims=True)), WIDE_GAP)
    far[present] = ranges.outlying.any(0)[0].numpy()[places]
    # One code may be common. But if many rows lie far out on both sides, the column is merely sparse in its values.
    sides = (counts[far & side].sum() for side in (cells < values[len(values) // 2], cells > values[len(values) // 2]))
    return far & (not far.any() or min(sides) < _COMMON * counts.sum())


def _codes(offsets: np.ndarray, far: np.ndarray) -> np.ndarray:
    """Return the (N,) mask of the `far` cells that look like a code, such as 9999.

    Those are the far cells on one side of the typical value, if they are several and equal. `offsets` are the cells
    less that value.
    """
    sides = far & (offsets < 0), far & (offsets > 0)
    return np.any([side & (side.sum() > 1 and np.ptp(offsets[side]) == 0) for side in sides], axis=0)


def _with_fences(column: Column, cells: np.ndarray, far: np.ndarray, counts: np.ndarray, is_endless: bool) -> Column:
    """Return the column with fences that leave the cells in the mask `far` outside, and with its median without them.

    `counts` weights the rows. With `is_endless`, a side that has no far cell gets no fence.
    """
    is_trusted = ~(far | np.isnan(cells))
    trusted, beyond = cells[is_trusted], cells[far]
    low, middle, high = np.quantile(trusted, [0.1, 0.5, 0.9], method="inverted_cdf", weights=counts[is_trusted])
    reach = max(WIDE_GAP * np.abs(trusted - middle).max(), _WIDTHS * (high - low))
    fences = []
    for side in (-1.0, 1.0):
        end = (side * trusted).max()
        nearest = (side * beyond).min(where=side * beyond > end, initial=np.inf)
        fence = min(np.inf if is_endless else side * middle + reach, (end + nearest) / 2)
        fences.append(float(side * fence) if np.isfinite(fence) and reach else None)
    typical = column.decode(middle) if far.any() else column.typical
    column = replace(column, fences=(fences[0], fences[1]), typical=typical)
    return replace(column, has_outliers=bool(np.isnan(column.within_fences(beyond)).any()))
