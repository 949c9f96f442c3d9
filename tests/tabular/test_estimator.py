import json
import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from torch_clr import ConditionalRegressor, FitWarning, SegmentedRegressor
from torch_clr.datasets import rentals
from torch_clr.tabular import covered_score


@pytest.mark.filterwarnings("ignore::torch_clr.FitWarning", "ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learn_conventions():
    results = check_estimator(ConditionalRegressor(k=1, max_terms=1))
    assert sum(result["status"] == "passed" for result in results) > 40


def test_finds_the_planted_rows_and_their_equation(planted_fit):
    estimator, frame, _, inside = planted_fit
    assert estimator.covers(frame).mean() >= 0.3
    assert inside[estimator.covers(frame)].all()
    slopes = {name: slope for name, slope in zip(estimator.predictor_names_, estimator.coef_, strict=True) if slope}
    assert slopes | {"intercept": estimator.intercept_} == pytest.approx(
        {"size": 2, "depth": -1, "intercept": 3}, abs=0.15
    )
    assert list(estimator.feature_names_in_) == list(frame)


def test_training_figures_are_those_of_the_predictions(planted_fit, by_hand):
    estimator, frame, target, _ = planted_fit
    rule, squares = estimator.rules_[0], (estimator.predict(frame) - target.to_numpy()) ** 2
    parts = [(rule, rule.condition), *zip(rule.terms, rule.condition.terms, strict=True)]
    for fit, condition in parts:
        rows = by_hand(str(condition), frame)
        assert (fit.rows, fit.coverage) == (rows.sum(), pytest.approx(rows.mean()))
        assert fit.error == pytest.approx(np.sqrt(squares[rows].mean()))


def test_outside_the_condition_is_the_rest_or_the_global_fit_or_nan(planted_fit):
    estimator, frame, target, _ = planted_fit
    outside, own = ~estimator.covers(frame), estimator.predict(frame)
    assert own[outside].sum() == pytest.approx(target[outside].sum())
    one_equation = SegmentedRegressor(1).fit(frame, target).predict(frame)
    for name, expected in [("global", one_equation), ("nan", np.nan)]:
        changed = pickle.loads(pickle.dumps(estimator)).set_params(outside=name)
        np.testing.assert_allclose(changed.predict(frame), np.where(outside, expected, own))


def test_columns_are_matched_by_name_at_prediction(planted_fit):
    estimator, frame, _, _ = planted_fit
    shuffled = frame.assign(extra="?").iloc[:, ::-1]
    for table in (shuffled, pl.from_pandas(shuffled), frame[list(estimator.model_.needed)], frame.to_numpy()):
        np.testing.assert_array_equal(estimator.predict(table), estimator.predict(frame))
    assert estimator.predict(frame[:0]).shape == (0,)
    with pytest.raises(ValueError, match=r"'size' is not in the table; did you mean 'Size'\?"):
        estimator.predict(frame.rename(columns={"size": "Size"}))


def test_candidates_can_be_used(planted_fit, by_hand):
    estimator, frame, _, _ = planted_fit
    assert estimator.candidates_[0] == estimator.rules_[0]
    covered = [estimator.with_candidate(index).covers(frame) for index in range(len(estimator.candidates_))]
    overlaps = sorted((one & other).sum() / (one | other).sum() for one, other in combinations(covered, 2))
    # The best pair of literals always stays, even beside a near copy.
    assert overlaps[-2] < 0.9
    assert overlaps[-1] < 1
    for rule, rows in zip(estimator.candidates_, covered, strict=True):
        np.testing.assert_array_equal(rows, by_hand(str(rule.condition), frame))
        assert rule.coverage == pytest.approx(rows.mean())
        assert rule.coverage >= 0.3
    assert estimator.with_candidate(-1).figures_ is None
    assert estimator.figures_ is not None
    with pytest.raises(IndexError, match="candidates, counted from 0, got 10"):
        estimator.with_candidate(10)


def test_caps_and_separate_columns(mixed_table):
    frame, target, _ = mixed_table(120)
    estimator = ConditionalRegressor(0.2, condition_on=["city", "size"], regress_on="depth", k=1, max_terms=2)
    for rule in estimator.fit(frame, target).candidates_:
        assert len(rule.condition.terms) <= 2
        assert all(len(term.literals) <= 1 for term in rule.condition.terms)
        assert {literal.column for term in rule.condition.terms for literal in term.literals} <= {"city", "size"}
    assert {each.column for each in estimator.model_.predictors} == {"depth"}


@pytest.mark.parametrize("regress_on", [None, []])
def test_one_column(regress_on):
    x = np.arange(80)
    estimator = ConditionalRegressor(0.4, regress_on=regress_on)
    estimator.fit(pd.DataFrame({0: x}), np.where(x < 40, 5, 50 * np.cos(x)))
    assert not estimator.covers(x[40:, None]).any()
    assert estimator.predict([[20]]) == pytest.approx(5, abs=1e-3)


def test_too_few_rows_give_the_condition_that_is_always_true(mixed_table):
    frame, target, _ = mixed_table(8)
    with pytest.warns(FitWarning, match="always true"):
        estimator = ConditionalRegressor().fit(frame, target)
    assert str(estimator.condition_) == "always true"
    assert estimator.covers(frame).all()
    assert estimator.predict(frame).mean() == pytest.approx(target.mean())


def test_collinear_columns_and_a_constant_target(mixed_table):
    frame = mixed_table(60)[0].assign(twice=lambda table: 2 * table["size"])
    estimator = ConditionalRegressor(folds=2).fit(frame, np.full(60, 0.1))
    np.testing.assert_allclose(estimator.predict(frame), 0.1)
    assert "Nothing was found" in estimator.summary()
    json.dumps(estimator.to_dict(), allow_nan=False)


def test_several_segments():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=300), "kind": np.repeat(list("abc"), 100)})
    target = np.repeat([2, -3, 0], 100) * frame["x"] + np.repeat([0.05, 0.2, 4], 100) * random.normal(size=300)
    estimator = ConditionalRegressor(0.3, n_segments=2, folds=4).fit(frame, target)
    np.testing.assert_array_equal(estimator.segment_of(frame), np.repeat([0, 1, -1], 100))
    np.testing.assert_allclose([rule.coef[0] for rule in estimator.rules_], [2, -3], atol=0.1)
    widths = np.diff(estimator.predict_interval(frame))[[0, 100], 0]
    np.testing.assert_allclose(widths, 2 * 1.645 * np.array([0.05, 0.2]), rtol=0.25)
    with pytest.warns(FitWarning, match="Found 3 of the 4 segments"):
        ConditionalRegressor(0.3, n_segments=4).fit(frame, target)


