import numpy as np
import pandas as pd
import pytest
import torch

import torch_clr as clr
from experiments import planted_tables, table_peers
from experiments.table_protocol import Task, estimator, over_reference, run
from tests.search.tables import random_table

QUICK = {"selection": False, "starts": ["term_fits"]}


def rentals_task(rows, mu, seed=0):
    frame = clr.datasets.rentals(rows=rows, seed=seed).dropna()
    frame = frame.select_dtypes(exclude="datetime")
    return Task(
        "rentals", frame.drop(columns="rent"), frame["rent"].to_numpy(float), np.arange(len(frame)) % 2 == 0, mu
    )


def jaccard(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize(("seed", "outside"), [(0, "noise"), (1, "another line"), (2, "the real target")])
def test_three_planted_terms_are_found(seed, outside):
    inside, tasks = planted_tables.planted_tasks(rentals_task(800, 1.0), 0.1, np.random.default_rng(seed))
    assert jaccard(estimator(tasks[outside]).covered, inside) >= 0.95


def test_a_term_of_three_literals_off_the_grid_is_found_whole_from_a_smaller_mu():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(1500, 5))
    inside = (x[:, 0] > 0.237) & (x[:, 2] <= 0.711) & (x[:, 4] > 0.302)
    best = clr.TableSearch(0.25)(x, x, np.where(inside, x @ np.arange(5.0) + 7, rng.normal(size=1500)))[0]
    assert np.array_equal(best.covers(x), inside)
    assert np.allclose([*best.coef, best.intercept], [0, 1, 2, 3, 4, 7], atol=1e-6)


def test_it_beats_the_best_conjunction_on_new_rows_where_the_noise_changes_smoothly():
    def task(seed):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(2400, 4))
        z = x.sum(1) + np.exp(0.6 * x[:, :3].sum(1)) * rng.normal(size=2400)
        return Task(str(seed), pd.DataFrame(x).add_prefix("x"), z, np.arange(2400) < 800, 0.4)

    means = run({"ours": estimator, "peer": table_peers.conjunction}, map(task, range(2)))
    means = over_reference(means, "peer").groupby("method").mean(numeric_only=True)
    assert means.squared["ours"] < 0.9
    assert means.coverage["ours"] == pytest.approx(1, abs=0.11)  # three standard errors


def test_the_best_pair_is_a_candidate_and_all_reach_mu():
    task = rentals_task(800, 0.35)
    cells, train = task.cells[task.train], task.train
    found = clr.TableSearch(0.35, **QUICK)(
        cells, task.design[train, 1:], task.target[train], categorical=task.categorical
    )
    rows = [segment.covers(cells) for segment in found]
    assert any(np.array_equal(each, table_peers.conjunction(task).covered[train]) for each in rows)
    assert min(each.mean() for each in rows) >= 0.35


@pytest.mark.parametrize("seed", range(8))
def test_caps_and_coverage_hold_on_any_table(seed):
    rng = np.random.default_rng(seed)
    rows = random_table(seed, rows=int(rng.integers(20, 200)), missing=0.15, weighted=True)
    mu, k, max_terms = rng.choice([0.05, 0.3, 0.8, 1.0]), int(rng.integers(1, 4)), int(rng.integers(1, 4))
    search = clr.TableSearch(mu, k, max_terms, smoothing=seed % 4 > 0, **QUICK)
    for segment in search(rows.cells, rows.predictors, rows.target, rows.weight, [3]):
        assert np.average(segment.covers(rows.cells), weights=rows.weight) >= mu - 1e-9
        assert len(segment.terms) <= max_terms
        assert max(map(len, segment.terms)) <= k
        assert np.isfinite([*segment.coef, segment.intercept]).all()


def test_an_exact_global_fit_needs_no_condition():
    x = np.random.default_rng(0).normal(size=(200, 3))
    assert clr.TableSearch(0.3)(x, x, x.sum(1))[0].terms == ((),)


@pytest.mark.parametrize("column", [1, 3], ids=["predictor", "target"])
def test_a_wild_cell_outside_the_segment_spoils_neither_the_fit_nor_its_error(column):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 3))
    table = np.column_stack([x, np.where(x[:, 0] > 0, x.sum(1), 3 * rng.normal(size=300)) + 0.1 * rng.normal(size=300)])
    table[x[:, 0].argmin(), column] = 1e9
    fitted = clr.ConditionalRegressor(0.4).fit(table[:, :3], table[:, 3])
    residuals = (fitted.predict(table[:, :3]) - table[:, 3])[fitted.covers(table[:, :3])]
    assert fitted.coef_[fitted.coef_ != 0] == pytest.approx([1, 1, 1], abs=0.05)
    assert fitted.predictor_names_[fitted.coef_ != 0].tolist() == ["x0", "x1", "x2"]
    assert fitted.rules_[0].error == pytest.approx(np.sqrt(np.mean(residuals**2)))


def test_it_is_a_pure_function_whatever_the_default_device():
    rows, state = random_table(0), torch.get_rng_state()
    search = clr.TableSearch(0.3, selection=False)
    first = search(rows.cells, rows.predictors, rows.target)[0]
    with torch.device("meta"):
        second = search(rows.cells, rows.predictors, rows.target)[0]
    assert first.terms == second.terms
    assert np.array_equal(first.coef, second.coef)
    assert torch.equal(state, torch.get_rng_state())


def test_the_cvxpylayers_back_end_supplies_starts():
    x = np.random.default_rng(0).uniform(size=(120, 1))
    z = np.where(x > 0.5, 2 * x, np.cos(90 * x))[:, 0]
    search = clr.TableSearch(0.4, solver="cvxpylayers", starts=["list"], selection=False, smoothing=False)
    assert jaccard(search(x, x, z)[0].covers(x), x[:, 0] > 0.5) > 0.75


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z": np.ones(9)}, r"must have shapes .* \(9,\)"),
        ({"y": np.full((10, 1), np.nan)}, r"y\[0, 0\] is nan"),
        ({"cells": np.full((10, 1), np.inf)}, r"cells\[0, 0\] is inf"),
        ({"sample_weight": np.zeros(10)}, r"sample_weight\[0\] is 0"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        clr.TableSearch(0.5)(**{"cells": np.ones((10, 1)), "y": np.ones((10, 1)), "z": np.ones(10), **change})
