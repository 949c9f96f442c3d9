from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.stats import chi2

import torch_clr as clr
from torch_clr.families import family_of
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.validation.folding import Sample
from torch_clr.tabular.validation.ridge_baseline import RidgeBaseline

pytestmark = pytest.mark.filterwarnings("error")


def fitted(frame, target, family="normal", predictors=(), train=None):
    schema = replace(clr.tabular.Coding.of(frame).schema, predictors=predictors)
    cells, everyone = schema.code(frame), np.ones(len(frame), bool)
    rows = CodedRows(cells, schema.design(cells), np.asarray(target, float), 1.0 * everyone)
    sample = Sample(rows, *[np.arange(len(frame))] * 3, family_of(family))
    baseline = RidgeBaseline.of(sample, schema, (), rows.target - rows.target.mean())
    linear, last = baseline.fit(everyone if train is None else train)
    return linear, baseline.chance_gain(last, rows.weight)


@pytest.mark.parametrize(("family", "peer"), [("normal", sm.families.Gaussian()), ("poisson", sm.families.Poisson())])
def test_on_many_rows_it_is_statsmodels_fit_and_its_noise_is_a_chi_square(family, peer):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(size=4000), "b": random.normal(size=4000)})
    frame["shop"] = random.choice(list("pqrstuvw"), 4000)
    linear = 0.5 * frame["a"] - 0.4 * frame["b"] + frame["shop"].map(ord) % 3 / 2
    target = random.poisson(np.exp(linear)) if family == "poisson" else linear + random.normal(size=4000)
    (linear, chance_gain), design = fitted(frame, target, family), pd.get_dummies(frame, dtype=float)
    np.testing.assert_allclose(linear, design @ sm.GLM(target, design, peer).fit().params, atol=0.02)
    assert chance_gain == pytest.approx(chi2.isf(0.01, 10) / 4000, rel=0.2)


def test_a_table_of_effects_from_all_rows_does_not_leak_the_held_out_targets():
    target = np.random.default_rng(0).normal(size=200)
    frame = pd.DataFrame({"shop": [f"shop {row // 20}" for row in range(200)]})
    effects = tuple(pd.Series(target).groupby(frame["shop"]).mean().items())
    table, train = Predictor("shop", transform="effects", effects=effects), np.arange(200) < 100
    assert np.ptp(fitted(frame, target, predictors=(table,), train=train)[0][~train]) < 1e-9


def test_an_outlying_cell_and_an_outlying_target_do_not_move_it():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(size=300)})
    line = 1e6 + 2 * frame["a"].to_numpy()
    target = line + 0.1 * random.normal(size=300)
    frame.loc[0, "a"], target[1] = -999, 1e12
    np.testing.assert_allclose(fitted(frame, target)[0][1:], line[1:], rtol=0, atol=0.1)
