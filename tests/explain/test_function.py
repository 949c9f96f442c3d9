import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch

from torch_clr.explain import function, shapley

SAMPLED = ["leverage", "regression", "monte_carlo", "sample_reuse"]
GENERAL = [*SAMPLED, "exact"]


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng([seed, *shape]).normal(size=shape))


def network(d, seed=0):
    weights, offsets = normal(d, 16, seed=seed) / d**0.5, normal(16, seed=seed + 1)
    return lambda rows: (rows @ weights.to(rows) + offsets.to(rows)).tanh().sum(1)


def by_all_orders(f, x, baseline):
    orders = torch.tensor(list(itertools.permutations(range(len(x)))))
    kept = orders[:, None] < torch.arange(len(x) + 1)[:, None]
    steps = f(torch.where(kept, x, baseline).flatten(0, 1)).view(len(orders), -1).diff()
    return steps.gather(1, orders).mean(0)


@pytest.mark.parametrize("d", range(1, 7))
@pytest.mark.parametrize("method", ["exact", "leverage", "regression"])
def test_exact_at_a_full_budget(method, d):
    f, (x, baseline) = network(d), normal(2, d)
    result = shapley(f, x, baseline, method, budget=2**d)
    torch.testing.assert_close(result.values, by_all_orders(f, x, baseline), atol=1e-13, rtol=0)
    assert result.calls == 2**d
    assert not result.standard_errors.any()


def test_linear_closed_form():
    w, x, background = normal(30), normal(4, 30), normal(5, 30)
    result = shapley(lambda rows: rows @ w + 3, x, background, "linear")
    torch.testing.assert_close(result.values, w * (x - background.mean(0)))
    shapley(lambda rows: rows @ w.float() + 1e4, x.float(), background, "linear")
    with pytest.raises(ValueError, match="needs a linear f"):
        shapley(network(30), x, background, "linear")


@pytest.mark.parametrize("seed", range(5))
def test_axioms(seed):
    f, g, (x, baseline) = network(7, seed), network(7, seed + 10), normal(2, 7, seed=seed)

    def values(f, x=x, baseline=baseline):
        return shapley(f, x, baseline, "exact").values

    order = torch.from_numpy(np.random.default_rng(seed).permutation(7))
    torch.testing.assert_close(values(f).sum(), f(x[None])[0] - f(baseline[None])[0])
    torch.testing.assert_close(values(lambda rows: 2 * f(rows) - g(rows)), 2 * values(f) - values(g))
    torch.testing.assert_close(values(lambda r: f(r[:, order.argsort()]), x[order], baseline[order]), values(f)[order])
    assert values(lambda rows: f(rows * (order != 0)))[order == 0].abs() < 1e-14


@pytest.mark.parametrize("method", SAMPLED)
@pytest.mark.parametrize(("d", "budget"), [(1, 5), (2, 5), (3, 6), (4, 9), (9, 18), (9, 101), (9, 511), (70, 300)])
def test_values_add_up_within_the_budget(method, d, budget):
    f, x, background, sizes = network(d), normal(3, d), normal(2, d), []

    def counted(rows):
        sizes.append(len(rows))
        return f(rows)

    result = shapley(counted, x, background, method, budget, batch_size=64)
    assert sum(sizes) == 3 * 2 * result.calls
    assert result.calls <= budget
    assert max(sizes) <= 64
    torch.testing.assert_close(result.values.sum(1), f(x) - f(background).mean())
    torch.testing.assert_close(result.base_value + result.values.sum(1), result.prediction)
    assert (result.standard_errors >= 0).all()


def test_monte_carlo_is_unbiased():
    # This budget buys one of the 24 equally likely orders, so the expectation can be taken exactly.
    f, (x, baseline) = network(4), normal(2, 4)
    draws = torch.stack([shapley(f, x, baseline, "monte_carlo", 5, seed).values for seed in range(200)])
    outcomes = draws.round(decimals=12).unique(dim=0)
    assert len(outcomes) == 24
    torch.testing.assert_close(outcomes.mean(0), by_all_orders(f, x, baseline), atol=1e-11, rtol=0)


