import math

import pytest
import torch

from torch_clr.rows.inputs import Inputs
from torch_clr.rows.patterns import PatternSums
from torch_clr.rows.source import Ranks, Source


def real_source(x, step):
    z = torch.arange(len(x), dtype=torch.float64)
    chunks = list(zip(x.split(step), z[:, None].split(step), z.split(step), strict=True))
    return Source(lambda: (Inputs.of(*c, real=True) for c in chunks), lambda _: None, Ranks(None), PatternSums(), False)


@pytest.mark.parametrize("step", [37, 500])
def test_real_columns_reach_the_sample_and_the_totals_exactly(step):
    x = 1e9 + torch.randn(500, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x[::5, 1] = math.nan
    source = real_source(x, step)
    rows, count = source.rows(120, seed=1)
    assert count == len(rows.x) == 120
    torch.testing.assert_close(rows.x, x[rows.moments[:, 1].long()], rtol=0, atol=0, equal_nan=True)
    assert source.total("counting", lambda rows: rows.x.isnan().sum(0)).tolist() == [0, 100, 0]


def test_real_columns_are_never_summed_by_pattern():
    rows, _ = real_source(torch.ones(50, 2, dtype=torch.bool), 20).rows(100, seed=0)
    assert torch.equal(rows.x, torch.ones(50, 2, dtype=torch.float64))


def test_an_infinite_cell_is_named():
    x = torch.zeros(50, 2)
    x[23, 1] = -math.inf
    with pytest.raises(ValueError, match=r"x\[3, 1\] is -inf, in the chunk that starts at row 20"):
        real_source(x, 20)
