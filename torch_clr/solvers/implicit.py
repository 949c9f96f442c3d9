"""Derivatives of the solution, by the implicit function theorem on the optimality conditions."""

from typing import Any

import torch
from torch import Tensor

from torch_clr.solvers.newton_system import Iterate, NewtonSystem, SchurMethod, apply, divide, respond, sym
from torch_clr.solvers.problem import Problem, eigh
from torch_clr.support.transforming import untracked_batch

REFINEMENTS = 2
# In scaled units, a smaller λ is near the rounding of H, and may leave the Newton system indefinite at a solution.
_SAFE_PENALTY = 1e-12


def attached(problem: Problem, offsets: Tensor, point: Iterate, method: SchurMethod) -> tuple[Tensor, Tensor]:
    """Return the solved `offsets` v and the ellipsoid Y of `point`, made differentiable in the `problem`'s data."""
    L, tau = untracked_batch(_longest_first, point.L, point.Z)
    solution = offsets, point.L @ point.L.mT, L, point.alpha
    return _ImplicitSolution.apply(*problem, *solution, tau, point.alpha * point.s, method)[:2]


def has_derivatives(problem: Problem, point: Iterate, method: SchurMethod) -> Tensor:
    """Return the (B,) mask of the problems whose linear system for derivatives can be solved at the solution `point`.

    A problem is taken to pass unless its trace penalty is tiny, and only then is the solve tried.
    """
    safe = problem.lam > _SAFE_PENALTY
    if safe.all():
        return safe
    L, tau = _longest_first(point.L, point.Z)
    at = _Linearised(method, *problem, L, point.alpha, tau, point.alpha * point.s)
    delta, _ = at.system.solve(at.Z, point.alpha)
    return safe | (at.definite & delta.isfinite().flatten(1).all(1))


def _longest_first(L: Tensor, Z: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ellipsoid's factor `L`, rotated so that its longest columns come first, and the barrier parameter τ.

    The rotation leaves the ellipsoid LL' unchanged. τ (B, 1, 1) is read from the dual matrix `Z`, which is near τI.
    """
    turn = eigh((L.mT @ L).nan_to_num(0, 0, 0))[1].flip(2)
    # Z is τI but for a small error. Its entry on the shortest axis is the one that rounding spares.
    return L @ turn, turn[..., -1:].mT @ Z @ turn[..., -1:]


class _ImplicitSolution(torch.autograd.Function):
    """An autograd function that returns a solved SDP's solution unchanged, with derivatives in the SDP's data.

    The solution is (v, Y, L, α) and the data are (H, g, λ), in the symbols of `newton_system.py`. The derivatives
    follow the path on which G and each product α_i s_i stay fixed.

    Either mode is one Newton system, built by differentiable operations from the saved L and α. These are outputs too,
    so a second derivative comes back here. `jvp` is the transpose of `backward`, line by line.

    Y fixes L only up to a rotation. L is kept with its longest columns first, and moves as dL = L·lower(Δ): any other
    choice mixes long columns into short ones, which ruins second derivatives where Y has low rank.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return tuple(part.clone() for part in inputs[4:8])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *path, ctx.method = inputs[8:]
        ctx.save_for_backward(*inputs[:4], *output[2:], *path)
        ctx.save_for_forward(*inputs[:4], *output[2:], *path)

    @staticmethod
    def backward(ctx: Any, v_bar: Tensor, Y_bar: Tensor, L_bar: Tensor, alpha_bar: Tensor) -> tuple[Tensor | None, ...]:
        at = _Linearised(ctx.method, *ctx.saved_tensors)
        L, R, p, a = at.L, at.R, at.p, at.alpha[..., None]
        direct = divide(R, v_bar @ L)
        delta_bar = L.mT @ Y_bar @ L + _lower(L.mT @ L_bar) + (a * direct).mT @ p
        U, beta = at.solve(delta_bar, (direct * p).sum(2) - alpha_bar, adjoint=True)
        g_bar = (direct + 2 * divide(R, a * (p @ U) - beta[..., None] * p)) @ L.mT
        H_bar = -sym(g_bar[..., None] * (p @ L.mT)[..., None, :])
        return H_bar, g_bar, -(L @ U * L).sum((1, 2)), *[None] * 8

    @staticmethod
    def jvp(ctx: Any, dH: Tensor, dg: Tensor, d_lam: Tensor, *_: Any) -> tuple[Tensor, ...]:
        _RefuseOuterTangent.apply(ctx.saved_tensors[4], dH, dg, d_lam)
        at = _Linearised(ctx.method, *ctx.saved_tensors)
        L, R, p, a = at.L, at.R, at.p, at.alpha[..., None]
        direct = divide(R, (dg - apply(sym(dH), p @ L.mT)) @ L)
        rhs_Y = 2 * (a * direct).mT @ p - d_lam[:, None, None] * (L.mT @ L)
        delta, d_alpha = at.solve(rhs_Y, 2 * (direct * p).sum(2), adjoint=False)
        dv = (direct + divide(R, a * (p @ delta) - d_alpha[..., None] * p)) @ L.mT
        return dv, L @ delta @ L.mT, L @ _lower(delta), d_alpha


class _Linearised:
    """The Newton system of the SDP's optimality conditions at a solution, from which derivatives are solved."""

    def __init__(self, method: SchurMethod, *saved: Tensor) -> None:
        *data, self.L, self.alpha, tau, products = saved
        response = respond(Problem(*data), self.L, self.alpha)
        self.R, self.p, self.G, self.definite = response.R, response.p, response.G.detach(), response.definite
        self.Z = tau * torch.eye(self.L.shape[1], dtype=tau.dtype, device=tau.device)
        self.system = NewtonSystem(response, self.alpha, products / self.alpha, self.Z, method)

    def solve(self, rhs_Y: Tensor, rhs_alpha: Tensor, adjoint: bool) -> tuple[Tensor, Tensor]:
        """Solve the linearised conditions, or with `adjoint` their transpose, for the two right-hand sides.

        Returns Δ (B, d, d), the relative step of the ellipsoid, and dα (B, m), the step of the terms' multipliers. The
        exact Jacobian has 2G·lower(Δ) where the Newton system has ZΔ (see `newton_system.py`). The two agree on the
        central path. Near it, each refinement multiplies the error by the distance from the path.
        """
        G, Z = self.G, self.Z
        near = torch.linalg.matrix_norm(G - Z, keepdim=True) < Z[:, :1, :1] / 2
        delta, d_alpha = self.system.solve(rhs_Y, rhs_alpha)
        for _ in range(REFINEMENTS):
            exact = _lower(G @ delta) if adjoint else G @ _lower(delta)
            delta, d_alpha = self.system.solve(rhs_Y + near * (Z @ delta - 2 * exact), rhs_alpha)
        return delta, d_alpha


class _RefuseOuterTangent(torch.autograd.Function):
    """Raises if forward mode is applied twice.

    PyTorch doesn't differentiate a `jvp` rule in forward mode, and would take the missing derivative for zero.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(*tensors: Tensor) -> Tensor:
        return tensors[0].new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """Save nothing, since the output is never used."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        raise NotImplementedError(
            "forward mode can't be applied twice to the SDP: use torch.func.hessian, or jacrev for one of the two"
        )


def _lower(matrix: Tensor) -> Tensor:
    """Return the lower triangle, with half the diagonal."""
    return (matrix.tril() + matrix.tril(-1)) / 2
