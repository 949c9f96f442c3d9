"""Cut a table into folds, kept-back rows and resamples of whole clusters."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from torch_clr.families import Family
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.chunks import TEST, TRAIN, Relations
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.schema import Schema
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
    def of(cls, rows: CodedRows, canonical_row: np.ndarray, relations: Relations, seed: int, family: Family) -> Self:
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

    def grouped(self, labels: np.ndarray, seed: int) -> Self:
        """Return the sample in which the rows that share one of these (n,) labels are held out together."""
        cluster = _shuffled(labels, seed)
        return replace(self, cluster=cluster, blocks=cluster)

    def under(self, schema: Schema) -> Self:
        """Return the sample with the predictors of another schema."""
        return replace(self, rows=replace(self.rows, predictors=schema.design(self.rows.cells)))

    def kept_back(self, share: float) -> np.ndarray:
        """Return the mask of the rows to keep from the search, which have about this `share` of the weight.

        They are the latest rows if the rows have times, and otherwise whole clusters. Leaving no row raises an error.
        """
        order = self.cluster if self.time is None else self.time.max() - self.time
        mass = np.bincount(order, self.rows.weight)
        count = int(np.abs(mass.cumsum() - share * mass.sum()).argmin()) + 1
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
            part = np.floor((position - 1 + _TIME_TESTED) / _TIME_TESTED * count - 1e-9)
            folds = [Fold(among & (part < at), among & (part == at)) for at in np.unique(part[among & (part >= 0)])]
        else:
            part = self.cluster % count
            folds = [Fold(among & (part != at), among & (part == at)) for at in np.unique(part[among])]
        return [fold for fold in folds if fold.train.any() and fold.test.any()]

    def resamples(self, count: int, among: np.ndarray, seed: int) -> list[np.ndarray]:
        """Return, for each of `count` cluster bootstrap resamples, the (n,) number of times that each row is drawn.

        Only the rows in the mask `among` are drawn.
        """
        labels, random = np.unique(self.cluster[among]), np.random.default_rng([seed, 2])
        picks = (random.choice(labels, len(labels)) for _ in range(count))
        return [np.bincount(pick, minlength=self.cluster.max() + 1)[self.cluster] * among for pick in picks]

    def in_time(self, time: np.ndarray) -> Self:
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
