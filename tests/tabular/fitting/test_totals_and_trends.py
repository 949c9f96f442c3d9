"""New fits keep totals, go on beyond their range, give each level an effect, and predict alike in every form."""

import pickle
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy.special import expit

import torch_clr as clr

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")

FAMILIES = ["normal", "lognormal", "poisson", "gamma", "tweedie", "binary"]
START = pd.Timestamp("2022-01-01")


def root_mean_square(values):
    return np.sqrt(np.mean(np.square(values)))


def policies(family, rows=1500):
    """Return a frame, a target and the keywords of an exposure. The slope of `power` turns where `urban` holds."""
    random = np.random.default_rng(0)
    agent, day, age = random.integers(40, size=rows), random.integers(700, size=rows), random.uniform(20, 80, rows)
    frame = pd.DataFrame({"age": age, "power": random.uniform(-1, 1, rows), "urban": random.random(rows) < 0.5})
    frame = frame.assign(region=random.choice(list("nesw"), rows), agent=[f"agent {each}" for each in agent])
    frame["day"] = START + pd.to_timedelta(day, "D")
    linear = (
        np.maximum(age - 50, 0) / 10 + 0.3 + np.where(frame["urban"], 1, -1) * frame["power"].to_numpy() + day / 500
    )
    linear += random.normal(0, 0.7, 40)[agent] + frame["region"].map("nesw".index).to_numpy() / 2 - 2.5
    frame.loc[::25, "age"] = 9999
    years = pd.Series(random.uniform(0.5, 3, rows), name="exposure")
    mean, noise = np.exp(linear) * years.to_numpy(), random.normal(0, 0.3, rows)
    target = {
        "normal": linear + np.exp(noise),
        "lognormal": np.exp(linear + noise),
        "poisson": random.poisson(2 * mean),
        "gamma": random.gamma(4, mean / 4),
        "tweedie": random.gamma(random.poisson(2 * mean), 1.0),
        "binary": 1.0 * (random.random(rows) < expit(2 * linear)),
    }[family]
    return frame, target, {"exposure": years} if family in ("poisson", "gamma", "tweedie") else {}


@pytest.fixture(
    scope="module", params=[(kind, family) for kind in ("rule", "segments") for family in FAMILIES], ids=str
)
def fitted(request):
    kind, family = request.param
    frame, target, exposure = policies(family)
    weight = np.random.default_rng(1).uniform(0.5, 2, len(frame))
    estimator = clr.ConditionalRegressor(condition="urban") if kind == "rule" else clr.SegmentedRegressor(2)
    return estimator.set_params(family=family).fit(frame, target, weight, **exposure), weight


def test_each_part_keeps_its_weighted_total(fitted):
    estimator, weight = fitted
    frame, target, exposure = policies(estimator.family)
    predicted, part = estimator.predict(frame, **exposure), estimator.segment_of(frame)
    if estimator.family == "lognormal":
        # A median has half of the targets below it.
        np.testing.assert_allclose(pd.Series(target < predicted).groupby(part).mean(), [0.5, 0.5], atol=0.03)
        return
    totals = pd.DataFrame({"predicted": weight * predicted, "observed": weight * target}).groupby(part).sum()
    assert len(totals) == 2
    np.testing.assert_allclose(totals["predicted"], totals["observed"], rtol=1e-4)


def test_every_form_of_a_fit_predicts_the_same_within_and_beyond_the_range(fitted, tmp_path):
    estimator = fitted[0]
    names = set(estimator.predictor_names_)
    assert {"effect(agent)", "beyond(age)", "region == 'w'"} <= names
    assert (estimator.model_.column("age").fences[1] < 9999, estimator.model_.ceiling) == (True, None)
    cells = {
        "age": [45, 20, 5, 110, 190, 400, 9999, -9999, np.nan],
        "power": [0.3, -1.5, 2.5, 7, 1e6, np.nan, -0.2],
        "urban": [True, False],
        "region": ["n", "w", "s", "new", None],
        "agent": ["agent 3", "agent 39", "new", None],
        "day": [*(START + pd.to_timedelta([100, -400, 699, 1200, 4000], "D")), None] * 2 + [START],
    }
    frame = pd.DataFrame({name: [values[row % len(values)] for row in range(200)] for name, values in cells.items()})
    frame["exposure"] = np.linspace(1, 2, 200)
    exposure = {} if estimator.model_.exposure is None else {"exposure": frame["exposure"].to_numpy()}
    expected = estimator.predict(frame, **exposure)

    estimator.save(tmp_path / "model.json")
    for other in (type(estimator).load(tmp_path / "model.json"), pickle.loads(pickle.dumps(estimator))):
        np.testing.assert_array_equal(other.predict(frame, **exposure), expected)
        assert other.summary() == estimator.summary()
    inputs = *estimator.coding_.tensors(frame), *map(torch.tensor, exposure.values())
    served = estimator.to_rule_model()(*inputs[:2], **dict(zip(exposure, inputs[2:], strict=True)))
    np.testing.assert_allclose(served.prediction.detach(), expected, rtol=1e-12)
    if hasattr(estimator, "to_module"):
        np.testing.assert_allclose(estimator.to_module()(*inputs)[0].detach(), expected, rtol=1e-12)
    explanation = estimator.explain(frame)
    explained = explanation.base_value + explanation.values.sum(1) + np.log(exposure.get("exposure", 1))
    np.testing.assert_allclose(explained, served.linear.detach(), atol=1e-9)
    with closing(sqlite3.connect(":memory:")) as database:
        frame.to_sql("policies", database)
        queried = np.ravel(database.execute(f"SELECT {estimator.to_sql().prediction} FROM policies").fetchall())
    np.testing.assert_allclose(queried, expected, rtol=1e-9)


