"""A linear fit that outliers, wild predictor cells and nearly collinear columns don't wreck."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.equations.intercept import Origin, intercept_on
from torch_clr.equations.outliers import NORMAL_RATIO, huber_weights, wild_rows
from torch_clr.equations.protocol import Equation, FitBySums, effective_rows, predictions, shares_of, weighted_mean
from torch_clr.equations.ridge_fits import (
    MAX_RESIDUAL,
    Moments,
    RidgeFit,
    best_ridge,
    left_out_by_ridge,
    no_worse_than_constant,
)
from torch_clr.losses import TermLosses, quadratic_forms
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count, require_positive

_FAR = 6.0  # mean absolute deviations: a cell farther out has almost no weight in the first fit
_FAR_INFLUENCE = 3.0  # standard errors by which the far rows together may move the fit
_FLAT = 1e-4  # a deviation below this share of a column's size counts as none
_COLUMNS = 16  # so many columns are looked at together, which bounds the memory
_OUTSIDE = 1e8  # at this squared distance a row lies in a direction in which the others don't vary
_UNKNOWN = 1e100  # stands for the leave-one-out residual of a row that the others can't predict
_FLOOR = 1e-12  # residuals below this share of the target's spread are rounding


@public("torch_clr.equations")
class Huber(Equation):
    """Huber regression with bounded leverage, and slopes shrunk as far as leave-one-out errors ask.

    Its cost is still the squared error, so the intercept makes the mean residual 0. Neither the columns' units nor
    those of the weights matter. With `reach` and `shrink`, its squared error on the rows that have no wild cell is
    never above that of a constant.

    Parameters
    ----------
    delta : float
        A row whose residual is past this many standard deviations weighs less.
    scale : float, optional
        That standard deviation, in the units of the target. By default it comes from the residuals.
    reach : float, optional
        A row weighs less if its squared distance from the others is past this many times the usual one, and they
        predict it badly. None turns that off.
    shrink, recentre : bool
        Whether to shrink the slopes, and whether to move the intercept to the mean residual.
    rounds : int
        How many times the rows are reweighted.

    Raises
    ------
    ValueError
        If `delta`, `scale` or `reach` is not a positive number, or `rounds` is not a count.

    Examples
    --------
    >>> y = torch.stack([torch.ones(50), torch.arange(50.0)], -1).double()
    >>> z, y[7, 1] = 3 + 2 * y[:, 1], -999
    >>> Huber()(y, z, torch.ones(50).double()).round(decimals=1).tolist()
    [3.0, 2.0]
    """

    degree = 2.0
    takes_offsets = True

    def __init__(
        self,
        delta: float = 2.0,
        *,
        scale: float | None = None,
        reach: float | None = 8.0,
        shrink: bool = True,
        recentre: bool = True,
        rounds: int = 3,
    ) -> None:
        super().__init__()
        for name, value in {"delta": delta, "scale": scale, "reach": reach}.items():
            if value is not None or name == "delta":
                require_positive(name, value)
        require_count("rounds", rounds)
        self.delta, self.scale, self.reach, self.rounds = delta, scale, reach, rounds
        self.shrink, self.recentre = shrink, recentre

    def forward(self, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        return self.left_out(y, z, weight)[0].to(y.dtype)

    def left_out(self, y: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        rows = _Rows.of(y, z, weight)
        found = self._fit(rows)
        weights = rows.origin.restored(found.weights)
        return weights * rows.share.any(-1, keepdim=True), z - found.left_out

    def rough(self) -> "Huber":
        """Return one with a single round of reweighting and no shrinkage."""
        return Huber(self.delta, scale=self.scale, reach=self.reach, shrink=False, recentre=self.recentre, rounds=1)

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums:
        """Return a plan for one more round of reweighting on all the rows, from the fit on this sample of them."""
        rows = _Rows.of(y, z, weight)
        found = self._fit(rows)

        def damping(y: Tensor, z: Tensor) -> Tensor:
            y, z = rows.origin.moved(y, z)
            residuals, distances = z - predictions(y, found.fit.weights), quadratic_forms(y, found.fit.precision)
            bound = self.delta * found.scale
            damped = self._nearness(rows, distances, residuals, bound) * huber_weights(residuals, bound)
            return damped.maximum(
                _farness(rows, distances) * huber_weights(_pull(distances, residuals), found.max_pull)
            )

        def solve(losses: TermLosses) -> Tensor:
            moments = Moments.of(losses.matrices[..., 1:, 1:], -losses.matrices[..., 0, 1:], rows.intercept)
            return moments.solved(found.ridge)[0] + (found.weights - found.fit.weights)

        return FitBySums(solve, damping)

    def extra_repr(self) -> str:
        return f"delta={self.delta}"

    def _fit(self, rows: "_Rows") -> "_Found":
        share = trusted = rows.share if self.reach is None else rows.share * _plainly_usual(rows)
        for remaining in reversed(range(self.rounds)):
            fit = rows.fit(share)
            # Each round's scale is that of the rows as the last one weighed them, so a wild row doesn't inflate it.
            scale = NORMAL_RATIO * weighted_mean(fit.residuals.abs(), trusted) + rows.floor
            scale = scale if self.scale is None else torch.full_like(scale, self.scale)
            bound = self.delta * scale
            missed = fit.left_out.where(fit.is_free & (fit.distances < _OUTSIDE), _UNKNOWN)
            near = rows.share * self._nearness(rows, fit.distances, missed, bound)
            share = near * huber_weights(fit.residuals, bound)
            trusted = near * huber_weights(fit.residuals, 2 * bound) if remaining else trusted
        max_pull, influence = self._influence(rows, fit, scale)
        share = share.maximum(rows.share * influence)
        ridge = _ridge(rows, share, scale) if self.shrink else None
        fit = rows.fit(share, ridge)
        most = MAX_RESIDUAL * scale
        shift = weighted_mean(fit.residuals.clamp(-most, most), near) * (rows.intercept.sum(-1, True) * self.recentre)
        final = fit
        if self.shrink and self.reach is not None:
            sound = rows.share * ~wild_rows(rows.y, rows.z, rows.share)
            final, shift = no_worse_than_constant(fit, shift, rows.fit(sound, ridge), rows.z, sound, self.recentre)
        weights = final.weights + rows.intercept * (shift / rows.level)
        return _Found(weights, final.left_out - shift, fit, ridge, scale, max_pull)

    def _nearness(self, rows: "_Rows", distances: Tensor, residuals: Tensor, bound: Tensor) -> Tensor:
        """Less than 1 for a row that is far from the others, unless they predict it well."""
        if self.reach is None:
            return torch.ones_like(distances)
        limit = self.reach * rows.usual_distance
        return (limit / distances.maximum(limit)).maximum(huber_weights(residuals, 2 * bound)).square()

    def _influence(self, rows: "_Rows", fit: RidgeFit, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The most that one far row may pull at the fit, and the (..., N) factor on its weight that allows so much.

        Far rows keep a bounded influence, because they show that a slope doesn't hold that far out, and some new rows
        will be far too.
        """
        if self.reach is None:
            return torch.full_like(scale, 1e-200), torch.zeros_like(fit.distances)
        farness, pull = _farness(rows, fit.distances), _pull(fit.distances, fit.left_out)
        most = _FAR_INFLUENCE * scale * rows.count.sqrt()
        bounded = rows.count * (rows.share * farness * (1 - huber_weights(pull, most))).sum(-1, keepdim=True)
        most = most * bounded.clamp(min=1).rsqrt()
        return most, farness * huber_weights(pull, most)


