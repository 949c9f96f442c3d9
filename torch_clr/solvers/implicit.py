"""Derivatives of the solution, by the implicit function theorem on the optimality conditions."""

from typing import Any

import torch
from torch import Tensor

from torch_clr.solvers.newton import Iterate, NewtonSystem, SchurMethod, divide, respond, sym
from torch_clr.solvers.problem import Problem

REFINEMENTS = 2


class ImplicitSolution(torch.autograd.Function):
    """Attach the solution (v, Y, L, α) to the data (H, g, λ), along the path on which G and each α_i s_i stay fixed.

    The backward pass is one Newton system, built by differentiable operations from the saved L and α. These are
    outputs too, so a second derivative comes back here.

    Y fixes L only up to a rotation. L is kept with its longest columns first, and moves as dL = L·lower(Δ): any other
    choice mixes long columns into short ones, which ruins second derivatives where Y has low rank.
    """

    @staticmethod
    def forward(
        ctx: Any, H: Tensor, g: Tensor, lam: Tensor, share: Tensor, offsets: Tensor, point: Iterate, method: SchurMethod
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        turn = torch.linalg.eigh((point.L.mT @ point.L).nan_to_num(0, 0, 0))[1].flip(2)
        L, alpha = point.L @ turn, point.alpha.clone()
        # Z is τI but for a small error. Its entry on the shortest axis is the one that rounding spares.
        tau = turn[..., -1:].mT @ point.Z @ turn[..., -1:]
        ctx.save_for_backward(H, g, lam, share, L, alpha, tau, point.alpha * point.s)
        ctx.method = method
        return offsets.clone(), point.L @ point.L.mT, L, alpha

    @staticmethod
    def backward(ctx: Any, v_bar: Tensor, Y_bar: Tensor, L_bar: Tensor, alpha_bar: Tensor) -> tuple[Tensor | None, ...]:
        *data, L, alpha, tau, products = ctx.saved_tensors
        response = respond(Problem(*data), L, alpha)
        p, a = response.p, alpha[..., None]
        Z = tau * torch.eye(L.shape[1], dtype=L.dtype, device=L.device)
        system = NewtonSystem(response, alpha, products / alpha, Z, ctx.method)
        direct = divide(response.R, v_bar @ L)
        delta_bar = L.mT @ Y_bar @ L + _lower(L.mT @ L_bar) + (a * direct).mT @ p
        U, beta = _solve_adjoint(system, Z, response.G.detach(), delta_bar, (direct * p).sum(2) - alpha_bar)
        g_bar = (direct + 2 * divide(response.R, a * (p @ U) - beta[..., None] * p)) @ L.mT
        H_bar = -sym(g_bar[..., None] * (p @ L.mT)[..., None, :])
        return H_bar, g_bar, -(L @ U * L).sum((1, 2)), None, None, None, None


def _solve_adjoint(system: NewtonSystem, Z: Tensor, G: Tensor, rhs_Y: Tensor, rhs_alpha: Tensor) -> tuple[Tensor, ...]:
    """Solve with the exact Jacobian, which has 2·lower(GU) where the Newton system has ZU.

    The two agree on the central path. Near it, each refinement multiplies the error by the distance from the path.
    """
    near = torch.linalg.matrix_norm(G - Z, keepdim=True) < Z[:, :1, :1] / 2
    U, beta = system.solve(rhs_Y, rhs_alpha)
    for _ in range(REFINEMENTS):
        U, beta = system.solve(rhs_Y + near * (Z @ U - 2 * _lower(G @ U)), rhs_alpha)
    return U, beta


def _lower(matrix: Tensor) -> Tensor:
    """The lower triangle, with half the diagonal."""
    return (matrix.tril() + matrix.tril(-1)) / 2
