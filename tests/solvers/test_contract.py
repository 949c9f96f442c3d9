"""What every back end must do."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn.functional import pad
from torch.testing import assert_close

import torch_clr as clr
from experiments.clarabel_peer import objective, solve_with_clarabel
from tests.solvers.problems import DEGENERATE, degenerate, draws, folded, regular, relative_error
from torch_clr.solvers import CvxpyLayersSolver, Solver, StructuredSolver

# CVXPY warns when Clarabel ends just short of its own 1e-8, which is still close enough to compare with.
pytestmark = pytest.mark.filterwarnings("error", "ignore:Solution may be inaccurate")

SOLVERS = {
    "native": StructuredSolver(),
    "matrix-free": StructuredSolver(max_dense_dim=0),
    "cvxpylayers": CvxpyLayersSolver(),
}


@pytest.fixture(params=SOLVERS)
def solver(request):
    if request.param == "cvxpylayers":
        pytest.importorskip("cvxpylayers")
    return SOLVERS[request.param]


@pytest.fixture
def layer(solver):
    return clr.SoftRegressionSDP(solver)


def assert_optimal(layer, losses, penalty):
    solution = layer(losses, penalty)
    v, Y = solution.weights, solution.ellipsoid
    assert solution.converged
    assert torch.linalg.eigvalsh(Y - v[:, :, None] * v[:, None]).min() > -1e-6 * Y.trace()
    assert objective(losses, penalty, v, Y) == pytest.approx(solve_with_clarabel(losses, penalty).objective, rel=1e-6)


def test_meets_the_protocol(solver):
    assert isinstance(solver, Solver)


@pytest.mark.parametrize(("m", "d", "penalty"), [(6, 4, 1e-3), (6, 4, 1.0), (6, 4, 1e3), (9, 4, 0.3), (3, 1, 0.5)])
def test_matches_clarabel(layer, m, d, penalty):
    assert_optimal(layer, regular(m, d), penalty)


@pytest.mark.parametrize("kind", DEGENERATE)
def test_matches_clarabel_on_degenerate_problems(layer, kind):
    assert_optimal(layer, degenerate(kind), 0.3)


def test_folds_in_the_centre_and_outlier_weights(layer):
    losses, (normal, uniform) = regular(6), draws(3)
    c, center = uniform(6), normal(4)
    solution, weighted = layer(losses, 0.4, c, center), clr.TermLosses(losses.matrices, losses.sizes * c)
    expected = solve_with_clarabel(weighted, 0.4, center).objective
    assert objective(weighted, 0.4, solution.weights, solution.ellipsoid) == pytest.approx(expected, rel=1e-6)


def test_one_term_is_ridge_regression(layer):
    losses = regular(1)
    H, g = folded(losses)
    expected = torch.linalg.solve(H + 0.7 * torch.eye(4), g)
    solution = layer(losses, 0.7)
    assert_close(solution.weights, expected, atol=1e-6, rtol=0)
    assert_close(solution.ellipsoid, expected.T @ expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("loss_unit", "length"), [(1e12, 1e-6), (1e-12, 1e6)])
def test_units_do_not_matter(solver, loss_unit, length):
    H, g = folded(regular(6, batch=(1,)))
    penalty = H.new_tensor([0.3])
    plain, scaled = solver(H, g, penalty), solver(H * loss_unit, g * loss_unit * length, penalty * loss_unit)
    assert relative_error(scaled.offsets / length, plain.offsets) < 1e-6


def test_padding_changes_nothing(layer):
    losses, center = regular(6), draws(0)[0](4)
    padded = clr.TermLosses(torch.cat([losses.matrices] * 9), pad(losses.sizes, (0, 48)))
    alone, solution = layer(losses, 0.3, center=center), layer(padded, 0.3, center=center)
    assert_close(solution.weights[:6], alone.weights, atol=1e-9, rtol=0)
    assert torch.equal(solution.weights[6:], center.expand(48, 4))


def test_a_removed_term_gets_its_best_point_in_the_ellipsoid(layer):
    losses = regular(6)
    solution = layer(losses, 0.3, torch.tensor([0.0, 1, 1, 1, 1, 1]))
    (H, g), v, Y = folded(losses), solution.weights[0], solution.ellipsoid
    descent = g[0] - H[0] @ v
    assert descent.norm() > 1e-2
    assert_close(v, Y @ descent / (descent @ Y @ descent).sqrt(), atol=1e-5, rtol=0)


def test_problems_with_nothing_to_fit_have_the_answer_zero(solver):
    H, g = folded(regular(6, batch=(2,)))
    H[0] = 0
    result = solver(H.requires_grad_(), 0 * g, H.new_ones(2))
    assert result.converged.all()
    assert not result.offsets.any()
    assert not result.ellipsoid.any()


@pytest.mark.parametrize("flaw", [torch.nan, torch.inf, -50.0])
def test_a_failed_problem_spoils_no_other(solver, flaw):
    H, g = folded(regular(6, batch=(2,)))
    H[0, 1, 2, 2] = flaw

    def run(items):
        inputs = [tensor.clone().requires_grad_() for tensor in (H, g, H.new_tensor(0.3))]
        result = solver(inputs[0][items], inputs[1][items], inputs[2].expand(2)[items])
        return result, torch.autograd.grad(result.offsets.sin().sum() + result.ellipsoid.sum(), inputs)

    (both, gradients), (alone, expected) = run(slice(None)), run(slice(1, None))
    assert both.converged.tolist() == [False, True]
    assert both.offsets.isfinite().all()
    assert both.ellipsoid.isfinite().all()
    assert_close(both.offsets[1:], alone.offsets)
    assert_close(gradients, expected)


def test_too_few_steps_are_reported(solver):
    layer = clr.SoftRegressionSDP(type(solver)(max_steps=2))
    with pytest.warns(clr.FitWarning, match="did not converge.*batch item 0.*max_steps"):
        solution = layer(regular(6, batch=(2,)), 0.3)
    assert not solution.converged.any()
    assert solution.weights.isfinite().all()


def test_a_batch_broadcasts_and_agrees_with_each_problem_alone(layer):
    losses, penalties = regular(6, batch=(2,)), torch.tensor([[0.01], [30.0]])
    solution = layer(losses, penalties)
    assert solution.converged.shape == (2, 2)
    for i, j in [(0, 1), (1, 0)]:
        alone = layer(clr.TermLosses(losses.matrices[j], losses.sizes[j]), penalties[i, 0])
        assert_close(solution.weights[i, j], alone.weights, atol=1e-9, rtol=0)


def scalar_function(layer, losses):
    """A number that depends on both outputs, and a point (matrices, sizes, λ, c, centre) to differentiate it at."""
    normal, uniform = draws(5)
    m, d = losses.matrices.shape[0], losses.matrices.shape[1] - 1
    along_weights, along_ellipsoid = normal(m, d), normal(d, d)

    def function(matrices, sizes, *arguments):
        solution = layer(clr.TermLosses(matrices, sizes), *arguments)
        return (solution.weights * along_weights).sum() + (solution.ellipsoid * along_ellipsoid).sum()

    point = (losses.matrices, losses.sizes, 0.5 + uniform(()), 0.3 + uniform(m), 0.3 * normal(d))
    return function, [tensor.clone().requires_grad_() for tensor in point]


@pytest.mark.parametrize(("m", "d"), [(6, 4), (3, 5)])
def test_gradients_match_finite_differences(layer, m, d):
    function, point = scalar_function(layer, regular(m, d))
    gradients = torch.autograd.grad(function(*point), point)
    for index, gradient in enumerate(gradients):
        step = 1e-4 * draws(index)[0](gradient.shape)
        ahead, behind = (
            function(*(tensor.detach() + (sign * step if i == index else 0) for i, tensor in enumerate(point)))
            for sign in (1, -1)
        )
        assert float((gradient * step).sum()) == pytest.approx(float(ahead - behind) / 2, rel=1e-3)


@pytest.mark.parametrize("removed", [False, True])
@pytest.mark.parametrize("scale", [1.0, 1e-12])
def test_the_back_ends_gradients_agree(removed, scale):
    found = []
    for name in ("native", "cvxpylayers"):
        function, point = scalar_function(clr.SoftRegressionSDP(name), regular(6))
        point[3].data[0] *= not removed
        found.append(torch.autograd.grad(scale * function(*point), point))
    for native, layer in zip(*found, strict=True):
        assert native.norm() > 1e-3 * scale
        assert relative_error(layer, native) < 1e-3


def test_cvxpylayers_refuses_second_derivatives():
    function, point = scalar_function(clr.SoftRegressionSDP("cvxpylayers"), regular(6))
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(function(*point), point, create_graph=True)


def test_is_a_good_module(layer):
    losses = regular(6)
    expected = layer(losses, 0.3).weights
    saved = io.BytesIO()
    torch.save(layer.state_dict(), saved)
    layer.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer.to(torch.float32)):
        assert_close(twin(losses, 0.3).weights, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_runs_in_every_mode_and_trains_afterwards(layer, mode):
    losses = regular(2, 2)
    single = clr.TermLosses(losses.matrices.float().requires_grad_(), losses.sizes.float())
    with mode():
        solution = layer(single, 0.3)
    assert solution.weights.dtype == solution.ellipsoid.dtype == torch.float32
    assert_close(solution.weights, layer(losses, 0.3).weights.float())
    layer(single, 0.3).weights.sum().backward()
    assert single.matrices.grad.any()


def test_stays_on_the_device(layer, device):
    losses = regular(6)
    matrices = losses.matrices.to(device).requires_grad_()
    c = torch.arange(6, device=device)
    solution = layer(clr.TermLosses(matrices, losses.sizes.to(device)), 0.3, c, warm_start=matrices[:, 0, 1:])
    solution.weights.sum().backward()
    assert solution.converged
    assert solution.weights.device == solution.ellipsoid.device == solution.converged.device == device
    assert matrices.grad.any()
