import itertools
import math

import pytest
import torch

import torch_clr as clr
from tests.search.tables import COLUMNS, jaccard, random_tensors

pytestmark = pytest.mark.filterwarnings("error::torch_clr.FitWarning")


def planted(rows=1500, seed=0, columns=5):
    """The costs are three times as large in two boxes, which hold 13% of the rows."""
    generator = torch.Generator().manual_seed(seed)
    x, noise = (torch.randn(rows, width, generator=generator, dtype=torch.float64) for width in (columns, 1))
    inside = ((x[:, 0] > 0.7) & (x[:, 1] < -0.6)) | ((x[:, 2] > 0.8) & (x[:, 3] > 0.5))
    return x, noise[:, 0].abs() * (1 + 2 * inside), inside


def test_a_planted_region_is_found_whole_in_most_trials():
    x, costs, inside = (torch.stack(each) for each in zip(*[planted(seed=seed) for seed in range(8)], strict=True))
    covered = clr.find_slice(x, costs, mu=0.1).covers(x)
    assert sum(jaccard(*pair) > 0.85 for pair in zip(covered, inside, strict=True)) >= 6


@pytest.mark.parametrize("seed", range(3))
def test_the_figures_and_the_caps_hold_on_any_table(seed):
    x, _, costs, weight = random_tensors(seed, rows=40 + 80 * seed, missing=0.15, weighted=True)
    k, max_terms, mu = seed % 3 + 1, seed + 1, torch.tensor([0.15, 0.6, 1.0]).double()
    settings = {"columns": COLUMNS, "sample_weight": weight, "k": k, "max_terms": max_terms}
    batch = clr.find_slice(x, costs, mu, worst=seed % 2 == 0, **settings)
    for place, share in enumerate(mu):
        found = batch[place]
        inside = weight * found.condition(x)
        torch.testing.assert_close(
            (found.mean, found.coverage), (inside @ costs / inside.sum(), inside.sum() / weight.sum())
        )
        torch.testing.assert_close(found.overall, weight @ costs / weight.sum())
        assert found.coverage >= share - 1e-6
        assert len(found.condition.terms) <= max_terms
        assert max(map(len, found.condition.terms)) <= k
        alone = clr.find_slice(x, costs, share, worst=seed % 2 == 0, **settings)
        assert torch.equal(alone.covers(x), found.covers(x))


@pytest.mark.parametrize("seed", range(3))
def test_without_noise_it_matches_the_best_pair_of_boolean_literals(seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(3000, 6, generator=generator) < 0.5
    costs = x.double() @ torch.randn(6, generator=generator).double()
    pairs = (first & second for first, second in itertools.combinations([*x.T, *~x.T], 2))
    best = max(costs[rows].mean() for rows in pairs if rows.double().mean() >= 0.2)
    assert clr.find_slice(x, costs, 0.2, k=2, max_terms=1).mean == pytest.approx(best)


@pytest.mark.parametrize("seed", range(3))
def test_a_region_of_exactly_mu_gets_its_one_literal(seed):
    x = planted(280, seed)[0]
    inside = x[:, 0] > x[:, 0].quantile(0.9)
    found = clr.find_slice(x, inside, 0.1)
    assert torch.equal(found.covers(x), inside)
    assert list(map(len, found.condition.terms)) == [1]


def test_the_sign_the_origin_and_the_unit_of_the_costs_do_not_matter():
    x, costs, _ = planted(500)
    found, lowest = clr.find_slice(x, costs), clr.find_slice(x, -1e-6 * costs - 7, worst=False)
    assert lowest.condition == found.condition
    torch.testing.assert_close(lowest.mean, -1e-6 * found.mean - 7)


def test_rows_of_no_weight_and_one_wild_cost_have_no_say():
    x, costs, inside = planted(3000)
    weight = (torch.arange(3000) % 3 > 0).double()
    spoilt = costs.where(weight > 0, 1e6 * x[:, 4]).index_fill(0, (~inside & (weight > 0)).nonzero()[0], 1e9)
    assert jaccard(clr.find_slice(x, spoilt, sample_weight=weight).covers(x), inside) > 0.85


@pytest.mark.parametrize("costs", [torch.zeros(300), torch.arange(300) == 7], ids=["constant", "one event"])
def test_degenerate_costs_get_a_slice(costs):
    found = clr.find_slice(planted(300)[0], costs, 0.2)
    assert found.coverage >= 0.2
    assert found.mean >= found.overall


def test_the_mean_is_differentiable_and_stays_on_the_device(device):
    with torch.device("cpu"):
        x, costs, _ = planted(200)
    x, costs = x.to(device), costs.to(device, torch.float32).requires_grad_()
    found = clr.find_slice(x, costs)
    assert (found.mean.device, found.mean.dtype) == (device, torch.float32)
    torch.testing.assert_close(torch.autograd.grad(found.mean, costs)[0], found.covers(x) / found.covers(x).sum())


def test_a_wide_table_is_screened_and_a_long_one_sampled():
    x, _, _ = planted(300, columns=150)
    with pytest.warns(clr.FitWarning, match="only the 64 columns"):
        assert torch.equal(clr.find_slice(x, x[:, 140] > 1).covers(x), x[:, 140] > 1)
    x = planted(40_000)[0][:, :1]
    found = clr.find_slice(x, x[:, 0])
    assert 0.1 <= found.coverage == found.covers(x).double().mean() < 0.115


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, costs: clr.find_slice(x, costs[:9]), r"costs must have shape .* as in x, got \(9,\)"),
        (lambda x, costs: clr.find_slice(x, costs.numpy()), "costs must be a torch.Tensor"),
        (lambda x, costs: clr.find_slice(x, costs.index_fill(0, torch.tensor(3), math.nan)), r"costs\[3\] is nan"),
        (lambda x, costs: clr.find_slice(x, costs, 0), r"mu must be in \(0, 1\]"),
        (lambda x, costs: clr.find_slice(x, costs, worst="no"), "worst must be"),
        (lambda x, costs: clr.find_slice(x, costs, sample_weight=-costs), r"sample_weight\[0\]"),
        (lambda x, costs: clr.find_slice(x, costs, columns=clr.Columns(2)), "to match columns"),
        (lambda x, costs: clr.find_slice(x, costs.expand(2, -1)).condition, r"use found\[i\].condition"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*planted(50)[:2])
