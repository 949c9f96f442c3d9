"""Fit the segments of a batch of problems on all their rows, and measure them there."""

from dataclasses import dataclass, field, replace
from itertools import product

import torch
from torch import Tensor

from torch_clr.data.rows import Rows
from torch_clr.data.source import Source
from torch_clr.equations import Equation
from torch_clr.logic.condition import Condition
from torch_clr.segmented.condition_search import memberships
from torch_clr.stages.finishing import on_all_rows
from torch_clr.support.records import take

# The weights, limits, coverages and losses of `Segmentation`, and whether the weights are only those of the sample.
Figures = tuple[Tensor, Tensor | None, Tensor, Tensor, bool]
OwnRows = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None]


@dataclass(frozen=True, eq=False)
class Problems:
    """A batch of problems, and the list of conditions of each, in the order of `places`."""

    source: Source
    sample: Rows
    is_sample: bool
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


def fitted_segments(problems: Problems, equation: Equation) -> Figures:
    """Fit every segment with the equation, which takes the rows as the source hands them out."""
    source = problems.source
    sample = replace(problems.sample, equation=equation, intercept=source.origin.intercept)
    steps = torch.arange(problems.most_segments, device=sample.mass.device)
    counts = steps.new_tensor([len(each) for each in problems.lists]).view(*source.layout.batch, 1)
    is_real, own = steps <= counts, steps.minimum(counts)

    def covers(rows: Rows) -> Tensor:
        x, each = rows.x.expand(*source.layout.batch, -1, -1), zip(problems.lists, problems.places, strict=True)
        covered = torch.stack([memberships(some, x[place])[own[place]] for some, place in each])
        covered = covered.view(*own.shape, -1)
        # A problem with fewer segments repeats its last, but segments that share an equation must not share rows.
        return covered & is_real[..., None] if equation.shares_segments else covered

    if problems.is_sample:
        weights, losses, limits, coverage, on_sample = on_all_rows(source, sample, covers)
    else:
        weights, losses, limits = sample.fit_with_limits(covered := covers(sample))
        coverage, on_sample = sample.share(covered), False
    weights, limits = take((source.restored(weights), source.restored_limits(limits)), own)
    return weights, limits, coverage * is_real, (coverage * is_real * losses).sum(-1), on_sample
