import copy
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from torch_clr import ConditionalRegressor


def check_in_sqlite(estimator, frame):
    sql = estimator.to_sql()
    with closing(sqlite3.connect(":memory:")) as database:
        frame.rename(columns=str).to_sql("flats", database, index=False)
        rows = database.execute(f"SELECT {sql.condition}, NOT {sql.condition}, {sql.prediction} FROM flats").fetchall()
    inside, outside, prediction = np.array(rows, float).T
    np.testing.assert_array_equal(inside, estimator.covers(frame))
    np.testing.assert_array_equal(outside, ~estimator.covers(frame))
    np.testing.assert_allclose(prediction, estimator.predict(frame), rtol=0, atol=1e-9)


@pytest.mark.parametrize("outside", ["global", "nan"])
def test_missing_cells_dates_and_quotes(awkward_fit, outside):
    estimator, frame = awkward_fit
    check_in_sqlite(copy.copy(estimator).set_params(outside=outside), frame)


def test_a_searched_rule(planted_fit):
    check_in_sqlite(*planted_fit[:2])


@pytest.mark.parametrize("mu", [0.3, 1.0])
def test_time_zones_and_integer_categories(quick_search, mu):
    times = pd.date_range("2024-03-30", periods=60, freq="47min", tz="Europe/Paris")
    frame = pd.DataFrame({"time": times, "code": pd.Categorical([1, 2, 3] * 20)})
    estimator = ConditionalRegressor(mu, condition_on=["time"], regress_on=["code"])
    check_in_sqlite(estimator.fit(frame, np.arange(60.0) ** 2), frame)
