"""Iteratively reweighted least squares (IRLS): the Newton loop of every family, with any inner solver.

The loop iterates on the rows' linear predictors, and not on coefficients. So a step can be bounded row by row, and the
inner solver may be anything that fits weighted rows: an equation, a ridge regression with blocks, or a tree's nodes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from torch_clr.equations.protocol import weighted_mean
from torch_clr.families import Family

Fitted = TypeVar("Fitted")
MAX_MOVE = 3.0  # no step moves a row's linear predictor by more than this
CERTAIN = 1e-7  # a row with less than this share of the usual curvature doesn't hold up convergence
_SEPARATED = 1e-4  # with less than this share of the usual curvature on average, the fit separates the classes


@dataclass(frozen=True, eq=False)
class LastStep(Generic[Fitted]):
    """The inner solver's last `fit`, and the (..., N) `response` and `curvature` that the solver was given for it.

    Attributes
    ----------
    linear : (..., N)
        The linear predictor from which further steps would go on.
    has_converged : bool
        Whether every problem met the stopping rule before the steps ran out.
    """

    fit: Fitted
    response: Tensor
    curvature: Tensor
    linear: Tensor
    has_converged: bool


class StoppingRule:
    """Stops each problem of a batch once its steps are short or its classes are separated. It serves one loop.

    A step's length is its root mean square over the rows, which are weighted by their (..., N) `share` times their
    curvature. The curvature must be on a scale on which 1 is usual.
    """

    def __init__(self, share: Tensor, tolerance: float) -> None:
        self.share, self.tolerance = share.detach(), tolerance
        self.rate, self.last_move = share.new_ones(()), share.new_zeros(())

    def shortened(self, move: Tensor, curvature: Tensor) -> Tensor:
        """Return the part of the (..., N) move to take. Steps are halved whenever they swing back and forth."""
        metric = (self.share * (curvature - CERTAIN).clamp(min=0) * move).detach()
        length, along = ((metric * each).sum(-1, keepdim=True) for each in (move.detach(), self.last_move))
        rate = self.rate.where((along >= 0) | (along < -2 * length), self.rate / 2)
        is_separated = weighted_mean(curvature.detach(), self.share) < _SEPARATED
        self.rate, self.last_move = rate * ((rate.square() * length > self.tolerance**2) & ~is_separated), move.detach()
        return rate * move

    def is_met(self) -> bool:
        return not self.rate.any()


def irls(
    family: Family,
    working: Callable[[Tensor], tuple[Tensor, Tensor]],
    solve: Callable[[Tensor, Tensor, Fitted | None], tuple[Fitted, Tensor]],
    linear: Tensor,
    steps: int,
    stopping: StoppingRule | None = None,
) -> LastStep[Fitted]:
    """Take Newton steps from the (..., N) linear predictor. Gradients pass through all of them.

    Parameters
    ----------
    working : callable
        From the linear predictor to the working response and the curvature, as `Family.working` gives them. With
        Huber's weights as the curvature, the steps are rounds of a robust fit.
    solve : callable
        From the response, the curvature and its own previous fit, or None, to a weighted least-squares fit and that
        fit's (..., N) values.
    steps : int
        The most calls of `solve`, at least 1.
    stopping : StoppingRule, optional
        Once the rule is met, one more step ends the loop. A quadratic family meets the rule from the start.
    """
    fit, has_converged = None, stopping is not None and family.is_quadratic
    while True:
        response, curvature = working(linear)
        fit, values = solve(response, curvature, fit)
        move, steps = bounded(family, values - linear), steps - 1
        if has_converged or not steps:
            return LastStep(fit, response, curvature, linear + move, has_converged)
        linear = linear + (move if stopping is None else stopping.shortened(move, curvature))
        has_converged = stopping is not None and stopping.is_met()


def max_move(family: Family) -> float:
    """Return how far a linear predictor may move before the quadratic approximation of the deviance fails."""
    return math.inf if family.is_quadratic else MAX_MOVE


def bounded(family: Family, move: Tensor) -> Tensor:
    """Return a change of the linear predictor, cut off where one Newton step can no longer be trusted."""
    return move.clamp(-max_move(family), max_move(family))


def constant_fit(family: Family, z: Tensor, share: Tensor, offset: Tensor | None, rows: Tensor) -> Tensor:
    """Return the (..., 1) linear predictor, without the offset, of the fit that has no slopes and keeps the total.

    If all the (..., 1) `rows` have the same outcome, the fit expects half a row of the other, and so is finite.
    """
    mean = weighted_mean(z, share)
    neutral = family.inverse(torch.zeros_like(mean))
    constant = family.link(mean.where(family.link(mean.detach()).isfinite(), mean + (neutral - mean) / (rows + 1)))
    if offset is None:
        return constant
    exposure = weighted_mean(family.inverse(offset.where(share > 0, 0)), share)
    return constant - family.link(exposure.where(share.any(-1, keepdim=True), neutral))
