import itertools

import numpy as np
import pytest

from torch_clr.explain import regression


@pytest.mark.parametrize("d", [3, 4, 7])
def test_inner_products_match_the_matrices_written_out(d):
    def sets_and_matrices(size):
        z = np.array([[1.0 if i in s else -1.0 for i in range(d)] for s in itertools.combinations(range(d), size)])
        triples = z[:, list(itertools.combinations(range(d), 3))]
        matrices = (z - z.mean())[:, :, None] * (triples.prod(-1) - triples.mean(-1))[:, None]
        return z, (matrices - matrices.mean(0)).reshape(len(z), -1)

    for (left, a), (right, b) in itertools.product(map(sets_and_matrices, range(1, d)), repeat=2):
        np.testing.assert_allclose(regression._inner_products(left, right), 6 * a @ b.T, atol=1e-9)


@pytest.mark.parametrize(("d", "calls"), [(8, 100), (11, 300), (14, 3000), (80, 500)])
def test_leverage_takes_distinct_sets_and_each_size_equally_often(d, calls):
    sets = regression.leverage(d, calls, np.random.default_rng(0)).coalitions
    assert len(np.unique(sets, axis=0)) == calls
    assert np.array_equal(*(np.unique(part, axis=0) for part in (sets, ~sets)))
    assert np.ptp(np.bincount(sets.sum(1))[3:-2]) <= 2
