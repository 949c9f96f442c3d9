"""The held-out figures. experiments/honest_figures.py measures them on more tables."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from experiments.honest_figures import KINDS, Config, run_trial
from torch_clr import ConditionalRegressor, FitWarning, Split
from torch_clr.tabular.fitting.find_conditions import ConditionFinder
from torch_clr.tabular.validation.estimates import conformal_quantiles, error_estimate, share_estimate

SMALL = Config(tables=1, rows=400, fresh_rows=3000, mu=0.3, folds=3, confirm=0.25, level=0.9, seed=0)


def table(kind, seed, rows=300):
    random = np.random.default_rng(seed)
    x, flag, noise = random.normal(size=(rows, 3)), random.random(rows) < 0.5, random.normal(size=rows)
    targets = {
        "nothing": noise,
        "quieter": x.sum(1) + np.where(flag, 1, 10) * noise,
        "beats_global": np.where(flag, x.sum(1) + 0.3 * noise, 2 * noise),
    }
    return pd.DataFrame(x).assign(flag=flag), targets[kind]


def test_an_exact_global_fit_is_no_finding():
    frame, _ = table("nothing", 0)
    assert ConditionalRegressor(folds=3).fit(frame, 3 * frame[0] - frame[1]).figures_.verdict == "nothing"


def test_each_row_is_predicted_by_a_search_that_never_saw_it(monkeypatch):
    seen, search = [], ConditionFinder.first_rules

    def spy(finder, rows, weights, *others):
        seen.extend(set(rows.target[weight > 0]) for weight in weights)
        return search(finder, rows, weights, *others)

    monkeypatch.setattr(ConditionFinder, "first_rules", spy)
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
    # The coverage is the final rule's, even where the folds found wider or narrower ones.
    assert figures.coverage.value == pytest.approx(planted_fit[0].rules_[0].coverage, abs=0.02)


def test_the_intervals_hold_the_final_rule_on_fresh_rows():
    trials = [run_trial(kind, 1, SMALL) for kind in KINDS[:3]]
    assert [trial.verdict for trial in trials] == ["nothing", "beats_global", "quieter"]
    assert sum(int(trial.coverage_held) + int(trial.error_held) for trial in trials) >= 5
    assert 0.86 <= np.mean([trial.rows_held for trial in trials]) <= 0.95


def test_prediction_intervals_are_for_covered_rows(planted_fit):
    estimator, frame = planted_fit[:2]
    np.testing.assert_array_equal(np.isnan(estimator.predict_interval(frame)[:, 0]), ~estimator.covers(frame))
    with pytest.raises(ValueError, match="level must be"):
        estimator.predict_interval(frame, level=90)


def test_the_figures_hold_for_the_final_rule_where_the_folds_find_wider_ones(replace_search):
    def search(cells, categorical, predictors, target, weight, **_):
        return [((Split(0, "<=", 0.34 if len(target) == 600 else 0.5),),)]

    replace_search(search)
    x = np.linspace(0, 1, 600)[:, None]
    target = np.where(x[:, 0] <= 0.35, 1, 3) * np.random.default_rng(0).normal(size=600)
    figures = ConditionalRegressor(0.3, regress_on=[], folds=5).fit(x, target).figures_
    assert figures.coverage.value == pytest.approx(0.34, abs=0.01)
    assert figures.coverage.high < 0.42
    assert figures.error.low < 1 < figures.error.high


def test_terms_that_the_search_chose_get_no_held_out_error(planted_fit):
    figures = planted_fit[0].figures_
    assert np.isnan(figures.rules[0].term_errors).all()
    assert figures.coefficients == ()


def test_all_searches_of_a_fit_are_one_batch(monkeypatch):
    sizes, search = [], ConditionFinder.first_rules
    monkeypatch.setattr(ConditionFinder, "first_rules", lambda *given: sizes.append(len(given[2])) or search(*given))
    ConditionalRegressor(0.35, folds=3, curve=[0.6], resamples=4).fit(*table("beats_global", 0, 90))
    assert sizes == [1 + 3 + 3 + 4]


def test_figures_are_made_on_request_only(quick_search):
    frame, target = table("nothing", 0, 40)
    estimator = ConditionalRegressor().fit(frame, target)
    assert estimator.figures_ is None
    assert "training rows" in estimator.summary()
    with pytest.raises(ValueError, match="folds=5"):
        estimator.predict_interval(frame)
    with pytest.warns(FitWarning, match="No held-out figures"):
        assert ConditionalRegressor(folds=50).fit(frame, target).figures_ is None


def test_the_curve_rises_past_the_planted_coverage():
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
    radii = conformal_quantiles(-np.arange(1.0, 20), np.ones(19))
    assert (radii[89], radii[90], len(radii)) == (18, 19, 95)
    errors = (error_estimate(sample, np.ones(200)) for sample in np.random.default_rng(0).normal(0, 2, (400, 200)))
    assert 0.92 <= np.mean([error.low <= 2 <= error.high for error in errors]) <= 0.98
