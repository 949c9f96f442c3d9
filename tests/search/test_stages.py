"""Each stage of the search on real columns against brute force or a closed form."""

import itertools
import math

import numpy as np
import pytest
import torch

import torch_clr as clr
from tests.search.tables import COLUMNS, random_tensors
from torch_clr.rules.literals import PackedTerms
from torch_clr.search.bins import Bins, ConditionBatch, Ranked
from torch_clr.search.cover import HARD, CoverGoal, cover, sharpened
from torch_clr.search.one_rule import starts
from torch_clr.search.one_rule.refinement import expected_errors
from torch_clr.search.one_rule.regressions import (
    Design,
    related_rows,
)
from torch_clr.search.problems import (
    CoverProblems,
)
from torch_clr.support.tensors import map_tensors


def problems_of(x, y, z, weight, mu=0.3, bins=32):
    ranked = Ranked.of(x.T[None], weight[None], torch.tensor([COLUMNS.categorical]))
    one = torch.ones(1, dtype=torch.float64)
    binned = Bins.of(ranked, ranked.cuts(bins))
    return CoverProblems(ranked, binned, weight[None], mu * one, len(z) * one)


def conditions_of(conditions, ranked):
    """The conditions of one problem, on the user's cells."""
    source = torch.arange(4)[None]
    terms = map_tensors(lambda each: each[0], conditions.packed(ranked, source, source < 0))
    places = torch.arange(len(terms)).view(conditions.active.shape[1:]).where(conditions.active[0], -1)
    return [clr.Condition(terms.literals(chosen), COLUMNS) for chosen in places.tolist()]


def every_literal(problems):
    """Those that the bins offer, as conditions, and their places."""
    places = problems.bins.table.mT.flatten(1, 2)[0].any(-1).nonzero()[:, 0]
    code = problems.bins.code.flatten(1, 2)[:, places, None]
    used = (places % problems.bins.code.shape[2] > 0)[None, :, None]
    return conditions_of(ConditionBatch.of_terms(code, used, problems.ranked, 1, 1), problems.ranked), places


def own_error(y, z, weight, rows):
    root = weight[rows].sqrt().numpy()
    design, target = y[rows].numpy() * root[:, None], z[rows].numpy() * root
    return np.sum((design @ np.linalg.lstsq(design, target)[0] - target) ** 2) / np.sum(root**2)


@pytest.mark.parametrize("seed", range(3))
def test_a_histogram_sums_the_rows_of_the_literals_as_they_print(seed):
    x, y, z, weight = random_tensors(seed, missing=0.1, weighted=True)
    problems = problems_of(x, y, z, weight)
    literals, places = every_literal(problems)
    assert {split.operator for each in literals for split in each.terms[0]} == {"<=", ">", "==", "!=", "missing"}
    holds = torch.stack([each(x) for each in literals]).double()
    sums = problems.bins.sums(y[None].float())[0].mT.flatten(0, 1)
    torch.testing.assert_close(sums[places], holds @ y, atol=1e-4, rtol=0)


def test_a_weight_moves_the_cuts_as_repeated_rows_do_and_a_weight_of_0_as_no_row():
    x, y, z, weight = random_tensors(0, rows=400)
    some = torch.arange(400) % 3 > 0
    masked = every_literal(problems_of(x, y, z, weight * some))[0]
    assert masked == every_literal(problems_of(x[some], y[some], z[some], weight[some]))[0]
    heavy = every_literal(problems_of(x, y, z, 1 + 9.0 * (x[:, 0] > 1).double(), bins=8))[0]
    cuts = [each.terms[0][0].value for each in heavy if each.terms[0] and each.terms[0][0].column == 0]
    assert np.median(cuts) > 1


