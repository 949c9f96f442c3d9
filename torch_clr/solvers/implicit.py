"""Derivatives of the solution, by the implicit function theorem on the optimality conditions."""

from typing import Any

import torch
from torch import Tensor

from torch_clr.solvers.newton import Iterate, NewtonSystem, SchurMethod, divide, respond, sym
from torch_clr.solvers.problem import Problem


class ImplicitSolution(torch.autograd.Function):
    """Attach a solution (v, L, α) to the data (H, g, λ) that it solves.

    The backward pass is one Newton solve, written in differentiable operations on the saved L and α. These are outputs
    of this function too, so differentiating twice comes back here. L is defined only up to a rotation, on which
    nothing depends, and moves as dL = LΔ/2.
    """

    @staticmethod
    def forward(
        ctx: Any, H: Tensor, g: Tensor, lam: Tensor, share: Tensor, offsets: Tensor, point: Iterate, method: SchurMethod
    ) -> tuple[Tensor, Tensor, Tensor]:
        L, alpha = point.L.clone(), point.alpha.clone()
        ctx.save_for_backward(H, g, lam, share, L, alpha, point.Z.clone(), point.alpha * point.s)
        ctx.method = method
        return offsets.clone(), L, alpha

    @staticmethod
    def backward(ctx: Any, v_bar: Tensor, L_bar: Tensor, alpha_bar: Tensor) -> tuple[Tensor | None, ...]:
        *data, L, alpha, Z, products = ctx.saved_tensors
        response = respond(Problem(*data), L, alpha)
        p, a = response.p, alpha[..., None]
        # Z equals G at the solution and moves with it, but only the iterate's own Z is sure to be definite.
        system = NewtonSystem(response, alpha, products / alpha, Z + (response.G - response.G.detach()), ctx.method)
        direct = divide(response.R, v_bar @ L)
        U, beta = system.solve(L.mT @ L_bar / 2 + (a * direct).mT @ p, (direct * p).sum(2) - alpha_bar)
        g_bar = (direct + 2 * divide(response.R, a * (p @ U) - beta[..., None] * p)) @ L.mT
        H_bar = -sym(g_bar[..., None] * (p @ L.mT)[..., None, :])
        return H_bar, g_bar, -(L @ U * L).sum((1, 2)), None, None, None, None
