"""Deviance residuals, IRLS working rows and weighted statistics of coded rows.

`linear` is always the linear predictor without the exposure.
"""

from dataclasses import replace

import numpy as np
import torch

from torch_clr.equations import generalised
from torch_clr.equations.protocol import shares_of
from torch_clr.families import Family
from torch_clr.tabular.coding.coded import CodedRows, as_tensor

# A bound of a prediction interval is sought this far from the prediction on the link's scale, in this many halvings.
_FARTHEST, _HALVINGS = 64.0, 48


def residuals(family: Family, rows: CodedRows, linear: np.ndarray | float) -> np.ndarray:
    """Return the deviance residuals, positive where the prediction is too high.

    Their mean square is the mean deviance. Those of several classes have no sign.
    """
    value, target = as_tensor(rows.with_offset(np.asarray(linear))), as_tensor(rows.target)
    if family.has_classes:
        return family.deviance(value, target).clamp(min=0).sqrt().numpy()
    gap = value - family.link(target)
    return (gap if family.is_quadratic else gap.sign() * family.deviance(value, target).clamp(min=0).sqrt()).numpy()


def working_rows(family: Family, rows: CodedRows, linear: np.ndarray) -> CodedRows:
    """Return the rows with the IRLS working response and weights at `linear`, for a step of Fisher scoring."""
    response, curvature = family.working(as_tensor(linear + rows.offset), as_tensor(rows.target))
    return replace(rows, target=response.numpy() - rows.offset, weight=rows.weight * curvature.numpy(), exposure=None)


def curvature(family: Family, value: np.ndarray) -> np.ndarray:
    """Return the deviance that a small error costs for each unit of its square, at a `value` on the link's scale."""
    linear = as_tensor(value)
    return family.working(linear, family.inverse(linear))[1].numpy().clip(min=1e-300)


def constant_fit(family: Family, rows: CodedRows) -> float:
    """Return the constant, on the link's scale, that fits the rows best. It is finite even if all outcomes agree."""
    if family.is_quadratic:
        return float(np.average(family.link(as_tensor(rows.target)).numpy(), weights=rows.weight))
    z, share = as_tensor(rows.target), shares_of(as_tensor(rows.weight))
    offset = None if rows.exposure is None else as_tensor(rows.offset)
    return float(generalised.constant_fit(family, z, share, offset, z.new_tensor(len(rows))))


def class_constants(rows: CodedRows, classes: int) -> np.ndarray:
    """Return the (T,) log counts of the T `classes`, each with half a row added. Their softmax gives the shares."""
    return np.log(np.bincount(rows.target.astype(int), rows.weight / rows.weight.mean(), classes) + 0.5)


def leading_log_odds(scores: np.ndarray) -> np.ndarray:
    """Return the (N,) log-odds of each row's most probable class against the next, from (N, T) scores."""
    return np.diff(np.sort(scores, 1)[:, -2:])[:, 0]


def interval(family: Family, value: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """Return the (N, 2) least and greatest targets whose deviance residuals are within `radius` (N,).

    `value` (N,) is the prediction on the link's scale, with the exposure included. A radius of NaN gives NaN.
    """
    if family.is_quadratic:
        return family.inverse_of_array(np.column_stack([value - radius, value + radius]))
    centre, most = as_tensor(value)[:, None], as_tensor(radius)[:, None].square()
    bound, step = centre.repeat(1, 2), centre.new_tensor([-_FARTHEST, _FARTHEST])
    for _ in range(_HALVINGS):
        step = step / 2
        bound = (bound + step).where(family.deviance(centre, family.inverse(bound + step)) <= most, bound)
    is_open = (bound - centre).abs() > _FARTHEST * (1 - 1e-9)
    bound = bound.where(~is_open, (bound - centre) * torch.inf)
    return family.inverse(bound).where(~most.isnan(), torch.nan).numpy()


def quantile(values: np.ndarray, level: float, weight: np.ndarray) -> float:
    """Return the least of the values at which the cumulative share of the `weight` reaches `level`, up to rounding."""
    order = np.argsort(values)
    reached = weight[order].cumsum()
    return float(values[order[np.searchsorted(reached / reached[-1], level * (1 - 1e-12))]])
