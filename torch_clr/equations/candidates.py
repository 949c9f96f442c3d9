"""The weighted rows and candidate predictors that `Select` works on, and the design of the chosen terms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import first_of, intercept_among
from torch_clr.equations.outliers import Ranges, ends, followed_columns
from torch_clr.equations.protocol import effective_rows, in_blocks, predictions, shares_of, trimmed_shares, with_a_row
from torch_clr.equations.shrinkage import Block, LevelEquations, PenalisedLevels
from torch_clr.equations.subsets import Covariances
from torch_clr.rules.prediction import clamped
from torch_clr.support.checks import batch_shape
from torch_clr.support.tensors import gathered, quotient

_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Basis:
    """P terms: the intercept of each of S segments, and then the chosen columns of `y`, each within its scope.

    Attributes
    ----------
    places : (..., P, 1) int64
        Each term's column in `y`.
    scopes : (..., P, S)
        1 for the segments in which the term holds. An empty slot holds in none, as an intercept does if `y` has none.
    centre : (..., P, 1)
        What the column is measured from, in units of the intercept's column. It is 0 for the intercepts themselves.
    ends : tuple of two (..., P, 1), or None
        The range within which the column is read.
    """

    places: Tensor
    scopes: Tensor
    centre: Tensor
    ends: tuple[Tensor, Tensor] | None = None

    def cells(self, y: Tensor) -> Tensor:
        """Return each term's column of `y` (..., N, d) as (..., P, N), without clamping, centring or scopes."""
        return gathered(y.mT, self.places, -2).double()

    def columns(self, y: Tensor, members: Tensor) -> Tensor:
        """Return the (..., N, P) values of the terms, on rows whose segments the (..., S, N) `members` mark."""
        cells = self.cells(y) if self.ends is None else clamped(self.cells(y), *self.ends)
        holds = self.scopes if members.shape[-2] == 1 else self.scopes @ members
        return (cells.addcmul(self.centre, cells[..., :1, :], value=-1) * holds).mT

    def lift(self, dim: int) -> Tensor:
        """Return the (..., P, d) matrix that takes coefficients of the terms to coefficients of the columns of `y`."""
        picks = (self.places == torch.arange(dim, device=self.places.device)).double()
        return picks - self.centre * picks[..., :1, :]

    def by_segment(self, coefficients: Tensor, dim: int) -> Tensor:
        """Return each segment's whole equation on the columns of `y`, (..., S, d), from (..., P) coefficients."""
        return (coefficients.unsqueeze(-1) * self.scopes).mT @ self.lift(dim)


