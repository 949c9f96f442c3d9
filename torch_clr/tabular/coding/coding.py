"""`Coding`, which turns a frame into the tensors `x` and `y` that the modules take."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from torch_clr.rules.columns import Columns
from torch_clr.rules.named import Disjunction
from torch_clr.stored.pickles import public
from torch_clr.support.notices import FitWarning
from torch_clr.tabular.coding.chunks import Chunk
from torch_clr.tabular.coding.coded import input_tensors
from torch_clr.tabular.coding.frames import as_frame, has_names
from torch_clr.tabular.coding.predictors import candidate_predictors, plain_predictors
from torch_clr.tabular.coding.schema import Schema, columns_of
from torch_clr.tabular.coding.usable import UsableTable, named_columns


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
        predictors = candidate_predictors(*sources) if select else plain_predictors(*sources, usable.regressors)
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
