"""Prediction intervals on rows that lack something, which are checked by counting the fresh rows that they hold."""

import numpy as np
import pandas as pd
import pytest

import torch_clr as clr

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")


def held(estimator, frame, target, level=0.9, **exposure):
    low, high = estimator.predict_interval(frame, level, **exposure).T
    return (low <= np.asarray(target)) & (np.asarray(target) <= high)


def width(estimator, frame):
    return np.ptp(estimator.predict_interval(frame), axis=1)


def table(seed, rows=600, shops=40):
    """The columns x and twin go together, and each shop has an effect."""
    random = np.random.default_rng(seed)
    x, shop = random.normal(size=rows), random.integers(shops, size=rows)
    frame = pd.DataFrame({"x": x, "twin": x + random.normal(0, 0.5, rows), "idle": random.normal(size=rows)})
    effects = np.random.default_rng(shops).normal(0, 3, shops)
    return frame.assign(kind=[f"{shops}-{each}" for each in shop]), 5 * (x + frame["twin"]) + effects[
        shop
    ] + random.normal(size=rows)


@pytest.fixture(scope="module")
def estimator():
    return clr.SegmentedRegressor(1, folds=3).fit(*table(0, shops=25))


@pytest.mark.parametrize("blank", [["x"], ["kind"], ["x", "twin"]])
@pytest.mark.parametrize("level", [0.6, 0.9])
def test_an_interval_holds_without_a_cell_and_is_not_needlessly_wide(estimator, blank, level):
    frame, target = table(1, 3000, 25)
    frame = frame.assign(**dict.fromkeys(blank, np.nan))
    assert held(estimator, frame, target, level).mean() == pytest.approx(level, abs=0.06)
    assert estimator.unusual(frame).all()


def test_a_cell_that_no_prediction_reads_is_not_missed(estimator):
    frame = table(1, 50, 25)[0]
    np.testing.assert_array_equal(width(estimator, frame.assign(idle=np.nan)), width(estimator, frame))
    assert estimator.unusual(frame.assign(idle=np.nan)).mean() < 0.1


def test_a_cell_that_is_often_missing_is_measured_where_it_was():
    def rows(seed):
        random = np.random.default_rng(seed)
        area = np.where(random.random(800) < 0.3, np.nan, random.uniform(10, 50, 800))
        return pd.DataFrame({"garage": area}), np.nan_to_num(area) + random.normal(size=800)

    estimator, (frame, target) = clr.SegmentedRegressor(1, folds=3).fit(*rows(0)), rows(1)
    lacks = frame["garage"].isna()
    assert held(estimator, frame, target)[lacks].mean() > 0.85
    assert width(estimator, frame)[lacks].max() < 4.2
    assert not estimator.unusual(frame)[lacks].any()


def test_an_interval_holds_for_new_levels_also_after_saving(estimator, tmp_path):
    frame, target = table(2, 3000, shops=500)
    estimator.save(tmp_path / "model.json")
    loaded = clr.SegmentedRegressor.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict_interval(frame), estimator.predict_interval(frame))
    share = held(loaded, frame, target).mean()
    assert 0.85 < share < 0.98
    found = loaded.evaluate(frame, target)
    assert (found.intervals_held.value, found.unusual.value) == pytest.approx((share, 1))


def test_beyond_the_range_a_curve_widens_the_interval_and_a_line_hardly_does():
    random = np.random.default_rng(0)
    x, later = random.uniform(0, 1, (800, 1)), random.uniform(1, 1.3, (800, 1))
    ratios = []
    for power in (1, 2):
        estimator = clr.SegmentedRegressor(1, folds=3).fit(x, 20 * x[:, 0] ** power + random.normal(size=800))
        assert held(estimator, later, 20 * later[:, 0] ** power + random.normal(size=800)).mean() > 0.85
        ratios.append(width(estimator, later).mean() / width(estimator, x).mean())
    assert ratios[0] < 1.2 < 2 < ratios[1]


def test_a_series_gets_the_intervals_of_folds_by_time_on_later_dates():
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=400)})
    walk = np.random.default_rng(0).normal(size=400).cumsum()
    unaware, told = (
        clr.SegmentedRegressor(1, folds=3).fit(frame[:300], walk[:300], time=time)
        for time in (None, frame["day"][:300])
    )
    assert width(unaware, frame[300:301]) == pytest.approx(width(told, frame[300:301]), rel=0.15)
    assert width(unaware, frame[299:300]) < width(unaware, frame[300:301]) / 1.3


@pytest.mark.parametrize("kind", ["overdispersed", "rare", "gamma"])
def test_intervals_hold_in_each_quarter_of_the_exposures(kind):
    random = np.random.default_rng(0)
    x, exposure = random.normal(size=(8000, 1)), random.lognormal(0, 1.3, 8000)
    rate = np.exp(0.5 * x[:, 0])
    target = {
        "overdispersed": random.poisson(20 * rate * exposure * random.gamma(4, 0.25, 8000)),
        "rare": random.poisson(0.1 * rate * exposure),
        "gamma": random.gamma(3 * exposure, rate / 3) + 1e-12,
    }[kind]
    estimator = clr.SegmentedRegressor(1, family="gamma" if kind == "gamma" else "poisson", folds=2)
    estimator.fit(x[:3000], target[:3000], exposure=exposure[:3000])
    holds = pd.Series(held(estimator, x[3000:], target[3000:], 0.8, exposure=exposure[3000:]))
    np.testing.assert_allclose(holds.groupby(pd.qcut(exposure[3000:], 4, labels=False)).mean(), 0.8, atol=0.06)
    widths = [
        np.ptp(estimator.predict_interval(x, level, exposure=exposure), axis=1) for level in (0.5, 0.8, 0.81, 0.95)
    ]
    assert (np.diff(widths, axis=0) >= 0).all()


@pytest.mark.parametrize("family", ["normal", "gamma"])
def test_an_odd_row_gets_an_interval_on_the_scale_of_the_targets(family):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 300)
    frame = pd.DataFrame({"x": x, "twin": x + random.normal(0, 1e-3, 300)})
    target = 10 + 4 * x + random.normal(0, 0.5, 300)
    estimator = clr.SegmentedRegressor(1, select=False, family=family, folds=2).fit(frame, target)
    odd = pd.DataFrame({"x": [0.9, 0.9], "twin": [-0.9, -0.9]})
    # The rows can't tell which of the twins the target follows.
    assert held(estimator, odd, [10 + 4 * 0.9, 10 - 4 * 0.9]).all()
    assert (width(estimator, odd) < 5 * np.ptp(target)).all()