def test_sample_reuse_is_unbiased_even_at_a_tiny_budget():
    # A large mean and few samples are where centring by the plain sample mean would show.
    def f(rows):
        return 5 * rows[:, 0] + 4 * rows[:, 0] * rows[:, 1] * rows[:, 2] + 9 * rows.amax(1)

    x, baseline = torch.ones(4, dtype=torch.float64), torch.zeros(4)
    draws = torch.stack([shapley(f, x, baseline, "sample_reuse", 5, seed).values for seed in range(600)])
    assert ((draws.mean(0) - by_all_orders(f, x, baseline)).abs() < 3.5 * draws.std(0) / 600**0.5).all()


def squared_errors(method, d, budget):
    """The mean squared error over rows and seeds, and what the standard errors claim that it is."""
    f, x, baseline = network(d), normal(8, d), normal(d)
    truth = shapley(f, x, baseline, "exact").values
    results = [shapley(f, x, baseline, method, budget, seed) for seed in range(25)]
    return np.mean([[(r.values - truth).square().mean(), r.standard_errors.square().mean()] for r in results], 0)


@pytest.mark.parametrize("method", SAMPLED)
@pytest.mark.parametrize("budget", [110, 440])
def test_standard_errors_are_calibrated(method, budget):
    actual, claimed = squared_errors(method, 11, budget)
    assert 0.75 < math.sqrt(claimed / actual) < 1.35


def test_leverage_is_the_most_accurate():
    leverage, *others = (squared_errors(method, 11, 220)[0] for method in SAMPLED)
    assert leverage < 0.6 * min(others)


@pytest.mark.parametrize(("method", "budget"), [("leverage", 20), ("regression", 20), ("monte_carlo", 11)])
def test_the_least_budget_leaves_the_error_unknown(method, budget):
    assert shapley(network(10), *normal(2, 10), method, budget).standard_errors.isinf().any()
    with pytest.raises(ValueError, match=f"at least {budget} for 10 columns, got {budget - 1}"):
        shapley(network(10), *normal(2, 10), method, budget - 1)


@pytest.mark.parametrize("d", [3, 8, 25, 130])
def test_leverage_is_exact_for_two_way_interactions_at_the_least_budget(d):
    matrix, x = normal(d, d), normal(d)
    result = shapley(lambda rows: (rows @ matrix * rows).sum(1), x, torch.zeros(d), budget=2 * d)
    torch.testing.assert_close(result.values, x * ((matrix + matrix.T) @ x) / 2)


@pytest.mark.parametrize("method", GENERAL)
def test_a_row_does_not_depend_on_its_batch(monkeypatch, method, device):
    monkeypatch.setattr(function, "_CHUNK_CELLS", 150)
    f, x, baseline = network(6), normal(2, 3, 6).to(device), normal(6).to(device)
    x[0, 0], x[0, 1, 1:], x[1, 1, 2] = baseline, baseline[1:], baseline[2]
    budget = 64 if method == "exact" else 30
    together = shapley(f, x, baseline, method, budget)
    assert not together.values[x == baseline].any()
    for index in itertools.product(range(2), range(3)):
        alone = shapley(f, x[index], baseline, method, budget, batch_size=7)
        torch.testing.assert_close(together[index].values, alone.values, atol=1e-13, rtol=0)
        torch.testing.assert_close(together[index].standard_errors, alone.standard_errors)


def test_a_background_is_the_mean_of_its_baselines():
    f, x, background = network(5), normal(5), normal(7, 5)
    x[0] = background[0, 0]
    x[3] = background[:, 3] = 1
    expected = torch.stack([by_all_orders(f, x, baseline) for baseline in background]).mean(0)
    torch.testing.assert_close(shapley(f, x, background, batch_size=3).values, expected)


