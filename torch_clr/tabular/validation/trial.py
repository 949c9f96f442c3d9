"""Predict the test rows of some folds by the rules and by their plain alternatives."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torch_clr.tabular.model.coded_rule import Segment, applied, rule_model_of
from torch_clr.tabular.model.residuals import constant_fit, residuals
from torch_clr.tabular.validation.folding import Fold, Sample


@dataclass(frozen=True, eq=False)
class Trial:
    """One entry for each test row of each fold.

    Attributes
    ----------
    row : (m,)
        Its place in the sample.
    rule : (m,)
        The rule of the final list to which its prediction is credited, or -1 if it is not covered.
    actual, predicted, global_predicted : (m,)
        In the target's units.
    linear : (m,)
        The prediction on the link's scale.
    own, overall, constant : (m,)
        The deviance residuals of the model, of the global fit, and of a constant for each rule.
    """

    row: np.ndarray
    rule: np.ndarray
    weight: np.ndarray
    draw: np.ndarray
    exposure: np.ndarray
    actual: np.ndarray
    predicted: np.ndarray
    global_predicted: np.ndarray
    linear: np.ndarray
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
    """One fold's rules on the whole sample: the final rule that each row is credited to, and the fitted values."""

    fold: Fold
    rule: np.ndarray
    linear: np.ndarray
    global_linear: np.ndarray
    constant: np.ndarray

    @classmethod
    def of(
        cls,
        sample: Sample,
        fold: Fold,
        segments: Sequence[Segment],
        overall: Segment,
        final: np.ndarray | None = None,
        ceiling: float | None = None,
    ) -> "Run":
        """`segments` end in the equation for the other rows. `final` matches rows to other, final rules."""
        rows = sample.rows
        match, linear = applied(rule_model_of(segments, ceiling=ceiling), rows.cells, rows.predictors)
        everywhere = overall.values(rows.predictors).clip(max=np.inf if ceiling is None else ceiling)
        constant, rule = everywhere.copy(), match.copy()
        for index in range(len(segments) - 1):
            if (seen := fold.train & (match == index)).any():
                constant[match == index] = constant_fit(sample.family, rows[seen])
            if final is not None:
                # A fold may find the same segments in another order.
                shared = seen & (final >= 0)
                rule[match == index] = np.bincount(final[shared], rows.weight[shared], minlength=1).argmax()
        return cls(fold, rule, linear, everywhere, constant)


def trial_of(sample: Sample, runs: Sequence[Run]) -> Trial:
    row = np.concatenate([np.flatnonzero(run.fold.test) for run in runs])
    rule, *values = (
        np.concatenate([getattr(run, name)[run.fold.test] for run in runs])
        for name in ("rule", "linear", "global_linear", "constant")
    )
    rows, family = sample.rows[row], sample.family
    predicted, global_predicted = (family.inverse_of_array(each + rows.offset) for each in values[:2])
    given = row, rule, rows.weight, sample.draw[row], np.exp(rows.offset), rows.target
    own, overall, constant = (residuals(family, rows, each) for each in values)
    return Trial(*given, predicted, global_predicted, values[0] + rows.offset, own, overall, constant)
