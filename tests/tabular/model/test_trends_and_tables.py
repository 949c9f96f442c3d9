"""Every form of a model with fences, trends beyond the training range and tables of effects."""

import json
import pickle
from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from tests.tabular.handmade import coded_rows, expected, handmade, new_table, training_table, with_model
from torch_clr.tabular.fitting.used_labels import with_used_labels

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")

USUAL = {"area": 80.0, "age": 45.0, "day": pd.Timestamp("2024-08-01"), "shop": "shop 7", "store": 120.0, "month": 5.0}


def without_unused_labels(estimator, frame):
    return with_model(estimator, **vars_of(with_used_labels(estimator.model_, coded_rows(estimator.model_, frame))))


def vars_of(model):
    return {name: getattr(model, name) for name in ("columns", "predictors", "rules", "global_fit", "candidates")}


def test_every_form_predicts_what_the_description_says(tmp_path):
    estimator, frame = handmade(), new_table()
    estimator.save(tmp_path / "model.json")
    for other in (estimator, type(estimator).load(tmp_path / "model.json"), pickle.loads(pickle.dumps(estimator))):
        np.testing.assert_allclose(other.predict(frame), expected(frame), atol=1e-9)
        np.testing.assert_array_equal(other.unusual(frame), estimator.unusual(frame))
    served = estimator.to_rule_model()(*estimator.coding_.tensors(frame)).prediction
    np.testing.assert_allclose(served.detach(), expected(frame), atol=1e-9)
    module = pickle.loads(pickle.dumps(handmade(one_rule=True).to_module()))
    large = frame[~(frame["area"] <= 50)]
    np.testing.assert_allclose(module(*module.coding.tensors(large))[0].detach(), expected(large), atol=1e-9)


def test_shapley_values_are_those_of_enumerating_the_coalitions():
    frame, baseline = new_table()[[*USUAL]].iloc[[3, 7, 9, 12]], pd.DataFrame([USUAL])
    explanation = handmade().explain(frame, baseline)
    masks = (np.arange(64)[:, None] >> np.arange(6) & 1).astype(bool)
    for row, values in enumerate(explanation.values):
        mixed = (
            frame.iloc[[row] * 64].reset_index(drop=True).where(masks, baseline.iloc[[0] * 64].reset_index(drop=True))
        )
        worth, orders = expected(mixed), np.array(list(permutations(range(6))))
        after = (1 << orders).cumsum(1)
        gains = np.bincount(orders.ravel(), (worth[after] - worth[after - (1 << orders)]).ravel()) / len(orders)
        np.testing.assert_allclose(values, gains, atol=1e-9)
    typical = handmade().explain(new_table())
    np.testing.assert_allclose(typical.base_value + typical.values.sum(1), expected(new_table()), atol=1e-9)


@pytest.mark.parametrize(
    ("cells", "is_unusual"),
    [
        ({}, False),
        ({"age": 999}, False),
        ({"age": np.nan}, False),
        ({"age": 4500}, True),
        ({"age": -9999}, True),
        ({"area": 5000}, True),
        ({"month": 99}, True),
        ({"area": 15}, False),
        ({"area": -40}, True),
        ({"area": 250}, True),
        ({"day": pd.Timestamp("2023-12-01")}, False),
        ({"day": pd.Timestamp("2023-01-01")}, True),
        ({"shop": "new"}, True),
        ({"shop": None}, False),
        ({"store": 140}, True),
    ],
    ids=str,
)
def test_which_rows_are_unusual(cells, is_unusual):
    for estimator in (handmade(), without_unused_labels(handmade(), training_table())):
        assert estimator.unusual(pd.DataFrame([USUAL | cells])).tolist() == [is_unusual]


def test_a_level_of_a_shared_table_is_known_to_a_segment_that_had_no_row_of_it():
    frame = training_table(500)
    absent = sorted(set(frame["shop"][1:]) - set(frame["shop"][(frame["age"] <= 60) & (frame["area"] > 50)]))
    assert len(absent) > 50
    assert not handmade(500).unusual(pd.DataFrame([USUAL | {"shop": shop} for shop in absent])).any()


def test_an_unseen_level_is_no_surprise_where_many_training_rows_had_no_effect():
    frame = training_table()
    frame.loc[:99, "shop"] = "secret shop"
    model = handmade().model_
    rows = coded_rows(model, frame)
    # Each of these rows has a shop of its own.
    shop = model.column("shop")
    rows.cells[:100, model.place("shop")] = len(shop.levels) + np.arange(100)
    shop = replace(shop, levels=(*shop.levels, *(f"secret {number}" for number in range(100))))
    model = replace(model, columns=tuple(shop if each.name == "shop" else each for each in model.columns))
    estimator = with_model(handmade(), **vars_of(with_used_labels(model, rows)))
    assert not estimator.unusual(pd.DataFrame([USUAL | {"shop": "new"}])).any()


def test_the_levels_of_a_used_table_stay_and_an_unused_table_goes():
    estimator = without_unused_labels(handmade(), training_table())
    assert b"secret" in pickle.dumps(handmade())
    assert b"secret" not in pickle.dumps(estimator)
    assert "secret" not in json.dumps(handmade().to_dict()) + handmade().summary() + handmade().to_sql().prediction
    assert set(handmade().predictor_names_) - set(estimator.predictor_names_) == {"effect3(shop)"}
    np.testing.assert_allclose(estimator.predict(new_table()), expected(new_table()), atol=1e-9)


@pytest.mark.parametrize(
    ("part", "place", "changes", "message"),
    [
        ("predictors", 1, {"ends": None}, r"'beyond\(area\)' needs the two ends"),
        ("predictors", 1, {"ends": [2, 1]}, "in rising order"),
        ("predictors", 2, {"ends": [1, 2]}, "has ends, which its transform does not take"),
        ("predictors", 6, {"effects": []}, r"'effect\(shop\)' has an empty table"),
        ("predictors", 6, {"effects": [["elsewhere", 1]]}, "'elsewhere' is not a value of the category column 'shop'"),
        ("predictors", 6, {"effects": [["shop 1", 1], ["shop 1", 2]]}, "lists a level twice"),
        ("predictors", 6, {"column": "day"}, "does not suit a date column"),
        ("predictors", 7, {"number": 1}, "have the same number"),
        ("predictors", 9, {"effects": [["x", 1]]}, "'x' is not a value of the number column 'store'"),
        ("columns", 0, {"fences": [2, 1]}, "fences of the column 'area' are not in rising order"),
        ("columns", 3, {"fences": [0, None]}, "'shop' has fences"),
    ],
)
def test_a_file_whose_parts_do_not_fit_is_refused(tmp_path, part, place, changes, message):
    handmade().save(path := tmp_path / "model.json")
    document = json.loads(path.read_text(encoding="utf-8")) | {"checksum": None}
    document["model"][part][place] |= changes
    path.write_text(json.dumps(document), encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        type(handmade()).load(path)
