"""Least squares to full accuracy, given a preconditioner, with its implicit gradient."""

import warnings
from typing import Any

import torch
from torch import Tensor

from torch_clr.support.notices import FitWarning

# One round cannot gain more than about half the digits on an ill-conditioned matrix, so two are run.
_ROUNDS = 2
_TOLERANCE = 1e-8
_SPARE_STEPS = 100
_SUM_BLOCK = 64


class PreconditionedSolve(torch.autograd.Function):
    """x = A⁺b, from `start`. `scaled` is a matrix P for which AP is well conditioned, and `basis` spans A's rows."""

    @staticmethod
    def forward(ctx: Any, A: Tensor, b: Tensor, scaled: Tensor, basis: Tensor, start: Tensor) -> Tensor:
        x = start
        for _ in range(_ROUNDS):
            x = x + _solve_normal(A, scaled, _transposed_product(A, b - A @ x))
        ctx.save_for_backward(A, b, scaled, basis, x)
        return x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None, None, None]:
        A, b, scaled, basis, x = ctx.saved_tensors
        adjoint = _solve_normal(A, scaled, grad)
        adjoint = adjoint + _solve_normal(A, scaled, grad - A.mT @ (A @ adjoint))
        grad_b, grad_A = A @ adjoint, None
        if ctx.needs_input_grad[0]:
            grad_A = (b - A @ x) @ adjoint.mT - grad_b @ x.mT
            if basis.shape[-1] < A.shape[-1] or not basis.any(-2).all():
                # Short of full rank, a change of A also turns the subspace in which the shortest solution lies.
                grad_A = grad_A + A @ _solve_normal(A, scaled, x) @ (grad - basis @ (basis.mT @ grad)).mT
        return grad_A, grad_b, None, None, None


def _solve_normal(A: Tensor, P: Tensor, target: Tensor) -> Tensor:
    """(A'A)⁺ target, by conjugate gradients on P'A'AP, which are the iterates of LSQR. Each column stops by itself."""
    residual = P.mT @ target
    scale = residual.abs().amax(-2, keepdim=True).clamp(min=torch.finfo(A.dtype).tiny)
    residual = direction = residual / scale
    y = torch.zeros_like(residual)
    size = _dot(residual, residual)
    goal = _TOLERANCE**2 * size
    for _ in range(_SPARE_STEPS + A.shape[-1]):
        running = size > goal
        if not running.any():
            break
        image = A @ (P @ direction)
        step = torch.where(running, size / _dot(image, image), 0)
        y = y + step * direction
        residual = residual - step * (P.mT @ (A.mT @ image))
        size, previous = _dot(residual, residual), size
        direction = residual + torch.where(running, size / previous, 0) * direction
    else:
        message = "least squares stopped short of full accuracy; raise sketch_rows or rcond"
        warnings.warn(message, FitWarning, stacklevel=2)
    return P @ (y * scale)


def _transposed_product(A: Tensor, residual: Tensor) -> Tensor:
    """A' residual, summed by blocks. The rounding of one long sum would reach x times the condition number squared."""
    block = max(_SUM_BLOCK, residual.shape[-1])
    whole = A.shape[-2] // block * block
    left, right = (part[..., :whole, :].unflatten(-2, (whole // block, block)) for part in (residual, A))
    return (left.mT @ right).sum(-3).mT + A[..., whole:, :].mT @ residual[..., whole:, :]


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-2, keepdim=True)
