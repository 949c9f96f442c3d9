"""A ridge regression whose penalties the rows themselves set, one for each term and one for each block.

Each coefficient has a normal prior, whose variance maximises the marginal likelihood, as in sparse Bayesian learning
(Tipping 2001). So a clear effect goes almost unshrunk, and a doubtful one fades. Every step is differentiable.

A block holds one effect for each level of a category, and its effects are shrunk together as random effects are. It is
given by each row's level and not by indicator columns, so it may have any number of levels. Blocks belong to a single
problem, and have no batch dimensions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import LEAST_VARIANCE, diagonal, restricted
from torch_clr.equations.protocol import FORCED, predictions
from torch_clr.equations.subsets import LARGE
from torch_clr.losses import PenalisedFit, gram, homogeneous, quadratic_forms, solve
from torch_clr.support.tensors import added_at, quotient, summed_by

MAX_CROSSED_LEVELS = 1000  # of all blocks but the largest, only this many of the commonest levels get an effect
_MOST_CELLS = 3 * 10**7  # in the table that crosses those levels with all levels
_SEGMENT_SURCHARGE = 4.0  # what a block adds to its price if it holds in one segment only
_MOST_NEW_BLOCKS = 6  # of one category in one round, since a fit's work grows with the square of the blocks
_LADDER = (-12, 12, 13)  # the first and the last power of 2 among the penalties that a block is rated at
_FIRST_PENALTY = 0.1  # in rows, for as many terms as rows
_REQUIRED_PENALTY = 0.1  # in rows
_EXCHANGES = 10  # rounds in which a coefficient that was held at 0 for its sign may be freed again
_MOST_LEVEL_LEVERAGE = 0.9  # the leverages of several blocks are added up, which can overstate them
_TINY = 1e-200


@dataclass(frozen=True, eq=False)
class Category:
    """A categorical column that may enter an equation as a block: one shrunken effect for each level.

    Attributes
    ----------
    codes : (N,) int64
        Each row's level, from 0. A row with the code `levels` gets no effect.
    levels : int
    price : float
        How far the block must raise twice the marginal log-likelihood to earn its place.
    is_number : bool
        Whether the column is also offered as a number. The block then takes only what the number's terms leave.
    is_required : bool
        Whether the block on all rows stays, whatever its evidence.
    """

    codes: Tensor
    levels: int
    price: float
    is_number: bool = False
    is_required: bool = False


@dataclass(frozen=True, eq=False)
class Block:
    """The random effects of one categorical column, the one at index `place` among those offered.

    `scope` is 0 for all rows, or s + 1 for segment s alone. `codes` (N,) are the rows' levels, with `levels` for a row
    that gets no effect. The ridge `penalty` is in units of rows.
    """

    place: int
    scope: int
    codes: Tensor
    levels: int
    penalty: Tensor


class LevelEquations:
    """The normal equations of some blocks' effects, on rows with the (N,) `mass`.

    The largest block must come first. Its levels share no rows, so it is eliminated without forming its matrix.

    Attributes
    ----------
    codes : (B, N) int64
        Each row's level in each block, among all L levels. L itself stands for no level.
    places : tuple of int64 tensors
        For each block, where its levels are among the L.
    owner, sizes : (L,) int64, (L,)
        Each level's block, and the mass of its rows.
    crossed : (R, L)
        The mass that each of the R levels outside the first block shares with each level.
    """

    def __init__(self, blocks: Sequence[Block], mass: Tensor) -> None:
        counts, first = [block.levels for block in blocks], blocks[0].levels
        sizes = torch.cat([summed_by(block.codes, mass, block.levels + 1)[:-1] for block in blocks])
        most = min(MAX_CROSSED_LEVELS, _MOST_CELLS // len(sizes))
        commonest = first + sizes[first:].argsort(descending=True, stable=True)[:most]
        kept = torch.cat([torch.arange(first, device=mass.device), commonest.sort().values])
        total, rest = len(kept), len(kept) - first
        renumbered = torch.full_like(sizes, total, dtype=torch.int64)
        renumbered[kept] = torch.arange(total, device=mass.device)
        self.places = renumbered.tensor_split(list(accumulate(counts[:-1])))
        by_block = [pad(own, (0, 1), value=total)[each.codes] for own, each in zip(self.places, blocks, strict=True)]
        codes, crossed = torch.stack(by_block), mass.new_zeros((rest + 1) * (total + 1))
        for own in codes[1:]:
            crossed = added_at(crossed, ((own - first) * (total + 1) + codes).flatten(), mass.repeat(len(codes)))
        self.mass, self.codes, self.crossed = mass, codes, crossed.view(rest + 1, total + 1)[:-1, :-1]
        self.owner, self.sizes = torch.repeat_interleave(kept.new_tensor(counts))[kept], sizes[kept]

    def sums(self, values: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return the (L, w) weighted sums by level of the (n, w) `values` of these rows."""
        total, weighted = values.new_zeros(len(self.sizes) + 1, values.shape[-1]), values * self.mass[rows, None]
        for codes in self.codes[:, rows]:
            total = added_at(total, codes, weighted)
        return total[:-1]

    def of_rows(self, by_level: Tensor) -> Tensor:
        """Return the (blocks, N) value of each row's level in each block, from the (L,) values of all levels."""
        return pad(by_level, (0, 1))[self.codes]

    def by_block(self, by_level: Tensor) -> Tensor:
        """Return the (B,) sums of (L,) values over each block's levels."""
        return summed_by(self.owner, by_level, len(self.codes))


