"""What the real search finds on tables whose answers are known."""

import numpy as np
import pandas as pd
import pytest
import torch

import torch_clr as clr
from experiments import regimes
from tests.search.tables import jaccard


def test_three_regimes_come_back_whole_with_no_needless_literal():
    frame, target, planted = regimes.three_regimes(2000, np.random.default_rng(0))
    fitted = clr.ConditionalRegressor(0.12, n_segments=3).fit(frame, target)
    assert min(regimes.matches(fitted.segment_of(frame), planted)) >= 0.97
    assert sum(len(term.literals) for rule in fitted.rules_ for term in rule.condition.terms) <= 7


def test_a_set_of_many_shops_is_found_saved_explained_and_printed(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=3000), "shop": [f"s{n}" for n in np.arange(3000) % 300]})
    chosen = frame["shop"].isin([f"s{n}" for n in rng.permutation(300)[:90]]).to_numpy()
    slope = np.where(chosen, 2, np.tile(rng.normal(-3, 2, 300), 10))
    target = slope * frame["a"] + 3 * ~chosen + 0.1 * rng.normal(size=3000)
    clr.ConditionalRegressor(0.2).fit(frame, target).save(tmp_path / "model.json")
    fitted = clr.ConditionalRegressor.load(tmp_path / "model.json")
    assert np.array_equal(fitted.covers(frame), chosen)
    assert np.array_equal(frame["shop"].isin(eval(str(fitted.condition_).removeprefix("shop in "))), chosen)
    explained = fitted.explain(frame[:50])
    np.testing.assert_allclose(explained.values.sum(1) + explained.base_value, fitted.predict(frame[:50]), atol=1e-9)
    assert not fitted.covers(frame.assign(shop="new")).any()


@pytest.mark.parametrize("levels", [12, 60, 300])
def test_noise_with_many_levels_does_not_win(levels):
    rng = np.random.default_rng(levels)
    frame = pd.DataFrame({"a": rng.normal(size=900), "code": rng.integers(levels, size=900)}).astype(
        {"code": "category"}
    )
    fitted = clr.ConditionalRegressor(0.4).fit(frame, np.exp(0.4 * frame["a"]) * rng.normal(size=900))
    assert "in {" not in str(fitted.condition_)
    assert jaccard(fitted.covers(frame), frame["a"] < frame["a"].quantile(0.4)) > 0.7


def test_another_seed_gives_nearly_the_same_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 5))
    z = x.sum(1) + np.exp(0.5 * x[:, :3].sum(1)) * rng.normal(size=600)
    first, *others = (
        clr.ConditionalRegressor(0.4, select=False, random_state=seed).fit(x, z).covers(x) for seed in range(4)
    )
    assert np.mean([jaccard(first, other) for other in others]) >= 0.85


@pytest.mark.parametrize("seed", range(3))
def test_a_missing_value_code_among_the_covered_predictors_spoils_nothing(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(400, 3))
    z = np.where(x[:, 0] > 0, 2 * x[:, 1] + 0.1 * rng.normal(size=400), 3 * rng.normal(size=400))
    x[x[:, 0].argsort()[-100], 1] = -999
    fitted = clr.ConditionalRegressor(0.4).fit(x, z)
    assert jaccard(fitted.covers(x), x[:, 0] > 0) > 0.95
    slopes = dict(zip(fitted.predictor_names_, fitted.coef_, strict=True))
    assert slopes == pytest.approx(dict.fromkeys(slopes, 0) | {"x1": 2}, abs=0.05)


def half_planes(rows, slope, kink=False):
    """Six tables of `rows` training and 3,000 new rows. The noise is 0.1 on one side of a line, and 3 on the other.

    With `kink`, the other side has as little noise, and an equation that meets the first at the line.
    """
    generator = torch.Generator().manual_seed(1)
    x, noise = torch.randn(6, rows + 3000, 4, generator=generator).double().split([3, 1], -1)
    side, line = x[..., 0] + slope * x[..., 1], 2 * x[..., 2] + 0.1 * noise[..., 0]
    z = torch.where(side > 0, line, line - 5 * side if kink else 3 * noise[..., 0])
    y = torch.cat([x, torch.ones_like(noise)], -1)
    result = clr.ConditionalLinearRegression(0.25, columns=clr.Columns(3))(x[:, :rows], y[:, :rows], z[:, :rows])
    covered, squares = result.covers(x)[:, 0, rows:], ((y * result.weights[:, :1]).sum(-1) - z)[:, rows:].square()
    return (squares * covered).sum(-1) / covered.sum(-1) / 0.01, covered.double().mean(-1)


@pytest.mark.parametrize(("rows", "slope", "kink"), [(1500, 0.05, False), (500, 0.4, False), (500, 0.4, True)])
def test_no_new_rows_leak_in_across_a_slanted_edge(rows, slope, kink):
    """A rule that widened to the whole regime would have 2 to 50 times the noise."""
    errors, coverage = half_planes(rows, slope, kink)
    assert (errors < 1.5).sum() >= 5
    assert coverage.mean() > 0.24


def test_a_regime_with_a_straight_edge_comes_back_whole():
    assert (half_planes(500, 0)[1] > 0.47).all()


@pytest.mark.parametrize("objective", ["gain", "error"])
@pytest.mark.parametrize("family", ["binary", "poisson", "gamma"])
def test_a_segment_of_a_generalised_linear_model_is_found(family, objective):
    """Inside, the slope differs for "gain", and the noise is lower for "error". The exposure depends on a column."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 4))
    inside = (x[:, 0] > 0) & (x[:, 1] <= 0.5)
    exposure = None if family == "binary" else np.where(x[:, 3] > 0, 80.0, 20.0)
    linear = np.where(inside, -1, 1) * x[:, 2] if objective == "gain" else x[:, 2] + ~inside * 2 * rng.normal(size=1500)
    if family == "binary":
        z = rng.logistic(size=1500) < linear * (2 if objective == "gain" else np.where(inside, 10, 0.3))
    else:
        mean = np.exp(linear) * exposure
        z = rng.poisson(mean) if family == "poisson" else rng.gamma(10, mean / 10)
    search = clr.ColumnSearch(clr.Columns(4), objective=objective, max_candidates=1)
    model = clr.ConditionalLinearRegression(0.2 if objective == "gain" else 0.33, search=search, family=family)
    x, y, z = (torch.tensor(each).double() for each in (x, np.column_stack([x[:, 2], np.ones(1500)]), z))
    best = model(x, y, z, exposure=None if exposure is None else torch.tensor(exposure)).best
    assert jaccard(best.condition(x).numpy(), inside) > 0.8
