import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import torch_clr as clr
from torch_clr.equations import Huber, LeastSquares, Select, Sparse

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")
GRADES = ["unseen low", "poor", "fair", "unseen middle", "good", "best", "unseen high"]
GRID = np.concatenate([[-1e9, -300], np.linspace(-30, 40, 141), [300, 999, 1e9]])


def table(rows=500, seed=0):
    """The target rises, falls and rises in `size`, and dips at one grade. It falls throughout in the east."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": random.uniform(0, 10, rows),
            "load": random.normal(size=rows),
            "idle": random.normal(size=rows),
            "region": random.choice(["east", "west"], rows),
            "shop": random.choice(list("abcde"), rows),
            "grade": pd.Categorical(random.choice(["poor", "fair", "good", "best"], rows), GRADES, ordered=True),
        }
    )
    size, is_east = frame["size"], frame["region"] == "east"
    signal = np.where(is_east, 2 * frame["load"] - 0.1 * size, 0.4 * size + np.sin(size) - frame["load"])
    signal = signal + frame["grade"].map({"poor": 0, "fair": 1.5, "good": 0.5, "best": 2}).astype(float)
    return frame, signal + 0.3 * random.normal(size=rows)


def curves(estimator, frame, name, values):
    """The predictions of 40 rows, with the column set to each value in turn: (values, rows)."""
    grid = pd.concat([frame[:40].assign(**{name: value}) for value in values], ignore_index=True)
    predict = getattr(estimator, "decision_function", estimator.predict)
    return predict(grid).reshape(len(values), -1)


def assert_rises(values):
    assert np.isfinite(values).all()
    assert (np.diff(values, axis=0) >= 0).all()


def target_for(estimator, signal):
    family, random = getattr(estimator, "family", "binary"), np.random.default_rng(1)
    if family == "poisson":
        return random.poisson(np.exp(signal / 3))
    return signal > 2 if family == "binary" else np.exp(signal / 3) if family else signal


@pytest.mark.parametrize(
    "estimator",
    [
        clr.SegmentedRegressor(),
        clr.SegmentedRegressor(select=False),
        clr.SegmentedRegressor(extrapolate=True),
        clr.SegmentedRegressor(max_predictors=4),
        clr.SegmentedRegressor(fitter=Select()),
        clr.SegmentedRegressor(family="poisson"),
        clr.SegmentedRegressor(family="gamma"),
        clr.SegmentedRegressor(family="lognormal"),
        clr.SegmentedClassifier(),
        clr.ConditionalRegressor(0.4),
        clr.ConditionalClassifier(0.4, outside="global"),
    ],
    ids=repr,
)
def test_no_row_moves_the_wrong_way_in_a_number_or_an_ordered_category(estimator):
    frame, signal = table()
    estimator = clone(estimator).set_params(monotonic_cst={"size": 1, "grade": 1})
    estimator.fit(frame, target_for(estimator, signal))
    for each in [
        estimator,
        *(estimator.with_candidate(at) for at in range(len(getattr(estimator, "candidates_", ())))),
    ]:
        assert_rises(curves(each, frame, "size", GRID))
        assert_rises(curves(each, frame, "grade", GRADES))
    assert np.ptp(curves(estimator, frame, "size", [0, 10]), axis=0).max() > 0.5
    assert np.ptp(curves(estimator, frame, "grade", GRADES), axis=0).max() > 0.2


def test_the_free_model_breaks_the_constraint_and_a_negative_sign_mirrors_a_positive_one():
    frame, signal = table()
    assert np.diff(curves(clr.SegmentedRegressor().fit(frame, signal), frame, "size", GRID), axis=0).min() < -0.01
    rising = clr.SegmentedRegressor(1, monotonic_cst={"size": 1}).fit(frame, signal)
    falling = clr.SegmentedRegressor(1, monotonic_cst=[-1, 0, 0, 0, 0, 0]).fit(frame, -signal)
    np.testing.assert_allclose(falling.predict(frame), -rising.predict(frame), atol=1e-6)


def test_the_curve_is_close_to_the_isotonic_regression():
    from sklearn.isotonic import IsotonicRegression

    size = np.random.default_rng(0).uniform(0, 10, 2000)
    target = 0.4 * size + np.sin(size)
    fitted = clr.SegmentedRegressor(monotonic_cst=[1]).fit(size[:, None], target).predict(size[:, None])
    least = np.mean((IsotonicRegression().fit_transform(size, target) - target) ** 2)
    assert least <= np.mean((fitted - target) ** 2) <= least + 0.005 * target.var()


def test_far_cells_dates_and_chunks_keep_the_constraint():
    frame, signal = table(1500)
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta((30 * frame["size"]).round(), "D")
    frame.loc[:5, "load"], frame.loc[6:20, "load"] = 999, np.nan
    whole = frame.drop(columns="size").assign(target=signal)
    estimator = clr.SegmentedRegressor(monotonic_cst={"day": 1, "load": 1, "grade": 1})
    estimator.fit_chunks([whole[:700], whole[700:]], "target", sample_rows=400)
    assert_rises(curves(estimator, frame, "load", GRID))
    assert_rises(curves(estimator, frame, "day", pd.date_range("2018-01-01", "2023-01-01", 200)))
    assert_rises(curves(estimator, frame, "grade", GRADES))


@pytest.mark.parametrize(
    "estimator",
    [
        clr.SegmentedRegressor(),
        clr.SegmentedRegressor(max_predictors=6),
        clr.SegmentedRegressor(fitter=Huber()),
        clr.SegmentedClassifier(),
        clr.ConditionalRegressor(0.4),
    ],
    ids=repr,
)
def test_required_columns_are_in_every_equation(estimator):
    frame, signal = table()
    estimator = clone(estimator).set_params(require=["idle", "shop"]).fit(frame, target_for(estimator, signal))
    for rule in (*estimator.rules_, estimator.global_fit_, estimator.model_.fallback):
        used = {each.column for each, slope in zip(estimator.model_.predictors, rule.coef, strict=True) if slope}
        assert {"idle", "shop"} <= used


@pytest.mark.parametrize("arguments", [{}, {"max_predictors": 5}, {"fitter": LeastSquares()}])
def test_a_required_column_that_decides_the_segments_is_still_in_their_equations(arguments):
    frame, signal = table()
    estimator = clr.SegmentedRegressor(2, require=["region"], **arguments).fit(frame, signal)
    own = [each.column == "region" for each in estimator.model_.predictors]
    assert estimator.rules_[0].condition.names == {"region"}
    assert all(rule.slopes[own].any() for rule in estimator.rules_)
    np.testing.assert_allclose((signal - estimator.predict(frame)).groupby(frame["region"]).mean(), 0, atol=1e-9)


def test_a_required_column_is_hardly_shrunk_and_would_otherwise_be_dropped():
    frame, _ = table()
    frame, target = frame[["load", "idle"]], frame["load"] + np.random.default_rng(1).normal(size=len(frame))
    assert "idle" not in clr.SegmentedRegressor(1).fit(frame, target).predictor_names_
    estimator = clr.SegmentedRegressor(1, require="idle").fit(frame, target)
    expected = np.linalg.lstsq(frame.assign(one=1), target)[0][1]
    assert estimator.rules_[0].coef[list(estimator.predictor_names_).index("idle")] == pytest.approx(expected, rel=0.3)


def test_a_required_column_that_its_direction_holds_at_zero_gets_a_notice():
    frame, _ = table()
    estimator = clr.SegmentedRegressor(1, require=["load"], monotonic_cst={"load": 1}).fit(frame, -frame["load"] + 1)
    assert any("'load'" in each and "wrong way" in each for each in estimator.notices_)


@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_a_direction_that_the_target_goes_against_gets_a_notice_and_an_idle_column_does_not(family):
    frame, _ = table()
    counts = np.random.default_rng(1).poisson(np.exp(1 + 0.1 * frame["size"] - 0.3 * frame["load"]))
    signs = {"load": 1, "idle": 1, "size": 1}
    notices = clr.SegmentedRegressor(1, family=family, monotonic_cst=signs).fit(frame, counts).notices_
    assert [each.split(":")[0] for each in notices if "monotonic" in each] == ["No equation uses the monotonic 'load'"]


def test_saved_models_and_pickles_keep_the_constraints(tmp_path):
    frame, signal = table()
    estimator = clr.SegmentedRegressor(monotonic_cst={0: 1, "grade": 1, "load": 0}, require=[2]).fit(frame, signal)
    estimator.save(tmp_path / "model.json")
    loaded = clr.SegmentedRegressor.load(tmp_path / "model.json")
    assert (loaded.monotonic_cst, loaded.require) == ({"size": 1, "grade": 1}, ["idle"])
    for other in (loaded, pickle.loads(pickle.dumps(estimator)), clone(loaded).fit(frame, signal)):
        np.testing.assert_array_equal(other.predict(frame), estimator.predict(frame))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"monotonic_cst": {"sise": 1}}, "monotonic_cst: column 'sise' is not in the table; did you mean 'size'"),
        ({"require": ["lode"]}, "require: column 'lode' is not in the table"),
        ({"monotonic_cst": {"size": 2}}, "is 2 for 'size'"),
        ({"monotonic_cst": [1, 0]}, "one for each of 7 columns"),
        ({"monotonic_cst": {"shop": 1}}, "categories of 'shop' have no order"),
        ({"monotonic_cst": {"size": 1}, "regress_on": ["load"]}, "must be in regress_on too"),
        ({"require": ["size"], "regress_on": ["load"]}, "'size' is in require, so it must be in regress_on too"),
        ({"monotonic_cst": {"size": 1}, "condition_on": ["size"]}, "can't be in condition_on"),
        ({"monotonic_cst": {"size": 1}, "condition": "size > 3"}, "can't be in condition:"),
        ({"monotonic_cst": {"size": 1}, "fitter": LeastSquares()}, "conflicts with fitter: LeastSquares can't keep"),
        ({"require": ["size"], "fitter": Sparse(2)}, "require conflicts with fitter: Sparse may leave out"),
        ({"require": ["size", "load"], "max_predictors": 1}, "require conflicts with max_predictors"),
        ({"require": ["same"]}, "'same' can't enter an equation"),
    ],
)
def test_constraints_that_cannot_be_kept_are_refused(arguments, message):
    frame, signal = table(100)
    with pytest.raises(ValueError, match=message):
        clr.ConditionalRegressor(**arguments).fit(frame.assign(same=1), signal)
