"""The estimators inside scikit-learn's feature selectors, scorers, searches and pipelines."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from torch_clr import ConditionalRegressor, SegmentedClassifier, SegmentedRegressor
from torch_clr.tabular import covered_score

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")


@pytest.fixture(scope="module")
def noise():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 4)), columns=list("abcd"))
    frame.insert(0, "constant", 1.0)
    return frame


@pytest.fixture(scope="module")
def policies():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"years": random.uniform(0.2, 3, 200), "age": random.normal(size=200)})
    return frame, random.poisson(np.exp(1 + frame["age"]) * frame["years"])


def counts(**settings):
    return SegmentedRegressor(1, family="poisson", **settings)


def test_selectors_choose_by_column_whatever_the_units_and_the_predictors(noise):
    frame, target = noise.assign(b=noise["b"] * 1e6), 5 * noise["a"].abs() + 4 * noise["b"]
    selectors = RFE(ConditionalRegressor(1.0), n_features_to_select=2, step=2), SelectFromModel(SegmentedRegressor(1))
    for selector in (*selectors, SelectFromModel(ConditionalRegressor(1.0))):
        assert selector.fit(frame, target).get_feature_names_out().tolist() == ["a", "b"]
    with pytest.raises(AttributeError, match="use feature_importances_"):
        SelectFromModel(selector.estimator_, prefit=True, importance_getter="coef_").get_support()


def test_the_coefficients_pair_with_the_predictors_and_the_importances_with_the_columns(noise):
    estimator = ConditionalRegressor(1.0, select=False).fit(noise, 3 * noise["a"] - noise["d"])
    found = dict(zip(estimator.predictor_names_, estimator.coef_, strict=True))
    assert found == pytest.approx({"a": 3, "b": 0, "c": 0, "d": -1}, abs=1e-6)
    np.testing.assert_allclose(estimator.feature_importances_, [0, 0.75, 0, 0, 0.25], atol=0.03)
    assert not hasattr(ConditionalRegressor(), "coef_")
    assert not hasattr(ConditionalRegressor(), "feature_importances_")


def test_a_column_that_only_a_condition_reads_is_important(noise, tmp_path):
    target = np.where(noise["c"] > 0, noise["a"], -noise["a"])
    ConditionalRegressor(condition="c > 0", regress_on=["a", "b"]).fit(noise, target).save(tmp_path / "model.json")
    selector = SelectFromModel(ConditionalRegressor.load(tmp_path / "model.json"), prefit=True)
    assert noise.columns[selector.get_support()].tolist() == ["a", "c"]


def test_importances_of_several_classes_and_of_categories(noise):
    frame = noise.assign(d=np.where(noise["d"] > 0, "north", "south"))
    labels = np.where(noise["d"] > 0, "bus", np.where(noise["b"] > 0, "car", "tram"))
    assert set(frame.columns[SegmentedClassifier(1).fit(frame, labels).feature_importances_ > 0.2]) == {"b", "d"}


def test_covered_score_gets_the_weights_beside_other_scorers(noise):
    target, weight = noise["a"] + noise["b"] ** 3, np.exp(noise["b"])
    scoring = {"covered": covered_score, "squared": "neg_mean_squared_error"}
    search = GridSearchCV(ConditionalRegressor(1.0, select=False), {}, scoring=scoring, refit=False, cv=2)
    found = search.fit(noise, target, sample_weight=weight).cv_results_
    np.testing.assert_allclose(found["mean_test_covered"], found["mean_test_squared"])


def test_an_exposure_that_is_named_gives_the_model_of_its_values(policies, tmp_path):
    frame, claims = policies
    apart = counts(folds=2).fit(frame[["age"]], claims, exposure=frame["years"])
    named, expected = counts(folds=2).fit(frame, claims, exposure="years"), apart.predict(frame, exposure="years")
    named.save(tmp_path / "model.json")
    for each in (named, SegmentedRegressor.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(named))):
        np.testing.assert_allclose(each.predict(frame), expected)
    np.testing.assert_allclose(named.predict(frame.to_numpy()), expected)
    np.testing.assert_allclose(named.predict(frame[["age"]], exposure=1), expected / frame["years"])
    np.testing.assert_allclose(named.predict_interval(frame), apart.predict_interval(frame, exposure=frame["years"]))
    assert named.evaluate(frame, claims).summary() == apart.evaluate(frame, claims, exposure=frame["years"]).summary()
    assert named.to_sql() == apart.to_sql()
    with pytest.raises(ValueError, match="fitted with an exposure"):
        named.predict(frame[["age"]])
    with pytest.raises(ValueError, match="the exposure 'year' is not in the table; did you mean 'years'"):
        counts().fit(frame, claims, exposure="year")


def test_a_model_from_chunks_reads_its_exposure_by_name_but_one_from_values_does_not(policies, tmp_path):
    frame, claims = policies
    chunked = counts().fit_chunks([frame.assign(claims=claims)], "claims", exposure="years")
    chunked.save(tmp_path / "model.json")
    for each in (chunked, SegmentedRegressor.load(tmp_path / "model.json")):
        np.testing.assert_allclose(each.predict(frame), chunked.predict(frame, exposure=1) * frame["years"])
    in_months = counts().fit(frame[["age"]], claims, exposure=12 * frame["years"])
    with pytest.raises(ValueError, match="fitted with an exposure"):
        in_months.predict(frame)


def test_a_named_exposure_is_a_predictor_on_request(policies):
    estimator = counts(regress_on=["years", "age"], select=False).fit(*policies, exposure="years")
    assert estimator.predictor_names_.tolist() == ["years", "age"]


@pytest.mark.parametrize("columns", [["age"], ["age", "years"]])
def test_a_column_that_only_shares_the_exposures_name_is_not_read_as_it(policies, columns):
    frame, claims = policies
    with pytest.raises(ValueError, match="keep the exposure as a column of X"):
        counts().fit(frame[columns], claims, exposure=frame["years"] * 12).predict(frame)


def test_model_selection_with_a_named_exposure(policies):
    frame, claims = policies
    expected, deviances, given = np.zeros(len(frame)), [], {"exposure": "years"}
    for train, test in KFold(2).split(frame):
        fitted = counts().fit(frame[["age"]].iloc[train], claims[train], exposure=frame["years"][train])
        expected[test] = fitted.predict(frame.iloc[test], exposure=frame["years"][test])
        deviances.append(-mean_poisson_deviance(claims[test], expected[test]))
    np.testing.assert_allclose(cross_val_predict(counts(), frame, claims, cv=2, params=given), expected)
    with config_context(enable_metadata_routing=True):
        asking = counts().set_fit_request(exposure=True)
        for scoring in ("neg_mean_poisson_deviance", covered_score):
            found = cross_val_score(asking, frame, claims, cv=2, scoring=scoring, params=given)
            np.testing.assert_allclose(found, deviances)

    scaler = make_column_transformer(
        (StandardScaler(), ["age"]), remainder="passthrough", verbose_feature_names_out=False
    )
    pipeline = Pipeline([("scale", scaler.set_output(transform="pandas")), ("model", counts())])
    scoring = {"deviance": "neg_mean_poisson_deviance", "covered": covered_score}
    search = GridSearchCV(pipeline, {}, scoring=scoring, refit=False, cv=2).fit(frame, claims, model__exposure="years")
    pipeline.fit(frame[100:], claims[100:], model__exposure="years")
    rates = pipeline.predict(frame[:100], exposure=1)
    for name in scoring:
        found = search.cv_results_[f"split0_test_{name}"][0]
        assert found == pytest.approx(-mean_poisson_deviance(claims[:100], rates * frame["years"][:100]))
