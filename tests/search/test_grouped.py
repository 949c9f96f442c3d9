import pickle

import pytest
import torch

import torch_clr as clr

SMALL = clr.datasets.planted_groups(groups=40, rows=8, dim=3, shares=[0.4, 0.25], seed=1)


def fit(data, mu, **settings):
    return clr.GroupedRegression(mu, **settings)(data.group, data.y, data.z)


def least_squares(data, members, weight=None):
    root = members[data.group] * (torch.ones_like(data.z) if weight is None else weight.sqrt())
    return torch.linalg.lstsq(data.y * root[:, None], (data.z * root)[:, None]).solution[:, 0]


def with_own_equations(data, vectors):
    """The same rows, where the groups that share nothing follow the (G, d) `vectors`."""
    noise = 0.3 * torch.randn(len(data.z), generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    z = data.z.where(data.members.any(0)[data.group], (data.y * vectors[data.group]).sum(1) + noise)
    return clr.datasets.PlantedGroups(data.group, data.y, z, data.weights, data.members)


@pytest.mark.parametrize(
    ("shares", "mu"), [([0.1], 0.1), ([0.3], 0.3), ([0.8], 0.05), ([1.0], 0.2), ([0.2, 0.2, 0.2], 0.15)]
)
def test_every_equation_is_found_with_its_members_from_fewer_rows_than_predictors(shares, mu):
    data = clr.datasets.planted_groups(rows=4, shares=shares, seed=5)
    found = fit(data, mu)
    assert found.valid.sum() == len(shares)
    for weights, members in zip(data.weights, data.members, strict=True):
        distance, k = (found.weights - weights).norm(dim=1).min(0)
        assert distance < 2 * (least_squares(data, members) - weights).norm()
        assert (found.members[k] != members).sum() <= 2
        torch.testing.assert_close(found.weights[k], least_squares(data, found.members[k]))


@pytest.mark.parametrize("kind", ["sphere", "cloud", "one direction", "noise"])
@pytest.mark.parametrize("rows", [4, 20])
def test_nothing_is_claimed_where_nothing_is_shared(kind, rows):
    data = clr.datasets.planted_groups(rows=rows, shares=[])
    normal = torch.randn(150, 10, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    vectors = {"cloud": 2 + normal / 2, "one direction": 1 + 2 * normal * torch.eye(10)[0], "noise": 0 * normal}
    found = fit(data if kind == "sphere" else with_own_equations(data, vectors[kind]), 0.05)
    assert not found.valid.any()
    assert not found.members.any()
    assert not found.weights.any()


def test_mu_is_the_least_share_and_the_largest_equation_comes_first():
    found = clr.GroupedRegression(torch.tensor([0.2, 0.35, 0.6]))(SMALL.group, SMALL.y, SMALL.z)
    assert found.valid.sum(1).tolist() == [2, 1, 0]
    assert torch.equal(found.members[0, :2], SMALL.members)
    assert found.coverage[0, :3].tolist() == pytest.approx([0.4, 0.25, 0])
    errors = (SMALL.z - SMALL.y @ found.weights[0, 0])[SMALL.members[0][SMALL.group]]
    torch.testing.assert_close(found.loss[0, 0], errors.square().mean())


def test_groups_of_one_equation_and_unlike_noise_are_one_equation():
    data = clr.datasets.planted_groups(groups=60, rows=30, dim=3, shares=[0.6], noise=0.02)
    noise = torch.randn(1800, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    found = clr.GroupedRegression(0.15)(data.group, data.y, data.z + 0.4 * noise * (data.group % 2))
    assert found.valid.sum() == 1
    assert torch.equal(found.members[0], data.members[0])


def test_a_batch_is_its_items_and_a_weight_of_zero_drops_a_row():
    weight = torch.stack([1e-6 * torch.ones_like(SMALL.z), (SMALL.group < 30) & (torch.arange(320) % 8 > 0)])
    batch = clr.GroupedRegression(0.15)(SMALL.group, SMALL.y, SMALL.z, weight)
    for item, rows in enumerate(weight > 0):
        alone = clr.GroupedRegression(0.15)(SMALL.group[rows], SMALL.y[rows], SMALL.z[rows])
        torch.testing.assert_close(batch[item].weights, alone.weights)
        torch.testing.assert_close(batch[item].probability[:, : alone.members.shape[1]], alone.probability)
    assert not batch.members[1, :, 30:].any()


def test_units_offsets_and_idle_columns_change_no_member():
    ones = torch.ones_like(SMALL.y[:, :1])
    y = torch.cat([SMALL.y * torch.tensor([1e-6, 1, 1e6]) + torch.tensor([0, 1e8, 0]), ones, 0 * ones], 1)
    found = clr.GroupedRegression(0.2)(SMALL.group, y, 1000 * SMALL.z + 1e9)
    assert torch.equal(found.members[:2], SMALL.members)
    assert found.loss[0].item() == pytest.approx(1e6 * fit(SMALL, 0.2).loss[0].item(), rel=0.05)


@pytest.mark.parametrize("column", ["y", "z"])
def test_a_wild_cell_costs_only_its_own_group(column):
    y, z = SMALL.y.clone(), SMALL.z.clone()
    spoiled = int(SMALL.members[0].nonzero()[0])
    {"y": y[:, 0], "z": z}[column][8 * spoiled] = 1e12
    expected = SMALL.members & (torch.arange(40) != spoiled)
    assert torch.equal(clr.GroupedRegression(0.2)(SMALL.group, y, z).members[:2], expected)
    polished = clr.Polishing()(clr.TermLosses.of_groups(SMALL.group, y, z), 80)
    assert torch.cdist(SMALL.weights, polished.points).amin(1).max() < 0.2


def test_an_overflow_of_the_dtype_warns():
    with pytest.warns(clr.FitWarning, match="not finite in torch.float16"):
        clr.GroupedRegression(0.3)(SMALL.group, SMALL.y.half(), 3000 * SMALL.z.half())


def test_new_groups_are_assigned_from_a_few_rows():
    data = clr.datasets.planted_groups(groups=200, rows=4, dim=6, shares=[0.4, 0.2])
    old = data.group < 120
    found = pickle.loads(pickle.dumps(clr.GroupedRegression(0.1)(data.group[old], data.y[old], data.z[old])))
    assigned = found.assign(data.group[~old] - 120, data.y[~old], data.z[~old])
    truth = torch.tensor([1, 2]) @ data.members[:, 120:].long() - 1
    assert (assigned != truth).sum() <= 2
    torch.testing.assert_close(found.probability_of(data.group[old], data.y[old], data.z[old]), found.probability)
    with pytest.raises(ValueError, match="the 6 columns of the fit"):
        found.assign(data.group, data.y[:, :2], data.z)


def test_gradients_are_those_of_least_squares_on_the_members():
    weight = 1 + torch.rand(320, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    y, z, weight = leaves = [part.clone().requires_grad_() for part in (SMALL.y, SMALL.z, weight)]
    found = clr.GroupedRegression(0.2)(SMALL.group, y, z, weight)
    direct = least_squares(clr.datasets.PlantedGroups(SMALL.group, y, z, None, None), found.members[0], weight)
    expected = torch.autograd.grad(direct.sin().sum(), leaves)
    torch.testing.assert_close(torch.autograd.grad(found.weights[0].sin().sum(), leaves), expected)
    head = torch.func.grad(lambda z: clr.GroupedRegression(0.2)(SMALL.group, y, z, weight).weights[0].sin().sum())
    torch.testing.assert_close(head(z), expected[1])


def test_list_regression_can_supply_the_starts():
    found = fit(SMALL, 0.2, list_regression=clr.ListRegression(retries=()), polishing=clr.Polishing(4, term_starts=0))
    assert torch.equal(found.members[0], SMALL.members[0])


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_outputs_take_the_device_and_dtype_of_the_inputs(device, noise):
    data = clr.datasets.planted_groups(groups=20, rows=6, dim=2, shares=[0.5], noise=noise)
    rows = data.group.to(device, torch.int32), data.y.to(device, torch.float32), data.z.to(device, torch.float32)
    found = clr.GroupedRegression(0.4)(*rows)
    assert (found.weights.dtype, found.weights.device) == (torch.float32, device)
    assert found.members[0].cpu()[data.members[0]].all()
    assert torch.equal(found.assign(*rows) == 0, found.members[0])


@pytest.mark.parametrize("rows", [(0, 0), (1, 0), (1, 1)])
def test_data_with_nothing_to_fit_gives_no_equation(rows):
    found = clr.GroupedRegression(0.2)(SMALL.group, SMALL.y * rows[0], SMALL.z * 0 + rows[1])
    assert not found.valid.any()
    assert found.probability.isfinite().all()


@pytest.mark.parametrize("settings", [{"mu": 0}, {"max_equations": 0}, {"tolerance": -1}, {"slack": 1}])
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        clr.GroupedRegression(**{"mu": 0.2} | settings)


def test_an_item_without_weight_is_named():
    with pytest.raises(ValueError, match=r"sum of sample_weight.*batch item 1"):
        clr.GroupedRegression(0.2)(SMALL.group, SMALL.y, SMALL.z, torch.tensor([[1.0], [0.0]]).expand(2, 320))


def test_copies_of_a_row_are_one_observation():
    data = clr.datasets.planted_groups(groups=60, rows=4, dim=6, shares=[0.4])
    rows = torch.arange(240).repeat_interleave(1 + data.group % 3)
    copied = clr.GroupedRegression(0.2)(data.group[rows], data.y[rows], data.z[rows])
    weighted = clr.GroupedRegression(0.2)(data.group, data.y, data.z, 1.0 + data.group % 3)
    assert torch.equal(copied.members[copied.valid], data.members)
    torch.testing.assert_close(copied.probability, weighted.probability)
    torch.testing.assert_close(copied.probability_of(data.group[rows], data.y[rows], data.z[rows]), copied.probability)


def test_coarse_rows_that_recur_by_chance_all_count():
    random, group = torch.Generator().manual_seed(0), torch.arange(40 * 200) // 200
    means = torch.linspace(-4, 4, 40).where(torch.arange(40) % 2 == 0, 1.3)[group]
    z = (means + torch.randn(len(group), generator=random)).round()
    found = clr.GroupedRegression(0.4, tolerance=0.1)(group, torch.ones(len(z), 1), z)
    assert found.members[0, 1::2].sum() >= 19
    assert found.members[0, ::2].sum() <= 3


def noise_with_ties(kind, rows):
    random = torch.Generator().manual_seed(rows)
    y = torch.nn.functional.pad(torch.randn(150 * rows, 3, generator=random), (0, 1), value=1.0)
    normal = torch.randn(len(y), generator=random)
    targets = {
        "binary": normal > 0.8,
        "count": torch.poisson(torch.full_like(normal, 0.4), generator=random),
        "often zero": (normal > 0.5) * torch.randn(len(y), generator=random).exp(),
        "capped": normal.clamp(max=-0.3),
        "zero in some groups": normal * (torch.arange(len(y)) >= 45 * rows),
    }
    return torch.arange(len(y)) // rows, y, targets[kind].float()


@pytest.mark.parametrize(
    ("kind", "rows"), [("binary", 1), ("binary", 2), ("binary", 4), ("count", 4), ("often zero", 4), ("capped", 4)]
)
def test_groups_that_are_constant_by_chance_share_no_equation(kind, rows):
    with pytest.warns(clr.FitWarning, match="so many ties"):
        assert not clr.GroupedRegression(0.1)(*noise_with_ties(kind, rows)).valid.any()


@pytest.mark.filterwarnings("error")
def test_groups_that_are_constant_beyond_chance_share_that_constant():
    found = clr.GroupedRegression(0.1)(*noise_with_ties("zero in some groups", 4))
    assert torch.equal(found.members[found.valid], torch.arange(150)[None] < 45)


def test_gaps_between_labels_change_nothing_and_huge_ones_are_refused():
    module, plain = clr.GroupedRegression(0.2), fit(SMALL, 0.2)
    spread = module(SMALL.group * 5000, SMALL.y, SMALL.z)
    assert torch.equal(spread.probability[:, ::5000], plain.probability)
    assert spread.members.sum() == plain.members.sum()
    assert (spread.assign(SMALL.group * 7, SMALL.y, SMALL.z) >= 0).sum() == plain.members.sum()
    for call in (module, plain.assign):
        with pytest.raises(ValueError, match=r"40 labels up to 7,800,000.*without gaps"):
            call(SMALL.group * 200_000, SMALL.y, SMALL.z)


@pytest.mark.parametrize("kind", ["skewed noise", "Cauchy noise", "a circle", "a skewed cloud"])
def test_nothing_is_claimed_whatever_the_noise_and_the_cloud(kind):
    generator, group = torch.Generator().manual_seed(0), torch.arange(100).repeat_interleave(6)
    y, noise, own = (torch.randn(4, *shape, generator=generator).double() for shape in ((600, 2), (600,), (100, 2)))
    y[..., 1] = y[..., 1] if kind == "a circle" else 1
    own = 3 * own / own.norm(dim=-1, keepdim=True) if kind == "a circle" else own.square()
    z = {"skewed noise": (2 * noise).exp(), "Cauchy noise": noise / noise.flip(1).roll(7, 1)}
    found = clr.GroupedRegression(0.1)(group, y, z.get(kind, (y * own[:, group]).sum(-1) + 0.3 * noise))
    assert not found.valid.any()


def test_no_eigenproblem_has_more_matrices_than_cusolver_takes(monkeypatch):
    sizes, eigh = [], torch.linalg.eigh
    monkeypatch.setattr("torch_clr.solvers.problem.MOST_MATRICES", 16)
    monkeypatch.setattr(torch.linalg, "eigh", lambda each: sizes.append(each.shape[:-2].numel()) or eigh(each))
    data = clr.datasets.planted_groups(groups=60, rows=6, dim=4)
    assert torch.equal(clr.GroupedRegression(0.2)(data.group, data.y, data.z).members[0], data.members[0])
    assert max(sizes) == 16
