"""Ridge regression on a few gathered columns, with each row's leave-one-out residual."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import diagonal
from torch_clr.equations.ranges import gathered
from torch_clr.losses import RIDGE

_FREE = 1e-4  # the fit must pass through a row whose leverage is this close to 1
_LADDER = (-1, 6, 8)  # the first and last powers of 2 among the ridges that are tried, and their number
_ROUNDING = 1e-12  # a variance below this share of the mean square is the rounding of the sums


@dataclass(frozen=True, eq=False)
class Basis:
    """The intercept and K chosen columns of `y`, each measured from its centre and read within its limits.

    Attributes
    ----------
    places : (..., K + 1) int64
        In `y`, with the intercept first.
    used : (..., K + 1) bool
        False for an empty slot, and for the intercept if there is none.
    centre : (..., K + 1, 1)
        In units of the intercept's column. It is 0 for the intercept itself, and for all if there is none.
    low, high : (..., K + 1, 1) or None
    """

    places: Tensor
    used: Tensor
    centre: Tensor
    low: Tensor | None
    high: Tensor | None

    def cells(self, y: Tensor) -> Tensor:
        """(..., K + 1, N): these columns of `y` (..., N, d), as they are."""
        return gathered(y.mT, self.places[..., None], -2).double()

    def columns(self, y: Tensor) -> Tensor:
        """(..., K + 1, N): the columns that are fitted."""
        cells = self.cells(y)
        cells = cells if self.low is None else cells.clamp(self.low, self.high)
        return (cells - self.centre * cells[..., :1, :]) * self.used[..., None]

    def lift(self, dim: int) -> Tensor:
        """(..., K + 1, d): the matrix that takes weights on `columns` to weights on `y`."""
        picks = (self.places[..., None] == torch.arange(dim, device=self.places.device)).double()
        return (picks - self.centre * picks[..., :1, :]) * self.used[..., None]


@dataclass(frozen=True, eq=False)
class RidgeFit:
    """A weighted fit of `z` (..., N) on `columns` (..., K + 1, N), of which the first is the intercept.

    Attributes
    ----------
    weights : (..., 1, K + 1)
    residuals, left_out : (..., N)
        In the fit, and as if each row had been left out of it. A row that alone decides a weight is left out of the
        intercept and all the slopes, so it keeps its `z`.
    """

    weights: Tensor
    residuals: Tensor
    left_out: Tensor

    @classmethod
    def of(cls, columns: Tensor, z: Tensor, share: Tensor, ridge: Tensor | None = None) -> "RidgeFit":
        """`ridge` (..., 1) is a share of each column's variance. The scale of `share` (..., N) doesn't matter."""
        weighted = columns * share[..., None, :]
        solver = ridge_inverse(weighted @ columns.mT, ridge) @ weighted
        weights = z[..., None, :] @ solver.mT
        residuals, free = z - (weights @ columns)[..., 0, :], 1 - (solver * columns).sum(-2)
        return cls(weights, residuals, (residuals / free.clamp(min=_FREE)).where(free > _FREE, z))


def ridge_inverse(products: Tensor, ridge: Tensor | None) -> Tensor:
    """The inverse of the (..., K + 1, K + 1) products of some columns, with a ridge on all but the first."""
    squares = diagonal(products)
    own = squares[..., :1]
    variances = squares - products[..., 0, :].square() / own.where(own > 0, 1)
    # A column that these rows hold constant gets the weight 0.
    live = pad(variances[..., 1:] > _ROUNDING * squares[..., 1:], (1, 0), value=True) & (squares > 0)
    scale = (squares.detach().where(live, torch.inf)).rsqrt()
    outer = scale[..., :, None] * scale[..., None, :]
    added = RIDGE * variances * scale.square() if ridge is None else (ridge + RIDGE) * variances * scale.square()
    return torch.linalg.inv_ex(products * outer + torch.diag_embed(added + ~live))[0] * outer


def best_ridge(columns: Tensor, z: Tensor, share: Tensor, unit: Tensor) -> Tensor:
    """The (..., 1) multiple of `unit`, on a ladder, whose fit has the least leave-one-out squared error."""
    ladder = torch.logspace(*_LADDER, base=2, dtype=unit.dtype, device=unit.device)
    with torch.no_grad():
        fits = RidgeFit.of(columns[..., None, :, :], z[..., None, :], share[..., None, :], (unit * ladder)[..., None])
        errors = (fits.left_out.square() @ share[..., None])[..., 0]
        best = (errors <= errors.amin(-1, keepdim=True) * (1 + 1e-6)).byte().argmax(-1, keepdim=True)
    return unit * ladder[best]
