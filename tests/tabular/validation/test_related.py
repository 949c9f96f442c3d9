"""Near copies and panels, which are found without being named."""

import numpy as np
import pandas as pd
import pytest

import torch_clr as clr
from torch_clr.tabular.validation.related import near_copies

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")
ROWS = np.repeat(np.arange(100), 4)


@pytest.mark.parametrize("kind", ["stamp", "two stamps", "batch", "jitter"])
@pytest.mark.parametrize("is_binary", [False, True])
def test_near_copies_are_the_rows_of_one_original(kind, is_binary):
    random = np.random.default_rng(0)
    cells, target = random.normal(size=(100, 5))[ROWS], random.normal(size=100)[ROWS]
    stamps = {
        "stamp": random.random((400, 1)),
        "two stamps": random.random((400, 2)),
        "batch": np.arange(400)[:, None] % 4,
    }
    cells = np.hstack([cells, stamps[kind]]) if kind in stamps else cells + random.normal(0, 0.01, cells.shape)
    labels = near_copies(cells, (target > 0) * 1.0 if is_binary else target)
    assert np.mean((labels[:, None] == labels) != (ROWS[:, None] == ROWS)) < 0.001


def test_independent_rows_surveys_and_replicates_have_no_near_copies():
    random = np.random.default_rng(0)
    smooth, survey = random.normal(size=(2000, 2)), random.integers(4, size=(2000, 4)) * 1.0
    assert near_copies(smooth, smooth.sum(1)) is None
    assert near_copies(survey, survey[:, :3].sum(1)) is None
    assert near_copies(random.normal(size=(100, 5))[ROWS], random.normal(size=400)) is None


def test_stamped_copies_of_noise_give_no_segments_and_an_honest_error():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(100, 5))[ROWS]).assign(loaded=random.random(400))
    with pytest.warns(clr.FitWarning, match="100 independent rows"):
        estimator = clr.SegmentedRegressor(folds=2).fit(frame, random.normal(size=100)[ROWS])
    assert len(estimator.rules_) == 1
    assert min(estimator.figures_.error.value, estimator.figures_.boosted_error.value) > 0.85


def panel(units, first=0):
    """Each unit has a size, and an effect of 3 that no column explains. No name gives the units away."""
    random, unit = np.random.default_rng(first), np.repeat(np.arange(units), 10)
    frame = pd.DataFrame({"c": first + unit, "t": np.tile(np.arange(10), units), "x": random.normal(size=10 * units)})
    frame["size"] = random.normal(size=units)[unit] + random.normal(0, 0.2, len(unit))
    return frame, frame["x"] + random.normal(0, 3, units)[unit] + random.normal(size=len(unit))


def test_a_panel_gets_an_error_and_intervals_for_known_and_for_new_units():
    estimator, (frame, target) = clr.SegmentedRegressor(2, folds=3).fit(*panel(60)), panel(300, first=1000)
    figures = estimator.figures_
    assert figures.units == "c"
    assert figures.error.high < 1.5
    assert figures.new_unit_error.low < 10**0.5 < figures.new_unit_error.high
    assert "error for new units" in estimator.summary()
    assert np.ptp(estimator.predict_interval(panel(60)[0]), axis=1).mean() < 4.5
    low, high = estimator.predict_interval(frame.assign(c=frame["c"] % 60 + 0.5)).T
    assert 0.85 < np.mean((low <= target) & (target <= high)) < 0.98


def test_new_units_are_judged_as_units_whatever_their_numbers():
    estimator, (frame, target) = clr.SegmentedRegressor(1, folds=3).fit(*panel(60)), panel(100, first=100_000)
    low, high = estimator.predict_interval(frame).T
    assert np.mean((low <= target) & (target <= high)) > 0.85
    assert np.median(high - low) < 1.5 * 2 * 1.645 * 10**0.5
    evaluation = estimator.evaluate(frame, target)
    assert evaluation.error == estimator.evaluate(frame, target, groups=frame["c"]).error
    assert evaluation.error_at_training == estimator.figures_.new_unit_error
    assert not evaluation.has_worsened
    assert not evaluation.refit_helps
    assert "c" not in [shift.column for shift in evaluation.shifts]


def test_a_series_gets_the_error_of_folds_by_time_for_later_dates(tmp_path):
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=400)})
    walk = np.random.default_rng(0).normal(size=400).cumsum()
    unaware, told = (
        clr.SegmentedRegressor(1, folds=3).fit(frame[:300], walk[:300], time=time)
        for time in (None, frame["day"][:300])
    )
    figures = unaware.figures_
    assert figures.later_error.value == pytest.approx(told.figures_.error.value, rel=0.1)
    assert figures.later_error.value > 1.3 * figures.error.value
    assert "error for later dates" in unaware.summary()
    unaware.save(tmp_path / "model.json")
    loaded = clr.SegmentedRegressor.load(tmp_path / "model.json")
    assert loaded.evaluate(frame[300:], walk[300:]).error_at_training == figures.later_error


@pytest.mark.parametrize("wander", [1.0, 0.0])
def test_unrelated_series_in_one_table_are_found_if_they_wander(wander):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=150).repeat(4), "city": list("abcd") * 150})
    target = wander * random.normal(size=(150, 4)).cumsum(0) + random.normal(size=(150, 4)) + [0, 5, 10, 15]
    figures = clr.SegmentedRegressor(1, folds=3).fit(frame, target.ravel()).figures_
    assert figures.series == ("day" if wander else None)
    assert not wander or figures.later_error.value > 1.3 * figures.error.value


def test_ordinary_predictors_are_no_panel():
    random = np.random.default_rng(0)
    job, month, years = random.integers(15, size=900), random.integers(12, size=900), random.integers(50, size=900)
    frame = pd.DataFrame({"job": job.astype(str).astype(object) + "j", "month": month, "experience": years})
    target = random.normal(0, 2, 15)[job] + random.normal(0, 2, 12)[month] + 3 * np.sin(years / 4)
    assert clr.SegmentedRegressor(1, folds=2).fit(frame, target + random.normal(size=900)).figures_.units is None


def test_a_series_whose_first_date_has_nearly_all_the_weight_is_fitted_without_later_figures():
    random, day = np.random.default_rng(0), np.arange(200)
    frame = pd.DataFrame({"day": pd.Timestamp("2022-01-01") + pd.to_timedelta(day, "D"), "x": random.normal(size=200)})
    target = frame["x"] + 9 * np.sin(day / 9) + random.normal(size=200)
    estimator = clr.SegmentedRegressor(1, folds=2, regress_on=["x"])
    assert estimator.fit(frame, target).figures_.series == "day"
    assert estimator.fit(frame, target, np.where(day == 0, 5000.5, 1)).figures_.later_error is None
