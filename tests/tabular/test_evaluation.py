"""A fitted rule on new rows, and on rows that were kept back."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.stats import t as student
from statsmodels.stats.multitest import multipletests

from experiments.honest_figures import KINDS, Config, run_trial
from torch_clr import ConditionalRegressor


@pytest.fixture(scope="module")
def estimator(usual_table):
    return ConditionalRegressor(condition="a > 0 or d > 1.5", select=False, folds=3).fit(*usual_table())


def test_the_figures_are_those_of_the_predictions(estimator, usual_table, tmp_path):
    frame, target = usual_table(seed=1)
    estimator.save(tmp_path / "model.json")
    found = ConditionalRegressor.load(tmp_path / "model.json").evaluate(frame, target, level=0.8, within=0.5)
    covered, errors = estimator.covers(frame), (estimator.predict(frame) - target).to_numpy()
    overall = frame @ estimator.global_fit_.coef + estimator.global_fit_.intercept - target
    low, high = estimator.predict_interval(frame, 0.8).T
    for estimate, expected in [
        (found.coverage, covered.mean()),
        (found.error, np.mean(errors[covered] ** 2) ** 0.5),
        (found.global_error, np.mean(overall[covered] ** 2) ** 0.5),
        (found.intervals_held, ((low <= target) & (target <= high))[covered].mean()),
        (found.share_within, (np.abs(errors[covered]) <= 0.5).mean()),
        (found.unusual, estimator.unusual(frame)[covered].mean()),
    ]:
        assert estimate.low <= estimate.value == pytest.approx(expected)
    terms = [np.mean(errors[rows] ** 2) ** 0.5 for rows in (frame["a"] > 0, frame["d"] > 1.5)]
    assert found.rules[0].term_errors == pytest.approx(terms)
    assert found.verdict == json.loads(json.dumps(found.to_dict(), allow_nan=False))["verdict"] == "beats_global"
    assert "400 new rows" in found.summary()


@pytest.mark.parametrize("clustered", [False, True])
def test_coefficients_and_their_tests_match_statsmodels(estimator, usual_table, clustered):
    frame, target = usual_table(seed=2)
    weight, groups = np.random.default_rng(0).uniform(1, 3, 400), np.arange(400) % 30 if clustered else None
    table = pd.DataFrame(estimator.evaluate(frame, target, weight, groups=groups).coefficients)
    covered, design = estimator.covers(frame), sm.add_constant(frame).to_numpy()

    def peer(design, rows):
        how = {"cov_type": "cluster", "cov_kwds": {"groups": groups[rows]}} if clustered else {"cov_type": "HC3"}
        return sm.WLS(target[rows].to_numpy(), design[rows], weight[rows]).fit(use_t=True, **how)

    inside, outside = peer(design, covered), peer(design, ~covered)
    expected = np.column_stack([inside.params, inside.bse, inside.conf_int(), outside.params, outside.bse])
    np.testing.assert_allclose(table.iloc[:, 1:7], expected, rtol=1e-7)
    both = peer(np.column_stack([design, design * covered[:, None]]), np.ones(400, bool))
    np.testing.assert_allclose(table["p_value"], both.pvalues[5:], atol=0.01)
    assert table["name"][table["differs"]].tolist() == ["b"]


def test_with_few_groups_a_difference_must_survive_leaving_each_one_out(estimator, usual_table, monkeypatch):
    # statsmodels collects garbage in each call of Holm's method, which would take most of the time.
    monkeypatch.setattr("gc.collect", lambda: 0)
    groups, overruled = np.arange(400) * 6 // 400, 0
    for seed in range(12):
        frame, target = usual_table(seed=seed)
        frame["c"] *= np.where(groups == 0, 8, 1)
        covered, design = estimator.covers(frame), sm.add_constant(frame).to_numpy()
        target += frame["c"] * covered * (groups == 0)
        kept = [groups != each for each in range(-1, 6)]
        fits = [
            [np.linalg.lstsq(design[rows & side], target[rows & side])[0] for rows in kept]
            for side in (covered, ~covered)
        ]
        gap, *without = np.subtract(*fits)[:, 1:]
        jackknife = 2 * student.sf(np.abs(gap) / np.linalg.norm(without - gap, axis=0), 5)
        table = pd.DataFrame(estimator.evaluate(frame, target, groups=groups).coefficients)[1:]
        assert (
            table["differs"].tolist()
            == multipletests(np.maximum(table["p_value"], jackknife), method="holm")[0].tolist()
        )
        overruled += (multipletests(table["p_value"], method="holm")[0] & ~table["differs"]).sum()
    assert overruled


@pytest.mark.parametrize("confirm", [None, 0.25])
def test_the_training_table_is_not_passed_off_as_new_rows(usual_table, confirm):
    estimator = ConditionalRegressor(condition="a > 0", confirm=confirm).fit(*usual_table())
    seen, new = (estimator.evaluate(*usual_table(seed=seed)).summary() for seed in (0, 1))
    assert seen.startswith("Warning: these are the rows that the model was fitted on")
    assert ("400 training rows" in seen, "400 new rows" in new, "Warning" in new) == (True, True, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"level": 90}, "level must be"), ({"within": -1}, "within must be"), ({"groups": "d"}, r"groups=table\['d'\]")],
)
def test_bad_arguments(usual_table, arguments, message):
    with pytest.raises(ValueError, match=message):
        ConditionalRegressor(condition="a > 0").fit(*usual_table()).evaluate(*usual_table(), **arguments)


def test_a_coefficient_that_the_rows_cannot_tell_is_unknown(estimator, usual_table):
    frame, target = usual_table(seed=3)
    found = estimator.evaluate(frame.assign(c=2 * frame["d"]), target)
    assert pd.DataFrame(found.coefficients)["standard_error"].isna().tolist() == [False, False, False, True, True]
    assert "2 could not be compared" in " ".join(found.summary().split())


@pytest.mark.parametrize("rows", [[0], [0, 1, 2]])
@pytest.mark.parametrize("a", [-1.0, 1.0])
def test_a_few_rows_or_none_covered_give_no_finding(estimator, usual_table, rows, a):
    frame, target = usual_table()
    found = estimator.evaluate(frame.iloc[rows].assign(a=a, d=0.0), target[rows])
    assert (found.coverage.value, found.verdict) == (a > 0, "nothing")
    assert "too few" in found.summary()
    json.dumps(found.to_dict(), allow_nan=False)


def test_confirm_evaluates_the_final_rule_on_rows_that_it_never_saw(usual_table):
    frame, target = usual_table()
    estimator = ConditionalRegressor(0.4, select=False, confirm=0.25).fit(frame, target)
    kept = np.isin(np.arange(400), estimator.held_out_.row)
    assert (kept.sum(), estimator.model_.rows) == (100, 300)
    alone = ConditionalRegressor(condition=estimator.condition_, select=False).fit(frame[~kept], target[~kept])
    np.testing.assert_allclose(estimator.coef_, alone.coef_, atol=1e-6)
    found, figures = estimator.evaluate(frame[kept], target[kept]), estimator.figures_
    assert (figures.error.value, figures.error.low) == pytest.approx((found.error.value, found.error.low))
    assert vars(figures.coefficients[2]) == pytest.approx(vars(found.coefficients[2]))
    assert "100 rows kept back" in estimator.summary()


def test_with_confirm_the_intervals_of_the_slopes_hold():
    config = Config(tables=1, rows=600, fresh_rows=5000, mu=0.3, folds=2, confirm=0.3, level=0.9, seed=0, select=False)
    held = [each for kind in KINDS[:3] for each in run_trial(kind, 0, config, confirm=True).slopes_held]
    assert sum(held) >= 13
