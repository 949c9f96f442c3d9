import cvxpy
import numpy as np
import pytest
import torch

from torch_clr.equations import Huber, LeastSquares
from torch_clr.losses import TermLosses, gram


def table(seed, rows=200, noise=0.1):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randn(rows, 4, generator=generator, dtype=torch.float64)
    y[:, -1] = 1
    z = y.sum(1) + noise * torch.randn(rows, generator=generator, dtype=torch.float64)
    return y, z, 1 + torch.rand(rows, generator=generator, dtype=torch.float64)


def test_with_a_fixed_scale_and_no_extras_it_minimises_the_huber_loss():
    y, z, weight = table(0, 80)
    z[::9] += 5
    weights = cvxpy.Variable(4)
    cvxpy.Problem(cvxpy.Minimize(weight.numpy() @ cvxpy.huber(y.numpy() @ weights - z.numpy(), 0.15))).solve("CLARABEL")
    plain = Huber(1.5, scale=0.1, reach=None, shrink=False, recentre=False, rounds=60)
    np.testing.assert_allclose(plain(y, z, weight), weights.value, atol=1e-6)


def test_its_left_out_predictions_are_those_of_fits_without_the_row():
    y, z, weight = table(0, 30)
    without = LeastSquares()(y, z, weight * (1 - torch.eye(30)))
    predicted = Huber(1e6, reach=None, shrink=False).left_out(y, z, weight)[1]
    torch.testing.assert_close(predicted, (y * without).sum(1))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("column", "cell"), [(0, -999), (1, 1e9), (None, 9999), (None, 1e8)])
def test_outlying_cells_do_not_move_it(seed, column, cell):
    y, z, weight = table(seed)
    (z if column is None else y[:, column])[: 1 + seed % 2] = cell
    np.testing.assert_allclose(Huber()(y, z, weight), 1, atol=0.05)


def test_nearly_collinear_columns_get_sound_coefficients():
    y, z, weight = table(0, noise=1)
    y[:, 1] = (1.8 * y[:, 0] + 32).round(decimals=4)
    assert LeastSquares()(y, z, weight)[:2].abs().max() > 100
    assert Huber()(y, z, weight)[:2].abs().max() < 1


def test_it_is_exact_without_noise_and_blind_to_units():
    y, z, weight = table(0, noise=0)
    np.testing.assert_allclose(Huber()(y, z, weight), 1, atol=1e-9)
    y, z, weight = table(0, noise=1)
    units = torch.tensor([1e-6, 1.0, 1e6, 1.0]).double()
    torch.testing.assert_close(Huber()(y * units, 50 * z, 1e-3 * weight) * units / 50, Huber()(y, z, weight))


def test_no_rows_or_few_give_finite_weights():
    y, z, _ = table(0)
    weight = (torch.arange(200) < torch.arange(6)[:, None]).double()
    weights, predicted = Huber().left_out(y[None], z[None], weight)
    assert weights.isfinite().all()
    assert predicted.isfinite().all()
    assert not weights[0].any()


def test_a_fit_by_sums_from_a_sample_is_near_the_fit_on_all_rows():
    y, z, weight = table(0, 5000)
    y[::499, 0], z[7::50] = -999, z[7::50] + 1
    plan = Huber().by_sums(y[:500], z[:500], weight[:500])
    damped = weight * plan.damping(y, z)
    losses = TermLosses.from_sums(gram(torch.cat([-z[:, None], y], 1), damped)[None], damped.sum()[None])
    np.testing.assert_allclose(plan.solve(losses)[0], Huber()(y, z, weight), atol=0.01)


@pytest.mark.parametrize("seed", [1, 4, 10])
def test_it_is_no_worse_than_a_constant_where_a_slope_fails_along_a_long_tail(seed):
    y, z, weight = table(seed, 2000)
    y[:, 0] = (1.4 * y[:, 0]).exp()
    z = y[:, 0].clamp(max=5) + 0.1 * y[:, 1] + 0.02 * z
    errors = [(y @ each(y, z, weight) - z).square() @ weight for each in (Huber(shrink=False), Huber())]
    assert errors[1] < (z - z @ weight / weight.sum()).square() @ weight < errors[0]


@pytest.mark.parametrize("equation", [Huber(), Huber().rough()], ids=["full", "rough"])
def test_it_keeps_the_total_of_a_rare_event_and_of_a_skewed_amount(equation):
    y, z, weight = table(0, 2000, noise=2)
    for target in ((z > z.quantile(0.963)).double(), (z / 2).exp()):
        assert float(y @ equation(y, target, weight) @ weight) == pytest.approx(float(target @ weight))


def test_its_total_leaves_out_the_rows_with_an_outlying_cell_or_target():
    y, z, weight = table(0)
    y[0, 1], z[1], z[2] = -999, 1e6, z[2] + 5
    assert float((y @ Huber()(y, z, weight) - z)[2:] @ weight[2:]) == pytest.approx(0, abs=1e-9)


def test_a_column_that_only_the_weighted_rows_hold_constant_is_its_intercept():
    y, z, weight = table(0)
    inside = torch.arange(200) % 2 == 0
    fixed = torch.cat([y[:, :-1], torch.where(inside, 0.5, y[:, 0])[:, None]], 1)
    found = Huber()(fixed[None], z[None], torch.stack([weight * inside, weight]))[0]
    torch.testing.assert_close(fixed[inside] @ found, y[inside] @ Huber()(y[inside], z[inside], weight[inside]))


@pytest.mark.parametrize("recentre", [True, False])
def test_its_derivatives_match_finite_differences_where_its_slopes_are_cut_back(recentre):
    y, z, weight = table(10, 2000)
    y[:, 0] = (1.4 * y[:, 0]).exp()
    inputs = [each.requires_grad_() for each in (y, y[:, 0].clamp(max=5) + 0.1 * y[:, 1] + 0.02 * z, weight)]
    assert torch.autograd.gradcheck(Huber(recentre=recentre).left_out, inputs, fast_mode=True, check_forward_ad=True)
