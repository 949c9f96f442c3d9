"""Cut a table into folds, kept-back rows and resamples of whole clusters, and collect the folds' predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from torch_clr.families import Family
from torch_clr.rules.rule_model import RuleModel
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.chunks import TEST, TRAIN, Relations
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.residuals import class_constants, constant_fit, residuals
from torch_clr.tabular.model.rules import applied
from torch_clr.tabular.validation.related import near_copies

# Neighbours in time are alike, so the rows are cut into this many stretches, or into their periods if those are fewer.
_TIME_BLOCKS, _FEW_PERIODS = 60, 30
# Folds by time test this share of the rows, the latest, so that even the first fold has most of the table to fit.
_TIME_TESTED = 0.5
# Each fold holds a few numbers for every row.
_MOST_FOLDED_ROWS = 10**8


@dataclass(frozen=True, eq=False)
class Fold:
    """The (n,) masks of the sample's rows that one fold trains on and tests on."""

    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True, eq=False)
class Sample:
    """The distinct rows of a table, in a random order that its content and the seed decide.

    Attributes
    ----------
    rows : CodedRows
        Identical rows of one group and time are merged into a weight.
    row_of : (N,)
        For each of the table's N rows, the index of the one among these n rows that it was merged into.
    searched : (n,)
        Each row's place in the canonical table that the search is given.
    cluster : (n,)
        Rows with one label are not independent: they are near copies, or share a group or a stretch of time.
    blocks, time : (n,), optional
        The labels of the rows that the search's own choices must hold out together, and the rank of each row's time.
    split : str
        The kind of split, in words.
    listed, splitter : list of Fold, str
        The folds of a splitter, if there is one, and its name.
    """

    rows: CodedRows
    row_of: np.ndarray
    searched: np.ndarray
    cluster: np.ndarray
    family: Family
    blocks: np.ndarray | None = None
    time: np.ndarray | None = None
    split: str = "at random"
    listed: list[Fold] | None = None
    splitter: str = ""

    @classmethod
    def of(
        cls, rows: CodedRows, canonical_row: np.ndarray, relations: Relations, seed: int, family: Family
    ) -> "Sample":
        """Return the sample of a table's `rows`, with its clusters and any folds taken from the `relations`.

        `canonical_row` (N,) is each row's index in the canonical table. Rows with the same index are merged, unless
        they differ in group or time, or a splitter makes the folds.
        """
        group, time, roles = relations.group_codes(), relations.time_ranks(), relations.roles
        apart = next((key for key in (group, time) if key is not None), np.zeros(len(rows), int))
        apart = apart if roles is None else np.arange(len(rows))
        _, first, row_of = np.unique(canonical_row * len(rows) + apart, return_index=True, return_inverse=True)
        searched = canonical_row[first]
        sample = cls(replace(rows[first], weight=np.bincount(row_of, rows.weight)), row_of, searched, searched, family)
        if group is not None:
            sample = replace(sample.grouped(group[first], seed), split="by group")
        elif time is not None:
            sample = sample.in_time(time[first])
        elif (copies := near_copies(sample.rows.cells, sample.rows.target)) is not None:
            sample = sample.grouped(copies, seed)
        if roles is None:
            return sample
        folds = [Fold(role == TRAIN, role == TEST) for role in roles[first].T]
        if group is None and all(first[fold.train].max() < first[fold.test].min() for fold in folds):
            sample = sample.in_time(first)
        elif sample.blocks is None:
            sample = replace(sample, blocks=(roles[first] == TEST).argmax(1))
        return replace(sample, listed=folds, splitter=relations.splitter)

    @cached_property
    def is_clustered(self) -> bool:
        return len(np.unique(self.cluster)) < len(self.cluster)

    @property
    def has_few_periods(self) -> bool:
        return self.time is not None and self.cluster.max() + 1 < _FEW_PERIODS

    def grouped(self, labels: np.ndarray, seed: int) -> "Sample":
        """Return the sample in which the rows that share one of these (n,) labels are held out together."""
        cluster = _shuffled(labels, seed)
        return replace(self, cluster=cluster, blocks=cluster)

    def under(self, schema: Schema) -> "Sample":
        """Return the sample with the predictors of another schema."""
        return replace(self, rows=replace(self.rows, predictors=schema.design(self.rows.cells)))

    def kept_back(self, share: float) -> np.ndarray:
        """Return the mask of the rows to keep from the search, which have about this `share` of the weight.

        They are the latest rows if the rows have times, and otherwise whole clusters. Leaving no row raises an error.
        """
        order = self.cluster if self.time is None else self.time.max() - self.time
        mass = np.bincount(order, self.rows.weight)
        count = max(int(np.abs(mass.cumsum() - share * mass.sum()).argmin()) + 1, 1)
        if count >= len(mass):
            template = (
                "keeping back {share:.1%} of the rows, for {confirm} or {within}, leaves no row to search: the table "
                "has too few rows, groups or times"
            )
            raise ArgumentError(template, share=share)
        return order < count

    def folds(self, count: int, among: np.ndarray) -> list[Fold]:
        """Return `count` folds of the rows in the mask `among`, or fewer if those rows lack the groups or the times.

        A fold by time trains on the rows before its test rows. If the sample has a splitter's folds, those are
        returned.
        """
        if min(count, len(among)) * len(among) > _MOST_FOLDED_ROWS:
            template = "{count:,} {folds} of {rows:,} rows are too many: the limit on their product is {most:,}"
            raise ArgumentError(template, count=count, rows=len(among), most=_MOST_FOLDED_ROWS)
        if self.listed is not None:
            folds = [Fold(fold.train & among, fold.test & among) for fold in self.listed]
        elif self.time is not None:
            position = _position(self.time, self.rows.weight * among)
            stretch = np.floor((position - 1 + _TIME_TESTED) / _TIME_TESTED * count - 1e-9)
            folds = [
                Fold(among & (stretch < fold), among & (stretch == fold))
                for fold in np.unique(stretch[among & (stretch >= 0)])
            ]
        else:
            part = self.cluster % count
            folds = [Fold(among & (part != fold), among & (part == fold)) for fold in np.unique(part[among])]
        return [fold for fold in folds if fold.train.any() and fold.test.any()]

    def resamples(self, count: int, among: np.ndarray, seed: int) -> list[np.ndarray]:
        """Return, for each of `count` cluster bootstrap resamples, the (n,) number of times that each row is drawn.

        Only the rows in the mask `among` are drawn.
        """
        labels, random = np.unique(self.cluster[among]), np.random.default_rng([seed, 2])
        picks = (random.choice(labels, len(labels)) for _ in range(count))
        return [np.bincount(pick, minlength=self.cluster.max() + 1)[self.cluster] * among for pick in picks]

    def in_time(self, time: np.ndarray) -> "Sample":
        """Return the sample with these (n,) ranks of times, set to be split by time.

        The rows are cut into at most `_TIME_BLOCKS` periods of about equal weight. If there are several periods, each
        becomes a cluster.
        """
        stretch = np.ceil(_position(time, self.rows.weight) * _TIME_BLOCKS - 1e-9)
        blocks = np.unique(stretch, return_inverse=True)[1]
        cluster = blocks if blocks.any() else self.cluster
        return replace(self, cluster=cluster, blocks=blocks, time=time, split="by time")