class PenalisedLevels:
    """The inverse of the matrix of `levels` with the blocks' (B,) ridge `penalties` added.

    It is held in the parts that eliminating the first block's F levels leaves.

    Attributes
    ----------
    pivots : (F, 1)
        The diagonal of the first block.
    coupling : (F, R)
        The first block's products with the other levels, over the pivots.
    inverse : (R, R)
        The inverse of the Schur complement.
    """

    def __init__(self, levels: LevelEquations, penalties: Tensor) -> None:
        crossed, ridge, first = levels.crossed, penalties[levels.owner], len(levels.sizes) - len(levels.crossed)
        self.pivots = (levels.sizes + ridge)[:first, None]
        self.coupling = crossed[:, :first].mT / self.pivots
        rest = crossed[:, first:] + torch.diag_embed(ridge[first:]) - crossed[:, :first] @ self.coupling
        self.inverse = solve(rest, torch.diag_embed(torch.ones_like(ridge[first:])))

    def solved(self, sums: Tensor) -> Tensor:
        """Return the (L, w) effects that fit columns with these (L, w) sums by level."""
        first, rest = sums.tensor_split([len(self.pivots)])
        rest = self.inverse @ (rest - self.coupling.mT @ first)
        return torch.cat([first / self.pivots - self.coupling @ rest, rest])

    def variances(self) -> Tensor:
        """Return the (L,) diagonal of the inverse of the levels' penalised matrix."""
        first = 1 / self.pivots[:, 0] + (self.coupling @ self.inverse * self.coupling).sum(-1)
        return torch.cat([first, diagonal(self.inverse)])


def first_blocks(categories: Sequence[Category], like: Tensor) -> list[Block]:
    """Return the blocks that a fit starts with: one on all rows for each category that is not also a number.

    Each has a penalty of one row, with the dtype and device of `like`.
    """
    offered = [(place, each) for place, each in enumerate(categories) if not each.is_number]
    return _sorted([Block(place, 0, each.codes, each.levels, like.new_ones(())) for place, each in offered])


@torch.no_grad()
def revised_blocks(
    categories: Sequence[Category],
    blocks: Sequence[Block],
    effects: Sequence[Tensor],
    residuals: Tensor,
    mass: Tensor,
    inside: Tensor,
    may_enter: bool,
) -> list[Block]:
    """Return the `blocks` that are required, or whose `effects` raise the marginal likelihood by their price.

    With `may_enter`, each category may also add the blocks that most exceed their price: one on all rows, or one in
    each of a few segments.

    `residuals` and `mass` are (N,), and `inside` (A, N) marks the rows of each scope.
    """
    scale, kept = max(float(mass.sum()) / LARGE, 1), []
    surcharges = _SEGMENT_SURCHARGE * (torch.arange(len(inside), device=mass.device) > 0)
    for block, own in zip(blocks, effects, strict=True):
        evidence, _ = _evidence(block.codes[None], block.levels, residuals + pad(own, (0, 1))[block.codes], mass)
        category = categories[block.place]
        if (category.is_required and not block.scope) or evidence > scale * (category.price + surcharges[block.scope]):
            kept.append(block)
    for place, category in enumerate(categories if may_enter else ()):
        codes = category.codes.where(inside, category.levels)
        evidence, penalties = _evidence(codes, category.levels, residuals, mass)
        surplus = evidence - scale * (category.price + surcharges)
        surplus[[block.scope for block in blocks if block.place == place]] = 0
        best = surplus.argsort(descending=True, stable=True)[:_MOST_NEW_BLOCKS]
        scopes = best[surplus[best] > 0].tolist()
        # Segments share no rows, so a segment's block competes only with the block on all rows.
        scopes = [0] if scopes[:1] == [0] else [scope for scope in scopes if scope]
        kept += [Block(place, scope, codes[scope], category.levels, penalties[scope]) for scope in scopes]
    return _sorted(kept)


