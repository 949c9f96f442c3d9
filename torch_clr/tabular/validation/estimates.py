"""Confidence intervals and prediction intervals from held-out rows.

A draw is a cluster: the rows that share a label in `draw`. It counts as one independent observation, whatever its
weight. So neither copies of a row nor the rows of one group can make a finding look surer. By default each row is one.

Held-out figures in the target's own units: observed and predicted rates, calibration and the ROC curve.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from torch_clr.tabular.model.measures import LEAST_GROUP_ROWS, CalibrationPoint, Estimate
from torch_clr.tabular.validation.folding import Trial

UNKNOWN = Estimate(math.nan, math.nan, math.nan)
_MOST_GROUPS, _ROWS_A_GROUP = 10, 30


@dataclass(frozen=True)
class Mean:
    """A weighted mean, its clustered standard error, and the degrees of freedom of that, which outliers lower."""

    value: float
    doubt: float
    freedom: float

    @classmethod
    def of(cls, values: np.ndarray, weight: np.ndarray, draw: np.ndarray | None = None) -> "Mean":
        share = weight / weight.sum()
        mean = float(share @ values)
        squares = _totals(share * (values - mean), draw) ** 2
        if len(squares) < 2:
            return cls(mean, math.inf, 1.0)
        if not squares.any():
            return cls(mean, 0.0, len(squares) - 1)
        # Satterthwaite's degrees of freedom, from the variance of the estimated variance.
        unevenness = float(np.square(squares / squares.sum() - 1 / len(squares)).sum())
        freedom = min(2 / max(unevenness, 1e-12), len(squares) - 1)
        return cls(mean, math.sqrt(squares.sum() * len(squares) / (len(squares) - 1)), freedom)

    def reach(self, level: float) -> float:
        """The standard error times Student's quantile."""
        return float(stdtrit(self.freedom, level)) * self.doubt


def effective_draws(values: np.ndarray, weight: np.ndarray, draw: np.ndarray | None = None) -> float:
    """How many independent rows would tell the mean of `values` as well: between the draws' number and the rows'."""
    share = weight / weight.sum()
    most, least = 1 / float(share @ share), 1 / float(np.square(_totals(share, draw)).sum())
    mean = Mean.of(values, weight, draw)
    if most <= least or not mean.doubt > 0:
        return least
    # Few draws also tell the standard error itself badly (Korn and Graubard).
    reach = float(stdtrit(max(least - 1, 1), 0.975)) / 1.96 * mean.doubt
    return min(max(float(share @ (values - mean.value) ** 2) / reach**2, least), most)


def share_estimate(
    inside: np.ndarray, weight: np.ndarray, draw: np.ndarray | None = None, shift: float = 0.0, variance: float = 0.0
) -> Estimate:
    """A weighted share plus `shift`, with Wilson's interval. `variance` adds to that of one row."""
    if len(inside) == 0:
        return UNKNOWN
    share = min(max(float(np.average(inside, weights=weight)) + shift, 0.0), 1.0)
    slack = 1.96**2 / effective_draws(inside * 1.0, weight, draw)
    centre = (share + slack / 2) / (1 + slack)
    reach = math.sqrt(slack * (share * (1 - share) + variance) + slack**2 / 4) / (1 + slack)
    return Estimate(share, max(min(centre - reach, share), 0.0), min(max(centre + reach, share), 1.0))


def error_estimate(
    residual: np.ndarray, weight: np.ndarray, draw: np.ndarray | None = None, variance: float = 0.0
) -> Estimate:
    """A root mean square, with Student's interval for its logarithm. `variance` adds to that logarithm's."""
    if len(residual) == 0:
        return UNKNOWN
    scale = float(np.abs(residual).max())
    if scale == 0:
        return Estimate(0.0, 0.0, 0.0)
    mean = Mean.of((residual / scale) ** 2, weight, draw)
    error, spread = scale * math.sqrt(mean.value), 1.96 * math.sqrt(variance)
    # Heavy tails hide large errors, so only the upper end needs the fewer degrees of freedom that they leave.
    down, up = (math.hypot(reach / mean.value / 2, spread) for reach in (1.96 * mean.doubt, mean.reach(0.975)))
    return Estimate(error, error * math.exp(-down), error * math.exp(up) if up < 100 else math.nan)


def conformal_radii(residual: np.ndarray, weight: np.ndarray, draw: np.ndarray | None = None) -> tuple[float, ...]:
    """Quantiles of the absolute residuals at 1% to 99%, counting a future draw as one more, at infinity."""
    if len(residual) == 0:
        return ()
    order = np.argsort(np.abs(residual), kind="stable")
    reached = weight[order].cumsum() / weight.sum()
    draws = effective_draws((reached > 0.8) * 1.0, weight[order], None if draw is None else draw[order])
    places = np.searchsorted(reached / (1 + 1 / draws), np.arange(1, 100) / 100 - 1e-12)
    return tuple(np.abs(residual)[order[places[places < len(order)]]].tolist())


def _totals(values: np.ndarray, draw: np.ndarray | None) -> np.ndarray:
    return values if draw is None else np.bincount(np.unique(draw, return_inverse=True)[1], values)


def rate_estimate(values: np.ndarray, trial: Trial) -> Estimate:
    """The sum of `values` for each unit of exposure, with Student's interval."""
    if not len(values):
        return UNKNOWN
    mean = Mean.of(values / trial.exposure, trial.weight * trial.exposure, trial.draw)
    reach = mean.reach(0.975) if math.isfinite(mean.doubt) else math.nan
    return Estimate(mean.value, mean.value - reach, mean.value + reach)


def observed_rate(trial: Trial, has_events: bool) -> Estimate:
    """The mean target. A share of events gets Wilson's interval, and a target that is never negative none below 0."""
    if has_events:
        return share_estimate(trial.actual, trial.weight, trial.draw)
    rate = rate_estimate(trial.actual, trial)
    return Estimate(rate.value, 0.0, rate.high) if rate.low < 0 <= trial.actual.min(initial=0) else rate


def calibration(trial: Trial, has_events: bool) -> tuple[CalibrationPoint, ...]:
    """Up to ten groups of about equal weight, by rising prediction. Rows with one prediction stay together."""
    count = min(max(len(trial.row) // _ROWS_A_GROUP, 1), _MOST_GROUPS)
    rates = trial.predicted / trial.exposure
    edges = np.quantile(rates, np.arange(1, count) / count, method="inverted_cdf", weights=trial.weight)
    # Ties and uneven weights can leave a group so small that its mean gives a row away. It joins a neighbour.
    kept, start = [], 0
    for edge, stop in zip(edges, np.searchsorted(np.sort(rates), edges, side="right"), strict=True):
        if min(stop - start, len(rates) - stop) >= LEAST_GROUP_ROWS:
            kept.append(edge)
            start = stop
    group = np.searchsorted(kept, rates)
    parts = (trial[group == each] for each in np.unique(group))
    return tuple(
        CalibrationPoint(rate_estimate(part.predicted, part).value, observed_rate(part, has_events)) for part in parts
    )


def area_under_curve(trial: Trial, scores: np.ndarray) -> float:
    """The chance that an event has a higher score than a row without one, counting ties as half."""
    rank = np.unique(scores, return_inverse=True)[1]
    events, others = (np.bincount(rank, trial.weight * side) for side in (trial.actual, 1 - trial.actual))
    pairs = events.sum() * others.sum()
    return float(events @ (others.cumsum() - others / 2) / pairs) if pairs else math.nan
