"""Refit and measure conditions on all the rows, after a search has found them on a sample or a sketch."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_clr.equations.protocol import FitBySums
from torch_clr.equations.quadratic import is_least_squares
from torch_clr.losses import TermLosses
from torch_clr.rows.patterns import Rows
from torch_clr.rows.source import Source
from torch_clr.support.checks import LARGEST_VALUE
from torch_clr.support.tensors import map_tensors

Covers = Callable[[Rows], Tensor]
_STANDARD_ERRORS = 4


@dataclass(frozen=True, eq=False)
class RuleSums:
    """What a pass over the rows adds up for each of K rules. `a + b` gives the sums of two chunks together.

    Attributes
    ----------
    counts : (..., K) int64
        The number of the rule's rows whose weight is above 0.
    mass, total : (..., K)
        The weight of the rule's rows, and that of all rows.
    products : (..., K, d + 1, d + 1) or None
        The weighted sum of the outer products of `[-z, y]`.
    fit_products, fit_mass, fit_counts : (..., K, d + 1, d + 1), (..., K), (..., K), or None
        As `products`, `mass` and `counts`, for the working response and the IRLS weights of a `FitBySums`.
    costs : (..., K) or None
        The weighted sum of the rows' costs.
    """

    counts: Tensor
    mass: Tensor
    total: Tensor
    products: Tensor | None = None
    fit_products: Tensor | None = None
    fit_mass: Tensor | None = None
    fit_counts: Tensor | None = None
    costs: Tensor | None = None

    def __add__(self, other: "RuleSums") -> "RuleSums":
        return map_tensors(torch.add, self, other)

    @property
    def coverage(self) -> Tensor:
        return self.mass / self.total

    @property
    def losses(self) -> TermLosses:
        """The loss matrices of the rules' rows."""
        assert self.products is not None
        return TermLosses.from_sums(self.products, self.mass)

    @property
    def fit_losses(self) -> TermLosses:
        """The loss matrices of the working response under the IRLS weights, which `FitBySums.solve` takes."""
        assert self.fit_products is not None
        assert self.fit_mass is not None
        return TermLosses.from_sums(self.fit_products, self.fit_mass)

    @property
    def mean_costs(self) -> Tensor:
        assert self.costs is not None
        return self.costs / self.mass.where(self.mass > 0, 1)


def rule_sums(
    y: Tensor,
    z: Tensor,
    weight: Tensor,
    masks: Tensor,
    offset: Tensor | None = None,
    *,
    products: bool = True,
    plan: FitBySums | None = None,
    costs: Tensor | None = None,
) -> RuleSums:
    """Return one chunk's sums for each of K rules. The sums are differentiable, and add up over chunks.

    Parameters
    ----------
    y : (..., N, d) float64
    z, weight, offset : (..., N) float64
    masks : (..., K, N) bool
        The rows of each rule.
    products : bool
        Whether to sum the loss matrices of `z` itself.
    plan : FitBySums, optional
        From `equation.by_sums` on a sample, for each of the K rules or for one. `plan.solve(sums.fit_losses)` is then
        the fit on all rows.
    costs : (..., K, N), optional
        Each row's cost under each rule's equation.
    """
    rows, mass = Rows(masks.mT, weight, torch.cat([-z[..., None], y], -1)), masks * weight[..., None, :]
    sizes = mass.sum(-1)
    sums = RuleSums((mass > 0).sum(-1), sizes, weight.sum(-1, keepdim=True).expand_as(sizes))
    if products:
        sums = replace(sums, products=rows.losses_on(masks).sums())
    if costs is not None:
        sums = replace(sums, costs=(costs.where(masks, 0) * mass).sum(-1))
    if plan is None:
        return sums
    response, factor = plan.response(*rows.shared_rows(), None if offset is None else offset[..., None, :])
    # Far from its own rows a rule's working response may overflow. A row of weight 0 stays in, for its derivative.
    is_counted = (mass > 0) | (masks & (response.abs() + factor < LARGEST_VALUE))
    response, factor = response.where(is_counted, 0), factor.where(is_counted, 0)
    # Each rule has a response of its own, but all share the products of the predictors.
    damped, shared = factor * mass, rows.losses_on(factor).sums()[..., 1:, 1:]
    mixed, own = -(damped * response) @ y, (damped * response.square()).sum(-1, keepdim=True)
    matrices = torch.cat([torch.cat([own, mixed], -1)[..., None, :], torch.cat([mixed[..., None], shared], -1)], -2)
    return replace(sums, fit_products=matrices, fit_mass=damped.sum(-1), fit_counts=(damped > 0).sum(-1))


def coverage_margin(sample: Rows, mu: Tensor) -> Tensor:
    """Return how far a condition's share of the sample may be from its share of all rows.

    The margin is 4 standard errors of a share μ, and at most μ/2. The search asks for this much less than μ. Otherwise
    a condition that covers just enough would, half the time, look short on the sample and be given a term too many.
    """
    mass = sample.mass.detach()
    effective = mass.sum(-1).square() / mass.square().sum(-1)
    return (_STANDARD_ERRORS * (mu * (1 - mu) / effective).sqrt()).minimum(mu / 2)


def share_of_all_rows(source: Source, covers: Covers) -> Tensor:
    """Return the (..., K) share of all rows' weight that each of K conditions covers, from one pass.

    `covers` gives the (..., K, N) mask of the conditions' rows in a chunk.
    """

    def measure(rows: Rows) -> RuleSums:
        return rule_sums(rows.moments[..., 1:], -rows.moments[..., 0], rows.mass, covers(rows), products=False)

    return source.total("measuring", measure).coverage


def on_all_rows(
    source: Source, sample: Rows, covers: Covers, coefficients: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor, bool]:
    """Fit the equation of `sample` on the rows of K conditions, and measure the fits on all rows of `source`.

    `covers` gives the (..., K, N) mask of the conditions' rows in a chunk. If `coefficients` are given, they are only
    measured. The work takes one pass, or two for an equation that is not quadratic but can be fitted from sums.

    Returns the (..., K, d) coefficients, the (..., K) mean costs, the (..., K, d, 2) limits or None, the (..., K)
    coverages, and whether the coefficients had to be fitted on the sample because the equation can't use sums.
    """
    equation, covered, on_sample = sample.equation, covers(sample), False
    limits = sample.limits(covered)

    def summed(purpose: str, products: bool = False, plan: FitBySums | None = None) -> RuleSums:
        def measure(rows: Rows) -> RuleSums:
            y, z, masks = rows.moments[..., 1:], -rows.moments[..., 0], covers(rows)
            costs = (
                None
                if coefficients is None
                else replace(rows, equation=equation).row_costs(coefficients, limits, masks)
            )
            return rule_sums(y, z, rows.mass, masks, rows.offset, products=products, plan=plan, costs=costs)

        return source.total(purpose, measure)

    if coefficients is None and is_least_squares(equation):
        sums = summed("fitting", products=True)
        coefficients = sample.solve(sums.losses)
        return coefficients, sums.losses.at(coefficients).clamp(min=0), None, sums.coverage, False
    if coefficients is None and equation is not None:
        plan = equation.by_sums(*sample.shared_rows(), covered * sample.mass[..., None, :], **sample.shared_offset())
        on_sample = plan is None
        coefficients = sample.fit(covered)[0] if plan is None else plan.solve(summed("fitting", plan=plan).fit_losses)
    assert coefficients is not None
    sums = summed("measuring losses")
    return coefficients, sums.mean_costs, limits, sums.coverage, on_sample
