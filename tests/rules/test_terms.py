import itertools

import pytest
import torch

import torch_clr as clr
from torch_clr.support import tensors


def brute_force(x, k):
    """Every term's membership, in the order of `Terms.up_to`."""
    x = x.double()
    columns = []
    for size in range(1, k + 1):
        for attributes in itertools.combinations(range(x.shape[1]), size):
            for signs in itertools.product([True, False], repeat=size):
                factors = [x[:, i] if sign else 1 - x[:, i] for i, sign in zip(attributes, signs, strict=True)]
                columns.append(torch.stack(factors).prod(0))
    return torch.stack(columns, 1)


@pytest.mark.parametrize("k", [1, 2, 3, 6])
@pytest.mark.parametrize("soft", [False, True])
def test_membership_and_blocked_products(k, soft, monkeypatch):
    monkeypatch.setattr(tensors, "BLOCK_ELEMENTS", 1)
    generator = torch.Generator().manual_seed(k)
    x = torch.rand(700, 4, generator=generator, dtype=torch.float64)
    x = x if soft else x > 0.5
    terms, expected = clr.Terms.up_to(4, k), brute_force(x, k)
    values = torch.randn(3, 700, generator=generator, dtype=torch.float64)
    gates = torch.randn(3, len(terms), generator=generator, dtype=torch.float64)
    assert clr.Terms.count(4, k) == expected.shape[1]
    torch.testing.assert_close(terms(x).double(), expected)
    torch.testing.assert_close(terms.sums(x, values), values @ expected)
    torch.testing.assert_close(terms.mix(x, gates), gates @ expected.T)


def test_gradients_through_recomputed_blocks(monkeypatch):
    monkeypatch.setattr(tensors, "BLOCK_ELEMENTS", 1)
    x = torch.rand(600, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64, requires_grad=True)
    values = x.detach().T.cos()
    (found,) = torch.autograd.grad(clr.Terms.up_to(3, 2).sums(x, values).square().sum(), x)
    (expected,) = torch.autograd.grad((values @ brute_force(x, 2)).square().sum(), x)
    torch.testing.assert_close(found, expected)


def test_union_agrees_with_the_condition():
    generator = torch.Generator().manual_seed(0)
    x, terms = torch.rand(50, 5, generator=generator) < 0.5, clr.Terms.up_to(5, 3).with_always_true()
    chosen = torch.randint(-20, len(terms), (30, 3), generator=generator).clamp(min=-1)
    assert torch.equal(terms.union(x, chosen), torch.stack([terms.condition(row)(x) for row in chosen.tolist()]))


def test_too_many_terms_are_refused_without_listing_them():
    with pytest.raises(ValueError, match=r"k=9 over 500 attributes makes [\d,]+ terms, past term_limit"):
        clr.Terms.up_to(500, 9)


@pytest.mark.parametrize("seed", range(20))
def test_a_condition_of_chosen_terms_has_their_rows_and_no_redundant_term_or_literal(seed):
    terms, x = clr.Terms.up_to(5, k=3), torch.cartesian_prod(*5 * [torch.tensor([False, True])])
    chosen = torch.randint(10, len(terms), (7,), generator=torch.Generator().manual_seed(seed))
    found, rows = terms.condition(chosen.tolist()), terms(x)[:, chosen].any(1)
    assert torch.equal(found(x), rows)
    for term in found.terms:
        others = [other for other in found.terms if other != term]
        for shorter in (others, *([*others, set(term) - {literal}] for literal in term)):
            assert not torch.equal(clr.Condition(shorter)(x), rows)
