"""The module with targets that are not plain numbers."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, TweedieRegressor

import torch_clr as clr
from tests.search.tables import jaccard
from torch_clr.equations import Generalised, LeastSquares
from torch_clr.rows.refitting import working_sums

pytestmark = pytest.mark.filterwarnings("error::torch_clr.FitWarning")
POWERS = {"poisson": 1, "gamma": 2, "tweedie": 1.5}


def planted(family, rows=1500, seed=0):
    """Where x0 > 0.5 the slope is -1, and elsewhere it is 0.5."""
    random = np.random.default_rng(seed)
    x, slope = random.normal(size=(rows, 3)), random.normal(size=rows)
    inside, exposure = x[:, 0] > 0.5, np.exp(random.normal(size=rows) + x[:, 1])
    linear = np.where(inside, -1, 0.5) * slope
    mean = exposure * np.exp(linear + 1)
    z = {
        "binary": lambda: random.random(rows) < 1 / (1 + np.exp(-2 * linear)),
        "poisson": lambda: random.poisson(mean),
        "gamma": lambda: random.gamma(4, mean / 4),
        "tweedie": lambda: random.gamma(random.poisson(2 * mean**0.5), mean**0.5 / 2),
    }[family]()
    tensors = [torch.tensor(each * 1.0) for each in (x, np.stack([slope, np.ones(rows)], 1), z)]
    return *tensors, None if family == "binary" else torch.tensor(exposure), torch.tensor(inside)


def module(family, objective="gain", equation=None, **settings):
    search = clr.ColumnSearch(clr.Columns(3), objective=objective, **settings)
    return clr.ConditionalLinearRegression(0.2, search=search, family=family, equation=equation)


def reference(family, y, z, exposure, weight):
    if family == "binary":
        fit = LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-10).fit(y[:, :1], z, weight.numpy())
    else:
        fit = TweedieRegressor(power=POWERS[family], alpha=0, link="log", solver="newton-cholesky", tol=1e-10)
        fit.fit(y[:, :1].numpy(), (z / exposure).numpy(), (weight * exposure ** (2 - POWERS[family])).numpy())
    return torch.tensor(np.append(fit.coef_, fit.intercept_))


@pytest.mark.parametrize("objective", ["error", "gain"])
@pytest.mark.parametrize("family", ["binary", *POWERS])
def test_each_candidate_is_the_maximum_likelihood_fit_of_its_rows(family, objective):
    x, y, z, exposure, inside = planted(family)
    weight = 1.0 + torch.arange(len(z)).double() % 2
    best = module(family, objective, LeastSquares())(x, y, z, weight, exposure=exposure).best
    rows, model = best.condition(x), best.to_rule_model()
    assert best.coverage >= 0.2
    assert objective == "error" or max(jaccard(rows, inside), jaccard(rows, ~inside)) > 0.85
    expected = reference(family, y[rows], z[rows], None if exposure is None else exposure[rows], weight[rows])
    torch.testing.assert_close(best.weights, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(best.loss, model.loss(x, y, z, weight * rows, exposure=exposure))


def test_least_error_finds_the_rows_whose_class_can_be_told():
    x, y, _, _, inside = planted("binary")
    z = torch.bernoulli((4 * y[:, 0] * inside).sigmoid(), generator=torch.Generator().manual_seed(0))
    assert inside[module("binary", "error")(x, y, z).best.condition(x)].double().mean() > 0.95


@pytest.mark.parametrize("sample", [2**15, 600])
def test_a_stream_with_exposures_gives_the_result_of_its_rows_and_keeps_their_total(sample):
    x, y, z, exposure, _ = planted("poisson", 3000)
    model = module("poisson", max_search_rows=sample)
    chunks = [(x[rows], y[rows], z[rows], None, exposure[rows]) for rows in torch.arange(3000).split(700)]
    whole, streamed = model(x, y, z, exposure=exposure).best, model.stream(chunks).best
    torch.testing.assert_close((whole.weights, whole.loss), (streamed.weights, streamed.loss))
    rows, served = streamed.condition(x), streamed.to_rule_model()
    assert served(x, y, exposure).prediction[rows].sum().item() == pytest.approx(z[rows].sum().item(), rel=0.01)
    torch.testing.assert_close(streamed.loss, served.loss(x, y, z, rows.double(), exposure=exposure))


def test_the_sums_of_chunks_give_one_newton_step_for_each_rule():
    x, y, z, exposure, inside = planted("poisson", 400)
    masks, weight, offset = torch.stack([inside, x[:, 2] > 0]), 1 + x[:, 2].abs(), exposure.log()
    equation, some = Generalised(LeastSquares(), "poisson"), slice(200)
    sample = (y[None, some], z[None, some], (masks * weight)[:, some], offset[None, some])
    plan = equation.by_sums(*sample)
    values = torch.cat([-z[:, None], y], -1)
    chunks = [
        (clr.Rows(x[at], weight[at], values[at], offset=offset[at]), masks[:, at])
        for at in torch.arange(400).split(150)
    ]
    sums = map(sum, zip(*(working_sums(plan, *chunk) for chunk in chunks), strict=True))
    for rows, start, stepped in zip(masks, equation(*sample), plan.solve(clr.TermLosses.from_sums(*sums)), strict=True):
        mass, mean = weight * rows, (y @ start + offset).exp()
        step = torch.linalg.solve(y.T * (mass * mean) @ y, y.T @ (mass * (z - mean)))
        torch.testing.assert_close(stepped, start + step, atol=1e-6, rtol=0)


def test_gradients_reach_the_predictors_the_target_and_the_exposure():
    x, y, z, exposure, _ = planted("gamma", 60)
    model = module("gamma", equation=LeastSquares(), max_candidates=1, max_terms=1, k=1)

    def run(y, z, exposure):
        result = model(x, y, z, exposure=exposure)
        return torch.cat([result.weights[0], result.loss])

    assert torch.autograd.gradcheck(run, [each.requires_grad_() for each in (y, z, exposure)], fast_mode=True)


def test_the_papers_search_fits_the_logarithm_of_a_lognormal_target():
    data = clr.datasets.planted(rows=500, attributes=3, dim=2, n_terms=2)
    plain = clr.ConditionalLinearRegression(0.5, list_regression=False)(data.x, data.y, data.z).best
    model = clr.ConditionalLinearRegression(0.5, list_regression=False, family="lognormal")
    best = model(data.x, data.y, data.z.exp()).best
    assert best.condition == plain.condition
    torch.testing.assert_close((best.weights, best.loss), (plain.weights, plain.loss))
    torch.testing.assert_close(best.to_rule_model()(data.x, data.y).prediction, (data.y @ plain.weights).exp())


@pytest.mark.parametrize("sample", [2**15, 200])
def test_a_rule_model_has_the_equations_limits_in_the_users_units(sample):
    x, y, _, _, inside = planted("binary", 400)
    z = torch.where(inside, y[:, 0] + 0.1 * x[:, 2].roll(1), 5 * x[:, 2].roll(1))
    y = y + torch.tensor([1e6, 0])
    best = module("normal", "error", clr.equations.Select(), max_search_rows=sample)(x, y, z).best
    rows, model = best.condition(x), best.to_rule_model()
    assert y[rows, 0].min() - 1e-6 <= best.limits[0, 0] < 1e6 < best.limits[0, 1] <= y[rows, 0].max() + 1e-6
    assert model(x, y * torch.tensor([2, 1])).prediction.max() < 5
    torch.testing.assert_close(best.loss, model.loss(x, y, z, rows.double()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y, z: clr.ConditionalLinearRegression(0.5, family="poisson"), "can't fit the poisson family"),
        (lambda x, y, z: module("multinomial"), "multinomial"),
        (lambda x, y, z: module("binary", equation=Generalised(LeastSquares(), "gamma")), "the equation is for gamma"),
        (lambda x, y, z: module("poisson")(x, y, z.index_fill(0, torch.tensor(7), -1)), r"z\[7\] is -1"),
        (lambda x, y, z: module("lognormal")(x, y, z * 0), "above zero in the lognormal family"),
        (lambda x, y, z: module("poisson")(x, y, z, exposure=z * 0), r"exposure\[0\] is 0"),
        (lambda x, y, z: module("poisson")(x, y, z, exposure=z[:3]), "exposure must have shape"),
        (lambda x, y, z: module("normal")(x, y, z, exposure=z + 1), "takes no exposure"),
        (lambda x, y, z: module("poisson").stream([(x, y, z), (x, y, z, None, z + 1)]), "has_exposure=True"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*planted("poisson", 50)[:3])