@pytest.mark.parametrize("family", ["normal", "poisson", "binary"])
def test_a_long_table_keeps_shared_slopes_shared_and_keeps_its_totals(family):
    frame, target, exposure = policies(family, 12_000)
    whole = frame.assign(target=target, **exposure)
    estimator = clr.SegmentedRegressor(2, family=family)
    estimator.fit_chunks([whole[:5000], whole[5000:]], "target", sample_rows=2000, **{name: name for name in exposure})
    first, second = (dict(zip(estimator.predictor_names_, rule.coef, strict=True)) for rule in estimator.rules_)
    assert first["day"] == second["day"] == pytest.approx((1 + (family == "binary")) / 500, rel=0.2)
    assert first["power"] * second["power"] < 0
    totals = pd.DataFrame({"predicted": estimator.predict(frame, **exposure), "observed": target})
    totals = totals.groupby(estimator.segment_of(frame)).sum()
    np.testing.assert_allclose(totals["predicted"], totals["observed"], rtol=0.003)


@pytest.mark.parametrize(
    ("family", "column", "stray"), [("poisson", "a", 9999), ("gamma", "a", -9999), ("poisson", "target", 10_000)]
)
def test_one_stray_cell_outside_the_sample_does_not_throw_the_refit_off(family, column, stray):
    random = np.random.default_rng(1)
    frame = pd.DataFrame(random.normal(size=(4000, 2)), columns=["a", "b"])
    mean = np.exp(frame["a"] + frame["b"] / 2)
    whole = frame.assign(target=random.poisson(mean) if family == "poisson" else random.gamma(3, mean / 3))
    whole.loc[5, column] = stray
    estimator = clr.SegmentedRegressor(1, family=family).fit_chunks([whole], "target", sample_rows=300)
    assert any("1 of the rows" in each for each in estimator.notices_)
    frame, target = frame.drop(5), whole["target"].drop(5)
    predicted = estimator.predict(frame)
    assert predicted.sum() == pytest.approx(target.sum(), rel=0.02)
    peer = sm.families.Poisson() if family == "poisson" else sm.families.Gamma(sm.families.links.Log())
    assert peer.deviance(target, predicted) < 1.05 * sm.GLM(target, sm.add_constant(frame), peer).fit().deviance


@pytest.mark.parametrize("family", ["normal", "lognormal"])
def test_one_stray_cell_outside_the_sample_does_not_flatten_a_slope(family):
    random = np.random.default_rng(1)
    a = random.normal(size=4000)
    linear = a + 0.3 * random.normal(size=4000)
    whole = pd.DataFrame({"a": a, "target": linear if family == "normal" else np.exp(linear)})
    whole.loc[5, "a"] = -60
    estimator = clr.SegmentedRegressor(1, family=family, extrapolate=True)
    estimator.fit_chunks([whole], "target", sample_rows=300)
    assert estimator.rules_[0].coef == pytest.approx((np.polyfit(a, linear, 1)[0],), abs=0.005)


@pytest.mark.parametrize("levels", [[3000], [400, 300]], ids=str)
def test_every_level_of_large_categories_gets_a_shrunken_effect(levels):
    random = np.random.default_rng(0)
    codes = random.integers(levels, size=(6 * sum(levels), len(levels)))
    frame = pd.DataFrame(codes).add_prefix("c").map("level {}".format).assign(x=random.normal(size=len(codes)))
    signal = frame["x"] + sum(random.normal(size=count)[own] for count, own in zip(levels, codes.T, strict=True))
    estimator = clr.SegmentedRegressor(1).fit(frame, signal + random.normal(size=len(codes)))
    # With n rows, and with effects that vary as much as the noise, the best estimate errs by 1 / (n + 1) in variance.
    least = sum(np.mean(1 / (np.bincount(own)[own] + 1)) for own in codes.T)
    assert np.mean((estimator.predict(frame) - signal) ** 2) < 1.25 * least
    unseen = frame[:1].assign(x=0.0, **dict.fromkeys(frame.columns[:-1], "new"))
    assert estimator.predict(unseen) == pytest.approx(signal.mean(), abs=0.1)


