import numpy as np
import pytest
import torch

from torch_clr.equations import LeastSquares, Select
from torch_clr.equations.protocol import predictions
from torch_clr.equations.subsets import Price, chosen_mask
from torch_clr.losses import TermLosses, gram

pytestmark = pytest.mark.filterwarnings("error")
EQUATIONS = [Select(), Select().rough(), Select(2, penalty=0, extrapolate=True), Select(penalty=0)]


def table(seed, rows=200, dim=12, noise=0.3):
    """The intercept is the last column, and only columns 1 and 4 matter."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randn(rows, dim, generator=generator, dtype=torch.float64)
    z = 3 + 2 * y[:, 1] - y[:, 4] + noise * y[:, -1]
    y[:, -1] = 1
    return y, z, 1 + torch.rand(rows, generator=generator, dtype=torch.float64)


def close(first, second, tolerance=1e-6):
    torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance)


def test_it_keeps_what_matters_and_little_else():
    y, z, weight = map(torch.stack, zip(*(table(seed) for seed in range(40)), strict=True))
    weights = Select()(y, z, weight)
    np.testing.assert_allclose(weights[:, [1, 4, 11]], [[2, -1, 3]] * 40, atol=0.1)
    assert (weights[:, [0, 2, 3, 5, 6, 7, 8, 9, 10]] != 0).double().mean() < 0.1
    assert (Select(1)(y, z, weight)[:, :-1] != 0).nonzero()[:, 1].tolist() == [1] * 40


def test_with_more_candidates_than_rows_it_beats_least_squares_on_new_rows():
    y, z, weight = table(0, 1060, dim=80)
    weight[60:] = 0
    errors = [(y @ each(y, z, weight) - z)[60:].square().mean() for each in (Select(), LeastSquares())]
    assert errors[0] < 0.25 < errors[1]


@pytest.mark.parametrize("equation", EQUATIONS[:3], ids=repr)
@pytest.mark.parametrize(("column", "cell"), [(1, -999), (4, 1e9), (0, -999), (None, 9999), (None, 1e8)])
def test_wild_cells_change_neither_the_choice_nor_the_fit(equation, column, cell):
    y, z, weight = table(1)
    clean = equation(y, z, weight)
    (z if column is None else y[:, column])[:3] = cell
    np.testing.assert_allclose(equation(y, z, weight), clean, atol=0.12)


def test_a_long_tail_is_not_taken_for_wild_cells():
    y, _, weight = table(0, 1000)
    y[:, 1] = (1.5 * y[:, 1]).exp()
    assert Select().limits(y, weight)[1].tolist() == [y[:, 1].min(), y[:, 1].max()]
    close(Select()(y, 3 + 2 * y[:, 1], weight), y.new_tensor([0, 2, *[0] * 9, 3]))


def test_it_reads_predictors_within_their_fitted_range_unless_it_extrapolates():
    y, z, weight = table(0)
    weight = weight * (y[:, 1] < 0)
    inside = weight > 0
    expected = torch.stack([y[inside].amin(0), y[inside].amax(0)], -1)
    y[inside.nonzero()[0], 1] = -999
    limits = Select().limits(y, weight)
    assert torch.equal(limits, expected)
    weights, predicted = Select().left_out(y, z, weight)
    close(predicted[~inside], y[~inside].clamp(*limits.T) @ weights)
    free = Select(extrapolate=True)
    weights, predicted = free.left_out(y, z, weight)
    assert free.limits(y, weight) is None
    close(predicted[~inside], y[~inside] @ weights)


@pytest.mark.parametrize("equation", EQUATIONS, ids=repr)
def test_each_item_of_a_batch_is_fitted_as_it_is_alone_and_rows_of_no_weight_do_not_count(equation):
    y, z, weight = table(0)
    z = z + y[:, :9].sum(1) * (y[:, 0] > 0)
    weight = weight * torch.stack([y[:, 0] > 0, y[:, 0] < 0, y[:, 2] > 1])
    weights, predicted = equation.left_out(y[None], z[None], weight)
    for item, rows in enumerate(weight > 0):
        close(equation.left_out(y[rows], z[rows], weight[item, rows]), (weights[item], predicted[item, rows]))


def test_units_and_offsets_do_not_matter():
    y, z, weight = table(0, dim=6)
    units, offsets = y.new_tensor([1e-9, 3600, 1e7, 1, 1e-6, -49]), y.new_tensor([0, 1.7e9, 0, 0, 0, 0])
    plain, other = Select()(y, z, weight), Select()(y * units + offsets, 10 * z + 1e9, 1e-4 * weight)
    close(((y * units + offsets) @ other - 1e9) / 10, y @ plain)


def test_without_an_intercept_the_fit_passes_through_the_origin():
    y = table(0)[0][:, :-1] + 5
    close(Select()(y, 2 * y[:, 3], torch.ones(200).double()), 2 * torch.eye(11).double()[3])


@pytest.mark.parametrize("equation", EQUATIONS, ids=repr)
@pytest.mark.parametrize("count", [0, 1, 2, 4])
def test_few_rows_or_none_stay_finite(equation, count):
    y, z, weight = table(0, 20)
    weight[count:] = 0
    for inputs in [(y, z, weight), (y[:count], z[:count], weight[:count])]:
        inputs = [each.clone().requires_grad_() for each in inputs]
        weights, predicted = equation.left_out(*inputs)
        assert predicted.shape == inputs[1].shape
        assert all(each.isfinite().all() for each in (weights, predicted))
        assert count or not weights.any()
        assert all(each.isfinite().all() for each in torch.autograd.grad(weights.sum(), inputs[:2]))
    assert count != 1 or (y[0] @ weights).item() == pytest.approx(z[0].item())


def test_gradients_match_finite_differences():
    inputs = [each.requires_grad_() for each in table(0, 30, dim=6)]
    assert torch.autograd.gradcheck(Select(), inputs, fast_mode=True)


def test_a_fit_by_sums_from_a_sample_is_near_the_fit_on_all_rows():
    y, z, weight = table(0, 5000)
    y[::499, 1], z[7::50] = -999, z[7::50] + 3
    plan = Select().by_sums(y[:500], z[:500], weight[:500])
    response, factor = plan.response(y, z)
    sums = gram(torch.cat([-response[:, None], y], 1), weight * factor)
    weights = plan.solve(TermLosses.from_sums(sums[None], (weight * factor).sum()[None]))[0]
    np.testing.assert_allclose(weights, Select()(y, z, weight), atol=0.02)
    assert torch.equal(weights != 0, Select()(y[:500], z[:500], weight[:500]) != 0)


def test_a_predictor_that_later_ones_make_redundant_is_dropped():
    y = table(0)[0][:, :4]
    y[:, 0] = y[:, 1] + y[:, 2] + 0.3 * y[:, 0]
    sums = gram(torch.cat([-(y[:, 1] + y[:, 2] + 0.01 * y[:, 3])[:, None], y], 1))
    dear, cheap = (Price(2.0, y.new_tensor([200]), y.new_tensor([4]), added_loss=noise) for noise in (25, 0.05))
    assert chosen_mask(sums, dear, 4).tolist() == [True, True, True, False]
    assert chosen_mask(sums, dear, 4, revisions=2).tolist() == [False, True, True, False]
    assert chosen_mask(sums, cheap, 4, revisions=2).tolist() == [False, True, True, True]


def test_limits_apply_to_predictions():
    y, limits = torch.tensor([[-5.0, 1.0], [0.5, 1.0]]), torch.tensor([[0.0, 1.0], [1.0, 1.0]])
    assert predictions(y, torch.tensor([2.0, 1.0]), limits).tolist() == [1.0, 2.0]


@pytest.mark.parametrize("settings", [{"max_predictors": -1}, {"penalty": -1}, {"penalty": float("nan")}])
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Select(**settings)


def test_the_rough_equation_of_a_long_table_keeps_many_true_slopes():
    random = torch.Generator().manual_seed(0)
    y = torch.randn(10_000, 32, generator=random, dtype=torch.float64)
    z = y.sum(1) + torch.randn(10_000, generator=random, dtype=torch.float64)
    torch.testing.assert_close(Select().rough()(y, z, torch.ones_like(z)), torch.ones_like(y[0]), atol=0.05, rtol=0)