def unexplained_factor(categories: Sequence[Category], blocks: Sequence[Block], inside: Tensor) -> Tensor | float:
    """Return a (N,) factor on the rows' weights, below 1 where a row's level is too rare to get an effect.

    Such a row's residual includes its unknown effect, so its variance is that of the noise and of the block together.
    `inside` (A, N) marks the rows of each scope. Without blocks the result is the number 1.
    """
    lacks = ((categories[each.place].codes == each.levels) & inside[each.scope] for each in blocks)
    return 1 / (1 + sum(rows / block.penalty for rows, block in zip(lacks, blocks, strict=True)))


def _evidence(codes: Tensor, levels: int, residuals: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
    """Return how far each of A blocks raises twice the marginal log-likelihood of the residuals, and its best penalty.

    Both are (A,). `codes` (A, N) has each row's level in each block, with `levels` for none. Each block is rated by
    itself, as the one-way model with random effects.
    """
    pulls, loss = mass * residuals, mass @ residuals.square() + 1e-300
    sizes, sums, squares = (summed_by(codes, each, levels + 1)[:, :-1, None] for each in (mass, pulls, pulls.square()))
    # Only the agreement between a level's rows is evidence, so each row's own square counts as a usual row's would.
    agreement = sums.square() - squares + sizes * loss / mass.sum()
    penalties = torch.logspace(*_LADDER, base=2, dtype=mass.dtype, device=mass.device)
    explained = (agreement / (sizes + penalties)).sum(1) / loss
    evidence = -mass.sum() * (1 - explained).clamp(min=1 / mass.sum()).log() - (sizes / penalties).log1p().sum(1)
    evidence, best = evidence.max(-1)
    return evidence, penalties[best]


def _sorted(blocks: list[Block]) -> list[Block]:
    """Return the blocks by falling number of levels, as `LevelEquations` needs them."""
    return sorted(blocks, key=lambda block: -block.levels)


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
    The coefficients keep any (..., P) `signs`, and those in the (..., P) mask `required` are hardly shrunk.
    """

    columns: Tensor
    z: Tensor
    mass: Tensor
    intercepts: int
    blocks: Sequence[Block] = ()
    added_loss: Tensor | float = 0.0
    signs: Tensor | None = None
    required: Tensor | None = None

    @cached_property
    def _values(self) -> Tensor:
        """Return the (..., N, P + 1) rows `[-z, columns]`."""
        return torch.cat([-self.z.expand(self.columns.shape[:-1]).unsqueeze(-1), self.columns], -1)

    @cached_property
    def _products(self) -> Tensor:
        """Return the weighted sums of the products of `[-z, columns]`, (..., P + 1, P + 1)."""
        return gram(self._values, self.mass)

    @cached_property
    def _levels(self) -> tuple[LevelEquations, Tensor]:
        """Return the blocks' normal equations, and the (L, P + 1) weighted sums of `[-z, columns]` by level."""
        levels = LevelEquations(self.blocks, self.mass)
        return levels, levels.sums(self._values) * self.kept_columns

    @cached_property
    def rows(self) -> Tensor:
        """Return the (..., 1) sum of the rows' weights, which is the effective number of rows."""
        return self.mass.sum(-1, keepdim=True)

    @cached_property
    def variances(self) -> Tensor:
        """Return each column's (..., P) variance about the intercepts, which is exactly 0 for a constant column."""
        squares, cross = diagonal(self._products)[..., 1:], self._products[..., 1 : self.intercepts + 1, 1:]
        left = squares - quotient(cross.square(), squares[..., : self.intercepts, None]).sum(-2)
        return quotient(left.where(left > LEAST_VARIANCE * squares, 0), self.rows)

    @cached_property
    def kept_columns(self) -> Tensor:
        """Return the (..., P + 1) mask of the target, the intercepts and the columns that vary."""
        return pad(self.variances[..., self.intercepts :] > 0, (self.intercepts + 1, 0), value=True)

    @cached_property
    def _matrices(self) -> Tensor:
        """Return `_products` with zeros for the columns that don't vary, which then get the coefficient 0."""
        return self._products * (self.kept_columns.unsqueeze(-1) & self.kept_columns.unsqueeze(-2))

    def first_penalties(self) -> Penalties:
        """Return the starting penalties: weak ones on the terms, and each block's present one."""
        blocks = torch.stack([block.penalty for block in self.blocks]) if self.blocks else self.z.new_zeros(0)
        # Where the rows are ample, even a weak penalty could hide the difference of two nearly equal columns.
        crowding = quotient((self.variances > 0).sum(-1, keepdim=True), self.rows).clamp(max=1)
        return Penalties(_FIRST_PENALTY * crowding**4 * self.variances, blocks)

    def solved(self, penalties: Penalties) -> Solution:
        """Return the ridge solution for the columns and the blocks together, under these `penalties`."""
        matrices, effects = self._matrices, penalties.blocks
        if self.blocks:
            levels, sums = self._levels
            penalised = PenalisedLevels(levels, penalties.blocks)
            by_level = penalised.solved(sums)
            matrices = matrices - sums.mT @ by_level
        fit = signed_fit(matrices, penalties.terms, self.signs)
        coefficients, inverse, loss = fit.coefficients, fit.inverse(), fit.loss().unsqueeze(-1)
        if not self.blocks:
            return Solution(penalties, coefficients, effects, inverse, loss, effects)
        ridge, effects = penalties.blocks[levels.owner], -by_level[:, 0] - by_level[:, 1:] @ coefficients
        freedom = 1 - ridge * (penalised.variances() + (by_level[:, 1:] @ inverse * by_level[:, 1:]).sum(-1))
        return Solution(penalties, coefficients, effects, inverse, loss - ridge @ effects.square(), freedom)

    def updated(self, found: Solution, pooling: float) -> Penalties:
        """Return the penalties after one of MacKay's fixed-point updates.

        `pooling` is the weight of the terms' common prior variance in each term's own, where the term's own estimate
        has a weight of at most 1.
        """
        varies, doubts = self.variances > 0, diagonal(found.inverse)
        variances = self.variances.where(varies, 1)
        freedom = (1 - found.penalties.terms * doubts).clamp(min=0) * (varies & (doubts != 0))
        used = freedom.sum(-1, keepdim=True) + found.level_freedom.sum() + self._intercepts_in_use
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
        in_rows = noise / prior if self.required is None else (noise / prior).where(~self.required, _REQUIRED_PENALTY)
        return Penalties(in_rows * self.variances, blocks)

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
        return (residuals / free.clamp(min=FORCED)).where(free > FORCED, self.z)

    def effects(self, found: Solution) -> list[Tensor]:
        """Return a list with the effects in the solution `found` for each block, one for each of its levels."""
        return [pad(found.effects, (0, 1))[places] for places in self._levels[0].places] if self.blocks else []

    @cached_property
    def _intercepts_in_use(self) -> Tensor:
        """Return the (..., 1) number of the intercepts whose segments have rows."""
        return (diagonal(self._products)[..., 1 : self.intercepts + 1] > 0).sum(-1, keepdim=True)


def signed_fit(matrices: Tensor, penalties: Tensor, signs: Tensor | None) -> PenalisedFit:
    """Return the ridge fit of loss matrices whose coefficients keep the (..., P) `signs`, by an active-set method.

    Each round holds at 0 the coefficients of the wrong sign, and frees those that the loss pulls the right way. That
    nearly always ends at the optimum in a few rounds. It could cycle, so later rounds free none, and the signs are
    kept in any case. Gradients hold the active set fixed.
    """
    fit = PenalisedFit(matrices, penalties)
    if signs is None:
        return fit
    is_held = torch.zeros_like(fit.coefficients, dtype=torch.bool)
    for round_ in count():
        slopes = predictions(matrices[..., 1:, :], homogeneous(fit.coefficients))
        stays = is_held & ((slopes * signs >= 0) | (round_ >= _EXCHANGES))
        is_held, before = stays | (fit.coefficients * signs < 0), is_held
        if torch.equal(is_held, before):
            break
        fit = PenalisedFit(restricted(matrices, ~is_held), penalties * ~is_held)
    return fit


def common_variance(squares: Tensor, freedom: Tensor, precisions: Tensor, least: Tensor) -> Tensor:
    """Return the (..., 1) prior variance that P standardised coefficients have in common.

    It is a mean of their (..., P) `squares` for each degree of `freedom`. Their present prior `precisions`, on any
    scale, weigh that mean, so that large coefficients count least. With no evidence it tends to `least` (..., 1).
    """
    share = quotient(precisions * (precisions > 0).sum(-1, keepdim=True), precisions.sum(-1, keepdim=True))
    return ((share * squares).sum(-1, keepdim=True) + least) / ((share * freedom).sum(-1, keepdim=True) + 1)
