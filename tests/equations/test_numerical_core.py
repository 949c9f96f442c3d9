"""The penalised solve, the Newton loop, the units of columns and the test for far rows, against independent answers."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy.spatial.distance import cdist

from torch_clr.equations.generalised import StoppingRule, constant_fit, irls
from torch_clr.equations.outliers import Scatter, column_units, huber_weights
from torch_clr.families import family_of
from torch_clr.losses import PenalisedFit, gram, whitening


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def figures(values, penalties):
    fit = PenalisedFit(gram(values), penalties)
    return fit.coefficients, fit.inverse(), fit.loss()


def test_a_batch_of_penalised_fits_is_numpys_least_squares_with_added_rows():
    units = torch.tensor([1.0, 1e-3, 1.0, 1e3]).double()
    values, penalties = normal(3, 20, 4) * units, (normal(3, 3, seed=1) * units[1:]).square()
    for item, found in enumerate(zip(*figures(values, penalties), strict=True)):
        y, z, ridge = values[item, :, 1:].numpy(), -values[item, :, 0].numpy(), penalties[item].numpy()
        stacked = np.r_[y, np.diag(ridge**0.5)]
        coefficients = np.linalg.lstsq(stacked, np.r_[z, 0, 0, 0])[0]
        products, loss = stacked.T @ stacked, np.square(z - y @ coefficients).sum()
        expected = coefficients, np.linalg.inv(products), loss
        for own, other in zip(found, expected, strict=True):
            np.testing.assert_allclose(own, other, rtol=1e-8)


def test_a_column_of_zeros_takes_no_part_in_a_penalised_fit():
    values, penalties = normal(20, 4), torch.tensor([1.0, 0.0, 2.0]).double()
    values[:, 2] = 0
    coefficients, inverse, *others = figures(values, penalties)
    assert coefficients[1] == 0
    assert not inverse[1].any()
    without = figures(values[:, [0, 1, 3]], penalties[::2])
    torch.testing.assert_close((coefficients[::2], inverse[::2, ::2], *others), without)


def test_the_derivatives_of_a_penalised_fit_match_finite_differences():
    inputs = normal(2, 8, 3).requires_grad_(), normal(2, 2).square().requires_grad_()
    assert torch.autograd.gradcheck(figures, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(figures, inputs)


def test_whitened_columns_are_orthonormal():
    values = normal(30, 3) * torch.tensor([1e-4, 1.0, 1e4]).double()
    np.testing.assert_allclose(gram(values @ whitening(gram(values), 1e-12)), np.eye(3), atol=1e-9)


def least_squares_on(y, calls):
    def solve(response, curvature, _):
        calls.append(None)
        coefficients = np.linalg.lstsq(y * curvature.sqrt()[:, None], response * curvature.sqrt())[0]
        return coefficients, y @ torch.as_tensor(coefficients)

    return solve


@pytest.mark.parametrize(
    ("name", "peer"),
    [("normal", sm.families.Gaussian()), ("binary", sm.families.Binomial()), ("poisson", sm.families.Poisson())],
)
def test_the_newton_loop_finds_statsmodels_fit_with_any_inner_solver(name, peer):
    y, family, calls = normal(200, 3), family_of(name), []
    z = (y[:, 0] + normal(200, seed=1) > 0).double()
    stopping = StoppingRule(torch.full_like(z, 1 / 200), 1e-8)
    last = irls(family, lambda linear: family.working(linear, z), least_squares_on(y, calls), 0 * z, 50, stopping)
    assert last.has_converged
    assert (len(calls) == 1) == family.is_quadratic
    np.testing.assert_allclose(last.fit, sm.GLM(z.numpy(), y.numpy(), peer).fit(tol=1e-13).params, atol=1e-8)


def test_with_hubers_weights_the_newton_loop_finds_statsmodels_robust_fit():
    y = normal(100, 3)
    z = y.sum(1) + normal(100, seed=1) ** 3
    peer = sm.RLM(z.numpy(), y.numpy(), sm.robust.norms.HuberT(1.5)).fit(conv="coefs", tol=1e-12, maxiter=500)

    def working(linear):
        return z, huber_weights(z - linear, z.new_tensor(1.5 * peer.scale))

    last = irls(family_of("normal"), working, least_squares_on(y, []), 0 * z, 100)
    np.testing.assert_allclose(last.fit, peer.params, atol=1e-7)


def test_the_constant_fit_keeps_the_total_or_expects_half_an_event():
    z, share, rows = torch.tensor([0.0, 1, 5]).double(), torch.full((3,), 1 / 3).double(), torch.tensor([3.0])
    exposure = torch.tensor([1.0, 2, 9]).double()
    assert constant_fit(family_of("poisson"), z, share, exposure.log(), rows).exp().item() == pytest.approx(6 / 12)
    assert constant_fit(family_of("binary"), 0 * z, share, None, rows).sigmoid().item() == pytest.approx(0.5 / 4)


def test_a_columns_unit_is_not_swayed_by_an_outlying_cell_or_a_row_without_weight():
    values, share = normal(200, 2), (torch.arange(200) > 0).double() / 199
    values[0], values[1, 0] = 5, -999
    read = values[1:].clone()
    read[0, 0] = values[2:, 0].min()
    np.testing.assert_allclose(column_units(values, share)[0], read.square().mean(0).sqrt())


def test_far_rows_are_trimmed_from_scipys_mahalanobis_distance():
    values = normal(2, 300, 3)
    values[..., 1] = values[..., 0] + 0.01 * values[..., 1]
    # The first row is ordinary in each column by itself, and the second hides it.
    values[0, 0], values[0, 1] = torch.tensor([1.0, -1.0, 0.0]), torch.tensor([1e4, -1e4, 0.0])
    scatter = Scatter.of(values, torch.ones(2, 300))
    assert scatter.far.nonzero().tolist() == [[0, 0], [0, 1]]
    others = values[0, 2:].numpy()
    expected = cdist(values[0], others.mean(0)[None], "mahalanobis", VI=np.linalg.inv(np.cov(others.T, bias=True)))
    np.testing.assert_allclose(scatter.distances(values)[0], expected[:, 0], rtol=1e-6)
