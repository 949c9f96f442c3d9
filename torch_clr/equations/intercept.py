"""Find the constant column that acts as the intercept, and centre the other columns by means of that column."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.protocol import with_a_row
from torch_clr.losses import homogeneous
from torch_clr.stored.pickles import stored_part

# A column whose range is within this share of its size may be the intercept. Nothing below assumes that it is exactly
# constant, so a column of ones stays the intercept under the nudges of a finite difference.
_FLAT = 1e-5
LEAST_VARIANCE = 1e-12  # a variance below this share of the mean square is the rounding of the sums
_TYPICAL_ROWS = 33


@stored_part
@dataclass(frozen=True, eq=False)
class Origin:
    """A centring of the rows, y_j − o_j y_c / c and z − z₀ y_c / c, where y_c is the intercept's column.

    It is linear, so it is exact on any row, even one on which that column has another value.

    Attributes
    ----------
    intercept : (..., d) bool
        Marks at most one column. With none, nothing moves.
    level : (...)
        c, the value of that column.
    offsets : (..., d + 1)
        z₀ and then the o_j, with 0 for the intercept itself.
    """

    intercept: Tensor
    level: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, y: Tensor, z: Tensor) -> "Origin":
        """Return the origin at about the medians of `y` (..., N, d) and `z` (..., N), which outliers don't move."""
        y, z = with_a_row(y.detach().mT).mT, with_a_row(z.detach())
        intercept = intercept_among(y.amin(-2).double(), y.amax(-2).double())
        stride = max(y.shape[-2] // _TYPICAL_ROWS, 1)
        middle_y, middle_z = _middle(y[..., ::stride, :].mT).double(), _middle(z[..., ::stride]).double()
        found = intercept.any(-1, keepdim=True)
        offsets = pad(middle_y * ~intercept, (1, 0)) + pad(middle_z[..., None], (0, y.shape[-1]))
        return cls(intercept, (middle_y * intercept).sum(-1).where(found[..., 0], 1), offsets * found)

    def ones(self, y: Tensor) -> Tensor:
        """Return the (..., N) intercept's column divided by its usual value, which is 1 on an ordinary row."""
        return (y @ self.intercept[..., None].double())[..., 0] / self.level[..., None]

    def moved(self, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return `y` and `z` in float64, centred at this origin."""
        ones = self.ones(y := y.double())
        return y - ones[..., None] * self.offsets[..., None, 1:], z - ones * self.offsets[..., :1]

    def for_each(self) -> "Origin":
        """Return this origin with one more batch dimension, so that it serves K equations, (..., K, d)."""
        return Origin(self.intercept[..., None, :], self.level[..., None], self.offsets[..., None, :])

    def restored(self, weights: Tensor) -> Tensor:
        """Return the (..., d) coefficients for the rows as they were given, from those for the centred rows."""
        return weights + self._shift(weights)

    def adopted(self, weights: Tensor) -> Tensor:
        """Return the (..., d) coefficients for the centred rows, from those for the rows as they were given."""
        return weights - self._shift(weights)

    def _shift(self, weights: Tensor) -> Tensor:
        """Return what undoing the centring adds to the (..., d) coefficients, which is 0 but for the intercept's."""
        gap = self.offsets[..., 0] - (self.offsets[..., 1:] * weights).sum(-1)
        return self.intercept * (gap / self.level)[..., None]


class Centred:
    """Loss matrices with the (..., d) `intercept` solved for, so that only the slopes are left.

    Attributes
    ----------
    matrices : (..., d + 1, d + 1)
        The covariances of `[-z, y]`, exactly 0 for a constant column. Without an intercept, their mean products.
    means : (..., d + 1)
        In units of the intercept's column.
    """

    def __init__(self, matrices: Tensor, intercept: Tensor) -> None:
        column = pad(intercept, (1, 0)).to(matrices.dtype)
        cross = (matrices @ column[..., None])[..., 0]
        own = (cross * column).sum(-1, keepdim=True)
        self.intercept, self.means = intercept, cross / own.where(own > 0, 1)
        covariances = matrices - cross[..., :, None] * self.means[..., None, :]
        varies = diagonal(covariances) > LEAST_VARIANCE * diagonal(matrices)
        self.matrices = restricted(covariances, varies[..., 1:])

    def weights(self, slopes: Tensor) -> Tensor:
        """Return the (..., d) coefficients: the `slopes`, with the intercept set so that the mean residual is 0."""
        return slopes - self.intercept * (homogeneous(slopes) * self.means).sum(-1, keepdim=True)


def flat(least: Tensor, most: Tensor) -> Tensor:
    """Return the mask of the columns that are nearly constant and not 0, from their `least` and `most` values."""
    return _spread(least, most) <= _FLAT


def intercept_among(least: Tensor, most: Tensor) -> Tensor:
    """Return the (..., d) mask of the most nearly constant column, or of none if that column is not `flat`.

    `least` and `most` are the columns' (..., d) minima and maxima.
    """
    spread = _spread(least, most)
    return first_of((spread <= _FLAT) & (spread == spread.amin(-1, keepdim=True)))


def intercept_on(y: Tensor, weight: Tensor, everywhere: Tensor) -> Tensor:
    """Return the (..., d) mask of the intercept's column in `y`.

    That is `everywhere`, the mask of a column that is constant on all rows. If it is empty, it is the first column that
    is constant and not 0 on the rows of positive `weight`.
    """
    y, weight = y.detach().double(), weight.detach().double()
    powers = torch.cat([y, y.square()], -1)
    shared = y.ndim > 2 and y.shape[-3] == 1 and weight.ndim > 1
    sums = weight @ powers[..., 0, :, :] if shared else (weight[..., None, :] @ powers)[..., 0, :]
    mean, square = (sums / weight.sum(-1, keepdim=True)).chunk(2, -1)
    constant = square - mean.square() < LEAST_VARIANCE * square
    return everywhere.where(everywhere.any(-1, keepdim=True), first_of(constant))


def restricted(matrices: Tensor, kept: Tensor) -> Tensor:
    """Return the loss matrices with zeros for all but the (..., d) predictors `kept`. The others get no slope."""
    kept = pad(kept, (1, 0), value=True)
    return matrices * (kept[..., :, None] & kept[..., None, :])


def diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)


def _spread(least: Tensor, most: Tensor) -> Tensor:
    """Return each column's range over its largest absolute value, or 1 for a column of zeros."""
    return ((most - least) / most.abs().maximum(least.abs())).nan_to_num(1)


def _middle(values: Tensor) -> Tensor:
    """Return the upper median along the last dimension."""
    return values.sort(-1).values[..., values.shape[-1] // 2]


def first_of(mask: Tensor) -> Tensor:
    """Return a mask that keeps only the first true entry along the last dimension of `mask`."""
    return mask & (mask.cumsum(-1) == 1)
