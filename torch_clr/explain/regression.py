"""Shapley values as a weighted regression on the coalitions, constrained to add up.

Each coalition is evaluated with its complement. Their two rows of the projected matrix A = A'P differ only in sign,
so a pair is one row, whose target is half the difference of the two values. That cancels all two-way interactions.

The sample is also balanced, so that the errors of its coalitions cancel.

Write a coalition as z in {-1, 1}^d. The paired regression is exact up to two-way interactions, so most of its error
comes from three-way ones, z_i z_j z_k. Let r(z) list what each leaves after its own Shapley fit, (z_i + z_j + z_k) / 3,
and let a(z) be the row of the regression. The error is then linear in the sum of weight * a(z) r(z)' over the sample,
less its mean. Inner products of these matrices depend only on two sizes and an overlap, so the sum can be kept short
without forming it, and without calling the function. No player is favoured: each set of a size stays equally likely.
"""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torch_clr.explain.methods import Plan, on_device

# Sets are picked a batch at a time, and balanced within a block, which keeps the cost linear in their number.
_BATCH = 64
_BLOCK = 1024
_MAX_DRAWS = 200
_MAX_KEPT_CELLS = 2**19
_TINY = 1e-9


class Balancer:
    """Builds a sample of coalitions, one size at a time, in which the errors from three-way interactions cancel."""

    def __init__(self, d: int) -> None:
        self._signs = np.zeros((0, d), np.float32)
        self._weights = np.zeros(0)
        self._variance = 0.0
        self._unbalanced_variance = 0.0

    @property
    def variance_ratio(self) -> float:
        """The squared error left by three-way interactions, as a share of that of a simple random sample."""
        # The floor stands for interactions of five or more players, which even a perfect balance does not remove.
        return float(np.clip(self._variance / self._unbalanced_variance, 0.1, 1)) if self._unbalanced_variance else 1.0

    def choose(self, pool: np.ndarray, count: int, weight: float, unseen: float) -> np.ndarray:
        """Return `count` coalitions from the (candidates, d) `pool` of one size, and add them to the balanced sample.

        They are chosen so that the errors which three-way interactions cause in the Shapley values cancel.
        `weight` is each one's weight in the regression, and `unseen` the share of all sets of that size left unsampled.
        """
        width = _BATCH * -(-len(pool) // count)
        chosen = []
        for done in range(0, count, _BATCH):
            candidates = pool[:width]
            picks = self._pick(candidates * np.float32(2) - 1, min(_BATCH, count - done), weight, unseen)
            chosen.append(candidates[picks])
            pool = np.concatenate([pool[width:], np.delete(candidates, picks, axis=0)])
        return np.concatenate(chosen)

    def _pick(self, signs: np.ndarray, count: int, weight: float, unseen: float) -> list[int]:
        """Pick `count` of the candidate coalitions greedily, add them to the sample, and return their indices.

        Each pick lowers most the error that three-way interactions would cause in the sample's Shapley values.
        `signs` (candidates, d) holds coalitions of one size as ±1. `weight` and `unseen` are as in `choose`.
        """
        if len(self._weights) >= _BLOCK:
            self._signs, self._weights = self._signs[:0], self._weights[:0]
        earlier = len(self._weights)
        products = _inner_products(np.concatenate([self._signs, signs]), signs)
        # Ties are common, and einsum, unlike BLAS, breaks them the same way on any number of threads.
        scores = np.einsum("k,kc->c", (self._weights / weight).astype(np.float32), products[:earlier])
        within, picks, total = products[earlier:], [], 0.0
        own = float(within[0, 0])
        np.fill_diagonal(within, np.inf)
        for _ in range(count):
            best = int(scores.argmin())
            picks.append(best)
            total += scores.item(best)
            scores += within[best]
        self._variance += weight**2 * (2 * total + count * own)
        self._unbalanced_variance += weight**2 * count * own * unseen
        self._signs = np.concatenate([self._signs, signs[picks]])
        self._weights = np.concatenate([self._weights, np.full(count, weight)])
        return picks


def _inner_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the (l, r) inner products of the errors that coalitions get from three-way interactions.

    `left` (l, d) and `right` (r, d) hold coalitions as signs z, and those of `right` have one size. An error is the
    matrix a(z) r(z)' of the module's docstring, less its mean over the coalitions of its size.
    """
    d = left.shape[1]
    t, a, b = left @ right.T, left.sum(1, keepdims=True), float(right[0].sum())
    # 6 <r, r'> = t^3 + slope * t + offset, and <a, a'> is proportional to t - ab / d.
    slope = d * (d - 8) / 3 - a * a - b * b
    offset = a * (b * (2 * d + 8) / 3)
    products = t * t
    products += slope
    products *= t
    products += offset
    t -= a * (b / d)
    products *= t
    products -= _size_mean(a / d, d) * (_size_mean(b / d, d) * d * d * (d - 1) * (d - 2) / (3 * max(d - 3, 1)))
    return products


def _size_mean(mean_sign: np.ndarray | float, d: int) -> np.ndarray | float:
    """Return the factor by which the mean error from three-way interactions depends on a coalition's size.

    For s of the `d` players, `mean_sign` is (2s - d) / d. The mean over all coalitions of that size is this factor
    times a matrix that is the same for every size.
    """
    square = mean_sign * mean_sign
    return d * (square - 1) * (d - 2 - 3 * d * square) / ((d - 1) * (d - 2))


class _Design(NamedTuple):
    """The Shapley regression on p pairs of a coalition and its complement, solved in advance for any function."""

    coalitions: np.ndarray  # (2p, d): the smaller sets, then their complements
    even_split: np.ndarray  # (p,) the targets if every player had the value 1 / d
    matrix: np.ndarray  # (p, d) the rows of A, without their weights
    solution: np.ndarray  # (p, d) maps the targets to β
    spread: np.ndarray  # (p, d) maps the squared residuals to the variances of β
    unknown: np.ndarray  # (d,) infinite where the residuals cannot show the variance, and zero elsewhere


def leverage(d: int, calls: int, rng: np.random.Generator) -> Plan:
    """Return the plan for the Shapley regression on `d` players, with coalitions that are sampled by leverage score.

    So every size of coalition gets an equal share of the `calls`. The sample is also balanced, so that the errors from
    three-way interactions cancel. Such a sample is slow to find, so there is one for each `d` and `calls`, and `rng`
    only permutes the players.
    """
    if calls * d <= _MAX_KEPT_CELLS:
        design = _kept_design(d, calls // 2, candidates=6)
    else:
        design = _balanced_design(d, calls // 2, candidates=2)
    return _plan(design, places=rng.permutation(d))


def regression(d: int, calls: int, rng: np.random.Generator) -> Plan:
    """Return the plan for the Shapley regression that samples coalitions by their kernel weights, as in Kernel SHAP."""
    sizes = np.arange(1, d // 2 + 1)
    return _plan(_design(d, calls // 2, rng, 1 / (sizes * (d - sizes)), candidates=1), places=np.arange(d))


def _plan(design: _Design, places: np.ndarray) -> Plan:
    """Return the plan of a solved regression `design`, in which player i takes the design's column `places[i]`."""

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
    """Sample `pairs` pairs of a coalition and its complement, and solve the Shapley regression on them in advance.

    The arguments are those of `_draw`. A sample that does not determine all `d` values is drawn again, and a ValueError
    is raised if that keeps happening.
    """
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
    """Sample `pairs` pairs of a coalition and its complement, without replacement, and keep the smaller of each.

    `size_shares` gives the relative share of the sample for each size from 1 to d // 2. The sample is balanced by
    choosing from `candidates` times as many sets. Returns the (pairs, d) mask of the sets, each set's weight in the
    regression, the share of the sets of its size that were left out, and `Balancer.variance_ratio`.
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
    """Return how many `pairs` each size of coalition gets: in proportion to `shares`, up to its `populations`."""
    quotas = [0] * len(shares)
    left = shares.sum()
    by_room = sorted(range(len(shares)), key=lambda size: min(populations[size], 2**62) / shares[size])
    for size in by_room:
        quotas[size] = min(math.ceil(pairs * shares[size] / left - 0.5), populations[size])
        pairs -= quotas[size]
        left -= shares[size]
    return quotas


def _distinct_sets(d: int, size: int, count: int, population: int, rng: np.random.Generator) -> np.ndarray:
    """Return a (count, d) mask of random coalitions of `size` players, no two of them equal or complementary.

    `population` is the number of such coalitions that exist.
    """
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
