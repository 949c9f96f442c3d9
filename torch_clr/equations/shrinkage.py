"""A ridge regression whose penalties the rows themselves set, one for each term and one for each block.

Each coefficient has a normal prior, whose variance maximises the marginal likelihood, as in sparse Bayesian learning
(Tipping 2001). So a clear effect goes almost unshrunk, and a doubtful one fades. Every step is differentiable.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import diagonal
from torch_clr.equations.protocol import predictions
from torch_clr.equations.random_effects import Block, LevelEquations
from torch_clr.losses import PenalisedFit, gram, quadratic_forms

_FIRST_PENALTY = 0.1  # in rows, for as many terms as rows
_ROUNDING = 1e-12  # a variance below this share of the mean square is the rounding of the sums
_FORCED = 1e-4  # the fit must pass through a row whose leverage is this close to 1
_MOST_LEVEL_LEVERAGE = 0.9  # the leverages of several blocks are added up, which can overstate them
_TINY = 1e-200


@dataclass(frozen=True, eq=False)
class Penalties:
    """The (..., P) penalties on the squares of the coefficients, and the (B,) on those of the blocks' effects."""

    terms: Tensor
    blocks: Tensor


@dataclass(frozen=True, eq=False)
class Solution:
    """The (..., P) `coefficients` and the (L,) `effects` of the levels under some `penalties`.

    Attributes
    ----------
    inverse : (..., P, P)
        The coefficients' part of the inverse of the penalised matrix.
    loss : (..., 1)
        The weighted sum of the squared residuals.
    level_freedom : (L,)
        How far the rows determine each effect, from 0 to 1.
    """

    penalties: Penalties
    coefficients: Tensor
    effects: Tensor
    inverse: Tensor
    loss: Tensor
    level_freedom: Tensor


