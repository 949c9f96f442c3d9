import itertools
import math

import numpy as np
import pytest
import torch

from torch_clr.explain import rule_lists
from torch_clr.explain.rule_lists import RuleRows, rule_list_shapley


def random_model(seed, d, term_rules, literals, n=3, m=4, hold=0.6):
    rng = np.random.default_rng(seed)
    reads = np.array([rng.permutation(d) < literals for _ in term_rules], bool).reshape(len(term_rules), d)
    models = max(term_rules, default=-1) + 2

    def draw(count):
        satisfied = (rng.random((count, *reads.shape)) < hold) | ~reads
        return RuleRows(torch.from_numpy(satisfied), torch.from_numpy(rng.normal(size=(count, models, d))))

    return draw(n), draw(m), term_rules, torch.from_numpy(rng.normal(size=models))


def brute_force(rows, background, term_rules, intercepts):
    """Values and their part through the coefficients, from the definition."""
    n, _, d = rows.contributions.shape
    masks = np.array(list(itertools.product([False, True], repeat=d)))[:, ::-1]
    values, linear = np.zeros((2, n, d))
    for row, baseline in itertools.product(range(n), range(len(background.satisfied))):
        own, other = [part[row].numpy() for part in rows], [part[baseline].numpy() for part in background]
        holds = np.where(masks[:, None], own[0], other[0]).all(-1)
        winner = np.where(holds, term_rules, len(intercepts) - 1).min(-1, initial=len(intercepts) - 1).astype(int)
        worth = intercepts.numpy()[winner] + np.where(masks, own[1][winner], other[1][winner]).sum(-1)
        for column in range(d):
            before = np.flatnonzero(~masks[:, column])
            after = before + 2**column
            weight = np.array([1 / (d * math.comb(d - 1, size)) for size in masks[before].sum(-1)])
            step = (own[1] - other[1])[:, column]
            values[row, column] += weight @ (worth[after] - worth[before])
            linear[row, column] += weight @ (step[winner[after]] + step[winner[before]]) / 2
    return values / len(background.satisfied), linear / len(background.satisfied)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("d", "term_rules", "literals"),
    [(1, [0], 1), (4, [], 0), (4, [0, 1], 0), (6, [0, 0], 2), (9, [1, 0, 2, 1], 5), (7, [0, 1, 2] * 4, 3)],
)
def test_both_parts_match_brute_force(seed, d, term_rules, literals):
    model = random_model(seed, d, term_rules, literals)
    result = rule_list_shapley(*model)
    values, linear = brute_force(*model)
    np.testing.assert_allclose(result.values, values, atol=1e-12)
    np.testing.assert_allclose(result.through_coefficients, linear, atol=1e-12)
    np.testing.assert_allclose(result.through_condition, values - linear, atol=1e-12)
    np.testing.assert_allclose(result.base_value + result.values.sum(-1), result.prediction, atol=1e-12)


def test_chunks_do_not_change_the_values(monkeypatch):
    model = random_model(0, 8, [0, 0, 1, 1], 4)
    whole = rule_list_shapley(*model)
    monkeypatch.setattr(rule_lists, "_CUBE_CHUNK_CELLS", 16)
    monkeypatch.setattr(rule_lists, "_ROW_CHUNK_CELLS", 1)
    torch.testing.assert_close(rule_list_shapley(*model).values, whole.values, atol=1e-13, rtol=0)


def hardest_case(terms, d):
    """Terms of three columns of their own, which the row all satisfies and the baseline all fails."""
    reads = torch.arange(d) // 3 == torch.arange(terms)[:, None]
    zeros = torch.zeros(1, 2, d, dtype=torch.float64)
    row = RuleRows(torch.ones_like(reads)[None], zeros + 1)
    return row, RuleRows(~reads[None], zeros), [0] * terms, torch.tensor([1.0, 0.0])


def test_twelve_terms_among_thousands_of_columns():
    result = rule_list_shapley(*hardest_case(12, 5000))
    # By symmetry the 36 columns of the condition share the step of 1 between the intercepts.
    np.testing.assert_allclose(result.through_condition[0], [1 / 36] * 36 + [0] * 4964, atol=1e-10)
    np.testing.assert_allclose(result.through_coefficients, 1, atol=1e-10)


def test_too_many_cases_are_refused(monkeypatch):
    monkeypatch.setattr(rule_lists, "MAX_CUBES", 2**8)
    rule_list_shapley(*hardest_case(8, 30))
    with pytest.raises(ValueError, match=r"9 terms over 27 columns.*explain\.shapley"):
        rule_list_shapley(*hardest_case(9, 30))


def test_no_rows_and_no_background():
    assert rule_list_shapley(*random_model(0, 5, [0], 2, n=0)).values.shape == (0, 5)
    with pytest.raises(ValueError, match="background must have at least one row"):
        rule_list_shapley(*random_model(0, 5, [0], 2, m=0))


def test_device_and_gradients(device):
    rows, background, term_rules, intercepts = random_model(0, 4, [0, 0, 1], 2, n=2, m=2)

    def values(own, other, intercepts):
        sides = RuleRows(rows.satisfied.to(device), own), RuleRows(background.satisfied.to(device), other)
        return rule_list_shapley(*sides, term_rules, intercepts).values

    inputs = [part.to(device).requires_grad_() for part in (rows.contributions, background.contributions, intercepts)]
    assert values(*inputs).device == device
    with device:
        assert torch.autograd.gradcheck(values, inputs, fast_mode=True)
