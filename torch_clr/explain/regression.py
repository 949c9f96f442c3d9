"""Shapley values as a weighted regression on the coalitions, constrained to add up.

Each coalition is evaluated with its complement. Their two rows of the projected matrix A = A'P differ only in sign,
so a pair is one row, whose target is half the difference of the two values. That cancels all two-way interactions.
"""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torch_clr.explain.balancing import Balancer
from torch_clr.explain.methods import Plan, on_device

_MAX_DRAWS = 200
_MAX_KEPT_CELLS = 2**19
_TINY = 1e-9


class _Design(NamedTuple):
    """A regression on p pairs, solved for any targets."""

    coalitions: np.ndarray  # (2p, d): the smaller sets, then their complements
    even_split: np.ndarray  # (p,) the targets if every player had the value 1 / d
    matrix: np.ndarray  # (p, d) the rows of A, without their weights
    solution: np.ndarray  # (p, d) maps the targets to β
    spread: np.ndarray  # (p, d) maps the squared residuals to the variances of β
    unknown: np.ndarray  # (d,) infinite where the residuals cannot show the variance, and zero elsewhere


def leverage(d: int, calls: int, rng: np.random.Generator) -> Plan:
    """Sample by leverage score, 1 / C(d, |S|), which gives every size an equal share, and balance the sample.

    A balanced sample stays so when the players trade places. So there is one for each shape, which takes longer to
    find than to use, and chance only decides the places.
    """
    if calls * d <= _MAX_KEPT_CELLS:
        design = _kept_design(d, calls // 2, candidates=6)
    else:
        design = _balanced_design(d, calls // 2, candidates=2)
    return _plan(design, places=rng.permutation(d))


def regression(d: int, calls: int, rng: np.random.Generator) -> Plan:
    """Sample by the regression's own weights w_S, as Kernel SHAP does."""
    sizes = np.arange(1, d // 2 + 1)
    return _plan(_design(d, calls // 2, rng, 1 / (sizes * (d - sizes)), candidates=1), places=np.arange(d))


def _plan(design: _Design, places: np.ndarray) -> Plan:
    def estimate(gains: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        even_split, matrix, solution, spread, unknown = (on_device(part, gains) for part in design[1:])
        own, complement = gains.chunk(2, dim=1)
        target = (own - complement) / 2 - total * even_split
        beta = target @ solution
        variances = target.addmm(beta, matrix.T, alpha=-1).square() @ spread + unknown
        order = on_device(places, gains)
        return (beta + total / len(places)).index_select(1, order), variances.index_select(1, order)

    return Plan(design.coalitions[:, places], estimate)


def _balanced_design(d: int, pairs: int, candidates: int) -> _Design:
    return _design(d, pairs, np.random.default_rng([d, pairs]), np.ones(d // 2), candidates)


_kept_design = lru_cache(maxsize=16)(_balanced_design)


def _design(d: int, pairs: int, rng: np.random.Generator, size_shares: np.ndarray, candidates: int) -> _Design:
    for _ in range(_MAX_DRAWS):
        sets, weights, unseen, variance_ratio = _draw(d, pairs, rng, size_shares, candidates)
        shares = sets.mean(1)
        matrix = sets - shares[:, None]
        weighted = matrix * weights[:, None]
        gram = matrix.T @ weighted
        # The constant direction is null. It gets a typical eigenvalue, so that the test of rank ignores the scale.
        eigenvalues, basis = np.linalg.eigh(gram + gram.trace() / d**2)
        if eigenvalues[0] > _TINY * eigenvalues[-1]:
            break
    else:
        raise ValueError(f"no draw of {2 * pairs} coalitions determined all {d} values; raise the budget")
    solution = weighted @ ((basis / eigenvalues) @ basis.T)

    # The jackknife, from leave-one-out residuals. They cannot show the error of a row that the fit has to pass through,
    # or of a size that is missing from the sample.
    slack = 1 - np.einsum("ki,ki->k", matrix, solution)
    spread = solution**2 * (variance_ratio * unseen / np.maximum(slack, _TINY) ** 2)[:, None]
    unknown = np.where((np.abs(solution[(slack < _TINY) & (unseen > 0)]) > _TINY).any(0), np.inf, 0)
    if len(set(shares)) < d // 2:
        unknown[:] = np.inf
    return _Design(np.concatenate([sets, ~sets]), shares - 0.5, matrix, solution, spread, unknown)


def _draw(
    d: int, pairs: int, rng: np.random.Generator, size_shares: np.ndarray, candidates: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Draw the smaller set of each pair, without replacement.

    Returns the sets, their weights w_S / p_S, their chances 1 - p_S of being left out, and the balancer's gain.
    """
    sizes = range(1, d // 2 + 1)
    # Both sets of a pair of the middle size have that size, so there are half as many such pairs.
    halves = np.array([0.5 if 2 * size == d else 1 for size in sizes])
    populations = [math.comb(d, size) // (2 if 2 * size == d else 1) for size in sizes]
    if pairs < 2 * d:
        # So few random sets make a nearly singular system. The single players make a well-conditioned one.
        singles = min(pairs, populations[0])
        quotas = [singles, *_allot(pairs - singles, (size_shares * halves)[1:], populations[1:])]
    else:
        quotas = _allot(pairs, size_shares * halves, populations)
    balancer = Balancer(d)
    chosen, weights, unseen = [], [], []
    for size, half, population, quota in zip(sizes, halves, populations, quotas, strict=True):
        weights.append(half / (size * (d - size) * max(quota, 1)))
        unseen.append(1 - quota / population)
        pool = _distinct_sets(d, size, min(candidates * quota, population), population, rng)
        chosen.append(pool if len(pool) == quota else balancer.choose(pool, quota, weights[-1], unseen[-1]))
    return np.concatenate(chosen), np.repeat(weights, quotas), np.repeat(unseen, quotas), balancer.variance_ratio


def _allot(pairs: int, shares: np.ndarray, populations: list[int]) -> list[int]:
    """Divide the pairs among the sizes by their shares. A size passes on what it cannot use."""
    quotas = [0] * len(shares)
    left = shares.sum()
    by_room = sorted(range(len(shares)), key=lambda size: min(populations[size], 2**62) / shares[size])
    for size in by_room:
        quotas[size] = min(math.ceil(pairs * shares[size] / left - 0.5), populations[size])
        pairs -= quotas[size]
        left -= shares[size]
    return quotas


def _distinct_sets(d: int, size: int, count: int, population: int, rng: np.random.Generator) -> np.ndarray:
    """(count, d) random sets of one size, no two of them equal or complementary."""
    if population <= 2 * count:
        # In this order the sets with player 0 come first, and at the middle size they are one of each pair.
        members = np.array(list(itertools.islice(itertools.combinations(range(d), size), population)))
        sets = np.zeros((count, d), bool)
        sets[np.arange(count)[:, None], members[rng.permutation(population)[:count]]] = True
        return sets
    sets = np.zeros((0, d), bool)
    while len(sets) < count:
        spare = 2 * count * count // population + 2
        fresh = rng.permuted(np.tile(np.arange(d) < size, (count - len(sets) + spare, 1)), axis=1)
        sets = np.concatenate([sets, fresh])
        keys = np.packbits(sets ^ sets[:, :1], axis=1)
        sets = sets[np.sort(np.unique(keys.view(f"V{keys.shape[1]}"), return_index=True)[1])]
    return sets[:count]
