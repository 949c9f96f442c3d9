"""Several outputs, other families, and gradients through the condition."""

import copy

import pytest
import torch
from torch import nn
from torch.distributions import Gamma
from torch.nn.functional import pad

import torch_clr as clr

pytestmark = pytest.mark.filterwarnings("error::torch_clr.FitWarning")
COLUMNS, ROWS = clr.Columns(["a", "b"]), 1024
GENERATOR = torch.Generator().manual_seed(0)
X, Y, NOISE = torch.randn(ROWS, 7, generator=GENERATOR, dtype=torch.float64).split([2, 2, 3], 1)
EXPOSURE, WEIGHT = 0.5 + torch.rand(2, ROWS, generator=GENERATOR, dtype=torch.float64)
INSIDE, SLOPES = X[:, 0] > 0, torch.tensor([[1.0, -0.5, 0.0], [0.5, 0.0, -1.0]]).double()


def drawn(family, linear):
    """A target of the family about this (N, 3) linear predictor. Only classes use more than its first column."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        mean, spread = linear[:, 0].exp() * EXPOSURE, Gamma(4.0, 4.0).sample((ROWS,))
        return {
            "lognormal": (linear[:, 0] + 0.3 * NOISE[:, 0]).exp(),
            "binary": linear[:, 0].sigmoid().bernoulli(),
            "multinomial": linear.softmax(1).multinomial(1)[:, 0],
            "poisson": torch.poisson(30 * mean),
            "gamma": 1e6 * mean * spread,
            "tweedie": 1e-3 * torch.poisson(mean) * spread,
        }[family]


def layer(family="normal", **settings):
    outputs = {"out_features": 3} if family == "multinomial" else {}
    return clr.ConditionalLinear(COLUMNS, 2, 0.4, family=family, **{"search_every": None, **outputs, **settings})


def exposure_for(head, rows=slice(None)):
    return EXPOSURE[rows] if head.family.takes_exposure else None


def trained(head, z, steps, size=ROWS):
    for step in range(steps):
        rows = slice(step * size % ROWS, step * size % ROWS + size)
        head(X[rows], Y[rows], z[rows], WEIGHT[rows], exposure=exposure_for(head, rows))
    return head.eval()


FAMILIES = ["lognormal", "binary", "multinomial", "poisson", "gamma", "tweedie"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_steps_end_at_the_least_deviance_of_the_covered_rows(family):
    z = drawn(family, torch.where(INSIDE[:, None], Y @ SLOPES, -Y @ SLOPES / 2))
    head = trained(layer(family, condition="a > 0", equation=clr.equations.LeastSquares(), momentum=1.0), z, 80)
    model, y, exposure = head.to_rule_model(), pad(Y, (0, 1), value=1.0), exposure_for(head)
    loss, out = model.loss(X, y, z, WEIGHT * INSIDE, exposure=exposure), head(X, Y, z, WEIGHT, exposure=exposure)
    # The deviance is convex, so a gradient of 0 marks its minimum.
    assert torch.autograd.grad(loss.log(), model.weights)[0].abs().max() < 1e-4
    torch.testing.assert_close((out.loss, out.prediction), (loss, model(X, y, exposure).prediction))
    small = trained(layer(family, condition="a > 0"), z, 60, size=64)
    assert small(X, Y, z, WEIGHT, exposure=exposure).loss < 1.15 * loss


@pytest.mark.parametrize("family", ["binary", "multinomial", "poisson"])
def test_a_search_finds_the_rows_that_a_family_predicts_well(family):
    linear = (1 if family == "poisson" else 12) * torch.where(INSIDE[:, None], Y @ SLOPES, NOISE)
    head = trained(layer(family), z := drawn(family, linear), 1)
    assert head.search()
    covered = head(X, Y, z, exposure=exposure_for(head)).covered
    assert covered.double().mean() > 0.38
    assert INSIDE[covered].double().mean() > 0.97


@pytest.mark.parametrize("sign", [1, -1])
def test_a_search_for_another_family_on_boolean_x(sign):
    z = drawn("binary", 12 * torch.where(INSIDE[:, None], Y @ SLOPES, NOISE))
    (head := clr.ConditionalLinear(2, 2, 0.4, family="binary"))(sign * X > 0, Y, z)
    assert head.search()
    assert head.condition == clr.Condition([[(0, sign > 0)]])


@pytest.mark.parametrize("family", ["binary", "multinomial", "poisson"])
@pytest.mark.parametrize("z", [Y[:, 0] > 0, torch.zeros(ROWS)], ids=["separated", "zeros"])
def test_separated_classes_and_a_target_of_zeros_get_a_finite_fit(family, z):
    head = trained(layer(family, condition="a > 0"), z, 100, size=32)
    assert head.weights.abs().max() < 20
    assert head.intercept.abs().max() < 20


def test_outputs_share_one_condition_and_each_has_its_own_equation():
    # Each output alone is as quiet on other rows. Only where a > 0 are all of them.
    quiet = INSIDE[:, None] | torch.stack([X[:, 1] > -0.5, X[:, 1] < 0.5, X[:, 1].abs() > 0.3], 1)
    z = Y @ SLOPES + 5 + NOISE * torch.where(quiet, 0.1, 3)
    head = trained(layer(out_features=3), z, 1)
    assert head.search()
    out = head(X, Y, z)
    assert out.loss < 1.2 * 0.1**2
    torch.testing.assert_close(out.loss, (out.prediction - z)[out.covered].square().mean())
    torch.testing.assert_close(out.prediction, Y @ head.weights + head.intercept)
    alone = trained(layer(condition=head.condition), z[:, 1], 1)
    torch.testing.assert_close((head.weights[:, 1], head.intercept[1]), (alone.weights, alone.intercept))


@pytest.mark.parametrize("family", ["multinomial", "poisson"])
def test_other_families_stay_on_the_device(family, device):
    with torch.device(device):
        head = layer(family, condition="a > 0", width=0.1)
    x, y, z = X.to(device), Y.to(device), (NOISE[:, 0] > 0).long().to(device)
    assert head(x, y, z).loss.device == device
    assert head.eval()(x, y, z).loss.device == device


def test_bad_targets_and_settings_are_refused_and_change_nothing():
    ones = torch.ones(ROWS)
    for family, z, exposure, message in [
        ("poisson", -ones, None, r"zero or more in the poisson family, but z\[0\]"),
        ("poisson", ones, 0 * ones, "exposure must be finite and above zero"),
        ("binary", 2 * ones, None, "from 0 to 1"),
        ("binary", ones, ones, "takes no exposure"),
        ("multinomial", 3 * ones, None, "from 0 to 2"),
        ("multinomial", ones / 2, None, "class label"),
    ]:
        for head in (layer(family), layer(family).eval()):
            with pytest.raises(ValueError, match=message.replace(" in the poisson family", ".*")):
                head(X, Y, z, exposure=exposure)
            torch.testing.assert_close(head.state_dict(), layer(family).state_dict())
    for call, message in [
        (lambda: layer("multinomial", out_features=None), "the number of classes"),
        (lambda: layer(out_features=2)(X, Y, ones), r"z must have shape \(1024, 2\)"),
        (lambda: clr.ConditionalLinear(3, 2, 0.4, width=0.1), "width softens thresholds"),
        (lambda: layer(search=clr.ColumnSearch(clr.Columns(2))), "search must be on the layer's columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_gradient_in_x_is_that_of_the_loss_with_cells_missing():
    z = torch.where(INSIDE, Y[:, 0], NOISE[:, 0])
    head = trained(layer(condition="a > 0.9 or (a > 0 and b <= -0.2)", width=0.3), z, 1).train()
    missing = torch.arange(24).view(12, 2) % 7 == 0

    def loss(x):
        return copy.deepcopy(head)(x.masked_fill(missing, torch.nan), Y[:12], z[:12]).loss

    assert torch.autograd.gradcheck(loss, x := X[:12].clone().requires_grad_())
    assert torch.autograd.grad(loss(x), x)[0].count_nonzero() == (~missing).sum()
    assert not list(head.parameters())


def test_a_network_learns_the_score_that_the_condition_reads():
    torch.manual_seed(0)
    inputs, y, noise = torch.randn(6000, 8).split([5, 2, 1], 1)
    z = torch.where(inputs.sum(1) > 0, 2 * y[:, 0] - y[:, 1] + 0.1 * noise[:, 0], 2 * noise[:, 0])
    score, head = nn.Linear(5, 1), clr.ConditionalLinear(clr.Columns(["score"]), 2, 0.4, width=0.1, warmup=8)
    optimiser = torch.optim.Adam(score.parameters(), 0.02)
    for rows in torch.randint(4000, (200, 256)):
        optimiser.zero_grad()
        head(score(inputs[rows]), y[rows], z[rows]).loss.backward()
        optimiser.step()
    out = head.eval()(score(inputs[4000:]), y[4000:], z[4000:])
    assert out.loss < 2 * 0.1**2
    assert out.covered.float().mean() > 0.95 * 0.4
