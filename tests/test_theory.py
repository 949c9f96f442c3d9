import math

import pytest
import torch

import torch_clr as clr
from torch_clr import theory


@pytest.mark.parametrize("seed", range(3))
def test_spectral_bounds_against_the_definitions(seed):
    data = clr.datasets.planted(rows=2000, attributes=5, dim=3, n_terms=3, seed=seed)
    x, y, z = data.x, data.y * (1 + data.x[:, :3]), data.z
    masks = [clr.Condition([term])(x) for term in data.condition.terms]
    shares = torch.stack([mask.sum() for mask in masks]).double() / sum(mask.sum() for mask in masks)
    bounds = theory.spectral_bounds(x, y, z, data.condition, radius=20, center=data.weights)

    def spread(w):
        gradients = torch.stack([2 * (y[mask] @ w - z[mask]) @ y[mask] / mask.sum() for mask in masks])
        return torch.linalg.matrix_norm(gradients - shares @ gradients, 2) / math.sqrt(3)

    directions = torch.randn(200, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    attained = max(spread(data.weights + 20 * v / v.norm()) for v in directions)
    assert attained <= bounds.gradient <= 1.5 * attained
    moments = torch.stack([y[mask].T @ y[mask] / mask.sum() for mask in masks])
    stacked = (moments - torch.einsum("t,tij->ij", shares, moments)).reshape(9, 3)
    assert bounds.covariance == pytest.approx(torch.linalg.svdvals(stacked)[0].item())
    assert bounds.convexity == pytest.approx(2 * torch.linalg.eigvalsh(moments).min().item())
    assert bounds.duplicated_share == pytest.approx(1000 / (2000 * (5 + 10)))


def test_the_theorem_needs_alike_terms_and_strong_convexity():
    data = clr.datasets.planted(rows=50_000, attributes=3, dim=2, n_terms=2)

    def holds(y):
        return theory.spectral_bounds(data.x, y, data.z, data.condition, radius=15).theorem_holds()

    assert holds(data.y)
    assert not holds(data.y * (1 + 3 * clr.Condition(data.condition.terms[:1])(data.x))[:, None])
    assert not holds(data.y[:, [0, 0]])


def test_the_gap_bounds_what_happens():
    generator = torch.Generator().manual_seed(0)
    y, z = (2 * torch.rand(50, 400, 3, generator=generator, dtype=torch.float64) - 1).split([2, 1], -1)
    w = torch.tensor([1.0, -1.0], dtype=torch.float64)
    gaps = ((y @ w - z[..., 0]).square().mean(1) - 1).abs()
    assert (
        gaps.max()
        < theory.generalisation_gap(400, 2, 1.0)
        < theory.generalisation_gap(400, 2, 1.0, terms=98, n_terms=4)
    )


def test_formulas_at_points_worked_by_hand():
    assert theory.generalisation_gap(100, 4, 0.5, delta=4 / math.e**2) == pytest.approx(0.6)
    assert theory.list_regression_rows(10, 98, 0.5, 1) == 27_551
    assert theory.sample_size(2, 1, 1, 1, terms=10, n_terms=1, mu=0.5, gamma=0.5) == 885
    assert theory.cover_loss_bound(0.9, 2, 4, 0.5) == pytest.approx(4)
    with pytest.raises(ValueError, match="mu must be"):
        theory.list_regression_rows(10, 98, 0, 1)
