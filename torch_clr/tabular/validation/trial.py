"""Collect the predictions of the folds on their held-out rows, and estimate errors, shares and rates from those."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from torch_clr.rules.columns import Value
from torch_clr.rules.rule_model import RuleModel
from torch_clr.tabular.coding.chunks import Chunk
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.model.measures import CalibrationPoint, Estimate, HeldOut
from torch_clr.tabular.model.residuals import class_constants, constant_fit, residuals
from torch_clr.tabular.model.rules import applied
from torch_clr.tabular.validation.estimates import UNKNOWN, Mean, bands_of, error_estimate, share_estimate
from torch_clr.tabular.validation.folding import Fold, Sample

_MOST_GROUPS, _ROWS_A_GROUP = 10, 30  # of a calibration


@dataclass(frozen=True, eq=False)
class Run:
    """One fold's predictions for every row of the sample.

    `rule` is the final rule that each row is credited to, or -1. The other four are linear predictors: of the fold's
    model, of its global fit, of a constant for each rule, and of one constant for all rows.
    """

    fold: Fold
    rule: np.ndarray
    linear: np.ndarray
    global_linear: np.ndarray
    constant: np.ndarray
    null: np.ndarray

    @classmethod
    def of(cls, sample: Sample, fold: Fold, model: RuleModel, global_model: RuleModel) -> Self:
        """Return the predictions of a fold's `model` and `global_model` for every row of the sample."""
        rows, family = sample.rows, sample.family
        (rule, linear), (_, everywhere) = (applied(each, rows.cells, rows.predictors) for each in (model, global_model))

        def constant_of(some: CodedRows) -> np.ndarray | float:
            return class_constants(some, linear.shape[1]) if family.has_classes else constant_fit(family, some)

        constant, null = everywhere.copy(), np.broadcast_to(constant_of(rows[fold.train]), linear.shape)
        for index in np.unique(rule[fold.train & (rule >= 0)]):
            constant[rule == index] = constant_of(rows[fold.train & (rule == index)])
        return cls(fold, rule, linear, everywhere, constant, null)

    def numbered_as(self, final: "Run", weight: np.ndarray) -> Self:
        """Return the run in which each rule has the number of the `final` rule that shares most of its training weight.

        A fold may find the same rules in another order.
        """
        rule = self.rule.copy()
        for index in np.unique(self.rule[self.rule >= 0]):
            shared = self.fold.train & (self.rule == index) & (final.rule >= 0)
            rule[self.rule == index] = np.bincount(final.rule[shared], weight[shared], minlength=1).argmax()
        return replace(self, rule=rule)


@dataclass(frozen=True, eq=False)
class Trial:
    """The held-out predictions of some `runs` on a `sample`, with one entry for each test row of each run's fold.

    Attributes
    ----------
    row : (m,)
        The index of each entry's row in the sample.
    rule : (m,)
        The rule of the final list to which the entry's prediction is credited, or -1 if it is not covered.
    actual, predicted, global_predicted : (m,)
        In the target's units.
    linear : (m,)
        The prediction on the link's scale, with the exposure.
    own, overall, constant, null : (m,)
        The deviance residuals of the model, of the global fit, of a constant for each rule, and of one for all rows.
    """

    sample: Sample
    runs: Sequence[Run]
    row: np.ndarray
    rule: np.ndarray
    weight: np.ndarray
    cluster: np.ndarray
    exposure: np.ndarray
    actual: np.ndarray
    predicted: np.ndarray
    global_predicted: np.ndarray
    linear: np.ndarray
    own: np.ndarray
    overall: np.ndarray
    constant: np.ndarray
    null: np.ndarray

    @classmethod
    def of(cls, sample: Sample, runs: Sequence[Run]) -> Self:
        row = np.concatenate([np.flatnonzero(run.fold.test) for run in runs])
        rule, *values = (
            np.concatenate([getattr(run, name)[run.fold.test] for run in runs])
            for name in ("rule", "linear", "global_linear", "constant", "null")
        )
        rows, family = sample.rows[row], sample.family
        predicted, global_predicted = (family.inverse_of_array(rows.with_offset(each)) for each in values[:2])
        given = row, rule, rows.weight, sample.cluster[row], np.exp(rows.offset), rows.target
        errors = (residuals(family, rows, each) for each in values)
        return cls(sample, runs, *given, predicted, global_predicted, rows.with_offset(values[0]), *errors)

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, rows: np.ndarray) -> Self:
        arrays: dict[str, Any] = {name: each[rows] for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        return replace(self, **arrays)

    @property
    def covered(self) -> np.ndarray:
        return self.rule >= 0

    @property
    def rows(self) -> CodedRows:
        """The sample's row for each entry."""
        return self.sample.rows[self.row]

    @property
    def table_rows(self) -> int:
        """The number of the table's own rows that the entries stand for."""
        return int(np.isin(self.sample.row_of, self.row).sum())

    def error(self, residual: np.ndarray, variance: float = 0.0) -> Estimate:
        """Return the `error_estimate` of a residual for each entry."""
        return error_estimate(residual, self.weight, self.cluster, variance)

    def share(self, mask: np.ndarray, shift: float = 0.0, variance: float = 0.0) -> Estimate:
        """Return the `share_estimate` of the entries in the mask."""
        return share_estimate(mask, self.weight, self.cluster, shift, variance)

    def rate(self, values: np.ndarray) -> Estimate:
        """Return the weighted sum of the `values` over that of the exposures, with Student's 95% interval."""
        if not len(values):
            return UNKNOWN
        mean = Mean.of(values / self.exposure, self.weight * self.exposure, self.cluster)
        margin = mean.margin(0.975) if math.isfinite(mean.standard_error) else math.nan
        return Estimate(mean.value, mean.value - margin, mean.value + margin)

    def observed_rate(self, has_events: bool) -> Estimate:
        """Return the mean target per unit of exposure. Events get Wilson's interval, and others Student's."""
        rate = self.share(self.actual) if has_events else self.rate(self.actual)
        return replace(rate, low=0.0) if rate.low < 0 <= self.actual.min(initial=0) else rate

    def calibration(self, has_events: bool, event: Value | None = None) -> Iterator[CalibrationPoint]:
        """Yield the mean prediction and target in up to ten groups of about equal weight, by rising prediction."""
        count = min(max(len(self) // _ROWS_A_GROUP, 1), _MOST_GROUPS)
        group = bands_of(self.predicted / self.exposure, self.weight, count)
        for part in (self[group == each] for each in np.unique(group)):
            yield CalibrationPoint(part.rate(part.predicted).value, part.observed_rate(has_events), event)

    def area_under_curve(self, scores: np.ndarray) -> float | None:
        """Return the chance that an event outscores a non-event, with ties as half, or None without events."""
        if not self.sample.family.has_events:
            return None
        rank = np.unique(scores, return_inverse=True)[1]
        events, others = (np.bincount(rank, self.weight * side) for side in (self.actual, 1 - self.actual))
        pairs = events.sum() * others.sum()
        return float(events @ (others.cumsum() - others / 2) / pairs) if pairs else math.nan

    def held_out(self, table: Chunk) -> HeldOut:
        """Return the predictions in the order of the `table`'s rows. A row tested twice has its last test.

        Rows that no fold tested are left out.
        """
        entry, row_of = np.full(len(self.sample.rows), -1), self.sample.row_of
        entry[self.row] = np.arange(len(self))
        rows = np.flatnonzero(entry[row_of] >= 0)
        own = self[entry[row_of[rows]]]
        return HeldOut(table.target[rows], own.predicted, own.global_predicted, own.covered, table.weight[rows], rows)
