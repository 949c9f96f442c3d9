"""What a GPU needs, checked without one."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import torch_clr as clr
from experiments.counting import counted
from tests.solvers.problems import draws, losses_of, regular, with_outliers
from torch_clr.rows.inputs import Inputs
from torch_clr.rows.source import Ranks
from torch_clr.solvers import StructuredSolver
from torch_clr.support.tensors import added_at, map_blocks, summed_by


def test_the_counter_sees_each_kind_of_wait():
    x = torch.arange(4.0)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            assert counted(lambda: (x + 1).sum()).waits.total() == 0
            assert counted(lambda: (bool(x.any()), x.tolist(), x[x > 1], x.nonzero())).waits.total() == 4


@pytest.mark.filterwarnings("ignore:list regression")
@pytest.mark.parametrize("job", ["sdp", "pipeline"])
def test_conjugate_gradients_wait_at_most_twice_as_often_as_cholesky(job):
    def waits(dim):
        if job == "pipeline":
            data = clr.datasets.planted(rows=600, attributes=2, dim=dim, n_terms=1)
            return counted(lambda: clr.ConditionalLinearRegression(0.25, max_levels=1)(data.x, data.y, data.z)).waits
        losses = regular(6, dim, rows=60)
        losses.matrices.requires_grad_()
        return counted(lambda: clr.SoftRegressionSDP()(losses, 3.0).weights.sin().sum().backward()).waits

    assert waits(33).total() <= 2 * waits(32).total()


def test_groups_of_clusters_stay_within_the_solvers_memory_limit():
    losses, batches = with_outliers(good=12, bad=12), []

    class Recording(StructuredSolver):
        def __call__(self, hessians, *others):
            batches.append(len(hessians))
            return super().__call__(hessians, *others)

    def run(**limits):
        batches.clear()
        return clr.ListRegression(Recording(**limits), final_radius=0.5)(losses, 1.0).term_weights, max(batches)

    # Room for the first level's one problem, and little more.
    (expected, free), (found, limited) = run(), run(max_gigabytes=6e-5)
    assert limited < free
    assert_close(found, expected)


@pytest.mark.parametrize("max_dense_dim", [32, 0])
def test_eigenproblems_come_in_chunks(monkeypatch, max_dense_dim):
    y = draws(0)[0](3, 4, 2, 3).float()  # singular, so that rounding leaves curvature to repair
    losses, sizes = losses_of(y, y.sum(3), torch.ones(4)), []
    losses.matrices.requires_grad_()
    layer = clr.SoftRegressionSDP(StructuredSolver(max_dense_dim=max_dense_dim))
    expected = layer(losses, 0.3).weights
    monkeypatch.setattr("torch_clr.solvers.problem.MOST_MATRICES", 2)
    for name in ("eigh", "eigvalsh"):
        real = getattr(torch.linalg, name)
        monkeypatch.setattr(torch.linalg, name, lambda a, real=real: sizes.append(a.shape[:-2].numel()) or real(a))
    assert_close(layer(losses, 0.3).weights, expected)
    assert max(sizes) == 2


@pytest.mark.parametrize("columns", [None, clr.Columns(3)], ids=["boolean", "real"])
def test_a_call_uses_no_operation_that_deterministic_mode_refuses_on_cuda(columns):
    data = clr.datasets.planted(rows=200, attributes=3, dim=2, n_terms=2)
    model = clr.ConditionalLinearRegression(0.5, columns=columns, max_levels=1)
    used = counted(lambda: model(data.x, data.y, data.z)).operations
    assert not {"median", "nanmedian", "histc", "put", "put_"} & set(used)


def test_sums_off_the_cpu_take_the_operation_with_a_fixed_order(monkeypatch):
    label, values, found = torch.arange(10).view(2, 5) % 3, torch.arange(10.0).view(2, 5), []
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    used = counted(lambda: found.extend([summed_by(label, values, 4), added_at(torch.ones(3, 2), label[0], values.T)]))
    assert not {"index_add", "scatter_add"} & set(used.operations)
    assert [each.tolist() for each in found] == [[[3, 5, 2, 0], [15, 7, 13, 0]], [[4, 14], [6, 16], [3, 8]]]


def test_blocks_are_larger_off_the_cpu():
    def blocks(device):
        y = torch.zeros((), device=device).expand(2**20, 8)
        return len(list(Inputs(y, y, y[:, 0], None).blocks())), len(list(map_blocks(torch.t, 16, y.mT)))

    assert (blocks("cpu"), blocks("meta")) == ((16, 16), (1, 1))


@pytest.mark.parametrize(
    ("rows", "bound", "expected"), [("cuda:1", None, ["cuda:1"]), (None, "cuda:2", ["cuda:2"]), ("cpu", None, [])]
)
def test_objects_are_gathered_through_the_ranks_own_gpu(monkeypatch, rows, bound, expected):
    current, seen = [], []

    @contextmanager
    def using(device):
        current.append(str(device))
        yield
        current.pop()

    def all_gather_object(outcomes, value, group):
        outcomes[0] = value
        seen.extend(current)

    alone = SimpleNamespace(get_rank=lambda _: 0, get_world_size=lambda _: 1, all_gather_object=all_gather_object)
    monkeypatch.setattr("torch_clr.rows.source.dist", alone)
    monkeypatch.setattr(torch.cuda, "device", using)
    ranks = Ranks(SimpleNamespace(bound_device_id=bound and torch.device(bound)), rows and torch.device(rows))
    assert ranks.gather(lambda: 7) == [7]
    assert seen == expected
