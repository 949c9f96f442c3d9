"""Test whether terms share one equation or each have their own, by the likelihood of a random-effects model.

Term j has the coefficients w + δ_j, with a normal random effect δ_j, and noise of variance σ². The *variance ratio* ρ
is the variance that δ_j adds to a prediction, over σ². At ρ = 0 the terms share w. The likelihood needs only the loss
matrices, and it tells the two cases apart even where a term has fewer rows than predictors: residuals that come from
δ_j are alike on like rows.
"""

import torch
from torch import Tensor

from torch_clr.losses import TermLosses, homogeneous, least_squares
from torch_clr.paper.polishing import cheapest, trimmed_loss
from torch_clr.paper.whitening import Frame
from torch_clr.solvers.problem import eigh, eigvalsh
from torch_clr.support.tensors import constant, map_tensors

_RATIOS = (0.0, *(4.0**power for power in range(-1, 9)))
_NEGLIGIBLE = 0.02  # differences between rules that make up this share of the pooled fit's loss don't count
_EVIDENCE = 3.0  # the log of the likelihood ratio at which terms are taken to differ
_REFITS = 4
_ROUNDING = 1e-9


class RandomEffects:
    """Each term's loss matrix, diagonalised once so that a random-effects likelihood needs no further solve.

    Term j has the shared coefficients w plus a random effect δ_j, which is √ρ σ `axes`_j times a standard normal
    vector. σ² is the variance of the noise, and ρ is the variance that δ_j adds to a prediction, over σ².

    The sizes of the (B, m) `losses` must count rows. `factor` (B, d, d) is a square root of the covariance of a term's
    random effect, up to a scalar.

    Attributes
    ----------
    totals : TermLosses
        (B, m) matrices of the total loss over `sizes` rows.
    axes : (B, m, d, d)
    curvatures : (B, m, d)
        The curvature of the total loss along each axis.
    slopes : (B, m, d, d + 1)
        Half the gradient of the total loss along the axes at w is `slopes @ [1, w]`.
    """

    def __init__(self, losses: TermLosses, factor: Tensor) -> None:
        self.losses, self.totals, factor = losses, TermLosses(losses.sums(), losses.sizes), factor[:, None]
        curvatures, vectors = eigh(factor.mT @ self.totals.matrices[..., 1:, 1:] @ factor)
        self.axes, self.curvatures = factor @ vectors, curvatures.clamp(min=0)
        self.slopes = self.axes.mT @ self.totals.matrices[..., 1:, :]

    def gradients(self, points: Tensor) -> Tensor:
        """Return half the gradient of each term's total loss along its axes: (B, S, d) points to (B, m, S, d)."""
        return (self.slopes.flatten(1, 2) @ homogeneous(points).mT).unflatten(1, self.curvatures.shape[1:]).mT

    def residuals(self, points: Tensor, ratios: Tensor) -> Tensor:
        """Return each term's generalised residual sum of squares, (B, S, R, m), at the (B, S, d) coefficients `points`.

        `ratios` (B, R) are the values to try for the variance of the random effect over that of the noise.
        """
        damping = ratios[:, None, None] / (1 + self.curvatures[..., None] * ratios[:, None, None])
        explained = (self.gradients(points).square() @ damping).permute(0, 2, 3, 1)
        return (self.totals.at_each(points)[:, :, None] - explained).clamp(min=0)

    def log_determinants(self, ratios: Tensor) -> Tensor:
        """Return the (B, R, m) log-determinant of the covariance of each term's targets over the noise variance.

        `ratios` (B, R) are the values to try for the variance of the random effect over that of the noise.
        """
        return (self.curvatures[:, None] * ratios[..., None, None]).log1p().sum(-1)


def isotropic(whitened: TermLosses) -> Tensor:
    """Return the (B, d, d) `factor` of `RandomEffects` for random effects of one size in every direction."""
    pooled = whitened.pooled()[:, 1:, 1:]
    rank = pooled.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1)
    return torch.eye(pooled.shape[1], dtype=rank.dtype, device=rank.device) * rank.rsqrt()[:, None, None]


def explains(losses: TermLosses, good_mass: Tensor, points: Tensor) -> Tensor:
    """Return the (B, S) mask of the (B, S, d) `points`, or coefficients, that fit some terms to within noise.

    Each point is judged on the terms where its loss is least, up to a total weight of `good_mass` (B,). It fails if a
    few trimmed refits lower its loss by more than noise would, or if a likelihood ratio clearly shows that those terms
    have equations of their own.
    """
    losses, good_mass, points = map_tensors(Tensor.detach, (losses, good_mass, points))
    floor = _ROUNDING**1.5 * losses.pooled()[:, :1, :1] + torch.finfo(torch.float64).tiny ** 0.5
    frame = Frame.whitened(losses)
    losses, points = frame.enter(losses), frame.coordinates(points)
    kept = cheapest(losses, good_mass, points)
    effects = RandomEffects(TermLosses(losses.matrices, _rows(losses)), isotropic(losses))
    ratios = constant(_RATIOS, points).expand(len(points), -1)
    rows = (kept @ effects.totals.sizes[..., None]).clamp(min=1)
    noise = (effects.residuals(points, ratios) @ kept[..., None])[..., 0] / rows + floor
    likelihood = -(rows * noise.log() + kept @ effects.log_determinants(ratios).mT) / 2
    negligible = _NEGLIGIBLE * losses.pooled()[:, :1, :1] + floor
    close = (ratios[:, None] <= 1) | (ratios[:, None] * noise <= negligible)
    agree = likelihood.where(close, -torch.inf).amax(-1) >= likelihood.amax(-1) - _EVIDENCE

    loss = trimmed_loss(losses, good_mass, points)
    for _ in range(_REFITS):
        points = least_squares(losses.pooled(cheapest(losses, good_mass, points)))
    refitted = trimmed_loss(losses, good_mass, points)
    freedom = (1 - points.shape[-1] / rows[..., 0]).clamp(min=0)
    return agree & ((loss * freedom <= 2 * refitted) | (loss - refitted <= negligible[..., 0]))


def _rows(whitened: TermLosses) -> Tensor:
    """Return the (B, m) number of rows to assume for each term, since its size is a weight and need not be a count.

    The number is the size, raised to at least the rank of the term's predictors. A term whose own fit is exact, and
    whose rank is below that of all rows, gets just that rank. A term of size 0 gets 0.
    """
    matrices = whitened.matrices
    rank = _rank(matrices[..., 1:, 1:])
    exact = whitened.at(whitened.least_squares()) <= _ROUNDING * matrices[..., 0, 0]
    few = exact & (rank < _rank(whitened.pooled()[:, None, 1:, 1:]))
    return rank.where(few, whitened.sizes.maximum(rank)) * (whitened.sizes > 0)


def _rank(matrices: Tensor) -> Tensor:
    sizes = eigvalsh(matrices).abs()
    return (sizes > _ROUNDING * sizes.amax(-1, keepdim=True)).sum(-1).double()
