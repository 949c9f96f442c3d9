import numpy as np
import pytest
import statsmodels.api as sm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from torch_clr.equations import Generalised, Huber, LeastSquares, Ridge, Select, default_equation
from torch_clr.equations.protocol import predictions
from torch_clr.families import family_of
from torch_clr.losses import TermLosses, gram
from torch_clr.support.notices import FitWarning

pytestmark = pytest.mark.filterwarnings("error")
LOG = sm.families.links.Log()
PEERS = {
    "binary": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(LOG),
    "tweedie": sm.families.Tweedie(LOG, var_power=1.5),
}
every_family = pytest.mark.parametrize("family", PEERS)


def table(family, rows=300, seed=0):
    """y, z, the weights and the offset. The intercept is the last column, and the third has no effect."""
    random = np.random.default_rng(seed)
    y = np.c_[random.normal(size=(rows, 3)), np.ones(rows)]
    offset = np.log(random.uniform(0.2, 2, rows)) * (family != "binary")
    mean = np.exp(y @ [0.8, -0.6, 0, -0.3] + offset)
    z = {
        "binary": random.random(rows) < mean / (1 + mean),
        "poisson": random.poisson(mean),
        "gamma": 1000 * random.gamma(0.7, mean / 0.7),
        "tweedie": 1000 * random.gamma(random.poisson(np.sqrt(mean)), np.sqrt(mean)),
    }[family]
    tensors = [torch.tensor(each, dtype=torch.float64) for each in (y, z, random.uniform(0.5, 2, rows), offset)]
    return *tensors[:3], None if family == "binary" else tensors[3]


def means(equation, y, weights, weight, offset):
    linear = predictions(y, weights, equation.limits(y, weight))
    return equation.family.inverse(linear if offset is None else linear + offset)


@every_family
def test_with_least_squares_it_is_the_maximum_likelihood_fit(family):
    y, z, weight, offset = table(family)
    peer = sm.GLM(z.numpy(), y.numpy(), PEERS[family], offset=offset, var_weights=weight.numpy()).fit(tol=1e-13)
    equation = Generalised(LeastSquares(), family)
    weights = equation(y, z, weight, offset)
    np.testing.assert_allclose(weights, peer.params, atol=1e-6)
    linear = y @ weights + (0 if offset is None else offset)
    assert float(equation.costs(linear, z) @ weight) == pytest.approx(peer.deviance)
    np.testing.assert_allclose(equation.rough()(y, z, weight, offset), peer.params, atol=0.05)


@pytest.mark.parametrize("family", ["normal", "lognormal"])
def test_a_quadratic_family_is_the_equation_itself_on_the_link(family):
    y, z, weight, _ = table("gamma")
    equation, linked = Generalised(Huber(), family), family_of(family).link(z)
    assert all(map(torch.equal, equation.left_out(y, z, weight), Huber().left_out(y, linked, weight)))
    assert torch.equal(equation.costs(y[:, 0], z), Huber().costs(y[:, 0], linked))


@every_family
@pytest.mark.parametrize("select", [False, True])
def test_the_default_keeps_the_total_and_ignores_the_units_of_an_amount(family, select):
    y, z, weight, offset = table(family)
    equation = Generalised(default_equation(family, select), family)
    weights = equation(y, z, weight, offset)
    assert float(means(equation, y, weights, weight, offset) @ weight) == pytest.approx(float(z @ weight))
    np.testing.assert_allclose(weights[:3], [0.8, -0.6, 0], atol=0.25)
    assert (weights[2] == 0) == select
    if family in ("gamma", "tweedie"):
        np.testing.assert_allclose(equation(y, z / 1000, weight, offset)[:3], weights[:3], atol=1e-6)


@pytest.mark.parametrize("inner", [Ridge(), Select()], ids=repr)
def test_each_item_of_a_batch_is_fitted_as_it_is_alone(inner):
    y, z, weight, offset = table("tweedie")
    weight = weight * torch.stack([y[:, 2] > 0, y[:, 0] < 0, y[:, 0] > 9])
    equation = Generalised(inner, "tweedie")
    weights, linear = equation.left_out(y[None], z[None], weight, offset[None])
    assert not weights[2].any()
    for item, rows in enumerate(weight[:2] > 0):
        alone = equation.left_out(y[rows], z[rows], weight[item, rows], offset[rows])
        torch.testing.assert_close(alone, (weights[item], linear[item, rows]))
        expected = means(equation, y, weights[item], weight[item], offset)
        torch.testing.assert_close(linear[item, ~rows].exp(), expected[~rows])


def test_left_out_predictions_are_near_those_of_fits_without_the_row():
    y, z, weight, offset = table("poisson", 60)
    equation = Generalised(LeastSquares(), "poisson")
    exact = (y * equation(y[None], z[None], weight * (1 - torch.eye(60)), offset)).sum(1) + offset
    weights, linear = equation.left_out(y, z, weight, offset)
    assert (linear - exact).abs().mean() < 0.1 * (y @ weights + offset - exact).abs().mean()


@pytest.mark.parametrize(
    ("inner", "family"), [(LeastSquares(), "binary"), (LeastSquares(), "gamma"), (Select(), "tweedie")], ids=repr
)
def test_gradients_match_finite_differences(inner, family):
    y, z, weight, offset = table(family, 40)
    z = 0.1 + 0.8 * z / z.max()
    inputs = [each.requires_grad_() for each in (y, z, weight, offset) if each is not None]
    assert torch.autograd.gradcheck(Generalised(inner, family, tolerance=1e-10), inputs, fast_mode=True)


