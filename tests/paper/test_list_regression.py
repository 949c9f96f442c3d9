import math

import pytest
import torch

import torch_clr as clr
from torch_clr.support.tensors import map_tensors


def losses_at(points, size=100.0):
    """Terms whose loss is 1 + the squared distance from their point."""
    v = torch.cat([-points[..., None], torch.eye(points.shape[1]).expand(len(points), -1, -1)], -1).double()
    matrices = v.mT @ v
    matrices[:, 0, 0] += 1
    return clr.TermLosses(matrices, torch.full((len(points),), size, dtype=torch.float64))


def two_groups():
    centres = torch.tensor([[5.0, 0], [-5, 3]], dtype=torch.float64)
    jitter = 0.05 * torch.randn(8, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return losses_at(
        torch.cat([centres.repeat_interleave(4, 0) + jitter, centres.new_tensor([[0, -9], [9, 9]])])
    ), centres


@pytest.mark.parametrize("seed", range(2))
def test_the_papers_constants_list_a_point_near_the_planted_rule(seed):
    data = clr.datasets.planted(noise=10.0, seed=seed)
    losses = clr.Rows.of(data.x, data.y, data.z).losses(clr.Terms.up_to(7, 2))
    found = clr.ListRegression(radius=100, final_radius=1, spectral_bound=0.1)(losses, 50_000)
    assert (found.points[found.valid] - data.weights).norm(dim=-1).min() <= 6
    assert [level.radius.item() for level in found.levels] == [100, *(100 / 2**i for i in range(8))]
    assert found.converged


@pytest.mark.parametrize("settings", [{}, {"decompositions": "proof", "ratio": "proof"}])
def test_each_heavy_group_is_listed_once_and_stray_terms_are_not(settings):
    losses, centres = two_groups()
    found = clr.ListRegression(**settings)(losses, 400)
    assert found.valid.tolist() == [True, True]
    assert torch.cdist(centres, found.points).amin(1).max() < 0.2
    assert all(level.solves >= level.clusters for level in found.levels)


def test_stray_terms_lose_their_estimate():
    found = clr.ListRegression()(two_groups()[0], 400)
    assert found.assigned.tolist() == [True] * 8 + [False] * 2


def test_the_list_is_empty_when_no_group_is_heavy_enough():
    with pytest.warns(clr.FitWarning, match="empty list"):
        found = clr.ListRegression()(two_groups()[0], 700)
    assert not found.valid.any()
    assert found.status == clr.Status.EMPTY_LIST


def grouped(**settings):
    data = clr.datasets.planted_groups(**settings)
    return clr.TermLosses.of_groups(data.group, data.y, data.z), data.weights


def distance(found, weights):
    return (found.points[found.valid] - weights).norm(dim=-1).min()


@pytest.mark.parametrize(("groups", "rows", "dim"), [(150, 20, 10), (10, 200, 3), (40, 15, 3)])
def test_the_default_list_is_near_the_rule_that_groups_share(groups, rows, dim):
    losses, weights = grouped(groups=groups, rows=rows, dim=dim, seed=7)
    found = clr.ListRegression()(losses, 0.3 * groups * rows)
    assert distance(found, weights) < 0.2
    assert found.status == 0


def test_a_wrong_list_says_so_and_a_given_bound_is_not_retried():
    losses, weights = grouped(groups=40, rows=12, dim=3)
    with pytest.warns(clr.FitWarning, match="no point of the list explains"):
        found = clr.ListRegression(spectral_bound=10.0)(losses, 144)
    assert distance(found, weights) > 1
    assert found.status == clr.Status.POOR_LIST
    assert found.levels[0].solves == 1


@pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")
def test_retries_mend_a_list_and_leave_the_rest_of_the_batch_alone():
    (first, weights), (second, _) = (grouped(groups=60, rows=5, dim=3, shares=[0.2], seed=seed) for seed in (2, 0))
    assert clr.ListRegression(retries=())(first, 60).status != 0
    batch = clr.ListRegression()(map_tensors(lambda *both: torch.stack(both), first, second), 60)
    assert [level.tolist() for level in (batch.status, batch.levels[0].solves)] == [[0, 0], [5, 1]]
    assert distance(map_tensors(lambda values: values[0], batch), weights) < 0.25
    for item, losses in enumerate([first, second]):
        alone = clr.ListRegression()(losses, 60)
        torch.testing.assert_close(batch.points[item][batch.valid[item]], alone.points[alone.valid])


@pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")
def test_gradients_pass_through_a_retry():
    data = clr.datasets.planted_groups(60, 5, 3, [0.2], seed=2)
    direction = torch.randn(300, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def head(step):
        losses = clr.TermLosses.of_groups(data.group, data.y, data.z + step * direction)
        return clr.ListRegression(retries=[0.6])(losses, 60).points[0].sum()

    slope = torch.func.grad(head)(torch.zeros((), dtype=torch.float64))
    torch.testing.assert_close(slope, (head(1e-5) - head(-1e-5)) / 2e-5, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("settings", "flag", "remedy"),
    [
        ({"trace_factor": 1e-9}, "TRACE_BOUND_MISSED", "trace_factor"),
        ({"solver": clr.solvers.StructuredSolver(max_steps=1)}, "NOT_CONVERGED", "solver"),
    ],
)
def test_inner_stages_warn_once_of_the_callers_item_and_settings(settings, flag, remedy):
    losses, _ = two_groups()
    stage = clr.ListRegression(retries=(), max_levels=2, **settings)
    with pytest.warns(clr.FitWarning) as caught:
        found = stage(clr.TermLosses(losses.matrices, losses.sizes * torch.tensor([[0.0], [1]])), 400)
    assert (found.status & clr.Status[flag] != 0).tolist() == [False, True]
    (message,) = (str(one.message) for one in caught if "good_mass" not in str(one.message))
    assert remedy in message
    assert message.endswith("(1 of the batch, from item 1)")


def test_algorithm_1_gets_the_papers_penalty_and_bound():
    calls = []
    stage = clr.ListRegression(radius=20, final_radius=10, spectral_bound=0.1, ratio=3.0)
    stage.soft_regression.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    stage(two_groups()[0], 400)
    for ((_, penalty), named), level, ball in zip(calls, [1, 1, 1 / 2, 1 / 4], [20, 120, 60, 30], strict=True):
        assert penalty[0] == pytest.approx(math.sqrt(8 * 0.4) * 1000 * 4 * 0.1 * level / ball)
        assert named["trace_bound"][0] == pytest.approx(6 * ball**2 / 0.4)


def test_gradcheck_in_the_losses_and_the_spectral_bound():
    losses, _ = two_groups()

    def estimates(matrices, sizes, bound):
        stage = clr.ListRegression(spectral_bound=bound, max_levels=2)
        return stage(clr.TermLosses((matrices + matrices.mT) / 2, sizes), 350).term_weights

    inputs = (losses.matrices, losses.sizes, torch.tensor(0.5, dtype=torch.float64))
    assert torch.autograd.gradcheck(estimates, [part.requires_grad_() for part in inputs], eps=1e-5, fast_mode=True)


@pytest.mark.parametrize(
    "settings", [{"radius": -1}, {"decompositions": "many"}, {"ratio": "wide"}, {"beta": 0}, {"retries": [0]}]
)
def test_bad_constants(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        clr.ListRegression(**settings)


def test_solving_the_clusters_in_groups_changes_nothing(monkeypatch):
    data = clr.datasets.planted(rows=500, attributes=4, dim=2, n_terms=2)
    losses = clr.Rows.of(data.x, data.y, data.z).losses(clr.Terms.up_to(4, 2))
    stage, mass, calls = clr.ListRegression(), torch.tensor([100.0, 250.0]), []
    together = stage(losses, mass)
    monkeypatch.setattr("torch_clr.paper.list_regression._GROUP_ENTRIES", 9 * 100)
    stage.soft_regression.register_forward_pre_hook(lambda _, call: calls.append(call[0].sizes.numel()))
    grouped = stage(losses, mass)
    assert len(calls) > len(grouped.levels)
    assert max(calls) <= 100
    torch.testing.assert_close(grouped.term_weights, together.term_weights)
    assert [level.solves.tolist() for level in grouped.levels] == [level.solves.tolist() for level in together.levels]
