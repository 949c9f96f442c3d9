"""What every estimator promises, for each kind of target, on the real searches."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
import statsmodels.api as sm
import torch
from sklearn.metrics import log_loss, mean_poisson_deviance, r2_score, roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator

import torch_clr as clr
from torch_clr.equations import LeastSquares

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning", "ignore::sklearn.exceptions.SkipTestWarning")
PEERS = {
    "binary": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
    "tweedie": sm.families.Tweedie(sm.families.links.Log(), var_power=1.5),
}
ESTIMATORS = {
    "selected": lambda: clr.ConditionalRegressor(0.4, select=True, outside="rest", folds=2),
    "tweedie": lambda: clr.ConditionalRegressor(0.3, family="tweedie", objective="gain", confirm=0.3, select=False),
    "rule for labels": lambda: clr.ConditionalClassifier(0.3, objective="gain", folds=2),
    "segments": lambda: clr.SegmentedRegressor(folds=2),
    "poisson": lambda: clr.SegmentedRegressor(family="poisson", folds=2),
    "segments for labels": lambda: clr.SegmentedClassifier(folds=2),
}


def table(kind, seed=0, rows=700):
    """The slope of b changes its sign at a = 0. Returns the frame, the target, and the exposure as a keyword."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.uniform(-2, 2, (rows, 3)), columns=list("abc")).assign(
        town=random.choice(list("pq"), rows)
    )
    linear = np.where(frame.a > 0, frame.b, -frame.b) + 0.5 * (frame.town == "q").to_numpy()
    years = random.uniform(0.5, 3, rows)
    if kind in ("poisson", "gamma", "tweedie"):
        counts = random.poisson(np.exp(linear) * years)
        targets = {
            "poisson": counts,
            "tweedie": random.gamma(counts, 1.0),
            "gamma": random.gamma(4, np.exp(linear) * years / 4),
        }
        return frame, targets[kind], {"exposure": years}
    event = random.random(rows) < 1 / (1 + np.exp(-2 * linear))
    if "labels" in kind or kind == "binary":
        return frame, 1.0 * event if kind == "binary" else np.where(event, "yes", "no"), {}
    return frame, linear + random.normal(0, np.where(frame.a > 0, 0.1, 0.5)), {}


@pytest.fixture(scope="module", params=ESTIMATORS)
def fitted(request):
    frame, target, exposure = table(request.param)
    return ESTIMATORS[request.param]().fit(frame, target, **exposure), request.param


def predictions(estimator, frame, exposure):
    is_classifier = hasattr(estimator, "classes_")
    return estimator.predict_proba(frame)[:, 1] if is_classifier else estimator.predict(frame, **exposure)


def test_the_rule_model_the_shapley_values_and_the_stored_copies_all_predict_the_same(fitted, tmp_path):
    estimator, kind = fitted
    frame, _, exposure = table(kind, 1, 100)
    frame.loc[::9, "b"] *= 5
    expected, tensors = (
        predictions(estimator, frame, exposure),
        {key: torch.tensor(each) for key, each in exposure.items()},
    )
    out = estimator.to_rule_model()(*estimator.coding_.tensors(frame), **tensors)
    np.testing.assert_allclose(out.prediction.detach(), expected, rtol=1e-12)
    explanation = estimator.explain(frame)
    linear = explanation.base_value + explanation.values.sum(1) + np.log(exposure.get("exposure", 1))
    np.testing.assert_allclose(linear, out.linear.detach(), atol=1e-9)
    estimator.save(tmp_path / "model.json")
    for copy in (type(estimator).load(tmp_path / "model.json"), pickle.loads(pickle.dumps(estimator))):
        assert (type(copy), copy.summary()) == (type(estimator), estimator.summary())
        np.testing.assert_array_equal(predictions(copy, frame, exposure), expected)
        np.testing.assert_array_equal(copy.rules_[0].condition(frame), estimator.segment_of(frame) == 0)
    json.dumps(estimator.to_dict(), allow_nan=False)