@pytest.mark.parametrize("kind", [clr.SegmentedRegressor, clr.ConditionalRegressor])
def test_a_fold_does_not_see_its_test_targets_through_a_table_of_effects(kind):
    random = np.random.default_rng(0)
    shop = random.integers(150, size=600)
    frame = pd.DataFrame({"shop": [f"shop {each}" for each in shop], "x": random.normal(size=600)})
    target = 3 * random.normal(size=150)[shop] + frame["x"].to_numpy() + random.normal(size=600)
    is_tested = np.arange(600) % 3 == 0
    folds = [(np.flatnonzero(~is_tested), np.flatnonzero(is_tested))]
    changed = np.where(is_tested, 3 * random.normal(size=600), target)
    one, other = (kind(folds=folds, condition_on=["x"]).fit(frame, each) for each in (target, changed))
    assert "effect(shop)" in one.predictor_names_
    assert 1 < root_mean_square(one.held_out_.predicted - one.held_out_.actual) < 2
    np.testing.assert_allclose(other.held_out_.global_predicted, one.held_out_.global_predicted, atol=1e-9)
    assert root_mean_square(other.held_out_.predicted - one.held_out_.predicted) < 0.3


def test_a_category_has_its_own_effects_in_each_of_many_segments():
    random = np.random.default_rng(0)
    part, shop, x = random.integers(5, size=3000), random.integers(60, size=3000), random.normal(size=3000)
    frame = pd.DataFrame({"part": part, "shop": [f"shop {each}" for each in shop], "x": x})
    signal = np.array([9, -9, 3, -3, 15])[part] * x + random.normal(size=(5, 60))[part, shop]
    estimator = clr.SegmentedRegressor(condition_on=["part"]).fit(frame, signal + random.normal(0, 0.3, 3000))
    assert root_mean_square(estimator.predict(frame) - signal) < 0.15


def test_a_shared_slope_that_the_wide_part_cancels_does_not_go_on_in_the_narrow_part():
    random = np.random.default_rng(0)
    part, x = np.arange(600) % 2 == 0, random.uniform(0, 1, 600)
    x[~part] = random.exponential(3, 300)
    frame = pd.DataFrame({"part": part, "x": x})
    target = 5 * np.minimum(x, np.quantile(x, 0.75)) + 20 * part + random.normal(0, 0.3, 600)
    estimator = clr.ConditionalRegressor(condition="part").fit(frame, target)
    assert estimator.predict(pd.DataFrame({"part": [True], "x": [x.max()]})) < 1.2 * target.max()


def sales(as_dates):
    random = np.random.default_rng(0)
    day, offer = np.arange(400), random.normal(size=400)
    frame = pd.DataFrame({"day": START + pd.to_timedelta(day, "D") if as_dates else day, "offer": offer})
    return frame, 50 + 1.5 * day + 4 * offer + random.normal(size=400)


@pytest.mark.parametrize("kind", [clr.SegmentedRegressor, clr.ConditionalRegressor])
@pytest.mark.parametrize("as_dates", [False, True])
def test_a_trend_goes_on_in_later_rows_and_in_folds_by_time(kind, as_dates):
    frame, target = sales(as_dates)
    estimator = kind(folds=3).fit(frame[:250], target[:250], time=frame["day"][:250])
    assert root_mean_square(estimator.predict(frame[250:]) - target[250:]) < 1.5
    assert estimator.figures_.split == "by time"
    assert root_mean_square(estimator.held_out_.predicted - estimator.held_out_.actual) < 1.5


def test_the_time_of_a_long_table_is_a_predictor_without_end_and_no_condition():
    frame, target = sales(as_dates=False)
    estimator = clr.ConditionalRegressor().fit_chunks([frame[:60].assign(sales=target[:60])], "sales", time="day")
    assert "day" not in estimator.condition_.names
    np.testing.assert_allclose(estimator.predict(frame[-9:]), target[-9:], rtol=0.02)


def test_a_prediction_of_counts_has_no_ceiling():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.dirichlet(np.ones(4), 600)[:, :3], columns=list("abc"))
    counts = random.poisson(np.exp(1 + 3 * frame.sum(axis=1)))
    estimator = clr.SegmentedRegressor(family="poisson").fit(frame, counts)
    assert estimator.predict(frame[:1] * 0 + 0.6) == pytest.approx(np.exp(6.4), rel=0.2)
    assert counts.max() < np.exp(6.4) / 5
