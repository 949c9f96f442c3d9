"""The rows that a selecting equation is offered, and the few columns that it takes from them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import diagonal, first_of, intercept_among
from torch_clr.equations.protocol import effective_rows, in_blocks, predictions, shares_of
from torch_clr.equations.ranges import Ranges, gathered
from torch_clr.support.checks import batch_shape

_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Basis:
    """The intercept and K chosen columns of `y`, each measured from its centre and read within its limits.

    Attributes
    ----------
    places : (..., K + 1, 1) int64
        In `y`, with the intercept first.
    used : (..., K + 1, 1) bool
        False for an empty slot, and for the intercept if there is none.
    centre : (..., K + 1, 1)
        In units of the intercept's column. It is 0 for the intercept itself, and for all if there is none.
    intercept : (..., K + 1)
        1 for the intercept, and otherwise 0.
    low, high : (..., K + 1, 1) or None
    """

    places: Tensor
    used: Tensor
    centre: Tensor
    intercept: Tensor
    low: Tensor | None = None
    high: Tensor | None = None

    def cells(self, y: Tensor) -> Tensor:
        """(..., K + 1, N): these columns of `y` (..., N, d), as they are."""
        return gathered(y.mT, self.places, -2).double()

    def columns(self, y: Tensor) -> Tensor:
        """(..., N, K + 1): the columns that are fitted."""
        cells = self.cells(y)
        cells = cells if self.low is None else cells.clamp(self.low, self.high)
        return (cells.addcmul(self.centre, cells[..., :1, :], value=-1) * self.used).mT

    def inside(self, y: Tensor) -> Tensor:
        """(..., N) bool: the rows that lie within the limits."""
        cells = self.cells(y)
        return ((cells == cells.clamp(self.low, self.high)) | ~self.used).all(-2)

    def lift(self, dim: int) -> Tensor:
        """(..., K + 1, d): the matrix that takes weights on `columns` to weights on `y`."""
        picks = (self.places == torch.arange(dim, device=self.places.device)).double()
        return (picks - self.centre * picks[..., :1, :]) * self.used


@dataclass(frozen=True, eq=False)
class Candidates:
    """Weighted rows with all their candidate predictors. A table of no rows gets one row of no weight.

    Attributes
    ----------
    y, z, share : (..., N, d), (..., N), (..., N)
        `z` is less `origin` times the intercept's column.
    stacked, ranges : (..., d + 1, N), Ranges
        `[z, y]` as they were given, without gradients, and where their cells lie.
    intercept : (..., d) bool
    count, level, origin, floor : (..., 1)
        The effective number of rows, the value of the intercept's column, and the size of a residual that is only
        rounding.
    """

    y: Tensor
    z: Tensor
    share: Tensor
    stacked: Tensor
    ranges: Ranges
    intercept: Tensor
    count: Tensor
    level: Tensor
    origin: Tensor
    floor: Tensor

    @classmethod
    def of(cls, y: Tensor, z: Tensor, weight: Tensor) -> "Candidates":
        columns, z, share = with_a_row(y.mT.double()), with_a_row(z.double()), with_a_row(shares_of(weight))
        batch = batch_shape(y=columns.shape[:-2], z=z.shape[:-1])
        stacked = torch.cat([z.unsqueeze(-2).expand(*batch, -1, -1), columns.expand(*batch, -1, -1)], -2).detach()
        ranges = Ranges.of(stacked, share)
        target, centre = ranges.centre.squeeze(-1).tensor_split([1], -1)
        everywhere = intercept_among(*stacked[..., 1:, :].aminmax(dim=-1))
        constant = (ranges.reach[..., 1:, 0] == 0) & (centre != 0)
        intercept = everywhere.where(everywhere.any(-1, keepdim=True), first_of(constant))
        level = (centre * intercept).sum(-1, keepdim=True)
        level = level + (level == 0)
        z = z.addcmul(origin := target / level, predictions(columns.mT, intercept.double()), value=-1)
        floor = _ROUNDING * (z.abs().sqrt() * share).detach().sum(-1, keepdim=True).square() + 1e-100
        return cls(columns.mT, z, share, stacked, ranges, intercept, effective_rows(share), level, origin, floor)

    def covariances(self, weight: Tensor) -> Tensor:
        """Of `[z, y]`, with zeros for the intercept and any constant column. Without an intercept, mean products."""
        products = means = self.floor.new_zeros(())
        for cells, share in in_blocks(-1, self.ranges.wild.numel(), self.stacked, shares_of(weight.detach())):
            offsets = cells - self.ranges.centre
            weighted = offsets * share.unsqueeze(-2)
            products, means = products + weighted @ offsets.mT, means + weighted.sum(-1, keepdim=True)
        centre = (self.ranges.centre + means) * ~self.intercept.any(-1, keepdim=True).unsqueeze(-1)
        covariances = products.addcmul(means, means.mT, value=-1).addcmul(centre, centre.mT)
        varies = (diagonal(covariances) > _ROUNDING * diagonal(products)) & pad(~self.intercept, (1, 0), value=True)
        return covariances * (varies.unsqueeze(-1) & varies.unsqueeze(-2))

    def basis(self, slots: Tensor, limited: bool) -> tuple[Basis, Tensor]:
        """The columns at these (..., K) places in `[z, y]`, and the shares of the rows with no wild cell in them."""
        found, place = self.intercept.max(-1, keepdim=True)
        slots = torch.cat([((place + 1) * found).expand(*slots.shape[:-1], 1), slots], -1).unsqueeze(-1)
        used, intercept = slots > 0, pad(found.double(), (0, slots.shape[-2] - 1))
        centre, wild = gathered(self.ranges.centre, slots, -2), gathered(self.ranges.wild, slots, -2) & used
        moved = centre * ((found.double() - intercept) / self.level).unsqueeze(-1)
        basis = Basis((slots - 1).clamp(min=0), used, moved, intercept)
        if limited:
            low, high = replace(self.ranges, centre=centre, wild=wild).ends(basis.cells(self.y), self.share)
            basis = replace(basis, low=low, high=high)
        return basis, self.share * ~wild.any(-2)

    def weights(self, basis: Basis, weights: Tensor) -> Tensor:
        """The (..., d) weights for `y`, from the (..., K + 1) for the basis. All are 0 if no row has a weight."""
        weights = predictions(basis.lift(self.y.shape[-1]).mT, weights) + self.intercept * self.origin
        return weights * self.share.any(-1, keepdim=True)


def with_a_row(values: Tensor) -> Tensor:
    """(..., N) values, or one 0 in the place of none."""
    return values if values.shape[-1] else pad(values, (0, 1))
