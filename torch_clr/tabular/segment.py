"""A condition and its linear fit, over a table that is coded as numbers.

The coded table is a float64 matrix with one column per column of the user's. A number is itself, a date
is days since 1970, a category is the index of its level (-1 if unseen), and a missing cell is NaN.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from torch_clr.logic.condition import Condition
from torch_clr.logic.splits import Split

if TYPE_CHECKING:
    from torch_clr.pipeline import ConditionalLinearRegression
    from torch_clr.results import Result

Term = tuple[Split, ...]


def term_holds(term: Term, coded: np.ndarray) -> np.ndarray:
    """Rows on which every literal holds. The empty term is always true."""
    return Condition([term]).on_array(coded)


@dataclass(frozen=True, eq=False)
class Segment:
    """An OR of terms, and the linear fit on its rows in the predictors' own units."""

    terms: tuple[Term, ...]
    coef: np.ndarray
    intercept: float

    def covers(self, coded: np.ndarray) -> np.ndarray:
        return Condition(self.terms).on_array(coded)


def search_arrays(
    module: "ConditionalLinearRegression",
    cells: np.ndarray,
    predictors: np.ndarray,
    target: np.ndarray,
    weight: np.ndarray,
    **options: np.ndarray | None,
) -> "Result":
    """Call the module on arrays, with a first column of ones. `options` are further arguments of its call."""

    def tensor(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(values, order="C"))

    design = np.column_stack([np.ones(len(target)), predictors])
    given = {name: tensor(values) for name, values in options.items() if values is not None}
    return module(*map(tensor, (cells, design, target, weight)), **given)


def segments_of(result: "Result") -> list[Segment]:
    """The candidates of one problem that `search_arrays` posed."""
    found = ((each.condition.terms, each.weights.numpy()) for each in result.candidates)
    return [Segment(terms, weights[1:].copy(), float(weights[0])) for terms, weights in found]