def rises_with(cells: np.ndarray, time: np.ndarray) -> bool:
    """Return whether a column's cells never fall as the `time` goes on. A missing cell gives False."""
    return bool((np.diff(cells[np.lexsort((cells, time))]) >= 0).all())


def _position(time: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return, for each row, the share of the weight whose time is no later than its own. Times are ranks."""
    return (np.bincount(time, weight).cumsum() / weight.sum())[time]


def _shuffled(labels: np.ndarray, seed: int) -> np.ndarray:
    """Return the labels renumbered at random from 0, in a way that does not depend on their values."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.random.default_rng([seed, 1]).permutation(len(first))[first.argsort().argsort()][inverse]


@dataclass(frozen=True, eq=False)
class Trial:
    """The held-out predictions of all folds, with one entry for each test row of each fold.

    Attributes
    ----------
    row : (m,)
        The index of each entry's row in the sample.
    rule : (m,)
        The rule of the final list to which the entry's prediction is credited, or -1 if it is not covered.
    actual, predicted, global_predicted : (m,)
        In the target's units.
    linear : (m,)
        The prediction on the link's scale.
    own, overall, constant, null : (m,)
        The deviance residuals of the model, of the global fit, of a constant for each rule, and of one for all rows.
    """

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

    def __getitem__(self, rows: np.ndarray) -> "Trial":
        return Trial(**{name: values[rows] for name, values in vars(self).items()})

    @property
    def covered(self) -> np.ndarray:
        return self.rule >= 0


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
    def of(
        cls, sample: Sample, fold: Fold, model: RuleModel, global_model: RuleModel, final: np.ndarray | None = None
    ) -> "Run":
        """Return the predictions of a fold's `model` and `global_model` for every row of the sample.

        `final` (n,) is each row's rule in the final model. With it, each of the fold's rules takes the number of the
        final rule with which it shares most training weight.
        """
        rows = sample.rows
        match, linear = applied(model, rows.cells, rows.predictors)
        everywhere = applied(global_model, rows.cells, rows.predictors)[1]
        constant, rule = everywhere.copy(), match.copy()

        def constant_of(mask: np.ndarray) -> np.ndarray | float:
            family = sample.family
            return (
                class_constants(rows[mask], linear.shape[1]) if family.has_classes else constant_fit(family, rows[mask])
            )

        for index in range(len(model.weights) - 1):
            if (seen := fold.train & (match == index)).any():
                constant[match == index] = constant_of(seen)
            if final is not None:
                # A fold may find the same segments in another order.
                shared = seen & (final >= 0)
                rule[match == index] = np.bincount(final[shared], rows.weight[shared], minlength=1).argmax()
        return cls(fold, rule, linear, everywhere, constant, np.broadcast_to(constant_of(fold.train), linear.shape))


def trial_of(sample: Sample, runs: Sequence[Run]) -> Trial:
    """Return the predictions and the residuals of the runs on their test rows."""
    row = np.concatenate([np.flatnonzero(run.fold.test) for run in runs])
    rule, *values = (
        np.concatenate([getattr(run, name)[run.fold.test] for run in runs])
        for name in ("rule", "linear", "global_linear", "constant", "null")
    )
    rows, family = sample.rows[row], sample.family
    predicted, global_predicted = (family.inverse_of_array(rows.with_offset(each)) for each in values[:2])
    given = row, rule, rows.weight, sample.cluster[row], np.exp(rows.offset), rows.target
    errors = (residuals(family, rows, each) for each in values)
    return Trial(*given, predicted, global_predicted, rows.with_offset(values[0]), *errors)
