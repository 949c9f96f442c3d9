"""`segment`, and targets that are labels or counts, from a file to each of the other commands."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import torch_clr as clr

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")


@pytest.fixture(scope="module")
def policies():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"age": random.normal(size=500).round(2), "town": random.choice(["Graz", "Linz"], 500)})
    linear, years = np.where(frame["town"] == "Graz", 1.2, -1.2) * frame["age"], random.uniform(1, 3, 500).round(1)
    left = np.where(2 * linear > random.logistic(size=500), "Yes", "No")
    return frame.assign(years=years, claims=random.poisson(np.exp(linear) * years), left=left)


def test_counts_with_an_exposure_give_what_python_does(cli, policies, tmp_path):
    table, model = tmp_path / "policies.csv", tmp_path / "model.json"
    policies.drop(columns="left").to_csv(table, index=False)
    flags = ["--target", "claims", "--family", "poisson", "--exposure", "years", "--folds", 2]
    fitted = cli("segment", table, *flags, "--out", model)
    assert (fitted.status, fitted.out) == (0, cli("show", model).out)
    frame, years = policies[["age", "town"]], policies["years"]
    estimator = clr.SegmentedRegressor(family="poisson").fit(frame, policies["claims"], exposure=years)
    predicted = cli("predict", model, table).frame()
    np.testing.assert_allclose(predicted["prediction"], estimator.predict(frame, exposure=years))
    np.testing.assert_array_equal(predicted["segment"], estimator.segment_of(frame) + 1)
    assert json.loads(cli("evaluate", model, table, "--json").out)["intervals_held"]["value"] > 0.85
    assert "log(claims / years)" in cli("explain", model, table, "--row", 1).out
    policies.drop(columns="years").to_csv(table, index=False)
    assert "'years' is not in the table" in cli("predict", model, table).err


@pytest.mark.parametrize("command", [["segment"], ["fit", "--objective", "gain", "--mu", 0.3, "--outside", "rest"]])
def test_two_labels_need_no_flag(cli, policies, tmp_path, command):
    table, model = tmp_path / "policies.csv", tmp_path / "model.json"
    policies[["age", "town"]].assign(left=policies["left"].mask(policies.index == 3, "NA")).to_csv(table, index=False)
    fitted = cli(*command, table, "--target", "left", "--quick", "--out", model, "--json")
    assert "left out 1 of 500 rows" in fitted.err
    assert "the event is left = 'Yes'" in fitted.err
    predicted = cli("predict", model, table).frame()
    assert ((predicted["prediction"] > 0.5) == (predicted["label"] == "Yes")).all()
    assert (predicted["label"] == policies["left"]).mean() > 0.7
    assert json.loads(cli("evaluate", model, table, "--json").out)["auc"] > 0.8


def test_the_binary_family_takes_two_codes_as_labels_and_0_and_1_as_they_are(cli, policies, tmp_path):
    predictions = []
    for first in (0, 1):
        policies[["age"]].assign(left=first + (policies["left"] == "Yes")).to_csv(tmp_path / "t.csv", index=False)
        flags = [
            "--target",
            "left",
            "--family",
            "binary",
            "--where",
            "age > 0",
            "--quick",
            *["--event", 2] * first,
            "--out",
            tmp_path / "m.json",
        ]
        assert ("The event is left == '2'" in cli("fit", tmp_path / "t.csv", *flags).out) == (first == 1)
        predictions.append(cli("predict", tmp_path / "m.json", tmp_path / "t.csv").frame()["prediction"])
    np.testing.assert_allclose(*predictions)


@pytest.mark.parametrize(
    ("labels", "cells"),
    [((False, True), ("FALSE", "TRUE")), ((0, 1), ("0.0", "1.0")), ((" No", " Yes"), ("No", "Yes"))],
)
def test_the_labels_of_a_fit_in_python_are_recognised_in_a_file(cli, policies, tmp_path, labels, cells):
    frame, codes = policies[["age"]], (policies["left"] == "Yes").to_numpy(int)
    estimator = clr.ConditionalClassifier(condition="age > 0").fit(frame, np.array(labels)[codes])
    estimator.save(tmp_path / "m.json")
    frame.assign(y=np.array(cells)[codes]).to_csv(tmp_path / "t.csv", index=False)
    measured = json.loads(cli("evaluate", tmp_path / "m.json", tmp_path / "t.csv", "--json").out)
    assert measured["auc"] == pytest.approx(roc_auc_score(codes, estimator.decision_function(frame)))


def test_the_advice_on_labels_that_are_spelled_otherwise_works(cli, policies, tmp_path):
    frame, labels = policies[["age"]], policies["left"].map({"Yes": ">50K", "No": "<=50K"})
    estimator = clr.ConditionalClassifier(condition="age > 0").fit(frame, labels)
    estimator.save(tmp_path / "m.json")
    auc, y = roc_auc_score(labels, estimator.decision_function(frame)), (" " + labels + ".").astype("category")
    frame.assign(left=y).to_csv(tmp_path / "t.csv", index=False)
    command = "evaluate", tmp_path / "m.json", tmp_path / "t.csv", "--json"
    flags = shlex.split(cli(*command).err.split("command line with")[1].splitlines()[0])
    assert json.loads(cli(*command, *flags).out)["auc"] == pytest.approx(auc)
    with pytest.raises(ValueError, match="none of the model's classes") as refusal:
        estimator.evaluate(frame, y)
    renamed = eval(str(refusal.value).split("in Python with")[1].split(", and on")[0], {"pd": pd, "y": y})
    assert estimator.evaluate(frame, renamed).to_dict()["auc"] == pytest.approx(auc)


def test_explain_takes_a_class_in_any_letter_case(cli, policies, tmp_path):
    frame, model, table = policies[["age"]], tmp_path / "m.json", tmp_path / "t.csv"
    labels = np.array(["Low", "High", "HIGH"])[np.digitize(frame["age"], [-0.5, 0.5])]
    clr.SegmentedClassifier(1).fit(frame, labels).save(model)
    frame[:2].to_csv(table, index=False)
    for given, meant in [("low", "Low"), ("High", "High")]:
        assert set(cli("explain", model, table, "--label", given).frame()["class"]) == {meant}
    assert "must be one of" in cli("explain", model, table, "--label", "high").err


def test_a_third_label_is_named_and_a_count_gets_a_hint(cli, policies, tmp_path):
    policies.assign(left=policies["left"].mask(policies.index == 40, "Maybe")).to_csv(tmp_path / "t.csv", index=False)
    assert "row 41 holds 'Maybe', a third label" in cli("fit", tmp_path / "t.csv", "--target", "left").err
    assert "--family poisson" in cli("segment", tmp_path / "t.csv", "--target", "claims", "--quick").err


@pytest.mark.parametrize(
    ("common", "rare", "flags", "event"),
    [
        ("Yes", "no", [], "Yes"),
        ("TRUE", "false", [], "TRUE"),
        ("1", "2", ["--family", "binary"], "1"),
        ("stayed", "left", [], "left"),
        ("active", "lapsed", [], "lapsed"),
        ("Yes", "no", ["--event", "NO"], "no"),
        ("0", "1", ["--event", "0"], "0"),
    ],
)
def test_the_event_is_the_chosen_label_or_a_yes_or_else_the_rarer(cli, policies, tmp_path, common, rare, flags, event):
    table, model, labels = tmp_path / "t.csv", tmp_path / "m.json", np.where(policies["age"] > 0.8, rare, common)
    policies[["age"]].assign(state=labels).to_csv(table, index=False)
    assert cli("segment", table, "--target", "state", "--quick", "--out", model, *flags).status == 0
    predicted = cli("predict", model, table).frame(dtype={"label": str})
    assert (predicted["label"] == labels).mean() > 0.95
    assert ((predicted["prediction"] > 0.5) == (predicted["label"] == event)).all()
    assert predicted["prediction"].equals(predicted[f"probability_{event}"])


def test_constraints_have_flags_and_are_saved(cli, policies, tmp_path):
    table, model = tmp_path / "t.csv", tmp_path / "m.json"
    policies.drop(columns="left").to_csv(table, index=False)
    command = ["segment", table, "--target", "claims", "--quick"]
    assert (
        cli(*command, "--increasing", "years", "--decreasing", "age", "--require", "town", "--out", model).status == 0
    )
    estimator = clr.SegmentedRegressor.load(model)
    assert (estimator.monotonic_cst, estimator.require) == ({"years": 1, "age": -1}, ["town"])
    assert (estimator.predict(policies.assign(age=policies["age"] + 1)) <= estimator.predict(policies) + 1e-9).all()
    for flags, message in [
        (["--increasing", "agee"], "did you mean 'age'"),
        (["--increasing", "age", "--decreasing", "age"], "both --increasing and --decreasing"),
        (["--require", "age", "--ignore", "age"], "both --ignore and --require"),
        (["--require", "age", "--regress-on", "town"], "is in --require, so it must be in --regress-on too"),
        (["--increasing", "age", "--fitter", "ridge"], "--increasing or --decreasing conflicts with --fitter"),
        (["--increasing", "town"], "have no order"),
        (["--increasing", "town", "--order", "town", "Graz", "Wien"], "but lacks 'Linz'"),
        (["--order", "town", "Graz", "Linz"], "has no effect"),
        (["--event", "1"], "holds numbers"),
    ]:
        assert message in cli(*command, *flags).err


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_category_takes_its_order_from_a_flag_or_from_the_file(cli, policies, tmp_path, name):
    table, model, levels = tmp_path / name, tmp_path / "m.json", ["low", "unseen", "middle", "high"]
    band = pd.cut(policies["age"], [-9, -1, 1, 9], labels=["low", "middle", "high"]).cat.set_categories(levels)
    frame = pd.DataFrame({"band": band, "left": policies["left"], "cost": (policies["age"] + 0.3).abs()})
    frame.to_csv(table, index=False) if name == "t.csv" else frame.to_parquet(table)
    flags = ["--increasing", "band", "--decreasing", "left", *["--order", "band", *levels] * (name == "t.csv")]
    assert cli("segment", table, "--target", "cost", "--quick", "--out", model, *flags).status == 0
    grid = pd.DataFrame({"band": np.repeat(levels, 2), "left": ["Yes", "No"] * 4})
    predicted = clr.SegmentedRegressor.load(model).predict(grid).reshape(4, 2)
    assert (np.diff(predicted, axis=0) >= 0).all()
    assert (np.diff(predicted, axis=1) >= 0).all()
    assert predicted[-1, 0] > predicted[0, 0] + 0.5


def test_several_classes_go_from_a_file_through_every_command(cli, policies, tmp_path):
    table, model, labels = tmp_path / "t.csv", tmp_path / "m.json", policies["claims"].clip(upper=2)
    policies[["age", "town"]].assign(band=labels.map({0: "none", 1: "one", 2: "more"})).to_csv(table, index=False)
    fitted = cli("segment", table, "--target", "band", "--folds", 2, "--out", model, "--report", tmp_path / "r.html")
    assert (fitted.status, fitted.out) == (0, cli("show", model).out)
    estimator, predicted = clr.SegmentedClassifier.load(model), cli("predict", model, table).frame(dtype={"label": str})
    assert predicted["label"].tolist() == predicted["prediction"].tolist() == estimator.predict(policies).tolist()
    names = ["probability_more", "probability_none", "probability_one"]
    np.testing.assert_allclose(predicted[names], estimator.predict_proba(policies))
    accuracy = json.loads(cli("evaluate", model, table, "--json").out)["accuracy"]["value"]
    assert accuracy == pytest.approx((predicted["label"] == predicted["band"]).mean())
    assert "binary needs two labels" in cli("segment", table, "--target", "band", "--family", "binary").err
    policies[["age"]].assign(band=labels).to_csv(table, index=False)
    assert cli("segment", table, "--target", "band", "--family", "multinomial", "--quick", "--out", model).status == 0
    assert clr.SegmentedClassifier.load(model).classes_.tolist() == ["0", "1", "2"]
