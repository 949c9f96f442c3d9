"""Refit and measure conditions on all the rows, after a search has found them on a sample or a sketch."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torch_clr.equations.protocol import FitBySums
from torch_clr.equations.quadratic import is_least_squares
from torch_clr.losses import TermLosses
from torch_clr.rows.patterns import Rows
from torch_clr.rows.source import Source
from torch_clr.support.checks import LARGEST_VALUE
from torch_clr.support.tensors import Record

Covers = Callable[[Rows], Tensor]
_STANDARD_ERRORS = 4


def coverage_margin(sample: Rows, mu: Tensor) -> Tensor:
    """Return how far a condition's share of the sample may be from its share of all rows.

    The margin is 4 standard errors of a share μ, and at most μ/2. The search asks for this much less than μ. Otherwise
    a condition that covers just enough would, half the time, look short on the sample and be given a term too many.
    """
    mass = sample.mass.detach()
    effective = mass.sum(-1).square() / mass.square().sum(-1)
    return (_STANDARD_ERRORS * (mu * (1 - mu) / effective).sqrt()).minimum(mu / 2)


def on_all_rows(
    source: Source, sample: Rows, covers: Covers, coefficients: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor, bool]:
    """Fit the equation of `sample` on the rows of K conditions, and measure the fits on all rows of `source`.

    `covers` gives the (..., K, N) mask of the conditions' rows in a chunk. If `coefficients` are given, they are only
    measured. The work takes one pass, or two for any equation but least squares that can be fitted from sums.

    Returns the (..., K, d) coefficients, the (..., K) mean costs, the (..., K, d, 2) limits or None, the (..., K)
    coverages, and whether the coefficients had to be fitted on the sample because the equation can't use sums.
    """
    equation, covered, on_sample = sample.equation, covers(sample), False
    limits = sample.limits(covered)

    if coefficients is None and is_least_squares(equation):
        products, mass, coverage = _totals(source, "fitting", covers, lambda rows, masks: rows.losses_on(masks).sums())
        coefficients = sample.solve(losses := TermLosses.from_sums(products, mass))
        return coefficients, losses.at(coefficients).clamp(min=0), None, coverage, False
    if coefficients is None and equation is not None:
        plan = equation.by_sums(*sample.shared_rows(), covered * sample.mass[..., None, :], **sample.shared_offset())
        if plan is None:
            coefficients, on_sample = sample.fit(covered)[0], True
        else:
            sums = source.total("fitting", lambda rows: working_sums(plan, rows, covers(rows)))
            coefficients = plan.solve(TermLosses.from_sums(*sums))
    assert coefficients is not None

    def total_costs(rows: Rows, masks: Tensor) -> Tensor:
        costs = replace(rows, equation=equation).row_costs(coefficients, limits, masks)
        return (costs.where(masks, 0) * rows.mass[..., None, :]).sum(-1)

    costs, mass, coverage = _totals(source, "measuring losses", covers, total_costs)
    return coefficients, costs / mass.where(mass > 0, 1), limits, coverage, on_sample


def share_of_all_rows(source: Source, covers: Covers) -> Tensor:
    """Return the (..., K) share of all rows' weight that each of K conditions covers, from one pass.

    `covers` gives the (..., K, N) mask of the conditions' rows in a chunk.
    """
    return _totals(source, "measuring", covers, lambda rows, masks: ())[2]


def working_sums(plan: FitBySums, rows: Rows, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Return what one chunk of single `rows` adds to the fits of K rules, whose rows the (..., K, N) `masks` mark.

    The sums are the (..., K, d + 1, d + 1) total loss matrices of the `plan`'s working response, and the (..., K)
    total weights of those matrices. Both are differentiable.
    """
    mass = masks * rows.mass[..., None, :]
    response, factor = plan.response(*rows.shared_rows(), **rows.shared_offset())
    # Far from its own rows a rule's working response may overflow. A row of weight 0 stays in, for its derivative.
    is_counted = (mass > 0) | (masks & (response.abs() + factor < LARGEST_VALUE))
    response, factor = response.where(is_counted, 0), factor.where(is_counted, 0)
    # Each rule has a response of its own, but all share the products of the predictors.
    damped, shared = factor * mass, rows.losses_on(factor).sums()[..., 1:, 1:]
    mixed, own = -(damped * response) @ rows.moments[..., 1:], (damped * response.square()).sum(-1, keepdim=True)
    matrices = torch.cat([torch.cat([own, mixed], -1)[..., None, :], torch.cat([mixed[..., None], shared], -1)], -2)
    return matrices, damped.sum(-1)


def _totals(
    source: Source, purpose: str, covers: Covers, measure: Callable[[Rows, Tensor], Record]
) -> tuple[Record, Tensor, Tensor]:
    """Return the sum of `measure` over all chunks, and the (..., K) weight and coverage of K conditions, in one pass.

    `measure` takes a chunk and the (..., K, N) mask that `covers` gives for it. `purpose` labels the progress bar.
    """

    def of_chunk(rows: Rows) -> tuple[Record, Tensor, Tensor]:
        masks = covers(rows)
        return measure(rows, masks), (masks * rows.mass[..., None, :]).sum(-1), rows.mass.sum(-1, keepdim=True)

    measured, mass, total = source.total(purpose, of_chunk)
    return measured, mass, mass / total
