"""Held-out figures in the target's own units: observed and predicted rates, calibration and the ROC curve."""

import math

import numpy as np

from torch_clr.tabular.model.measures import LEAST_GROUP_ROWS, CalibrationPoint, Estimate
from torch_clr.tabular.validation.estimates import UNKNOWN, Mean, share_estimate
from torch_clr.tabular.validation.trial import Trial

_MOST_GROUPS, _ROWS_A_GROUP = 10, 30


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
