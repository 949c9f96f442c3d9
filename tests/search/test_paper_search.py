"""Equations, earlier results, large offsets and samples, on Boolean x."""

import pytest
import torch

import torch_clr as clr
from torch_clr.equations import LeastSquares, Quantile, Ridge, Sparse
from torch_clr.equations.protocol import FitBySums

pytestmark = pytest.mark.filterwarnings("error::torch_clr.FitWarning")
DATA = clr.datasets.planted(rows=900, attributes=4, dim=3, n_terms=2, seed=1)
X, Y, Z = DATA.x, torch.nn.functional.pad(DATA.y, (0, 1), value=1.0), DATA.z + 5
INSIDE = DATA.condition(X)
MANY = clr.datasets.planted(rows=9000, attributes=14, dim=2, n_terms=3)
SAMPLED = {"k": 1, "max_search_rows": 600}


def model(mu=0.5, **settings):
    return clr.ConditionalLinearRegression(mu, **{"list_regression": False, **settings})


def chunks(*tensors, size=250):
    return list(zip(*(each.split(size) for each in tensors), strict=True))


@pytest.mark.parametrize("equation", [LeastSquares(), Ridge(50.0), Sparse(2), Quantile(0.8)], ids=repr)
def test_a_candidate_has_the_equations_own_fit_and_cost(equation, device):
    x, y, z = (each.to(device) for each in (X, Y, Z))
    weight = torch.stack([z * 0 + 1, y[:, 0].abs()])
    result = model(0.4, equation=equation)(x, y, z, weight)
    mass = result.covers(x) * weight[:, None]
    torch.testing.assert_close(result.weights, equation(y, z, mass), atol=1e-6, rtol=0)
    torch.testing.assert_close(result.loss, (equation.costs(result.weights @ y.T, z) * mass).sum(-1) / mass.sum(-1))
    assert not (result.covers(x)[:, 0] & ~INSIDE.to(device)).any()


def test_the_cover_goes_by_the_equations_costs():
    """One half is exact but for a few outliers, and the other has even noise: squares prefer that one."""
    z = Y[:, 0] + torch.where(X[:, 0], 30.0 * (torch.arange(900) % 50 == 0), Y[:, 1].roll(1) * 2)
    assert str(model(0.4)(X[:, :1], Y, z).best.condition) == "not x0"
    assert str(model(0.4, equation=Quantile())(X[:, :1], Y, z).best.condition) == "x0"


@pytest.mark.parametrize("equation", [Ridge(50.0), Sparse(2)], ids=repr)
def test_a_quadratic_equation_keeps_the_sums_by_pattern_and_the_gradient(equation):
    search, passes = model(equation=equation, max_search_rows=10), []
    streamed = search.stream(lambda: passes.append(1) or chunks(X, Y, Z))
    assert (len(passes), streamed.searched_rows) == (1, 900)
    torch.testing.assert_close(streamed.best.weights, equation(Y, Z, INSIDE.double()))
    inputs = [each.clone().requires_grad_() for each in (Y, Z)]
    assert torch.autograd.gradcheck(lambda y, z: search(X, y, z).best.weights, inputs, fast_mode=True)


class Trimmed(clr.equations.Equation):
    """Least squares without the rows whose target is large."""

    def forward(self, y, z, weight):
        return LeastSquares()(y, z, weight * (z.abs() < 9))

    def by_sums(self, y, z, weight):
        return FitBySums(clr.TermLosses.least_squares, lambda y, z: (z.abs() < 9).double())


def test_past_the_sample_an_equation_is_fitted_by_sums_or_the_result_says_so():
    best = model(equation=Trimmed(), max_search_rows=300).stream(chunks(X, Y, Z)).best
    torch.testing.assert_close(best.weights, Trimmed()(Y, Z, best.condition(X).double()))
    with pytest.warns(clr.FitWarning, match="can't be fitted from sums"):
        result = model(equation=Quantile(), max_search_rows=300)(X, Y, Z)
    assert (result.status, result.searched_rows) == (clr.Status.FITTED_ON_SAMPLE, 300)
    covered = result.best.condition(X)
    torch.testing.assert_close(result.best.loss, (Z - Y @ result.best.weights)[covered].abs().mean() / 2)
    assert result.best.coverage == covered.double().mean() >= 0.5


