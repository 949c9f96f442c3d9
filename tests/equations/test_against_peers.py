"""Each equation matches a solver that shares no code with it."""

from itertools import combinations

import numpy as np
import pytest
import torch
from sklearn import linear_model, preprocessing

import torch_clr as clr
from torch_clr.equations import LeastSquares, Quantile, Ridge, Sparse


def table(count, dim, seed=0, shared=0.0):
    """Predictors with a part in common, a column of ones, a target and weights."""
    random = np.random.default_rng(seed)
    predictors = (random.normal(size=(count, dim)) + shared * random.normal(size=(count, 1))) * random.uniform(
        1, 9, dim
    )
    z = predictors @ random.normal(size=dim) + 4 + 3 * random.standard_t(3, count)
    return np.c_[predictors, np.ones(count)], z, random.uniform(0.1, 2, count)


def fit(equation, *arrays):
    return equation(*map(torch.from_numpy, arrays)).numpy()


def lstsq(y, z, weight):
    return np.linalg.lstsq(y * weight[:, None] ** 0.5, z * weight**0.5)[0]


@pytest.mark.parametrize("columns", [slice(None), slice(-1)], ids=["intercept", "none"])
def test_least_squares(columns):
    y, z, weight = table(40, 5)
    np.testing.assert_allclose(fit(LeastSquares(), y[:, columns], z, weight), lstsq(y[:, columns], z, weight))


def test_ridge_is_scikit_learns_on_standardised_columns():
    y, z, weight = table(40, 5)
    scaled = preprocessing.StandardScaler().fit_transform(y[:, :-1], sample_weight=weight)
    peer = linear_model.Ridge(7.0).fit(scaled, z, sample_weight=weight)
    np.testing.assert_allclose(y @ fit(Ridge(7.0), y, z, weight), peer.predict(scaled))


def test_a_ridge_can_be_learned():
    rows = [torch.from_numpy(each) for each in table(20, 3)]
    assert torch.autograd.gradcheck(lambda alpha: Ridge(alpha)(*rows), torch.tensor(2.0).double().requires_grad_())
    assert list(Ridge(torch.nn.Parameter(torch.tensor(2.0))).state_dict()) == ["alpha"]


@pytest.mark.parametrize("decoy", [False, True])
def test_sparse_against_every_subset(decoy):
    """It finds the best subset here. A decoy can stop it short, but only where no one exchange helps."""
    beats_forward_selection = 0
    for seed in range(10):
        y, z, weight = table(50, 7, seed, shared=2)
        if decoy:
            z = 0.01 * z + y[:, 1:4].sum(1)
            y[:, 0] = 0.5 * y[:, 0] + y[:, 1:4].sum(1)
        weights = fit(Sparse(3), y, z, weight)
        used, error = set(np.flatnonzero(weights[:-1])), weight @ (y @ weights - z) ** 2
        assert len(used) == 3
        for subset in combinations(range(7), 3):
            if not decoy or len(used & set(subset)) >= 2:
                some = y[:, [*subset, 7]]
                assert error <= weight @ (some @ lstsq(some, z, weight) - z) ** 2 * (1 + 1e-9)
        beats_forward_selection += error < 0.999 * weight @ (y @ fit(Sparse(3).rough(), y, z, weight) - z) ** 2
    assert beats_forward_selection or not decoy


@pytest.mark.parametrize("count", [80, 300])
def test_sparse_finds_five_predictors_among_a_hundred(count):
    generator = torch.Generator().manual_seed(count)
    draws = torch.randn(8, count, 103, generator=generator, dtype=torch.float64)
    y = torch.cat([draws[..., :100] + draws[..., 100:101], torch.ones(8, count, 1)], -1)
    true = torch.rand(8, 100, generator=generator).argsort(-1) < 5
    z = (y[..., :100] @ (true * draws[:, :1, :100].sign()[:, 0])[..., None])[..., 0] + 0.5 * draws[..., 102] + 7
    assert torch.equal(Sparse(5)(y, z, torch.ones_like(z))[:, :100] != 0, true)


def test_sparse_takes_no_more_than_an_exact_fit_needs():
    y, _, weight = table(30, 6)
    assert np.flatnonzero(fit(Sparse(4), y, 2 * y[:, 3] + 1, weight)).tolist() == [3, 6]
    assert np.flatnonzero(fit(Sparse(0), y, 2 * y[:, 3] + 1, weight)).tolist() == [6]


@pytest.mark.parametrize("quantile", [0.05, 0.5, 0.9])
@pytest.mark.parametrize("wild", [0, 1e8])
def test_quantile_is_the_linear_programs_solution(quantile, wild):
    y, z, weight = table(200, 4)
    z[0] += wild
    peer = linear_model.QuantileRegressor(quantile=quantile, alpha=0).fit(y[:, :-1], z, sample_weight=weight)
    np.testing.assert_allclose(fit(Quantile(quantile), y, z, weight), [*peer.coef_, peer.intercept_], atol=1e-3)


def test_quantile_with_ties_reaches_the_least_cost_and_its_rough_form_comes_near():
    y, z, weight = table(200, 3)
    y, z, equation = (y > 0).astype(float), (z / 10).round(), Quantile(0.7)
    peer = linear_model.QuantileRegressor(quantile=0.7, alpha=0).fit(y[:, :-1], z, sample_weight=weight)

    def cost(prediction):
        return weight @ equation.costs(torch.from_numpy(prediction), torch.from_numpy(z)).numpy()

    least = cost(peer.predict(y[:, :-1]))
    assert cost(y @ fit(equation, y, z, weight)) == pytest.approx(least, rel=1e-7)
    assert cost(y @ fit(equation.rough(), y, z, weight)) == pytest.approx(least, rel=0.05)
    with pytest.warns(clr.FitWarning, match="did not converge in max_steps=2"):
        fit(Quantile(max_steps=2), y, z, weight)


@pytest.mark.parametrize("equation", [LeastSquares(), Ridge(3.0), Sparse(2)], ids=repr)
def test_a_row_left_out_is_predicted_by_a_fit_without_it(equation):
    y, z, weight = table(25, 4)
    weight[:5] = 0
    weights, predicted = equation.left_out(*map(torch.from_numpy, (y, z, weight)))
    used = weights.numpy() != 0
    variances = np.diag(np.cov(y.T, aweights=weight, ddof=0))
    penalty = np.diag(getattr(equation, "alpha", 0) * variances[used])
    for row in range(25):
        others = y[:, used].T * weight * (np.arange(25) != row)
        assert predicted[row] == pytest.approx(
            y[row, used] @ np.linalg.solve(others @ y[:, used] + penalty, others @ z)
        )


@pytest.mark.parametrize("equation", [LeastSquares(), Ridge(3.0), Sparse(2)], ids=repr)
def test_sums_give_the_fit_on_all_rows_from_a_sample_of_them(equation):
    y, z, weight = map(torch.from_numpy, table(60, 4))
    losses = clr.Rows.of(torch.ones(60, 1, dtype=torch.bool), y, z, weight).losses_on(torch.ones(1, 1))
    torch.testing.assert_close(equation.by_sums(y[:9], z[:9], weight[:9]).solve(losses)[0], equation(y, z, weight))


@pytest.mark.parametrize(
    ("make", "value"), [(Ridge, -1), (Ridge, torch.zeros(())), (Ridge, torch.ones(2)), (Sparse, 1.5), (Quantile, 1)]
)
def test_bad_settings_are_named(make, value):
    with pytest.raises(ValueError, match=r"^(alpha|max_predictors|quantile) must be"):
        make(value)
