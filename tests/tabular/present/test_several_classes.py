"""Every account of a model of several classes agrees with its predictions."""

import json
import sqlite3

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.metrics import log_loss

import torch_clr as clr
from experiments.rating_tables import added_up
from tests.tabular.present.test_report import Page
from torch_clr.cli import main
from torch_clr.tabular import plot_coefficients, plot_predictions, write_report

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")

LABELS = ["$a^^$", "<script>l'x", "_c"]


@pytest.fixture(scope="module")
def fitted():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(size=900), "b": random.normal(size=900)})
    frame["side"] = random.choice(["left", "right"], 900)
    slope = np.where(frame["side"] == "left", 3, -3)
    scores = np.column_stack([slope * frame["a"], 2 * frame["b"], np.zeros(900)]) + random.gumbel(size=(900, 3))
    labels = pd.Series(np.array(LABELS)[scores.argmax(1)], name="kind")
    estimator = clr.SegmentedClassifier(2, folds=2).fit(frame, labels)
    assert len(estimator.rules_) == 2
    return estimator, frame, labels


def test_the_effects_add_up_to_each_score(fitted):
    estimator, frame, _ = fitted
    effects, segments = estimator.effects(), estimator.segment_of(frame) + 1
    scores = [added_up(effects[effects["class"] == label], frame, segments) for label in estimator.classes_]
    np.testing.assert_allclose(np.transpose(scores), estimator.decision_function(frame), atol=1e-10)


def test_shapley_values_are_of_the_chosen_class_or_the_likeliest(fitted):
    estimator, frame = fitted[0], fitted[1][:30]
    scores, each = estimator.decision_function(frame), [estimator.explain(frame, label=label) for label in LABELS]
    np.testing.assert_allclose(np.transpose([one.base_value + one.values.sum(1) for one in each]), scores)
    likeliest = np.array([one.values for one in each])[scores.argmax(1), np.arange(len(frame))]
    np.testing.assert_array_equal(estimator.explain(frame).values, likeliest)
    with pytest.raises(ValueError, match="label must be one of"):
        estimator.explain(frame, label="d")


def test_the_query_gives_the_labels_and_the_probabilities(fitted, tmp_path, capsys):
    estimator, frame = fitted[0], pd.concat([fitted[1][:50], fitted[1][:5].assign(a=1e6, b=np.nan)])
    estimator.save(tmp_path / "m.json")
    assert main(["show", str(tmp_path / "m.json"), "--sql"]) == 0
    with sqlite3.connect(":memory:") as connection:
        frame.to_sql("data", connection, index=False)
        found = pd.read_sql(capsys.readouterr().out, connection)
    assert found["prediction"].tolist() == estimator.predict(frame).tolist()
    np.testing.assert_allclose(found[[f"probability_{each}" for each in LABELS]], estimator.predict_proba(frame), 1e-9)


def test_the_command_explains_the_class_that_it_names(fitted, tmp_path, capsys):
    estimator, frame = fitted[0], fitted[1][:8]
    estimator.save(model := tmp_path / "m.json")
    frame.to_csv(table := tmp_path / "t.csv", index=False)
    for flags, labels in [([], estimator.predict(frame)), (["--label", "_c"], ["_c"] * 8)]:
        assert main(["explain", str(model), str(table), "--json", *flags]) == 0
        rows = pd.DataFrame(json.loads(capsys.readouterr().out)).drop_duplicates("row")
        assert rows["class"].tolist() == list(labels)
        scores = estimator.decision_function(frame)[np.arange(8), [LABELS.index(each) for each in labels]]
        np.testing.assert_allclose(rows["prediction"], scores)


def test_the_summary_and_the_dictionary_have_every_class(fitted):
    estimator, frame, labels = fitted
    text = " ".join(estimator.evaluate(frame, labels).summary().split())
    assert f"deviance of this model {2 * log_loss(labels, estimator.predict_proba(frame)):.4g} " in text
    assert f"accuracy {estimator.score(frame, labels):.1%} " in text
    assert all(f"The score of {label!r}:" in estimator.summary() for label in LABELS)
    values = json.loads(json.dumps(estimator.to_dict(), allow_nan=False))
    place = list(estimator.predictor_names_).index("a")
    assert values["rules"][0]["coef"]["a"] == [coef[place] for coef in estimator.rules_[0].coef]
    assert (values["classes"], values["event"], len(estimator.equation().splitlines())) == (LABELS, None, 3)


def test_actual_against_expected_is_by_class(fitted, tmp_path):
    estimator, frame, labels = fitted
    is_left = frame["side"] == "left"
    (band,) = (each for each in estimator.figures_.by_column if (each.label, each.event) == ("left", "_c"))
    expected = estimator.held_out_.predicted[is_left, 2].mean()
    assert (band.observed.value, band.predicted) == pytest.approx([(labels[is_left] == "_c").mean(), expected])
    assert len(plot_predictions(estimator, ax=Figure().subplots()).get_legend().texts) == 3
    write_report(estimator, tmp_path / "r.html", frame, labels)
    page = Page(tmp_path / "r.html")
    assert "script" not in page.tags
    assert page.text.count("What each column does") >= 2
    with pytest.raises(ValueError, match="several classes"):
        plot_coefficients(estimator, ax=Figure().subplots())
