import math

import pytest
import scipy.linalg
import torch

from torch_clr.sketch import SRHT, RowSampling, fwht, transforms


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")


@pytest.mark.parametrize("tile_cells", [1, 64, 2**18])
@pytest.mark.parametrize(("n", "m", "d"), [(1, 1, 2), (3, 9, 1), (64, 64, 3), (300, 1, 2), (300, 7, 1), (513, 40, 5)])
def test_is_the_product_of_its_three_matrices(monkeypatch, tile_cells, n, m, d):
    monkeypatch.setattr(transforms, "_CPU_TILE_CELLS", tile_cells)
    sketch, A = SRHT(n, m, seed=1), normal(2, 3, n, d)
    hadamard = torch.from_numpy(scipy.linalg.hadamard(2 ** math.ceil(math.log2(n)), dtype=float))
    matrix = hadamard[sketch.rows, :n] * sketch.signs / m**0.5
    torch.testing.assert_close(sketch(A), matrix @ A)
    torch.testing.assert_close(sketch(A[0, 0, :, 0]), matrix @ A[0, 0, :, 0])
    weights = normal(2, 3, m, d)
    (sketch(A.requires_grad_()) * weights).sum().backward()
    torch.testing.assert_close(A.grad, matrix.T @ weights)


def hard_vectors(n):
    """Unit columns: one spike, a few spikes, and two that H alone would turn into a spike."""
    vectors = torch.zeros(n, 4, dtype=torch.float64)
    vectors[5, 0] = vectors[:8, 1] = vectors[:, 2] = 1
    vectors[:, 3] = fwht(vectors[:, 0])
    return vectors / vectors.norm(dim=0)


def test_mixing_lemma():
    n, delta = 1024, 0.05
    x = hard_vectors(n)
    # Hoeffding's inequality and a union bound give the constant. With m = n the sketch is HD.
    bound = 2 * math.log(2 * n / delta) / n
    peaks = torch.stack([SRHT(n, n, seed)(x).square().amax(0) for seed in range(100)])
    assert ((peaks > bound).double().mean(0) <= delta).all()
    assert fwht(x, dim=0).square().amax(0)[2:].min() > 0.99


def test_norms_are_kept_where_plain_sampling_fails():
    n, m = 4096, 400
    x = hard_vectors(n)
    mixed, plain = (
        torch.stack([kind(n, m, seed)(x).norm(dim=0) for seed in range(50)]) for kind in (SRHT, RowSampling)
    )
    assert (mixed - 1).abs().max() < 0.15
    assert (plain[:, 0] - 1).abs().min() > 0.99
    assert (plain[:, 2:] - 1).abs().max() < 1e-12


@pytest.mark.parametrize("kind", [SRHT, RowSampling])
def test_inner_products_are_unbiased(kind):
    matrices = torch.stack([kind(6, 3, seed)(torch.eye(6)) for seed in range(600)])
    torch.testing.assert_close((matrices.mT @ matrices).mean(0), torch.eye(6), atol=0.15, rtol=0)


@pytest.mark.parametrize("kind", [SRHT, RowSampling])
def test_seeds_generators_and_saved_state(kind, device):
    A = normal(50, 2).to(device, torch.float32)
    sketch, other, generator = kind(50, 10), kind(50, 10, seed=1), torch.Generator(device).manual_seed(0)
    first = sketch(A)
    assert (first.device, first.dtype) == (A.device, A.dtype)
    assert not torch.equal(sketch(A, generator=generator), sketch(A, generator=generator))
    assert torch.equal(first, sketch(A))
    assert not torch.equal(first, other(A))
    other.load_state_dict(sketch.state_dict())
    assert torch.equal(first, other(A))


def test_shapes():
    assert SRHT(10, 4)(torch.ones(0, 10, 3)).shape == (0, 4, 3)
    with pytest.raises(ValueError, match=r"\(\.\.\., 10, d\).*got \(3, 10\)"):
        SRHT(10, 4)(torch.ones(3, 10))
    with pytest.raises(ValueError, match="m must be an integer of at least 1, got 0"):
        SRHT(10, 0)
