"""A condition and its linear fit, over a table that is coded as numbers.

The coded table is a float64 matrix with one column per column of the user's. A number is itself, a date
is days since 1970, a category is the index of its level (-1 if unseen), and a missing cell is NaN.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Operator = Literal["<=", ">", "==", "!=", "missing"]
_COMPARISONS = {"<=": np.less_equal, ">": np.greater, "==": np.equal, "!=": np.not_equal}


@dataclass(frozen=True, order=True)
class Split:
    """One literal. As in SQL, no comparison holds on a missing cell: only `missing` does."""

    column: int
    operator: Operator
    value: float = 0.0

    def holds(self, coded: np.ndarray) -> np.ndarray:
        cells = coded[:, self.column]
        if self.operator == "missing":
            return np.isnan(cells)
        return _COMPARISONS[self.operator](cells, self.value) & ~np.isnan(cells)


Term = tuple[Split, ...]


def term_holds(term: Term, coded: np.ndarray) -> np.ndarray:
    """Rows on which every literal holds. The empty term is always true."""
    return np.logical_and.reduce([np.ones(len(coded), bool), *(split.holds(coded) for split in term)])


@dataclass(frozen=True, eq=False)
class Segment:
    """An OR of terms, and the linear fit on its rows in the predictors' own units."""

    terms: tuple[Term, ...]
    coef: np.ndarray
    intercept: float

    def covers(self, coded: np.ndarray) -> np.ndarray:
        return np.logical_or.reduce([term_holds(term, coded) for term in self.terms])
