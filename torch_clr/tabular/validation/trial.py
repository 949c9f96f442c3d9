"""Predict the test rows of some folds by the rules and by their plain alternatives."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torch_clr.tabular.model.rule_list import first_match, predict
from torch_clr.tabular.segment import Segment
from torch_clr.tabular.validation.folding import Fold, Sample


@dataclass(frozen=True, eq=False)
class Trial:
    """One entry for each test row of each fold, on the scale of the equations.

    Attributes
    ----------
    row : (m,)
        Its place in the sample.
    rule : (m,)
        The rule of the final list that its prediction speaks for, or -1 if it is not covered.
    own, overall, constant : (m,)
        The residuals of the rules, of the global fit, and of the mean of each rule's training rows.
    """

    row: np.ndarray
    rule: np.ndarray
    actual: np.ndarray
    weight: np.ndarray
    draw: np.ndarray
    own: np.ndarray
    overall: np.ndarray
    constant: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Trial":
        return Trial(**{name: values[rows] for name, values in vars(self).items()})

    @property
    def covered(self) -> np.ndarray:
        return self.rule >= 0


@dataclass(frozen=True, eq=False)
class Run:
    """One fold's rules on all rows of the sample: the final rule that each row speaks for, and the residuals."""

    fold: Fold
    rule: np.ndarray
    own: np.ndarray
    overall: np.ndarray
    constant: np.ndarray

    @classmethod
    def of(cls, sample: Sample, fold: Fold, equations: Sequence[Segment], final: np.ndarray | None = None) -> "Run":
        """`equations` end in the global fit. `final` matches each row to the final rules, if they are others."""
        rows, match = sample.rows, first_match(equations[:-1], sample.rows.cells)
        own, overall = (predict(equations, each, rows.predictors) for each in (match, np.full(len(rows), -1)))
        constant, rule = overall.copy(), match.copy()
        for index in range(len(equations) - 1):
            if (seen := fold.train & (match == index)).any():
                constant[match == index] = np.average(rows.target[seen], weights=rows.weight[seen])
            if final is not None:
                # A fold may find the same segments in another order.
                shared = seen & (final >= 0)
                rule[match == index] = np.bincount(final[shared], rows.weight[shared], minlength=1).argmax()
        return cls(fold, rule, own - rows.target, overall - rows.target, constant - rows.target)


def trial_of(sample: Sample, runs: Sequence[Run]) -> Trial:
    row = np.concatenate([np.flatnonzero(run.fold.test) for run in runs])
    rule, own, overall, constant = (
        np.concatenate([getattr(run, name)[run.fold.test] for run in runs])
        for name in ("rule", "own", "overall", "constant")
    )
    return Trial(row, rule, sample.rows.target[row], sample.rows.weight[row], sample.draw[row], own, overall, constant)
