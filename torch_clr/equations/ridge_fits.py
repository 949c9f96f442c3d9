"""Ridge regression with each row's leave-one-out residual, in few operations. The robust equations iterate it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_clr.equations.intercept import diagonal
from torch_clr.equations.protocol import predictions, shares_of, weighted_mean
from torch_clr.losses import RIDGE, factored, gram, quadratic_forms

MAX_RESIDUAL = 20.0  # standard deviations: no residual counts for more in an intercept or in the choice of a ridge
_FREE, _FORCED = 1e-4, 1e-9  # the fit must pass through a row whose leverage is within the first of 1
_ROUNDING = 1e-12  # a variance below this share of the mean square is the rounding of the sums


@dataclass(frozen=True, eq=False)
class Moments:
    """The normal equations of weighted rows, with the columns scaled to a variance of 1.

    Attributes
    ----------
    products, pull : (..., d, d), (..., d, 1)
        The mean products of the columns with each other, and with `z`.
    scale : (..., d, 1)
        What each column was multiplied by. It is 0 for a column that these rows hold constant, but for the intercept.
    intercept : (..., d)
        1 for the intercept's column, if there is one, and otherwise 0.
    """

    products: Tensor
    pull: Tensor
    scale: Tensor
    intercept: Tensor

    @classmethod
    def of(cls, products: Tensor, pull: Tensor, intercept: Tensor) -> "Moments":
        """From the mean `products` (..., d, d) and `pull` (..., d) of the columns as they are."""
        squares, cross = diagonal(products), (products * intercept.unsqueeze(-2)).sum(-1)
        own = (cross * intercept).sum(-1, keepdim=True)
        variances = squares - (cross - own * intercept).square() / own.clamp(min=1e-300)
        scale = variances.where(variances > _ROUNDING * squares, torch.inf).rsqrt().unsqueeze(-1)
        return cls(products * scale * scale.mT, pull.unsqueeze(-1) * scale, scale, intercept)

    @classmethod
    def of_rows(cls, y: Tensor, z: Tensor, share: Tensor, intercept: Tensor) -> "Moments":
        return cls.of(gram(y, share), predictions(y.mT, share * z), intercept)

    def solved(self, ridge: Tensor | None = None, variances: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The (..., d) weights, and the (..., d, d) inverse of the penalised products.

        `ridge` (..., 1) spares the intercept. It is a share of the columns' own variances, or of those given (..., d).
        """
        if ridge is not None and variances is not None:
            ridge = ridge * variances * self.scale.squeeze(-1).square()
        added = RIDGE * (1 - self.intercept) if ridge is None else (ridge + RIDGE) * (1 - self.intercept)
        added = torch.diag_embed(added + (self.scale.squeeze(-1) == 0))
        sides = torch.cat([self.pull, torch.diag_embed(self.scale.squeeze(-1)).expand(*self.pull.shape[:-1], -1)], -1)
        solved = factored(self.products + added)(sides) * self.scale
        return solved[..., 0], solved[..., 1:]


@dataclass(frozen=True, eq=False)
class RidgeFit:
    """A weighted fit of `z` on `y`, both measured from a typical row.

    Attributes
    ----------
    weights, precision : (..., d), (..., d, d)
        `precision` is the inverse of the penalised mean products of `y`.
    residuals, left_out : (..., N)
        In the fit, and as if each row had been left out of it.
    is_free : (..., N) bool
        False for a row that alone decides a weight. The others can't predict it, so it keeps its `z` as `left_out`.
    distances : (..., N)
        The squared Mahalanobis distance of each row from the others.
    """

    weights: Tensor
    precision: Tensor
    residuals: Tensor
    left_out: Tensor
    is_free: Tensor
    distances: Tensor

    @classmethod
    def of(
        cls,
        y: Tensor,
        z: Tensor,
        weight: Tensor,
        intercept: Tensor,
        ridge: Tensor | None = None,
        variances: Tensor | None = None,
    ) -> "RidgeFit":
        """The last three arguments are as in `Moments`."""
        share = shares_of(weight)
        weights, precision = Moments.of_rows(y, z, share, intercept).solved(ridge, variances)
        residuals, distances = z - predictions(y, weights), quadratic_forms(y, precision)
        free = (1 - distances * share).clamp(min=_FORCED)
        is_free = free > _FREE
        return cls(weights, precision, residuals, (residuals / free).where(is_free, z), is_free, distances / free)


@torch.no_grad()
def left_out_by_ridge(y: Tensor, z: Tensor, weight: Tensor, intercept: Tensor, ridges: Tensor) -> Tensor:
    """The (..., N, L) values of `RidgeFit.left_out` for each of (..., L) ridges, from one eigendecomposition."""
    y, z, share = y.detach(), z.detach(), shares_of(weight.detach())
    moments = Moments.of_rows(y, z, share, intercept)
    column = intercept.unsqueeze(-1)
    cross = moments.products @ column
    variances, axes = torch.linalg.eigh((moments.products - cross * cross.mT).nan_to_num(0, 0, 0))
    # The rows along the principal axes of the centred columns. That of the intercept is 0, and is added apart.
    axes = axes - column * (cross.mT @ axes)
    along, ones = y @ (axes * moments.scale), y @ (column * moments.scale)
    inverse = (variances.clamp(min=0).unsqueeze(-1) + ridges.detach().unsqueeze(-2) + RIDGE).reciprocal()
    fitted = along @ (axes.mT @ moments.pull * inverse) + ones * (column.mT @ moments.pull)
    free, z = 1 - (along.square() @ inverse + ones.square()) * share.unsqueeze(-1), z.unsqueeze(-1)
    return ((z - fitted) / free).where(free > _FREE, z)


def best_ridge(ridges: Tensor, costs: Tensor, share: Tensor) -> Tensor:
    """(..., 1): the one of (..., L) `ridges` with the least mean (..., N, L) `costs`. The first wins a tie."""
    losses = (share.detach().unsqueeze(-2) @ costs).squeeze(-2)
    best = (losses <= losses.amin(-1, keepdim=True) * (1 + 1e-6)).byte().argmax(-1, keepdim=True)
    return ridges.expand_as(losses).gather(-1, best)


def no_worse_than_constant(
    fit: RidgeFit, shift: Tensor, plain: RidgeFit, z: Tensor, share: Tensor, centred: bool
) -> tuple[RidgeFit, Tensor]:
    """Move a robust fit towards a plain one, if its squared error is above that of a constant.

    Rows that a robust fit sets aside can together outweigh all that it explains, and then they are no exceptions. The
    move is 0 for any fit that beats a constant, grows without a jump, and brings the error below the constant's.

    Parameters
    ----------
    fit, shift : RidgeFit, (..., 1)
        The robust fit, and what is to be added to its predictions.
    plain : RidgeFit
        That of the rows with these (..., N) shares, on which the errors are measured.
    centred : bool
        Whether the robust fit aims at the mean. If not, its mean residual is not held against it.

    Returns
    -------
    fit, shift
        With the new `weights` and `left_out`.
    """
    residuals = fit.residuals - (shift if centred else weighted_mean(fit.residuals, share))
    own, least, constant = (
        weighted_mean(each.square(), share) for each in (residuals, plain.residuals, z - weighted_mean(z, share))
    )
    is_worse = (own > constant) & (constant > least)
    move = (own - constant) / (own - least).where(is_worse, 1) * is_worse
    weights, left_out = fit.weights.lerp(plain.weights, move), fit.left_out.lerp(plain.left_out, move)
    return replace(fit, weights=weights, left_out=left_out), shift * (1 - move)
