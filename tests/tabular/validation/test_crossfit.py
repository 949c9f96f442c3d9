"""The held-out figures. experiments/honest_figures.py measures the verdicts of the default search on more tables."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from torch_clr import ConditionalRegressor, FitWarning
from torch_clr.tabular.model import rule_list
from torch_clr.tabular.validation.estimates import conformal_radii, error_estimate, share_estimate


def table(kind, seed, rows=300):
    random = np.random.default_rng(seed)
    x, flag, noise = random.normal(size=(rows, 3)), random.random(rows) < 0.5, random.normal(size=rows)
    targets = {
        "nothing": noise,
        "quieter": x.sum(1) + np.where(flag, 1, 10) * noise,
        "beats_global": np.where(flag, x.sum(1) + 0.3 * noise, 2 * noise),
    }
    return pd.DataFrame(x).assign(flag=flag), targets[kind]


@pytest.mark.parametrize("kind", ["nothing", "quieter", "beats_global"])
def test_verdict_rates(quick_search, kind):
    fits = (ConditionalRegressor(0.35, folds=3).fit(*table(kind, seed)) for seed in range(20))
    assert sum(fit.figures_.verdict == kind for fit in fits) >= 18


def test_the_default_search_finds_nothing_in_noise_and_something_in_a_planted_table(planted_fit):
    assert "Nothing was found" in ConditionalRegressor(0.3, folds=3).fit(*table("nothing", 0, 150)).summary()
    assert "beats the global fit" in planted_fit[0].summary()


def test_an_exact_global_fit_is_no_finding(quick_search):
    frame, _ = table("nothing", 0)
    assert ConditionalRegressor(folds=3).fit(frame, 3 * frame[0] - frame[1]).figures_.verdict == "nothing"


def test_each_row_is_predicted_by_a_search_that_never_saw_it(quick_search, monkeypatch):
    seen, search = [], rule_list.find_segments

    def spy(rows, categorical, settings, weights, *others):
        seen.extend(set(rows.target[weight > 0]) for weight in weights)
        return search(rows, categorical, settings, weights, *others)

    monkeypatch.setattr(rule_list, "find_segments", spy)
    frame, target = table("beats_global", 0, 90)
    held_out = ConditionalRegressor(0.35, folds=3).fit(frame, target).held_out_
    final, *folds = seen
    assert final == set(target)
    unseen = np.array([[value not in fold for value in target] for fold in folds])
    assert (unseen.sum(0) == 1).all()
    np.testing.assert_array_equal(held_out.actual, target)
    for test in unseen:
        alone = ConditionalRegressor(0.35).fit(frame[~test], target[~test])
        np.testing.assert_allclose(held_out.predicted[test], alone.predict(frame[test]))
        np.testing.assert_array_equal(held_out.covered[test], alone.covers(frame[test]))


def test_figures_are_those_of_the_held_out_predictions(planted_fit):
    figures, held_out = planted_fit[0].figures_, planted_fit[0].held_out_
    own, other = (held_out.predicted - held_out.actual) ** 2, (held_out.global_predicted - held_out.actual) ** 2
    found = [figures.error.value, figures.global_error.value, figures.global_error_all.value]
    assert found == pytest.approx(np.sqrt([own[held_out.covered].mean(), other[held_out.covered].mean(), other.mean()]))
    assert figures.coverage.value == pytest.approx(held_out.covered.mean())


def test_prediction_intervals_hold_fresh_rows(quick_search):
    held = []
    for seed in range(8):
        frame, target = table("beats_global", seed, 5000)
        estimator = ConditionalRegressor(0.35, folds=5).fit(frame[:500], target[:500])
        covered, (low, high) = estimator.covers(frame[500:]), estimator.predict_interval(frame[500:]).T
        np.testing.assert_array_equal(np.isnan(low), ~covered)
        held.append(((low <= target[500:]) & (target[500:] <= high))[covered].mean())
    assert 0.87 <= np.mean(held) <= 0.93
    with pytest.raises(ValueError, match="level must be"):
        estimator.predict_interval(frame, level=90)


def test_figures_are_made_on_request_only(quick_search):
    frame, target = table("nothing", 0, 40)
    estimator = ConditionalRegressor().fit(frame, target)
    assert estimator.figures_ is None
    assert "training rows" in estimator.summary()
    with pytest.raises(ValueError, match="folds=5"):
        estimator.predict_interval(frame)
    with pytest.warns(FitWarning, match="No held-out figures"):
        assert ConditionalRegressor(folds=50).fit(frame, target).figures_ is None


def test_the_curve_rises_past_the_planted_coverage(quick_search):
    figures = ConditionalRegressor(0.35, folds=3, curve=[0.75, 0.35]).fit(*table("beats_global", 0)).figures_
    assert [point.mu for point in figures.curve] == [0.35, 0.75, 1.0]
    first, second, last = figures.curve
    assert (first.error, last.error) == (figures.error, figures.global_error_all)
    assert first.error.high < second.error.low


def test_estimates_against_references():
    wilson = binomtest(7, 40).proportion_ci(method="wilson")
    share = share_estimate(np.arange(40) < 7, np.full(40, 3.0))
    assert (share.low, share.high) == pytest.approx(tuple(wilson), rel=1e-3)
    # With n residuals, the radius at level p is the ceil(p (n + 1))-th smallest.
    radii = conformal_radii(-np.arange(1.0, 20), np.ones(19))
    assert (radii[89], radii[90], len(radii)) == (18, 19, 95)
    errors = (error_estimate(sample, np.ones(200)) for sample in np.random.default_rng(0).normal(0, 2, (400, 200)))
    assert 0.92 <= np.mean([error.low <= 2 <= error.high for error in errors]) <= 0.98
