"""An equation that chooses its own predictors."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import diagonal, first_of, intercept_among
from torch_clr.equations.protocol import Equation, FitBySums, effective_rows, shares_of
from torch_clr.equations.ranges import Ranges, gathered
from torch_clr.equations.shrinkage import Basis, RidgeFit, best_ridge, ridge_inverse
from torch_clr.equations.subsets import Price, chosen_slots
from torch_clr.losses import TermLosses
from torch_clr.support.checks import require_count

_NORMAL = 1.2533  # a normal distribution's standard deviation over its mean absolute value
_DELTA = 2.0  # a row whose residual is past this many standard deviations weighs less
_MAX_RESIDUAL = 20.0  # no residual moves the intercept by more than this many standard deviations would
_ROUNDING = 1e-12
_REVISIONS = 3
_THRESHOLD = 4.0


class Select(Equation):
    """A robust ridge regression on the few predictors that earn their place. The other weights are exactly 0.

    Predictors are added one at a time, for as long as each lowers the estimated error on new rows by more than the best
    of many useless ones would. Their slopes are shrunk as far as leave-one-out errors ask. Wild cells have no say in
    the choice or the fit, and a large residual weighs less, as in `Huber`. Gradients hold the subset fixed.

    Inside `Generalised` no residual weighs less, since a rare event is no outlier, and predicted totals are kept.

    Parameters
    ----------
    max_predictors : int, optional
        The most slopes. By default it is 24, or all of them if `threshold` is 0.
    threshold : float
        The F statistic that a predictor must reach. With 0, any gain is enough.
    extrapolate : bool
        By default a predictor is read only within the range that it had on the fitted rows. See `limits`.
    recentre : bool
        Whether to move the intercept so that the mean residual is 0.
    plain : sequence of int, optional
        The columns of `y` that hold the intercept and the table's own numbers, if the others are derived from them or
        mark categories. It changes no fit. A search rates its first guesses on these columns alone, which is faster.

    Raises
    ------
    ValueError
        If `max_predictors` is not a count, or `threshold` is negative or not finite.

    Examples
    --------
    >>> y = torch.randn(200, 7, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    >>> z = 3 + 2 * y[:, 2] + 0.1 * y[:, 6]
    >>> y[:, 0], y[7, 2] = 1, -999
    >>> Select()(y[:, :6], z, torch.ones_like(z)).abs().round(decimals=1).tolist()
    [3.0, 0.0, 2.0, 0.0, 0.0, 0.0]
    """

    degree = 2.0
    takes_offsets = True
    keeps_totals = True

    def __init__(
        self,
        max_predictors: int | None = None,
        *,
        threshold: float = _THRESHOLD,
        extrapolate: bool = False,
        recentre: bool = True,
        plain: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if max_predictors is not None:
            require_count("max_predictors", max_predictors, least=0)
        if not isinstance(threshold, Real) or not 0 <= threshold < torch.inf:
            raise ValueError(f"threshold must be a finite number of at least 0, got {threshold!r}")
        self.max_predictors = None if max_predictors is None else int(max_predictors)
        self.threshold, self.extrapolate, self.recentre = float(threshold), extrapolate, recentre
        self.plain = None if plain is None else tuple(map(int, plain))
        self._is_rough = False

    def forward(self, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        return self.left_out(y, z, weight)[0].to(y.dtype)

    def left_out(self, y: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The weights, and each row's prediction from the other rows, with the subset and the limits as they are."""
        rows = _Rows.of(y, z, weight)
        robust = self._fit(rows)
        predicted = z - (robust.fit.left_out - robust.shift)[..., : y.shape[-2]]
        return rows.weights(robust.basis, robust.fit.weights, robust.shift), predicted

    def limits(self, y: Tensor, weight: Tensor) -> Tensor | None:
        """The least and the greatest cell of each column on the weighted rows, leaving out wild cells."""
        if self.extrapolate:
            return None
        columns, share = _with_a_row(y.mT.double()), _with_a_row(shares_of(weight))
        return torch.cat(Ranges.of(columns, share).ends(columns, share), -1)

    def rough(self) -> "Select":
        rough = copy.copy(self)
        rough._is_rough = True
        return rough

    def held(self, y: Tensor, z: Tensor, weight: Tensor, curvature: Tensor) -> Equation:
        rows = _Rows.of(y, z, weight)
        share = shares_of(rows.share * _with_a_row(curvature))
        basis, _ = self._basis(rows, share * ~rows.ranges.wild[..., 1:, :].any(-2))
        columns = basis.columns(rows.y)
        unit = _noise_share(RidgeFit.of(columns, rows.z, share), rows.z, share) / rows.count
        return _Held(basis, unit if self._is_rough else best_ridge(columns, rows.z, share, unit))

    def unknowns(self, dim: int) -> int:
        most = dim if self.max_predictors is None else min(dim, self.max_predictors + 1)
        # With few rows it takes few predictors, however many it is offered.
        return min(most, 4) if self.threshold else most

    def plain_predictors(self, dim: int) -> Sequence[int]:
        return range(dim) if self.plain is None else self.plain

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums:
        """One more round of reweighting on all the rows, with the subset, the ridge and the limits of the sample."""
        rows = _Rows.of(y, z, weight)
        robust = self._fit(rows)
        basis, weights = robust.basis, rows.weights(robust.basis, robust.fit.weights, 0.0)
        bounded = basis if basis.low is not None else rows.limited(basis)
        plan = _Held(bounded, robust.ridge).by_sums(y, z, weight)

        def damping(y: Tensor, z: Tensor) -> Tensor:
            residuals = (
                z - (gathered(weights, basis.places, -1) * basis.used)[..., None, :].matmul(basis.cells(y))[..., 0, :]
            )
            return _inside(bounded, y) * _closeness(residuals, robust.scale)

        return FitBySums(lambda losses: plan.solve(losses) + rows.intercept * robust.shift / rows.level, damping)

    def extra_repr(self) -> str:
        defaults = {"max_predictors": None, "threshold": _THRESHOLD, "extrapolate": False, "recentre": True}
        return ", ".join(f"{name}={getattr(self, name)}" for name in defaults if getattr(self, name) != defaults[name])

    def _fit(self, rows: "_Rows") -> "_Robust":
        share = trusted = choosing = rows.share * ~rows.ranges.wild.any(-2)
        for _ in range(1 if self._is_rough else 2):
            basis, sound = self._basis(rows, choosing)
            columns = basis.columns(rows.y)
            for _ in range(1 if self._is_rough else 2):
                fit = RidgeFit.of(columns, rows.z, share)
                # The scale is that of the rows as the last round weighed them, so that an outlier has no say in it.
                scale = _NORMAL * _mean(fit.left_out.abs(), trusted) + rows.floor
                share, credit = sound * _closeness(fit.left_out, scale), _closeness(fit.left_out, 2 * scale)
                trusted = sound * credit
            choosing = trusted * credit
        ridge = _noise_share(fit, rows.z, choosing) / rows.count
        ridge = ridge if self._is_rough else best_ridge(columns, rows.z, share, ridge)
        fit = RidgeFit.of(columns, rows.z, share, ridge)
        shift = _mean(fit.residuals.clamp(-_MAX_RESIDUAL * scale, _MAX_RESIDUAL * scale), sound)
        return _Robust(basis, fit, ridge, scale, shift * basis.used[..., :1] * self.recentre)

    def _basis(self, rows: "_Rows", share: Tensor) -> tuple[Basis, Tensor]:
        """The columns chosen on rows with these shares, and the shares of the rows that have no wild cell in them."""
        dim = rows.y.shape[-1]
        if self.threshold or (self.max_predictors is not None and self.max_predictors < dim):
            price = Price(threshold=self.threshold, rows=rows.count[..., 0])
            slots = chosen_slots(rows.covariances(share), price, self.max_predictors, _REVISIONS * (not self._is_rough))
        else:
            slots = torch.arange(1, dim + 1, device=share.device) * ~rows.intercept
        found, place = rows.intercept.max(-1, keepdim=True)
        slots = torch.cat([((place + 1) * found).expand(*slots.shape[:-1], 1), slots], -1)
        used, places = slots > 0, slots[..., None]
        centre = pad(gathered(rows.ranges.centre, places[..., 1:, :], -2), (0, 0, 1, 0))
        basis = Basis((slots - 1).clamp(min=0), used, centre * (found / rows.level)[..., None], None, None)
        sound = rows.share * ~(gathered(rows.ranges.wild, places, -2) & used[..., None]).any(-2)
        return basis if self.extrapolate else rows.limited(basis), sound


class _Held(Equation):
    """A ridge regression on columns that have been chosen, which damps no row."""

    def __init__(self, basis: Basis, ridge: Tensor) -> None:
        super().__init__()
        self.basis, self.ridge = basis, ridge

    def forward(self, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        return self.left_out(y, z, weight)[0]

    def left_out(self, y: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        level = _mean(z, weight).detach() * self.basis.used[..., :1]
        columns = self.basis.columns(y)
        ones = _mean(columns[..., 0, :], weight).detach()
        level = level / ones.where(ones != 0, 1)
        fit = RidgeFit.of(columns, z - level * columns[..., 0, :], weight, self.ridge)
        weights = fit.weights + pad(level, (0, columns.shape[-2] - 1))[..., None, :]
        return (weights @ self.basis.lift(y.shape[-1]))[..., 0, :], z - fit.left_out

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums:
        lift = self.basis.lift(y.shape[-1])

        def solve(losses: TermLosses) -> Tensor:
            inverse = ridge_inverse(lift @ losses.matrices[..., 1:, 1:] @ lift.mT, self.ridge)
            return -(losses.matrices[..., :1, 1:] @ lift.mT @ inverse @ lift)[..., 0, :]

        # The sums hold the cells as they are, so the few rows beyond the limits are left out of them.
        return FitBySums(solve, None if self.basis.low is None else lambda y, _: _inside(self.basis, y).double())


@dataclass(frozen=True, eq=False)
class _Robust:
    """The last fit, its ridge, the standard deviation of its residuals, and what to add to its predictions."""

    basis: Basis
    fit: RidgeFit
    ridge: Tensor
    scale: Tensor
    shift: Tensor


@dataclass(frozen=True, eq=False)
class _Rows:
    """The rows of a fit. `z` is measured from `origin`, and `ranges` are those of `[z, y]`.

    `count` is the effective number of rows, `level` the value of the intercept's column, and `floor` the size of a
    residual that is only rounding. Each is (..., 1).
    """

    y: Tensor
    z: Tensor
    share: Tensor
    count: Tensor
    ranges: Ranges
    intercept: Tensor
    level: Tensor
    origin: Tensor
    floor: Tensor

    @classmethod
    def of(cls, y: Tensor, z: Tensor, weight: Tensor) -> "_Rows":
        columns, z, share = _with_a_row(y.mT.double()), _with_a_row(z.double()), _with_a_row(shares_of(weight))
        batch = torch.broadcast_shapes(columns.shape[:-2], z.shape[:-1])
        ranges = Ranges.of(
            torch.cat([z[..., None, :].expand(*batch, -1, -1), columns.expand(*batch, -1, -1)], -2), share
        )
        centre = ranges.centre[..., 0]
        everywhere = intercept_among(columns.detach().amin(-1), columns.detach().amax(-1))
        constant = ~ranges.offsets[..., 1:, :].any(-1) & (centre[..., 1:] != 0)
        intercept = everywhere.where(everywhere.any(-1, keepdim=True), first_of(constant))
        level = (centre[..., 1:] * intercept).sum(-1, keepdim=True)
        level = level.where(level != 0, 1)
        origin = centre[..., :1] / level
        ones = (intercept.double()[..., None, :] @ columns)[..., 0, :]
        z = z - origin * ones
        floor = _ROUNDING * (z.detach().abs().sqrt() * share.detach()).sum(-1, keepdim=True).square() + 1e-100
        return cls(columns.mT, z, share, effective_rows(share), ranges, intercept, level, origin, floor)

    def covariances(self, share: Tensor) -> Tensor:
        """Of `[z, y]`, with zeros for the intercept and any constant column. Without an intercept, mean products."""
        share, found = shares_of(share.detach())[..., None, :], self.intercept.any(-1)[..., None, None]
        weighted = self.ranges.offsets * share
        products, means = weighted @ self.ranges.offsets.mT, weighted.sum(-1, keepdim=True)
        centre = (self.ranges.centre + means) * ~found
        covariances = products - means * means.mT + centre * centre.mT
        varies = (diagonal(covariances) > _ROUNDING * diagonal(products)) & pad(~self.intercept, (1, 0), value=True)
        return covariances * (varies[..., :, None] & varies[..., None, :])

    def limited(self, basis: Basis) -> Basis:
        """The basis with the limits of its columns."""
        places = basis.places[..., None] + 1
        own = replace(
            self.ranges, centre=gathered(self.ranges.centre, places, -2), wild=gathered(self.ranges.wild, places, -2)
        )
        low, high = own.ends(basis.cells(self.y), self.share)
        return replace(basis, low=low, high=high)

    def weights(self, basis: Basis, weights: Tensor, shift: Tensor | float) -> Tensor:
        """The (..., d) weights for `y`, from those for the basis. All are 0 if no row has a weight."""
        weights = (weights @ basis.lift(self.y.shape[-1]))[..., 0, :] + self.intercept * (
            self.origin + shift / self.level
        )
        return weights * self.share.any(-1, keepdim=True)


def _with_a_row(values: Tensor) -> Tensor:
    """A table of no rows gets one of zeros."""
    return values if values.shape[-1] else pad(values, (0, 1))


def _inside(basis: Basis, y: Tensor) -> Tensor:
    cells = basis.cells(y)
    return ((cells == cells.clamp(basis.low, basis.high)) | ~basis.used[..., None]).all(-2)


def _noise_share(fit: RidgeFit, z: Tensor, share: Tensor) -> Tensor:
    """(..., 1): the share of the variance of `z` that the fit leaves. The ridges that are tried grow with it."""
    noise = _mean(fit.residuals.square(), share)
    return noise / (_mean((z - _mean(z, share)).square(), share) + noise + 1e-200)


def _closeness(residuals: Tensor, scale: Tensor) -> Tensor:
    return _DELTA * scale / residuals.abs().maximum(_DELTA * scale)


def _mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * shares_of(weight)).sum(-1, keepdim=True)
