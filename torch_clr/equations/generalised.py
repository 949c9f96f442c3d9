"""Generalised linear models, by iteratively reweighted least squares (IRLS).

`irls` is the Newton loop of every family. It iterates on the rows' linear predictors, and not on coefficients. So a
step can be bounded row by row, and the inner solver may be anything that fits weighted rows: an equation, a ridge
regression with blocks, or a tree's nodes. `Generalised` runs that loop around any equation.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from torch_clr.equations.intercept import Origin, intercept_on
from torch_clr.equations.outliers import TARGET_GAP, outlying_targets
from torch_clr.equations.protocol import (
    Equation,
    Fit,
    FitBySums,
    effective_rows,
    predictions,
    shares_of,
    trimmed_shares,
    weighted_mean,
    with_a_row,
)
from torch_clr.families import Family, family_of
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count, require_positive
from torch_clr.support.notices import warn_if_outermost
from torch_clr.support.tensors import quotient

Fitted = TypeVar("Fitted")
MAX_MOVE = 3.0  # no step moves a row's linear predictor by more than this
CERTAIN = 1e-7  # a row with less than this share of the usual curvature doesn't hold up convergence
_SEPARATED = 1e-4  # with less than this share of the usual curvature on average, the fit separates the classes
_MAX_LINEAR = 40.0  # the steps follow no row's linear predictor farther than this from the constant fit
_PRIOR_ROWS = 3.0  # the weight, in rows, of the prior of an equation that keeps totals
_LOG_ODDS_VARIANCE = 4.0  # the most that the slopes of a shrunken fit are expected to add to that of the log-odds
_SHIFTS = 8  # steps that move an intercept to the observed total, where one step can't
_ROUGH_STEPS = 3  # those of a rough fit
_ROUGH_TOLERANCE = 0.3  # a full fit makes its choices again once its steps are this short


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
        """Return the part of the (..., N) `move` of the linear predictor to take, and update the rule's state.

        A problem's steps are halved whenever they swing back and forth, and are 0 after it has met the rule.
        `curvature` holds the rows' IRLS weights.
        """
        metric = (self.share * (curvature - CERTAIN).clamp(min=0) * move).detach()
        length, along = ((metric * each).sum(-1, keepdim=True) for each in (move.detach(), self.last_move))
        rate = self.rate.where((along >= 0) | (along < -2 * length), self.rate / 2)
        is_separated = weighted_mean(curvature.detach(), self.share) < _SEPARATED
        self.rate, self.last_move = rate * ((rate.square() * length > self.tolerance**2) & ~is_separated), move.detach()
        return rate * move

    def is_met(self) -> bool:
        """Return whether every problem of the batch has stopped."""
        return not self.rate.any()


def irls(
    family: Family,
    working: Callable[[Tensor], tuple[Tensor, Tensor]],
    solve: Callable[[Tensor, Tensor, Fitted | None], tuple[Fitted, Tensor]],
    linear: Tensor,
    steps: int,
    stopping: StoppingRule | None = None,
) -> LastStep[Fitted]:
    """Run iteratively reweighted least squares from the (..., N) predictor `linear`, and return its `LastStep`.

    Gradients pass through all the steps.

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
    """Return the change `move` of a linear predictor, clamped to ±`max_move(family)`."""
    return move.clamp(-max_move(family), max_move(family))


def constant_fit(family: Family, z: Tensor, share: Tensor, offset: Tensor | None, rows: Tensor) -> Tensor:
    """Return the (..., 1) linear predictor, without the offset, of the fit that has no slopes and keeps the total.

    `rows` (..., 1) is the effective sample size. If every `z` is at a bound, such as 0 claims, the fit expects about
    half a row of another outcome, and so is finite.
    """
    mean = weighted_mean(z, share)
    neutral = family.inverse(torch.zeros_like(mean))
    constant = family.link(mean.where(family.link(mean.detach()).isfinite(), mean + (neutral - mean) / (rows + 1)))
    if offset is None:
        return constant
    exposure = weighted_mean(family.inverse(offset.where(share > 0, 0)), share)
    return constant - family.link(exposure.where(share.any(-1, keepdim=True), neutral))


