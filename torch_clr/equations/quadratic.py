"""Equations that need only the loss matrix of their rows: least squares, ridge, best-subset and guarded regression."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import Centred, Origin, diagonal, intercept_on, restricted
from torch_clr.equations.outliers import Scatter, ends
from torch_clr.equations.protocol import FORCED, Equation, FitBySums, predictions, with_a_row
from torch_clr.equations.subsets import Price, chosen_mask
from torch_clr.losses import TermLosses, gram, homogeneous, least_squares, quadratic_forms, solve
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require, require_count, require_positive

_THIN = 1e-3  # a combination of standardised predictors with less variance than this is nearly constant
_EVIDENT = 4.0  # standard errors that show the target to depend on one, as it may on the difference of two times
# A row is outlying if the fit of the other rows misses it by this many times their error, and it lies this many times
# as far out as the nearest far row could. Nearer ones are usually a column's own long tail, as new rows will have too.
_OUTLYING_RESIDUAL, _OUTLYING_DISTANCE = 10.0, 3.0
_ROWS_EACH = 3  # with fewer rows for each predictor, no row can be told from the rest, and any columns look collinear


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
    keeps_predictors = True

    def forward(self, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        origin = Origin.of(y, z)
        matrices, sizes = mean_products(*origin.moved(y, z), weight)
        weights = self.from_means(matrices, sizes, intercept_on(y, weight, origin.intercept))
        return (origin.restored(weights) * (sizes > 0)[..., None]).to(y.dtype)

    def penalised(self, covariances: Tensor, sizes: Tensor) -> Tensor:
        """Return the `covariances` of `[-z, y]` with this equation's penalty added. Least squares adds none.

        The slopes are the least-squares solution of the result.

        `covariances` is (..., d + 1, d + 1), and `sizes` (...) is the total weight of the rows.
        """
        return covariances

    def from_losses(self, losses: TermLosses, intercept: Tensor) -> Tensor:
        """Return the (..., d) coefficients for each loss matrix. `intercept` (..., d) marks any constant column."""
        return self.from_means(losses.matrices, losses.sizes, intercept)

    def left_out(self, y: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coefficients, and each row's prediction from the other rows, with the penalty held as it is.

        A row that alone decides a coefficient can't be predicted, and gets a typical value of `z`.
        """
        if not is_least_squares(self):
            return super().left_out(y, z, weight)
        origin = Origin.of(y, z)
        intercept = intercept_on(y, weight, origin.intercept)
        moved_y, moved_z = origin.moved(y, z)
        matrices, sizes = mean_products(moved_y, moved_z, weight)
        centred = Centred(matrices, intercept)
        penalised, sizes = self.penalised(centred.matrices, sizes), sizes[..., None]
        weights = centred.weights(least_squares(penalised))
        spread = quadratic_forms(moved_y, inverse_products(matrices, centred, penalised))
        free = 1 - spread * (weight / sizes.where(sizes > 0, 1))
        residuals = (moved_z - predictions(moved_y, weights)) / free.clamp(min=FORCED)
        return origin.restored(weights) * (sizes > 0), z - residuals.where(free > FORCED, moved_z)

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums | None:
        if not is_least_squares(self):
            return None
        return FitBySums(partial(self.from_losses, intercept=intercept_on(y, weight, Origin.of(y, z).intercept)))

    def from_means(self, matrices: Tensor, sizes: Tensor, intercept: Tensor) -> Tensor:
        """Return what `from_losses` does, given the (..., d + 1, d + 1) loss matrices and their (...) sizes."""
        centred = Centred(matrices, intercept)
        return centred.weights(least_squares(self.penalised(centred.matrices, sizes)))


@public("torch_clr.equations")
class Ridge(LeastSquares):
    """Least squares with the slopes shrunk: it minimises Σ weight × residual² + α Σ_j var(y_j) w_j².

    So the columns' units don't matter, and the intercept is free. Without one, mean squares stand for the variances.

    Parameters
    ----------
    alpha : float or Tensor
        α, in rows: a fit on that many rows has its slopes about halved. An `nn.Parameter` can be learned.
        Its absolute value counts, so a step of the optimiser past 0 leaves the penalty positive.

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
        alpha = self.alpha.abs() if isinstance(self.alpha, Tensor) else self.alpha
        ridge = alpha * diagonal(covariances)[..., 1:] / sizes.where(sizes > 0, 1)[..., None]
        return covariances + torch.diag_embed(pad(ridge, (1, 0)))

    def extra_repr(self) -> str:
        return f"alpha={torch.as_tensor(self.alpha, device='cpu').item():g}"


def is_least_squares(equation: Equation | None) -> bool:
    """Return whether an equation is least squares, perhaps penalised, so that loss matrices give its fit and costs.

    None stands for ordinary least squares.
    """
    if equation is None:
        return True
    return type(equation).forward is LeastSquares.forward and type(equation).costs is Equation.costs


def mean_products(y: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss matrix and the total weight for each weighting of the rows, without copying shared rows."""
    sums = gram(torch.cat([-z[..., None], y], -1), weight.double())
    sizes = weight.double().sum(-1).expand(sums.shape[:-2])
    return sums / sizes.where(sizes > 0, 1)[..., None, None], sizes


