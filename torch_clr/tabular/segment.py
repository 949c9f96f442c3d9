"""A condition and its linear fit, over a table that is coded as numbers.

The coded table is a float64 matrix with one column per column of the user's. A number is itself, a date
is days since 1970, a category is the index of its level (-1 if unseen), and a missing cell is NaN.
"""

from dataclasses import dataclass

import numpy as np

from torch_clr.logic.condition import Condition
from torch_clr.logic.splits import Split as Split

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