@dataclass(frozen=True, eq=False)
class _Rows:
    """The rows as seen from their `origin`, and each one's `share` of the weight.

    Attributes
    ----------
    intercept : (..., d)
        1 for the intercept's column, whose value is `level`.
    count, usual_distance, floor, level : (..., 1)
        The effective number of rows, a row's typical squared distance from the others, and the size of a residual that
        is only rounding.
    """

    y: Tensor
    z: Tensor
    share: Tensor
    origin: Origin
    intercept: Tensor
    count: Tensor
    usual_distance: Tensor
    floor: Tensor
    level: Tensor

    @classmethod
    def of(cls, y: Tensor, z: Tensor, weight: Tensor) -> "_Rows":
        origin, share, dim = Origin.of(y, z), shares_of(weight), y.shape[-1]
        intercept, count = intercept_on(y, weight, origin.intercept).double(), effective_rows(share)
        y, z = origin.moved(y, z)
        level = (predictions(y, intercept) * share).detach().sum(-1, keepdim=True)
        floor = _FLOOR * (z.abs().sqrt() * share).detach().sum(-1, keepdim=True).square() + 1e-112
        usual_distance = (dim + 2) * count / (count - dim).clamp(min=1)
        return cls(y, z, share, origin, intercept, count, usual_distance, floor, level + (level == 0))

    def fit(self, share: Tensor, ridge: Tensor | None = None) -> RidgeFit:
        return RidgeFit.of(self.y, self.z, share, self.intercept, ridge)


