"""Quantile regression, by an interior-point method whose steps are weighted least squares."""

import warnings
from collections.abc import Callable
from numbers import Real

import torch
from torch import Tensor

from torch_clr.equations.intercept import Centred, Origin, diagonal, intercept_on
from torch_clr.equations.protocol import Equation, predictions, shares_of
from torch_clr.losses import gram, solve
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count, require_positive
from torch_clr.support.notices import FitWarning

_ROUGH_TOLERANCE = 0.03
_TO_BOUNDARY = 0.9995  # the share of the way to the nearest bound that a step may go
_ROUNDING = 1e-13  # of a residual, as a share of z


@public("torch_clr.equations")
class Quantile(Equation):
    """Quantile regression: a share `quantile` of the rows lies below the prediction. The cost is the pinball loss.

    The intercept is found as in `LeastSquares`. The fit passes through d of the rows, and its first derivatives in
    `y` and `z` are those of the plane through them. Sums can't make this fit, so it is made on the rows searched.

    Parameters
    ----------
    quantile : float
        τ, in (0, 1). A row costs τ times a positive residual, and 1 − τ times the size of a negative one.
    tolerance : float
        How far the mean cost may be above the least, as a share of a typical cost.
    max_steps : int
        A fit that stops here warns.

    Raises
    ------
    ValueError
        If `quantile` is not between 0 and 1, `tolerance` is not positive, or `max_steps` is not a count.

    Examples
    --------
    >>> z = torch.tensor([1.0, 2.0, 3.0, 4.0, 1000.0]).double()
    >>> Quantile()(torch.ones(5, 1).double(), z, torch.ones_like(z)).round(decimals=6).tolist()
    [3.0]
    """

    degree = 1.0
    takes_offsets = True
    keeps_predictors = True
    quantile: float
    tolerance: float
    max_steps: int

    def __init__(self, quantile: float = 0.5, tolerance: float = 1e-9, max_steps: int = 100) -> None:
        super().__init__()
        if not isinstance(quantile, Real) or not 0 < quantile < 1:
            raise ValueError(f"quantile must be in (0, 1), got {quantile!r}")
        require_positive("tolerance", tolerance)
        require_count("max_steps", max_steps)
        self.quantile, self.tolerance, self.max_steps = float(quantile), tolerance, max_steps

    def forward(self, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        origin, dtype, weight = Origin.of(y, z), y.dtype, weight.detach().double()
        intercept = intercept_on(y, weight, origin.intercept)
        (y, z), share = origin.moved(y, z), shares_of(weight)
        centred = Centred(gram(torch.cat([-z[..., None], y], -1).detach(), share), intercept)
        live = intercept | (diagonal(centred.matrices)[..., 1:] > 0)
        weights, stiffness = self._minimise(y.detach(), z.detach(), share, live)
        # Only the rows that the fit passes through are stiff. This step has the value 0, and their derivative.
        residuals = z - predictions(y, weights)
        step = _solver(y.detach(), stiffness, live)(stiffness * (residuals - residuals.detach()))
        return (origin.restored(weights + step) * share.any(-1, keepdim=True)).to(dtype)

    def costs(self, prediction: Tensor, z: Tensor) -> Tensor:
        residuals = z - prediction
        return torch.maximum(self.quantile * residuals, (self.quantile - 1) * residuals)

    def rough(self) -> "Quantile":
        return self._with(tolerance=max(self.tolerance, _ROUGH_TOLERANCE))

    def extra_repr(self) -> str:
        return f"quantile={self.quantile:g}"

    def _minimise(self, y: Tensor, z: Tensor, share: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        """Solve the linear program by Mehrotra's method. Return the coefficients, and the last step's row weights.

        A residual is split as `above - below`, both positive. The dual has an `a` in (0, 1) for each row, with Σ share
        (a − 1 + τ) y = 0, and the gap is the mean of `a × below + (1 − a) × above`. Only the columns in the (..., d)
        mask `live` get a coefficient. Running out of steps warns.
        """

        def mean(values: Tensor) -> Tensor:
            return (share * values).sum(-1, keepdim=True)

        def reach(*ratios: Tensor) -> Tensor:
            steepest = (torch.minimum(*ratios) * counted).nan_to_num(0).amin(-1, keepdim=True)
            return _TO_BOUNDARY / (-steepest).clamp(min=_TO_BOUNDARY)

        weights = _solver(y, share, live)(share * z)
        residuals, counted = z - predictions(y, weights), share > 0
        if not z.shape[-1]:
            return weights, share
        floor = _ROUNDING * mean(z.abs()) + 1e-100
        above = residuals.clamp(min=0) + mean(residuals.abs()) + floor
        below, a = above - residuals, torch.full_like(residuals, 1 - self.quantile)
        b, tolerance = 1 - a, 2 * min(self.quantile, 1 - self.quantile) * self.tolerance
        for _ in range(self.max_steps):
            stiffness, gap = 1 / (above / b + below / a), mean(a * below + b * above)
            # The root keeps an outlier, which the fit ignores, from setting the scale.
            unsolved = gap > tolerance * mean((above + below).sqrt()).square() + 4 * floor
            if not unsolved.any():
                break
            weighted, residuals = share * stiffness, above - below
            solved = _solver(y, weighted, live)
            aim_below = aim_above = torch.zeros_like(gap)
            for corrects in (False, True):
                target = residuals + aim_below / a - aim_above / b
                step = solved(weighted * target + share * (self.quantile - b))
                da = stiffness * (target - predictions(y, step))
                d_below, d_above = (aim_below - below * da) / a - below, (aim_above + above * da) / b - above
                dual, primal = reach(da / a, -da / b), reach(d_below / below, d_above / above)
                if not corrects:
                    after = (a + dual * da) * (below + primal * d_below) + (b - dual * da) * (above + primal * d_above)
                    centre = (mean(after) / gap) ** 3 * gap / 2
                    aim_below, aim_above = centre - da * d_below, centre + da * d_above
            moves = unsolved & counted
            weights = (weights + primal * step).where(unsolved, weights)
            a, b = (a + dual * da).where(moves, a), (b - dual * da).where(moves, b)
            below = (below + primal * d_below).where(moves, below)
            above = (above + primal * d_above).where(moves, above)
        else:
            message = f"a quantile fit did not converge in max_steps={self.max_steps}: raise that, or its tolerance"
            warnings.warn(message, FitWarning, stacklevel=2)
        return weights, share * stiffness * gap


def _solver(y: Tensor, weight: Tensor, live: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function from each row's weight times its target to the (..., d) weighted least-squares coefficients.

    The columns of `y` outside the mask `live` get 0.
    """
    matrices = gram(y, weight) * (live[..., :, None] & live[..., None, :])
    return lambda pulls: solve(matrices, (predictions(y.mT, pulls) * live)[..., None])[..., 0]
