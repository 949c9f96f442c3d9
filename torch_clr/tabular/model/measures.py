"""How a model does on rows that its search never saw. Every error is a root mean square, in the target's units."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

Measure = Annotated[float, "NaN if there were no rows to measure"]
Verdict = Literal["beats_global", "quieter", "nothing"]

_STATEMENTS: dict[Verdict, str] = {
    "beats_global": "The rule beats the global fit: its rows follow an equation of their own.",
    "quieter": "The rule's rows are merely quieter: easier to predict, with no sign of a different equation.",
    "nothing": "Nothing was found: on new rows the rule is not clearly better than one global fit.",
}


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% confidence interval."""

    value: Measure
    low: Measure
    high: Measure


@dataclass(frozen=True)
class CurvePoint:
    """What a search with this `mu` achieves. `global_error` is that of the global fit on the covered rows."""

    mu: float
    coverage: Estimate
    error: Estimate
    global_error: Estimate


@dataclass(frozen=True)
class RuleFigures:
    """The held-out figures of one rule of the list.

    Attributes
    ----------
    term_errors : tuple of float
        The error on those of the rule's held-out rows on which each term holds.
    radii : tuple of float
        Half the width of the prediction interval at the levels 1%, 2% and so on, as far as the rows can vouch for.
    """

    coverage: Estimate
    error: Estimate
    global_error: Estimate
    term_errors: tuple[Measure, ...]
    radii: tuple[float, ...]

    def radius(self, level: float) -> float:
        """Half the width of the prediction interval, at `level` rounded up to a whole percent."""
        percent = max(math.ceil(level * 100 - 1e-9), 1)
        return self.radii[percent - 1] if percent <= len(self.radii) else math.inf


@dataclass(frozen=True)
class Figures:
    """Cross-fitted figures: each row is predicted by a search and a fit that were run without its fold.

    Attributes
    ----------
    folds, rows : int
        The number of folds, and of rows in all of them.
    verdict : {"beats_global", "quieter", "nothing"}
        `statement` puts it in words.
    coverage, error : Estimate
        The share of the weight that any rule covers, and the error there.
    global_error, global_error_all : Estimate
        The error of one global fit on those same rows, and on all rows.
    rules : tuple of RuleFigures
    curve : tuple of CurvePoint
        By rising `mu`. Empty unless it was asked for.
    """

    folds: int
    rows: int
    verdict: Verdict
    coverage: Estimate
    error: Estimate
    global_error: Estimate
    global_error_all: Estimate
    rules: tuple[RuleFigures, ...]
    curve: tuple[CurvePoint, ...]

    @property
    def statement(self) -> str:
        return _STATEMENTS[self.verdict]


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The cross-fitted predictions, each (N,), for the training rows of positive weight in their own order.

    Where a row is not `covered`, `predicted` is the global fit's.
    """

    actual: np.ndarray
    predicted: np.ndarray
    global_predicted: np.ndarray
    covered: np.ndarray
    weight: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "HeldOut":
        return HeldOut(**{name: values[rows] for name, values in vars(self).items()})
