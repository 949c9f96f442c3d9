"""Solve the Newton system by conjugate gradients, in O(m d²) memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_clr.solvers.newton import apply, sym

MAX_ITERATIONS = 2000


class MatrixFreeSchur:
    """A `SchurMethod` that stops at a relative residual of `tolerance`."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance

    def __call__(self, N: Tensor, p: Tensor, Z: Tensor) -> Callable[[Tensor], Tensor]:
        precondition = _preconditioner(N.detach(), p.detach(), Z.detach())
        return lambda rhs: _ConjugateGradients.apply(N, p, Z, sym(rhs), precondition, self.tolerance)


def _preconditioner(N: Tensor, p: Tensor, Z: Tensor) -> Callable[[Tensor], Tensor]:
    """The operator's diagonal in a basis that parts Y's range from its null space, which differ by a factor τ."""
    moment = (p * N.diagonal(0, 2, 3).sum(2, keepdim=True)).mT @ p
    Q = torch.linalg.eigh(moment.nan_to_num(0, 0, 0))[1]
    diagonals = ((N.flatten(1, 2) @ Q).view_as(N) * Q[:, None]).sum(2)
    scale = sym(diagonals.mT @ (p @ Q).square() + (Z @ Q * Q).sum(1)[:, None])
    return lambda residual: sym(Q @ (Q.mT @ residual @ Q / scale) @ Q.mT)


class _ConjugateGradients(torch.autograd.Function):
    """Δ such that sym(ZΔ + Σ N_i Δ p_i p_i') = rhs. Its derivative is one more solve, not a tape of the iterations."""

    @staticmethod
    def forward(
        ctx: Any, N: Tensor, p: Tensor, Z: Tensor, rhs: Tensor, precondition: Callable[..., Tensor], tolerance: float
    ) -> Tensor:
        delta, residual = torch.zeros_like(rhs), rhs
        direction = precondition(residual)
        energy = _inner(residual, direction)
        goal = tolerance**2 * energy
        for _ in range(MAX_ITERATIONS):
            going = energy > goal
            if not going.any():
                break
            image = sym(Z @ direction + apply(N, p @ direction).mT @ p)
            step = torch.where(going, energy / _inner(direction, image), 0)
            delta, residual = delta + step * direction, residual - step * image
            smoothed = precondition(residual)
            previous, energy = energy, _inner(residual, smoothed)
            direction = smoothed + torch.where(going, energy / previous, 0) * direction
        ctx.save_for_backward(N, p, Z, delta)
        ctx.settings = precondition, tolerance
        return delta

    @staticmethod
    def backward(ctx: Any, delta_bar: Tensor) -> tuple[Tensor | None, ...]:
        N, p, Z, delta = ctx.saved_tensors
        U = _ConjugateGradients.apply(N, p, Z, sym(delta_bar), *ctx.settings)
        Up, delta_p = p @ U, p @ delta
        p_bar = apply(N, delta_p) @ U + apply(N.mT, Up) @ delta
        return -Up[..., None] * delta_p[..., None, :], -p_bar, -U @ delta, U, None, None


def _inner(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2), keepdim=True)