@pytest.mark.parametrize("inner", [LeastSquares(), Select(), default_equation("binary")], ids=repr)
def test_separated_classes_and_rows_of_one_outcome_get_a_finite_fit(inner):
    y, _, _, offset = table("poisson", 99)
    weight, z = torch.ones(99).double(), (y[:, 0] > 0).double().requires_grad_()
    weights = Generalised(inner, "binary")(y, z, weight)
    assert ((y @ weights > 0) == z).double().mean() > 0.95
    assert torch.autograd.grad(weights.sum(), z)[0].isfinite().all()
    assert not inner.keeps_totals or weights.abs().max() < 30
    for outcome, expected in [(0, 0.005), (1, 0.995)]:
        np.testing.assert_allclose((y @ Generalised(inner, "binary")(y, outcome * weight, weight)).sigmoid(), expected)
    for family in ("poisson", "tweedie"):
        weights = Generalised(inner, family)(y, 0 * weight, weight, offset)
        assert 0.4 < (y @ weights + offset).exp().sum() < 1


@pytest.mark.parametrize("family", ["lognormal", "binary", "tweedie"])
@pytest.mark.parametrize("inner", [LeastSquares(), Select()], ids=repr)
def test_one_step_by_sums_from_a_sample_is_near_the_fit_on_all_rows(family, inner):
    y, z, weight, offset = table("gamma" if family == "lognormal" else family, 6000)
    equation, sample = (
        Generalised(inner, family),
        [None if each is None else each[:1500] for each in (y, z, weight, offset)],
    )
    plan = equation.by_sums(*sample)
    response, factor = plan.response(y, z, offset)
    sums = gram(torch.cat([-response[:, None], y], 1), weight * factor)
    weights = plan.solve(TermLosses.from_sums(sums[None], (weight * factor).sum()[None]))[0]
    # The sample chooses the predictors, and all the rows give their weights.
    chosen = equation(*sample) != 0
    expected = Generalised(LeastSquares(), family)(y * chosen, z, weight, offset)
    np.testing.assert_allclose(weights, expected, atol=0.04 if inner.keeps_totals else 0.005)


def test_a_fit_that_runs_out_of_steps_warns():
    with pytest.warns(FitWarning, match="did not converge in 1 Newton"):
        Generalised(LeastSquares(), "gamma", max_steps=1)(*table("gamma"))


def test_bad_arguments_are_refused_by_name():
    with pytest.raises(ValueError, match="no family yet"):
        Generalised(Generalised(Ridge(), "binary"), "binary")
    with pytest.raises(ValueError, match="multinomial"):
        Generalised(Ridge(), "multinomial")


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_the_prior_does_not_lift_small_targets_where_they_span_many_powers_of_ten(family):
    y, _, weight, _ = table("gamma", 100)
    z = (9 + 3 * y[:, 0] + 0.05 * y[:, 2]).exp()
    weights = Generalised(Select(1), family)(y, z, weight)
    np.testing.assert_allclose(weights, [3, 0, 0, 9], atol=0.15)


def test_the_default_fit_on_nearly_separable_rows_predicts_about_as_well_as_a_cross_validated_ridge():
    generator = torch.Generator().manual_seed(0)
    y = torch.randn(8, 1150, 41, generator=generator, dtype=torch.float64)
    y[..., 0] = 1
    z = torch.bernoulli(torch.sigmoid(-2 + 2 * y[..., 1] + y[..., 2]), generator=generator)
    fit = Generalised(default_equation("binary"), "binary")
    ours = predictions(y[:, 150:], fit(y[:, :150], z[:, :150], torch.ones_like(z[:, :150])))
    peer = GridSearchCV(LogisticRegression(), {"C": [0.03, 0.1, 0.3, 1]}, scoring="neg_log_loss", cv=3)
    tables = zip(y.numpy(), z.numpy(), strict=True)
    theirs = [peer.fit(own[:150], events[:150]).decision_function(own[150:]) for own, events in tables]
    assert fit.costs(ours, z[:, 150:]).mean() < 1.05 * fit.costs(torch.tensor(np.array(theirs)), z[:, 150:]).mean()


@pytest.mark.parametrize("family", ["poisson", "gamma", "tweedie"])
def test_one_enormous_target_is_set_aside_unless_its_exposure_explains_it(family):
    y, z, weight, offset = table(family)
    equation, is_slip = Generalised(Select(), family), torch.arange(len(z)) == 7
    enormous = z.where(~is_slip, 1e4 * z.max())
    fit = equation.fitted(y, enormous, weight, offset)
    assert torch.equal(fit.set_aside, is_slip)
    torch.testing.assert_close(fit.weights, equation(y, z, weight * ~is_slip, offset))
    assert not equation.fitted(y, enormous, weight, offset + 13 * is_slip).set_aside.any()


def test_an_enormous_count_is_told_among_counts_that_are_nearly_all_zero_or_one():
    y, _, weight, _ = table("poisson", 2000)
    z = (torch.arange(2000) % 25 == 0).double()
    z[1], z[2] = 3, 9999
    assert Generalised(Select(), "poisson").fitted(y, z, weight).set_aside.nonzero().tolist() == [[2]]


@pytest.mark.parametrize("index", [1.0, 1.5])
def test_the_largest_claim_of_a_real_heavy_tail_seldom_leaves_the_total(index):
    uniform = torch.rand(400, 200, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    claims, ones = uniform ** (-1 / index), torch.ones(400, 200, dtype=torch.float64)
    fit = Generalised(Select(), "gamma").fitted(ones[..., None], claims, ones)
    keeps_total = torch.isclose(fit.weights[:, 0].exp(), claims.mean(1), rtol=0.01)
    assert keeps_total.double().mean() > 0.975