@pytest.mark.parametrize(("seed", "block"), [(0, 2**21), (1, 500)])
def test_every_pair_has_the_error_of_least_squares_on_its_rows(monkeypatch, seed, block):
    monkeypatch.setattr(starts, "_BLOCK", block)
    x, y, z, weight = random_tensors(seed, missing=0.1, weighted=True)
    problems = problems_of(x, y, z, weight, bins=8)
    summed = starts.products(torch.cat([-z[:, None], y], 1)[None], weight[None], z[None], z[None].abs())
    found = starts.pair_fits(problems.bins, summed, problems.needed)
    places = found.error[0].isfinite().nonzero()[:, 0]
    covered = found.rows(places[None], slice(None))[0]
    single = [each(x) for each in every_literal(problems)[0]]
    brute = {
        tuple(r.tolist()) for a, b in itertools.product(single, single) if weight[r := a & b].sum() >= problems.needed
    }
    assert set(map(tuple, covered.tolist())) == brute
    for place, rows in list(zip(places, covered, strict=True))[::23]:
        assert found.error[0, place] == pytest.approx(own_error(y, z, weight, rows), rel=1e-3)
        assert found.deviance[0, place] == pytest.approx(np.average(z[rows].abs(), weights=weight[rows]), rel=1e-4)
        assert found.overall[0, place] == pytest.approx(np.average(z[rows] ** 2, weights=weight[rows]), rel=1e-4)


