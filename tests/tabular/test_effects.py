"""The table of effects, read as the manual says, gives the model's predictions."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import torch_clr as clr
from experiments.rating_tables import added_up
from tests.tabular.handmade import expected, handmade, new_table, with_model
from tests.tabular.present.test_report import Page
from torch_clr.cli import main
from torch_clr.tabular import plot_effects, write_report

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")

ZONES = {"north": 0, "south": 0.3, "east": -0.3, "=1+1": 0.6}


def policies(seed=0, rows=900):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "value": np.exp(random.normal(3, 0.8, rows)),
            "age": random.uniform(18, 80, rows).round(),
            "zone": random.choice(list(ZONES), rows, p=[0.4, 0.2, 0.2, 0.2]),
            "young": random.random(rows) < 0.4,
            "noise": random.normal(size=rows),
        }
    )
    linear = 0.5 * np.log(frame["value"]) + 0.03 * abs(frame["age"] - 50) + frame["zone"].map(ZONES) - 2
    linear += np.where(frame["young"], 0.04 * (frame["age"] - 50), 0)
    frame.loc[:40, "age"] = np.nan
    return frame, linear.to_numpy(), random


@pytest.fixture(scope="module")
def priced():
    frame, linear, random = policies()
    cost = pd.Series(random.gamma(50, np.exp(linear) / 50), name="cost")
    return clr.SegmentedRegressor(3, family="gamma", folds=2).fit(frame, cost), frame, cost


@pytest.mark.parametrize("one_rule", [False, True])
def test_the_effects_add_up_at_and_beyond_every_limit_and_fence(one_rule):
    estimator, frame = handmade(one_rule=one_rule), new_table()
    frame = frame.assign(store=frame["store"].round())
    total = added_up(estimator.effects(), frame, estimator.segment_of(frame) + 1)
    np.testing.assert_allclose(total, estimator.predict(frame) if one_rule else expected(frame), atol=1e-8)


def test_a_rating_table_multiplies_out(priced):
    estimator, frame = priced[0], policies(1)[0]
    frame.loc[:9, "zone"], frame.loc[10:19, "zone"] = "new", None
    frame.loc[50:54, "value"] = [1e-3, 1e3, 1e6, 0, -5]
    assert len(estimator.rules_) > 1
    assert "log(value)" in estimator.equation()
    for effects, tolerance in [(estimator.effects(), 1e-3), (estimator.effects(frame), 1e-12)]:
        assert list(effects) == ["segment", "column", "value", "effect", "factor"]
        factors = effects.assign(effect=np.log(effects["factor"]))
        product = np.exp(added_up(factors, frame, estimator.segment_of(frame) + 1))
        np.testing.assert_allclose(product, estimator.predict(frame), rtol=tolerance)


def test_a_number_is_listed_only_where_the_training_rows_lie(priced):
    estimator, frame, _ = priced
    effects = estimator.effects()
    for name in ("age", "value"):
        values = effects["value"][effects["column"] == name]
        listed = values[values.map(pd.api.types.is_number)]
        assert 0 <= listed.min() < listed.max() <= 1.02 * frame[name].max()
        assert not values.astype(str).str.contains("-").any()
    lines = handmade().effects().query("segment == 1 and column == 'area'").set_index("value")["effect"]
    assert lines.to_dict() == pytest.approx(
        {
            20: 0,
            70: 0,
            120: 25,
            "(each unit below, for the next 200)": -0.25,
            "(more than 1020 units below)": 0,
            "(each unit above, for the next 200)": 0.25,
            "(more than 1880 units above)": 0,
            "(missing)": 0,
        }
    )


def test_the_base_is_named_and_has_no_effect(priced):
    estimator, frame, _ = priced
    effects = estimator.effects().query("segment == 1")
    assert f"age = {frame['age'].median():g}" in effects["value"].iloc[0]
    assert "zone = 'north'" in effects["value"].iloc[0]
    zones = effects.query("column == 'zone'").set_index("value")["factor"]
    assert set(zones.index) == {*frame["zone"], "(other)", "(missing)"}
    assert (zones["north"], zones["=1+1"]) == (1, pytest.approx(np.exp(0.6), rel=0.05))
    assert "noise" not in set(effects["column"])


@pytest.mark.parametrize("outside", ["rest", "nan"])
def test_the_other_rows_have_effects_if_they_are_predicted(outside):
    frame, linear, random = policies()
    estimator = clr.ConditionalRegressor(condition="age > 40", outside=outside, select=False)
    effects = estimator.fit(frame, linear + random.normal(0, 0.1, len(frame))).effects()
    assert (set(effects["segment"]), "factor" in effects) == ({0, 1} if outside == "rest" else {1}, False)
    far = frame.assign(value=100 * frame["value"] - 2000, age=3 * frame["age"])
    total = added_up(effects, far, estimator.segment_of(far) + 1)
    np.testing.assert_allclose(total, np.nan_to_num(estimator.predict(far)), atol=1e-8)


def test_a_classifier_has_factors_on_the_odds():
    frame, linear, random = policies()
    estimator = clr.SegmentedClassifier(2).fit(frame, random.logistic(size=len(frame)) < 2 * linear)
    total = added_up(estimator.effects(frame), frame, estimator.segment_of(frame) + 1)
    np.testing.assert_allclose(total, estimator.decision_function(frame), atol=1e-10)
    assert "factor on the odds of" in estimator.summary()


def test_a_ceiling_and_a_level_with_a_reserved_name_are_told_apart():
    assert with_model(handmade(), ceiling=30.0).effects().query("column == '(ceiling)'")["effect"].tolist() == [30] * 3
    frame = pd.DataFrame({"kind": ["a", "a", "(other)"] * 20})
    estimator = clr.SegmentedRegressor(1).fit(frame, np.tile([1, 1.1, 5], 20))
    assert estimator.effects()["value"].tolist()[1:] == ["a", "(other)", "((other))", "(missing)"]


def test_the_command_writes_the_table_as_text_and_replaces_no_other_file(priced, tmp_path):
    model, out = tmp_path / "m.json", tmp_path / "e.csv"
    priced[0].save(model)
    for _ in range(2):
        assert main(["show", str(model), "--effects", str(out)]) == 0
    written, effects = pd.read_csv(out), priced[0].effects()
    np.testing.assert_allclose(written[["segment", "effect", "factor"]], effects[["segment", "effect", "factor"]])
    assert "'=1+1" in set(written["value"])
    out.write_text("segment,mine\n1,2\n")
    assert main(["show", str(model), "--effects", str(out)]) != 0
    assert out.read_text() == "segment,mine\n1,2\n"


def test_a_curve_is_the_change_of_the_prediction_and_the_bars_count_the_rows(priced):
    estimator, frame, _ = priced
    figure = Figure()
    assert plot_effects(estimator, ["age", "zone"], ax=figure.subplots(1, 2)) is figure
    segments = estimator.segment_of(frame)
    for segment, curve in enumerate(figure.axes[0].get_legend_handles_labels()[0]):
        ages, drawn = curve.get_data()
        rows = frame[segments == segment].iloc[[0] * len(ages)].assign(age=ages)
        own = estimator.segment_of(rows) == segment
        assert np.ptp((np.log(estimator.predict(rows)) - drawn)[own]) < 1e-9
    heights = sum(each.get_data().values[::2] - each.get_data().baseline[::2] for each in figure.axes[1].patches)
    counts = frame["zone"].value_counts()[[each.get_text() for each in figure.axes[1].get_xticklabels()]]
    np.testing.assert_allclose(heights / heights.sum(), counts / len(frame), atol=1e-3)
    with pytest.raises(ValueError, match="no equation reads the column 'noise'"):
        plot_effects(estimator, ["noise"])


def test_actual_and_expected_are_the_means_of_the_held_out_rows(priced):
    estimator, frame, cost = priced
    rows = frame.assign(actual=cost, expected=estimator.held_out_.predicted)
    bands = {(each.column, each.label): each for each in estimator.figures_.by_column}
    low, high = next(label for column, label in bands if column == "noise" and "," in label)[1:-1].split(",")
    for key, own in [
        (("zone", "south"), rows["zone"] == "south"),
        (("age", "(missing)"), rows["age"].isna()),
        (("noise", f"({low},{high}]"), rows["noise"].between(float(low), float(high), "right")),
    ]:
        found = bands[key].share, bands[key].observed.value, bands[key].predicted
        assert found == pytest.approx([own.mean(), *rows[own][["actual", "expected"]].mean()])
    for name in frame:
        assert sum(each.share for (column, _), each in bands.items() if column == name) == pytest.approx(1)


def test_the_report_marks_a_column_that_new_rows_follow_otherwise(priced, tmp_path):
    estimator, frame, cost = priced
    evaluation = estimator.evaluate(frame, cost * np.where(frame["zone"] == "east", 1.3, 1))
    write_report(estimator, tmp_path / "r.html", evaluation=evaluation)
    text = Page(tmp_path / "r.html").text
    assert text.index("What each column does") < text.index("log(cost) = ") < text.index("Actual against expected")
    east = next(each for each in evaluation.by_column if each.label == "east")
    assert east.observed.low < 1.3 * east.predicted < east.observed.high
    assert f"{east.predicted:.4g} {east.observed.value / east.predicted:.2f} *" in text


def test_the_summary_names_the_constraints_and_the_effects_keep_them():
    frame, linear, random = policies(rows=400)
    estimator = clr.SegmentedRegressor(2, monotonic_cst={"age": -1}, require=["noise"])
    estimator.fit(frame, linear + random.normal(0, 0.1, len(frame)))
    assert "never rises as age goes up. Required in every equation: noise." in " ".join(estimator.summary().split())
    assert estimator.to_dict()["monotonic_cst"] == {"age": -1}
    effects = estimator.effects()
    assert "noise" in set(effects["column"])
    for _, lines in effects[(effects["column"] == "age") & effects["value"].map(pd.api.types.is_number)].groupby(
        "segment"
    ):
        assert (np.diff(lines["effect"]) <= 1e-12).all()
