"""Turn candidates that were found on a sample or a sketch into exact figures on all the rows."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.data.rows import Rows
from torch_clr.data.source import Source
from torch_clr.logic.distinct import first_occurrences
from torch_clr.logic.terms import Terms
from torch_clr.losses import TermLosses
from torch_clr.stages.cover import ROUNDING, cheapest_first, packed
from torch_clr.stages.refit import Fits

_STANDARD_ERRORS = 4


def coverage_margin(sample: Rows, mu: Tensor, capped: bool) -> Tensor:
    """How far a condition's share of the sample may fall from its share of all the rows.

    The search asks for this much less than μ. Otherwise a condition that covers just enough would, half the time,
    look short on the sample and be given a term too many. A cover whose terms are `capped` can't be given more, so its
    margin is negative: it asks for more than μ.
    """
    mass = sample.mass.detach()
    effective = mass.sum(-1).square() / mass.square().sum(-1)
    margin = (_STANDARD_ERRORS * (mu * (1 - mu) / effective).sqrt()).minimum(mu / 2)
    return -margin.minimum(1 - mu) if capped else margin


def finish_sampled(
    source: Source, sample: Rows, terms: Terms, allowed: Tensor, fits: Fits, mu: Tensor, margin: Tensor
) -> Fits:
    """Two passes: give each condition the fewest further terms that reach μ on all rows, then fit it there."""
    target = fits.target * (mu / (mu - margin))[..., None]
    with torch.no_grad():
        goal, covered = (target[..., 0] + margin).clamp(max=1), terms.union(sample.x, fits.chosen)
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
        short = before < (total * target * (1 - ROUNDING))[..., None]
        chosen = packed(torch.cat([fits.chosen, reserve.where(short & fits.reached[..., None], -1)], -1))

    def sums(rows: Rows) -> Tensor:
        losses = rows.losses_on(terms.union(rows.x, chosen))
        sizes = torch.stack([losses.sizes, rows.mass.sum(-1, keepdim=True).expand_as(losses.sizes)], -1)
        return torch.cat([sizes, losses.sums().flatten(-2)], -1)

    flat, width = source.total("fitting", sums), fits.weights.shape[-1] + 1
    losses = TermLosses.from_sums(flat[..., 2:].unflatten(-1, (width, width)), flat[..., 0])
    weights = losses.least_squares()
    valid = first_occurrences(sample.fingerprints(terms.union(sample.x, chosen)), fits.valid)
    return Fits(
        weights, fits.start, losses.at(weights).clamp(min=0), flat[..., 0] / flat[..., 1], target, chosen, valid
    )


def finish_sketched(source: Source, patterns: Rows, terms: Terms, fits: Fits) -> Fits:
    """One pass for the exact loss of each sketched fit: the sketch's own estimate is biased low."""
    total = source.total(
        "measuring losses", lambda rows: (rows.costs(fits.weights) * terms.union(rows.x, fits.chosen)).sum(-1)
    )
    sizes = fits.coverage * patterns.mass.sum(-1, keepdim=True)
    return replace(fits, loss=total / sizes.where(sizes > 0, 1))