def test_the_relaxed_mode_takes_an_equation():
    result = model(equation=Quantile(), temperature=0.1)(X * 0.9 + 0.05, Y, Z)
    torch.testing.assert_close(result.best.weights, Quantile()(Y, Z, result.membership[0]), atol=1e-6, rtol=0)


class Unwanted(torch.nn.Module):
    def forward(self, *arguments, **keywords):
        pytest.fail("list regression ran")


def test_list_regression_is_left_out_when_no_start_uses_it():
    with pytest.raises(ValueError, match="list_regression would have no effect"):
        model(starts=["term_fits"], list_regression=Unwanted())
    module = model(starts=["term_fits"])
    module.search.list_regression = Unwanted()
    result = module(X, Y, Z)
    assert torch.equal(result.weights, model()(X, Y, Z).weights)
    assert (result.status, result.levels, result.best.condition) == (0, (), DATA.condition)
    torch.testing.assert_close(result.term_weights, clr.Rows.of(X, Y, Z).losses(clr.Terms.up_to(4, 2)).least_squares())
    with pytest.raises(ValueError, match="starts must have 'term_fits'"):
        model(starts=["list"])


def test_a_start_is_never_lost_and_can_beat_a_cold_search():
    generator, gains = torch.Generator().manual_seed(0), []
    for _ in range(4):
        z = torch.randn(900, generator=generator, dtype=torch.float64)
        thorough, hasty = model(0.3)(X, Y, z), model(0.3, refit=clr.Refit(1), beta=1.0)
        for start in (thorough, thorough.best, thorough.best.condition):
            assert hasty(X, Y, z, start=start).best.loss <= thorough.best.loss * (1 + 1e-9)
        gains.append(hasty(X, Y, z).best.loss > thorough.best.loss * 1.001)
    assert any(gains)


def test_a_start_broadcasts_and_keeps_to_the_new_settings(device):
    x, y, z = (each.to(device) for each in (X, Y, Z))
    earlier = model(k=1)(x, y, z, mu=z.new_tensor([0.3, 1.0]))
    mu = z.new_tensor([[0.2, 0.3], [0.5, 0.9], [0.9, 1]])
    assert (model().stream(chunks(x, y, z), mu=mu, start=earlier).coverage >= mu[..., None]).all()
    capped = model(cover=clr.GreedyCover(max_terms=1))(x, y, z, start=DATA.condition)
    assert all(len(each.condition.terms) == 1 for each in capped.candidates)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (lambda: Z, "start must be a Result"),
        (lambda: model()(X, Y[:, :2], Z).best, "weights for 2 predictors, but y has 4"),
        (lambda: model()(X[:, :2], Y, Z), "over 2 attributes"),
        (lambda: model()(X, Y, Z.expand(2, -1)), r"batch shape \(2,\)"),
        (lambda: clr.Condition([[(0, True), (1, True), (2, False)]]), "x0 and x1 and not x2, which is not"),
        (lambda: clr.Condition([[(7, True)]]), "x7, which is not"),
    ],
)
def test_a_start_that_does_not_fit_is_named(start, message):
    with pytest.raises(ValueError, match=message):
        model()(X, Y, Z, start=start())


