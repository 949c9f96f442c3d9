"""A linear fit that outliers, wild predictor cells and nearly collinear columns don't wreck."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import Centred, Origin, diagonal, intercept_on
from torch_clr.equations.protocol import Equation, FitBySums, predictions
from torch_clr.equations.quadratic import inverse_products, mean_products
from torch_clr.losses import TermLosses, least_squares, quadratic_forms
from torch_clr.support.checks import require_count, require_positive

# Ridges in rows, as multiples of the share of the target's variance that is noise.
_LADDER = (0.25, 2.0, 8.0, 32.0, 128.0)
_NORMAL = 1.2533  # a normal distribution's standard deviation over its mean absolute value
_WILD = 20.0  # no residual moves the intercept by more than this many standard deviations would
_FAR = 6.0  # mean absolute deviations: a cell farther out has next to no say in the first fit
_SAY = 3.0  # standard errors by which the far rows together may move the fit
_FLAT = 1e-4  # of a column's size: a smaller deviation is none
_COLUMNS = 16  # looked at together, which bounds the memory
_FREE, _FORCED = 1e-4, 1e-9  # the fit must pass through a row whose leverage is within the first of 1
_UNKNOWN = 1e100  # the residual of such a row, as far as the others can vouch for it
_FLOOR = 1e-12  # of the target's spread: residuals below it are rounding


class Huber(Equation):
    """Huber regression with bounded leverage, and slopes shrunk as far as leave-one-out errors ask.

    Its cost is still the squared error, so the intercept makes the mean residual 0. Neither the columns' units nor
    those of the weights matter.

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
        Of reweighting.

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
        fit, _, _, shift = self._fit(rows)
        weights = rows.origin.restored(fit.weights + rows.intercept * shift / rows.level)
        return weights * rows.share.any(-1, keepdim=True), z - fit.left_out + shift

    def rough(self) -> "Huber":
        return Huber(self.delta, scale=self.scale, reach=self.reach, shrink=False, recentre=self.recentre, rounds=1)

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums:
        """One more round on all the rows, from the fit on the sample."""
        rows = _Rows.of(y, z, weight)
        fit, scale, bound, shift = self._fit(rows)

        def damping(y: Tensor, z: Tensor) -> Tensor:
            y, z = rows.origin.moved(y, z)
            residuals, distances = z - predictions(y, fit.weights), quadratic_forms(y, fit.precision)
            damped = self._nearness(rows, distances, residuals, scale) * self._closeness(residuals, scale)
            return damped.maximum(_influence(rows, distances, residuals, bound))

        def solve(losses: TermLosses) -> Tensor:
            centred = Centred.of(losses.matrices, rows.intercept)
            weights = centred.weights(least_squares(_ridged(centred.matrices, fit.ridge)))
            return weights + rows.intercept * shift / rows.level

        return FitBySums(solve, damping)

    def extra_repr(self) -> str:
        return f"delta={self.delta}"

    def _fit(self, rows: "_Rows") -> tuple["_Fit", Tensor, Tensor, Tensor]:
        """The last fit, the standard deviation of its residuals, `_bound`, and what to add to its predictions."""
        share = trusted = rows.share if self.reach is None else rows.share * _plainly_usual(rows)
        for _ in range(self.rounds):
            fit = _Fit.of(rows, *rows.moments(share))
            # Each round's scale is that of the rows as the last one weighed them, so a wild row has no say in it.
            scale = _NORMAL * _mean(fit.residuals.abs(), trusted) + _FLOOR * rows.spread
            scale = scale if self.scale is None else torch.full_like(scale, self.scale)
            near = rows.share * self._nearness(rows, fit.distances, fit.left_out.where(fit.is_free, _UNKNOWN), scale)
            share = near * self._closeness(fit.residuals, scale)
            trusted = near * self._closeness(fit.residuals, 2 * scale)
        bound = self._bound(rows, fit, scale)
        moments = rows.moments(share.maximum(rows.share * _influence(rows, fit.distances, fit.left_out, bound)))
        fit = _Fit.of(rows, *moments, self._ridge(rows, moments, scale) if self.shrink else None)
        shift = _mean(fit.residuals.clamp(-_WILD * scale, _WILD * scale), near)
        return fit, scale, bound, shift * rows.intercept.any(-1, keepdim=True) * self.recentre

    def _closeness(self, residuals: Tensor, scale: Tensor) -> Tensor:
        return self.delta * scale / residuals.abs().maximum(self.delta * scale)

    def _nearness(self, rows: "_Rows", distances: Tensor, residuals: Tensor, scale: Tensor) -> Tensor:
        """Less than 1 for a row that is far from the others, unless they predict it well."""
        if self.reach is None:
            return torch.ones_like(distances)
        d = rows.y.shape[-1]
        limit = self.reach * (d + 2) * rows.count / (rows.count - d).clamp(min=1)
        return (limit / distances.maximum(limit)).maximum(self._closeness(residuals, 2 * scale)).square()

    def _bound(self, rows: "_Rows", fit: "_Fit", scale: Tensor) -> Tensor:
        """The pull that a far row keeps. It shows that a slope doesn't carry that far, and new rows will be far too."""
        if self.reach is None:
            return torch.zeros_like(scale)
        bound = _SAY * scale * rows.count.sqrt()
        bounded = _farness(rows, fit.distances) - _influence(rows, fit.distances, fit.left_out, bound)
        return bound * (rows.count * _mean(bounded, rows.share)).clamp(min=1).rsqrt()

    def _ridge(self, rows: "_Rows", moments: tuple[Tensor, Tensor, Centred], scale: Tensor) -> Tensor:
        """The step of the ladder with the least leave-one-out error, as a share of each column's variance."""
        variance = moments[2].matrices[..., :1, 0]
        unit = scale.square() / (variance + scale.square()) / rows.count
        with torch.no_grad():
            errors = (_Fit.of(rows, *moments, step * unit).left_out.abs().minimum(_WILD * scale) for step in _LADDER)
            losses = torch.cat([_mean((each / scale + _FLOOR) ** 2, rows.share) for each in errors], -1).log()
            best = (losses <= losses.amin(-1, keepdim=True) + 1e-6).byte().argmax(-1, keepdim=True)
        return unit * unit.new_tensor(_LADDER)[best]


