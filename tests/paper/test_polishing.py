import itertools

import pytest
import torch

import torch_clr as clr


def problem(seed=0, **settings):
    data = clr.datasets.planted_groups(seed=seed, **settings)
    return data, clr.TermLosses.of_groups(data.group, data.y, data.z)


def fit(data, groups):
    """Least squares on the rows of these groups, and its mean squared error."""
    rows = torch.isin(data.group, torch.as_tensor(groups))
    weights = torch.linalg.lstsq(data.y[rows], data.z[rows, None]).solution[:, 0]
    return weights, (data.y[rows] @ weights - data.z[rows]).square().mean()


@pytest.mark.parametrize("seed", range(3))
def test_the_head_is_the_best_of_all_subsets(seed):
    data, losses = problem(seed, groups=9, rows=4, dim=2, shares=[0.33])
    weights, loss = min((fit(data, some) for some in itertools.combinations(range(9), 3)), key=lambda one: one[1])
    found = clr.Polishing()(losses, 12)
    torch.testing.assert_close((found.points[0], found.loss[0]), (weights, loss))


def test_groups_with_fewer_rows_than_predictors_give_the_fit_on_the_true_groups():
    data, losses = problem(rows=4)
    found = clr.Polishing()(losses, 180)
    assert torch.equal(found.kept[0] > 0.5, data.members[0])
    torch.testing.assert_close(found.points[0], fit(data, data.members[0].nonzero())[0])


def test_each_equation_is_listed_once_best_first_and_keeps_the_mass():
    data, losses = problem(groups=60, dim=3, shares=[0.3, 0.3])
    found = clr.Polishing()(losses, 250)
    assert (torch.cdist(data.weights, found.points[found.valid]) < 0.2).sum(1).tolist() == [1, 1]
    assert (found.loss[found.valid].diff() >= 0).all()
    torch.testing.assert_close(found.kept @ losses.sizes, torch.full_like(found.loss, 250))


def test_given_starts_are_used_where_valid():
    data, losses = problem(groups=60, dim=3, shares=[0.3, 0.3])
    starts = torch.cat([data.weights + 0.3, data.weights[:1] * torch.nan])
    found = clr.Polishing(term_starts=0)(losses, 360, starts, torch.tensor([False, True, False]))
    assert found.valid.sum() == 1
    assert (found.points - data.weights[1]).norm(dim=1).max() < 0.1


def test_a_batch_is_its_items_whatever_their_padding_and_units():
    data, losses = problem(groups=40, rows=3, dim=4)
    scale = torch.tensor([1e-6, 1, 1e6, 1], dtype=torch.float64)
    weight = torch.stack([torch.ones_like(data.z), data.group < 25, 0 * data.z])
    batch = clr.TermLosses.of_groups(data.group, data.y * scale, data.z, weight)
    found = clr.Polishing()(batch, torch.tensor([36.0, 20, 20]))
    for item, (groups, mass) in enumerate([(40, 36), (25, 20)]):
        alone = clr.Polishing()(clr.TermLosses(losses.matrices[:groups], losses.sizes[:groups]), mass)
        assert torch.equal(found.valid[item], alone.valid)
        torch.testing.assert_close(found.points[item] * scale, alone.points)
    assert not found.valid[2].any()
    assert found.points.isfinite().all()


def test_gradients_in_the_rows_and_their_weights():
    data, _ = problem(groups=8, rows=3, dim=2, shares=[0.5])

    def head(y, z, weight):
        found = clr.Polishing(1)(clr.TermLosses.of_groups(data.group, y, z, weight), 10.5)
        return found.points, found.loss

    inputs = [part.clone().requires_grad_() for part in (data.y, data.z, torch.ones_like(data.z))]
    assert torch.autograd.gradcheck(head, inputs, fast_mode=True, check_forward_ad=True)
    by_transform = torch.func.grad(lambda z: head(data.y, z, None)[0].sum())(data.z)
    torch.testing.assert_close(by_transform, torch.autograd.grad(head(*inputs)[0].sum(), inputs[1])[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0,), "good_mass"),
        ((5, torch.zeros(3)), r"starts must have shape \(..., S, 2\)"),
        ((5, torch.full((1, 2), torch.nan)), "starts must be finite"),
        ((5, torch.zeros(1, 2), torch.ones(1)), "valid must be Boolean"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        clr.Polishing()(problem(groups=4, dim=2)[1], *arguments)