@dataclass(frozen=True, eq=False)
class Regression:
    """The regression of `z` (..., N) on `columns` (..., N, P) and on some blocks, with the rows' `mass` (..., N).

    The first `intercepts` columns share no rows, and are never penalised. The mass adds up to the number of rows that
    the evidence is worth. `added_loss` (..., 1) counts as a part of the loss, when the noise is estimated.
    """

    columns: Tensor
    z: Tensor
    mass: Tensor
    intercepts: int
    blocks: Sequence[Block] = ()
    added_loss: Tensor | float = 0.0

    @cached_property
    def _values(self) -> Tensor:
        return torch.cat([-self.z.expand(self.columns.shape[:-1]).unsqueeze(-1), self.columns], -1)

    @cached_property
    def _products(self) -> Tensor:
        return gram(self._values, self.mass)

    @cached_property
    def _levels(self) -> tuple[LevelEquations, Tensor]:
        levels = LevelEquations.of(self.blocks, self.mass)
        return levels, levels.sums(self._values) * self.kept_columns

    @cached_property
    def rows(self) -> Tensor:
        """(..., 1): the total mass."""
        return self.mass.sum(-1, keepdim=True)

    @cached_property
    def variances(self) -> Tensor:
        """(..., P): each column's variance about the intercepts, which is exactly 0 for a constant column."""
        squares, cross = diagonal(self._products)[..., 1:], self._products[..., 1 : self.intercepts + 1, 1:]
        left = squares - _ratio(cross.square(), squares[..., : self.intercepts, None]).sum(-2)
        return _ratio(left.where(left > _ROUNDING * squares, 0), self.rows)

    @cached_property
    def kept_columns(self) -> Tensor:
        """(..., P + 1): the target, the intercepts and the columns that vary."""
        return pad(self.variances[..., self.intercepts :] > 0, (self.intercepts + 1, 0), value=True)

    @cached_property
    def _matrices(self) -> Tensor:
        return self._products * (self.kept_columns.unsqueeze(-1) & self.kept_columns.unsqueeze(-2))

    def first_penalties(self) -> Penalties:
        """Return weak penalties on the terms, and those that the blocks have."""
        blocks = torch.stack([block.penalty for block in self.blocks]) if self.blocks else self.z.new_zeros(0)
        # Where the rows are ample, even a weak penalty could hide the difference of two nearly equal columns.
        crowding = _ratio((self.variances > 0).sum(-1, keepdim=True), self.rows).clamp(max=1)
        return Penalties(_FIRST_PENALTY * crowding**4 * self.variances, blocks)

    def solved(self, penalties: Penalties) -> Solution:
        matrices, effects = self._matrices, penalties.blocks
        if self.blocks:
            levels, sums = self._levels
            penalised = levels.penalised(penalties.blocks)
            by_level = penalised.solved(sums)
            matrices = matrices - sums.mT @ by_level
        fit = PenalisedFit(matrices, penalties.terms)
        coefficients, inverse, loss = fit.coefficients, fit.inverse(), fit.loss().unsqueeze(-1)
        if not self.blocks:
            return Solution(penalties, coefficients, effects, inverse, loss, effects)
        ridge, effects = penalties.blocks[levels.owner], -by_level[:, 0] - by_level[:, 1:] @ coefficients
        freedom = 1 - ridge * (penalised.variances + (by_level[:, 1:] @ inverse * by_level[:, 1:]).sum(-1))
        return Solution(penalties, coefficients, effects, inverse, loss - ridge @ effects.square(), freedom)

    def updated(self, found: Solution, pooling: float) -> Penalties:
        """Return the penalties after one of MacKay's fixed-point updates.

        `pooling` is the weight of the terms' common prior variance in each term's own, where the term's own estimate
        has a weight of at most 1.
        """
        varies = self.variances > 0
        variances = self.variances.where(varies, 1)
        freedom = (1 - found.penalties.terms * diagonal(found.inverse)).clamp(min=0) * varies
        used = freedom.sum(-1, keepdim=True) + found.level_freedom.sum() + (self._intercept_sizes > 0).sum(-1, True)
        loss = found.loss.clamp(min=0) + self.added_loss + 1e-15 * self._products[..., 0, :1] + _TINY
        noise = loss / (self.rows - used).clamp(min=1)
        squares, blocks = found.coefficients.square() * self.variances, found.penalties.blocks
        least = noise / (self.rows + 1)
        common = common_variance(squares, freedom, found.penalties.terms / variances, least)
        if self.blocks:
            levels = self._levels[0]
            block_freedom, block_squares = levels.by_block(found.level_freedom), levels.by_block(found.effects.square())
            blocks = noise * (block_freedom.clamp(min=0) + 1e-3) / (block_squares + 1e-3 * least)
        prior = (squares + pooling * common).where(varies, 1) / (freedom + pooling)
        return Penalties(noise * self.variances / prior, blocks)

    def residuals(self, found: Solution) -> Tensor:
        """Return the (..., N) residuals, also of the rows without mass."""
        residuals = self.z - predictions(self.columns, found.coefficients)
        return residuals - self._levels[0].of_rows(found.effects).sum(0) if self.blocks else residuals

    def left_out(self, found: Solution, residuals: Tensor) -> Tensor:
        """Return each row's (..., N) residual as if the row had been left out of the fit, with the penalties held.

        The other rows can't predict a row that alone decides a coefficient, so its residual is its `z`. With blocks,
        a row's leverage is taken as the sum of the leverages that the columns and each block give the row.
        """
        inverse = PenalisedFit(self._matrices, found.penalties.terms).inverse() if self.blocks else found.inverse
        free = 1 - self.mass * quadratic_forms(self.columns * self.kept_columns[..., None, 1:], inverse)
        if self.blocks:
            levels = self._levels[0]
            by_levels = levels.of_rows(found.level_freedom / (levels.sizes + _TINY)).sum(0) * self.mass
            free = (free - by_levels).maximum(free * (1 - _MOST_LEVEL_LEVERAGE))
        return (residuals / free.clamp(min=_FORCED)).where(free > _FORCED, self.z)

    def effects(self, found: Solution) -> list[Tensor]:
        """Return the effects of each block's own levels."""
        return [pad(found.effects, (0, 1))[places] for places in self._levels[0].places] if self.blocks else []

    @cached_property
    def _intercept_sizes(self) -> Tensor:
        return diagonal(self._products)[..., 1 : self.intercepts + 1]


def common_variance(squares: Tensor, freedom: Tensor, precisions: Tensor, least: Tensor) -> Tensor:
    """Return the (..., 1) prior variance that P standardised coefficients have in common.

    It is a mean of their (..., P) `squares` for each degree of `freedom`. Their present prior `precisions`, on any
    scale, weigh that mean, so that large coefficients count least. With no evidence it tends to `least` (..., 1).
    """
    share = _ratio(precisions * (precisions > 0).sum(-1, keepdim=True), precisions.sum(-1, keepdim=True))
    return ((share * squares).sum(-1, keepdim=True) + least) / ((share * freedom).sum(-1, keepdim=True) + 1)


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    """Divide by a sum that may be empty. Adding a tiny number instead would overflow the second derivatives."""
    return part / (whole + (whole == 0))
