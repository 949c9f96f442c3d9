"""The columns that a model reads, and the predictors that it makes of them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from torch_clr.rules.columns import Columns
from torch_clr.stored.pickles import stored_part
from torch_clr.support.quoting import unknown_column
from torch_clr.tabular.coding.chunks import Chunk
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.frames import as_frame, has_names
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.coding.predictors import Predictor


@stored_part
@dataclass(frozen=True)
class Schema:
    """The columns of a training table and the predictors that are made of them, by which any table is coded.

    Attributes
    ----------
    names : tuple of str
        Every column of the training table, in its order.
    named : bool
        Whether the table had names of its own. If not, columns are matched by position.
    columns : tuple of Column
        The columns that were not set aside, which are those of the coded table.
    """

    names: tuple[str, ...]
    named: bool
    columns: tuple[Column, ...]
    predictors: tuple[Predictor, ...]

    @cached_property
    def all_columns(self) -> Columns:
        """The columns of the coded table, as the `Columns` that a condition refers to."""
        return columns_of(self.columns)

    def place(self, name: str) -> int:
        """Return the index of a column in the coded table."""
        return self.all_columns.place(name)

    def column(self, name: str) -> Column:
        return self.columns[self.place(name)]

    def label(self, predictor: Predictor) -> str:
        """Return a predictor's label, in which the knot of a date is a date."""
        if predictor.transform == "bend" and (column := self.column(predictor.column)).kind == "date":
            return f"max({column.name} - {column.decode(predictor.knot)}, 0)"
        return predictor.label

    @property
    def labels(self) -> list[str]:
        """The label of each predictor."""
        return [self.label(each) for each in self.predictors]

    def align(self, table: Any) -> pd.DataFrame:
        """Return a new table as a frame whose columns have the names that they had in training."""
        frame = as_frame(table)
        if has_names(table) and (self.named or set(frame.columns) == set(self.names)):
            return frame
        if frame.shape[1] != len(self.names):
            raise ValueError(
                f"X has {frame.shape[1]} features, but RuleEstimator is expecting {len(self.names)} features as input"
            )
        return frame.set_axis(self.names, axis=1)

    def code(self, frame: pd.DataFrame, needed: Collection[str] | None = None) -> np.ndarray:
        """Return the coded table (N, C). Columns that are not `needed` are not read, and stay NaN."""
        coded = np.full((len(frame), len(self.columns)), np.nan, order="F")
        for place, column in enumerate(self.columns):
            if needed is None or column.name in needed:
                if column.name not in frame.columns:
                    others = [name for name in frame.columns if name not in self.names]
                    raise ValueError(unknown_column(column.name, others or frame.columns, "the model's column"))
                coded[:, place] = column.read(frame[column.name])
                if needed is not None:
                    column.warn_of_new(frame[column.name], coded[:, place])
        return coded

    def design(self, coded: np.ndarray) -> np.ndarray:
        """Return the predictors (N, d) of a coded table, with missing cells filled."""
        design = np.empty((len(coded), len(self.predictors)), order="F")
        for index, predictor in enumerate(self.predictors):
            place = self.place(predictor.column)
            design[:, index] = predictor.values(self.columns[place], coded[:, place])
        return design

    def coded_rows(self, coded: np.ndarray, chunk: Chunk) -> CodedRows:
        """Return a chunk as `CodedRows`, given the cells of its frame already `coded`."""
        return CodedRows(coded, self.design(coded), chunk.target, chunk.weight, chunk.exposure)


def columns_of(columns: Sequence[Column]) -> Columns:
    """Return a table's columns as the `Columns` of the modules. An empty list gives one column, always missing."""
    levels = {
        each.name: each.levels if each.kind == "category" else (False, True) for each in columns if each.categorical
    }
    dates = {each.name: each.zoned for each in columns if each.kind == "date"}
    return Columns([each.name for each in columns] or 1, levels, dates=dates)
