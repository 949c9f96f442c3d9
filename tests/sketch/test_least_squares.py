import math

import numpy as np
import pytest
import torch

from torch_clr.sketch import SRHT, least_squares, lstsq
from torch_clr.support.notices import FitWarning

METHODS = ["precondition", "solve"]


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng([seed, *shape]).normal(size=shape))


def reference(A, b):
    return torch.from_numpy(np.linalg.lstsq(A.numpy(), b.numpy(), rcond=1e-12)[0])


@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (40, 5), (3001, 12)])
def test_matches_numpy(shape):
    A, b = normal(*shape), normal(shape[0], 2, seed=1)
    torch.testing.assert_close(lstsq(A, b), reference(A, b), atol=1e-13, rtol=0)
    torch.testing.assert_close(lstsq(A, b[:, 0]), reference(A, b[:, 0]), atol=1e-13, rtol=0)


@pytest.mark.parametrize("noise", [0, 1e-6, 1])
def test_is_as_accurate_as_a_direct_solver_when_ill_conditioned(noise):
    d, errors = 20, []
    for seed in range(4):
        left, right = (torch.linalg.qr(normal(*shape, seed=seed)).Q for shape in [(5000, d + 1), (d, d)])
        A, x = left[:, :d] * torch.logspace(0, -8, d, dtype=torch.float64) @ right, normal(d)
        b = A @ x + noise * left[:, d]
        errors.append([(lstsq(A, b, seed=seed) - x).norm(), (reference(A, b) - x).norm()])
    ours, direct = np.mean(errors, 0)
    assert ours < 3 * direct


def test_sketch_and_solve_has_the_predicted_residual():
    (n, d), m = (4096, 10), 100
    A, b = normal(n, d), normal(n)
    optimum = (A @ reference(A, b) - b).square().sum()
    ratios = [(A @ lstsq(A, b, "solve", seed, sketch_rows=m) - b).square().sum() / optimum for seed in range(60)]
    assert np.mean(ratios) == pytest.approx(1 + d / (m - d - 1), abs=0.02)
    sketch = SRHT(n, m, seed=3)
    torch.testing.assert_close(lstsq(A, b, "solve", 3, sketch_rows=m), reference(sketch(A), sketch(b)))


@pytest.mark.parametrize("method", METHODS)
def test_a_sketch_that_loses_rank_is_drawn_again(method):
    A, x = torch.eye(1024, 16, dtype=torch.float64), normal(16)
    assert torch.linalg.matrix_rank(SRHT(1024, 17)(A)) < 16
    both = torch.stack([A, normal(1024, 16)])
    torch.testing.assert_close(lstsq(both, both @ x, method, sketch_rows=17), x.expand(2, 16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", METHODS)
def test_dependent_columns_give_the_shortest_solution(method, dtype):
    A = normal(2000, 3) @ normal(3, 6)
    b = A @ normal(6)
    torch.testing.assert_close(lstsq(A.to(dtype), b.to(dtype), method), reference(A, b).to(dtype))
    assert not lstsq(0 * A, b, method).any()
    assert not lstsq(A, 0 * b, method).any()


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_extreme_units(scale):
    A, b = normal(900, 3), normal(900)
    torch.testing.assert_close(lstsq(A, b * scale) / scale, reference(A, b))


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_gives_what_its_problems_give_alone(method, device):
    A, b = normal(3, 700, 4).to(device), normal(3, 700).to(device)
    A[1, :, 0] = A[1, :, 1]
    alone = torch.stack([lstsq(*problem, method) for problem in zip(A, b, strict=True)])
    torch.testing.assert_close(lstsq(A, b, method), alone, atol=1e-13, rtol=0)
    torch.testing.assert_close(lstsq(A, b[2], method)[2], alone[2])
    torch.testing.assert_close(lstsq(A[0], b, method)[0], alone[0])
    assert lstsq(A[:0], b[:0], method).shape == (0, 4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("n", "rank", "d"), [(60, 3, 3), (60, 2, 4), (3, 3, 5)])
def test_gradients(method, n, rank, d):
    inputs = [part.requires_grad_() for part in (normal(n, rank), normal(rank, d, seed=1), normal(2, n, 2))]
    assert torch.autograd.gradcheck(lambda L, R, b: lstsq(L @ R, b, method, sketch_rows=20), inputs, fast_mode=True)


def test_a_generator_draws_afresh():
    A, b, generator = normal(900, 3), normal(900), torch.Generator().manual_seed(0)
    assert torch.equal(lstsq(A, b, "solve"), lstsq(A, b, "solve"))
    assert not torch.equal(lstsq(A, b, "solve", generator=generator), lstsq(A, b, "solve", generator=generator))


def test_an_unfinished_iteration_warns(monkeypatch):
    monkeypatch.setattr(least_squares, "_SPARE_STEPS", -8)
    with pytest.warns(FitWarning, match="raise sketch_rows"):
        lstsq(normal(900, 10), normal(900))


def test_bad_input_is_named():
    A, b = normal(2, 900, 3), normal(2, 900)
    with pytest.raises(ValueError, match=r"b must have the shape \(\.\.\., 900\)"):
        lstsq(A, b[:, :5])
    with pytest.raises(ValueError, match="method must be"):
        lstsq(A, b, "qr")
    with pytest.raises(ValueError, match="sketch_rows must be an integer of at least 3"):
        lstsq(A, b, sketch_rows=2)
    A[1, 7, 2] = math.nan
    with pytest.raises(ValueError, match=r"A\[1, 7, 2\] is nan \(batch item 1\)"):
        lstsq(A, b)


def test_overflow_is_an_error_and_not_a_nan():
    with pytest.raises(ValueError, match="overflow"):
        lstsq(normal(1000, 3) * 1e160, normal(1000) * 1e160)
