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
        The sets of players to evaluate, besides the empty and the full one.
    estimate
        Takes the gains over the empty coalition, for n rows: of these coalitions (n, k), and of the full one (n, 1).
        Returns the Shapley values and their variances, both (n, d).
    """

    coalitions: np.ndarray
    estimate: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def linear(d: int, calls: int, rng: np.random.Generator) -> Plan:
    """Return the plan for a linear function, in which a column's Shapley value is the gain from that column alone.

    `calls` and `rng` are not used.
    """
    return Plan(np.eye(d, dtype=bool), lambda gains, total: (gains, torch.zeros_like(gains)))


def exact(d: int, calls: int, rng: np.random.Generator) -> Plan:
    """Return the plan that evaluates every coalition of the `d` players once. `calls` and `rng` are not used.

    With the Shapley weights μ_s = 1 / (d C(d - 1, s)), a coalition of size s counts μ_{s-1} times for its members, and
    -μ_s times for the other players.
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
    """Return the plan that averages each player's gain on joining those before it, over random orders of the players.

    One order gives all `d` players a sample, and takes d - 1 of the `calls`. With only one order the variances are
    infinite.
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
    """Return the plan that samples `calls` coalitions from the exact Shapley sum, and uses each for every player."""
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
