import copy
import pickle

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import torch_clr as clr
from tests.solvers.problems import draws, regular, relative_error, with_outliers

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("solver", ["native", "cvxpylayers"])
def test_removes_planted_outliers_until_the_ellipsoid_is_small(solver):
    losses = with_outliers()
    result = clr.SoftRegression(solver)(losses, 0.05, trace_bound=1.0, good_mass=8)
    assert clr.SoftRegressionSDP()(losses, 0.05).ellipsoid.trace() > 100
    assert result.converged
    assert result.bound_met
    assert result.ellipsoid.trace() <= 1
    assert 2 <= result.solves <= 4
    assert result.outlier_weights[:8].min() > 0.95
    assert result.outlier_weights[8:].max() < 0.01
    assert_close(result.weights[:8], losses.least_squares()[:8], atol=0.1, rtol=0)
    assert_close(
        result.weights, clr.SoftRegressionSDP()(losses, 0.05, result.outlier_weights).weights, atol=1e-4, rtol=0
    )


def test_without_a_bound_it_is_one_solve():
    result = clr.SoftRegression()(regular(), 0.3)
    assert (result.solves, result.bound_met) == (1, True)
    assert torch.equal(result.weights, clr.SoftRegressionSDP()(regular(), 0.3).weights)


def test_each_problem_of_a_batch_takes_its_own_rounds():
    losses, bounds, centers = with_outliers(), torch.tensor([1e4, 1.0, 100.0]), 0.1 * draws(0)[0](3, 3)
    batch = clr.SoftRegression()(losses, 0.05, trace_bound=bounds, good_mass=8, center=centers)
    assert batch.solves[0] == 1 < batch.solves[2] < batch.solves[1]
    for item in range(3):
        alone = clr.SoftRegression()(losses, 0.05, trace_bound=bounds[item], good_mass=8, center=centers[item])
        assert alone.solves == batch.solves[item]
        assert_close(batch.weights[item], alone.weights)
        assert_close(batch.outlier_weights[item], alone.outlier_weights)


def through_the_rounds(solver):
    losses = with_outliers(good=4, bad=2)

    def run(matrices, sizes, penalty, good_mass, center):
        losses = clr.TermLosses(matrices, sizes)
        result = clr.SoftRegression(solver)(losses, penalty, trace_bound=2.0, good_mass=good_mass, center=center)
        assert result.solves == 3
        return torch.cat([result.weights.flatten(), result.ellipsoid.flatten(), result.outlier_weights])

    point = (losses.matrices, losses.sizes, *losses.sizes.new_tensor([0.05, 4.7]), 0.1 * draws(1)[0](3))
    return run, [tensor.clone().requires_grad_() for tensor in point]


def test_first_and_second_derivatives_through_the_rounds():
    run, point = through_the_rounds("native")
    assert gradcheck(run, point, fast_mode=True)
    assert gradgradcheck(run, point, [draws(2)[0](33).requires_grad_()], fast_mode=True)


def test_the_back_ends_gradients_agree_through_the_rounds():
    found = []
    for solver in ("native", "cvxpylayers"):
        run, point = through_the_rounds(solver)
        found.append(torch.autograd.grad(run(*point).sin().sum(), point))
    assert max(map(relative_error, *found)) < 1e-3


@pytest.mark.parametrize(("max_rounds", "good_mass", "solves"), [(2, 8, 2), (50, 100, 1), (50, 0.1, 2)])
def test_a_missed_bound_is_reported(max_rounds, good_mass, solves):
    with pytest.warns(clr.FitWarning, match="above trace_bound") as caught:
        result = clr.SoftRegression(max_rounds=max_rounds)(with_outliers(), 0.05, trace_bound=1e-3, good_mass=good_mass)
    assert caught[0].filename == __file__
    assert (result.converged, result.bound_met) == (True, False)
    assert result.solves <= solves


def test_a_bound_needs_a_mass():
    with pytest.raises(ValueError, match="good_mass must be given"):
        clr.SoftRegression()(regular(), 0.3, trace_bound=1.0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_copy_runs_in_every_mode_in_float32(mode):
    losses, stage = with_outliers(), pickle.loads(pickle.dumps(copy.deepcopy(clr.SoftRegression())))
    expected = stage(losses, 0.05, trace_bound=100, good_mass=8)
    with mode():
        result = stage(clr.TermLosses(losses.matrices.float(), losses.sizes), 0.05, trace_bound=100, good_mass=8)
    assert_close(result.outlier_weights, expected.outlier_weights.float(), atol=1e-4, rtol=0)


def test_stays_on_the_device(device):
    losses = with_outliers()
    losses = clr.TermLosses(losses.matrices.to(device).requires_grad_(), losses.sizes.to(device))
    result = clr.SoftRegression()(losses, 0.05, trace_bound=1.0, good_mass=8)
    result.weights.sum().backward()
    assert result.solves > 1
    assert {tensor.device for tensor in (*vars(result).values(), result.warm_start, losses.matrices.grad)} == {device}
