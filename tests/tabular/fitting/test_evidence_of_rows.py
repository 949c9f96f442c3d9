"""What a fit makes of equal rows, of weights, of names and of far cells is decided by the table's own rows."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import torch_clr as clr

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")

both_regressors = pytest.mark.parametrize("kind", [clr.SegmentedRegressor, clr.ConditionalRegressor])


def root_mean_square(values):
    return np.sqrt(np.mean(np.square(values)))


def survey(rows=3000):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"school": random.choice(list("abcde"), rows), "town": random.random(rows) < 0.4})
    return frame, random.binomial(6, expit(frame["school"].map("abcde".index) / 2 - 1 + frame["town"] / 2))


@both_regressors
def test_rows_that_are_equal_by_chance_give_the_means_of_their_groups(kind):
    frame, score = survey(20_000)
    means = pd.Series(score).groupby(frame["school"]).transform("mean")
    np.testing.assert_allclose(kind().fit(frame[["school"]], score).predict(frame[["school"]]), means, atol=0.02)


@both_regressors
def test_copies_of_rows_are_no_further_evidence(kind):
    random = np.random.default_rng(0)
    frame, noise = pd.DataFrame(random.normal(size=(60, 5))), random.normal(size=60)
    copied = kind().fit(pd.concat([frame] * 30), np.tile(noise, 30))
    np.testing.assert_allclose(copied.predict(frame), kind().fit(frame, noise).predict(frame), atol=1e-9)


def test_a_label_that_a_category_decides_is_learned():
    frame = survey()[0]
    label = frame["school"] == "b"
    assert clr.SegmentedClassifier().fit(frame, label).score(frame, label) == 1


@pytest.mark.parametrize("kind", [clr.SegmentedRegressor, clr.ConditionalRegressor, clr.SegmentedClassifier])
def test_frequencies_fit_as_the_rows_that_they_count(kind):
    frame, score = survey()
    target = score > 3 if kind is clr.SegmentedClassifier else score
    counted = frame.assign(target=target).value_counts().reset_index()
    short = kind(folds=2).fit(counted[list(frame)], counted["target"], counted["count"])
    long = kind(folds=2).fit(frame, target)
    np.testing.assert_allclose(short.model_.apply(frame)[1], long.model_.apply(frame)[1], atol=1e-9)
    assert vars(short.figures_.error) == pytest.approx(vars(long.figures_.error))


@both_regressors
def test_one_heavy_weight_does_not_erase_the_model(kind):
    random = np.random.default_rng(0)
    x = random.normal(size=(1000, 4))
    signal, weight = x[:, 0] - 2 * x[:, 1], np.where(np.arange(400) == 7, 1000, 1)
    estimator = kind().fit(x[:400], signal[:400] + random.normal(0, 0.3, 400), weight)
    assert root_mean_square(estimator.predict(x[400:]) - signal[400:]) < 0.4


@pytest.mark.parametrize("select", [True, False])
def test_the_equations_of_one_rule_use_categories(select):
    random = np.random.default_rng(0)
    frame = survey(800)[0].assign(x=random.normal(size=800))
    signal = frame["x"] + 7 * frame["school"].map("cadeb".index) - 5 * frame["town"]
    estimator = clr.ConditionalRegressor(select=select).fit(frame[:400], signal[:400] + random.normal(size=400))
    assert root_mean_square(estimator.predict(frame[400:]) - signal[400:]) < 0.5


@both_regressors
def test_a_name_changes_no_prediction(kind):
    random = np.random.default_rng(0)
    x = np.column_stack([random.integers(1, 30, 300), random.integers(1, 13, 300), random.normal(size=300)])
    target = x[:, 0] + 6 * (x[:, 1] == 7) + x[:, 2] + random.normal(size=300)
    named = pd.DataFrame(x, columns=["floor_number", "month", "id"])
    np.testing.assert_array_equal(kind().fit(named, target).predict(named), kind().fit(x, target).predict(x))


@pytest.mark.parametrize("kind", [clr.SegmentedClassifier, clr.ConditionalClassifier])
def test_a_special_code_gets_its_own_risk_and_leaves_the_others_theirs(kind):
    random = np.random.default_rng(0)
    days, is_coded = random.uniform(0, 90, 1500).round(), random.random(1500) < 0.05
    risk = np.where(is_coded, 0.75, expit(2 - days / 15))
    frame = pd.DataFrame({"days": np.where(is_coded, 9999, days), "other": random.normal(size=1500)})
    event = random.random(1500) < risk
    predicted = kind().fit(frame, event).predict_proba(frame)[:, 1]
    assert predicted[is_coded].mean() == pytest.approx(event[is_coded].mean(), abs=0.05)
    assert predicted[~is_coded & (days > 80)].mean() < 0.05


@pytest.mark.parametrize("is_followed", [False, True])
def test_far_cells_count_as_missing_unless_the_target_follows_them(is_followed):
    random = np.random.default_rng(0)
    true = random.uniform(1, 10, 400)
    written = np.where(np.arange(400) < 6, 1000 * true, true)
    target = 2 * (written if is_followed else true) + random.normal(size=400)
    estimator = clr.SegmentedRegressor().fit(pd.DataFrame({"size": written}), target)
    usual, far, missing = estimator.predict(pd.DataFrame({"size": [9, 5000, np.nan]}))
    assert (usual, far) == pytest.approx((18, 10_000 if is_followed else missing), rel=0.02)
    assert any("'size'" in each and "count as missing" in each for each in estimator.notices_) != is_followed


@both_regressors
def test_a_lone_far_target_is_left_out_and_its_row_is_named(kind):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=300)}, index=range(1000, 1300))
    target = (2 * frame["x"] + random.normal(0, 0.3, 300)).mask(frame.index == 1042, 1e6)
    with pytest.warns(clr.FitWarning, match=r"far from all others: row 1042\."):
        estimator = kind().fit(frame, target)
    assert root_mean_square(estimator.predict(frame) - 2 * frame["x"]) < 0.15


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_a_lone_enormous_amount_changes_neither_the_segments_nor_their_slopes(family):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=600), "urban": random.random(600) < 0.5})
    mean = np.exp(2 + np.where(frame["urban"], 0.5, -0.5) * frame["x"])
    target = 1.0 * random.poisson(mean) if family == "poisson" else random.gamma(5, mean / 5)
    target[42] = 1e6
    with pytest.warns(clr.FitWarning, match=r"far from all others: row 42\."):
        estimator = clr.SegmentedRegressor(family=family).fit(frame, target)
    assert root_mean_square(np.log(estimator.predict(frame) / mean)) < 0.1


@pytest.mark.parametrize("per_litre", [1.0, 0.37])
def test_no_slope_rests_on_the_rounding_of_a_twin_column(per_litre):
    """Twelve models of a tank differ in price by chance. The rounding errors of the gallons tell the models apart."""
    random = np.random.default_rng(3)
    model = np.arange(360) % 12
    litres = (41.3 + 2.9 * model) * per_litre
    frame = pd.DataFrame({"litres": litres, "gallons": (litres / 3.785).round(1), "age": random.uniform(0, 9, 360)})
    error = frame["gallons"] - litres / 3.785
    price = 5 * error / error.std() + random.normal(0, 2, 12)[model] - frame["age"] + random.normal(0, 0.3, 360)
    estimator = clr.SegmentedRegressor(1).fit(frame, price)
    moved = estimator.predict(frame.assign(gallons=litres / 3.785)) - estimator.predict(frame)
    assert np.abs(moved).max() < 0.25 * price.std()


def test_the_tree_makes_the_segments_that_only_a_refused_twin_column_could_replace():
    random = np.random.default_rng(3)
    litres = np.array([41.3, 44.2, 47.1, 50.4, 55.9])[np.arange(300) % 5]
    frame = pd.DataFrame({"litres": litres, "gallons": (litres / 3.785).round(1), "age": random.uniform(0, 9, 300)})
    error = frame["gallons"] - litres / 3.785
    price = 5 * error / error.std() - frame["age"] + random.normal(0, 0.3, 300)
    estimator = clr.SegmentedRegressor().fit(frame, price)
    assert root_mean_square(estimator.predict(frame) - price) < 0.5
