"""Equations that need only the loss matrix of their rows: least squares, ridge and best-subset regression."""

import copy
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import Centred, Origin, diagonal, intercept_on, restricted
from torch_clr.equations.protocol import Equation, FitBySums, predictions
from torch_clr.equations.subsets import Price, chosen_mask
from torch_clr.losses import TermLosses, gram, least_squares, quadratic_forms, solve
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require, require_count, require_positive

_FORCED = 1e-4  # the fit must pass through a row whose leverage is this close to 1


@public("torch_clr.equations")
class LeastSquares(Equation):
    """The weights with the least squared error. Collinear columns share their effect.

    A column that is constant on the weighted rows is the intercept. Where several are, the one that is constant on all
    the rows gets the coefficient, and the others get exactly 0.

    A subclass that replaces only `penalised` keeps all that follows from sums: the fit by pattern, by stream and with
    each row left out.

    Examples
    --------
    >>> y = torch.tensor([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]]).double()
    >>> LeastSquares()(y, 3 + 2 * y[:, 1], torch.ones(3).double()).round(decimals=9).tolist()
    [3.0, 2.0]
    """

    degree = 2.0
    takes_offsets = True

    def forward(self, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        origin = Origin.of(y, z)
        matrices, sizes = mean_products(*origin.moved(y, z), weight)
        weights = self.from_means(matrices, sizes, intercept_on(y, weight, origin.intercept))
        return (origin.restored(weights) * (sizes > 0)[..., None]).to(y.dtype)

    def penalised(self, covariances: Tensor, sizes: Tensor) -> Tensor:
        """Return the matrices whose least squares are the slopes, from those of `[-z, y]` about their means.

        `covariances` is (..., d + 1, d + 1), and `sizes` (...) is the total weight of the rows.
        """
        return covariances

    def from_losses(self, losses: TermLosses, intercept: Tensor) -> Tensor:
        """Return the (..., d) weights for each loss matrix. `intercept` (..., d) marks any constant column."""
        return self.from_means(losses.matrices, losses.sizes, intercept)

    def left_out(self, y: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights, and each row's prediction from the other rows, with the penalty held as it is.

        A row that alone decides a coefficient can't be predicted, and gets a typical value of `z`.
        """
        if not is_quadratic(self):
            return super().left_out(y, z, weight)
        origin = Origin.of(y, z)
        intercept = intercept_on(y, weight, origin.intercept)
        moved_y, moved_z = origin.moved(y, z)
        matrices, sizes = mean_products(moved_y, moved_z, weight)
        centred = Centred.of(matrices, intercept)
        penalised, sizes = self.penalised(centred.matrices, sizes), sizes[..., None]
        weights = centred.weights(least_squares(penalised))
        spread = quadratic_forms(moved_y, inverse_products(matrices, centred, penalised))
        free = 1 - spread * (weight / sizes.where(sizes > 0, 1))
        residuals = (moved_z - predictions(moved_y, weights)) / free.clamp(min=_FORCED)
        return origin.restored(weights) * (sizes > 0), z - residuals.where(free > _FORCED, moved_z)

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums | None:
        if not is_quadratic(self):
            return None
        return FitBySums(partial(self.from_losses, intercept=intercept_on(y, weight, Origin.of(y, z).intercept)))

    def from_means(self, matrices: Tensor, sizes: Tensor, intercept: Tensor) -> Tensor:
        """Return the weights of `from_losses`, for (..., d + 1, d + 1) matrices and (...) sizes as plain tensors."""
        centred = Centred.of(matrices, intercept)
        return centred.weights(least_squares(self.penalised(centred.matrices, sizes)))


@public("torch_clr.equations")
class Ridge(LeastSquares):
    """Least squares with the slopes shrunk: it minimises Σ weight × residual² + α Σ_j var(y_j) w_j².

    So the columns' units don't matter, and the intercept is free. Without one, mean squares stand for the variances.

    Parameters
    ----------
    alpha : float or Tensor
        α, in rows: a fit on that many rows has its slopes about halved. An `nn.Parameter` can be learned.

    Raises
    ------
    ValueError
        If `alpha` is not one positive, finite number.
    """

    def __init__(self, alpha: float | Tensor = 1.0) -> None:
        super().__init__()
        if not isinstance(alpha, Tensor):
            require_positive("alpha", alpha)
        elif alpha.ndim:
            raise ValueError(f"alpha must be one number, got a tensor of shape {tuple(alpha.shape)}")
        else:
            require((alpha > 0) & alpha.isfinite(), "alpha", alpha, "a positive, finite number")
        self.alpha = alpha

    def penalised(self, covariances: Tensor, sizes: Tensor) -> Tensor:
        ridge = self.alpha * diagonal(covariances)[..., 1:] / sizes.where(sizes > 0, 1)[..., None]
        return covariances + torch.diag_embed(pad(ridge, (1, 0)))

    def extra_repr(self) -> str:
        return f"alpha={torch.as_tensor(self.alpha, device='cpu').item():g}"


def is_quadratic(equation: Equation | None) -> bool:
    """Return whether loss matrices give both an equation's fit and its costs. None stands for least squares."""
    if equation is None:
        return True
    return type(equation).forward is LeastSquares.forward and type(equation).costs is Equation.costs


def mean_products(y: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss matrix and the total weight for each weighting of the rows, without copying shared rows."""
    sums = gram(torch.cat([-z[..., None], y], -1), weight.double())
    sizes = weight.double().sum(-1).expand(sums.shape[:-2])
    return sums / sizes.where(sizes > 0, 1)[..., None, None], sizes


def inverse_products(matrices: Tensor, centred: Centred, penalised: Tensor) -> Tensor:
    """Return the (..., d, d) inverse of the penalised mean products of `y`, built from their centred part."""
    curvature, column = penalised[..., 1:, 1:], centred.intercept.double()
    centring = torch.eye(column.shape[-1], dtype=column.dtype, device=column.device)
    centring = (centring - centred.means[..., 1:, None] * column[..., None, :]) * (diagonal(curvature) > 0)[..., None]
    own = diagonal(matrices)[..., 1:]
    return centring.mT @ solve(curvature, centring) + torch.diag_embed(column / own.where(own > 0, 1))


@public("torch_clr.equations")
class Sparse(LeastSquares):
    """Least squares on at most `max_predictors` columns besides the intercept. The other weights are exactly 0.

    Columns are added one at a time, and then exchanged for as long as that lowers the error. That can stop short of
    the best subset, which is NP-hard to find. Gradients hold the subset fixed.

    Parameters
    ----------
    max_predictors : int
    max_swaps : int
        The most exchanges. 0 is plain forward selection.

    Raises
    ------
    ValueError
        If either argument is not a count.

    Examples
    --------
    >>> import torch
    >>> y = torch.randn(50, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    >>> weights = Sparse(2)(y, y[:, 1] - y[:, 4] + 0.01 * y[:, 0], torch.ones_like(y[:, 0]))
    >>> weights.nonzero().flatten().tolist()
    [1, 4]
    """

    def __init__(self, max_predictors: int, max_swaps: int = 20) -> None:
        super().__init__()
        require_count("max_predictors", max_predictors, least=0)
        require_count("max_swaps", max_swaps, least=0)
        self.max_predictors, self.max_swaps = int(max_predictors), int(max_swaps)

    def penalised(self, covariances: Tensor, sizes: Tensor) -> Tensor:
        dim = covariances.shape[-1] - 1
        if self.max_predictors >= dim:
            return covariances
        return restricted(covariances, chosen_mask(covariances, Price(), self.max_predictors, self.max_swaps))

    def rough(self) -> "Sparse":
        forward_only = copy.copy(self)
        forward_only.max_swaps = 0
        return forward_only

    def unknowns(self, dim: int) -> int:
        return min(dim, self.max_predictors + 1)

    def extra_repr(self) -> str:
        return f"max_predictors={self.max_predictors}"