@pytest.mark.parametrize("total", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_local_search_ends_where_no_other_literal_is_better(seed, total):
    x, y, z, weight = random_tensors(seed, missing=0.05, weighted=True)
    x[:, 3] %= 3  # too few categories for sets, which pay more than other literals
    problems, cost = problems_of(x, y, z, weight), z.abs() - total * z.abs().mean()
    charge = 0.1

    def value(terms):
        rows = clr.Condition(terms, COLUMNS)(x)
        mass, price = weight[rows].sum(), charge * problems.unit.item() * sum(map(len, terms))
        summed = (cost * weight)[rows].sum()
        return (
            price + (summed / problems.needed if total else (summed / mass).log())
            if mass >= problems.needed
            else math.inf
        )

    start = ConditionBatch.of_terms(torch.zeros(1, 1, 1, 4).long(), torch.zeros(1, 1, 1).bool(), problems.ranked, 2, 2)
    task = CoverGoal(cost[None, None], charge, [4.0, HARD], total)
    conditions, reported = cover(task, problems, start, torch.ones(1, 1).bool())
    found = conditions_of(conditions, problems.ranked)[0].terms
    assert value(found) <= reported.item() + 1e-5 < value([[]])
    literals = [each.terms[0] for each in every_literal(problems)[0]]
    for term, literal in itertools.product(found, literals):
        for old in term:
            assert value([*(set(found) - {term}), (*(set(term) - {old}), *literal)]) > reported.item() - 2e-4


@pytest.mark.parametrize("seed", range(3))
def test_a_cover_that_ends_its_phases_early_reaches_the_coverage_and_reports_its_own_value(seed):
    x, y, z, weight = random_tensors(seed, weighted=True)
    problems = problems_of(x, y, z, weight)
    start = ConditionBatch.of_terms(torch.zeros(1, 1, 1, 4).long(), torch.zeros(1, 1, 1).bool(), problems.ranked, 2, 3)
    goal = CoverGoal(z.abs()[None, None], 0.1, [0.1, 0.5, HARD], tolerance=100.0)
    conditions, reported = cover(goal, problems, start)
    rows = conditions_of(conditions, problems.ranked)[0](x)
    assert problems.needed <= weight[rows].sum() < weight.sum()
    assert reported.item() == pytest.approx(goal.value(problems, conditions, rows[None, None]).item(), abs=1e-5)


def test_a_condition_keeps_its_rows_on_ranks_and_back():
    x, y, z, weight = random_tensors(0, missing=0.1)
    split, ranked = clr.Split, problems_of(x, y, z, weight).ranked
    terms = [
        [split(0, ">", 0.3), split(3, "in", (0, 4))],
        [split(1, "<=", -0.5), split(3, "!=", 2)],
        [split(2, "missing")],
        [split(3, "not in", (1, 2, 9)), split(2, ">", 2)],
    ]
    packed = map_tensors(lambda each: each[None], PackedTerms.of(terms, x.device))
    conditions = ConditionBatch.unpacked(packed, torch.ones(1, 4).bool(), ranked, weight[None])
    expected = clr.Condition(terms, COLUMNS)(x)
    assert torch.equal(conditions.rows(ranked)[0, 0], expected)
    assert torch.equal(conditions_of(conditions, ranked)[0](x), expected)


def test_the_forest_is_nearer_the_true_noise_than_the_residuals_or_their_mean():
    x, y, z, weight = random_tensors(0, rows=1500)
    truth = (0.7 * x[:, 0] + (x[:, 3] == 2)).exp()
    errors = truth * torch.randn(1500, generator=torch.Generator().manual_seed(0)).abs() * math.sqrt(math.pi / 2)
    estimate = expected_errors(problems_of(x, y, z, weight).bins, errors[None], weight[None])[0]
    forest, raw, flat = ((each / truth).log().square().mean() for each in (estimate, errors, errors.mean()))
    assert forest < 0.2 * min(raw, flat)


def test_copies_within_a_block_count_as_one_row():
    residuals = torch.rand(1, 200, generator=torch.Generator().manual_seed(0)).double().repeat_interleave(5, 1)
    labels, weight = torch.arange(1000.0).double()[None], torch.ones(1, 1000).double()
    assert related_rows(labels, weight, residuals)[1].item() == pytest.approx(1000)
    assert related_rows(labels // 5, weight, residuals)[1].item() == pytest.approx(200)


@pytest.mark.parametrize("total", [False, True])
def test_sharpened_thresholds_are_the_best_of_all_training_values(total):
    x, y, z, weight = random_tensors(1, missing=0.05, weighted=True)
    problems, cost, split = problems_of(x, y, z, weight), z.abs() - total * z.abs().mean(), clr.Split

    def value(terms):
        rows = clr.Condition(terms, COLUMNS)(x)
        mass, summed = weight[rows].sum(), (cost * weight)[rows].sum()
        return math.inf if mass < problems.needed else summed / problems.needed if total else (summed / mass).log()

    given = [[split(0, "<=", 1.0), split(1, ">", -1.0)], [split(3, "==", 2), split(1, "<=", 0.5)]]
    packed = map_tensors(lambda each: each[None], PackedTerms.of(given, x.device))
    start = ConditionBatch.unpacked(packed, torch.ones(1, 2).bool(), problems.ranked, weight[None])
    moved = sharpened(CoverGoal(cost[None, None], 0.1, total=total), problems, start, torch.ones(1, 1).bool())
    found = conditions_of(moved, problems.ranked)[0].terms
    assert value(found) < value(given) - 0.01
    for term in found:
        for old in (each for each in term if each.column < 2):
            for cell in x[:, old.column][x[:, old.column].isfinite()].sort().values[:-1:3].tolist():
                other = (*(set(term) - {old}), split(old.column, old.operator, cell))
                assert value([*(set(found) - {term}), other]) > value(found) - 2e-4


def test_a_familys_design_is_a_newton_step_from_the_overall_fit():
    x, y, _, weight = random_tensors(0, weighted=True)
    offset, rows = x[:, 1] ** 2 / 4, x[:, 0] > 0
    z = torch.poisson((0.3 * x[:, 0].abs() + offset).exp(), torch.Generator().manual_seed(0))
    equation = clr.equations.Generalised(clr.equations.LeastSquares(), "poisson")
    design = Design.of(equation, y[None], z[None], weight[None], offset[None], 32)
    overall = equation.rough()(y, z, weight, offset=offset)
    mean, own = (y @ overall + offset).exp(), weight * rows
    step = torch.linalg.solve(y.T * own * mean @ y, y.T @ (own * (z - mean)))
    found = design.restored(design.losses(weight[None], rows[None, None]).least_squares())
    torch.testing.assert_close(found[0, 0], overall + step)
    torch.testing.assert_close(design.deviance[0] * design.spread**2, 2 * (z.xlogy(z / mean) - z + mean))


def test_the_design_has_the_plain_predictors_and_one_column_for_the_others():
    x, y, _, weight = random_tensors(0)
    y = torch.cat([y, (x[:, :2] - 0.5).clamp(min=0), x[:, :2].square()], 1)
    z = y[:, 1] + 3 * y[:, 4] + 0.01 * x[:, 0].roll(1)
    design = Design.of(clr.equations.Select(plain=range(4)), y[None], z[None], weight[None], None, 32)
    assert design.values.shape[-1] == 1 + 4 + 1
    assert design.residuals.max() * design.spread < 0.1
