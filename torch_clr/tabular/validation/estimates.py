"""Confidence intervals, prediction intervals and the verdict, from held-out predictions.

Each distinct row is one draw, whatever its weight. So repeating rows can't make a finding look surer.
"""

import math

import numpy as np

from torch_clr.tabular.model.measures import Estimate, HeldOut, Verdict

_Z_INTERVAL = 1.96
# One-sided at 1%.
_Z_BEATS = 2.33
# Rows that are quiet by chance attract the search in every fold, which can double the variance. This is about 2%.
_Z_QUIETER = 3.0
# A finding must lower the mean squared error by this share, however many rows vouch for it.
_WORTHWHILE = 0.05
_ROWS_TO_CLAIM = 10


def share_estimate(inside: np.ndarray, weight: np.ndarray) -> Estimate:
    """A weighted share, with Wilson's interval."""
    share, slack = float(np.average(inside, weights=weight)), _Z_INTERVAL**2 / _effective_rows(weight)
    centre = (share + slack / 2) / (1 + slack)
    reach = math.sqrt(slack * share * (1 - share) + slack**2 / 4) / (1 + slack)
    return Estimate(share, max(min(centre - reach, share), 0.0), min(max(centre + reach, share), 1.0))


def error_estimate(residual: np.ndarray, weight: np.ndarray) -> Estimate:
    """A root mean square, with a normal interval for its logarithm."""
    if len(residual) == 0:
        return Estimate(math.nan, math.nan, math.nan)
    scale = float(np.abs(residual).max())
    if scale == 0:
        return Estimate(0.0, 0.0, 0.0)
    mean, doubt = _mean((residual / scale) ** 2, weight)
    error, factor = scale * math.sqrt(mean), math.exp(_Z_INTERVAL * doubt / mean / 2)
    return Estimate(error, error / factor, error * factor)


def conformal_radii(residual: np.ndarray, weight: np.ndarray) -> tuple[float, ...]:
    """Quantiles of the absolute residuals at 1% to 99%, counting a future row as one more, at infinity."""
    if len(residual) == 0:
        return ()
    order = np.argsort(np.abs(residual))
    reached = weight[order].cumsum() / weight.sum() / (1 + 1 / _effective_rows(weight))
    places = np.searchsorted(reached, np.arange(1, 100) / 100 - 1e-12)
    return tuple(np.abs(residual)[order[places[places < len(order)]]].tolist())


def verdict(held_out: HeldOut, chance_gain: float) -> Verdict:
    """Judge a rule. `chance_gain` is what it could gain in mean squared error from the global fit's noise alone.

    Significance is tested on absolute errors, since a few outliers would swamp a test on their squares.
    """
    inside, outside = held_out[held_out.covered], held_out[~held_out.covered]
    if min(len(inside.actual), len(outside.actual)) < _ROWS_TO_CLAIM:
        return "nothing"
    own, same_rows = np.abs(inside.predicted - inside.actual), np.abs(inside.global_predicted - inside.actual)
    own_loss, same_loss = (float(np.average(errors**2, weights=inside.weight)) for errors in (own, same_rows))
    overall = np.average((held_out.global_predicted - held_out.actual) ** 2, weights=held_out.weight)
    if math.sqrt(overall) <= 1e-7 * np.std(held_out.actual) + 1e-14 * np.abs(held_out.actual).max():
        # The global fit is exact, and what is left to compare is rounding error.
        return "nothing"

    gain, doubt = _mean(same_rows - own, inside.weight)
    if gain > _Z_BEATS * doubt and same_loss - own_loss > max(_WORTHWHILE * same_loss, chance_gain):
        return "beats_global"
    is_worthwhile = min(own_loss, same_loss) < (1 - _WORTHWHILE) * overall
    return "quieter" if is_worthwhile and _is_quieter(held_out) else "nothing"


def _is_quieter(held_out: HeldOut) -> bool:
    """Compare the global fit's absolute errors inside and outside.

    The variance is pooled: rows that happen to miss the tail would otherwise look both quiet and certain.
    """
    errors, weight = np.abs(held_out.global_predicted - held_out.actual), held_out.weight
    sides = held_out.covered, ~held_out.covered
    here, there = (np.average(errors[side], weights=weight[side]) for side in sides)
    variance = np.average((errors - np.average(errors, weights=weight)) ** 2, weights=weight)
    doubt = math.sqrt(variance * sum(1 / _effective_rows(weight[side]) for side in sides))
    return bool(there - here > _Z_QUIETER * doubt)


def _effective_rows(weight: np.ndarray) -> float:
    return float(1 / ((weight / weight.sum()) ** 2).sum())


def _mean(values: np.ndarray, weight: np.ndarray) -> tuple[float, float]:
    """A weighted mean and its standard error."""
    share = weight / weight.sum()
    mean = float(share @ values)
    return mean, float(np.linalg.norm(share * (values - mean)))
