import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss

import torch_clr as clr
from torch_clr.equations import LeastSquares

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")
LABELS = np.array(["bike", "bus", "car"])


def table(rows=900, seed=0):
    """Two classes swap their slopes in b at a = 0. Returns the frame, the labels and their true probabilities."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.uniform(-2, 2, (rows, 3)), columns=list("abc")).assign(
        town=random.choice(list("pqrs"), rows)
    )
    slope = 1.5 * np.sign(frame["a"]) * frame["b"]
    truth = softmax(np.column_stack([slope, -slope, 0.7 + frame["c"] + 1.5 * (frame["town"] == "q")]), 1)
    return frame, pd.Series(LABELS[(truth.cumsum(1) < random.random((rows, 1))).sum(1)], name="mode"), truth


@pytest.fixture(scope="module")
def fitted():
    return clr.SegmentedClassifier(folds=2).fit(*table()[:2])


def test_the_classes_share_the_planted_segments_and_nearly_reach_the_true_log_loss(fitted):
    frame, labels, truth = table(3000, seed=1)
    assert fitted.classes_.tolist() == LABELS.tolist()
    assert "a" in fitted.rules_[0].condition.names
    assert log_loss(labels, fitted.predict_proba(frame)) < 1.1 * log_loss(labels, truth)
    assert (fitted.predict(frame) == LABELS[fitted.predict_proba(frame).argmax(1)]).all()
    assert fitted.unusual(frame).mean() < 0.03
    assert fitted.unusual(frame.assign(c=100.0)).all()


def test_classes_that_lie_in_a_row_need_no_segments():
    random = np.random.default_rng(0)
    labels = np.arange(150) % 3
    frame = pd.DataFrame({"a": 4 * labels + random.normal(size=150), "b": random.normal(size=150)})
    assert len(clr.SegmentedClassifier().fit(frame, labels).rules_) == 1


@pytest.mark.parametrize("classes", [2, 4])
def test_classes_that_differ_only_in_contrasts_of_correlated_columns_are_not_shrunk_away(classes):
    random = np.random.default_rng(0)
    shape = random.normal(size=(2300, 4))
    frame = pd.DataFrame(random.normal(size=(2300, 1)) + 0.15 * shape, columns=list("abcd"))
    labels = (4 * shape[:, :classes] + random.gumbel(size=(2300, classes))).argmax(1)
    own, peer = (
        log_loss(labels[300:], each.fit(frame[:300], labels[:300]).predict_proba(frame[300:]))
        for each in (clr.SegmentedClassifier(), LogisticRegression(C=100, max_iter=1000))
    )
    assert own < 1.15 * peer


def test_every_class_keeps_its_total_in_every_segment(fitted):
    frame, labels, _ = table()
    for place, rule in enumerate(fitted.rules_):
        own = fitted.segment_of(frame) == place
        observed, predicted = (
            (labels[own].to_numpy()[:, None] == LABELS).sum(0),
            fitted.predict_proba(frame[own]).sum(0),
        )
        np.testing.assert_allclose(predicted, observed, atol=0.5)
        np.testing.assert_allclose(
            [(each.observed, each.predicted) for each in rule.class_totals], np.c_[observed, predicted]
        )


def test_the_figures_are_those_of_the_held_out_probabilities_and_of_new_rows(fitted):
    figures, held_out = fitted.figures_, fitted.held_out_
    assert figures.verdict == "beats_global"
    assert figures.error.value**2 / 2 == pytest.approx(log_loss(held_out.actual, held_out.predicted))
    assert figures.error.value < figures.global_error.value < figures.constant_error.value
    assert figures.boosted_error.value < figures.global_error.value
    frame, labels, _ = table(seed=2)
    new = fitted.evaluate(frame, labels)
    assert new.error.value**2 / 2 == pytest.approx(log_loss(labels, fitted.predict_proba(frame)))
    assert new.accuracy.value == pytest.approx(accuracy_score(labels, fitted.predict(frame)))
    assert -clr.tabular.covered_score(fitted, frame, labels) == pytest.approx(new.error.value**2)
    with pytest.raises(ValueError, match="'tram', which is none of the model's classes"):
        fitted.evaluate(frame, labels.replace("bus", "tram"))


def test_files_pickles_modules_and_scores_give_the_same_probabilities(fitted, tmp_path):
    frame = table(seed=3)[0].assign(c=lambda own: 5 * own["c"])
    expected = fitted.predict_proba(frame)
    fitted.save(path := tmp_path / "model.json")
    for other in (clr.SegmentedRegressor.load(path), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(other.predict_proba(frame), expected)
        assert other.figures_.accuracy == fitted.figures_.accuracy
    np.testing.assert_allclose(fitted.to_rule_model()(*fitted.coding_.tensors(frame)).prediction.detach(), expected)
    np.testing.assert_allclose(
        softmax(np.transpose([each.apply(frame)[1] for each in fitted.model_.scores]), 1), expected
    )


@pytest.mark.parametrize(
    "spoil",
    [
        lambda model: model["classes"].pop(),
        lambda model: model["rules"][0]["coef"][1].pop(),
        lambda model: model["rules"][0]["intercept"].pop(),
        lambda model: model["global_fit"]["class_totals"].pop(),
    ],
)
def test_a_file_whose_classes_disagree_is_refused(fitted, tmp_path, spoil):
    fitted.save(path := tmp_path / "model.json")
    document = json.loads(path.read_text()) | {"checksum": None}
    spoil(document["model"])
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match="is damaged"):
        clr.SegmentedClassifier.load(path)


def test_least_squares_gives_the_weighted_multinomial_regression():
    frame, labels, _ = table(300)
    frame, weight = frame[["b", "c"]], np.random.default_rng(0).uniform(0.5, 2, 300)
    expected = LogisticRegression(C=1e12, tol=1e-10).fit(frame, labels, weight).predict_proba(frame)
    estimator = clr.SegmentedClassifier(1, fitter=LeastSquares()).fit(frame, labels, weight)
    np.testing.assert_allclose(estimator.predict_proba(frame), expected, atol=1e-4)


def test_a_far_cell_leaves_the_scores_of_a_given_fitter_finite():
    frame, labels, _ = table(300)
    frame = frame[["b", "c"]].copy()
    frame.loc[(labels == "car").idxmax(), "c"] = 9999.0
    expected = LogisticRegression(C=1e12, tol=1e-10).fit(frame[frame["c"] < 9], labels[frame["c"] < 9])
    estimator = clr.SegmentedClassifier(1, fitter=LeastSquares()).fit(frame, labels)
    np.testing.assert_allclose(estimator.predict_proba(frame), expected.predict_proba(frame), atol=0.01)


def test_a_class_that_the_sample_lacks_keeps_its_place():
    frame, labels, _ = table()
    whole = frame[["c"]].assign(mode=labels.where(labels.index != 5, "boat"))
    estimator = clr.SegmentedClassifier(1, folds=2).fit_chunks([whole], "mode", sample_rows=200)
    assert len(set(estimator.held_out_.actual)) == 3
    expected = whole["mode"].value_counts(normalize=True)[estimator.classes_]
    np.testing.assert_allclose(estimator.predict_proba(whole).mean(0), expected, atol=0.07)


def test_chunks_many_levels_required_columns_and_a_class_of_one_row():
    frame, labels, _ = table()
    shop = np.arange(len(frame)) % 45
    labels = labels.where(shop % 3 > 0, "bike").where(np.arange(len(frame)) != 899, "tram")
    whole = frame.assign(shop=[f"shop {each}" for each in shop], idle=np.cos(np.arange(len(frame))), mode=labels)
    estimator = clr.SegmentedClassifier(2, require=["idle"], folds=2)
    estimator.fit_chunks([whole[:500], whole[500:]], "mode", sample_rows=600)
    probabilities = estimator.predict_proba(whole)
    assert estimator.classes_.tolist() == [*LABELS, "tram"]
    assert probabilities[shop % 3 == 0, 0].mean() > 0.8
    assert 0 < probabilities[:, 3].mean() < 0.01
    assert sum(rule.rows for rule in estimator.rules_) == 900
    assert any("fewer than 5 rows: 'tram'" in each for each in estimator.notices_)
    assert all(rule.slopes[list(estimator.predictor_names_).index("idle")] for rule in estimator.rules_)


@pytest.mark.parametrize(
    ("estimator", "labels", "message"),
    [
        (clr.SegmentedClassifier(), np.arange(100) % 21, "the limit is 20 classes"),
        (clr.SegmentedClassifier(), np.arange(100) % 3 / 2, "continuous"),
        (clr.SegmentedClassifier(monotonic_cst={"a": 1}), np.arange(100) % 3, "needs a target with a direction"),
        (clr.SegmentedClassifier(event=1), np.arange(100) % 3, "chooses between two labels"),
        (clr.SegmentedClassifier(event="maybe"), np.arange(100) % 2, "0 or 1, got 'maybe'"),
        (clr.ConditionalClassifier(), np.arange(100) % 3, "For several classes, fit a SegmentedClassifier"),
    ],
)
def test_what_several_classes_cannot_have_is_refused(estimator, labels, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(table(100)[0], labels)


def test_the_event_is_the_second_class_and_survives_saving(tmp_path):
    frame, labels, _ = table(400)
    labels = labels.where(labels == "car", "other")
    estimator = clr.SegmentedClassifier(1, event="car", monotonic_cst={"c": 1}).fit(frame, labels)
    assert estimator.classes_.tolist() == ["other", "car"]
    assert (
        estimator.predict_proba(frame.assign(c=2))[:, 1].min() > estimator.predict_proba(frame.assign(c=-2))[:, 1].max()
    )
    estimator.save(tmp_path / "model.json")
    refitted = clone(clr.SegmentedClassifier.load(tmp_path / "model.json")).fit(frame, labels)
    np.testing.assert_array_equal(refitted.predict_proba(frame), estimator.predict_proba(frame))


@pytest.mark.parametrize("seed", range(3, 6))
def test_few_rows_of_one_multinomial_get_one_segment(seed):
    random = np.random.default_rng(seed)
    cells = random.lognormal(0, 0.5, (150, 6))
    scores = cells @ random.normal(0, 2, (6, 5))
    labels = (scores - scores.mean(0) + random.gumbel(size=(150, 5))).argmax(1)
    assert len(clr.SegmentedClassifier().fit(cells, labels).rules_) == 1
