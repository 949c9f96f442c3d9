"""Each stage of the table search against brute force or a closed form."""

import itertools
import math

import numpy as np
import pytest
import torch

from torch_clr.tabular.search import pairs
from torch_clr.tabular.search.fit import RobustFit
from torch_clr.tabular.search.grid import short_threshold
from torch_clr.tabular.search.literals import ALWAYS, dnf, length
from torch_clr.tabular.search.local import Costs, LocalSearch
from torch_clr.tabular.search.pairs import PairFits
from torch_clr.tabular.search.selection import HeldOutSelection
from torch_clr.tabular.search.simplify import simplified
from torch_clr.tabular.search.smoothing import SmoothedCosts
from torch_clr.tabular.segment import Segment, Split

LEAST_SQUARES = RobustFit([(0.0, 0.0)], rounds=0)


def own_fit(problem, rows):
    design, target, root = (
        problem.design[rows].numpy(),
        problem.target[rows].numpy(),
        problem.weight[rows].sqrt().numpy(),
    )
    weights = np.linalg.lstsq(design * root[:, None], target * root, rcond=None)[0]
    return weights, np.average((design @ weights - target) ** 2, weights=root**2)


@pytest.mark.parametrize("seed", range(3))
def test_binned_literals_are_the_splits_that_they_stand_for(random_table, seed):
    table = random_table(seed, missing=0.1, weighted=True)
    holds = np.array([split.holds(table.rows.cells) if split else np.ones(150, bool) for split in table.grid.splits])
    literals, values = table.problem.literals, torch.rand(150, 2, generator=torch.Generator().manual_seed(seed))
    assert np.array_equal(literals.holds(torch.arange(len(holds))), holds)
    assert np.allclose(literals.sums(values), holds @ values.double().numpy(), atol=1e-4)


@pytest.mark.parametrize(
    ("below", "above", "expected"),
    [(0.123, 0.456, 0.3), (-0.2, 0.7, 0.0), (1234, 1987, 1600), (2, 3, 2), (0.29, 0.3, 0.29)],
)
def test_thresholds_are_short(below, above, expected):
    assert short_threshold(below, above) == expected


@pytest.mark.parametrize(("seed", "block"), [(0, 2**23), (1, 2**23), (2, 500)])
def test_the_best_pair_is_that_of_brute_force_on_the_octiles(random_table, monkeypatch, seed, block):
    monkeypatch.setattr(pairs, "_BLOCK", block)
    table = random_table(seed)
    cells, problem = table.rows.cells, table.problem
    tests = [
        column <= cut for column in cells.T[:3] for cut in np.quantile(column, np.arange(1, 8) / 8, method="lower")
    ]
    tests += [cells[:, 3] == level for level in range(4)]
    tests += [~test for test in tests] + [np.ones(150, bool)]
    large = [rows for a, b in itertools.combinations_with_replacement(tests, 2) if (rows := a & b).sum() >= 45]
    best = min(large, key=lambda rows: own_fit(problem, rows)[1])

    found = PairFits()(problem, problem.needed)
    assert np.array_equal(problem.literals.rows(found.condition(0)), best)
    assert found.error[0] == pytest.approx(own_fit(problem, best)[1], rel=1e-6)


def test_pairs_honour_weights_and_missing_cells(random_table):
    problem = random_table(0, missing=0.1, weighted=True).problem
    found = PairFits()(problem, problem.needed)
    for place in range(0, len(found.error), 37):
        rows = problem.literals.rows(found.condition(place))
        assert found.mass[place] == pytest.approx(problem.mass(rows))
        assert found.error[place] == pytest.approx(own_fit(problem, rows)[1], rel=1e-6)


def test_too_much_work_keeps_the_column_that_matters(random_table):
    table = random_table(0, rows=400)
    found = PairFits(max_work=1)(table.problem, table.problem.needed)
    assert len(found.literals.unique()) <= 16
    assert 0 in {split.column for split in table.terms(found.condition(0))[0]}


def test_without_penalties_the_fit_is_least_squares_with_leave_one_out_residuals(random_table):
    problem = random_table(0, weighted=True).problem
    covered = torch.arange(150) < 40
    fit = LEAST_SQUARES(problem, covered)
    assert np.allclose(fit.weights, own_fit(problem, covered)[0])
    for row in (0, 17, 39, 100):
        weights, _ = own_fit(problem, covered & (torch.arange(150) != row))
        assert fit.residuals[row] == pytest.approx(problem.target[row] - problem.design[row].numpy() @ weights)