@public("torch_clr.equations")
class Generalised(Equation):
    """Fit a family's target by iteratively reweighted least squares, with `equation` in the place of least squares.

    Each Newton step calls `equation` on the working response, with each row's weight times its curvature. A quadratic
    family needs one call, on `link(z)`. The weights are on the link's scale, and `z` is in the target's own units.
    Gradients reach `y`, `z`, the weights and the offset, through all the steps.

    The fit is finite even where the likelihood has no maximum. If the rows separate the classes, it stops once they
    are all predicted with near certainty. If they all have the same outcome, such as no claims, it is a constant that
    expects half a row of the other outcome. Around an equation that `keeps_totals`, a count or an amount is left out as
    a mistake if it is over ten times all the others, further out than their tail explains, and ten times what the other
    rows predict for it.

    Parameters
    ----------
    equation : Equation
        With `LeastSquares()` the fit has the maximum likelihood. See also `Equation.keeps_totals`.
    family : str or Family
    tolerance : float
        The steps end once they move the linear predictor by less than this, as a root mean square.
    max_steps : int
        A fit that stops here warns.

    Raises
    ------
    ValueError
        If `equation` is not an `Equation` or has a family already, or if `family` is unknown or has several classes.

    Examples
    --------
    >>> from torch_clr.equations import LeastSquares
    >>> y = torch.tensor([[1.0, 0.0], [1.0, 0.0], [1.0, 1.0], [1.0, 1.0]]).double()
    >>> claims = torch.tensor([1.0, 3.0, 4.0, 8.0]).double()
    >>> Generalised(LeastSquares(), "poisson")(y, claims, torch.ones(4).double()).exp().round(decimals=6).tolist()
    [2.0, 3.0]
    """

    def __init__(
        self, equation: Equation, family: str | Family, *, tolerance: float = 1e-7, max_steps: int = 100
    ) -> None:
        super().__init__()
        if not isinstance(equation, Equation) or isinstance(equation, Generalised):
            raise ValueError(f"equation must be an Equation that has no family yet, such as Ridge(), got {equation!r}")
        require_positive("tolerance", tolerance)
        require_count("max_steps", max_steps)
        self.equation, self.family, self.tolerance, self.max_steps = equation, family_of(family), tolerance, max_steps
        if self.family.has_classes:
            raise ValueError(f"one equation can't fit the {self.family.name} family: use a RuleModel or the layer")
        self.degree = equation.degree if self.family.is_quadratic else 2.0
        self.shares_segments, self._is_rough = equation.shares_segments, False

    def forward(self, y: Tensor, z: Tensor, weight: Tensor, offset: Tensor | None = None) -> Tensor:
        """Fit the rows. `offset` (..., N), the logarithm of the exposure, is added to the linear predictor.

        Returns
        -------
        weights : (..., d)
        """
        return self.fitted(y, z, weight, offset).weights.to(y.dtype)

    def fitted(self, y: Tensor, z: Tensor, weight: Tensor, offset: Tensor | None = None) -> Fit:
        """Fit the rows, as `forward` does.

        Returns
        -------
        Fit
            Its values are on the link's scale, without the offset.
        """
        if self.family.is_quadratic:
            return self.equation.fitted(y, _less(self.family.link(z), offset), weight)
        return NewtonFit(self, y, z, weight, offset).result

    def left_out(self, y: Tensor, z: Tensor, weight: Tensor, offset: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Fit the rows, and predict each as if it had been left out of the last Newton step.

        Returns
        -------
        weights : (..., d)
        linear : (..., N)
            On the link's scale, with the offset in it.
        """
        if self.family.is_quadratic:
            weights, linear = self.equation.left_out(y, _less(self.family.link(z), offset), weight)
            return weights, _plus(linear, offset)
        fit = NewtonFit(self, y, z, weight, offset)
        return fit.result.weights, _plus(fit.left_out(), offset)

    def costs(self, prediction: Tensor, z: Tensor) -> Tensor:
        """Return each row's cost, given its linear predictor with the offset in it.

        Returns
        -------
        costs : (..., N)
            The deviance or, for a quadratic family, the costs of `equation` on the link's scale.
        """
        if self.family.is_quadratic:
            return self.equation.costs(prediction, self.family.link(z))
        return self.family.deviance(prediction, z)

    def limits(self, y: Tensor, weight: Tensor) -> Tensor | None:
        """Return the range to which the inner equation clamps each predictor, or None."""
        return self.equation.limits(y, weight)

    def rough(self) -> "Generalised":
        """Return a fit that takes three Newton steps of the rough form of `equation`."""
        rough = Generalised(self.equation.rough(), self.family, tolerance=self.tolerance, max_steps=self.max_steps)
        rough._is_rough = True
        return rough

    def shared(self) -> "Generalised":
        """Return this fit for segments that may share terms, as `Equation.shared` describes."""
        return Generalised(self.equation.shared(), self.family, tolerance=self.tolerance, max_steps=self.max_steps)

    def unknowns(self, dim: int) -> int:
        return self.equation.unknowns(dim)

    def plain_predictors(self, dim: int) -> Sequence[int]:
        return self.equation.plain_predictors(dim)

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor, offset: Tensor | None = None) -> FitBySums | None:
        """Plan one Newton step on all the rows, from the fit on this sample of them.

        Returns
        -------
        FitBySums or None
            None if `equation` can't be fitted from sums. Its `response` method gives what to sum.
        """
        if not self.family.is_quadratic:
            return NewtonFit(self, y, z, weight, offset).by_sums()
        if (plan := self.equation.by_sums(y, _less(self.family.link(z), offset), weight)) is None:
            return None
        return FitBySums(plan.solve, working=lambda y, z, offset: plan.response(y, _less(self.family.link(z), offset)))

    def extra_repr(self) -> str:
        return f"family={self.family!r}"


class NewtonFit:
    """The fit of a `Generalised` model whose family is not quadratic, which the constructor makes by IRLS.

    A few steps with rough choices of predictors come first, and a `rough` model stops there. Otherwise the choices are
    made again, and the steps go on to convergence. A fit that does not converge warns.

    A target that the link can't reach, such as a count of 0 or a certain event, is shrunk towards the constant fit.
    That acts like a few added rows which follow the constant fit, and gives the likelihood a maximum.

    Attributes
    ----------
    result : Fit
        The last step's fit. If the equation `keeps_totals`, its intercept has been moved to keep the observed total.
    constant, rows, strength : (..., 1)
        The linear predictor of the fit without slopes, less the offset; the number of rows that the evidence is worth;
        and the share of the way to that fit by which a target is shrunk.
    usual_curvature : (..., 1)
        The mean curvature at the constant fit. Dividing by it keeps the weights in units of rows.
    """

    def __init__(self, model: Generalised, y: Tensor, z: Tensor, weight: Tensor, offset: Tensor | None) -> None:
        family, z, weight = model.family, z.double(), weight.double()
        self.model, self.family, self.y = model, family, y.double()
        self.offset = offset = None if offset is None else offset.double()
        mistakes = self._mistaken_targets(z, weight) if family.has_log_link and model.equation.keeps_totals else None
        self.weight = weight = weight if mistakes is None else weight * ~mistakes
        pooled = weight.sum(-2, keepdim=True) if model.shares_segments else weight
        self.share, self.counted = shares_of(pooled), pooled > 0
        self.rows, added_rows = effective_rows(trimmed_shares(self.share)), _PRIOR_ROWS * model.equation.keeps_totals
        self.constant = constant_fit(family, z, self.share, offset, self.rows)
        is_one_sided = ~family.link(weighted_mean(z, self.share).detach()).isfinite()
        self.strength = (added_rows / (self.rows + added_rows)).masked_fill(is_one_sided, 1)
        expected = family.inverse(at_constant := _plus(self.constant, offset))
        self.usual_curvature = _mean_or(family.working(at_constant, expected)[1], self.share, 1.0)
        # A row of weight 0 stays at the constant fit, with nothing to pull it away.
        self.target = self._shrunk(z, offset).where(self.counted, expected)

        self.equation = self._held(model.equation.rough(), self.constant.expand_as(self.target))
        # Halfway to its own outcome, no row is so far off that the first step overshoots.
        linear = _less(family.link((self.target + expected) / 2), offset)
        if model._is_rough:
            self.last = self._steps(linear, _ROUGH_STEPS, None)
        else:
            # Further steps would separate events where they can, and leave no noise by which to judge a predictor.
            count = _ROUGH_STEPS - 1 if family.has_events else model.max_steps
            linear = self._steps(linear, count, StoppingRule(self.share, _ROUGH_TOLERANCE)).linear
            self.equation = self._held(model.equation, linear)
            self.last = self._steps(linear, model.max_steps + 1, StoppingRule(self.share, model.tolerance))
            if not self.last.has_converged:
                warn_if_outermost(f"a generalised linear fit did not converge in {model.max_steps} Newton steps")
        self.result = self._with_total_of(z, expected) if model.equation.keeps_totals else self.last.fit
        if mistakes is not None and self.result.set_aside is not None:
            mistakes = mistakes.squeeze(-2) if model.shares_segments else mistakes
            self.result = replace(self.result, set_aside=self.result.set_aside | mistakes)

    def left_out(self) -> Tensor:
        """Return each row's (..., N) linear predictor, less the offset, as if the last step had left the row out."""
        left_out = self.equation.left_out(self.y, self.last.response, self.weight * self.last.curvature)[1]
        # One step can't tell how far a fit without an influential row would move, so its estimate is bounded.
        return self.result.values + bounded(self.family, left_out - self.last.fit.values) * (self.weight > 0)

    def by_sums(self) -> FitBySums | None:
        """Return a plan for one more step on a larger table, or None if the equation can't be fitted from sums."""
        stepped = self.last.fit
        if (plan := self.equation.by_sums(self.y, self.last.response, self.weight * self.last.curvature)) is None:
            return None

        def working(y: Tensor, z: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor]:
            linear = predictions(y.double(), stepped.weights, stepped.limits)
            response, curvature = self._working(linear, self._shrunk(z, offset), offset)
            response, factor = plan.response(y, response)
            return response, factor * curvature

        return FitBySums(lambda losses: plan.solve(losses) + (self.result.weights - stepped.weights), working=working)

    def _mistaken_targets(self, z: Tensor, weight: Tensor) -> Tensor:
        """Return the (..., N) mask of the counts or amounts that are far beyond all others, and beyond their forecast.

        One such row would decide every slope and the total. A rough fit, which is to wait for nothing, leaves them out
        without making the forecast.
        """
        pooled = weight.sum(-2, keepdim=True) if self.model.shares_segments else weight
        share = with_a_row(trimmed_shares(shares_of(pooled)))
        is_suspect = outlying_targets(with_a_row(z), share, are_amounts=True)[..., : z.shape[-1]]
        if self.model._is_rough or not is_suspect.any():
            return is_suspect
        others = self.model.rough()(self.y, z, pooled * ~is_suspect, self.offset)
        return is_suspect & (z > TARGET_GAP * self.family.inverse(_plus(predictions(self.y, others), self.offset)))

    def _shrunk(self, z: Tensor, offset: Tensor | None) -> Tensor:
        """Return `z`, with each value that the link can't reach moved towards the constant fit's prediction."""
        strength = self.strength * self.family.link(z.detach()).isinf()
        return z + strength * (self.family.inverse(_plus(self.constant, offset)) - z)

    def _working(
        self, linear: Tensor, target: Tensor, offset: Tensor | None, observed: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Return what `Family.working` does, with the response less the offset and the usual curvature as the unit."""
        response, curvature = self.family.working(_plus(linear, offset), target, observed)
        return _less(response, offset), curvature / self.usual_curvature

    def _held(self, equation: Equation, linear: Tensor) -> Equation:
        """Return `equation` with the choices that it makes on the working response at `linear` held fixed."""
        response, curvature = self._working(linear, self.target, self.offset, observed=False)
        # Events that are nearly separated leave small residuals, so their own error would ask for no shrinkage.
        information = self.usual_curvature * self.rows * _mean_or(curvature, self.share, 1.0)
        least_ridge = self.family.has_events / (_LOG_ODDS_VARIANCE * information.clamp(min=CERTAIN))
        return equation.held(self.y, response, self.weight, curvature, least_ridge)

    def _steps(self, linear: Tensor, count: int, stopping: StoppingRule | None) -> LastStep[Fit]:
        """Take at most `count` Newton steps from `linear` with the held equation."""

        def solve(response: Tensor, curvature: Tensor, _: Fit | None) -> tuple[Fit, Tensor]:
            fit = self.equation.fitted(self.y, response, self.weight * curvature)
            values = fit.values.clamp(self.constant - _MAX_LINEAR, self.constant + _MAX_LINEAR)
            return fit, values.where(self.counted, self.constant)

        working = partial(self._working, target=self.target, offset=self.offset)
        return irls(self.family, working, solve, linear, count, stopping)

    def _with_total_of(self, z: Tensor, expected: Tensor) -> Fit:
        """Return the last step's fit, with the intercept moved so that the mean prediction is the mean of `z`.

        `expected` holds the constant fit's predictions. Rows whose outcomes are all at one bound, such as no events,
        can't be matched, and keep their intercept.
        """
        family, fit, share = self.family, self.last.fit, shares_of(self.weight)
        linear = _plus(fit.values.where(self.counted, self.constant), self.offset)
        mean = _mean_or(expected, self.share, family.inverse(self.constant))
        observed = _mean_or(z, share, mean)
        can_match = family.link(observed.detach()).isfinite()
        goal, shift = family.link(observed.where(can_match, mean)), torch.zeros_like(observed)
        for _ in range(1 if self.model._is_rough or family.has_log_link else _SHIFTS):
            shift = shift + (goal - family.link(_mean_or(family.inverse(linear + shift), share, mean)))
            shift = shift.nan_to_num(0, 0, 0) * can_match
        intercept = intercept_on(self.y, self.share, Origin.of(self.y, z).intercept)
        level = weighted_mean(predictions(self.y, intercept.double()), self.share)
        shift = shift * (level != 0)
        of_rows = (shift * (self.weight > 0)).sum(-2, keepdim=True) if self.model.shares_segments else shift
        weights = fit.weights + quotient(intercept * shift, level)
        return replace(fit, weights=weights, values=fit.values + of_rows)


def _plus(linear: Tensor, offset: Tensor | None) -> Tensor:
    return linear if offset is None else linear + offset


def _less(linear: Tensor, offset: Tensor | None) -> Tensor:
    return linear if offset is None else linear - offset


def _mean_or(values: Tensor, share: Tensor, otherwise: Tensor | float) -> Tensor:
    """Return the (..., 1) weighted mean, or `otherwise` where no row has a weight."""
    return weighted_mean(values, share).where(share.any(-1, keepdim=True), otherwise)