@pytest.mark.parametrize(
    "settings",
    [
        {"list_regression": None, "max_levels": 2},
        {"equation": Sparse(2)},
        {"equation": Quantile()},
        {"temperature": 0.1},
    ],
    ids=str,
)
def test_large_offsets_give_the_centred_problems_answer(settings):
    y = Y * Y.new_tensor([600, 1, 1, -3]) + Y.new_tensor([1.7e9, 0, 0, 0])
    plain, far = model(**settings)(X, Y, Z), model(**settings)(X, y, Z + 1e9)
    assert (far.best.condition, far.status) == (plain.best.condition, 0)
    torch.testing.assert_close(far.best.loss, plain.best.loss, rtol=1e-5, atol=0)
    for name in ("weights", "starts"):
        torch.testing.assert_close(y @ getattr(far, name)[0] - 1e9, Y @ getattr(plain, name)[0], atol=1e-3, rtol=0)


def test_offsets_are_found_past_padding_a_wild_row_and_a_first_chunk_that_misleads():
    order = X[:, 0].argsort(descending=True, stable=True)
    x, y, z, weight = X[order], torch.cat([X[:, :1], Y], 1)[order], Z[order], torch.ones(900)
    weight[1:600:2] = 0
    far = z + 1e9
    far[(~INSIDE[order]).nonzero()[-1]] = 0
    expected = model(0.4)(x, y, far - 1e9, weight).best
    y, far = y * weight[:, None], far * weight
    pieces = chunks(x[:1], y[:1], far[:1], weight[:1]) + chunks(x[1:], y[1:], far[1:], weight[1:])
    for found in (model(0.4).stream(pieces).best, model(0.4)(x, y, far, weight, start=expected.condition).best):
        assert found.condition == expected.condition
        torch.testing.assert_close(found.loss, expected.loss)


def test_offsets_keep_the_gradient():
    def gradients(offset):
        y, z = Y.clone().requires_grad_(), (Z + offset).requires_grad_()
        return torch.autograd.grad(model()(X, y, z).best.weights[0], (y, z))

    plain, far = gradients(0), gradients(1e9)
    torch.testing.assert_close((far[0][:, :3], far[1]), (plain[0][:, :3], plain[1]))


def test_an_overflow_of_the_inputs_dtype_is_flagged():
    with pytest.warns(clr.FitWarning, match=r"not finite in the dtype.*from item 1"):
        result = model()(X, Y.half(), torch.stack([Z, 300 * Z]).half(), mu=torch.tensor(0.5))
    assert result[1].best.loss.isinf()
    assert result.status[1] == clr.Status.OVERFLOW


def test_a_sampled_search_honours_a_refit_that_keeps_the_starts():
    result = model(refit=clr.Refit(0), **SAMPLED)(MANY.x, MANY.y, MANY.z)
    assert result.searched_rows == 600
    assert torch.equal(result.weights, result.starts)
    torch.testing.assert_close(
        result.best.loss, (MANY.z - MANY.y @ result.best.weights)[result.best.condition(MANY.x)].square().mean()
    )


@pytest.mark.parametrize("scale", [1, 2])
def test_a_sampled_search_refits_only_what_a_stand_in_left_as_it_was(scale):
    class Scaled(clr.Refit):
        def forward(self, *arguments, **keywords):
            fits = super().forward(*arguments, **keywords)
            return type(fits)(**vars(fits) | {"weights": scale * fits.weights})

    best = model(refit=Scaled(), **SAMPLED)(MANY.x, MANY.y, MANY.z).best
    exact = LeastSquares()(MANY.y, MANY.z, best.condition(MANY.x).double())
    torch.testing.assert_close(best.weights, scale * exact, rtol=0.3 * (scale - 1), atol=1e-9)


@pytest.mark.parametrize("mu", [0.5, 0.52, 0.76])
def test_a_sampled_search_honours_another_cover(mu):
    class LastFour(clr.GreedyCover):
        def forward(self, rows, terms, weights, mu, allowed):
            return super().forward(rows, terms, weights, mu, allowed & (terms.literals[:, 0] > 10))

    for candidate in model(mu, cover=LastFour(), **SAMPLED)(MANY.x, MANY.y, MANY.z).candidates:
        assert all(index >= 10 and value for ((index, value),) in candidate.condition.terms)
        assert candidate.condition(MANY.x).double().mean() >= mu