def test_the_planted_edge_is_found_and_confirmed(fitted):
    estimator, kind = fitted
    frame = table(kind, 1)[0]
    first = estimator.segment_of(frame) == 0
    assert max(np.mean(frame.a[first] > 0), np.mean(frame.a[first] < 0)) > 0.9
    assert estimator.figures_.verdict == "beats_global"


def test_the_figures_on_new_rows_are_those_of_scikit_learn(fitted):
    estimator, kind = fitted
    frame, target, exposure = table(kind, 1)
    found, predicted = estimator.evaluate(frame, target, **exposure), predictions(estimator, frame, exposure)
    if "labels" in kind:
        assert found.error_all.value**2 == pytest.approx(2 * log_loss(target, predicted))
        assert found.auc == pytest.approx(roc_auc_score(target, predicted))
        return
    low, high = estimator.predict_interval(frame, **exposure).T
    held = ((low <= target) & (target <= high))[estimator.covers(frame)].mean()
    assert 0.82 < held == pytest.approx(found.intervals_held.value)
    own = estimator.segment_of(frame) == 0
    rate = (predicted - target)[own].sum() / exposure.get("exposure", np.ones(len(frame)))[own].sum()
    assert found.rules[0].bias.value == pytest.approx(rate)
    if kind == "poisson":
        assert found.error_all.value**2 == pytest.approx(mean_poisson_deviance(target, predicted))
        assert low.min() >= 0
    if kind == "selected":
        assert found.rest.error.value == pytest.approx(np.mean((predicted - target)[~own] ** 2) ** 0.5)


@pytest.mark.parametrize("kind", ["poisson", "tweedie", "segments for labels"])
def test_predicted_totals_match_those_of_a_long_table(kind):
    frame, target, exposure = table(kind, rows=3000)
    whole = frame.assign(z=target, **exposure)
    estimator = ESTIMATORS[kind]().set_params(folds=None, confirm=None)
    estimator.set_params(select=True)
    estimator.fit_chunks([whole[:1000], whole[1000:]], "z", sample_rows=600, **{key: key for key in exposure})
    predicted, actual = predictions(estimator, frame, exposure), target == "yes" if "labels" in kind else target
    assert predicted.sum() == pytest.approx(actual.sum(), rel=0.01)
    own, totals = estimator.segment_of(frame) == 0, estimator.rules_[0].totals
    assert (totals.observed, totals.predicted) == pytest.approx((actual[own].sum(), predicted[own].sum()), rel=0.01)


@pytest.mark.parametrize("family", PEERS)
def test_a_given_rule_has_the_coefficients_of_statsmodels_and_their_sandwich_errors(family):
    frame, target, exposure = table(family, rows=400)
    weight, own = np.random.default_rng(1).uniform(1, 3, 400), (frame.a > 0).to_numpy()
    estimator = clr.ConditionalRegressor(
        condition="a > 0", regress_on=list("abc"), family=family, fitter=LeastSquares()
    )
    estimator.fit(frame, target, weight, **exposure)
    design, given = (
        sm.add_constant(frame[list("abc")]).to_numpy()[own],
        {key: each[own] for key, each in exposure.items()},
    )
    peer = sm.GLM(target[own], design, PEERS[family], var_weights=weight[own], **given).fit(tol=1e-12)
    np.testing.assert_allclose([estimator.intercept_, *estimator.coef_], peer.params, atol=1e-6)
    curvature = weight[own] * PEERS[family].weights(peer.mu)
    bread = np.linalg.inv(design.T * curvature @ design)
    leverage = curvature * np.einsum("ni,ij,nj->n", design, bread, design)
    scores = (
        design * (curvature * (target[own] - peer.mu) * PEERS[family].link.deriv(peer.mu) / (1 - leverage))[:, None]
    )
    found = pd.DataFrame(estimator.evaluate(frame, target, weight, **exposure).coefficients)
    np.testing.assert_allclose(found["standard_error"], np.diag(bread @ scores.T @ scores @ bread) ** 0.5, rtol=1e-5)


