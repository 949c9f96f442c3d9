import numpy as np
import pytest
from scipy.stats import kstest

from torch_clr.rows.reservoir import _OWN_STREAM, Reservoir, sampled_numbers


@pytest.mark.parametrize(("count", "size"), [(1, 5), (100, 100), (101, 100), (3000, 40)])
@pytest.mark.parametrize("step", [1, 7, 5000])
def test_the_same_rows_are_kept_however_they_are_cut_up(count, size, step):
    reservoir = Reservoir(size, 3, np.take, np.concatenate)
    for first in range(0, count, step):
        reservoir.add(np.arange(count)[first : first + step])
    expected = sorted(np.random.default_rng([3, _OWN_STREAM]).random(count).argsort()[:size])
    assert reservoir.sample().tolist() == sampled_numbers(count, size, 3).tolist() == expected


@pytest.mark.parametrize("seed", range(3))
def test_the_sample_is_even_on_data_simulated_with_the_same_seed(seed):
    column = np.random.default_rng(seed).uniform(size=20_000)
    assert kstest(column[sampled_numbers(20_000, 500, seed)], "uniform").pvalue > 1e-3
