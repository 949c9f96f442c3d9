import pytest
import torch

import torch_clr as clr

TERMS = clr.Terms.up_to(5, 2).with_always_true()


def problem(seed, rows=300):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(rows, 5, generator=generator) < 0.5
    y, z, weight = torch.rand(rows, 4, generator=generator, dtype=torch.float64).split([2, 1, 1], 1)
    return x, y, z[:, 0], weight[:, 0], torch.randn(3, 2, generator=generator, dtype=torch.float64)


def greedy_by_hand(x, weight, share, score, candidates):
    covered = torch.zeros(len(x), dtype=torch.bool)
    while weight[covered].sum() < share * weight.sum() * (1 - 1e-12):
        covered |= min((new for term in candidates if (new := term & ~covered).any()), key=score)
    return covered


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mu", [0.2, 0.6, 1.0])
def test_the_default_cover_matches_a_plain_loop_and_has_no_idle_term(seed, mu):
    x, y, z, weight, rules = problem(seed)
    chosen = clr.GreedyCover()(clr.Rows.of(x, y, z, weight), TERMS, rules, mu).chosen
    for rule, terms in zip(rules, chosen, strict=True):
        cost = weight * (z - y @ rule) ** 2
        expected = greedy_by_hand(x, weight, mu, lambda new, c=cost: c[new].sum() / weight[new].sum(), TERMS(x).T)
        holds = TERMS(x)[:, terms[terms >= 0]]
        assert torch.equal(holds.any(1), expected)
        assert (holds & (holds.sum(1, keepdim=True) == 1)).any(0).all()


@pytest.mark.parametrize("cap", [1, 2])
def test_a_cap_on_terms_still_reaches_the_coverage(cap):
    x, y, z, _, rules = problem(0)
    chosen = clr.GreedyCover(max_terms=cap)(clr.Rows.of(x, y, z), TERMS, rules, 0.7).chosen
    assert chosen.shape[-1] <= cap
    assert (TERMS.union(x, chosen).sum(-1) >= 210).all()


@pytest.mark.parametrize("seed", range(4))
def test_the_papers_cover_matches_a_plain_loop(seed):
    x, y, z, weight, rules = problem(seed)
    rows, holds = clr.Rows.of(x, y, z, weight), TERMS(x).T
    totals = holds.double() @ (weight * (z - y @ rules[0]) ** 2)
    least = min(bound for bound in totals if weight[holds[totals <= bound].any(0)].sum() >= 0.475 * weight.sum())
    for bound, epsilon in [(least, None), (1.5 * least, float(1.5 * least / (1.1 * 0.5 * weight.sum())))]:
        expected = greedy_by_hand(x, weight, 0.475, lambda new: -weight[new].sum(), holds[totals <= bound])
        assert torch.equal(TERMS.union(x, clr.PaperCover(epsilon)(rows, TERMS, rules[:1], 0.5).chosen)[0], expected)


@pytest.mark.parametrize("temperature", [0.02, 0.3, 10.0])
@pytest.mark.parametrize(("mu", "max_steps"), [(0.3, 32), (0.9, 1), (1.0, 32)])
def test_the_soft_cover_meets_the_coverage(temperature, mu, max_steps):
    x, y, z, weight, rules = problem(0)
    rows = clr.Rows.of(0.1 + 0.8 * x, y, z, weight)
    membership = clr.SoftCover(temperature, max_steps)(rows, TERMS, rules, mu)
    assert ((membership >= 0) & (membership <= 1)).all()
    torch.testing.assert_close(membership @ weight / weight.sum(), torch.full((3,), mu, dtype=torch.float64))


@pytest.mark.parametrize("seed", range(4))
def test_the_soft_cover_cools_to_the_hard_one(seed):
    *data, rules = problem(seed)
    rows = clr.Rows.of(*data)
    hard = TERMS.union(rows.x, clr.GreedyCover()(rows, TERMS, rules, 0.5).chosen).double()
    gaps = [(clr.SoftCover(t)(rows, TERMS, rules, 0.5) - hard).abs().mean() for t in (1, 0.01, 1e-6)]
    assert gaps[0] > gaps[1] > gaps[2]
    assert gaps[2] < 1e-9


def test_soft_cover_gradcheck():
    x, *rest = problem(0, rows=20)

    def membership(x, y, z, weight, rules):
        return clr.SoftCover(0.3)(clr.Rows.of(x, y, z, weight), TERMS, rules, 0.5)

    inputs = [part.clone().requires_grad_() for part in (0.2 + 0.6 * x.double(), *rest)]
    assert torch.autograd.gradcheck(membership, inputs, fast_mode=True)


@pytest.mark.parametrize("seed", range(3))
def test_refits_are_distinct_least_squares_fits_that_beat_their_starts(seed):
    x, y, z, weight, _ = problem(seed)
    rows, starts = clr.Rows.of(x, y, z, weight), torch.randn(40, 2, generator=torch.Generator().manual_seed(seed))
    once, fits = (clr.Refit(rounds)(clr.GreedyCover(), rows, TERMS, starts, 0.4, keep=40) for rounds in (0, 10))
    covered = TERMS.union(x, fits.chosen)[fits.valid]
    assert torch.equal(once.weights, once.start)
    assert fits.loss[0] < once.loss[0]
    assert len(covered.unique(dim=0)) == len(covered)
    assert (fits.loss[fits.valid].diff() >= 0).all()
    for inside, weights, loss in zip(covered, fits.weights, fits.loss, strict=False):
        root = weight[inside, None].sqrt()
        torch.testing.assert_close(weights, torch.linalg.lstsq(root * y[inside], root * z[inside, None])[0][:, 0])
        torch.testing.assert_close(loss, weight[inside] @ (z - y @ weights)[inside] ** 2 / weight[inside].sum())
