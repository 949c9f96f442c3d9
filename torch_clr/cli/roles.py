"""The columns to which a command's flags give a role, and the rows that have the cells which those roles need."""

import re
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import combinations, product

import numpy as np
import pandas as pd

from torch_clr.cli.messages import flag_of, notice
from torch_clr.cli.opening import find_column
from torch_clr.cli.reading.formats import as_strings
from torch_clr.cli.reading.table import Table
from torch_clr.rows.reservoir import Reservoir
from torch_clr.tabular.coding.spelling import MARKERS, TextKind

# Each role has the name of its flag.
_OUTCOMES = ("target", "cost", "treatment", "propensity")
_USES = ("condition_on", "regress_on", "increasing", "decreasing", "require")
_READ = (*_OUTCOMES, "weight", "exposure", "group", "time", *_USES)
_CONFLICTS = [
    ("text", "number"),
    ("increasing", "decreasing"),
    *combinations(_OUTCOMES, 2),
    *product(_OUTCOMES, ("weight", "exposure", "group", "time", "ignore", *_USES)),
    *product(("text", "ignore"), ("weight", "exposure")),
    *product(("weight", "ignore"), _USES),
]


class ChosenColumns(dict[str, list[str]]):
    """For each role, the table's own names of the columns that the user has given to its flag.

    A column that the table lacks raises a ValueError, and so does one with two roles that exclude each other.
    `conflicts` has further such pairs of roles.
    """

    def __init__(self, table: Table, arguments: Namespace, conflicts: Iterable[tuple[str, str]] = ()) -> None:
        self._table = table
        for role in (*_READ, "ignore", "text", "number"):
            given = getattr(arguments, role, None)
            names = given if isinstance(given, list) else [given]
            self[role] = [find_column(name, table, flag_of(role)) for name in names if isinstance(name, str)]
        for first, second in (*_CONFLICTS, *conflicts):
            if both := set(self[first]) & set(self[second]):
                raise ValueError(f"column {min(both)!r} is given to both {flag_of(first)} and {flag_of(second)}")

    def one(self, role: str) -> str | None:
        """Return the column of a flag that takes only one, or None if the flag is not given."""
        return next(iter(self[role]), None)

    def kinds(self, forced: Mapping[str, TextKind], where: str = "") -> dict[str, TextKind]:
        """Return the kind of each column to read: as `forced`, as its role needs, or else as its cells show.

        Other columns are not parsed, so a stray cell in them does no harm. `where` is the text of the user's own
        condition, whose columns are read too. A notice tells of columns that are left out for having no name.
        """
        table, used = self._table, {name for role in _READ for name in self[role]}
        if self["condition_on"] and self["regress_on"]:
            used |= {name for name in table.names if name and name.replace("`", "``") in where}
        else:
            used |= {name for name in table.names if not is_unnamed(name) and name not in self["ignore"]}
            # A separator at the end of each line leaves a column without a name that holds nothing.
            others = (cells for name, cells in table.head.items() if is_unnamed(name) and name not in used)
            if count := sum(as_strings(cells).ne("").any() for cells in others):
                columns = "the column without a name, as an index" if count == 1 else f"{count} columns without a name"
                notice(f"left out {columns}; to use {'it' if count == 1 else 'one'}, give it a name")
        labels = [name for name in self["group"] if name not in self["regress_on"]]
        given: dict[str, TextKind] = dict.fromkeys(self["text"] + labels, "text")
        given |= {name: "number" for role in ("number", "weight", "exposure", "propensity") for name in self[role]}
        given |= forced
        given |= table.infer_kinds(name for name in table.names if name in used and name not in given)
        return {name: given[name] for name in table.names if name in used}


def is_unnamed(name: str) -> bool:
    """Return whether a column's name is empty, or is one that pandas gives to a saved index."""
    return bool(re.fullmatch(r"|Unnamed: \d+|__index_level_\d+__", name))


def complete_rows(frames: Iterable[pd.DataFrame], needed: Mapping[str, Collection[object]]) -> Iterator[pd.DataFrame]:
    """Yield the frames without the rows that lack a cell in a `needed` column, and then tell of those rows.

    `needed` maps each column to its known labels, and a column of numbers to none. With any labels, a text such as NA
    counts as missing too, unless it is one of them. If no row is left, a ValueError is raised.
    """
    read = kept = 0
    for frame in frames:
        is_complete = np.all([_is_given(frame[name], labels) for name, labels in needed.items()], axis=0)
        read, kept = read + len(frame), kept + is_complete.sum()
        yield frame if is_complete.all() else frame[is_complete]
    columns = " or ".join(map(repr, needed))
    if not kept:
        raise ValueError(f"column {columns} is missing in every row" if read else "there are no rows")
    if kept < read:
        notice(f"left out {read - kept:,} of {read:,} rows, in which {columns} is missing")


def _is_given(cells: pd.Series, labels: Collection[object]) -> pd.Series:
    others = [cell for cell in cells.dropna().unique() if cell not in labels] if labels else []
    return cells.notna() & ~cells.isin([cell for cell in others if str(cell).lower() in MARKERS])


def sampled(frames: Iterable[pd.DataFrame], size: int, seed: int = 0) -> pd.DataFrame:
    """Return the rows of all the frames or, with a notice, a random sample of `size` of them if they are more."""
    reservoir, rows = Reservoir[pd.DataFrame](size, seed, pd.DataFrame.take, pd.concat), 0
    for frame in frames:
        reservoir.add(frame)
        rows += len(frame)
    if rows > size:
        notice(f"used a sample of {size:,} of the {rows:,} rows: for more, raise --sample-rows")
    return reservoir.sample()
