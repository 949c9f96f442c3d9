"""What is handed on holds no training row, and no label that the model doesn't use."""

import io
import json
import pickle
import sqlite3
import warnings

import numpy as np
import pandas as pd
import pytest
import torch

import torch_clr as clr

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")


def members(rows=400, seed=0):
    """An address never matters. The gold plan does, the free and basic plans are alike, and one plan has one row."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": random.uniform(20, 70, rows), "visits": random.normal(size=rows)})
    frame["address"] = [f"member{each}@secret.example" for each in random.integers(110, size=rows)]
    frame["office"] = random.choice(["secret north", "secret south"], rows)
    frame["plan"] = [*random.choice(["free", "basic", "gold"], rows - 1, p=[0.45, 0.2, 0.35]), "secret plan"]
    return frame, frame["age"] / 10 + (frame["plan"] == "gold") * (4 + 3 * frame["visits"]) + random.normal(
        0, 0.1, rows
    )


FRAME, SPEND = members()
ESTIMATORS = {
    "one rule": lambda: clr.ConditionalRegressor(0.3, folds=2),
    "selected": lambda: clr.ConditionalRegressor(condition="plan == 'gold'", select=True, outside="rest", confirm=0.3),
    "sparse": lambda: clr.ConditionalRegressor(
        condition="age > 40", regress_on=["age", "visits", "plan", "address"], max_predictors=3
    ),
    "segments": lambda: clr.SegmentedRegressor(folds=2),
}


@pytest.fixture(scope="module", params=ESTIMATORS)
def fitted(request):
    with warnings.catch_warnings(action="ignore", category=clr.FitWarning):
        return ESTIMATORS[request.param]().fit(FRAME.drop(columns="office"), SPEND)


def handed_on(estimator, folder):
    estimator.save(folder / "model.json")
    modules = [estimator.to_rule_model(), *([estimator.to_module()] if hasattr(estimator, "to_module") else [])]
    torch.save([each.state_dict() for each in modules], states := io.BytesIO())
    texts = [json.dumps(estimator.to_dict()), str(estimator.to_sql()), estimator.summary()]
    pickles = map(pickle.dumps, [estimator, estimator.rules_, estimator.coding_, *modules])
    return b"".join([(folder / "model.json").read_bytes(), states.getvalue(), *map(str.encode, texts), *pickles])


def test_nothing_that_is_handed_on_has_an_unused_label_or_the_targets(fitted, tmp_path):
    data = handed_on(fitted, tmp_path)
    assert b"gold" in data
    assert b"secret" not in data
    assert not any(each.tobytes() in data for each in SPEND.to_numpy())


def test_a_pickle_leaves_the_live_estimator_its_held_out_rows():
    estimator = clr.ConditionalRegressor(condition="age > 40", folds=2).fit(FRAME, SPEND)
    assert pickle.loads(pickle.dumps(estimator)).held_out_ is None
    np.testing.assert_array_equal(estimator.held_out_.actual, SPEND)


def test_every_form_of_the_model_agrees_on_kept_dropped_new_and_missing_labels(fitted, tmp_path):
    frame = FRAME.drop(columns="office")
    frame.loc[:2, "plan"], frame.loc[3:4, "address"] = ["new", None, "secret plan"], ["new", None]
    expected = fitted.predict(frame)
    fitted.save(tmp_path / "model.json")
    for other in (type(fitted).load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(other.predict(frame), expected)
        np.testing.assert_array_equal(other.unusual(frame), fitted.unusual(frame))
    served = fitted.to_rule_model()(*fitted.coding_.tensors(frame)).prediction
    np.testing.assert_allclose(served.detach(), expected)
    explanation = fitted.explain(frame)
    np.testing.assert_allclose(explanation.base_value + explanation.values.sum(1), expected)
    frame.to_sql("members", database := sqlite3.connect(":memory:"))
    np.testing.assert_allclose(
        pd.read_sql(f"SELECT {fitted.to_sql().prediction} AS p FROM members", database).p, expected
    )


def test_taking_out_labels_changes_no_prediction(fitted, monkeypatch):
    monkeypatch.setattr("torch_clr.tabular.fitting.fit_model.with_used_labels", lambda model, rows: model)
    frame = FRAME.drop(columns="office")
    whole = type(fitted)(**fitted.get_params()).fit(frame, SPEND)
    assert b"secret" in pickle.dumps(whole)
    np.testing.assert_array_equal(fitted.predict(frame), whole.predict(frame))
    np.testing.assert_allclose(fitted.explain(frame).values, whole.explain(frame).values, atol=1e-12)


def test_ordinary_labels_and_unread_columns_neither_warn_nor_make_rows_unusual(fitted):
    frame = FRAME[:-1].assign(address="a stranger")
    with warnings.catch_warnings(action="error"):
        assert fitted.unusual(frame).mean() < 0.03


def test_a_new_or_rare_label_of_a_column_in_the_equation_is_still_unusual():
    estimator = clr.ConditionalRegressor(condition="always true", select=True).fit(FRAME, SPEND)
    with pytest.warns(clr.FitWarning, match="is new or was rare in training"):
        flags = estimator.unusual(FRAME[:4].assign(plan=["free", "basic", "secret plan", "new"], age=45, visits=0))
    assert flags.tolist() == [False, False, True, True]


def test_a_column_with_many_labels_keeps_only_those_that_are_named():
    frame, spend = members(2000)
    named = "member7@secret.example"
    settings = {"condition": "age > 30", "regress_on": ["age", "address"], "max_predictors": 1, "select": False}
    estimator = clr.ConditionalRegressor(**settings).fit(frame, spend + 50 * (frame["address"] == named))
    assert estimator.model_.column("address").levels == (named,)
    with warnings.catch_warnings(action="error"):
        assert estimator.unusual(frame).mean() < 0.03


def test_the_common_labels_of_an_unread_column_go_too_but_an_evaluation_still_uses_them(tmp_path):
    spend = FRAME["age"] + 20 * (FRAME["office"] == "secret north")
    estimator = clr.ConditionalRegressor(condition="age > 40", regress_on=["age"]).fit(FRAME, spend)
    assert b"secret" not in handed_on(estimator, tmp_path)
    evaluation = estimator.evaluate(FRAME, spend)
    assert evaluation.plain_error.value < evaluation.error.value / 5


def test_candidates_and_resamples_name_no_rare_label_of_their_own(tmp_path):
    frame = FRAME[["age", "address"]]
    noise = np.random.default_rng(1).normal(size=len(frame))
    is_quiet = frame["address"].str.contains("member[1-4]")
    estimator = clr.ConditionalRegressor(0.25, resamples=6).fit(
        frame, frame["age"] + np.where(is_quiet, 0.05, 5) * noise
    )
    data = handed_on(estimator, tmp_path)
    rare = [each for each, rows in frame["address"].value_counts().items() if rows < 10]
    stored = {each for each in rare if each.encode() in data}
    assert stored == {each for each in rare if each in str(estimator.condition_)} != set()
    frequency = clr.ConditionalRegressor.load(tmp_path / "model.json").cover_frequency(frame)
    assert frequency[estimator.covers(frame)].mean() > frequency[~estimator.covers(frame)].mean() + 0.3


def test_a_label_that_would_be_taken_for_a_kept_one_stays():
    frame = FRAME[["age"]].assign(grade=pd.Categorical(["3.0", *np.resize(["3", "x"], len(FRAME) - 1)]))
    estimator = clr.ConditionalRegressor(condition="grade == '3'").fit(frame, SPEND)
    np.testing.assert_array_equal(estimator.covers(frame), frame["grade"] == "3")
