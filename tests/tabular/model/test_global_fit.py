"""The global fit, beside wild cells and nearly collinear columns."""

import numpy as np
import pandas as pd
import pytest

from torch_clr import ConditionalRegressor

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")

with_and_without_select = pytest.mark.parametrize("select", [False, True])


def slopes(frame, target, select):
    """Return the global fit's slope in each column."""
    estimator = ConditionalRegressor(condition="always true", select=select).fit(frame, target)
    found = dict(zip(estimator.predictor_names_, estimator.global_fit_.coef, strict=True))
    return np.array([found.get(name, 0.0) for name in frame])


@with_and_without_select
@pytest.mark.parametrize(("rows", "wild"), [(60, 1), (2000, 8)])
def test_wild_cells_do_not_flatten_a_slope(rows, wild, select):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 3)), columns=list("abc"))
    target = frame @ [1, 2, 3] + random.normal(0, 0.2, rows)
    frame.loc[: wild - 1, "b"] = -999
    np.testing.assert_allclose(slopes(frame, target, select), [1, 2, 3], atol=0.15)


@with_and_without_select
def test_a_rounded_copy_gets_no_opposite_slope(select):
    random = np.random.default_rng(0)
    celsius = random.normal(15, 8, 300)
    frame = pd.DataFrame(
        {"celsius": celsius, "fahrenheit": (celsius * 1.8 + 32).round(4), "wind": random.normal(size=300)}
    )
    per_degree = slopes(frame, 2 * celsius + random.normal(size=300), select)[:2] * [1, 1.8]
    assert (per_degree.sum(), per_degree.min() >= 0) == (pytest.approx(2, abs=0.02), True)


def test_one_row_that_breaks_a_sum_does_not_decide_the_coefficients():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.uniform(0, 100, (500, 3)).round(), columns=["up", "down", "cellar"])
    frame["total"] = frame.sum(axis=1)
    target = 10 * frame["total"] + random.normal(0, 30, 500)
    frame.loc[0, "total"] += 15
    target[0] -= 3000
    coefs = slopes(frame, target, select=True)
    assert ((coefs >= 0) & (coefs < 11)).all()


@with_and_without_select
def test_a_difference_that_matters_is_kept(select):
    random = np.random.default_rng(0)
    start, length = random.uniform(0, 1e5, 300), random.uniform(0, 100, 300)
    frame = pd.DataFrame({"start": start, "end": start + length})
    np.testing.assert_allclose(slopes(frame, length + random.normal(size=300), select), [-1, 1], atol=0.01)
