import numpy as np
import pytest

from torch_clr.data.reservoir import Reservoir, sampled_numbers


@pytest.mark.parametrize(("count", "size"), [(1, 5), (100, 100), (101, 100), (3000, 40)])
@pytest.mark.parametrize("step", [1, 7, 5000])
def test_the_rows_with_the_lowest_keys_are_kept_however_they_are_cut_up(count, size, step):
    reservoir = Reservoir(size, 3, np.take, np.concatenate)
    for first in range(0, count, step):
        reservoir.add(np.arange(count)[first : first + step])
    expected = sorted(np.random.default_rng(3).random(count).argsort()[:size])
    assert reservoir.sample().tolist() == sampled_numbers(count, size, 3).tolist() == expected
