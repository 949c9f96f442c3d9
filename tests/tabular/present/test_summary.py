"""What is printed, applied by hand, is the model."""

import itertools
import json
import operator
import re

import numpy as np
import pandas as pd
import pytest

from torch_clr import ConditionalRegressor, Split


def check_by_hand(estimator, frame, by_hand):
    typical = {name: estimator.model_.column(str(name)).typical for name in frame if frame[name].isna().any()}
    rules = [*estimator.rules_, estimator.model_.fallback]
    ranges = estimator.to_dict()["training_ranges"]
    holds = [by_hand(str(rule.condition), frame) for rule in rules]
    # The terms read a column within its training range, and `beyond` is what that leaves of the cell.
    filled = frame.fillna(typical)
    values = []
    for rule in rules:
        text, cells = estimator.equation(rule).split(" = ", 1)[1], filled.copy()
        for name in re.findall(r"beyond\((\w+)\)", text):
            cells[name] = filled[name].clip(*ranges[name])
            cells[f"beyond_{name}"] = filled[name] - cells[name]
        values.append(by_hand(re.sub(r"beyond\((\w+)\)", r"beyond_\1", text), cells))
    np.testing.assert_array_equal(np.any(holds[:-1], axis=0), estimator.covers(frame))
    tolerance = 1e-5 * (len(estimator.coef_) + 1) * estimator.model_.target_spread
    np.testing.assert_allclose(np.select(holds, values), estimator.predict(frame), rtol=0, atol=tolerance)


def test_a_searched_rule(planted_fit, mixed_table, by_hand):
    estimator = planted_fit[0]
    check_by_hand(estimator, mixed_table(seed=5)[0], by_hand)
    thresholds = [literal.value for term in estimator.condition_.terms for literal in term.literals]
    assert all(value == round(value, 3) for value in thresholds if isinstance(value, float))


def test_every_kind_of_literal_and_name(awkward_fit, by_hand):
    estimator, frame = awkward_fit
    check_by_hand(estimator, frame, by_hand)
    assert set(estimator.segment_of(frame)) == {-1, 0, 1}
    assert " < `7` <= " in str(estimator.condition_)
    assert "is missing" in str(estimator.condition_)


def test_a_column_near_a_billion_gets_enough_digits(mixed_table, by_hand, quick_search):
    frame, target, _ = mixed_table()
    frame = frame.assign(size=frame["size"] + 1e9, depth=frame["depth"] * 1e-7)
    check_by_hand(ConditionalRegressor(0.3).fit(frame, target), frame, by_hand)


def test_one_wild_target_does_not_round_the_equation_away(usual_table, by_hand):
    frame, target = usual_table()
    target[frame["a"].idxmin()] = 1e8
    estimator, inside = ConditionalRegressor(condition="a > 0").fit(frame, target), frame[frame["a"] > 0]
    np.testing.assert_allclose(
        by_hand(estimator.equation().split(" = ")[1], inside), estimator.predict(inside), atol=1e-3
    )


def test_a_long_set_is_wrapped_and_still_parses():
    shops = [f"shop, no. {number}" for number in range(40)]
    frame = pd.DataFrame({"shop": shops * 5, "x": np.cos(np.arange(200))})
    estimator = ConditionalRegressor(condition=f"shop in {set(shops[:25])}").fit(frame, np.sin(np.arange(200)))
    text = estimator.summary().split("\n", 1)[1].split("the fit is")[0]
    assert max(map(len, text.splitlines())) <= 100
    assert ConditionalRegressor(condition=text).fit(frame, frame["x"] ** 2).condition_ == estimator.condition_


def fit_with_threshold(replace_search, cells, threshold):
    segment = ((Split(0, "<=", threshold),),)
    replace_search(lambda *_, **__: [segment])
    frame = pd.DataFrame({"c": cells}).loc[[0, 1] * 15]
    return ConditionalRegressor(regress_on=[]).fit(frame, np.arange(30.0)), frame


def test_a_float32_cell_is_not_split_from_its_printed_value():
    frame = pd.DataFrame({"c": np.float32([0.3, 0.4] * 15)})
    estimator = ConditionalRegressor(regress_on=[]).fit(frame, np.arange(30.0) * (frame["c"] + 1) ** 20)
    assert str(estimator.condition_) == "c <= 0.35"
    np.testing.assert_array_equal(estimator.covers(frame), frame["c"] <= np.float32(0.3))


@pytest.mark.parametrize(
    ("cells", "printed"),
    [
        (["1970-01-11 00:00", "1970-01-12 00:00"], "1970-01-11"),
        (["1970-01-11 02:10", "1970-01-11 03:20"], "1970-01-11 03:00:00"),
        (["1970-01-11 03:10+01:00", "1970-01-11 04:20+01:00"], "1970-01-11 03:00:00+00:00"),
    ],
)
def test_date_thresholds_are_round(replace_search, cells, printed):
    estimator, _ = fit_with_threshold(replace_search, pd.to_datetime(cells), 10.1234567)
    assert str(estimator.condition_) == f"c <= '{printed}'"


def test_the_summary_and_its_dictionary_agree(planted_fit):
    estimator = planted_fit[0]
    text, values = estimator.summary(), json.loads(json.dumps(estimator.to_dict(), allow_nan=False))
    rule, held_out = values["rules"][0], values["held_out"]
    assert rule["equation"].startswith("price = ")
    assert rule["coef"] == dict(zip(estimator.predictor_names_, estimator.coef_, strict=True))
    for piece in (rule["equation"], rule["terms"][0]["condition"], held_out["statement"]):
        assert piece in text
    for name in ("error", "global_error", "global_error_all"):
        assert "{value:.4g} ({low:.4g} to {high:.4g})".format(**held_out[name]) in text


@pytest.mark.parametrize(("outside", "heading"), [("global", "Elsewhere"), ("nan", "For comparison")])
def test_the_global_fit_is_said_to_predict_only_if_it_does(usual_table, outside, heading):
    estimator = ConditionalRegressor(condition="a > 0", outside=outside).fit(*usual_table())
    assert f"{heading}, the global fit" in estimator.summary()
    assert estimator.to_dict()["mu"] is None


def test_the_covered_rows_are_contrasted_only_where_they_differ():
    rows = np.arange(400)
    frame = pd.DataFrame({"a": rows, "even": rows % 4, "rare": 1.0 * ((rows < 200) & (rows % 3 == 0))})
    estimator = ConditionalRegressor(condition="a < 200").fit(frame, np.sin(rows))
    _, first, second = estimator.model_.contrasts
    assert (first.column, second.column, abs(second.covered - second.rest)) == ("a", "rare", pytest.approx(0.335))


def implies(term, other):
    """Whether each literal of `other` follows from one of `term`."""

    def follows(weak, strong):
        if (weak.column, weak.operator) != (strong.column, strong.operator):
            return (weak.column, weak.operator, strong.operator) == (
                strong.column,
                "!=",
                "==",
            ) and weak.value != strong.value
        tighter = {"<=": operator.le, ">": operator.ge}.get(weak.operator, operator.eq)
        return tighter(strong.value, weak.value)

    return all(any(follows(weak, strong) for strong in term.literals) for weak in other.literals)


def test_bounds_are_merged_and_no_term_is_implied_by_another(planted_fit):
    for rule in planted_fit[0].candidates_:
        terms = rule.condition.terms
        assert not any(implies(*pair) for pair in itertools.permutations(terms, 2))
        for term in terms:
            bounds = [(literal.column, literal.operator) for literal in term.literals if literal.operator != "!="]
            assert len(set(bounds)) == len(bounds)
