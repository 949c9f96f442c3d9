"""The optimality conditions of the SDP, and their Newton system.

Write Y = LL', and give each constraint v_i' Y⁻¹ v_i ≤ 1 a multiplier α_i. Then v_i = L p_i, where p_i = K_i⁻¹ L'g_i and
K_i = L'H_i L + α_i I. Everything here is in the frame where Y = I, so a step is dY = LΔL'. The central path is

    ‖p_i‖² + s_i = 1,    α_i s_i = τ ω_i,    G := λL'L − Σ α_i p_i p_i' = Z = τI.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_clr.solvers.problem import Problem

# Takes N (B, m, d, d), p (B, m, d) and Z (B, d, d), and gives the inverse of Δ ↦ sym(ZΔ + Σ N_i Δ p_i p_i').
SchurMethod = Callable[[Tensor, Tensor, Tensor], Callable[[Tensor], Tensor]]


def sym(matrix: Tensor) -> Tensor:
    return (matrix + matrix.mT) * 0.5


def apply(matrices: Tensor, vectors: Tensor) -> Tensor:
    """(..., d, d) times (..., d)."""
    return (vectors.unsqueeze(-2) @ matrices.mT).squeeze(-2)


class Response(NamedTuple):
    """The terms' closed-form answer to L and α: L'HL, a root R of K⁻¹ = R'R, p, G, and whether every K is definite."""

    H: Tensor
    R: Tensor
    p: Tensor
    G: Tensor
    definite: Tensor

    def divide(self, vectors: Tensor) -> Tensor:
        """K⁻¹ times (B, m, d). Two products with R lose half as many digits as one with K⁻¹."""
        return apply(self.R.mT, apply(self.R, vectors))


def respond(problem: Problem, L: Tensor, alpha: Tensor) -> Response:
    B, m, d = problem.g.shape
    HL = torch.bmm(problem.H.reshape(B, m * d, d), L).view(B, m, d, d)
    H = torch.bmm(HL.mT.reshape(B, m * d, d), L).view(B, m, d, d)
    eye = torch.eye(d, dtype=L.dtype, device=L.device)
    factor, info = torch.linalg.cholesky_ex(torch.addcmul(H, alpha.view(B, m, 1, 1), eye))
    R = torch.linalg.solve_triangular(factor, eye, upper=False)
    p = apply(R.mT, apply(R, torch.bmm(problem.g, L)))
    G = torch.baddbmm(torch.bmm(L.mT, L) * problem.lam.view(B, 1, 1), p.mT, alpha.unsqueeze(2) * p, alpha=-1)
    return Response(H, R, p, G, ~info.any(1))


class NewtonSystem:
    """The linearised conditions, with dα eliminated. With q = K⁻¹p, r = 2αq − p and D = 2p'q + s/α they are

    sym(ZΔ + Σ 2α_i K_i⁻¹L'H_i L Δ p_i p_i' + Σ dα_i r_i p_i') = rhs_Y,    D_i dα_i − r_i'Δp_i = rhs_α_i.
    """

    def __init__(self, response: Response, alpha: Tensor, s: Tensor, Z: Tensor, method: SchurMethod) -> None:
        H, R, p = response[:3]
        q = response.divide(p)
        twice_alpha = 2 * alpha.unsqueeze(2)
        r = twice_alpha * q - p
        self.p = p
        self.D = torch.add(s / alpha, (p * q).sum(2), alpha=2)
        self.r_over_D = r / self.D.unsqueeze(2)
        # I − αK⁻¹ is the same matrix and cheaper, but it cancels to noise where Y is nearly singular.
        N = (R.mT @ (R @ H)).mul_(twice_alpha.unsqueeze(3)).addcmul_(r.unsqueeze(3), self.r_over_D.unsqueeze(2))
        self.solve_schur = method(N, p, Z)

    def solve(self, rhs_Y: Tensor, rhs_alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Δ (B, d, d) and dα (B, m). Only the symmetric part of `rhs_Y` counts."""
        delta = self.solve_schur(torch.baddbmm(rhs_Y, self.p.mT, self.r_over_D * rhs_alpha.unsqueeze(2), alpha=-1))
        return delta, torch.addcdiv((torch.bmm(self.p, delta) * self.r_over_D).sum(2), rhs_alpha, self.D)
