"""The closed form, enumeration and the two unbiased estimators, each as a plan: what to evaluate, and how to use it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Plan(NamedTuple):
    """The coalitions that one method evaluates for d >= 2 players, and how it combines their values.

    A plan does not depend on the function, so all rows share it.

    Attributes
    ----------
    coalitions : (k, d) bool
        The sets S to evaluate, besides the empty and the full one.
    estimate
        Maps v(S) - v(∅), (n, k), and v([d]) - v(∅), (n, 1), to the values and their variances, both (n, d).
    """

    coalitions: np.ndarray
    estimate: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def linear(d: int, calls: int, rng: np.random.Generator) -> Plan:
    """Return the plan for a linear function: φ_i = w_i (x_i - b_i), the gain when column i alone changes."""
    return Plan(np.eye(d, dtype=bool), lambda gains, total: (gains, torch.zeros_like(gains)))


def exact(d: int, calls: int, rng: np.random.Generator) -> Plan:
    """Return the plan that evaluates every coalition S once, for any d.

    By the definition, v(S) counts μ_{|S|-1} times for the members of S, and -μ_{|S|} times for the others.
    """
    codes = np.arange(1, 2**d - 1, dtype="<u4")
    coalitions = np.unpackbits(codes[:, None].view(np.uint8), axis=1, count=d, bitorder="little").view(bool)
    mu = np.array([1 / (d * math.comb(d - 1, size)) for size in range(d)])
    sizes = coalitions.sum(1, keepdims=True)
    weights = np.where(coalitions, mu[sizes - 1], -mu[sizes])

    def estimate(gains: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        values = gains @ on_device(weights, gains) + total / max(d, 1)
        return values, torch.zeros_like(values)

    return Plan(coalitions, estimate)


def monte_carlo(d: int, calls: int, rng: np.random.Generator) -> Plan:
    """Return the plan that averages v(S ∪ i) - v(S) over sets S that are sampled with probability μ_S.

    The players before i in a random order are such a set. So one order gives every player a sample, for d - 1 calls.
    """
    orders = calls // (d - 1)
    places = rng.permuted(np.tile(np.arange(d), (orders, 1)), axis=1)
    coalitions = places[:, None] < np.arange(1, d)[:, None]

    def estimate(gains: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        end = total[:, None].expand(-1, orders, 1)
        steps = gains.view(-1, orders, d - 1).diff(prepend=torch.zeros_like(end), append=end)
        samples = steps.take_along_dim(on_device(places[None], gains), -1)
        values = samples.mean(1)
        return values, samples.var(1) / orders if orders > 1 else torch.full_like(values, math.inf)

    return Plan(coalitions.reshape(-1, d), estimate)


def sample_reuse(d: int, calls: int, rng: np.random.Generator) -> Plan:
    """Return the plan that samples the terms of the exact sum, so that every call informs every player."""
    # These chances minimise the variance for gains of equal size.
    chances = (np.arange(1, d) * np.arange(d - 1, 0, -1)) ** -0.5
    chances /= chances.sum()
    sizes = rng.choice(np.arange(1, d), (calls, 1), p=chances)
    coalitions = rng.permuted(np.arange(d) < sizes, axis=1)
    weights = np.where(coalitions, 1 / sizes, -1 / (d - sizes)) / chances[sizes - 1]

    def estimate(gains: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        # Within a size the weights have mean zero, so subtracting a function of the size, or the mean of the other
        # samples, adds no bias.
        rest = gains - total * on_device(sizes.T / d, gains)
        rest = (rest - rest.mean(1, keepdim=True)) * calls / (calls - 1)
        factors = on_device(weights, gains)
        mean = rest @ factors / calls
        variances = (rest.square() @ factors.square() / calls - mean.square()) / (calls - 1)
        return mean + total / d, variances.clamp(min=0)

    return Plan(coalitions, estimate)


def on_device(array: np.ndarray, like: Tensor) -> Tensor:
    """Return a plan's NumPy array as a tensor. Plans use NumPy, so that a seed gives one sample on every device."""
    return torch.from_numpy(array).to(like.device)