@pytest.mark.parametrize(
    "estimator",
    [
        clr.SegmentedRegressor(2),
        clr.SegmentedClassifier(2),
        clr.ConditionalClassifier(k=1, max_terms=1, condition="always true"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_scikit_learn_conventions(estimator):
    assert sum(each["status"] == "passed" for each in check_estimator(estimator)) > 40


def test_model_selection_routes_the_exposure_to_the_fit_and_to_the_score():
    frame, counts, exposure = table("poisson", rows=200)
    estimator, years = clr.ConditionalRegressor(condition="a > 0", family="poisson"), exposure["exposure"]
    with sklearn.config_context(enable_metadata_routing=True):
        estimator.set_fit_request(exposure=True).set_score_request(exposure=True)
        score = cross_val_score(estimator, frame, counts, cv=2, params=exposure)[0]
    estimator.fit(frame[100:], counts[100:], exposure=years[100:])
    assert score == pytest.approx(r2_score(counts[:100], estimator.predict(frame[:100], exposure=years[:100])))


class SquareRoot(clr.families.Family):
    name, link_text, requirement = "square root", "sqrt({})", "zero or more"

    def link(self, z):
        return z.sqrt()

    def inverse(self, linear):
        return linear.clamp(min=0).square()

    def accepts(self, z):
        return z >= 0


def test_a_family_from_outside_the_package_works_in_the_estimator_and_its_rule_model(tmp_path):
    frame, root, _ = table("normal", rows=300)
    target, own = (root + 5) ** 2, frame.a > 0.2
    estimator = clr.ConditionalRegressor(0.4, family=SquareRoot(), folds=2).fit(frame, target)
    plain = clr.ConditionalRegressor(condition=estimator.condition_).fit(frame, root + 5)
    np.testing.assert_allclose(estimator.predict(frame), plain.predict(frame) ** 2, rtol=1e-6)
    assert estimator.covers(frame)[own].mean() > 0.8
    assert "sqrt(y) = " in estimator.summary()
    loss = estimator.to_rule_model().loss(*estimator.coding_.tensors(frame), torch.tensor(np.array(target)))
    assert loss.item() == pytest.approx(np.mean((plain.predict(frame) - root - 5) ** 2))
    for refused in (lambda: estimator.save(tmp_path / "model.json"), estimator.to_sql):
        with pytest.raises(ValueError, match="square root"):
            refused()


def test_a_selected_equation_keeps_few_predictors_and_follows_them_for_two_widths():
    frame, _, _ = table("normal", rows=400)
    target = 3 * (frame.b - frame.b.median()).clip(lower=0) + np.random.default_rng(1).normal(0, 0.05, 400)
    far = frame[:3].assign(b=[5, 20, 500])
    held, free = (clr.ConditionalRegressor(condition="a > -9", extrapolate=each) for each in (False, True))
    held.fit(frame.assign(id=range(400)), target)
    assert all(name.startswith(("b", "max(b")) for name in held.predictor_names_)
    slope, (near, stopped, outside) = np.polyfit(frame.b, target, 1)[0], held.predict(far)
    assert (near, stopped) == pytest.approx(target.max() + slope * np.array([3, 8]), rel=0.03)
    assert outside == stopped
    assert free.fit(frame, target).predict(far)[2] == pytest.approx(1500, rel=0.05)
    assert held.unusual(far)[:3].all()


def test_a_bend_at_the_edge_of_a_rule_does_not_stand_in_for_its_slope():
    x = np.linspace(-1, 1, 401)[:, None]
    target = np.where(x[:, 0] > 0, 2 * x[:, 0], 0) + np.random.default_rng(0).normal(0, 0.01, 401)
    estimator = clr.ConditionalRegressor(condition="x0 > -0.02").fit(x, target)
    assert "max(" not in estimator.equation()
    assert estimator.predict([[0.5], [3]]) == pytest.approx([1, 6], rel=0.01)


def test_the_levels_of_a_block_are_measured_against_the_commonest():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"town": random.choice(list("pqrstu"), 600, p=[0.5, *[0.1] * 5])})
    target = frame["town"].map("pqrstu".index) + random.normal(size=600)
    estimator = clr.ConditionalRegressor(condition="always true").fit(frame, target)
    assert len(estimator.coef_) == 6
    found = pd.DataFrame(estimator.evaluate(frame, target).coefficients)
    peer = sm.OLS(target, sm.add_constant(pd.get_dummies(frame, drop_first=True, dtype=float))).fit(cov_type="HC3")
    np.testing.assert_allclose(found[["value", "standard_error"]].T, [peer.params, peer.bse])


def test_a_level_that_an_equation_never_saw_is_unusual():
    frame, target, _ = table("normal", rows=200)
    frame.loc[frame.a < -1, "town"] = "r"
    estimator = clr.ConditionalRegressor(condition="a > 0", regress_on=["b", "town"]).fit(frame, target)
    new = pd.DataFrame({"a": [1, 1, -1, -1], "b": 0, "town": ["p", "r", "r", "s"]})
    assert estimator.unusual(new).tolist() == [False, True, False, True]


def test_repeated_rows_of_a_table_of_categories_are_evidence():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(0, 2, (1200, 3)).astype(bool), columns=list("abc"))
    labels = random.random(1200) < np.where(frame.a == frame.b, 0.8, 0.2)
    estimator = clr.SegmentedClassifier(folds=2).fit(frame, labels)
    np.testing.assert_array_equal(estimator.predict(frame), frame.a == frame.b)
    assert estimator.figures_.auc > 0.75


