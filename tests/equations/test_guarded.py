import numpy as np
import pytest
import torch

from torch_clr.equations import Generalised, GuardedLeastSquares, LeastSquares, Sparse
from torch_clr.losses import TermLosses, gram

pytestmark = pytest.mark.filterwarnings("error")


def table(seed=0, rows=200):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randn(rows, 6, generator=generator, dtype=torch.float64)
    z, y[:, -1] = y.sum(1), 1
    return y, z, 1 + torch.rand(rows, generator=generator, dtype=torch.float64)


def test_on_ordinary_rows_it_is_least_squares_and_a_rare_category_is_ordinary():
    y, z, weight = table()
    y[:, 0], z[3] = torch.arange(200) == 3, 100
    expected = np.linalg.lstsq((y * weight.sqrt()[:, None]).numpy(), (z * weight.sqrt()).numpy())[0]
    np.testing.assert_allclose(GuardedLeastSquares()(y, z, weight), expected)
    torch.testing.assert_close(GuardedLeastSquares(2)(y, z, weight), Sparse(2)(y, z, weight))


def test_it_leaves_out_a_remote_row_only_if_the_others_predict_it_badly():
    y, z, weight = table()
    y[5, 1], y[9, 2] = -999, 99
    others = ~torch.isin(torch.arange(200), torch.tensor([5, 9]))
    z[9] = y[9] @ LeastSquares()(y, z, weight * others)
    equation = GuardedLeastSquares()
    assert equation.guards(y, z, weight).wild(y, z).nonzero().tolist() == [[5]]
    expected = LeastSquares()(y, z, weight * (torch.arange(200) != 5))
    torch.testing.assert_close(equation(y, z, weight), expected)
    plan = equation.by_sums(y[100:], z[100:], weight[100:])
    mass = weight * plan.response(y, z)[1]
    losses = TermLosses.from_sums(gram(torch.cat([-z[:, None], y], 1), mass)[None], mass.sum()[None])
    torch.testing.assert_close(plan.solve(losses)[0], expected)


def test_collinear_columns_share_their_effect_unless_the_target_depends_on_their_difference():
    y, z, weight = table()
    y[:, 3] = y[:, 1] + 1e-4 * table(1)[0][:, 0]
    equation = GuardedLeastSquares()
    assert equation.guards(y, z, weight).collinear() == [[1, 3]]
    assert LeastSquares()(y, z, weight).abs().max() > 100
    np.testing.assert_allclose(equation(y, z, weight)[[1, 3]], 0.5, atol=0.1)
    np.testing.assert_allclose(equation(y, z + 1e4 * (y[:, 3] - y[:, 1]), weight)[3], 1e4, rtol=0.3)


def test_inside_a_generalised_fit_it_leaves_out_the_outlying_row():
    y, z, weight = table()
    z, y[5, 1] = (z / 3).exp().round(), 999
    expected = Generalised(LeastSquares(), "poisson")(y, z, weight * (torch.arange(200) != 5))
    torch.testing.assert_close(Generalised(GuardedLeastSquares(), "poisson")(y, z, weight), expected)
