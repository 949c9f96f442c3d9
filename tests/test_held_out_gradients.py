"""Results that predict, and what a training loop needs of both modules: gradients, costs and autocast."""

import pickle

import pytest
import torch

import torch_clr as clr
from torch_clr.equations import Huber, Quantile, Ridge, Select

COLUMNS = clr.Columns(["a", "b"])
MODULES = {
    "one rule": lambda **settings: clr.ConditionalLinearRegression(0.5, columns=COLUMNS, **settings),
    "segments": lambda **settings: clr.SegmentedRegression(COLUMNS, **settings),
}
both_modules = pytest.mark.parametrize("module", MODULES.values(), ids=MODULES)


def two_lines(*batch, rows=200, family="normal"):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, *batch, rows, 2, generator=generator, dtype=torch.float64)
    x = x.round()
    z = torch.where(x[..., 0] > 0.3, y[..., 0], -y[..., 0])
    z = z + 0.3 * y[..., 1] if family == "normal" else torch.poisson(z.exp(), generator)
    return x, y.index_fill(-1, torch.tensor(1), 1), z


def test_a_batch_predicts_as_each_best_candidate_does():
    x, y, z = two_lines(2, 3, rows=120, family="poisson")
    years = torch.linspace(1, 2, 120)
    result = MODULES["one rule"](family="poisson", equation=Select())(x, y, z, exposure=years)
    predicted = result.predict(x[0], 3 * y[0], years)
    assert predicted.shape == (2, 3, 120)
    for place in [(0, 0), (1, 2)]:
        expected = result[place].best.to_rule_model()(x[0, place[1]], 3 * y[0, place[1]], years).prediction
        torch.testing.assert_close(predicted[place], expected)
    for arguments, message in [
        ((x, y), "pass exposure="),
        ((x, y[..., :1], years), "2 columns"),
        ((x[:, :2], y[:, :2], years), "broadcast"),
    ]:
        with pytest.raises(ValueError, match=message):
            result.predict(*arguments)


@pytest.mark.parametrize("is_boolean", [False, True])
def test_a_held_out_loss_has_the_gradient_of_finite_differences(is_boolean):
    x, y, z = two_lines(rows=240)
    x, settings = (x > 0.3, {"list_regression": False}) if is_boolean else (x, {"columns": COLUMNS})

    def held_out(alpha, tilt, bend):
        features = y + bend * y.square() - bend * y[:, 1:] * torch.tensor([0, 1])
        module = clr.ConditionalLinearRegression(0.5, equation=Ridge(alpha), **settings)
        result = module(x[:160], features[:160], z[:160], 1 + tilt * z[:160].tanh())
        return (result.predict(x[160:], features[160:]) - z[160:])[result.covers(x[160:])[0]].square().mean()

    inputs = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (3.0, 0.2, 0.1)]
    assert torch.autograd.gradcheck(held_out, inputs)


@both_modules
@pytest.mark.parametrize("settings", [{"equation": Huber()}, {"equation": Select()}, {"family": "poisson"}], ids=str)
def test_a_row_of_weight_zero_has_the_gradient_of_one_just_above(module, settings):
    x, y, z = two_lines(family=settings.get("family", "normal"))
    slopes = []
    for least in (0, 1e-10):
        weight = torch.ones_like(z).index_fill(0, torch.arange(6), least).requires_grad_()
        # The search counts the rows that have any weight, so the segments are held fixed.
        fixed = {"conditions": ["a > 0.5"]} if module is MODULES["segments"] else {}
        result = module(**settings)(x, y, z, weight, **fixed)
        slopes.append(torch.autograd.grad(result.weights[0, 0] + result.loss.flatten()[0], weight)[0])
    assert slopes[1][:6].abs().max() > 1e-4
    torch.testing.assert_close(*slopes, rtol=0.02, atol=2e-5)


@both_modules
def test_a_model_keeps_the_cost_of_its_equation(module):
    x, y, z = two_lines()
    result = pickle.loads(pickle.dumps(module(equation=Quantile(0.9))(x, y, z)))
    model = pickle.loads(pickle.dumps(getattr(result, "best", result).to_rule_model()))
    residuals = z - model(x, y).prediction
    torch.testing.assert_close(
        model.loss(x, y, z), torch.where(residuals > 0, 0.9 * residuals, -0.1 * residuals).mean()
    )


@both_modules
def test_a_model_prints_its_predictors_by_the_names_that_it_is_given(module):
    result = module()(*two_lines())
    found = getattr(result, "best", result)
    assert "* dose" in repr(found.to_rule_model(["dose", "intercept"]))
    with pytest.raises(ValueError, match="predictor_names must have 2 names"):
        found.to_rule_model(["dose"])


def test_an_estimators_model_keeps_the_cost_of_its_fitter():
    _, y, z = two_lines()
    estimator = clr.SegmentedRegressor(1, fitter=Quantile(0.5), scale="log").fit(y[:, :1].numpy(), z.exp().numpy())
    model, rows = estimator.to_rule_model(), estimator.coding_.tensors(y[:, :1].numpy())
    torch.testing.assert_close(model.loss(*rows, z.exp()), (z - model(*rows).linear).abs().mean() / 2)


@both_modules
def test_a_learned_penalty_that_steps_past_zero_stays_a_penalty(module):
    learned = module(equation=Ridge(torch.nn.Parameter(torch.tensor(1.0))))
    learned.equation.alpha.data.fill_(-100.0)
    torch.testing.assert_close(learned(*two_lines()).weights, module(equation=Ridge(100.0))(*two_lines()).weights)


@both_modules
def test_autocast_changes_no_result(module):
    x, y, z = (each.float() for each in two_lines())

    def outputs():
        result = module()(x, y, z)
        model = getattr(result, "best", result).to_rule_model().soften(x)
        return result.weights, model(x, y).prediction, clr.find_slice(x, z).mean

    with torch.autocast("cpu", torch.bfloat16):
        cast = outputs()
    torch.testing.assert_close(cast, outputs(), rtol=0, atol=0)