def test_a_column_that_is_constant_on_the_covered_rows_gets_no_slope(random_table):
    table = random_table(0)
    weights = RobustFit([(0.5, 1.0)])(table.problem, torch.from_numpy(table.rows.predictors[:, 2] == 1)).weights
    assert weights[3] == 0
    assert weights[1:3].all()


def test_outliers_move_the_robust_slopes_less(random_table):
    ratios = []
    for seed in range(10):
        problem, generator = random_table(seed).problem, torch.Generator().manual_seed(seed)
        noise = 0.1 * torch.randn(150, generator=generator) * torch.where(torch.arange(150) < 8, 30, 1)
        problem.target.copy_(problem.design.sum(1) + noise)
        covered = torch.arange(150) < 100
        robust, plain = ((fit(problem, covered).weights[1:] - 1).norm() for fit in (RobustFit(), LEAST_SQUARES))
        ratios.append(robust / plain)
    assert np.median(ratios) < 0.5


@pytest.mark.parametrize("seed", range(4))
def test_local_search_ends_where_no_other_literal_is_better(random_table, seed):
    table = random_table(seed, k=2, max_terms=2, missing=0.05, weighted=True)
    problem, cost = table.problem, table.problem.target.abs()

    def value(condition):
        rows = problem.literals.rows(condition)
        return (
            math.log(problem.mean(cost, rows)) + 0.01 * length(condition)
            if problem.mass(rows) >= problem.needed
            else math.inf
        )

    found, _ = LocalSearch()(problem, Costs(problem.literals, cost, problem.weight), ALWAYS, 0.01)
    assert len(found) <= 2
    assert max(map(len, found)) <= 2
    assert value(found) < value(ALWAYS)
    for term, literal in itertools.product(found, range(len(table.grid.splits))):
        for old in term:
            edited = dnf(*(set(found) - {term}), (*(set(term) - {old}), literal))
            assert value(edited) > value(found) - 2e-4


def test_shaken_copies_keep_categories_and_missing_cells_and_count_for_no_coverage(random_table):
    problem = random_table(0, rows=900, missing=0.1).problem
    costs = SmoothedCosts()(problem, problem.target.abs(), torch.zeros(900), torch.Generator().manual_seed(0))
    real, copy = problem.literals.bins, costs.literals.bins[:, 900:1800]
    missing = problem.literals.missing[:, None]
    assert torch.equal(real == missing, copy == missing)
    assert torch.equal(real[4], copy[4])
    assert 0.3 < (real[1] - copy[1]).abs().double().mean() < 2
    assert costs.counted.sum() == problem.weight.sum()


def test_selection_never_shows_a_search_its_test_rows_and_overrules_a_poor_favourite(random_table):
    table = random_table(0, rows=400)
    problem, seen = table.problem, []
    middle = [split for split in table.grid.splits if split and split.column == 0][30]
    quiet, loud = (dnf((table.grid.splits.index(Split(0, operator, middle.value)),)) for operator in ("<=", ">"))

    def search(rows):
        seen.extend(rows.target.tolist())
        return [loud, quiet]

    assert HeldOutSelection()(problem, search, LEAST_SQUARES, [0.0, 2.5]) == [1, 0]
    assert set(np.unique(seen, return_counts=True)[1]) == {3}
    assert HeldOutSelection()(problem, search, LEAST_SQUARES, [0.0, 100.0]) == [0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_simplifying_keeps_the_rows_and_leaves_no_implied_term(seed):
    rng = np.random.default_rng(seed)
    splits = [Split(0, operator, value) for operator in ("<=", ">") for value in (0.5, 1.5)]
    splits += [Split(1, operator, value) for operator in ("==", "!=") for value in (0.0, 1.0)] + [Split(0, "missing")]
    terms = tuple(tuple(splits[i] for i in rng.integers(len(splits), size=rng.integers(1, 4))) for _ in range(4))
    cells = np.array(list(itertools.product([0, 1, 2, np.nan], repeat=2)))

    def rows(*terms):
        return Segment(terms, np.zeros(0), 0).covers(cells)

    short = simplified(terms)
    assert np.array_equal(rows(*short), rows(*terms))
    for term, other in itertools.permutations(short, 2):
        assert not rows(term).any() or (rows(term) & ~rows(other)).any()