@dataclass(frozen=True, eq=False)
class _Rows:
    """The rows from their `origin`, and each one's `share` of the weight. `count` is their effective number."""

    y: Tensor
    z: Tensor
    share: Tensor
    count: Tensor
    spread: Tensor
    origin: Origin
    intercept: Tensor
    level: Tensor

    @classmethod
    def of(cls, y: Tensor, z: Tensor, weight: Tensor) -> "_Rows":
        origin, total = Origin.of(y, z), weight.double().sum(-1, keepdim=True)
        intercept, share = intercept_on(y, weight, origin.intercept), weight / total.where(total > 0, 1)
        y, z = origin.moved(y, z)
        level = _mean(predictions(y, intercept.double()), share).detach()
        count = 1 / share.square().sum(-1, keepdim=True).where(total > 0, 1)
        spread = _mean(z.detach().abs().sqrt(), share.detach()).square() + 1e-100
        return cls(y, z, share, count, spread, origin, intercept, level.where(level != 0, 1))

    def moments(self, share: Tensor) -> tuple[Tensor, Tensor, Centred]:
        matrices, total = mean_products(self.y, self.z, share)
        return share / total.where(total > 0, 1)[..., None], matrices, Centred.of(matrices, self.intercept)


@dataclass(frozen=True, eq=False)
class _Fit:
    """Weighted least squares. `distances` are squared Mahalanobis distances of each row from the others."""

    weights: Tensor
    ridge: Tensor | None
    precision: Tensor
    residuals: Tensor
    left_out: Tensor
    is_free: Tensor
    distances: Tensor

    @classmethod
    def of(cls, rows: _Rows, share: Tensor, matrices: Tensor, centred: Centred, ridge: Tensor | None = None) -> "_Fit":
        penalised = _ridged(centred.matrices, ridge)
        weights, precision = centred.weights(least_squares(penalised)), inverse_products(matrices, centred, penalised)
        residuals, distances = rows.z - predictions(rows.y, weights), quadratic_forms(rows.y, precision)
        free = (1 - distances * share).clamp(min=_FORCED)
        is_free = free > _FREE
        return cls(
            weights, ridge, precision, residuals, (residuals / free).where(is_free, rows.z), is_free, distances / free
        )


def _farness(rows: _Rows, distances: Tensor) -> Tensor:
    usual = 2 * (rows.y.shape[-1] + 2)
    return 1 - usual / distances.clamp(min=usual)


def _influence(rows: _Rows, distances: Tensor, residuals: Tensor, bound: Tensor) -> Tensor:
    """The factor on a far row's weight at which its distance times its residual is at most `bound`."""
    return _farness(rows, distances) * bound / (distances.clamp(min=1).sqrt() * residuals.abs()).maximum(bound + 1e-100)


def _plainly_usual(rows: _Rows) -> Tensor:
    """Near 0 for a row with a cell far from its column's mean. In a fit, several such rows would hide each other."""
    farthest = torch.zeros_like(rows.share)
    for cells in (rows.z[..., None, :], *rows.y.mT.split(_COLUMNS, -2)):
        share = rows.share[..., None]
        offsets = (cells - cells @ share).abs()
        usual = _FAR * (offsets @ share) + _FLAT * (cells.abs() @ share) + 1e-100
        farthest = farthest.maximum((offsets / usual).amax(-2))
    return (1 - farthest.clamp(1, 10).square()).exp()


def _ridged(covariances: Tensor, ridge: Tensor | None) -> Tensor:
    if ridge is None:
        return covariances
    return covariances + torch.diag_embed(pad(ridge * diagonal(covariances)[..., 1:], (1, 0)))


def _mean(values: Tensor, weight: Tensor) -> Tensor:
    total = weight.sum(-1, keepdim=True)
    return (values * weight).sum(-1, keepdim=True) / total.where(total > 0, 1)
