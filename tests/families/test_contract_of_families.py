"""What every family promises, against statsmodels, torch's own losses and automatic differentiation."""

import pickle

import pytest
import statsmodels.api as sm
import torch

from torch_clr import families
from torch_clr.families import family_of

PEERS = {
    "normal": sm.families.Gaussian(),
    "binary": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
    "tweedie": sm.families.Tweedie(sm.families.links.Log(), var_power=1.5),
}
NAMES = [*PEERS, "lognormal"]


def rows(name):
    generator = torch.Generator().manual_seed(0)
    linear, other = torch.randn(2, 50, generator=generator, dtype=torch.float64)
    targets = {"normal": other, "binary": (other > 0).double(), "poisson": other.exp().floor()}
    return linear, (targets | {"tweedie": other.clamp(min=0)}).get(name, other.exp())


@pytest.mark.parametrize("name", PEERS)
def test_the_deviance_is_that_of_statsmodels(name):
    family, (linear, z) = family_of(name), rows(name)
    expected = PEERS[name].resid_dev(z.numpy(), PEERS[name].fitted(linear.numpy())) ** 2
    torch.testing.assert_close(family.deviance(linear, z), torch.tensor(expected))


@pytest.mark.parametrize("name", NAMES)
def test_the_working_response_is_a_newton_step_on_the_deviance(name):
    family, (linear, z) = family_of(name), rows(name)
    (slope,) = torch.autograd.grad(family.deviance(linear.requires_grad_(), z).sum() / 2, linear, create_graph=True)
    for observed in (False, True):
        response, curvature = family.working(linear, z, observed)
        torch.testing.assert_close(curvature * (linear - response), slope)
    torch.testing.assert_close(curvature, torch.autograd.grad(slope.sum(), linear)[0])


@pytest.mark.parametrize("name", NAMES)
def test_the_link_is_undone_and_far_predictions_cost_a_finite_amount(name):
    family, (linear, z) = family_of(name), rows(name)
    torch.testing.assert_close(family.link(family.inverse(linear)), linear)
    torch.testing.assert_close(torch.tensor(family.inverse_of_array(linear.numpy())), family.inverse(linear))
    for dtype in (torch.float32, torch.float64):
        assert family.deviance(1e4 * linear.to(dtype), z.to(dtype)).isfinite().all()
    assert pickle.loads(pickle.dumps(family)) == family


def test_several_classes_cost_twice_the_cross_entropy():
    linear, z = torch.randn(9, 3, generator=torch.Generator().manual_seed(0)), torch.arange(9) % 3
    expected = 2 * torch.nn.functional.cross_entropy(linear, z, reduction="none")
    torch.testing.assert_close(families.Multinomial().deviance(linear, z), expected)
    with pytest.raises(ValueError, match=r"from 0 to 2, but z\[2\] is 3"):
        families.Multinomial().deviance(linear, z + 1)


@pytest.mark.parametrize(("name", "bad"), [("binary", 2), ("poisson", -1), ("gamma", 0), ("lognormal", 0)])
def test_a_target_outside_the_family_is_named(name, bad):
    with pytest.raises(ValueError, match=rf"{name} family, but z\[1\] is {bad}"):
        family_of(name).check(torch.tensor([1.0, bad]))


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match=r"exposure\[1\] is 0"):
        families.Poisson().offset(torch.tensor([1.0, 0.0]))
    with pytest.raises(ValueError, match="binary family takes no exposure"):
        families.Binary().offset(torch.ones(2))
    with pytest.raises(ValueError, match="between 1"):
        families.Tweedie(2)
    with pytest.raises(ValueError, match="'poisson'"):
        family_of("count")
