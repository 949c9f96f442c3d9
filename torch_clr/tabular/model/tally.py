"""Count the rows of each rule and term, and sum their moments, in one pass over chunks."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.rule_list import RuleList, first_match
from torch_clr.tabular.model.rules import Rule, TermFit, condition_of
from torch_clr.tabular.moments import Moments, weighted_table
from torch_clr.tabular.segment import Segment, term_holds


@dataclass(frozen=True, eq=False)
class SegmentTally:
    """The moments of a segment's rows, and of those on which each of its terms holds."""

    segment: Segment
    moments: Moments
    terms: list[Moments]

    def __add__(self, other: "SegmentTally") -> "SegmentTally":
        terms = [mine + theirs for mine, theirs in zip(self.terms, other.terms, strict=True)]
        return SegmentTally(self.segment, self.moments + other.moments, terms)

    def refit(self) -> "SegmentTally":
        """Replace the equation by least squares on all the rows that were counted."""
        return replace(self, segment=Segment(self.segment.terms, *self.moments.fit()))

    def rule(self, schema: Schema, total_weight: float) -> Rule:
        coef, intercept = self.segment.coef, float(self.segment.intercept)
        whole, *terms = (
            TermFit(part.rows, min(part.weight / total_weight, 1.0), part.error(coef, intercept))
            for part in (self.moments, *self.terms)
        )
        condition = condition_of(self.segment, schema)
        return Rule(condition, tuple(coef.tolist()), intercept, whole.rows, whole.coverage, whole.error, tuple(terms))


@dataclass(frozen=True, eq=False)
class Tally:
    """The whole table, the segments in order, the other candidates for first place, and the missing cells."""

    whole: Moments
    segments: list[SegmentTally]
    runners_up: list[SegmentTally]
    missing: np.ndarray
    incomplete_rows: int

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.whole + other.whole,
            [mine + theirs for mine, theirs in zip(self.segments, other.segments, strict=True)],
            [mine + theirs for mine, theirs in zip(self.runners_up, other.runners_up, strict=True)],
            self.missing + other.missing,
            self.incomplete_rows + other.incomplete_rows,
        )

    def refit(self) -> "Tally":
        segments, runners_up = ([part.refit() for part in parts] for parts in (self.segments, self.runners_up))
        return replace(self, segments=segments, runners_up=runners_up)

    @property
    def least_coverage(self) -> float:
        return min(part.moments.weight for part in self.segments) / self.whole.weight


def tally(found: RuleList, chunks: Iterable[CodedRows], origin: np.ndarray) -> Tally:
    tallies = (_tally_chunk(found, rows, origin) for rows in chunks)
    first = next(tallies)
    return sum(tallies, first)


def _tally_chunk(found: RuleList, rows: CodedRows, origin: np.ndarray) -> Tally:
    table = weighted_table(rows, origin)

    def moments_on(mask: np.ndarray) -> Moments:
        return Moments.of_table(table.compress(mask, axis=0), origin)

    def count(segment: Segment, mask: np.ndarray) -> SegmentTally:
        moments = moments_on(mask)
        if len(segment.terms) == 1:
            return SegmentTally(segment, moments, [moments])
        terms = [moments_on(mask & term_holds(term, rows.cells)) for term in segment.terms]
        return SegmentTally(segment, moments, terms)

    match, missing = first_match(found.segments, rows.cells), np.isnan(rows.cells)
    return Tally(
        Moments.of_table(table, origin),
        [count(segment, match == index) for index, segment in enumerate(found.segments)],
        [count(segment, segment.covers(rows.cells)) for segment in found.candidates[1:]],
        missing.sum(0),
        int(missing.any(1).sum()),
    )
