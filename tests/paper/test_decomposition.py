import math

import pytest
import torch

import torch_clr as clr


def test_it_matches_the_sequential_algorithm():
    points = 10 * torch.rand(40, 2, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    labels = clr.PaddedDecomposition(seed=3)(points, 0.5, 6.0, count=5)
    draws = torch.rand(5, 41, generator=torch.Generator().manual_seed(3), dtype=torch.float64)
    for found, draw in zip(labels.tolist(), draws, strict=True):
        expected = {}
        for centre in draw[1:].argsort().tolist():
            for i in range(40):
                if math.dist(points[i], points[centre]) <= 0.5 * (2 + 4 * draw[0]):
                    expected.setdefault(i, centre)
        assert found == [expected[i] for i in range(40)]


@pytest.mark.parametrize("delta", [1 / 8, 1 / 3])
def test_lemma_2_1_a_close_group_is_seldom_split(delta):
    # A tenth of the points lie within τ = 1. The others, ever denser with distance, are placed to cut through them.
    ratio = math.log(10) / delta
    others = 1 + ratio * torch.linspace(1, 10, 54).log10()
    points = torch.cat([torch.linspace(0, 1, 6), others])[:, None]
    labels = clr.PaddedDecomposition()(points, 1.0, ratio, count=2000)[:, :6]
    together = (labels == labels[:, :1]).all(1).double().mean()
    assert 1 - delta <= together < 1


def test_absent_points_are_neither_members_nor_centres():
    present = torch.tensor([True, False, True])
    labels = clr.PaddedDecomposition()(torch.tensor([[0.0], [2], [4]]), 1.0, 3.0, count=20, present=present)
    assert labels.tolist() == [[0, -1, 2]] * 20
