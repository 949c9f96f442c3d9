"""Every module that comes from a fit with an exposure asks for one."""

import pickle

import pandas as pd
import pytest
import torch
from torch.nn.functional import pad
from torch.optim.swa_utils import AveragedModel

import torch_clr as clr

COLUMNS, GENERATOR = clr.Columns(["a"]), torch.Generator().manual_seed(0)
X = torch.randn(300, 1, generator=GENERATOR, dtype=torch.float64)
Y, YEARS = pad(X, (0, 1), value=1.0), 100 + 200 * torch.rand(300, generator=GENERATOR, dtype=torch.float64)
Z = torch.poisson(YEARS * (X[:, 0] - 3).exp(), generator=GENERATOR)


def estimator(exposure):
    fit = clr.ConditionalRegressor(family="poisson", condition="a > 0")
    return fit.fit(pd.DataFrame(X.numpy(), columns=["a"]), Z.numpy(), exposure=exposure)


def candidate(exposure):
    return clr.ConditionalLinearRegression(0.5, columns=COLUMNS, family="poisson")(X, Y, Z, exposure=exposure).best


def segments(exposure):
    return clr.SegmentedRegression(COLUMNS, family="poisson")(X, Y, Z, exposure=exposure)


def layer(exposure, head=None):
    head = head or clr.ConditionalLinear(COLUMNS, 1, 0.5, family="poisson")
    head(X, X, Z, exposure=exposure)
    return head.eval()


MODULES = {
    "estimator's module": lambda exposure: estimator(exposure).to_module(),
    "estimator's rule model": lambda exposure: estimator(exposure).to_rule_model(),
    "candidate's module": lambda exposure: candidate(exposure).to_module(),
    "candidate's rule model": lambda exposure: candidate(exposure).to_rule_model(),
    "segments": lambda exposure: segments(exposure).to_rule_model(),
    "layer": layer,
    "layer's rule model": lambda exposure: layer(exposure).to_rule_model(),
}


def predicted(module, **exposure):
    out = module(X, X if isinstance(module, clr.ConditionalLinear) else Y, **exposure)
    return out[0] if isinstance(out, tuple) else out.prediction


@pytest.mark.parametrize("name", MODULES)
def test_a_module_needs_the_exposure_if_and_only_if_its_fit_had_one(name):
    module, loaded = MODULES[name](YEARS), MODULES[name](None)
    assert predicted(loaded).isfinite().all()
    if name != "segments":  # the two fits may have different numbers of segments
        loaded.load_state_dict(module.state_dict())
    for each in (module, pickle.loads(pickle.dumps(module)), module if name == "segments" else loaded):
        with pytest.raises(ValueError, match="fitted with an exposure"):
            predicted(each)
        rates = predicted(each, exposure=torch.ones(300))
        torch.testing.assert_close(predicted(each, exposure=YEARS), YEARS * rates)
        torch.testing.assert_close(rates.median(), (X[:, 0] - 3).exp().median(), rtol=0.15, atol=0)


def test_served_modules_predict_as_the_estimator_does():
    fit = estimator(YEARS)
    expected = torch.from_numpy(fit.predict(pd.DataFrame(X.numpy(), columns=["a"]), exposure=YEARS))
    for module in (fit.to_module(), fit.to_rule_model()):
        torch.testing.assert_close(predicted(module, exposure=YEARS), expected)
    torch.testing.assert_close(torch.export.export(fit.to_module(), (X, Y, YEARS)).module()(X, Y, YEARS)[0], expected)


def test_an_average_or_a_graph_of_the_layer_needs_the_exposure_until_a_reset():
    head = clr.ConditionalLinear(COLUMNS, 1, 0.5, family="poisson")
    average = AveragedModel(head, use_buffers=True)
    average.update_parameters(layer(YEARS, head))
    assert average.module.needs_exposure
    with pytest.raises(RuntimeError, match="fitted with an exposure"):
        torch.export.export(head, (X, X)).module()(X, X)
    head.reset_parameters()
    assert torch.export.export(head, (X, X)).module()(X, X).prediction.isfinite().all()


def test_a_family_that_takes_no_exposure_cannot_need_one():
    with pytest.raises(ValueError, match="normal family takes none"):
        clr.RuleModel([], torch.ones(1, 2), needs_exposure=True)
