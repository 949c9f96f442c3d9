"""Turn candidates that were found on a sample or a sketch into exact figures on all the rows."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.data.rows import Rows
from torch_clr.data.source import Source
from torch_clr.equations.quadratic import is_quadratic
from torch_clr.logic.terms import Terms
from torch_clr.losses import TermLosses
from torch_clr.stages.cover import ROUNDING, cheapest_first, packed
from torch_clr.stages.refit import Fits, together

Covers = Callable[[Rows], Tensor]
_STANDARD_ERRORS = 4


def coverage_margin(sample: Rows, mu: Tensor) -> Tensor:
    """How far a condition's share of the sample may fall from its share of all the rows.

    The search asks for this much less than μ. Otherwise a condition that covers just enough would, half the time,
    look short on the sample and be given a term too many.
    """
    mass = sample.mass.detach()
    effective = mass.sum(-1).square() / mass.square().sum(-1)
    return (_STANDARD_ERRORS * (mu * (1 - mu) / effective).sqrt()).minimum(mu / 2)


@torch.no_grad()
def topped_up(source: Source, sample: Rows, terms: Terms, allowed: Tensor, fits: Fits, margin: Tensor) -> Tensor:
    """One pass: each condition's terms, with the fewest further ones that reach its target on all the rows."""
    goal, covered = (fits.target[..., 0] + margin).clamp(max=1), terms.union(sample.x, fits.chosen)
    reserve = cheapest_first(sample, terms, sample.costs(fits.weights), goal, allowed, covered=covered)
    # The sample may lack rows that the coverage needs. The last term, which is always true, has them.
    reserve = pad(reserve, (0, 1), value=len(terms) - 1)

    def masses(rows: Rows) -> Tensor:
        covered, steps = terms.union(rows.x, fits.chosen), []
        for holds in terms.each(rows.x, reserve):
            steps.append(covered.double() @ rows.mass[..., None])
            covered |= holds
        return torch.cat([*steps, covered.double() @ rows.mass[..., None]], -1)

    before = source.total("measuring coverage", masses)
    before, total = before[..., :-1], before[..., -1]
    short = before < (total * fits.target * (1 - ROUNDING))[..., None]
    return packed(torch.cat([fits.chosen, reserve.where(short, -1)], -1))


def finish_sampled(source: Source, sample: Rows, terms: Terms, fits: Fits, refits: bool) -> tuple[Fits, bool]:
    """The fits with the figures of all rows, and whether an equation had to be fitted on the sample instead.

    Without `refits` their weights stay as they are.
    """

    def covers(rows: Rows) -> Tensor:
        return terms.union(rows.x, fits.chosen)

    weights, loss, coverage, on_sample = on_all_rows(source, sample, covers, None if refits else fits.weights)
    return together(sample, terms, replace(fits, weights=weights, loss=loss, coverage=coverage)), on_sample


def finish_sketched(source: Source, patterns: Rows, terms: Terms, fits: Fits) -> Fits:
    """One pass for the exact loss of each sketched fit: the sketch's own estimate is biased low."""
    loss = on_all_rows(source, patterns, lambda rows: terms.union(rows.x, fits.chosen), fits.weights)[1]
    return replace(fits, loss=loss)


def on_all_rows(
    source: Source, sample: Rows, covers: Covers, weights: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, bool]:
    """Fit the `sample`'s equation on K conditions, unless `weights` are given, and measure it on all the rows.

    `covers` gives the (..., K, N) rows of the conditions. Returns the weights, the mean costs, the coverages, and
    whether the weights are only those of the sample. It takes one pass, or two if a fit by sums is not quadratic.
    """
    equation, on_sample = sample.equation, False
    if weights is None and is_quadratic(equation):
        losses, coverage = _losses(source, sample, covers)
        weights = sample.solve(losses)
        return weights, losses.at(weights).clamp(min=0), coverage, False
    if weights is None and equation is not None:
        covered = covers(sample)
        plan = equation.by_sums(*sample.shared_rows(), covered * sample.mass[..., None, :])
        if plan is None:
            weights, on_sample = sample.fit(covered)[0], True
        elif (damping := plan.damping) is None:
            weights = plan.solve(_losses(source, sample, covers)[0])
        else:
            weights = plan.solve(_losses(source, sample, lambda rows: covers(rows) * damping(*rows.shared_rows()))[0])
    assert weights is not None

    def costs(rows: Rows) -> Tensor:
        covered, mass = covers(rows), rows.mass[..., None, :]
        cost = (replace(rows, equation=equation).costs(weights) * covered).sum(-1)
        return torch.stack([cost, (mass * covered).sum(-1), mass.sum(-1).expand_as(cost)], -1)

    cost, sizes, total = source.total("measuring losses", costs).unbind(-1)
    return weights, cost / sizes.where(sizes > 0, 1), sizes / total, on_sample


def _losses(source: Source, sample: Rows, covers: Covers) -> tuple[TermLosses, Tensor]:
    """One pass: the loss matrix of each condition, and its share of the rows."""

    def sums(rows: Rows) -> Tensor:
        losses = rows.losses_on(covers(rows))
        sizes = torch.stack([losses.sizes, rows.mass.sum(-1, keepdim=True).expand_as(losses.sizes)], -1)
        return torch.cat([sizes, losses.sums().flatten(-2)], -1)

    flat, width = source.total("fitting", sums), sample.moments.shape[-1]
    return TermLosses.from_sums(flat[..., 2:].unflatten(-1, (width, width)), flat[..., 0]), flat[..., 0] / flat[..., 1]
