"""The global fit and the rule's equation, beside wild cells and nearly collinear columns."""

import numpy as np
import pandas as pd
import pytest

from torch_clr import ConditionalRegressor, FitWarning


def both_fits(frame, target, notice):
    with pytest.warns(FitWarning, match=notice):
        estimator = ConditionalRegressor(condition="always true").fit(frame, target)
    return np.array([estimator.global_fit_.coef, estimator.coef_])


@pytest.mark.parametrize(("rows", "wild"), [(60, 1), (2000, 8)])
def test_wild_cells_do_not_flatten_a_slope(rows, wild):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 3)), columns=list("abc"))
    target = frame @ [1, 2, 3] + random.normal(0, 0.2, rows)
    frame.loc[: wild - 1, "b"] = -999
    np.testing.assert_allclose(both_fits(frame, target, f"leaves out.*: {wild}"), [[1, 2, 3]] * 2, atol=0.15)


def test_a_rounded_copy_shares_the_effect():
    random = np.random.default_rng(0)
    celsius = random.normal(15, 8, 300)
    frame = pd.DataFrame(
        {"celsius": celsius, "fahrenheit": (celsius * 1.8 + 32).round(4), "wind": random.normal(size=300)}
    )
    coefs = both_fits(frame, 2 * celsius + random.normal(size=300), "collinear: 'celsius', 'fahrenheit'\\.")
    np.testing.assert_allclose(coefs[:, :2], [[1, 1 / 1.8]] * 2, atol=0.05)


def test_one_row_that_breaks_a_sum_does_not_decide_the_coefficients():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.uniform(0, 100, (500, 3)).round(), columns=["up", "down", "cellar"])
    frame["total"] = frame.sum(axis=1)
    target = 10 * frame["total"] + random.normal(0, 30, 500)
    frame.loc[0, "total"] += 15
    target[0] -= 3000
    coefs = both_fits(frame, target, "collinear: 'up', 'down', 'cellar', 'total'")
    assert ((coefs > 0) & (coefs < 11)).all()


def test_a_difference_that_matters_is_kept():
    random = np.random.default_rng(0)
    start, length = random.uniform(0, 1e5, 300), random.uniform(0, 100, 300)
    frame = pd.DataFrame({"start": start, "end": start + length})
    np.testing.assert_allclose(both_fits(frame, length + random.normal(size=300), "collinear")[0], [-1, 1], atol=0.01)
