"""Choose coalitions whose errors cancel.

Write a coalition as z in {-1, 1}^d. The paired regression is exact up to two-way interactions, so most of its error
comes from three-way ones, z_i z_j z_k. Let r(z) list what each leaves after its own Shapley fit, (z_i + z_j + z_k) / 3,
and let a(z) be the row of the regression. The error is then linear in the sum of weight * a(z) r(z)' over the sample,
less its mean. Inner products of these matrices depend only on two sizes and an overlap, so the sum can be kept short
without forming it, and without calling the function. No player is favoured: each set of a size stays equally likely.
"""

import numpy as np

# Sets are picked a batch at a time, and balanced within a block, which keeps the cost linear in their number.
_BATCH = 64
_BLOCK = 1024


class Balancer:
    """Builds one sample, a size at a time."""

    def __init__(self, d: int) -> None:
        self._signs = np.zeros((0, d), np.float32)
        self._weights = np.zeros(0)
        self._variance = 0.0
        self._unbalanced_variance = 0.0

    @property
    def variance_ratio(self) -> float:
        """The squared error left by three-way interactions, as a share of a plain sample's."""
        # The floor stands for interactions of five or more players, which even a perfect balance does not remove.
        return float(np.clip(self._variance / self._unbalanced_variance, 0.1, 1)) if self._unbalanced_variance else 1.0

    def choose(self, pool: np.ndarray, count: int, weight: float, unseen: float) -> np.ndarray:
        """Pick `count` sets from a (candidates, d) pool of one size. `unseen` is the share of that size left out."""
        width = _BATCH * -(-len(pool) // count)
        chosen = []
        for done in range(0, count, _BATCH):
            candidates = pool[:width]
            picks = self._pick(candidates * np.float32(2) - 1, min(_BATCH, count - done), weight, unseen)
            chosen.append(candidates[picks])
            pool = np.concatenate([pool[width:], np.delete(candidates, picks, axis=0)])
        return np.concatenate(chosen)

    def _pick(self, signs: np.ndarray, count: int, weight: float, unseen: float) -> list[int]:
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
    """The (l, r) inner products of the matrices a(z) r(z)', each less the mean of its size. `right` is of one size."""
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
    """The mean of a(z) r(z)' over the sets of one size is a fixed matrix, times this."""
    square = mean_sign * mean_sign
    return d * (square - 1) * (d - 2 - 3 * d * square) / ((d - 1) * (d - 2))
