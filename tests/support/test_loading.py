"""A refused `state_dict` changes nothing in a module that resizes itself."""

import copy

import pytest
import torch
from torch import nn

import torch_clr as clr

COLUMNS = clr.Columns(["a", "b"])
X = torch.randn(64, 2, generator=torch.Generator().manual_seed(0))


def rules(*conditions, dim=2, **settings):
    return clr.RuleModel(conditions, torch.full((len(conditions) + 1, dim), float(dim)), columns=COLUMNS, **settings)


def gated(text, dim):
    condition, zero = clr.Condition.parse(text, COLUMNS), torch.zeros(())
    return clr.Candidate(condition, torch.ones(dim), zero, zero, zero).to_module()


def layer(condition, dim):
    head = clr.ConditionalLinear(COLUMNS, dim, 0.5, condition=condition, store_rows=True)
    head(X, X[:, :dim], X.prod(1))
    return head


# Each gives a module, and another whose state does not suit it.
PAIRS = {
    "hard into soft": lambda: (rules("a > 0 and b <= 1").soften(X), rules("b > 0")),
    "soft into hard": lambda: (rules("b > 0"), rules("a > 0", "b > 1", ceiling=2.0).soften(X)),
    "gates": lambda: (rules("a > 0 and b <= 1").soften(X).gates, rules("b > 0").gates),
    "gated": lambda: (gated("a > 0", 2), gated("a > 1 or b > 1", 3)),
    "thresholds": lambda: (clr.LearnableThresholds(X), clr.LearnableThresholds(2 * X, cuts=3, softness=0.5)),
    "layer": lambda: (layer("a > 0", 2), layer(" or ".join(f"{i} < b <= {i}.5" for i in range(9)), 1)),
}


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", PAIRS)
def test_a_refused_state_changes_nothing(name, strict, is_nested):
    module, other = (nn.Sequential(each) if is_nested else each for each in PAIRS[name]())
    before, text, parameters = copy.deepcopy(module.state_dict()), repr(module), list(module.parameters())
    with pytest.raises(RuntimeError, match=r"size mismatch|Missing key|must be complete"):
        module.load_state_dict(other.state_dict(), strict=strict)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert repr(module) == text
    assert all(first is second for first, second in zip(module.parameters(), parameters, strict=True))


def test_an_unexpected_entry_is_refused_before_anything_is_loaded():
    model = rules("a > 0")
    with pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict(rules("b > 0 or a > 1").state_dict() | {"extra": torch.ones(1)})
    assert model.conditions == rules("a > 0").conditions


def test_a_partial_state_that_resizes_nothing_loads_without_strict():
    network = nn.Sequential(rules("a > 0"))
    assert network.load_state_dict({"0.weights": torch.zeros(2, 2)}, strict=False).missing_keys
    assert not network[0].weights.any()