class Candidates:
    """Weighted rows in S segments, with all their candidate predictors. A table of no rows gets one of no weight.

    The constructor centres the rows and finds their outlying cells, given the (..., S, N) weights of disjoint segments.

    Attributes
    ----------
    y, z : (..., N, d), (..., N)
        `z` is less `origin` times the intercept's column.
    share, trimmed : (..., N)
        Each row's share of the weight, and its share once the largest weights are trimmed.
    members : (..., S, N)
        1 for a row's segment.
    stacked, centre : (..., d + 1, N), (..., d + 1, 1)
        `[z, y]` as they were given, without gradients, and what each is measured from.
    outlying, doubtful : (..., d + 1, N) bool
        The outlying cells of `stacked`, and those of them that are taken for mistakes.
    intercept : (..., d) bool
    count, level, origin, floor : (..., 1)
        The number of rows that the evidence is worth, the value of the intercept's column, a typical target in units
        of that value, and the size of a residual that is only rounding.
    """

    def __init__(self, y: Tensor, z: Tensor, weight: Tensor) -> None:
        columns, z, weight = with_a_row(y.mT.double()), with_a_row(z.double()), with_a_row(weight)
        self.y, self.share, self.members = columns.mT, shares_of(weight.sum(-2)), (weight > 0).double()
        self.trimmed, batch = trimmed_shares(self.share), batch_shape(y=columns.shape[:-2], z=z.shape[:-1])
        self.stacked = torch.cat([z.unsqueeze(-2).expand(*batch, -1, -1), columns.expand(*batch, -1, -1)], -2).detach()
        ranges, self.count = Ranges.of(self.stacked, self.trimmed), effective_rows(self.trimmed)
        self.outlying = self.doubtful = ranges.outlying
        target, centre = ranges.centre.squeeze(-1).tensor_split([1], -1)
        everywhere = intercept_among(*self.stacked[..., 1:, :].aminmax(dim=-1))
        constant = (ranges.reach[..., 1:, 0] == 0) & (centre != 0)
        self.intercept = everywhere.where(everywhere.any(-1, keepdim=True), first_of(constant))
        level = (centre * self.intercept).sum(-1, keepdim=True)
        self.level = level + (level == 0)
        self.origin = target / self.level
        self.z = z.addcmul(self.origin, predictions(self.y, self.intercept.double()), value=-1)
        self.floor = _ROUNDING * (self.z.abs().sqrt() * self.share).detach().sum(-1, keepdim=True).square() + 1e-100
        is_moved = pad(~self.intercept, (1, 0), value=True) & self.intercept.any(-1, keepdim=True)
        self.centre = ranges.centre * is_moved.unsqueeze(-1)

    @cached_property
    def scopes(self) -> Tensor:
        """Return the (A, S) sets of segments in which a term may hold: all together, then each alone if S > 1."""
        own = torch.eye(count := self.members.shape[-2], dtype=self.z.dtype, device=self.z.device)
        return own if count == 1 else pad(own, (0, 0, 1, 0), value=1.0)

    @cached_property
    def intercept_slots(self) -> Tensor:
        """Return the (..., S) indices of the segments' intercepts in `Covariances`, or 0 if `y` has no intercept."""
        found, place = self.intercept.max(-1, keepdim=True)
        scopes = torch.arange(len(self.scopes), device=place.device)[-self.members.shape[-2] :]
        return (scopes * self.stacked.shape[-2] + place + 1) * found

    def trust_real_cells(self, trusts_all: bool, is_working: bool) -> None:
        """Remove the cells that seem to be real from the `doubtful` ones, which are taken for mistakes.

        No target is doubtful, nor the outlying cells of a column that the target follows. With `trusts_all`, no cell
        is. `is_working` is as in `followed_columns`.
        """
        doubtful = self.outlying[..., 1:, :] & (not trusts_all)
        if doubtful.any():
            columns, z = self.stacked[..., 1:, :], self.stacked[..., 0, :]
            followed = followed_columns(columns, doubtful, z, self.trimmed, is_working=is_working)
            doubtful = doubtful & ~followed.unsqueeze(-1)
        self.doubtful = pad(doubtful, (0, 0, 1, 0))

    def mass(self, weight: Tensor) -> Tensor:
        """Return the (..., N) `weight`, scaled to add up to `count`, the effective sample size."""
        return shares_of(weight) * self.count

    def segment_means(self, values: Tensor, weight: Tensor) -> Tensor:
        """Return the (..., S) weighted means of (..., N) values in each segment."""
        sizes = predictions(self.members, weight)
        return quotient(predictions(self.members, values * weight), sizes)

    def of_rows(self, by_segment: Tensor) -> Tensor:
        """Return each row's value among the segments' (..., S) values, in a shape that broadcasts to (..., N)."""
        return by_segment if by_segment.shape[-1] == 1 else predictions(self.members.mT, by_segment)

    @torch.no_grad()
    def covariances(self, mass: Tensor, blocks: Sequence[Block]) -> Covariances:
        """Return the covariances of all candidate terms, given the intercepts and these blocks.

        They are partial sums of products, not means, on rows with the (..., N) weights `mass`.
        """
        mass, products, sums = mass.detach(), [], []
        levels = LevelEquations(blocks, mass) if blocks else None
        for members in self.members.unbind(-2):
            rows = members.view(-1, members.shape[-1]).any(0).nonzero()[:, 0] if len(self.scopes) > 1 else slice(None)
            cells, weight = self.stacked[..., rows], (mass * members)[..., rows]
            parts = in_blocks(-1, self.centre.numel() * weight.shape[-1], cells, weight)
            terms = (((offsets := some - self.centre) * own.unsqueeze(-2)) @ offsets.mT for some, own in parts)
            products.append(sum(terms, next(terms)))
            if levels is not None:
                sums.append(levels.sums((cells - self.centre).mT, rows))
        covariances = Covariances(torch.stack(products, -3), self.scopes)
        if levels is not None:
            by_level = (self.scopes @ torch.stack(sums, 1)).flatten(1)
            penalised = PenalisedLevels(levels, torch.stack([block.penalty.detach() for block in blocks]))
            covariances = covariances.less(by_level, penalised.solved(by_level))
        return covariances.given(self.intercept_slots)

    def basis(self, slots: Tensor, limited: bool) -> tuple[Basis, Tensor]:
        """Return the `Basis` of the intercepts and the terms at `slots`, and the (..., N) mask of the usable rows.

        A row is usable if it has no `doubtful` cell in these terms. `slots` (..., K) numbers the terms as `Covariances`
        does. If `limited`, each term is clamped to the range of its weighted cells that are not doubtful.
        """
        slots = torch.cat([self.intercept_slots.expand(*slots.shape[:-1], -1), slots], -1).unsqueeze(-1)
        width, used = self.stacked.shape[-2], slots > 0
        places, scopes = slots % width, self.scopes[slots[..., 0] // width] * used
        basis = Basis((places - 1).clamp(min=0), scopes, gathered(self.centre, places, -2) / self.level.unsqueeze(-1))
        doubtful = gathered(self.doubtful, places, -2) & used
        if limited:
            basis = replace(basis, ends=ends(basis.cells(self.y), doubtful | (self.share <= 0).unsqueeze(-2)))
        return basis, ~doubtful.any(-2)

    @cached_property
    def limits(self) -> Tensor:
        """Return each column's (..., d, 2) range on the weighted rows, without the cells taken for mistakes."""
        return torch.cat(ends(self.y.mT, self.doubtful[..., 1:, :] | (self.share <= 0).unsqueeze(-2)), -1)

    def equations(self, basis: Basis, coefficients: Tensor) -> Tensor:
        """Return each segment's (..., S, d) coefficients on `y`, from the (..., P) `coefficients` of the `basis`.

        The centring is undone, and a segment without rows gets zeros.
        """
        whole = basis.by_segment(coefficients, self.y.shape[-1]) + (self.intercept * self.origin).unsqueeze(-2)
        return whole * self.members.any(-1, keepdim=True)
