"""Verdicts of the real search. experiments/honest_figures.py measures their rates."""

import numpy as np
import pandas as pd
import pytest

from experiments.honest_figures import KINDS, NUMBERS, simulate
from torch_clr import ConditionalRegressor

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")


@pytest.mark.parametrize("kind", KINDS[3:5])
def test_wild_targets_elsewhere_do_not_hide_an_equation(kind):
    assert ConditionalRegressor(0.3, folds=3).fit(*simulate(kind, 400, 0)).figures_.verdict == "beats_global"


def test_a_missing_dummy_is_no_equation_of_its_own():
    table = simulate(KINDS[5], 400, 0)
    assert ConditionalRegressor(0.3, folds=3).fit(*table).figures_.verdict == "nothing"
    figures = ConditionalRegressor(0.3, regress_on=NUMBERS, folds=3).fit(*table).figures_
    assert figures.error.high < figures.global_error.value
    assert (figures.verdict != "beats_global", figures.reason) == (True, "plain")
    assert figures.plain_error.value == pytest.approx(1, abs=0.2)


def test_a_flat_segment_is_said_to_need_only_a_constant():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(300, 2)), columns=["heat", "wind"])
    target = np.where(frame["heat"] > 0, random.normal(40, 10, 300), random.normal(size=300))
    estimator = ConditionalRegressor(0.4, folds=3).fit(frame, target)
    assert estimator.figures_.verdict != "beats_global"
    assert "A constant does as well" in estimator.summary()
    assert estimator.figures_.constant_error.value < 1.06 * estimator.figures_.error.value


@pytest.mark.parametrize("seed", range(24))
def test_the_words_never_contradict_the_figures(seed):
    random = np.random.default_rng(seed)
    rows = random.choice([40, 120, 400])
    frame = pd.DataFrame(random.standard_t(random.choice([1.5, 30]), (rows, 3)), columns=list("abc"))
    noise = random.standard_t(random.choice([1.2, 30]), rows) * np.where(frame["a"] > 0, 1, random.choice([1, 5]))
    target = frame["c"] * random.integers(2) + (frame["a"] > 0) * frame["b"] * random.choice([0, 0.7, 4]) + noise
    figures = ConditionalRegressor(condition="a > 0", folds=4).fit(frame, target).figures_
    error, plain = figures.error.value, figures.plain_error.value
    assert plain <= figures.global_error.value
    if plain < 0.9 * error and figures.reason != "too_few_rows":
        assert "does better" in figures.statement or "has a lower error" in figures.statement
    if figures.verdict == "beats_global":
        assert error < plain
    elif figures.reason is None:
        assert not any(each.differs for each in figures.coefficients)
        assert error > 0.85 * plain
    elif figures.reason == "constant":
        assert error > 0.9 * figures.constant_error.value
    elif figures.reason == "plain":
        assert 0.85 * plain < error < figures.global_error.value
