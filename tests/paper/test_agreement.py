import pytest
import torch

import torch_clr as clr
from torch_clr.paper.agreement import RandomEffects, explains


def test_the_likelihood_is_that_of_the_rows_covariance():
    data = clr.datasets.planted_groups(groups=3, rows=4, dim=6)
    losses = clr.TermLosses.of_groups(data.group[None], data.y, data.z)
    factor = torch.randn(1, 6, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    effects, ratios = RandomEffects(losses, factor), torch.tensor([[2.5]]).double()
    y, errors = data.y.view(3, 4, 6), (data.z - data.y @ data.weights[0]).view(3, 4, 1)
    covariance = torch.eye(4) + 2.5 * y @ factor @ factor.mT @ y.mT
    residuals = effects.residuals(data.weights[None], ratios)
    torch.testing.assert_close(residuals.flatten(), (errors.mT @ covariance.inverse() @ errors).flatten())
    torch.testing.assert_close(effects.log_determinants(ratios).flatten(), covariance.logdet())


@pytest.mark.parametrize("rows", [4, 20])
@pytest.mark.parametrize("weight", [1.0, 1000.0])
def test_only_the_shared_rule_explains_its_share_of_the_rows(rows, weight):
    data = clr.datasets.planted_groups(rows=rows)
    losses = clr.TermLosses.of_groups(data.group[None], data.y, data.z)
    if rows < 10:  # where the rank of a term shows that its size is no count
        losses = clr.TermLosses(losses.matrices, weight * losses.sizes)
    points = data.weights * torch.tensor([[[1.0], [0.7], [0.0]]])
    assert explains(losses, 0.3 * losses.sizes.sum(1), points).tolist() == [[True, False, False]]


@pytest.mark.parametrize("rows", [6, 20])
def test_the_best_trimmed_fit_explains_nothing_where_nothing_is_shared(rows):
    data = clr.datasets.planted_groups(rows=rows, shares=[])
    losses = clr.TermLosses.of_groups(data.group[None], data.y, data.z)
    mass = 0.3 * losses.sizes.sum(1)
    assert not explains(losses, mass, clr.Polishing(1)(losses, mass).points).any()
