"""Count the rows of each rule and term, and sum their loss matrices, in one pass over chunks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_clr.equations.protocol import FitBySums
from torch_clr.losses import TermLosses
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.rules import Rule, TermFit, condition_of
from torch_clr.tabular.model.sums import Anchor, losses_of
from torch_clr.tabular.segment import Segment, term_holds


@dataclass(frozen=True, eq=False)
class Entry:
    """A segment to count, less the rows of the `earlier` ones. With `by_sums`, its equation is fitted on them all."""

    segment: Segment
    earlier: Sequence[Segment] = ()
    by_sums: FitBySums | None = None

    def covers(self, cells: np.ndarray) -> np.ndarray:
        mask = self.segment.covers(cells)
        for segment in self.earlier:
            mask = mask & ~segment.covers(cells)
        return mask


@dataclass(frozen=True, eq=False)
class EntryTally:
    """The counts and losses of an entry's rows, of those on which each term holds, and last of the damped rows."""

    entry: Entry
    anchor: Anchor
    rows: np.ndarray
    losses: TermLosses

    def __add__(self, other: "EntryTally") -> "EntryTally":
        return EntryTally(self.entry, self.anchor, self.rows + other.rows, self.losses + other.losses)

    @property
    def weight(self) -> float:
        return float(self.losses.sizes[0])

    def segment(self) -> Segment:
        if (by_sums := self.entry.by_sums) is None or not self.losses.sizes[-1] > 0:
            return self.entry.segment
        damped = TermLosses(self.losses.matrices[-1:], self.losses.sizes[-1:])
        return self.anchor.segment(self.entry.segment.terms, by_sums.solve(damped))

    def rule(self, schema: Schema, total_weight: float) -> Rule:
        segment = self.segment()
        errors = self.losses.at(self.anchor.weights(segment)).clamp(min=0).sqrt().tolist()
        parts = zip(self.rows.tolist(), self.losses.sizes.tolist(), errors, strict=True)
        fits = [TermFit(rows, min(size / total_weight, 1.0), error if rows else np.nan) for rows, size, error in parts]
        whole, count = fits[0], len(segment.terms)
        terms = tuple(fits[1 : count + 1]) if count > 1 else (whole,)
        condition, coef = condition_of(segment, schema), tuple(segment.coef.tolist())
        return Rule(condition, coef, float(segment.intercept), whole.rows, whole.coverage, whole.error, terms)


@dataclass(frozen=True, eq=False)
class Tally:
    """The entries in their order, each column's missing cells, and the rows that have one."""

    entries: list[EntryTally]
    missing: np.ndarray
    incomplete_rows: int

    def __add__(self, other: "Tally") -> "Tally":
        entries = [mine + theirs for mine, theirs in zip(self.entries, other.entries, strict=True)]
        return Tally(entries, self.missing + other.missing, self.incomplete_rows + other.incomplete_rows)


def tally(entries: Sequence[Entry], chunks: Iterable[CodedRows], anchor: Anchor) -> Tally:
    tallies = (_tally_chunk(entries, rows, anchor) for rows in chunks)
    first = next(tallies)
    return sum(tallies, first)


def _tally_chunk(entries: Sequence[Entry], rows: CodedRows, anchor: Anchor) -> Tally:
    y, z, weight = anchor.tensors(rows)

    def count(entry: Entry) -> EntryTally:
        mask, terms = entry.covers(rows.cells), entry.segment.terms
        masks = [mask, *(mask & term_holds(term, rows.cells) for term in terms if len(terms) > 1)]
        weights: list[Tensor] = [weight * torch.from_numpy(each) for each in masks]
        if entry.by_sums is not None:
            weights.append(weights[0] * (entry.by_sums.damping(y, z) if entry.by_sums.damping else 1))
        counts = np.array([int(each.count_nonzero()) for each in weights])
        return EntryTally(entry, anchor, counts, losses_of(y, z, weights))

    missing = np.isnan(rows.cells)
    return Tally([*map(count, entries)], missing.sum(0), int(missing.any(1).sum()))
