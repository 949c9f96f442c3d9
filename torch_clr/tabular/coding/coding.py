"""From a frame to the tensors of the module."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_clr.logic.columns import Columns
from torch_clr.support.notices import FitWarning
from torch_clr.tabular.coding.chunks import Chunk
from torch_clr.tabular.coding.frames import as_frame, has_names
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.coding.usable import Names, named_columns, select_columns


@dataclass(frozen=True)
class Coding:
    """How a table becomes `x` and `y`, by the estimator's own rules. Make one with `Coding.of`.

    Attributes
    ----------
    columns : Columns
        Those of `x`.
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
        """Learn the kinds of column, the categories and the stand-ins for missing cells. Leave the target out."""
        table = as_frame(frame)
        if not table.size:
            raise ValueError(f"the table must have rows and columns, got the shape {table.shape}")
        wanted = _Wanted(named_columns(condition_on), named_columns(regress_on), select)
        chosen = select_columns(Chunk(table, np.zeros(len(table)), np.ones(len(table))), has_names(frame), wanted, None)
        columns = [each for each, is_used in zip(chosen.schema.columns, chosen.conditional, strict=True) if is_used]
        if not columns:
            raise ValueError(" ".join(["no column can enter a condition.", *chosen.notices]))
        for notice in chosen.notices:
            warnings.warn(notice, FitWarning, stacklevel=2)
        return cls(chosen.schema, columns_of(columns), chosen.notices)

    @property
    def predictor_names(self) -> tuple[str, ...]:
        """A label for each column of `y`."""
        return (*(predictor.label for predictor in self.schema.predictors), "intercept")

    def tensors(self, frame: Any) -> tuple[Tensor, Tensor]:
        """`x` (N, C), with NaN in missing cells, and `y` (N, d), with those filled and a last column of ones.

        Both are float64, on the CPU. Columns are matched by name, and an unseen category has the code -1.
        """
        schema = self.schema
        needed = {*self.columns.names, *(predictor.column for predictor in schema.predictors)}
        coded = schema.code(schema.align(frame), needed)
        x, y = coded[:, list(map(schema.place, self.columns.names))], schema.design(coded)
        return torch.from_numpy(x.copy()), torch.from_numpy(np.column_stack([y, np.ones(len(y))]).copy())


@dataclass(frozen=True)
class _Wanted:
    condition_on: Names
    regress_on: Names
    select: bool


def columns_of(columns: Sequence[Column]) -> Columns:
    """A table's columns as the module knows them."""
    levels = {
        each.name: each.levels if each.kind == "category" else (False, True) for each in columns if each.categorical
    }
    dates = {each.name: each.zoned for each in columns if each.kind == "date"}
    return Columns([each.name for each in columns], levels, dates=dates)
