import cvxpy as cp
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.functional import pad
from torch.testing import assert_close

import torch_clr as clr
from tests.solvers.problems import DEGENERATE, degenerate, draws, regular, with_outliers
from torch_clr.solvers import capped_simplex

pytestmark = pytest.mark.filterwarnings("error")


def fitted(losses, penalty=0.1):
    return clr.SoftRegressionSDP()(losses, penalty).weights


def excess_by_cvxpy(losses, weights, good_mass):
    minima = []
    for A in losses.matrices.numpy():
        a = cp.Variable(len(weights))
        w = cp.Variable(weights.shape[1])
        loss = cp.quad_form(w, A[1:, 1:], assume_PSD=True) + 2 * A[0, 1:] @ w + A[0, 0]
        limits = [w == weights.numpy().T @ a, cp.sum(a) == 1, a >= 0, a <= 2 * losses.sizes.numpy() / good_mass]
        minima.append(cp.Problem(cp.Minimize(loss), limits).solve(solver="CLARABEL"))
    return (weights.new_tensor(minima) - losses.at(weights)) * (losses.sizes > 0)


@pytest.mark.parametrize("share", [0.5, 1.0, 2.0])
def test_matches_cvxpy_and_the_printed_update(share):
    losses, c = regular(10, 3), draws(0)[1](10)
    weights, good_mass = fitted(losses), share * float(losses.sizes.sum())
    z = excess_by_cvxpy(losses, weights, good_mass)
    c[z.argmax()] = 0
    update = clr.OutlierReweighting()(losses, weights, c, good_mass=good_mass)
    assert update.converged
    assert_close(update.excess_losses, z, atol=1e-7, rtol=1e-6)
    assert_close(update.outlier_weights, c * (1 - z / z[c > 0].max()), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", DEGENERATE)
def test_matches_cvxpy_on_degenerate_problems(kind):
    losses = degenerate(kind)
    weights, good_mass = fitted(losses), float(losses.sizes.sum())
    update = clr.OutlierReweighting()(losses, weights, good_mass=good_mass)
    assert_close(update.excess_losses, excess_by_cvxpy(losses, weights, good_mass), atol=1e-7, rtol=1e-6)


def test_only_outliers_lose_weight():
    losses = with_outliers()
    c = clr.OutlierReweighting()(losses, fitted(losses), good_mass=8).outlier_weights
    assert c[:8].min() > 0.99
    assert c[8:].max() < 0.9
    assert c[8:].min() == 0


@pytest.mark.parametrize(
    ("losses", "penalty", "good_mass"),
    [(degenerate("identical terms"), 0.1, 4.0), (regular(), 0.1, 1e-3), (regular(6, 3), 20.0, 5.0)],
    ids=["identical terms", "each term may choose itself", "the weights have collapsed to a point"],
)
def test_nothing_changes_when_no_term_has_an_excess(losses, penalty, good_mass):
    assert (clr.OutlierReweighting()(losses, fitted(losses, penalty), good_mass=good_mass).outlier_weights == 1).all()


@pytest.mark.parametrize("penalty", [0.05, 0.5])
def test_first_and_second_derivatives(penalty):
    losses, (normal, uniform) = regular(6, 3), draws(0)

    def update(matrices, sizes, weights, c, good_mass):
        found = clr.OutlierReweighting()(clr.TermLosses(matrices, sizes), weights, c, good_mass=good_mass)
        return torch.cat([found.outlier_weights, found.excess_losses])

    point = (losses.matrices, losses.sizes, fitted(losses, penalty), uniform(6), 5 + uniform(()))
    point = [tensor.requires_grad_() for tensor in point]
    assert gradcheck(update, point, fast_mode=True)
    assert gradgradcheck(update, point, [normal(12).requires_grad_()], fast_mode=True)


def test_batches_blocks_and_padding_change_nothing(monkeypatch):
    losses = regular(6, batch=(2,))
    weights = fitted(losses)
    alone = clr.OutlierReweighting()(clr.TermLosses(losses.matrices[1], losses.sizes[1]), weights[1], good_mass=5)
    monkeypatch.setattr(capped_simplex, "BLOCK", 100)
    padded = clr.TermLosses(losses.matrices.repeat(1, 2, 1, 1), pad(losses.sizes, (0, 6)))
    batch = clr.OutlierReweighting()(padded, pad(weights, (0, 0, 0, 6), value=1e6), good_mass=torch.tensor([3, 5]))
    assert_close(batch.outlier_weights[1], pad(alone.outlier_weights, (0, 6), value=1))


def test_an_unsolved_problem_keeps_its_weights():
    losses = regular()
    with pytest.warns(clr.FitWarning, match="max_steps"):
        update = clr.OutlierReweighting(max_steps=1)(losses, fitted(losses), good_mass=4)
    assert not update.converged
    assert (update.outlier_weights == 1).all()


def test_a_mass_that_no_average_can_reach_is_refused():
    with pytest.raises(ValueError, match=r"twice the total size.*good_mass\[1\] is 99.0 \(batch item 1\)"):
        clr.OutlierReweighting()(regular(), fitted(regular()), good_mass=torch.tensor([1, 99]))