@pytest.mark.parametrize("method", GENERAL)
def test_gradients(method):
    def values(x, background, w):
        return shapley(lambda rows: (rows @ w).sin(), x, background, method, 32 if method == "exact" else 20).values

    assert torch.autograd.gradcheck(
        values, [normal(*s).requires_grad_() for s in [(2, 5), (3, 5), (5,)]], fast_mode=True
    )


def test_a_column_at_its_baseline_has_a_gradient():
    x = torch.tensor([0.0, 3.0], requires_grad=True)
    shapley(lambda rows: rows.prod(1), x, torch.zeros(2)).values[0].backward()
    assert x.grad.tolist() == [1.5, 0]


@pytest.mark.parametrize("method", SAMPLED)
def test_seeds_and_generators(method):
    def values(**source):
        return shapley(network(9), *normal(2, 9), method, 60, **source).values

    state, generator = torch.get_rng_state(), torch.Generator().manual_seed(0)
    assert torch.equal(values(seed=1), values(seed=1))
    assert not torch.equal(values(seed=1), values(seed=2))
    first = values(generator=generator)
    assert not torch.equal(first, values(generator=generator))
    assert torch.equal(first, values(generator=generator.manual_seed(0)))
    assert torch.equal(state, torch.get_rng_state())


def test_numpy_frames_and_dtypes():
    frame = pd.DataFrame({"a": [1, 2], "b": [3, 4]})
    result = shapley(lambda rows: np.prod(rows, axis=1, keepdims=True), frame, [0, 0])
    assert result.names == ("a", "b")
    assert isinstance(result.values, np.ndarray)
    assert result.values.tolist() == [[1.5, 1.5], [4, 4]]
    assert shapley(network(3), torch.ones(3), np.zeros(3)).values.dtype == torch.float32
    assert shapley(network(3), torch.ones(0, 3), np.zeros(3)).values.shape == (0, 3)
    with pytest.raises(ValueError, match=r"baseline has \['b', 'a'\]"):
        shapley(np.sum, frame, frame[["b", "a"]])
    with pytest.raises(ValueError, match=r"baseline has \['b', 'a'\]"):
        shapley(np.sum, frame.iloc[0], frame[["b", "a"]].mean())


def test_conversion_to_shap():
    pytest.importorskip("shap")
    x = normal(2, 3).requires_grad_()
    result = shapley(network(3), x, normal(3), names="abc")
    converted = result.to_shap(x)[1]
    assert converted.feature_names == ["a", "b", "c"]
    assert converted.data.tolist() == x[1].tolist()
    assert converted.base_values + converted.values.sum() == pytest.approx(result.prediction[1].item())
    assert result[1].to_shap().base_values == converted.base_values


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "kernel"}, "method must be one of leverage"),
        ({"method": "exact", "budget": 7}, "at least 8 .* use method='leverage'"),
        ({"method": "exact", "x": torch.ones(21), "baseline": torch.zeros(21)}, "at most 20 columns.*leverage"),
        ({"method": "monte_carlo", "budget": 10**12}, "budget times columns must be at most"),
        ({"budget": 10.5}, "budget must be an integer"),
        ({"baseline": torch.zeros(4)}, r"baseline must have the shape \(3,\)"),
        ({"baseline": torch.zeros(0, 3)}, "m >= 1"),
        ({"x": ["a", "b", "c"]}, "x must hold real numbers"),
        ({"names": ["a"]}, "each of the 3 columns"),
        ({"f": lambda rows: rows}, "one number for each row"),
        ({"f": lambda rows: rows.sum(1).log()}, "-inf at the baseline of row 0"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        shapley(**{"f": network(3), "x": torch.ones(3), "baseline": torch.zeros(3)} | change)


def test_the_least_budget_serves_over_a_thousand_columns():
    weights = normal(1100)
    found = shapley(lambda rows: rows @ weights, torch.ones_like(weights), torch.zeros_like(weights), budget=2200)
    torch.testing.assert_close(found.values, weights)