def test_a_predictor_that_separates_the_labels_has_no_standard_error():
    frame, labels, _ = table("labels", rows=300)
    estimator = clr.ConditionalClassifier(condition="a > 0", regress_on=["b", "town"]).fit(frame, labels)
    found = pd.DataFrame(estimator.evaluate(frame, np.where(frame.town == "q", "yes", labels)).coefficients)
    assert found["standard_error"].isna().tolist()[1:] == [False, True]


def test_any_form_of_a_condition_is_taken():
    frame, target, _ = table("normal", rows=100)
    by_name = clr.Condition.parse("b > 0", ["c", "b"])
    for condition in (by_name, by_name.named(), clr.Condition([[clr.Split(1, ">", 0)]])):
        assert str(clr.ConditionalRegressor(condition=condition).fit(frame, target).condition_) == "b > 0"


def test_bad_input_names_its_row_or_its_argument():
    frame, counts, exposure = table("poisson", rows=60)
    years, row = exposure["exposure"], np.arange(60) == 17
    poisson = clr.SegmentedRegressor(family="poisson")
    for call, message in [
        (lambda: poisson.fit(frame, np.where(row, -1, counts)), "row 17 holds -1.*zero or more"),
        (lambda: poisson.fit(frame, counts, exposure=years * ~row), "row 17 holds 0.*above zero"),
        (lambda: poisson.fit(frame, counts, exposure=years).predict(frame), "fitted with an exposure"),
        (lambda: clr.SegmentedRegressor().fit(frame, counts, exposure=years), "family such as poisson"),
        (lambda: clr.ConditionalClassifier().fit(frame, np.where(row, "r", frame.town)), "row 17 holds 'r', a third"),
        (lambda: clr.ConditionalClassifier().fit(frame, ["r", *frame.town[1:]]), "row 0 holds 'r', a third"),
        (lambda: clr.SegmentedRegressor().fit(frame, frame.town), "use SegmentedClassifier"),
        (lambda: clr.SegmentedClassifier().fit(frame, ["p"] * 60), "one class"),
        (lambda: clr.ConditionalRegressor(family="poisson", scale="log").fit(frame, counts), "conflicts"),
        (lambda: clr.ConditionalRegressor(family="multinomial").fit(frame, counts), "SegmentedClassifier"),
        (lambda: clr.ConditionalRegressor(max_predictors=1, fitter=LeastSquares()).fit(frame, counts), "not cap"),
        (lambda: clr.ConditionalRegressor(select=False, extrapolate=True).fit(frame, counts), "goes with select"),
        (lambda: clr.SegmentedRegressor(None).fit(frame, counts), "max_segments must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