def test_a_sampled_search_finds_the_planted_condition():
    flats = rentals(rows=5000)
    estimator = ConditionalRegressor(0.4).fit_chunks([flats[:3000], flats[3000:]], "rent", sample_rows=1000)
    planted = ((flats["age"] > 40) & ~flats["lift"]) | (flats["district"] == "campus")
    np.testing.assert_array_equal(estimator.covers(flats), planted)


def test_pipeline_and_grid_search(mixed_table):
    frame, target, _ = mixed_table()
    numbers = frame[["size", "depth"]]
    pipeline = make_pipeline(StandardScaler(), ConditionalRegressor(0.4))
    assert np.isfinite(cross_val_score(pipeline, numbers, target, cv=2)).all()
    grid = {"conditionalregressor__condition_on": [[1], [0]]}
    search = GridSearchCV(pipeline, grid, scoring=covered_score, cv=2).fit(numbers, numbers["size"].abs().clip(5) ** 2)
    assert search.best_params_ == {"conditionalregressor__condition_on": [0]}


def test_the_score_charges_for_coverage_that_falls_short(planted_fit):
    estimator, frame, target, _ = planted_fit
    covered, loss = estimator.covers(frame), (estimator.predict(frame) - target) ** 2
    assert covered_score(estimator, frame, target) == pytest.approx(-loss[covered].mean())
    assert covered_score(estimator, frame, target, mu=1) == pytest.approx(-loss.mean())
    assert covered_score(estimator, frame[~covered], target[~covered]) == pytest.approx(-loss[~covered].mean())


def test_notebook_display_shows_the_rule_as_text(awkward_fit):
    estimator, _ = awkward_fit
    page = estimator._repr_mimebundle_()["text/html"]
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert "Where" in page
    assert "Where" not in clone(estimator)._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mu": 0}, r"mu must be in \(0, 1\], got 0"),
        ({"k": 1.5}, "k must be an integer"),
        ({"folds": 1}, "folds must be an integer of at least 2"),
        ({"curve": True}, "needs folds"),
        ({"curve": iter([0.3]), "folds": 2}, "a list of coverages"),
        ({"curve": [2], "folds": 2}, "curve must be in"),
        ({"outside": "zero"}, "outside must be 'global' or 'rest' or 'nan', got 'zero'"),
        ({"solver": "scs"}, "solver must be"),
        ({"regress_on": ["dept"]}, r"regress_on: column 'dept' is not in the table; did you mean 'depth'\?"),
        ({"condition_on": ["zzz"]}, "the columns are 'size', 'depth'"),
    ],
)
def test_bad_arguments(mixed_table, arguments, message):
    estimator = ConditionalRegressor(**arguments)
    with pytest.raises(ValueError, match=message):
        estimator.fit(*mixed_table(30)[:2])
    with pytest.raises(NotFittedError):
        estimator.summary()
