"""An evaluation tells rows that have drifted from a model that was always poor."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import torch_clr as clr


def table(seed, shift=0.0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": random.normal(shift, 1, 600), "b": random.normal(size=600)})
    return frame, 3 * frame["a"] + frame["b"] + random.normal(size=600)


MONTH = np.arange(600) // 100


@pytest.fixture(scope="module")
def estimator():
    return clr.SegmentedRegressor(1, folds=3).fit(*table(0))


def test_like_rows_call_for_no_refit(estimator):
    found = estimator.evaluate(*table(1), time=MONTH)
    assert (found.refit_helps, found.has_worsened, found.shifts) == (False, False, ())
    assert "refit" not in found.summary()


def test_drift_calls_for_a_refit_and_is_not_held_against_the_model(estimator, tmp_path):
    frame, target = table(1, shift=1.0)
    target += 5 + MONTH
    found, errors = estimator.evaluate(frame, target, time=MONTH), estimator.predict(frame) - target
    assert found.statement.startswith("The rows have drifted, so refit the model")
    assert "ridge" not in found.summary()
    assert found.refit_error.value < found.error.value / 3 < found.plain_error.value / 2
    assert found.constant_error_all.value == pytest.approx(np.mean((target - table(0)[1].mean()) ** 2) ** 0.5)
    assert [(each.first, each.last, each.rows) for each in found.periods] == [(month, month, 100) for month in range(6)]
    np.testing.assert_allclose([each.bias.value for each in found.periods], errors.groupby(MONTH).mean())
    np.testing.assert_allclose([each.error.value**2 for each in found.periods], (errors**2).groupby(MONTH).mean())
    (shift,) = found.shifts
    assert (shift.column, shift.before, shift.now) == (
        "a",
        *map(pytest.approx, (table(0)[0]["a"].mean(), frame["a"].mean())),
    )
    assert json.loads(json.dumps(pickle.loads(pickle.dumps(found)).to_dict(), allow_nan=False))["refit_helps"]
    bars = clr.tabular.plot_periods(found, ax=Figure().subplots()).patches
    assert [bar.get_height() for bar in bars] == [each.bias.value for each in found.periods]
    clr.tabular.write_report(estimator, tmp_path / "report.html", evaluation=found)
    assert "By period" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_more_noise_is_no_reason_to_refit(estimator):
    frame, target = table(1)
    found = estimator.evaluate(frame, target + np.random.default_rng(9).normal(0, 2, 600))
    assert (found.has_worsened, found.refit_helps) == (True, False)
    with pytest.raises(ValueError, match="pass time"):
        clr.tabular.plot_periods(found)


def test_a_poor_model_is_no_drift():
    found = clr.SegmentedRegressor(1, regress_on=["b"], folds=3).fit(*table(0)).evaluate(*table(1))
    assert (found.has_worsened, found.refit_helps) == (False, False)
    assert "ridge regression on every column has a lower error" in found.statement


def test_few_periods_are_as_few_clusters_as_groups_are(estimator):
    frame, target = table(1)
    target += np.random.default_rng(0).normal(0, 3, 6)[MONTH]
    by_time, by_group = (estimator.evaluate(frame, target, **{name: MONTH}).error for name in ("time", "groups"))
    assert vars(by_time) == pytest.approx(vars(by_group))


def test_a_level_of_two_rows_gets_no_test():
    frame, target = table(0)
    estimator = clr.ConditionalRegressor(condition="b > 0", select=False).fit(
        frame.assign(flag=frame.index % 2 == 0), target
    )
    frame, target = table(1)
    flag = (frame["b"] < 0) & (frame.index % 2 == 0) | (frame["b"] >= frame["b"].nlargest(2).min())
    found = {each.name: each for each in estimator.evaluate(frame.assign(flag=flag), target).coefficients}
    assert np.isnan([found["flag == True"].p_value, found["flag == True"].standard_error]).all()
    assert np.isfinite([found["flag == True"].value, found["a"].p_value]).all()


def test_boosting_is_close_to_the_truth_on_rare_events_and_the_constant_is_shown():
    random = np.random.default_rng(0)
    x = random.normal(size=(1500, 8))
    chance = 1 / (1 + np.exp(3 - x[:, 0]))
    events = random.random(1500) < chance
    estimator = clr.SegmentedClassifier(1, folds=3).fit(x, events)
    least, rate = -2 * np.log(np.where(events, chance, 1 - chance)).mean(), events.mean()
    assert estimator.figures_.boosted_error.value**2 < 1.08 * least
    constant = -2 * (rate * np.log(rate) + (1 - rate) * np.log(1 - rate))
    assert estimator.figures_.constant_error_all.value**2 == pytest.approx(constant, rel=0.01)
    assert "deviance of a constant" in estimator.summary()
