import numpy as np
import pytest
import torch

import torch_clr as clr
from torch_clr.rows.patterns import pattern_ids


def random_rows(rows, attributes, seed=0, batch=()):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(*batch, rows, attributes, generator=generator) < 0.5
    y, z, weight = torch.rand(*batch, rows, 5, generator=generator, dtype=torch.float64).split([3, 1, 1], -1)
    return x, y, z[..., 0], weight[..., 0]


@pytest.mark.parametrize(("rows", "attributes", "grouped"), [(300, 4, True), (200_000, 3, True), (6000, 16, False)])
@pytest.mark.parametrize("weighted", [False, True])
def test_matrices_give_the_mean_loss(rows, attributes, grouped, weighted):
    x, y, z, weight = random_rows(rows, attributes)
    data, terms = clr.Rows.of(x, y, z, weight if weighted else None), clr.Terms.up_to(attributes, 2)
    losses, w = data.losses(terms), torch.tensor([0.3, -2.0, 1.0], dtype=torch.float64)
    mass = terms(x) * (weight if weighted else torch.ones_like(weight))[:, None]
    assert data.grouped == grouped
    torch.testing.assert_close(losses.sizes, mass.sum(0))
    torch.testing.assert_close(losses.at(w), (z - y @ w).square() @ mass / mass.sum(0))


@pytest.mark.parametrize("attributes", [1, 13, 30, 31, 95])
def test_patterns_match_unique(attributes):
    x = random_rows(40, attributes)[0].repeat(3, 1)
    x[:40, -1] = False
    patterns, ids = pattern_ids(x)
    assert torch.equal(patterns[ids], x)
    assert len(patterns) == len(x.unique(dim=0))


def test_a_batch_is_its_items():
    batch, terms = random_rows(100, 4, batch=(2, 3)), clr.Terms.up_to(4, 2)
    alone = clr.Rows.of(*(part[1, 2] for part in batch)).losses(terms)
    torch.testing.assert_close(clr.Rows.of(*batch).losses(terms).matrices[1, 2], alone.matrices)


@pytest.mark.parametrize("soft", [False, True])
def test_gradcheck(soft):
    x, *reals = random_rows(12, 2)
    reals = [part.clone().requires_grad_() for part in reals]
    x = (0.2 + 0.6 * x.double()).requires_grad_() if soft else x
    assert torch.autograd.gradcheck(lambda *data: clr.Rows.of(*data).losses(clr.Terms.up_to(2, 2)).sums(), (x, *reals))


def test_shards_add_up_even_where_a_term_is_empty():
    data, terms = random_rows(60, 4), clr.Terms.up_to(4, 2)
    first, second = (clr.Rows.of(*(part[rows] for part in data)).losses(terms) for rows in (slice(2), slice(2, None)))
    whole = clr.Rows.of(*data).losses(terms)
    assert (first.sizes == 0).any()
    torch.testing.assert_close((first + second).matrices, whole.matrices)
    torch.testing.assert_close((first + second).sizes, whole.sizes)
    with pytest.raises(ValueError, match="same terms"):
        first + clr.Rows.of(*data).losses(clr.Terms.up_to(4, 1))


@pytest.mark.parametrize("rows", [2, 50])
def test_least_squares_predicts_as_lstsq_does_on_awkward_columns(rows):
    _, y, z, _ = random_rows(rows, 1)
    awkward = torch.cat([y * torch.tensor([1e-9, 1, 1e9]), y[:, :1], 0 * y[:, :1]], 1)
    losses = clr.Rows.of(torch.ones(rows, 1, dtype=torch.bool), awkward, z).losses(clr.Terms.up_to(1, 1))
    expected = y @ torch.linalg.lstsq(y, z[:, None], driver="gelsd").solution[:, 0]
    torch.testing.assert_close(awkward @ losses.least_squares()[0], expected)
    assert not losses.least_squares()[1].any()


def test_saved_losses_load_bit_for_bit(tmp_path):
    losses = clr.Rows.of(*random_rows(30, 3)).losses(clr.Terms.up_to(3, 2))
    losses.save(tmp_path / "losses")
    loaded = clr.TermLosses.load(tmp_path / "losses")
    assert torch.equal(loaded.matrices, losses.matrices)
    assert torch.equal(loaded.sizes, losses.sizes)


def test_format_version_1_opens_and_others_get_a_clear_error(tmp_path):
    path = tmp_path / "losses.npz"
    np.savez(path, version=1, matrices=np.array([[[4.0, -2], [-2, 1]]]), sizes=np.array([3.0]))
    assert clr.TermLosses.load(path).least_squares().item() == pytest.approx(2)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="damaged"):
        clr.TermLosses.load(path)
    np.savez(path, version=2)
    with pytest.raises(ValueError, match="format version 2"):
        clr.TermLosses.load(path)


def test_losses_of_groups_are_each_groups_weighted_mean_loss():
    _, y, z, weight = random_rows(50, 1, batch=(2,))
    group, w = torch.arange(50) % 4 * 2, torch.tensor([0.3, -2.0, 1.0], dtype=torch.float64)
    losses = clr.TermLosses.of_groups(group, y[0], z, weight, groups=8)
    mass = weight[..., None] * (group[:, None] == torch.arange(8))
    torch.testing.assert_close(losses.sizes, mass.sum(1))
    torch.testing.assert_close(losses.at(w) * losses.sizes, ((z - y[0] @ w).square()[..., None] * mass).sum(1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": torch.zeros(4)}, "integer labels"),
        ({"group": torch.tensor([0, -1, 1, 1])}, r"group\[1\] is -1"),
        ({"group": torch.tensor([0, 10**12, 1, 1])}, "without gaps"),
        ({"groups": 1}, "from 0 to 0"),
        ({"z": torch.zeros(3)}, "N = 4"),
        ({"z": torch.tensor([[0.0] * 4, [0, 0, torch.nan, 0]])}, "batch item 1"),
        ({"sample_weight": -torch.ones(4)}, "sample_weight"),
        ({"y": torch.zeros(4)}, "y must have shape"),
    ],
)
def test_bad_grouped_rows(change, message):
    rows = {"group": torch.tensor([0, 0, 1, 1]), "y": torch.ones(4, 2), "z": torch.ones(4)}
    with pytest.raises(ValueError, match=message):
        clr.TermLosses.of_groups(**rows | change)