def inverse_products(matrices: Tensor, centred: Centred, penalised: Tensor) -> Tensor:
    """Return the (..., d, d) inverse of the penalised mean products of `y`, from which leverages follow.

    `matrices` are the loss matrices, `centred` is their centred form, and `penalised` is that form's covariances with
    the penalty added.
    """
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

    keeps_predictors = False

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
        return self._with(max_swaps=0)

    def unknowns(self, dim: int) -> int:
        return min(dim, self.max_predictors + 1)

    def extra_repr(self) -> str:
        return f"max_predictors={self.max_predictors}"


@public("torch_clr.equations")
class GuardedLeastSquares(Equation):
    """Least squares that leaves out outlying rows, and gives no slope to a nearly constant combination of columns.

    A row is outlying if its numbers lie very far from those of the others, and their fit misses it badly. A nearly
    constant combination keeps its slope if the target evidently depends on it. On rows with neither, this is
    `LeastSquares`. Gradients hold the guards fixed. Inside `Generalised`, every row that lies so far out is left out.

    Parameters
    ----------
    max_predictors : int, optional
        The most slopes, which are chosen as in `Sparse`. That keeps one of several collinear columns by itself.

    Raises
    ------
    ValueError
        If `max_predictors` is not a count.

    Examples
    --------
    >>> y = torch.stack([torch.ones(50), torch.arange(50.0)], -1).double()
    >>> z, y[7, 1] = 3 + 2 * y[:, 1], -9999
    >>> GuardedLeastSquares()(y, z, torch.ones(50).double()).round(decimals=6).tolist()
    [3.0, 2.0]
    """

    degree = 2.0
    takes_offsets = True
    _held: "Guards | None" = None

    def __init__(self, max_predictors: int | None = None) -> None:
        super().__init__()
        if max_predictors is not None:
            require_count("max_predictors", max_predictors, least=0)
        self.max_predictors, self.keeps_predictors = max_predictors, max_predictors is None

    def forward(self, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        return self.guards(y, z, weight).fit(y, z, weight).to(y.dtype)

    def guards(self, y: Tensor, z: Tensor, weight: Tensor) -> "Guards":
        """Learn from these rows what to guard against.

        Returns
        -------
        Guards
            Their method `wild` marks the outlying rows, `collinear` lists the collinear predictors, and `fit` fits
            these rows or others.
        """
        return self._held or Guards(y, z, weight, self.max_predictors)

    def held(self, y: Tensor, z: Tensor, weight: Tensor, curvature: Tensor, least_ridge: Tensor) -> Equation:
        return self._with(_held=Guards(y, z, weight, self.max_predictors, is_working=True))

    def unknowns(self, dim: int) -> int:
        return dim if self.max_predictors is None else min(dim, self.max_predictors + 1)

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums:
        """Return a plan for all the rows, with the guards of this sample of them. It leaves out the outlying rows."""
        guards = self.guards(y, z, weight)
        return FitBySums(
            lambda sums: guards.solve(sums.matrices, sums.sizes), lambda y, z: (~guards.wild(y, z)).double()
        )

    def extra_repr(self) -> str:
        return "" if self.max_predictors is None else f"max_predictors={self.max_predictors}"


class Guards:
    """The tests for outlying rows and nearly collinear columns that `GuardedLeastSquares` learns from weighted rows.

    With `is_working`, `z` is a working response. That follows the last fit wherever the fit goes, so its residual
    can't clear a remote row, and every very far row is outlying.

    Attributes
    ----------
    numbers : (..., 1, d) bool
        The columns in which `scatter` measures a row's distance.
    projection : (..., d, d)
        Removes from any slopes the part that the rows can't tell.
    thin : (..., d, d)
        Projects the standardised predictors on their nearly constant combinations.
    trimmed, max_residual : (..., d), (..., 1)
        The coefficients without the far rows, and the largest residual from those that a very far row may have.
    """

    def __init__(
        self, y: Tensor, z: Tensor, weight: Tensor, max_predictors: int | None, is_working: bool = False
    ) -> None:
        y, z, weight = with_a_row(y.detach().mT).mT, with_a_row(z.detach()), with_a_row(weight.detach().double())
        self.origin, self.max_predictors, self.is_working = Origin.of(y, z), max_predictors, is_working
        self.intercept = intercept_on(y, weight, self.origin.intercept)
        y, z = self.origin.moved(y, z)
        enough = (weight > 0).sum(-1, keepdim=True) >= _ROWS_EACH * y.shape[-1]
        self.numbers = _numbers(y, weight) & enough[..., None]
        self.scatter = Scatter.of(y * self.numbers, weight)
        matrices, sizes = mean_products(y, z, near := weight * ~self.scatter.far)
        covariances = Centred(matrices, self.intercept).matrices
        self.projection, self.thin = _sound_directions(covariances, (near > 0).sum(-1, keepdim=True), enough)
        self.trimmed = self.solve(matrices, sizes)
        errors = homogeneous(self.trimmed)[..., None, :]
        loss = (errors @ matrices @ errors.mT)[..., 0].maximum(1e-12 * matrices[..., :1, 0])
        self.max_residual = _OUTLYING_RESIDUAL * loss.sqrt()

    def wild(self, y: Tensor, z: Tensor) -> Tensor:
        """Return the (..., N) mask of the outlying rows, which the fit leaves out."""
        y, z = self.origin.moved(y.detach(), z.detach())
        remote = self.scatter.distances(y * self.numbers) > _OUTLYING_DISTANCE * self.scatter.radius
        return remote if self.is_working else remote & ((z - predictions(y, self.trimmed)).abs() > self.max_residual)

    def collinear(self) -> list[list[int]]:
        """Return the sets of columns of `y` that are nearly collinear, for a single problem."""
        # Two predictors belong together if they meet in the thin directions, however those happen to be rotated.
        meet = self.thin.reshape(self.thin.shape[-2:]).abs() > 2 * _THIN
        meet = meet & diagonal(meet) & diagonal(meet)[:, None]
        for _ in range(len(meet).bit_length()):
            meet = meet.double() @ meet.double() > 0
        sets = {tuple(row.nonzero()[:, 0].tolist()) for row in meet[diagonal(meet)]}
        return [list(places) for places in sorted(sets)]

    def fit(self, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        """Return the (..., d) least-squares coefficients of these rows under these guards, without outlying rows."""
        origin = Origin.of(y, z)
        matrices, sizes = mean_products(*origin.moved(y, z), weight * ~self.wild(y, z))
        return origin.restored(self.solve(matrices, sizes)) * (sizes > 0)[..., None]

    def solve(self, matrices: Tensor, sizes: Tensor) -> Tensor:
        """Return the (..., d) coefficients for the loss matrices of rows that are not outlying, and their `sizes`."""
        if self.max_predictors is not None:
            return Sparse(self.max_predictors).from_means(matrices, sizes, self.intercept)
        centred, lift = Centred(matrices, self.intercept), pad(self.projection, (1, 0, 1, 0))
        lift[..., 0, 0] = 1
        slopes = least_squares(lift.mT @ centred.matrices @ lift)
        return centred.weights((self.projection @ slopes[..., None])[..., 0])


def _numbers(y: Tensor, weight: Tensor) -> Tensor:
    """Return the (..., 1, d) mask of the columns with over two distinct values on the rows of positive `weight`.

    Only those can have outlying cells, since a rare category is no outlier.
    """
    is_absent = (weight <= 0).unsqueeze(-2)
    least, most = ends(y.mT, is_absent)
    return ((y.mT > least) & (y.mT < most) & ~is_absent).any(-1).unsqueeze(-2)


def _sound_directions(covariances: Tensor, rows: Tensor, enough: Tensor) -> tuple[Tensor, Tensor]:
    """Return `Guards.projection` and `Guards.thin`, both (..., d, d), which deal with near collinearity.

    The first removes from any slopes the nearly constant combinations of predictors on which the target does not
    evidently depend. The second projects on all such combinations. `covariances` are those of `[-z, y]` on a number of
    `rows`. Where `enough` is false, the rows are too few to tell, and no combination counts.
    """
    total, variances = covariances[..., :1, 0], diagonal(covariances)[..., 1:]
    varies = variances > 0
    scale = variances.where(varies, 1).rsqrt()[..., None]
    variances, axes = torch.linalg.eigh(covariances[..., 1:, 1:] * scale * scale.mT + torch.diag_embed(1.0 * ~varies))
    axes, thin = axes * varies[..., None], (variances < _THIN) & enough
    explained = (covariances[..., :1, 1:] * scale.mT @ axes)[..., 0, :].square()
    explained = explained / variances.where(variances > 1e-12, torch.inf)
    freedom = (rows - varies.sum(-1, keepdim=True) - 1).clamp(min=1)
    noise = (total - explained.sum(-1, keepdim=True)).maximum(1e-12 * total) / freedom
    dropped = axes * (thin & (explained <= _EVIDENT**2 * noise))[..., None, :]
    projection = torch.diag_embed(torch.ones_like(variances)) - dropped @ dropped.mT * scale / scale.mT
    return projection, axes * thin[..., None, :] @ axes.mT
