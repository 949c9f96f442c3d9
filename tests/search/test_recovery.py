"""What the real search finds on tables whose answers are known."""

import numpy as np
import pandas as pd
import pytest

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
    first, *others = (clr.ConditionalRegressor(0.4, random_state=seed).fit(x, z).covers(x) for seed in range(4))
    assert np.mean([jaccard(first, other) for other in others]) >= 0.85


@pytest.mark.parametrize("seed", range(3))
def test_a_missing_value_code_among_the_covered_predictors_spoils_nothing(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(400, 3))
    z = np.where(x[:, 0] > 0, 2 * x[:, 1] + 0.1 * rng.normal(size=400), 3 * rng.normal(size=400))
    x[x[:, 0].argsort()[-100], 1] = -999
    fitted = clr.ConditionalRegressor(0.4).fit(x, z)
    assert jaccard(fitted.covers(x), x[:, 0] > 0) > 0.95
    np.testing.assert_allclose(fitted.coef_, [0, 2, 0], atol=0.05)
