"""Whitened coordinates for Algorithm 4, and the statistics from which its constants are estimated."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.equations.intercept import diagonal
from torch_clr.equations.protocol import weighted_mean
from torch_clr.losses import PenalisedFit, TermLosses, homogeneous, whitening
from torch_clr.stored.pickles import stored_part

_COLLINEAR = 1e-9  # whitening leaves directions with less than this share of a column's variance flat
_LARGEST_SQUARE = 1e4  # as a multiple of the usual mean square of a column
_FIT_RIDGE = 1e-3  # keeps the fits of terms with few rows from setting the radius
_LEAST_SPREAD = 1e-3  # keeps λ positive when all terms have the same covariance


@stored_part
@dataclass(frozen=True, eq=False)
class Frame:
    """An affine change of coordinates, in which the coordinates v stand for the coefficients `origin + basis v`.

    `origin` is (B, d), and `basis` is (B, d, d) and upper triangular.
    """

    origin: Tensor
    basis: Tensor

    @classmethod
    def identity(cls, losses: TermLosses) -> "Frame":
        origin = torch.zeros_like(losses.matrices[:, 0, 0, 1:])
        return cls(origin, torch.diag_embed(origin + 1))

    @classmethod
    def whitened(cls, losses: TermLosses) -> "Frame":
        """Return the frame centred on the pooled fit, in which distance is the RMS difference of predictions."""
        pooled = losses.pooled()
        basis = whitening(pooled[:, 1:, 1:], _COLLINEAR)
        return cls(-(basis @ (basis.mT @ pooled[:, 1:, :1]))[..., 0], basis)

    def enter(self, losses: TermLosses) -> TermLosses:
        """Return the loss matrices as functions of this frame's coordinates v."""
        columns = torch.nn.functional.pad(self.basis, (0, 0, 1, 0))
        change = torch.cat([homogeneous(self.origin)[..., None], columns], -1)[:, None]
        return TermLosses(change.mT @ losses.matrices @ change, losses.sizes)

    def coordinates(self, points: Tensor) -> Tensor:
        """Return the coordinates v of (B, S, d) coefficients w. This is the inverse of `leave`."""
        return torch.linalg.solve_triangular(self.basis, (points - self.origin[:, None]).mT, upper=True).mT

    def leave(self, points: Tensor) -> Tensor:
        """Return the coefficients w of (B, S, d) coordinates v."""
        return self.origin[:, None] + points @ self.basis.mT


def spread_of(losses: TermLosses) -> tuple[Tensor, Tensor, Tensor]:
    """Measure how far the terms' own fits and covariances differ, in the units of the losses.

    Returns
    -------
    radius : (B,)
        The distance from the origin of the farthest per-term fit.
    standard_error : (B,)
        The typical standard error of those fits, as a distance.
    covariance : (B,)
        The root mean square eigenvalue of the difference between a term's matrix of second moments and the pooled one.
        It estimates the paper's S₀.
    """
    curvature, sizes, pooled = losses.matrices[..., 1:, 1:], losses.sizes, losses.pooled()[:, 1:, 1:]
    d, unit = curvature.shape[-1], diagonal(pooled).mean(-1, keepdim=True)
    unit = unit.where(unit > 0, 1)
    fits = ridge_fits(losses, unit[..., None])
    farthest = (fits.square().sum(-1) * (sizes > 0)).amax(-1)
    variance = weighted_mean(d * losses.at(fits).clamp(min=0) / sizes.where(sizes > 0, 1), sizes) / unit
    deviation = weighted_mean((curvature - pooled[:, None]).square().sum((-2, -1)) / d, sizes)
    covariance = (deviation + (_LEAST_SPREAD * unit).square()).sqrt()
    return farthest.where(farthest > 1e-100, 1).sqrt(), variance.detach().sqrt()[:, 0], covariance[:, 0]


def without_outliers(losses: TermLosses, good_mass: Tensor) -> Tensor:
    """Return the (B, m) mask of the terms without a gross outlier, which would dominate the whitening.

    A term has one if its mean square in the target or a predictor is over 10,000 times the usual one. The usual mean
    square is the largest that is left once the top terms, up to half of the weight `good_mass`, are set aside.
    """
    squares = losses.matrices.detach().diagonal(dim1=2, dim2=3).mT
    ordered, order = squares.sort(dim=-1, descending=True, stable=True)
    above = losses.sizes.detach()[:, None].expand_as(order).gather(-1, order).cumsum(-1) < good_mass[:, None, None] / 2
    usual = ordered.where(~above, 0).amax(-1, keepdim=True)
    return ((squares <= _LARGEST_SQUARE * usual) | (usual == 0)).all(1)


def ridge_fits(losses: TermLosses, unit: Tensor | float = 1.0) -> Tensor:
    """Return each term's own (B, m, d) coefficients, with a slight ridge penalty in units of the variance `unit`.

    The fit is 0 in the directions in which the term's rows don't vary.
    """
    return PenalisedFit(losses.matrices, _FIT_RIDGE * unit * torch.ones_like(losses.matrices[..., 0, 1:])).coefficients
