"""What only the cvxpylayers back end has to get right. `test_contract.py` has the rest."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sklearn.datasets import load_diabetes
from torch.testing import assert_close

import torch_clr as clr
from experiments.clarabel_peer import paper_problem
from tests.solvers.problems import folded, regular, relative_error
from torch_clr.solvers import CvxpyLayersSolver, StructuredSolver

CvxpyLayer = pytest.importorskip("cvxpylayers.torch").CvxpyLayer
pytestmark = pytest.mark.filterwarnings("error")


def solved(solver, H, g, penalty):
    """The offsets, a loss on them, and the inputs to differentiate it in."""
    inputs = [tensor.clone().requires_grad_() for tensor in (H, g, penalty)]
    result = solver(*inputs)
    assert result.converged.all()
    return result.offsets, result.offsets.sin().sum(), inputs


def test_problems_of_one_size_are_one_call_of_the_layer(monkeypatch):
    batches, forward = [], CvxpyLayer.forward
    monkeypatch.setattr(
        CvxpyLayer, "forward", lambda layer, *data: batches.append(len(data[0])) or forward(layer, *data)
    )
    H, g = folded(regular(6, batch=(5,)))
    for tensor in (H, g):
        tensor[1, :3] = tensor[3, ::2] = 0
    found = []
    for solver in (CvxpyLayersSolver(), StructuredSolver()):
        offsets, loss, inputs = solved(solver, H, g, torch.logspace(-1, 0, 5).double())
        found.append((offsets, *torch.autograd.grad(loss, inputs)))
    assert batches == [2, 3]
    assert all(relative_error(layer, native) < 1e-4 for layer, native in zip(*found, strict=True))


def test_a_backward_pass_is_right_after_other_batches_have_used_its_layer():
    H, g = folded(regular(6, batch=(7,)))
    data = [(H[:size], g[:size], H.new_full((size,), 0.1 * size)) for size in range(1, 8)]
    graphs = [solved(CvxpyLayersSolver(), *each) for each in data]
    for each, (_, loss, inputs) in zip(data, graphs, strict=True):
        expected = torch.autograd.grad(*solved(StructuredSolver(), *each)[1:])
        assert_close(torch.autograd.grad(loss, inputs), expected, atol=1e-4, rtol=1e-3)


def test_threads_that_share_a_layer_get_their_own_answers():
    H, g = folded(regular(6, batch=(4, 1)))

    def run(item):
        offsets, loss, inputs = solved(CvxpyLayersSolver(), H[item], g[item], H.new_tensor([0.3]))
        return offsets, torch.autograd.grad(loss, inputs)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, range(4)))
    assert_close(together, [run(item) for item in range(4)])


def test_the_tolerance_reaches_the_solver():
    data = *folded(regular(6, batch=(1,))), torch.tensor([0.3]).double()
    exact = StructuredSolver(tolerance=1e-12)(*data).offsets
    loose, tight = (relative_error(CvxpyLayersSolver(tolerance=each)(*data).offsets, exact) for each in (0.1, 1e-8))
    assert tight < 1e-6 < loose < 0.1


def test_gradients_agree_with_the_native_ones_at_the_size_of_the_papers_problem():
    losses, penalty = paper_problem(seed=3, rows=20_000)
    data = *(tensor[None] for tensor in folded(losses)), torch.tensor([penalty]).double()
    layer, native = (
        torch.autograd.grad(*solved(each, *data)[1:]) for each in (CvxpyLayersSolver(), StructuredSolver())
    )
    assert all(relative_error(found, expected) < 1e-3 for found, expected in zip(layer, native, strict=True))


@pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")
def test_the_pipeline_finds_the_defaults_condition_and_gradients_on_a_real_table():
    table, progression = map(torch.from_numpy, load_diabetes(return_X_y=True))
    table, z = table / table.std(0), (progression - progression.mean()) / progression.std()
    x = table[:, [1, 3, 6]] > 0  # sex, blood pressure and HDL
    y = torch.cat([table[:, [2, 8]], torch.ones(len(z), 1)], 1).requires_grad_()
    found = []
    for solver in ("cvxpylayers", "native"):
        result = clr.ConditionalLinearRegression(0.4, solver=solver, starts=["list"], max_levels=1)(x, y, z)
        through_solver = result.regression_list.points.square().sum()
        found.append((result.best.condition, *torch.autograd.grad(result.best.loss + through_solver, y)))
    assert found[0][0] == found[1][0]
    assert relative_error(found[0][1], found[1][1]) < 1e-3
