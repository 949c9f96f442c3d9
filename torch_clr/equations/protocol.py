"""The interface through which a search fits given rows, and the weighted sums that all equations use."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from torch_clr.losses import TermLosses
from torch_clr.stored.pickles import public
from torch_clr.support.tensors import block_size, quotient

FORCED = 1e-4  # the fit must pass through a row whose leverage is this close to 1
_BLOCK = 2**18
_HEAVIEST = 2.0  # a trimmed weight is at most this many times the mean weight


@dataclass(frozen=True, eq=False)
class LevelEffects:
    """The (L,) `effects` of the levels of the category at `place`, in one `segment` or, if that is None, in all."""

    place: int
    segment: int | None
    effects: Tensor


@dataclass(frozen=True, eq=False)
class Fit:
    """The coefficients that an equation finds on some weighted rows, with the fitted values and the limits.

    Attributes
    ----------
    weights : (..., d)
    values : (..., N)
        The equation's value on each row. Segments that share an equation also share these values, as (..., 1, N).
    limits : (..., d, 2) or None
        As `Equation.limits` describes them.
    blocks : tuple of LevelEffects
        What categories that were offered as blocks add to the values.
    set_aside : (..., N) bool or None
        The rows that were taken for mistakes, and left out of the fit.
    """

    weights: Tensor
    values: Tensor
    limits: Tensor | None = None
    blocks: tuple[LevelEffects, ...] = ()
    set_aside: Tensor | None = None


@public("torch_clr.equations")
@dataclass(frozen=True, eq=False)
class FitBySums:
    """A fit that needs only one loss matrix, and so can take any number of rows in one pass.

    Attributes
    ----------
    solve : callable
        From the `TermLosses` of the rows, (..., d + 1, d + 1), to the (..., d) weights.
    damping : callable, optional
        From `y` (..., N, d) and the response (..., N) to a (..., N) factor on each row's weight in that matrix.
    working : callable, optional
        From `y`, `z` and the offset (or None) to the response that replaces `z` in that matrix, and the curvature,
        which is one more factor on each row's weight. A Newton step needs this.
    """

    solve: Callable[[TermLosses], Tensor]
    damping: Callable[[Tensor, Tensor], Tensor] | None = None
    working: Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]] | None = None

    def response(self, y: Tensor, z: Tensor, offset: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the working response (by default `z`) and the factor that multiplies each row's weight.

        Returns
        -------
        response, factor : (..., N)
        """
        response, factor = (z, torch.ones_like(z)) if self.working is None else self.working(y, z, offset)
        return response, factor if self.damping is None else factor * self.damping(y, response)


