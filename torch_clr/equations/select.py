"""An equation that chooses its own predictors."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from torch_clr.equations.candidates import Basis, Candidates, with_a_row
from torch_clr.equations.intercept import diagonal
from torch_clr.equations.protocol import Equation, FitBySums, predictions, shares_of, weighted_mean
from torch_clr.equations.ranges import Ranges
from torch_clr.equations.ridge_fits import (
    MAX_RESIDUAL,
    NORMAL_RATIO,
    Moments,
    RidgeFit,
    best_ridge,
    closeness,
    helps_left_out,
    left_out_by_ridge,
    no_worse_than_constant,
)
from torch_clr.equations.subsets import PENALTY, Price, chosen_slots
from torch_clr.losses import TermLosses
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count

_DELTA = 2.0  # a row whose residual is past this many standard deviations weighs less
_REVISIONS = 3  # how often a chosen predictor may be dropped or exchanged
_LADDER = (-1, 11, 13)  # the first and the last power of 2 among the ridges that are tried, and their number


@public("torch_clr.equations")
class Select(Equation):
    """A robust ridge regression on the few predictors that earn their place. The other weights are exactly 0.

    Predictors are added one at a time, for as long as each lowers the estimated error on new rows by more than the best
    of many useless ones would. One that doesn't lower the leave-one-out error is dropped again, and the slopes of the
    others are shrunk as far as that error asks. Wild cells have no part in the choice or the fit, and a row with a
    large residual weighs less, as in `Huber`. Gradients hold the subset fixed.

    Inside `Generalised` no residual weighs less, since a rare event is no outlier, and predicted totals are kept.

    Parameters
    ----------
    max_predictors : int, optional
        The most slopes. By default it is 24, or all of them if `penalty` is 0.
    penalty : float
        The k-th predictor out of d candidates must reach an F statistic of this times log(2d / k), and at least twice
        this. With 0, any gain is enough.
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
        If `max_predictors` is not a count, or `penalty` is negative or not finite.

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
    max_predictors: int | None
    penalty: float
    extrapolate: bool
    recentre: bool
    plain: tuple[int, ...] | None
    _is_rough: bool

    def __init__(
        self,
        max_predictors: int | None = None,
        *,
        penalty: float = PENALTY,
        extrapolate: bool = False,
        recentre: bool = True,
        plain: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if max_predictors is not None:
            require_count("max_predictors", max_predictors, least=0)
        if not isinstance(penalty, Real) or not 0 <= penalty < torch.inf:
            raise ValueError(f"penalty must be a finite number of at least 0, got {penalty!r}")
        self.max_predictors = None if max_predictors is None else int(max_predictors)
        self.penalty, self.extrapolate, self.recentre = float(penalty), extrapolate, recentre
        self.plain = None if plain is None else tuple(map(int, plain))
        self._is_rough = False

    def forward(self, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        return self.left_out(y, z, weight)[0].to(y.dtype)

    def left_out(self, y: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights, and each row's prediction from the others, with the subset and the limits as they are."""
        found = self._fit(Candidates.of(y, z, weight))
        return found.weights, z - found.left_out[..., : y.shape[-2]]

    def limits(self, y: Tensor, weight: Tensor) -> Tensor | None:
        """Return the least and the greatest cell of each column on the weighted rows, but for wild cells."""
        if self.extrapolate:
            return None
        columns, share = with_a_row(y.mT.double()), with_a_row(shares_of(weight))
        return torch.cat(Ranges.of(columns, share).ends(columns, share), -1)

    def rough(self) -> "Select":
        rough = copy.copy(self)
        rough._is_rough = True
        return rough

    def held(self, y: Tensor, z: Tensor, weight: Tensor, curvature: Tensor, least_ridge: Tensor) -> Equation:
        rows = Candidates.of(y, z, weight)
        share = shares_of(rows.share * with_a_row(curvature))
        slots = self._slots(rows, share * ~rows.ranges.wild[..., 1:, :].any(-2), not self._is_rough)
        basis = rows.basis(slots, limited=not self.extrapolate)[0]
        columns = basis.columns(rows.y)
        residuals = RidgeFit.of(columns, rows.z, share, basis.intercept).residuals
        ridge = self._ridge(rows, basis, columns, share, weighted_mean(residuals.square(), share))
        ridge = ridge.maximum(least_ridge * (slots > 0).sum(-1, keepdim=True))
        # The curvature vanishes as slopes run off, in a category with no events or in all rows if the classes can be
        # separated. The penalty must not follow it.
        cells, share = columns.mT, rows.share.unsqueeze(-2)
        variances = weighted_mean((cells - weighted_mean(cells, share)).square(), share).squeeze(-1)
        return _Held(basis, ridge, variances, (weight * curvature).sum(-1, keepdim=True))

    def unknowns(self, dim: int) -> int:
        most = dim if self.max_predictors is None else min(dim, self.max_predictors + 1)
        # With few rows it takes few predictors, however many it is offered.
        return min(most, 4) if self.penalty else most

    def plain_predictors(self, dim: int) -> Sequence[int]:
        return range(dim) if self.plain is None else self.plain

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums:
        """Return a plan for one more round of reweighting on all the rows, with the choices made on this sample."""
        rows = Candidates.of(y, z, weight)
        found = self._fit(rows)
        basis = rows.basis(found.slots, limited=True)[0]
        weights, solve = rows.weights(basis, found.fit.weights), _Held(basis, found.ridge).by_sums(y, z, weight).solve

        def damping(y: Tensor, z: Tensor) -> Tensor:
            return basis.inside(y) * closeness(z - predictions(y.double(), weights), _DELTA * found.scale)

        return FitBySums(lambda losses: solve(losses) + (found.weights - weights), damping)

    def extra_repr(self) -> str:
        defaults = {"max_predictors": None, "penalty": PENALTY, "extrapolate": False, "recentre": True}
        return ", ".join(f"{name}={getattr(self, name)}" for name in defaults if getattr(self, name) != defaults[name])

    def _fit(self, rows: Candidates) -> "_Found":
        """Choose and reweight in turn. The first choice is made without the rows that have any wild cell."""
        share = trusted = choosing = tame = rows.share * ~rows.ranges.wild.any(-2)
        for is_last in [True] if self._is_rough else [False, True]:
            slots = self._slots(rows, choosing, thoroughly=is_last and not self._is_rough)
            basis, sound = rows.basis(slots, limited=not self.extrapolate)
            columns = basis.columns(rows.y)
            for _ in range(1 if is_last else 2):
                residuals = RidgeFit.of(columns, rows.z, share, basis.intercept).left_out
                # The scale is that of the rows as the last round weighed them, so that an outlier doesn't inflate it.
                scale = NORMAL_RATIO * weighted_mean(residuals.abs(), trusted) + rows.floor
                share, credit = sound * closeness(residuals, _DELTA * scale), closeness(residuals, 2 * _DELTA * scale)
                trusted = sound * credit
            choosing = trusted * credit
        ridge = self._ridge(rows, basis, columns, share, scale.square())
        fit, most = RidgeFit.of(columns, rows.z, share, basis.intercept, ridge), MAX_RESIDUAL * scale
        shift = weighted_mean(fit.residuals.clamp(-most, most), sound) * (basis.intercept[..., :1] * self.recentre)
        final = fit
        if not self._is_rough:
            plain = RidgeFit.of(columns, rows.z, tame, basis.intercept, ridge)
            final, shift = no_worse_than_constant(fit, shift, plain, rows.z, tame, self.recentre)
        weights = rows.weights(basis, final.weights + basis.intercept * (shift / rows.level))
        return _Found(weights, final.left_out - shift, slots, fit, ridge, scale)

    def _slots(self, rows: Candidates, share: Tensor, thoroughly: bool) -> Tensor:
        """The places in `[z, y]` of the predictors that are chosen on rows with these shares."""
        dim = rows.y.shape[-1]
        if not self.penalty and (self.max_predictors is None or self.max_predictors >= dim):
            return torch.arange(1, dim + 1, device=share.device) * ~rows.intercept
        covariances = rows.covariances(share)
        candidates = (diagonal(covariances)[..., 1:] > 0).sum(-1).double()
        price = (
            Price(penalty=self.penalty, rows=rows.count.squeeze(-1), candidates=candidates) if self.penalty else Price()
        )
        slots = chosen_slots(covariances, price, self.max_predictors, _REVISIONS * thoroughly)
        if not thoroughly or not self.penalty:
            return slots
        basis = rows.basis(slots, limited=False)[0]
        return slots * helps_left_out(basis.columns(rows.y), rows.z, share, basis.intercept)[..., 1:]

    def _ridge(self, rows: Candidates, basis: Basis, columns: Tensor, share: Tensor, noise: Tensor) -> Tensor:
        """The (..., 1) ridge with the least leave-one-out error. Those tried grow with the variance of the `noise`."""
        variance = weighted_mean((rows.z - weighted_mean(rows.z, share)).square(), share)
        unit = noise / (variance + noise + 1e-200) / rows.count
        if self._is_rough:
            return unit
        ridges = unit * torch.logspace(*_LADDER, base=2, dtype=unit.dtype, device=unit.device)
        return best_ridge(ridges, left_out_by_ridge(columns, rows.z, share, basis.intercept, ridges).square(), share)


@dataclass(frozen=True, eq=False)
class _Found:
    """The final (..., d) `weights` and leave-one-out residuals, and the last weighted `fit` on the chosen `slots`.

    `scale` is the standard deviation of its residuals.
    """

    weights: Tensor
    left_out: Tensor
    slots: Tensor
    fit: RidgeFit
    ridge: Tensor
    scale: Tensor


class _Held(Equation):
    """A ridge regression on columns that have been chosen, which damps no row.

    With `variances` and `mass`, the penalty stays as it is on columns of those variances and rows of that total weight.
    """

    def __init__(
        self, basis: Basis, ridge: Tensor, variances: Tensor | None = None, mass: Tensor | None = None
    ) -> None:
        super().__init__()
        self.basis, self.ridge, self.variances, self.mass = basis, ridge, variances, mass

    def _penalty(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.mass is None:
            return self.ridge, self.variances
        total = weight.sum(-1, keepdim=True)
        return self.ridge * self.mass / total.where(total > 0, 1), self.variances

    def forward(self, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        moments = Moments.of_rows(self.basis.columns(y), z, shares_of(weight), self.basis.intercept)
        return predictions(self.basis.lift(y.shape[-1]).mT, moments.solved(*self._penalty(weight))[0])

    def left_out(self, y: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        fit = RidgeFit.of(self.basis.columns(y), z, weight, self.basis.intercept, *self._penalty(weight))
        linear = (z - fit.left_out).where(fit.is_free, weighted_mean(z, weight))
        return predictions(self.basis.lift(y.shape[-1]).mT, fit.weights), linear

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums:
        basis, lift = self.basis, self.basis.lift(y.shape[-1])

        def solve(losses: TermLosses) -> Tensor:
            products, pull = lift @ losses.matrices[..., 1:, 1:] @ lift.mT, -losses.matrices[..., :1, 1:] @ lift.mT
            weights = Moments.of(products, pull.squeeze(-2), basis.intercept).solved(*self._penalty(weight))[0]
            return (weights.unsqueeze(-2) @ lift).squeeze(-2)

        # The sums hold the cells as they are, so the few rows beyond the limits are left out of them.
        return FitBySums(solve, None if basis.low is None else lambda y, _: basis.inside(y).double())