@dataclass(frozen=True, eq=False)
class _Found:
    """The final `weights` and leave-one-out residuals, and the last weighted `fit`, before its intercept was moved.

    `scale` is the standard deviation of its residuals, and `max_pull` is as in `Huber._influence`.
    """

    weights: Tensor
    left_out: Tensor
    fit: RidgeFit
    ridge: Tensor | None
    scale: Tensor
    max_pull: Tensor


def _ridge(rows: _Rows, share: Tensor, scale: Tensor) -> Tensor:
    """The (..., 1) ridge with the least leave-one-out error, as a share of each column's variance.

    It tries 1/4, 2, 8, 32 and 128 rows' worth, times the share of the target's variance that is noise.
    """
    mean = weighted_mean(rows.z, share) * rows.intercept.sum(-1, keepdim=True)
    variance, noise = weighted_mean((rows.z - mean).square(), share), scale.square()
    ladder = torch.logspace(-1, 7, 5, base=2, dtype=scale.dtype, device=scale.device)
    ridges = noise / (variance + noise) / rows.count * ladder.where(ladder > 1, 0.25)
    errors = left_out_by_ridge(rows.y, rows.z, share, rows.intercept, ridges).abs() / scale.detach().unsqueeze(-1)
    return best_ridge(ridges, (errors.clamp(max=MAX_RESIDUAL) + _FLOOR).square(), rows.share)


def _farness(rows: _Rows, distances: Tensor) -> Tensor:
    """0 for a row within twice the usual squared distance, and rising to 1 beyond it."""
    usual = 2 * (rows.y.shape[-1] + 2)
    return 1 - usual / distances.clamp(min=usual)


def _pull(distances: Tensor, residuals: Tensor) -> Tensor:
    """A row's distance times its residual, which is in proportion to how far it moves the fit."""
    return distances.clamp(min=1).sqrt() * residuals


def _plainly_usual(rows: _Rows) -> Tensor:
    """Near 0 for a row with a cell far from its column's mean. In a fit, several such rows would hide each other."""
    farthest, share = torch.ones_like(rows.share), rows.share.unsqueeze(-1)
    for cells in torch.cat([rows.z.unsqueeze(-1), rows.y], -1).mT.split(_COLUMNS, -2):
        offsets = (cells - cells @ share).abs()
        usual = offsets.add(cells.abs(), alpha=_FLAT / _FAR) @ share * _FAR + 1e-100
        farthest = farthest.maximum((offsets / usual).amax(-2))
    return (1 - farthest.clamp(max=10).square()).exp()
