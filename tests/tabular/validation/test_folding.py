"""Folds by group, by time and by a splitter, and rows that are kept back."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold, KFold, PredefinedSplit, ShuffleSplit, TimeSeriesSplit

from torch_clr import ConditionalRegressor, FitWarning
from torch_clr.tabular.fitting.find_conditions import ConditionFinder


@pytest.fixture
def searched(quick_search, monkeypatch):
    """Fit a table whose target numbers its rows. Gives the estimator, the rows of each search, and their blocks."""
    seen, search = [], ConditionFinder.first_rules

    def spy(finder, rows, weights, mus):
        order = np.argsort(rows.target)
        seen[:] = weights[:, order], None if finder.blocks is None else finder.blocks[order]
        return search(finder, rows, weights, mus)

    def fit(related=None, **arguments):
        x = np.random.default_rng(0).normal(size=(120, 2))
        return ConditionalRegressor(**arguments).fit(x, np.arange(120.0), **(related or {})), *seen

    monkeypatch.setattr(ConditionFinder, "first_rules", spy)
    return fit


@pytest.mark.filterwarnings("ignore:Near copies")
def test_intervals_hold_new_units_of_a_panel_with_groups_or_near_copies():
    unit = np.repeat(np.arange(540), 12)
    train = unit < 40

    def held(seed, groups=None):
        """Each unit has nearly identical rows, and an effect of its own that no column explains."""
        random = np.random.default_rng(seed)
        x = random.normal(size=(540, 4))[unit] + 0.05 * random.normal(size=(len(unit), 4))
        z = x[:, 0] - x[:, 1] + random.normal(size=540)[unit] + 0.1 * random.normal(size=len(unit))
        estimator = ConditionalRegressor(0.4, folds=5).fit(x[train], z[train], groups=groups)
        new = ~train & estimator.covers(x)
        low, high = estimator.predict_interval(x[new]).T
        return np.mean((low <= z[new]) & (z[new] <= high))

    assert np.mean([held(seed, unit[train]) for seed in range(3)]) >= 0.85
    assert held(0) >= 0.85


@pytest.mark.parametrize("arguments", [{"folds": 4}, {"folds": GroupKFold(3)}, {"confirm": 0.25}, {"resamples": 3}])
def test_a_group_is_never_split(searched, arguments):
    shop = np.array(list("abcdefghijkl")).repeat(10)
    estimator, weights, blocks = searched({"groups": shop}, **arguments)
    assert (weights == 0).any()
    assert (np.ptp(weights.reshape(len(weights), 12, 10), axis=2) == 0).all()
    assert len(set(zip(shop, blocks, strict=True))) == len(set(blocks)) == 12
    if estimator.figures_:
        assert ("GroupKFold" if isinstance(arguments.get("folds"), GroupKFold) else "by group") in estimator.summary()


@pytest.mark.parametrize("how", ["dates", "splitter"])
@pytest.mark.parametrize("confirm", [None, 0.2])
def test_only_earlier_rows_predict_later_ones(searched, how, confirm):
    days = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(120) // 3, "D"))
    related, folds = ({"time": days}, 3) if how == "dates" else ({}, TimeSeriesSplit(3))
    estimator, weights, _ = searched(related, folds=folds, confirm=confirm)
    counts = (weights > 0).sum(1)
    assert all((weight[:count] > 0).all() for weight, count in zip(weights, counts, strict=True))
    assert counts.tolist() == ([96] if confirm else [120, 60, 78, 99] if how == "dates" else [120, 30, 60, 90])
    np.testing.assert_array_equal(estimator.held_out_.row, np.arange(counts.min(), 120))
    assert ("by time" if how == "dates" or confirm else "TimeSeriesSplit") in estimator.summary()


def test_a_splitter_sees_the_rows_as_they_were_given(searched, tmp_path):
    weight = np.arange(120) >= 6
    splitter = PredefinedSplit(np.arange(120) % 3)
    estimator, weights, _ = searched({"sample_weight": weight}, folds=splitter)
    np.testing.assert_array_equal(weights[1:] == 0, np.arange(114) % 3 == np.arange(3)[:, None])
    estimator.save(tmp_path / "model.json")
    assert ConditionalRegressor.load(tmp_path / "model.json").summary() == estimator.summary()


def test_testing_a_row_again_does_not_narrow_the_interval(usual_table):
    frame, target = usual_table()
    once, often = (
        ConditionalRegressor(condition="a > 0", folds=folds).fit(frame, target).figures_.error
        for folds in (5, ShuffleSplit(12, test_size=0.5, random_state=0))
    )
    assert often.high / often.low == pytest.approx(once.high / once.low, rel=0.04)


@pytest.mark.parametrize(
    ("related", "arguments", "message"),
    [
        ({"groups": [1] * 119}, {}, "groups must have one value for each of the 120 rows"),
        ({"groups": [1] * 119 + [None]}, {}, "row 119"),
        ({"groups": [1] * 120, "time": [1] * 120}, {}, "not both"),
        ({"time": "day"}, {}, r"not a name: pass time=table\['day'\]"),
        ({"time": ["early", "late"] * 60}, {}, "numbers or dates"),
        ({"time": range(120)}, {"folds": TimeSeriesSplit()}, "not a splitter"),
        ({}, {"folds": [(np.arange(100), np.arange(90, 120))]}, "train on others"),
        ({"groups": [1] * 120}, {"confirm": 0.5}, "leaves no row"),
    ],
)
def test_bad_relations(searched, related, arguments, message):
    with pytest.raises(ValueError, match=message):
        searched(related, **arguments)


def test_too_few_groups_are_a_notice(searched):
    with pytest.warns(FitWarning, match="only 3 of the 5 folds by group"):
        assert searched({"groups": np.arange(120) % 3}, folds=5)[0].figures_.folds == 3
    with pytest.warns(FitWarning, match="No held-out figures"):
        assert searched({"groups": np.zeros(120)}, folds=5)[0].figures_ is None
    with pytest.warns(FitWarning, match="too few groups to resample"):
        assert searched({"groups": np.arange(120) % 3}, resamples=4)[0].stability_ is None


@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_a_splitter_that_splits_groups_is_a_notice(searched):
    with pytest.warns(FitWarning, match="KFold split groups"):
        searched({"groups": np.arange(120) % 12}, folds=KFold(3))


def test_positions_cannot_fold_a_sample(usual_table):
    frame, target = usual_table()
    with pytest.raises(ValueError, match="and not positions"):
        ConditionalRegressor(folds=[(range(200), range(200, 400))]).fit_chunks([frame.assign(y=target)], "y")


def test_a_panel_or_a_time_series_is_noticed_and_a_plain_table_is_not(usual_table):
    frame, target = usual_table()
    random, shop = np.random.default_rng(0), np.arange(400) % 25
    estimator = ConditionalRegressor(condition="a > 0", regress_on=list(frame), folds=2)
    frame = frame.assign(shop=[f"s{each}" for each in shop], day=pd.date_range("2020", periods=400))
    assert estimator.fit(frame, target).notices_ == ()
    assert estimator.figures_.units is None
    assert estimator.fit(frame, target + 9 * random.normal(size=25)[shop]).figures_.units == "shop"
    listed = ConditionalRegressor(condition="shop in {'s1', 's2', 's3'}", folds=2)
    assert listed.fit(frame, target + 9 * random.normal(size=25)[shop]).notices_ == ()
    assert listed.figures_.series is None
    assert estimator.fit(frame, target + 9 * np.sin(np.arange(400) / 20)).figures_.series == "day"
