import subprocess
import sys

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import torch_clr as clr
from experiments.counting import counted
from tests.solvers.problems import draws, folded, losses_of, regular, relative_error
from torch_clr.solvers import CvxpyLayersSolver, StructuredSolver

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("max_dense_dim", [32, 0])
@pytest.mark.parametrize(("m", "d", "penalty", "rank"), [(6, 3, 0.05, 3), (3, 4, 3.0, 1), (2, 4, 0.3, 2)])
def test_first_and_second_derivatives(m, d, penalty, rank, max_dense_dim):
    losses, (normal, uniform) = regular(m, d), draws(0)
    layer = clr.SoftRegressionSDP(StructuredSolver(max_dense_dim=max_dense_dim))

    def solve(matrices, sizes, *arguments):
        solution = layer(clr.TermLosses(matrices, sizes), *arguments)
        return torch.cat([solution.weights, solution.ellipsoid])

    point = (losses.matrices, losses.sizes, losses.sizes.new_tensor(penalty), 0.5 + uniform(m), 0.1 * normal(d))
    assert torch.linalg.matrix_rank(solve(*point)[m:], rtol=1e-6) == rank
    point = [tensor.requires_grad_() for tensor in point]
    assert gradcheck(solve, point, fast_mode=True, atol=1e-7, rtol=1e-5)
    assert gradgradcheck(solve, point, [normal(m + d, d).requires_grad_()], fast_mode=True, atol=1e-6, rtol=1e-4)


def test_hard_random_problems_converge_to_a_certified_optimum():
    normal, uniform = draws(0)
    B, m, d = 60, 12, 5
    y = normal(B, m, 8, d) * 10 ** (3 * uniform(B, 1, 1, d)) * (uniform(B, m, 8, 1) < 0.6)
    z = (y * normal(B, 1, 1, d)).sum(3) + normal(B, m, 8)
    H, g = folded(losses_of(y, z, 10 ** (-4 * uniform(B, m)) * (uniform(B, m) < 0.8)))
    penalty = 10 ** (6 * uniform(B) - 3) * H.diagonal(0, 2, 3).mean((1, 2))
    result = StructuredSolver()(H, g, penalty)
    assert result.converged.all()

    # Weak duality: with y_i = g_i − H_i v_i, any α with Σ y_i y_i'/α_i ⪯ λI bounds the minimum by −Σ (v'Hv + α).
    v, Y = result.offsets, result.ellipsoid
    slope = g - (H @ v[..., None])[..., 0]
    alpha = (slope @ Y * slope).sum(2).sqrt() + 1e-300
    alpha = alpha * torch.linalg.eigvalsh((slope / alpha[..., None]).mT @ slope)[:, -1:] / penalty[:, None]
    primal = -((g + slope) * v).sum((1, 2)) + penalty * Y.diagonal(0, 1, 2).sum(1)
    dual = -((g - slope) * v).sum((1, 2)) - alpha.sum(1)
    assert ((primal - dual) / primal.abs()).max() < 1e-6
    assert (torch.linalg.eigvalsh(Y[:, None] - v[..., None] * v[..., None, :]).amin(1)[:, 0] > -1e-12 * Y.amax()).all()


def test_conjugate_gradients_agree_with_cholesky_in_many_dimensions():
    losses, found = regular(10, 34, rows=50), []
    matrices = losses.matrices.requires_grad_()
    for solver in (StructuredSolver(), StructuredSolver(max_dense_dim=34)):
        weights = clr.SoftRegressionSDP(solver)(losses, 0.2).weights
        found.append((weights, *torch.autograd.grad(weights.sin().sum(), matrices)))
    assert max(map(relative_error, *found)) < 1e-6


def test_a_warm_start_saves_steps():
    H, g = folded(regular(30, 5, batch=(1,)))
    penalty, hurried = H.new_ones(1), StructuredSolver(max_steps=6)
    answer = StructuredSolver()(H, g, penalty).offsets
    assert not hurried(H, g, penalty).converged
    assert hurried(H, g, penalty, answer).converged


def test_no_warm_start_changes_the_answer():
    H, g = folded(regular(8, batch=(6,)))
    penalty, solver = H.new_ones(6), StructuredSolver()
    cold = solver(H, g, penalty).offsets
    warm = solver(H, g, penalty, cold * H.new_tensor([1, 1.01, 0, -1, 1e200, torch.nan])[:, None, None])
    assert warm.converged.all()
    assert_close(warm.offsets, cold, atol=1e-7, rtol=0)


def test_the_tape_does_not_grow_with_the_steps():
    def saved_entries(tolerance):
        losses, sizes = regular(), []
        losses.matrices.requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
            clr.SoftRegressionSDP(StructuredSolver(tolerance=tolerance))(losses, 0.3)
        return sum(sizes)

    assert saved_entries(1e-2) == saved_entries(1e-10) > 0


