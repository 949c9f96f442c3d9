"""Fit the segments of a batch of problems on all their rows, and measure them there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TypeVar

import torch
from torch import Tensor

from torch_clr.data.rows import Rows
from torch_clr.data.source import Source
from torch_clr.equations import Equation
from torch_clr.equations.ranges import clamped
from torch_clr.families import Family
from torch_clr.logic.condition import Condition
from torch_clr.segmented.condition_search import memberships
from torch_clr.segmented.segment_equations import SegmentEquations
from torch_clr.segmented.shrunk_fits import Grouped, StepSums
from torch_clr.segmented.standardising import Scaling
from torch_clr.stages.finishing import on_all_rows

Record = TypeVar("Record")
# The weights, limits, coverages and losses of `Segmentation`, and whether the weights are only those of the sample.
Figures = tuple[Tensor, Tensor | None, Tensor, Tensor, bool]
OwnRows = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None]


@dataclass(frozen=True, eq=False)
class Problems:
    """A batch of problems, and the list of conditions of each, in the order of `places`."""

    source: Source
    sample: Rows
    is_sample: bool
    family: Family
    lists: list[tuple[Condition, ...]] = field(default_factory=list)

    @property
    def places(self) -> list[tuple[int, ...]]:
        return list(product(*map(range, self.source.layout.batch)))

    @property
    def most_segments(self) -> int:
        return max(map(len, self.lists)) + 1

    def own_rows(self, rows: Rows, place: tuple[int, ...]) -> OwnRows:
        """One problem's `x`, `y`, `z`, weights, offsets and labels, without its rows of weight 0."""
        batch, counted = self.source.layout.batch, rows.mass[place].nonzero()[:, 0]
        x, values = rows.x.expand(*batch, -1, -1)[place][counted], rows.moments[place][counted]
        offset, labels = (
            None if each is None else each.expand(*batch, -1)[place][counted] for each in (rows.offset, rows.labels)
        )
        return x, values[:, 1:], -values[:, 0], rows.mass[place][counted], offset, labels

    def total(self, purpose: str, measure: Callable[[Rows], Record]) -> Record:
        """The sum of `measure` over all rows, which takes a pass only if the sample lacks some."""
        return self.source.total(purpose, measure) if self.is_sample else measure(self.sample)

    def stacked(self, values: Sequence[Tensor]) -> Tensor:
        """Each problem's (S, ...) values as one tensor with the batch's dimensions. The last segment fills it up."""
        steps = torch.arange(self.most_segments, device=values[0].device)
        filled = torch.stack([each[steps.clamp(max=len(each) - 1)] for each in values])
        return filled.view(*self.source.layout.batch, *filled.shape[1:])

    def overall(self, losses: Tensor, coverage: Tensor) -> tuple[Tensor, Tensor]:
        """The coverages, with 0 where a segment only fills up, and the (...) mean of the segments' `losses`."""
        counts = torch.tensor([len(each) for each in self.lists], device=losses.device).view(*losses.shape[:-1], 1)
        coverage = coverage * (torch.arange(self.most_segments, device=losses.device) <= counts)
        return coverage, (coverage * losses).sum(-1)


def with_equation(problems: Problems, equation: Equation) -> Figures:
    """Fit every segment with the user's equation, which takes the rows as the source hands them out."""
    source = problems.source
    sample = replace(problems.sample, equation=equation, intercept=source.origin.intercept)

    def covers(rows: Rows) -> Tensor:
        x, each = rows.x.expand(*source.layout.batch, -1, -1), zip(problems.lists, problems.places, strict=True)
        return problems.stacked([memberships(conditions, x[place]) for conditions, place in each])

    if problems.is_sample:
        weights, losses, limits, coverage, on_sample = on_all_rows(source, sample, covers)
    else:
        weights, losses, limits = sample.fit_with_limits(covered := covers(sample))
        coverage, on_sample = sample.share(covered), False
    return source.restored(weights), source.restored_limits(limits), *problems.overall(losses, coverage), on_sample


