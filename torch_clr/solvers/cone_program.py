"""One problem through cvxpylayers. This is the only file that imports cvxpy."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import cvxpy as cp
import numpy as np
import torch
from cvxpylayers.torch import CvxpyLayer
from diffcp import SolverError
from torch import Tensor
from torch.nn.functional import pad

# The layer takes a Cholesky factor of each H, which has no stable derivative unless H is definite.
RIDGE = 1e-10


def solve(H: Tensor, g: Tensor, lam: Tensor, tolerance: float, max_steps: int) -> tuple[Tensor, Tensor, bool]:
    """Solve a scaled problem, H (m, d, d), g (m, d) and λ (): returns v, Y and whether they are optimal."""
    m, d = g.shape
    extra = _padded_size(m) - m
    eye = torch.eye(d, dtype=H.dtype)
    # Spare terms have H = I and g = 0, so they sit at the centre and leave the solution unique.
    H, g = torch.cat([H + RIDGE * eye, eye.expand(extra, d, d)]), pad(g, (0, 0, 0, extra))
    factors, info = torch.linalg.cholesky_ex(H, upper=True)
    failed = g.new_zeros(m, d), g.new_zeros(d, d), False
    if info.any():
        return failed
    data = factors.flatten(0, 1), g, lam
    settings = {"solve_method": "SCS", "eps": tolerance, "max_iters": max_steps}
    try:
        v, Y, duals = _QuietLayer.apply(*data, settings, any(tensor.requires_grad for tensor in data))
    except SolverError:
        return failed
    with torch.no_grad():
        converged = bool(_optimality_error(H, g, lam, v, Y, duals) < 100 * tolerance)
    return (v[:m], Y, True) if converged else (v[:m].detach(), Y.detach(), False)


class _QuietLayer(torch.autograd.Function):
    """The layer without its warnings in either pass, and with a backward pass that is linear at any scale."""

    @staticmethod
    def forward(
        ctx: Any, factors: Tensor, g: Tensor, lam: Tensor, settings: dict[str, Any], differentiate: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.inputs = [tensor.detach().requires_grad_(differentiate) for tensor in (factors, g, lam)]
        # SCS with LSMR is the one pairing whose gradients are right: Clarabel's are wrong, and LSQR's are rough.
        settings = settings | {"mode": "lsmr"} if differentiate else settings
        with _quietly(), torch.set_grad_enabled(differentiate):
            v, Y, *duals = _layer(*g.shape)(*ctx.inputs, solver_args=settings)
        ctx.outputs = v, Y
        return v.detach(), Y.detach(), torch.stack(duals)

    @staticmethod
    def backward(ctx: Any, v_bar: Tensor, Y_bar: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError('cvxpylayers has no second derivatives: use solver="native" with create_graph=True')
        # diffcp takes an upstream gradient under 1e-8 for zero.
        size = torch.maximum(v_bar.abs().max(), Y_bar.abs().max()).clamp(min=torch.finfo(v_bar.dtype).tiny)
        with _quietly():
            gradients = torch.autograd.grad(ctx.outputs, ctx.inputs, (v_bar / size, Y_bar / size), retain_graph=True)
        return *(gradient * size for gradient in gradients), None, None


@contextmanager
def _quietly() -> Iterator[None]:
    """The libraries warn of their own deprecations, and of inaccuracy, which is measured here instead."""
    with warnings.catch_warnings(action="ignore"), torch.device("cpu"):
        yield


def _padded_size(terms: int) -> int:
    """Round up to three significant bits: at most a quarter more terms, and few enough sizes for the cache to hit."""
    step = 1 << max(0, terms.bit_length() - 3)
    return -(-terms // step) * step


@lru_cache(maxsize=32)
def _layer(m: int, d: int) -> Any:
    """Compile once for each shape. The cache is here because a module that held a layer could not be copied."""
    factors, pulls, penalty = cp.Parameter((m * d, d)), cp.Parameter((m, d)), cp.Parameter(nonneg=True)
    V, Y = cp.Variable((m, d)), cp.Variable((d, d), symmetric=True)
    # One expression for all the terms compiles ten times faster than a parameter for each.
    residual = cp.sum(cp.multiply(factors, V[np.repeat(np.arange(m), d)]), axis=1)
    objective = cp.sum_squares(residual) - 2 * cp.sum(cp.multiply(pulls, V)) + penalty * cp.trace(Y)
    blocks = [cp.bmat([[Y, V[i : i + 1].T], [V[i : i + 1], np.ones((1, 1))]]) >> 0 for i in range(m)]
    outputs = [V, Y, *(block.dual_variables[0] for block in blocks)]
    with torch.inference_mode(False):
        problem = cp.Problem(cp.Minimize(objective), blocks)
        return CvxpyLayer(problem, [factors, pulls, penalty], outputs, solver=cp.DIFFCP)


def _optimality_error(H: Tensor, g: Tensor, lam: Tensor, v: Tensor, Y: Tensor, duals: Tensor) -> Tensor:
    """The largest relative violation of the KKT conditions. The layer reports no status, and its duals are PSD."""
    if not (v.sum() + Y.sum() + duals.sum()).isfinite():
        return Y.new_tensor(torch.inf)
    Hv = (H @ v[..., None])[..., 0]
    outside = -torch.linalg.eigvalsh(Y - v[:, :, None] * v[:, None]).min()
    gap = 2 * ((Hv - g) * v).sum() + lam * Y.trace() + duals[:, -1, -1].sum()
    errors = torch.stack(
        [
            outside / (1 + Y.trace()),
            (Hv - g - duals[:, -1, :-1]).abs().max(),
            (duals[:, :-1, :-1].sum(0) - lam * torch.eye(len(Y))).abs().max() / (1 + lam),
            gap.abs(),
        ]
    )
    return errors.max() / (1 + (g * v).sum().abs())
