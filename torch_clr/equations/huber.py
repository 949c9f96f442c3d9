"""A linear fit that outliers, outlying predictor cells and nearly collinear columns don't wreck."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import Origin, intercept_on, restricted
from torch_clr.equations.outliers import MAX_RESIDUAL, NORMAL_RATIO, Ranges, huber_weights, outlying_targets
from torch_clr.equations.protocol import (
    FORCED,
    Equation,
    FitBySums,
    effective_rows,
    predictions,
    shares_of,
    weighted_mean,
    with_a_row,
)
from torch_clr.equations.shrinkage import Regression
from torch_clr.losses import PenalisedFit, TermLosses, quadratic_forms
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count, require_positive

_FAR_INFLUENCE = 3.0  # standard errors by which the far rows together may move the fit
_OUTSIDE = 1e8  # at this squared distance a row lies in a direction in which the others don't vary
_UNKNOWN = 1e100  # stands for the leave-one-out residual of a row that the others can't predict
_FLOOR = 1e-12  # residuals below this share of the target's spread are rounding
_POOLING, _UPDATES = 1.0, 3  # see `Regression.updated`


@public("torch_clr.equations")
class Huber(Equation):
    """Huber regression with bounded leverage, and slopes shrunk as far as the evidence for them asks.

    Its cost is still the squared error, and its prediction is a mean: the intercept makes the predicted total equal the
    observed one. That total leaves out only the rows with an outlying cell or target, which a wide gap parts from all
    others. With `reach` and `shrink`, the squared error on the rows of the total is never above that of a constant.
    Neither the columns' units nor those of the weights matter.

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
        Whether to shrink the slopes, and whether to move the intercept so that it keeps the total.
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
    keeps_predictors = True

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
        rows = _Rows(y, z, weight)
        coefficients, left_out = self._final(rows, self._reweighted(rows)[0])
        weights = rows.origin.restored(rows.weights(coefficients))
        return weights * rows.share.any(-1, keepdim=True), z - left_out[..., : y.shape[-2]]

    def rough(self) -> "Huber":
        """Return a copy with a single round of reweighting and no shrinkage."""
        return self._with(shrink=False, rounds=1)

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums:
        """Return a plan for one more round of reweighting on all the rows, from the fit on this sample of them."""
        rows = _Rows(y, z, weight)
        fit, scale, max_pull = self._reweighted(rows)
        solution, bound = fit.solution, self.delta * scale
        moved = rows.weights(self._final(rows, fit)[0] - solution.coefficients)
        kept = fit.regression.kept_columns[..., 2:] | (rows.intercept > 0)

        def damping(y: Tensor, z: Tensor) -> Tensor:
            y, z = rows.origin.moved(y, z)
            columns = rows.design(y)
            residuals = z - predictions(columns, solution.coefficients)
            distances = rows.count * quadratic_forms(columns, solution.inverse)
            damped = self._nearness(rows, distances, residuals, bound) * huber_weights(residuals, bound)
            return damped.maximum(_farness(rows, distances) * huber_weights(_pull(distances, residuals), max_pull))

        def solve(losses: TermLosses) -> Tensor:
            penalties = solution.penalties.terms[..., 1:] / rows.count
            return PenalisedFit(restricted(losses.matrices, kept), penalties).coefficients + moved

        return FitBySums(solve, damping)

    def extra_repr(self) -> str:
        return f"delta={self.delta}"

    def _reweighted(self, rows: "_Rows") -> tuple["_WeightedFit", Tensor, Tensor]:
        """Return the fit after all rounds, the residuals' standard deviation, and the bound on a far row's influence.

        The last two are (..., 1). Influence is as `_pull` measures it.
        """
        # Several outlying rows would hide each other in the first fit, so they start without a weight.
        share = trusted = rows.share if self.reach is None else rows.share * ~rows.outlying
        for remaining in reversed(range(self.rounds)):
            fit = _WeightedFit(rows, share, shrinks=False)
            # Each round's scale is that of the rows as the last one weighed them, so an outlier doesn't inflate it.
            scale = NORMAL_RATIO * weighted_mean(fit.residuals.abs(), trusted) + rows.floor
            scale = scale if self.scale is None else torch.full_like(scale, self.scale)
            bound, distances = self.delta * scale, fit.distances
            missed = fit.left_out.where((fit.free > FORCED) & (distances < _OUTSIDE), _UNKNOWN)
            near = rows.share * self._nearness(rows, distances, missed, bound)
            share = near * huber_weights(fit.residuals, bound)
            trusted = near * huber_weights(fit.residuals, 2 * bound) if remaining else trusted
        if self.shrink:
            # A gross error must not pass for noise, which would raise the penalties.
            share = share * huber_weights(fit.residuals, MAX_RESIDUAL * scale)
        max_pull, influence = self._influence(rows, fit, scale)
        return _WeightedFit(rows, share.maximum(rows.share * influence), self.shrink), scale, max_pull

    def _nearness(self, rows: "_Rows", distances: Tensor, residuals: Tensor, bound: Tensor) -> Tensor:
        """Return a (..., N) factor on the weights: below 1 where both a row's distance and its residual are large.

        `distances` are squared Mahalanobis distances, and a residual is large beyond twice the `bound`.
        """
        if self.reach is None:
            return torch.ones_like(distances)
        limit = self.reach * rows.usual_distance
        return (limit / distances.maximum(limit)).maximum(huber_weights(residuals, 2 * bound)).square()

    def _influence(self, rows: "_Rows", fit: "_WeightedFit", scale: Tensor) -> tuple[Tensor, Tensor]:
        """Return the bound on a far row's influence, and the (..., N) factors on the weights that keep that bound.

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

    def _final(self, rows: "_Rows", fit: "_WeightedFit") -> tuple[Tensor, Tensor]:
        """Return the (..., d + 1) final coefficients of `rows.columns`, and the rows' leave-one-out residuals.

        With `shrink` and `reach`, slopes that predict worse than a constant are cut back. With `recentre`, the
        intercept is moved so that the predicted total is the observed one.
        """
        coefficients, residuals, left_out = fit.solution.coefficients, fit.residuals, fit.left_out
        share, has_intercept = rows.share * rows.in_total, rows.intercept.sum(-1, keepdim=True)
        if self.shrink and self.reach is not None:
            # Rows that weigh less can together outweigh all that the fit explains. Then the slopes are cut back.
            values = rows.z - residuals
            mean = weighted_mean(values, share) * has_intercept
            cut = 1 - _borne_out(values - mean, rows.z - weighted_mean(rows.z, share) * has_intercept, share)
            coefficients = coefficients.lerp(mean * rows.unit_intercept, cut)
            residuals, left_out = (each.lerp(rows.z - mean, cut) for each in (residuals, left_out))
        shift = weighted_mean(residuals, share) * (has_intercept * self.recentre)
        return coefficients + shift * rows.unit_intercept, left_out - shift


class _Rows:
    """The rows of a Huber fit, centred at their `origin`, with each one's `share` of the weight.

    Attributes
    ----------
    columns : (..., N, d + 1)
        The intercept's column, or zeros if there is none, and then `y` without that column.
    intercept : (..., d)
        1 for the intercept's column in `y`.
    outlying, in_total : (..., N) bool
        The rows with an outlying cell or target, and those whose total the intercept keeps.
    unit_intercept : (..., d + 1)
        The coefficients that predict 1 on every weighted row.
    count, usual_distance, floor : (..., 1)
        The effective number of rows, a row's typical squared distance from the others, and the size of a residual that
        is only rounding.
    """

    def __init__(self, y: Tensor, z: Tensor, weight: Tensor) -> None:
        y, z, weight = with_a_row(y.mT).mT, with_a_row(z), with_a_row(weight)
        self.origin, self.share, dim = Origin.of(y, z), shares_of(weight), y.shape[-1]
        # Weightings that have the same intercept share their columns, which is far faster.
        everywhere = self.origin.intercept
        self.intercept = (everywhere if everywhere.any(-1).all() else intercept_on(y, weight, everywhere)).double()
        y, self.z = self.origin.moved(y, z)
        self.columns, self.count = self.design(y), effective_rows(self.share)
        cells = Ranges.of(torch.cat([self.z.unsqueeze(-2), y.mT], -2), self.share).outlying
        self.outlying, self.in_total = (
            cells.any(-2),
            ~(cells[..., 1:, :].any(-2) | outlying_targets(self.z, self.share)),
        )
        self.floor = _FLOOR * (self.z.abs().sqrt() * self.share).detach().sum(-1, keepdim=True).square() + 1e-112
        self.usual_distance = (dim + 2) * self.count / (self.count - dim).clamp(min=1)
        level = weighted_mean(self.columns[..., 0], self.share)
        self.unit_intercept = pad(1 / (level + (level == 0)), (0, dim))

    def design(self, y: Tensor) -> Tensor:
        """Return the centred rows `y` (..., N, d) laid out as `columns` are."""
        column = self.intercept.unsqueeze(-2)
        return torch.cat([y @ column.mT, y * (1 - column)], -1)

    def weights(self, coefficients: Tensor) -> Tensor:
        """Return the (..., d) weights on `y` for these coefficients of the `columns`."""
        return coefficients[..., 1:] + coefficients[..., :1] * self.intercept


class _WeightedFit:
    """The least-squares `solution` of the `rows` with these shares of the weight, with tuned ridges if `shrinks`.

    Attributes
    ----------
    residuals, left_out : (..., N)
        In the fit, and as if each row had been left out of it.
    free : (..., N)
        1 less the row's leverage.
    distances : (..., N)
        The squared Mahalanobis distance of the row from the others.
    """

    def __init__(self, rows: _Rows, share: Tensor, shrinks: bool) -> None:
        self.regression = regression = Regression(rows.columns, rows.z, shares_of(share) * rows.count, 1)
        penalties = regression.first_penalties()
        self.solution = regression.solved(penalties if shrinks else replace(penalties, terms=0 * penalties.terms))
        for _ in range(_UPDATES * shrinks):
            self.solution = regression.solved(regression.updated(self.solution, _POOLING))
        spread = quadratic_forms(rows.columns, self.solution.inverse)
        self.residuals, self.free = regression.residuals(self.solution), (1 - regression.mass * spread).clamp(min=1e-9)
        self.left_out = (self.residuals / self.free).where(self.free > FORCED, rows.z)
        self.distances = rows.count * spread / self.free


def _farness(rows: _Rows, distances: Tensor) -> Tensor:
    """Return how far out each row lies, from 0 to 1, given its squared Mahalanobis distance from the others.

    The result is 0 up to twice the usual distance, 2 (d + 2), and tends to 1 beyond.
    """
    usual = 2 * (rows.intercept.shape[-1] + 2)
    return 1 - usual / distances.clamp(min=usual)


def _pull(distances: Tensor, residuals: Tensor) -> Tensor:
    """Return each row's influence on the fit: the root of its squared distance, at least 1, times its residual."""
    return distances.clamp(min=1).sqrt() * residuals


def _borne_out(values: Tensor, z: Tensor, share: Tensor) -> Tensor:
    """Return the (..., 1) factor, from 0 to 1, on centred fitted `values` that makes them no worse than a constant.

    They are compared by their squared error for the centred target `z`, with the rows weighted by `share`. The factor
    is 1 if the values beat a constant as they are, and falls from there without a jump.
    """
    cross, squares = weighted_mean(values * z, share), weighted_mean(values.square(), share)
    is_worse = 2 * cross < squares
    return (2 * cross.clamp(min=0) / squares.where(is_worse, 1)).square().where(is_worse, 1)