@public("torch_clr.equations")
class Equation(nn.Module):
    """Fits weighted rows, and says what each row costs. A subclass needs only `forward`, and may replace `costs`.

    All tensors are float64, and their leading dimensions broadcast. A row of weight 0 must not count.

    Attributes
    ----------
    degree : float
        The power of the residual that a cost grows with. The search on real columns averages this root of the costs,
        which one outlier moves less.
    takes_offsets : bool
        Whether adding a constant to `z` or to a predictor only moves the intercept. Then large offsets are taken out
        before the fit, and put back after it.
    keeps_totals : bool
        Whether `Generalised` should make the predicted total equal the observed one, and use a weak prior that keeps
        the predictions off 0 and 1. Otherwise it finds the maximum-likelihood fit, as far as this equation does.
    shares_segments : bool
        Whether the last batch dimension of `weight` holds segments that are fitted together. See `shared`.
    keeps_predictors : bool
        Whether every predictor that varies gets a coefficient. See `constrained`.
    """

    degree: float = 1.0
    takes_offsets: bool = False
    keeps_totals: bool = False
    shares_segments: bool = False
    keeps_predictors: bool = False

    def forward(self, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        """Fit `y` (..., N, d) to `z` (..., N), with the rows' `weight` (..., N).

        Returns
        -------
        weights : (..., d)

        Raises
        ------
        NotImplementedError
            If a subclass has not defined it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(y, z, weight)")

    def costs(self, prediction: Tensor, z: Tensor) -> Tensor:
        """Return each row's cost, where `prediction` is `y @ weights`.

        Returns
        -------
        costs : (..., N)
            At least 0. By default they are the squared errors.
        """
        return (prediction - z).square()

    def fitted(self, y: Tensor, z: Tensor, weight: Tensor) -> Fit:
        """Fit the rows, as `forward` does.

        Returns
        -------
        Fit
            The weights, with their limits and their values on the rows.
        """
        weights, limits = self(y, z, weight), self.limits(y, weight)
        return Fit(weights, predictions(y, weights, limits), limits)

    def left_out(self, y: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Fit the rows and predict each of them, if possible as though it had been left out of the fit.

        Returns
        -------
        weights : (..., d)
        predictions : (..., N)
            Also for the rows of weight 0.
        """
        fit = self.fitted(y, z, weight)
        return fit.weights, fit.values

    def limits(self, y: Tensor, weight: Tensor) -> Tensor | None:
        """Return the range to which the fit on these rows clamps each predictor.

        Returns
        -------
        limits : (..., d, 2) or None
            The least and the greatest value. None, the default, means that the equation extrapolates.
        """
        return None

    def rough(self) -> "Equation":
        """Return a cheaper approximation of this equation, for the early rounds of a search.

        Returns
        -------
        Equation
            One that is cheaper to fit and has the same costs. By default it is this one.
        """
        return self

    def shared(self) -> "Equation":
        """Return the equation for S segments that share no row, which may learn from each other.

        That equation is called with `y` (..., 1, N, d), `z` (..., 1, N) and `weight` (..., S, N), and gives each
        segment's whole equation. By default it is this equation, which fits each segment by itself.
        """
        return self

    def constrained(self, signs: Sequence[int], required: Sequence[int]) -> "Equation":
        """Return this equation with constraints on its coefficients. The estimators' constraints come through here.

        Parameters
        ----------
        signs : sequence of d int
            1 for a column of `y` whose coefficient must not be negative, -1 if it must not be positive, and else 0.
        required : sequence of int
            The columns of `y` that no selection may leave out.

        Returns
        -------
        Equation

        Raises
        ------
        ValueError
            If the equation can't keep the constraints. By default it keeps no sign.
        """
        if any(signs):
            raise ValueError(f"{type(self).__name__} can't keep the sign of a coefficient, as Select can")
        if len(required) and not self.keeps_predictors:
            raise ValueError(f"{type(self).__name__} may leave out a required predictor, as Select does not")
        return self

    def held(self, y: Tensor, z: Tensor, weight: Tensor, curvature: Tensor, least_ridge: Tensor) -> "Equation":
        """Return this equation with its discrete choices, such as the subset of predictors, fixed for an IRLS loop.

        The choices are made on the working response `z` of one step, with the rows' `weight` and IRLS `curvature`. An
        equation that tunes a ridge on standardised slopes takes at least `least_ridge` (..., 1) times their number.

        Returns
        -------
        Equation
            One that keeps those choices, so that further steps converge. By default it is this one.
        """
        return self

    def unknowns(self, dim: int) -> int:
        """Return how many coefficients a fit on few rows estimates, which bounds how few rows a rule may cover.

        Returns
        -------
        int
        """
        return dim

    def plain_predictors(self, dim: int) -> Sequence[int]:
        """Return the indices of the untransformed predictors among `dim`, on which a search rates its first guesses.

        Returns
        -------
        sequence of int
            Columns of `y`. By default it is all of them.
        """
        return range(dim)

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums | None:
        """Return a `FitBySums`, which fits a far larger table in one pass, given these rows as a sample of it.

        Returns
        -------
        FitBySums or None
            None if the fit can't be made from sums.
        """
        return None

    def _with(self, **changes: object) -> Self:
        """Return a shallow copy with other values for some attributes."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


def with_a_row(values: Tensor) -> Tensor:
    """Return the (..., N) values as they are, or a single 0 if N is 0, so that reductions have a row."""
    return values if values.shape[-1] else nn.functional.pad(values, (0, 1))


def predictions(y: Tensor, weights: Tensor, limits: Tensor | None = None) -> Tensor:
    """Return the (..., N) products of the rows `y` (..., N, d), clamped to any `limits`, and (..., d) coefficients."""
    if limits is not None:
        low, high = limits.unsqueeze(-3).unbind(-1)
        blocks = in_blocks(-2, max(low.numel() * y.shape[-2], y.numel()), y)
        return joined([predictions(rows.clamp(low, high), weights) for (rows,) in blocks], -1)
    if y.ndim > 2 and y.shape[-3] == 1 and weights.ndim > 1:
        return weights @ y.squeeze(-3).mT
    return (weights.unsqueeze(-2) @ y.mT).squeeze(-2)


def in_blocks(dim: int, elements: int, *tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Return tuples of matching pieces of the `tensors`, split along `dim` to bound the memory of some work.

    `elements` is the number of elements that the work would need for the whole tensors.
    """
    count = -(-elements // block_size(_BLOCK, tensors[0].device))
    return [tensors] if count <= 1 else zip(*(each.chunk(count, dim) for each in tensors), strict=True)


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    """Return the results for the blocks of `in_blocks` as one tensor."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def shares_of(weight: Tensor) -> Tensor:
    """Return the (..., N) weights in float64, scaled to sum to 1 unless they are all 0."""
    return quotient(wide := weight.double(), wide.sum(-1, keepdim=True))


def trimmed_shares(share: Tensor) -> Tensor:
    """Return the (..., N) shares of the weight, capped at twice their mean and scaled to sum to 1 again.

    So a few heavy rows don't outweigh all the others.
    """
    return shares_of(share.minimum(_HEAVIEST / (share > 0).sum(-1, keepdim=True).clamp(min=1).to(share.dtype)))


def effective_rows(share: Tensor) -> Tensor:
    """Return Kish's effective sample size (..., 1) of rows with these (..., N) shares, or 1 if all are 0."""
    squares = share.square().sum(-1, keepdim=True)
    return (squares + (squares == 0)).reciprocal()


def weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    """Return the (..., 1) weighted mean of (..., N) values, or 0 if no row has a weight."""
    total = weight.sum(-1, keepdim=True)
    return quotient((values * weight).sum(-1, keepdim=True), total)
