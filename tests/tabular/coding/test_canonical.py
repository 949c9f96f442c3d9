"""The rule depends on the content of a table, and not on how it is laid out."""

import numpy as np
import pandas as pd
import pytest

from torch_clr import ConditionalRegressor
from torch_clr.tabular.coding.canonical import Canonical
from torch_clr.tabular.coding.coded import CodedRows, distinct_rows


@pytest.fixture(scope="module")
def original(mixed_table):
    frame, target, _ = mixed_table(150, seed=3)
    return ConditionalRegressor(0.3).fit(frame, target), frame, target


def test_the_same_seed_gives_the_same_model(original):
    estimator, frame, target = original
    assert ConditionalRegressor(0.3).fit(frame, target).model_ == estimator.model_


def test_names_order_and_units_change_only_the_printed_text(original):
    estimator, frame, target = original
    changed = frame.assign(size=frame["size"] + 1e9, depth=frame["depth"] * 1e7)
    changed["city"] = frame["city"].map({"NA": "z", "None": "y", "l'Aquila": "x", '<b>"x"</b>': "w"})
    changed = changed.iloc[:, ::-1].set_axis(["é", "a > b", 3, "x y", "'"], axis=1)
    other = ConditionalRegressor(0.3).fit(changed[::-1], target[::-1])
    np.testing.assert_array_equal(other.covers(changed), estimator.covers(frame))
    np.testing.assert_allclose(other.predict(changed), estimator.predict(frame), atol=1e-4)


def weighted_and_repeated(frame, target, **arguments):
    weight = np.random.default_rng(0).integers(0, 4, len(frame))
    repeated = np.random.default_rng(1).permutation(np.repeat(np.arange(len(frame)), weight))
    one = ConditionalRegressor(0.3, **arguments).fit(frame, target, sample_weight=weight)
    return weight, one, ConditionalRegressor(0.3, **arguments).fit(frame.iloc[repeated], target.iloc[repeated])


def test_integer_weights_act_as_repeated_rows(mixed_table):
    frame, target, _ = mixed_table(120, seed=4)
    weight, one, two = weighted_and_repeated(frame, target)
    assert one.condition_ == two.condition_
    np.testing.assert_allclose(one.predict(frame), two.predict(frame), rtol=1e-9)
    scaled = ConditionalRegressor(0.3).fit(frame, target, sample_weight=weight / 1024)
    assert scaled.condition_ == one.condition_
    assert np.average(one.covers(frame), weights=weight) >= 0.3


def test_repeated_rows_share_a_fold(mixed_table):
    _, one, two = weighted_and_repeated(*mixed_table(120, seed=4)[:2], folds=2)
    assert (one.figures_.error, one.figures_.rules) == (two.figures_.error, two.figures_.rules)


@pytest.mark.parametrize("seed", range(5))
def test_the_search_is_given_the_same_rows_whatever_the_layout(seed):
    random = np.random.default_rng(seed)
    cells = np.column_stack([random.integers(0, 4, (200, 3)), random.normal(size=200).round(1)])
    cells[random.random(cells.shape) < 0.05] = np.nan
    target, categorical = random.integers(0, 5, 200) * 1.0, np.array([True, False, False, False])

    def prepared(cells, target, categorical):
        rows = CodedRows(cells, np.nan_to_num(cells[:, :0]), target, np.ones(200))
        return Canonical(rows, distinct_rows(cells, target)[1], categorical, np.ones(4, bool), 0, np.zeros(0, bool))

    rows, columns = random.permutation(200), random.permutation(4)
    changed = cells * [-1, 1e7, 1, 1] + [3, 0, 1e9, 0]
    one, two = (
        prepared(cells, target, categorical),
        prepared(changed[rows][:, columns], target[rows], categorical[columns]),
    )
    np.testing.assert_array_equal(one.row_of[rows], two.row_of)
    first, second = (
        pd.DataFrame(table.cells(own, np.unique(table.row_of, return_index=True)[1])).rank()
        for table, own in ((one, cells), (two, changed[rows][:, columns]))
    )
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(one.rows.target[one.row_of], target)
