"""How any table is coded: a model's `Schema` of columns and predictors, and the public `Coding` that wraps one."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from torch_clr.rules.columns import Columns
from torch_clr.rules.named import Disjunction
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.notices import FitWarning, unknown_column
from torch_clr.tabular.coding.chunks import Chunk, as_frame, has_names
from torch_clr.tabular.coding.coded import CodedRows, input_tensors
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.coding.predictors import MAX_PREDICTORS, Predictor, candidate_predictors, plain_predictors
from torch_clr.tabular.coding.usable import UsableTable, named_columns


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
        """Return a predictor's label as text. A hinge on a column of dates shows its knot as a date."""
        if predictor.transform == "bend" and (column := self.column(predictor.column)).kind == "date":
            return f"max({column.name} - {column.decode(predictor.knot)}, 0)"
        return predictor.label

    @property
    def labels(self) -> list[str]:
        """The label of each predictor."""
        return [self.label(each) for each in self.predictors]

    def align(self, table: Any) -> pd.DataFrame:
        """Return `table` as a frame. If its columns are matched by position, they get their names from training."""
        frame = as_frame(table)
        if has_names(table) and (self.named or set(frame.columns) == set(self.names)):
            return frame
        if frame.shape[1] != len(self.names):
            raise ValueError(
                f"X has {frame.shape[1]} features, but RuleEstimator is expecting {len(self.names)} features as input"
            )
        return frame.set_axis(self.names, axis=1)

    def code(self, frame: pd.DataFrame, needed: Collection[str] | None = None) -> np.ndarray:
        """Return the frame coded as (N, C) numbers. An absent column raises a ValueError.

        With `needed`, only the columns of those names are read, the others stay NaN, and new categories give a warning.
        """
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
    """Return a table's columns as the `Columns` that a `Condition` refers to. An empty list gives one dummy column."""
    levels = {
        each.name: each.levels if each.kind == "category" else (False, True) for each in columns if each.categorical
    }
    dates = {each.name: each.zoned for each in columns if each.kind == "date"}
    return Columns([each.name for each in columns] or 1, levels, dates=dates)


@public("torch_clr.tabular")
@dataclass(frozen=True)
class Coding:
    """How a table becomes `x` and `y`, with its cells read as the estimators read them. Make one with `Coding.of`.

    Attributes
    ----------
    columns : Columns
        The columns of `x`.
    notices : tuple of str
        What was set aside or converted.

    Examples
    --------
    >>> from torch_clr.datasets import rentals
    >>> flats = rentals(rows=100).drop(columns="rent")
    >>> coding = Coding.of(flats, regress_on=["area", "lift"])
    >>> x, y = coding.tensors(flats)
    >>> x.shape, y.shape, coding.predictor_names
    (torch.Size([100, 6]), torch.Size([100, 3]), ('area', 'lift == True', 'intercept'))
    """

    schema: Schema
    columns: Columns
    notices: tuple[str, ...] = ()

    @classmethod
    def of(cls, frame: Any, *, condition_on: Any = None, regress_on: Any = None, select: bool = False) -> "Coding":
        """Learn the kinds of column, the categories and the stand-ins for missing cells.

        Parameters
        ----------
        frame : pandas or polars frame, or array
            Without the target.
        condition_on, regress_on : list of column names, optional
            The columns of `x`, and those that `y` is made from. By default they are all usable ones, and the numbers.
        select : bool
            Fill `y` with candidates for `clr.equations.Select`: numbers, categories, logarithms and bends.

        Returns
        -------
        Coding

        Raises
        ------
        ValueError
            If the table is empty, lacks a named column, or has no column that can enter a condition.
        """
        table = as_frame(frame)
        if not table.size:
            raise ValueError(f"the table must have rows and columns, got the shape {table.shape}")
        # Without a target, a number of its own stands for each row's, so that no row is a copy and no column a rank.
        rows = Chunk(table, np.random.default_rng(0).random(len(table)), np.ones(len(table)))
        usable = UsableTable.of(rows, named_columns(condition_on), named_columns(regress_on))
        columns = [each for each in usable.columns if each.name in usable.conditional]
        if not columns:
            raise ValueError(" ".join(["no column can enter a condition.", *usable.notices]))
        for notice in usable.notices:
            warnings.warn(notice, FitWarning, stacklevel=2)
        numbers = [each.name for each in usable.columns if each.kind == "number"]
        sources = *usable.part(usable.regressors if select or regress_on is not None else numbers), rows.weight
        predictors = (
            candidate_predictors(*sources)[:MAX_PREDICTORS] if select else plain_predictors(*sources, usable.regressors)
        )
        return cls(
            Schema(usable.names, has_names(frame), usable.columns, predictors), columns_of(columns), usable.notices
        )

    @property
    def predictor_names(self) -> tuple[str, ...]:
        """A label for each column of `y`."""
        return (*self.schema.labels, "intercept")

    def tensors(self, frame: Any, needed: Collection[str] | None = None) -> tuple[Tensor, Tensor]:
        """Code a frame. Columns are matched by name, and any that are not `needed` count as missing.

        Returns
        -------
        x, y : (N, C), (N, d) float64, on the CPU
            `x` has NaN in missing cells, and -1 for a category that the coding does not list. `y` has its missing
            cells filled, and ends in a column of ones.

        Raises
        ------
        ValueError
            If a column is absent, or a cell is not of its column's kind.
        """
        schema = self.schema
        if needed is None:
            needed = {*self.columns.names, *(predictor.column for predictor in schema.predictors)}
        coded = schema.code(schema.align(frame), needed)
        places = [schema.place(name) for name in self.columns.names] if schema.columns else []
        return input_tensors(coded[:, places], schema.design(coded))

    def attach(self, condition: Disjunction) -> Disjunction:
        """Return a condition on these columns as one that can be called on a frame, or on its `x`."""
        return condition.on(self.columns, self)
