"""Unusual rows. experiments/unusual_rows.py measures the rates on real tables."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from experiments.unusual_rows import Config, counts
from torch_clr import ConditionalRegressor
from torch_clr.tabular.model.domain import Located


def test_few_ordinary_rows_are_flagged_and_nearly_all_harmful_typos():
    random = np.random.default_rng(0)
    size = random.lognormal(4, 0.3, 1500)
    frame = pd.DataFrame(
        {"size": size, "rooms": size / 20 + random.normal(0, 0.4, 1500), "age": random.uniform(20, 80, 1500)}
    )
    target = 3 * size + 10 * frame["rooms"] + np.where(frame["age"] > 50, 8, 60) * random.normal(size=1500)
    flagged, ordinary, caught, harmful = counts(frame, target, 0, Config(1, mu=0.4, harm=10))
    assert flagged <= 0.02 * ordinary
    assert caught >= 0.95 * harmful > 500


@pytest.mark.parametrize("select", [False, True])
def test_a_wild_cell_is_unusual_and_widens_the_interval(usual_table, select):
    estimator = ConditionalRegressor(condition="a > 0", folds=3, select=select).fit(*usual_table())
    new = pd.DataFrame({"a": [1, 1, -1, 1], "b": [0.5, 1e6, 1e6, np.nan], "c": 0, "d": 0})
    assert (estimator.unusual(new)[:3].tolist(), estimator.covers(new)[:3].tolist()) == ([0, 1, 1], [1, 1, 0])
    wild, cells = estimator.predict(new)[1], usual_table()[0]["b"]
    assert wild == pytest.approx(2 * (cells.max() + 2 * np.ptp(cells)) if select else 2e6, rel=0.02)
    (low, high), (wild_low, wild_high), *_ = estimator.predict_interval(new)
    assert high - low < 0.5
    assert wild_high - wild_low > 1.9 * (high - low)
    assert select or wild_low < 2e6 < wild_high


def test_cells_in_range_that_do_not_go_together_are_unusual_despite_a_typo_in_training():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"length": random.normal(size=500)})
    frame["width"] = frame["length"] + random.normal(0, 0.1, 500)
    target = frame.sum(axis=1) + random.normal(0, 0.1, 500)
    frame.loc[:4, "width"] = -999
    estimator = ConditionalRegressor(condition="always true").fit(frame, target)
    new = pd.DataFrame({"length": [1, 1, 1], "width": [1, -1, -999]})
    assert estimator.unusual(new).tolist() == [False, True, True]


def test_a_rare_value_that_the_equation_fits_keeps_a_useful_interval():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"size": random.normal(size=3000), "extras": 0.0})
    frame.loc[:9, "extras"] = random.uniform(1, 3, 10)
    target = frame["size"] + 2 * frame["extras"] + random.normal(0, 0.1, 3000)
    estimator = ConditionalRegressor(condition="always true", folds=3).fit(frame, target)
    new = pd.DataFrame({"size": 0, "extras": [0, 2, 200]})
    usual, rare, wild = estimator.predict_interval(new)
    assert rare[0] < 4 < rare[1]
    assert np.ptp(rare) < 10 * np.ptp(usual) < np.ptp(wild)
    assert estimator.unusual(new)[[0, 2]].tolist() == [False, True]


def test_a_version_1_model_knows_only_the_largest_magnitudes():
    estimator = ConditionalRegressor.load(Path(__file__).parent / "fixtures" / "model_v1.json")
    largest = np.array([predictor.largest for predictor in estimator.model_.predictors])
    rows = Located(np.zeros((2, 0)), np.outer([1, 3], largest), np.zeros(2, int), np.zeros(2), np.zeros(2))
    assert estimator.model_.oddness(rows).tolist() == pytest.approx([0.5, 1.5])