def with_default_equations(problems: Problems, select: bool, most: int | None, extrapolate: bool) -> Figures:
    """Fit the segments on the sample, and take one more Newton step on all rows if there are others."""
    places, family = problems.places, problems.family
    fits = [
        _SampleFit.of(conditions, problems.own_rows(problems.sample, place), family, select, most)
        for conditions, place in zip(problems.lists, places, strict=True)
    ]

    def each_problem(measure: Callable[[_SampleFit, OwnRows], Record]) -> Callable[[Rows], tuple[Record, ...]]:
        return lambda rows: tuple(
            measure(fit, problems.own_rows(rows, place)) for fit, place in zip(fits, places, strict=True)
        )

    if problems.is_sample:
        sums = problems.total("fitting", each_problem(_SampleFit.sums))
        fits = [fit.stepped(each) for fit, each in zip(fits, sums, strict=True)]
    totals = problems.total("measuring losses", each_problem(lambda fit, rows: fit.costs(rows, extrapolate)))
    cost, mass = problems.stacked(totals).unbind(-1)
    coverage = problems.stacked([each[:, 1] / each[:, 1].sum() for each in totals])
    limits = None if extrapolate else problems.stacked([fit.limits for fit in fits])
    return problems.stacked([fit.weights for fit in fits]), limits, *problems.overall(cost / mass, coverage), False


@dataclass(frozen=True, eq=False)
class _SampleFit:
    """One problem's default equations, with their (S, d, 2) `limits` and their (S,) Huber `thresholds`."""

    conditions: tuple[Condition, ...]
    scaling: Scaling
    equations: SegmentEquations
    limits: Tensor
    thresholds: Tensor

    @classmethod
    def of(
        cls, conditions: tuple[Condition, ...], own: OwnRows, family: Family, select: bool, most: int | None
    ) -> "_SampleFit":
        x, y, z, weight, offset, _ = own
        scaling = Scaling.of(y, z, weight, family)
        rows = scaling.rows(y, z, weight, offset)
        segments = Grouped.of(rows, memberships(conditions, x))
        # Where errors are relative, a prediction is a median.
        equations = SegmentEquations.of(rows, segments, select, most, not family.has_relative_errors)
        ranges = segments.groups.ranges(segments.groups.take(y.detach().clamp(scaling.low, scaling.high)))
        thresholds = segments.huber_threshold(equations.fits.weights)
        return cls(conditions, scaling, equations, torch.stack(ranges, -1), thresholds)

    @property
    def weights(self) -> Tensor:
        """(S, d), for the user's rows."""
        return self.scaling.restored(self.equations.fits.weights)

    def sums(self, own: OwnRows) -> StepSums:
        x, y, z, weight, offset, _ = own
        members = memberships(self.conditions, x)
        rows = self.scaling.rows(self._within_limits(y, members), z, weight, offset)
        return Grouped.of(rows, members).sums(self.equations.fits.weights, self.thresholds)

    def stepped(self, sums: StepSums) -> "_SampleFit":
        """With the `sums` of all rows, which may earn more slopes their place."""
        return replace(self, equations=replace(self.equations, choice=None).stepped(sums))

    def costs(self, own: OwnRows, extrapolate: bool) -> Tensor:
        """(S, 2): each segment's total cost, and its weight."""
        x, y, z, weight, offset, _ = own
        members = memberships(self.conditions, x).to(y.dtype)
        linear = ((y if extrapolate else self._within_limits(y, members)) * (members.mT @ self.weights)).sum(-1)
        costs = self.scaling.family.deviance(linear if offset is None else linear + offset, z)
        return members @ torch.stack([weight * costs, weight], -1)

    def _within_limits(self, y: Tensor, members: Tensor) -> Tensor:
        return clamped(y, *self.limits[members.byte().argmax(0)].unbind(-1))
