"""What every built-in equation promises."""

import pytest
import torch

import torch_clr as clr

EQUATIONS = [
    clr.equations.LeastSquares(),
    clr.equations.Ridge(5.0),
    clr.equations.Sparse(2),
    clr.equations.GuardedLeastSquares(),
    clr.equations.Quantile(0.3),
]
pytestmark = [pytest.mark.parametrize("equation", EQUATIONS, ids=repr), pytest.mark.filterwarnings("error")]


def rows(count=60, seed=0, batch=()):
    """The intercept is the last column."""
    generator = torch.Generator().manual_seed(seed)
    y, noise = torch.randn(*batch, count, 6, generator=generator, dtype=torch.float64, device="cpu").split([5, 1], -1)
    y[..., -1] = 1
    weight = 0.5 + torch.rand(*batch, count, generator=generator, dtype=torch.float64, device="cpu")
    return y, y @ y.new_tensor([2, -1, 0.5, 0, 3]) + 0.5 * noise[..., 0], weight


def close(first, second, tolerance=1e-6):
    torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("tables", [1, 3])
def test_each_item_of_a_batch_is_fitted_as_it_is_alone(equation, tables, device):
    y, z = rows(batch=(tables, 1))[0].to(device), rows(batch=(3, 1))[1].to(device)
    weight = (rows(seed=1, batch=(3, 4))[2] - 0.8).clamp(min=0).to(device)
    weights, predicted = equation.left_out(y, z, weight)
    close(equation(y, z, weight), weights)
    assert equation.rough()(y, z, weight).shape == (3, 4, 5)
    for b, s in [(0, 0), (1, 3), (2, 1)]:
        close(equation.left_out(y[b % tables, 0], z[b, 0], weight[b, s]), (weights[b, s], predicted[b, s]))


def test_a_weight_acts_as_repeated_rows_and_none_as_absence(equation):
    y, z, weight = rows()
    repeats = (4 * weight - 2).long()
    y[repeats == 0, 1], z[repeats == 0] = 1e9, -1e12
    index = torch.arange(len(z)).repeat_interleave(repeats)
    close(equation(y, z, repeats.double()), equation(y[index], z[index], torch.ones(len(index)).double()))


def test_units_and_offsets_do_not_matter(equation):
    y, z, weight = rows()
    units, offsets = y.new_tensor([1e-9, 1e7, 3600, 1, -49]), y.new_tensor([0, 0, 1.7e9, 0, 0])
    plain, other = equation(y, z, weight), equation(y * units + offsets, 10 * z + 1e9, weight)
    close((other * units / 10)[:-1], plain[:-1])
    close(((y * units + offsets) @ other - 1e9) / 10, y @ plain)


@pytest.mark.parametrize("has_ones", [True, False])
def test_a_column_that_the_rows_hold_constant_is_the_intercept_only_if_there_is_no_other(equation, has_ones):
    y, z, weight = rows()
    inside = torch.arange(len(z)) % 3 == 0
    expected = equation(y, z, weight * inside)
    fixed = torch.where(inside, 0.7, y[:, 0])[:, None]
    found = equation(torch.cat([fixed, y if has_ones else y[:, :-1]], 1), z, weight * inside)
    close(found[1:5], expected[:4])
    if has_ones:
        assert found[0] == 0
    close(found[5] if has_ones else 0.7 * found[0], expected[4])


@pytest.mark.parametrize("count", [0, 1, 2, 4])
def test_few_rows_or_none_stay_finite(equation, count):
    y, z, weight = rows()
    weight[count:] = 0
    for inputs in [(y, z, weight), (y[:count], z[:count], weight[:count])]:
        inputs = [each.clone().requires_grad_() for each in inputs]
        weights, predicted = equation.left_out(*inputs)
        assert weights.isfinite().all()
        assert predicted.isfinite().all()
        assert count or not weights.any()
        assert all(each.isfinite().all() for each in torch.autograd.grad(weights.sum(), inputs[:2]))
    assert count != 1 or (y[0] @ weights).item() == pytest.approx(z[0].item())


def test_collinear_columns_and_an_exact_fit(equation):
    y, _, weight = rows()
    y[:, 3] = y[:, 0]
    z = 2 * y[:, 0] + 1
    close(y @ equation(y, z, weight), z, 0.3 if isinstance(equation, clr.equations.Ridge) else 1e-7)


def test_gradients_match_finite_differences(equation):
    if isinstance(equation, clr.equations.Quantile):
        equation = clr.equations.Quantile(equation.quantile, tolerance=1e-13)
    inputs = [each.requires_grad_() for each in rows(15)]
    assert torch.autograd.gradcheck(equation, inputs, fast_mode=True)