@pytest.mark.parametrize(
    ("solver", "batch", "message"),
    [
        (StructuredSolver(max_dim=3), 1, r"GB.*max_dim is 3.*max_dim=4"),
        (StructuredSolver(), 10**6, r"about [\d.e+]+ GB.*max_gigabytes"),
        (CvxpyLayersSolver(max_entries=100), 1, r"16000 entries.*max_entries"),
    ],
)
def test_a_problem_past_a_limit_is_refused_before_it_is_laid_out(solver, batch, message):
    for stage in (clr.SoftRegressionSDP, clr.SoftRegression):
        with pytest.raises(ValueError, match=message):
            stage(solver)(regular(1000), torch.ones(batch))


def test_the_default_path_loads_no_heavy_library():
    script = """
import sys, torch, torch_clr as clr, torch_clr.solvers
rows = torch.randn(4, 9, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
losses = clr.TermLosses(rows.mT @ rows, torch.ones(4))
result = clr.SoftRegression(max_rounds=2)(losses, 1, trace_bound=1e-9, good_mass=4)
result.weights.sum().backward()
print(int(result.solves), *{"cvxpy", "scipy", "sympy", "torch._dynamo"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "2\n"


def test_a_stalled_warm_start_is_solved_again_from_cold(monkeypatch):
    H, g = folded(regular(30, 5, batch=(3,)))
    penalty, solver = H.new_ones(3), StructuredSolver()
    cold = solver(H, g, penalty)
    # Six steps are enough from the answer, and too few from the middle problem's useless guess.
    monkeypatch.setattr("torch_clr.solvers.structured.WARM_STEPS", 6)
    warm = solver(H, g, penalty, cold.offsets * H.new_tensor([1, -1, 1])[:, None, None])
    assert not StructuredSolver(max_steps=6)(H, g, penalty).converged.any()
    assert warm.converged.all()
    assert_close(warm.offsets, cold.offsets, atol=1e-7, rtol=0)


@pytest.mark.parametrize("max_dense_dim", [32, 0])
@pytest.mark.parametrize("size", [1e8, 1e10])
def test_a_huge_duplicated_column_has_the_gradients_of_one_copy(size, max_dense_dim):
    normal, _ = draws(0)
    y = normal(20, 8, 30, 3)
    z = ((y * normal(20, 1, 1, 3)).sum(3) + normal(20, 8, 30)).requires_grad_()

    def gradient(y):
        losses = losses_of(y, z, z.new_full((8,), 30))
        solution = clr.SoftRegressionSDP(StructuredSolver(max_dense_dim=max_dense_dim))(losses, 1.0)
        return torch.autograd.grad((y @ solution.weights[..., None]).sin().sum(), z)[0]

    # Two copies share a weight equally, which costs the trace of one copy that is √2 times as large.
    twice, once = torch.cat([y[..., :1], y], 3), y * y.new_tensor([2**0.5, 1, 1])
    assert relative_error(gradient(size * twice), gradient(size * once)) < 1e-6


def test_gradients_are_finite_or_flagged_where_rounding_swamps_the_penalty():
    normal, uniform = draws(2)
    y = normal(30, 12, 2, 6)
    y[..., 1] = y[..., 0]
    z = (y * normal(30, 1, 1, 6)).sum(3) + normal(30, 12, 2)
    y[..., :3] *= 10 ** (7 + 2 * uniform(30, 1, 1, 1))
    H, g = folded(losses_of(y, z, 1 + 100 * uniform(30, 12)))
    result = StructuredSolver(max_steps=40)(H.requires_grad_(), g, H.new_ones(30))
    (gradient,) = torch.autograd.grad(result.offsets.sum(), H)
    assert result.converged.any()
    assert gradient.isfinite().all()
    assert torch.equal(gradient.flatten(1).any(1), result.converged)


def test_without_derivatives_it_takes_fewer_steps_and_keeps_to_its_gap():
    losses = regular(16, 5, batch=(8,))
    H, g = folded(losses)
    penalty = H.new_ones(8)

    def objective(result):
        v = result.offsets
        cost = ((H @ v[..., None])[..., 0] * v - 2 * g * v).sum((1, 2))
        return cost + result.ellipsoid.diagonal(0, 1, 2).sum(1)

    exact, found = StructuredSolver()(H, g, penalty), []
    quick = StructuredSolver(tolerance=1e-2, differentiable=False)
    steps = counted(lambda: found.append(quick(H.requires_grad_(), g, penalty))).operations["linalg_eigvalsh"]
    assert steps < counted(lambda: StructuredSolver(tolerance=1e-2)(H, g, penalty)).operations["linalg_eigvalsh"]
    assert found[0].converged.all()
    assert not found[0].offsets.requires_grad
    allowed = 1e-2 * (exact.ellipsoid.diagonal(0, 1, 2).sum(1) + 1e-3 * objective(exact).abs())
    assert (objective(found[0]) - objective(exact) < allowed).all()
