"""Estimates from held-out rows, with confidence intervals: means, shares, errors and conformal quantiles.

Rows with the same label in `cluster` count as one independent observation, whatever their weight. So neither copies of
a row nor the rows of one group can make a finding look surer. By default each row is a cluster.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from torch_clr.tabular.model.measures import LEAST_GROUP_ROWS, Estimate

Clusters = np.ndarray | None
UNKNOWN = Estimate(math.nan, math.nan, math.nan)


@dataclass(frozen=True)
class Mean:
    """A weighted mean, its cluster-robust standard error, and that error's degrees of freedom, which outliers lower."""

    value: float
    standard_error: float
    freedom: float

    @classmethod
    def of(cls, values: np.ndarray, weight: np.ndarray, cluster: Clusters = None) -> "Mean":
        share = weight / weight.sum()
        mean = float(share @ values)
        squares = _totals(share * (values - mean), cluster) ** 2
        if len(squares) < 2:
            return cls(mean, math.inf, 1.0)
        if not squares.any():
            return cls(mean, 0.0, len(squares) - 1)
        # Satterthwaite's degrees of freedom, from the variance of the estimated variance.
        unevenness = float(np.square(squares / squares.sum() - 1 / len(squares)).sum())
        freedom = min(2 / max(unevenness, 1e-12), len(squares) - 1)
        return cls(mean, math.sqrt(squares.sum() * len(squares) / (len(squares) - 1)), freedom)

    def margin(self, level: float) -> float:
        """Return the standard error times the `level` quantile of Student's t. A 95% interval takes 0.975."""
        return float(stdtrit(self.freedom, level)) * self.standard_error


def effective_sample_size(values: np.ndarray, weight: np.ndarray, cluster: Clusters = None) -> float:
    """Return the effective sample size for the mean of `values`, between the number of clusters and that of rows."""
    share = weight / weight.sum()
    most, least = 1 / float(share @ share), 1 / float(np.square(_totals(share, cluster)).sum())
    mean = Mean.of(values, weight, cluster)
    if most <= least or not mean.standard_error > 0:
        return least
    # Few clusters also tell the standard error itself badly (Korn and Graubard).
    margin = float(stdtrit(max(least - 1, 1), 0.975)) / 1.96 * mean.standard_error
    return min(max(float(share @ (values - mean.value) ** 2) / margin**2, least), most)


def share_estimate(
    inside: np.ndarray, weight: np.ndarray, cluster: Clusters = None, shift: float = 0.0, variance: float = 0.0
) -> Estimate:
    """Return the weighted share of the rows in the mask `inside`, plus `shift`, with Wilson's 95% interval.

    `variance` is added to the binomial variance of one row. Without any rows, all three numbers are NaN.
    """
    if len(inside) == 0:
        return UNKNOWN
    share = min(max(float(np.average(inside, weights=weight)) + shift, 0.0), 1.0)
    slack = 1.96**2 / effective_sample_size(inside * 1.0, weight, cluster)
    centre = (share + slack / 2) / (1 + slack)
    margin = math.sqrt(slack * (share * (1 - share) + variance) + slack**2 / 4) / (1 + slack)
    return Estimate(share, max(min(centre - margin, share), 0.0), min(max(centre + margin, share), 1.0))


def error_estimate(
    residual: np.ndarray, weight: np.ndarray, cluster: Clusters = None, variance: float = 0.0
) -> Estimate:
    """Return the weighted root mean square of the residuals, with a 95% interval that is made on the log scale.

    `variance` is added to the variance of its logarithm. Without any rows all three numbers are NaN, and so is an upper
    end that the rows can't bound.
    """
    if len(residual) == 0:
        return UNKNOWN
    scale = float(np.abs(residual).max())
    if scale == 0:
        return Estimate(0.0, 0.0, 0.0)
    mean = Mean.of((residual / scale) ** 2, weight, cluster)
    error, margins = scale * math.sqrt(mean.value), (1.96 * mean.standard_error, mean.margin(0.975))
    # Heavy tails hide large errors, so only the upper end needs the fewer degrees of freedom that they leave.
    down, up = (math.hypot(margin / mean.value / 2, 1.96 * math.sqrt(variance)) for margin in margins)
    return Estimate(error, error * math.exp(-down), error * math.exp(up) if up < 100 else math.nan)


def conformal_quantiles(residual: np.ndarray, weight: np.ndarray, cluster: Clusters = None) -> tuple[float, ...]:
    """Return the conformal quantiles of the absolute residuals at 1%, 2% and so on, up to 99%.

    The tuple ends early, and may be empty, if the rows are too few for the higher levels.
    """
    if len(residual) == 0:
        return ()
    order = np.argsort(np.abs(residual), kind="stable")
    reached = weight[order].cumsum() / weight.sum()
    count = effective_sample_size((reached > 0.8) * 1.0, weight[order], None if cluster is None else cluster[order])
    places = np.searchsorted(reached / (1 + 1 / count), np.arange(1, 100) / 100 - 1e-12)
    return tuple(np.abs(residual)[order[places[places < len(order)]]].tolist())


def _totals(values: np.ndarray, cluster: Clusters) -> np.ndarray:
    """Return the sum of the values in each cluster, or the values themselves without clusters."""
    return values if cluster is None else np.bincount(np.unique(cluster, return_inverse=True)[1], values)


def bands_of(values: np.ndarray, weight: np.ndarray, count: int) -> np.ndarray:
    """Return the index of each value's band, among up to `count` bands of about equal weight."""
    edges = np.quantile(values, np.arange(1, count) / count, method="inverted_cdf", weights=weight)
    return np.searchsorted(wide_edges(values, edges), values)


def wide_edges(values: np.ndarray, edges: np.ndarray) -> list[float]:
    """Return those of the rising upper `edges` of bands that leave every band enough of the values.

    Ties and uneven weights can leave a band so small that its mean gives a row away. Such a band joins a neighbour.
    """
    kept, start = [], 0
    for edge, stop in zip(edges.tolist(), np.searchsorted(np.sort(values), edges, side="right"), strict=True):
        if min(stop - start, len(values) - stop) >= LEAST_GROUP_ROWS:
            kept.append(edge)
            start = stop
    return kept
