"""What the user says about how rows are related: their groups, their times, or a splitter's folds."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.cells import refuse
from torch_clr.tabular.coding.frames import read_series
from torch_clr.tabular.coding.kinds import infer_column

TRAIN, TEST = 1, 2
MAX_FOLDS = 1000


@dataclass(frozen=True, eq=False)
class Relations:
    """Each row's group or time, and the (N, B) `roles` that the `splitter` of this name gives it in B folds."""

    groups: pd.Series | None = None
    time: pd.Series | None = None
    roles: np.ndarray | None = None
    splitter: str = ""

    @classmethod
    def read(cls, rows: pd.Index, groups: Any, time: Any) -> "Relations":
        if groups is not None and time is not None:
            raise ArgumentError("give {groups} or {time}, and not both: new rows come from new groups or later times")

        def column(vector: Any, name: str) -> pd.Series | None:
            if vector is None:
                return None
            cells = read_series(vector, name, rows).rename(getattr(vector, "name", None) or name)
            refuse(cells, cells.isna().to_numpy(), "but every row needs a group or a time to be given a fold")
            return cells

        return cls(column(groups, "groups"), column(time, "time"))

    @classmethod
    def joined(cls, parts: list["Relations"]) -> "Relations":
        groups, time = ([getattr(part, name) for part in parts] for name in ("groups", "time"))
        return cls(None if groups[0] is None else pd.concat(groups), None if time[0] is None else pd.concat(time))

    def __getitem__(self, rows: np.ndarray) -> "Relations":
        groups, time = (None if cells is None else cells.iloc[rows] for cells in (self.groups, self.time))
        return Relations(groups, time, None if self.roles is None else self.roles[rows], self.splitter)

    def with_splitter(self, splitter: Any, frame: pd.DataFrame, target: np.ndarray) -> "Relations":
        """Run a scikit-learn splitter, or read a list of (train, test) pairs of positions."""
        from sklearn.model_selection import check_cv

        if self.time is not None:
            raise ArgumentError("{time} makes folds of its own, so {folds} must be a number and not a splitter")
        roles: list[np.ndarray] = []
        for train, test in islice(check_cv(splitter).split(frame, target, self.groups), MAX_FOLDS + 1):
            role = np.zeros(len(frame), np.int8)
            role[train] = TRAIN
            if role[test].any() or not role.any() or not len(role[test]):
                raise ValueError(f"fold {len(roles)} of the splitter must test some rows, and train on others")
            role[test] = TEST
            roles.append(role)
        if not 0 < len(roles) <= MAX_FOLDS:
            raise ValueError(f"each fold repeats the search, so a splitter must give 1 to {MAX_FOLDS:,} of them")
        name = type(splitter).__name__ if hasattr(splitter, "split") else "the given list"
        return replace(self, roles=np.column_stack(roles), splitter=name)

    def group_codes(self) -> np.ndarray | None:
        return None if self.groups is None else pd.factorize(self.groups)[0]

    def time_ranks(self) -> np.ndarray | None:
        if self.time is None:
            return None
        column, coded = infer_column(self.time, np.ones(len(self.time)))
        if column.categorical:
            template = "{time} must hold numbers or dates, but {name!r} holds {cell!r}"
            raise ArgumentError(template, name=column.name, cell=self.time.iloc[0])
        refuse(self.time, np.isnan(coded), "but every row needs a time to be given a fold")
        return np.unique(coded, return_inverse=True)[1]
