"""The columns and the rows of a file that `fit` uses."""

from argparse import Namespace
from collections.abc import Collection, Iterator
from itertools import product

import pandas as pd

from torch_clr.cli.messages import flag_of, notice
from torch_clr.cli.opening import find_column
from torch_clr.cli.reading.table import Table, is_unnamed
from torch_clr.rows.reservoir import Reservoir
from torch_clr.tabular.coding.spelling import MARKERS, TextKind

_REPORT_ROWS = 2000
# A target with more kinds of text than this is taken for numbers that are badly written, and not for labels.
_MOST_LABELS = 20


def is_given(target: pd.Series, labels: Collection[object]) -> pd.Series:
    """Return a mask of the rows that have a target.

    If the target holds `labels`, a marker such as NA counts as missing unless it is one of them.
    """
    if not labels:
        return target.notna()
    markers = [cell for cell in target.dropna().unique() if str(cell).lower() in MARKERS and cell not in labels]
    return target.notna() & ~target.isin(markers)


def tell_of_missing_targets(target: str, read: int, kept: int) -> None:
    """Say how many of the rows that were read have no target, and raise a ValueError if none has one."""
    if not kept:
        raise ValueError(f"the target {target!r} is missing in every row" if read else "there are no rows")
    if kept < read:
        notice(f"left out {read - kept:,} of {read:,} rows, in which the target {target!r} is missing")


class TrainingRows:
    """A file's rows that have a target, as chunks that can be iterated more than once.

    The first pass keeps a random `sample` of them for the report.
    """

    def __init__(self, table: Table, arguments: Namespace) -> None:
        self.table = table
        self.target = find_column(arguments.target, table, "--target")
        self.weight, self.group, self.time, self.exposure = (
            None if (name := getattr(arguments, key)) is None else find_column(name, table, flag_of(key))
            for key in ("weight", "group", "time", "exposure")
        )
        self.chosen = {
            key: [find_column(name, table, flag_of(key)) for name in getattr(arguments, key)]
            for key in ("condition_on", "regress_on", "ignore", "text", "number")
        }
        self._refuse_conflicts()
        forced: dict[str, TextKind] = dict.fromkeys(self.chosen["text"], "text")
        self.labels = self._labels(arguments)
        forced |= dict.fromkeys(filter(None, [*self.chosen["number"], self.weight, self.exposure]), "number")
        forced[self.target] = "text" if self.labels else "number"
        names = self._used_names(getattr(arguments, "where", None) or "")
        if self.group is not None and self.group not in self.chosen["regress_on"]:
            forced.setdefault(self.group, "text")
        inferred = table.infer_kinds(name for name in names if name not in forced)
        self.kinds = {name: forced.get(name) or inferred[name] for name in names}
        self.sample = pd.DataFrame()
        self._is_first_pass = True

    def __iter__(self) -> Iterator[pd.DataFrame]:
        reservoir, read, kept = Reservoir[pd.DataFrame](_REPORT_ROWS, 0, pd.DataFrame.take, pd.concat), 0, 0
        for _, values in self.table.chunks(self.kinds):
            has_target = is_given(values[self.target], self.labels)
            rows = values if has_target.all() else values[has_target]
            read, kept = read + len(values), kept + len(rows)
            if self._is_first_pass and len(rows):
                reservoir.add(rows)
            yield rows
        if self._is_first_pass:
            tell_of_missing_targets(self.target, read, kept)
            self.sample, self._is_first_pass = reservoir.sample(), False

    def _labels(self, arguments: Namespace) -> list[str]:
        """Return the target's distinct labels in the first chunk, or an empty list if the target holds numbers."""
        if self.target in self.chosen["number"] or arguments.family not in (None, "binary"):
            return []
        is_text = self.target in self.chosen["text"]
        kind = "text" if is_text else self.table.infer_kinds([self.target])[self.target]
        if kind not in ("text", "boolean") and not arguments.family:
            return []
        cells, values = next(iter(self.table.chunks({self.target: "text"})))
        found = pd.Series(values[self.target].dropna().unique(), dtype=object)
        words = found[~found.str.lower().isin(MARKERS)]
        numbers = pd.to_numeric(words, errors="coerce")
        # The binary family takes 0 and 1 as they are, and two other codes, such as 1 and 2, as labels.
        are_codes = arguments.family and len(words) == 2 and not numbers.between(0, 1).all()
        # `fit` takes a column that is stored as true and false for the numbers 1 and 0.
        is_stored = cells[self.target].dtype.kind == "b" and arguments.command == "fit" and not arguments.family
        are_numbers = is_stored or kind == "number" or len(found) > _MOST_LABELS or numbers.notna().any()
        return [] if are_numbers and not (is_text or are_codes) else list(words if len(words) > 1 else found)

    def _used_names(self, where: str) -> list[str]:
        """Return the names of the columns to read. Others are not parsed, so a stray cell in them does no harm."""
        asked = {self.target, self.weight, self.group, self.time, self.exposure}
        asked.update(self.chosen["condition_on"], self.chosen["regress_on"])
        if self.chosen["condition_on"] and self.chosen["regress_on"]:
            asked |= {name for name in self.table.names if name and name.replace("`", "``") in where}
            return [name for name in self.table.names if name in asked]
        if count := len(set(self.table.unnamed) - asked):
            columns = "the column without a name, as an index" if count == 1 else f"{count} columns without a name"
            notice(f"left out {columns}; to use {'it' if count == 1 else 'one'}, give it a name")
        usable = {name for name in self.table.names if not is_unnamed(name)} - set(self.chosen["ignore"])
        return [name for name in self.table.names if name in usable | asked]

    def _refuse_conflicts(self) -> None:
        """Raise a ValueError if one column is given to two flags that exclude each other."""
        given = self.chosen | {
            key: [getattr(self, key)] if getattr(self, key) else []
            for key in ("target", "weight", "group", "time", "exposure")
        }
        pairs = [("text", "number"), *product(("text", "target", "ignore"), ("exposure", "weight"))]
        pairs += [("ignore", "target"), ("target", "group"), ("target", "time")]
        pairs += product(("target", "weight", "ignore"), ("condition_on", "regress_on"))
        for first, second in pairs:
            if both := set(given[first]) & set(given[second]):
                raise ValueError(f"column {min(both)!r} is given to both {flag_of(first)} and {flag_of(second)}")
