import pytest
import torch
from torch.testing import assert_close

import torch_clr as clr
from tests.solvers.problems import degenerate, regular
from torch_clr.solvers import SolverResult

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trace_penalty": 0}, "trace_penalty must be positive.* is 0.0"),
        ({"trace_penalty": torch.tensor([1, torch.nan])}, r"trace_penalty\[1\] is nan \(batch item 1\)"),
        ({"trace_penalty": None}, "trace_penalty must be a number or a tensor, got NoneType"),
        ({"trace_penalty": torch.ones(3)}, r"do not broadcast.*trace_penalty has \(3,\)"),
        ({"outlier_weights": -torch.eye(2, 5).flip(0)}, r"outlier_weights\[0, 1\] is -1.0 \(batch item 0\)"),
        ({"outlier_weights": torch.ones(4)}, r"outlier_weights must have shape \(\.\.\., 5\), got \(4,\)"),
        ({"center": torch.full((4,), torch.inf)}, r"center\[0\] is inf"),
        ({"center": [0.0] * 4}, "center must be a tensor, got list"),
        ({"center": torch.zeros(4, device="meta")}, "center must be on the device of the losses"),
        ({"warm_start": torch.ones(4)}, r"warm_start must have shape \(\.\.\., 5, 4\)"),
        ({"losses": torch.ones(5, 5, 5)}, "losses must be a TermLosses, got Tensor"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        clr.SoftRegressionSDP()(**{"losses": regular(batch=(2,)), "trace_penalty": 1.0} | arguments)


@pytest.mark.parametrize(("entry", "message"), [(torch.nan, "finite"), (-3.0, "positive semidefinite")])
def test_bad_losses_are_named(entry, message):
    losses = regular(batch=(2,))
    losses.matrices[1, 3, 2, 2] = entry
    with pytest.raises(ValueError, match=rf"losses.matrices must be {message}.*\[1, 3.*batch item 1"):
        clr.SoftRegressionSDP()(losses, 1.0)


def test_an_unknown_solver_is_named():
    with pytest.raises(ValueError, match=r"solver must be .* got 'scs'"):
        clr.SoftRegressionSDP("scs")


@pytest.mark.parametrize("solver", ["native", "cvxpylayers"])
def test_singular_matrices_survive_rounding_to_float32(solver):
    losses, layer = degenerate("fewer rows than d"), clr.SoftRegressionSDP(solver)
    rounded = clr.TermLosses(losses.matrices.float(), losses.sizes)
    assert torch.linalg.eigvalsh(rounded.matrices.double()[:, 1:, 1:]).min() < -1e-9
    assert_close(layer(rounded, 0.1).ellipsoid, layer(losses, 0.1).ellipsoid.float(), atol=1e-4, rtol=0)


def test_padding_gets_no_gradient():
    losses = degenerate("empty terms")
    inputs = losses.matrices.requires_grad_(), losses.sizes.requires_grad_()
    for gradient in torch.autograd.grad(clr.SoftRegressionSDP()(losses, 0.3).weights.sum(), inputs):
        assert not gradient[::2].any()
        assert gradient[1::2].any()


def test_an_empty_batch_gives_empty_results():
    solution = clr.SoftRegressionSDP()(regular(), torch.ones(0))
    assert (solution.weights.shape, solution.ellipsoid.shape, solution.converged.shape) == ((0, 5, 4), (0, 4, 4), (0,))


def test_a_function_can_be_the_solver():
    def unconstrained(H, g, trace_penalty, warm_start):
        v = torch.linalg.solve(H, g)
        return SolverResult(v, v.mT @ v, trace_penalty > 0)

    losses = regular()
    solution = clr.SoftRegressionSDP(unconstrained)(losses, 1.0, center=torch.ones(4))
    assert_close(solution.weights, losses.least_squares())
