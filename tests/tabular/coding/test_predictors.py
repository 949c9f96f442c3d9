import sqlite3

import numpy as np
import pandas as pd
import pytest

import torch_clr as clr
from torch_clr.tabular.coding import predictors
from torch_clr.tabular.fitting import training_table

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")


@pytest.fixture(scope="module")
def flights():
    random = np.random.default_rng(0)
    ranges = {"month": 12, "flight": 900, "customerID": 40, "gate_no": 9, "zip": 90, "NO": 99, "trips per month": 7}
    frame = pd.DataFrame({name: 1 + random.integers(most, size=400) for name, most in ranges.items()})
    frame["fare"], frame["cabin"] = random.lognormal(4, 1, 400), random.choice(list("abc"), 400)
    delay = 9 * (frame["month"] == 7) + 4 * np.log(frame["fare"]) + 3 * (frame["cabin"] == "c")
    return frame, delay + random.normal(0, 0.3, 400)


def test_every_column_is_offered_whatever_its_name_and_a_skewed_one_also_as_a_logarithm(flights):
    predictors = clr.tabular.Coding.of(flights[0], select=True).schema.predictors
    assert {each.column for each in predictors} == set(flights[0])
    assert [each.transform for each in predictors if each.column == "fare"] == [None, "log", "bend", "bend", "bend"]
    named = clr.tabular.Coding.of(flights[0], regress_on=["month", "flight"], select=True)
    assert named.predictor_names[:2] == ("month", "flight")


def test_the_knot_of_a_date_is_labelled_as_a_date():
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=101)})
    fitted = clr.SegmentedRegressor(1).fit(frame, np.abs(np.arange(101) - 50) + np.cos(np.arange(101)))
    label = "max(day - 2024-02-20, 0)"
    assert label in set(fitted.predictor_names_) & set(fitted.coding_.predictor_names)
    assert fitted.to_dict()["rules"][0]["coef"][label] == pytest.approx(2, abs=0.1)


def test_a_month_that_matters_is_chosen_and_works_in_files_and_sql(flights, tmp_path):
    frame, delay = flights
    fitted = clr.ConditionalRegressor(condition="always true", select=True).fit(frame, delay)
    slopes = dict(zip(fitted.predictor_names_, fitted.coef_, strict=True))
    assert (slopes["month == 7"] - slopes["month == 6"], slopes["log(fare)"]) == pytest.approx((9, 4), abs=0.2)
    fitted.save(tmp_path / "model.json")
    assert (clr.ConditionalRegressor.load(tmp_path / "model.json").predict(frame) == fitted.predict(frame)).all()
    database = sqlite3.connect(":memory:")
    frame.to_sql("flights", database)
    served = pd.read_sql(f"SELECT {fitted.to_sql().prediction} AS prediction FROM flights", database)
    np.testing.assert_allclose(served["prediction"], fitted.predict(frame))


@pytest.mark.parametrize(("rows", "has_bends"), [(60, False), (200, True)])
def test_bends_are_offered_only_if_the_rows_outnumber_the_candidates(rows, has_bends):
    frame = pd.DataFrame(np.random.default_rng(0).uniform(size=(rows, 30))).add_prefix("c")
    names = clr.tabular.Coding.of(frame, select=True).predictor_names
    assert set(frame) <= set(names)
    assert any(name.startswith("max(") for name in names) == has_bends


def test_a_large_table_keeps_the_curves_that_matter(monkeypatch):
    monkeypatch.setattr(predictors, "_FEW_VALUES", 2000)
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(1000, 12))).add_prefix("c")
    z = 20 * frame.iloc[:, :6].sum(axis=1) + frame.c9.abs() + 0.3 * random.normal(size=1000)
    fitted = clr.SegmentedRegressor(1).fit(frame, z)
    assert {name.split("(")[1].split()[0].strip(",") for name in fitted.predictor_names_ if "max(" in name} == {"c9"}
    assert np.std(fitted.predict(frame) - z) < 0.32


def test_a_table_past_the_limit_is_refused_with_a_way_out(monkeypatch):
    monkeypatch.setattr(training_table, "_MOST_VALUES", 8800)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, 3)), columns=["a", "b", "z"])
    with pytest.raises(ValueError, match=r"1,000 rows are past the limit of 400 .* of 100$"):
        clr.SegmentedRegressor().fit(frame[["a", "b"]], frame.z)
    assert clr.SegmentedRegressor().fit_chunks([frame], "z", sample_rows=100).model_.rows == 1000
