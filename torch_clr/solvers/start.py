"""The first iterate, built from a guess at the offsets."""

import torch
from torch import Tensor

from torch_clr.solvers.eigen import eigh
from torch_clr.solvers.newton_system import Iterate, apply
from torch_clr.solvers.problem import Problem


def first_iterate(problem: Problem, warm_start: Tensor | None) -> Iterate:
    """Start from `warm_start` (B, m, d) in the problems that it nearly solves, and from ridge fits in the rest."""
    if warm_start is None:
        return _around(problem, _ridge_fits(problem), least_depth=1.0)[0]
    warm, misfit = _around(problem, warm_start * (problem.share > 0).unsqueeze(2), least_depth=0.01)
    useful = misfit < 1
    if useful.all():
        return warm
    cold = _around(problem, _ridge_fits(problem), least_depth=1.0)[0]
    return Iterate(*(w.where(useful.view(-1, *[1] * (w.ndim - 1)), c) for w, c in zip(warm, cold, strict=True)))


def _ridge_fits(problem: Problem) -> Tensor:
    """Each term's fit if it paid alone for a few times its share of the trace."""
    H, g, lam, _ = problem
    omega = problem.barrier_weights()
    ridge = omega * (3 * lam[:, None] / omega.sum(1, keepdim=True) + 1e-10)
    factor = torch.linalg.cholesky_ex(H + torch.diag_embed(ridge.unsqueeze(2).expand_as(g)))[0]
    half = torch.linalg.solve_triangular(factor, g.unsqueeze(3), upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True).squeeze(3)


def _around(problem: Problem, v: Tensor, least_depth: float) -> tuple[Iterate, Tensor]:
    """An iterate near the offsets v, and how far they are from optimal (B,), as a relative gap.

    At the optimum v determines the rest: with y_i = g_i − H_i v_i, α_i = y_i'v_i = ‖L'y_i‖ and λY² = Σ α_i v_i v_i'.
    The worse these agree, the deeper inside the cones the iterate is put.
    """
    H, g, lam, _ = problem
    d, lam, omega = g.shape[2], lam[:, None], problem.barrier_weights()
    y = g - apply(H, v)
    work = (y * v).sum(2)
    squares, axes = eigh(((work.abs() / lam).unsqueeze(2) * v).mT.bmm(v).nan_to_num_(0, 0, 0))
    # Longest axis first. Triangular updates then keep L's small columns accurate as Y loses rank.
    lengths, axes = squares.flip(1).clamp_(min=0).sqrt_(), axes.flip(2)
    turned = y.bmm(axes).square_()
    cost, total = lam * lengths.sum(1, keepdim=True), work.sum(1, keepdim=True)
    support = turned.bmm(lengths.unsqueeze(2)).sqrt_().sum(1)
    misfit = ((support - total).abs() + (cost - total).abs()) / cost.minimum(total.abs())
    depth = (misfit / 2).clamp(least_depth, 1)
    lengths = lengths + 0.1 * depth * lengths.mean(1, keepdim=True)
    tau = depth * cost / (omega.sum(1, keepdim=True) + d)
    alpha = turned.bmm(lengths.unsqueeze(2)).sqrt_().squeeze(2) + tau * omega
    Z = torch.diag_embed(tau.expand(-1, d))
    return Iterate(axes * lengths.sqrt().unsqueeze(1), Z, alpha, tau * omega / alpha), misfit.squeeze(1)
