"""Weighted moments and quantiles of arrays."""

import numpy as np
import torch

from torch_clr.losses import gram


def quantile(values: np.ndarray, level: float, weight: np.ndarray) -> float:
    """A weighted quantile that is one of the values. The allowance keeps a tie from turning on rounding."""
    order = np.argsort(values)
    reached = weight[order].cumsum()
    return float(values[order[np.searchsorted(reached / reached[-1], level * (1 - 1e-12))]])


def products(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The Gram matrix of (N, d) values under (N,) weights."""
    return gram(torch.from_numpy(values * np.sqrt(weight)[:, None])).numpy()


def covariance(values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean (d,) and the covariance (d, d) of weighted rows. A constant column gets exactly 0."""
    share, offsets = weight / weight.sum(), values - values[0]
    mean = share @ offsets
    return values[0] + mean, products(offsets - mean, share)
