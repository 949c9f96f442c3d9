"""Mehrotra's predictor and corrector on the central path of `newton.py`."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_clr.solvers.newton import NewtonSystem, Response, SchurMethod, apply, respond, sym
from torch_clr.solvers.problem import Problem

Batch = TypeVar("Batch", "Iterate", Problem, Response)


class Iterate(NamedTuple):
    """L and Z (B, d, d); α, s and the barrier's weights ω (B, m)."""

    L: Tensor
    Z: Tensor
    alpha: Tensor
    s: Tensor
    omega: Tensor


class Progress(NamedTuple):
    """Per problem (B, 1): the duality gap, the infeasibility and the gap to stop at, each per unit of barrier."""

    gap: Tensor
    residual: Tensor
    goal: Tensor
    order: Tensor
    norm2: Tensor
    centred: Tensor


def iterate(
    problem: Problem, guess: Tensor | None, method: SchurMethod, tolerance: float, max_steps: int
) -> tuple[Iterate, Tensor, Tensor]:
    """Return each problem's last iterate, its offsets v (B, m, d), and whether it converged (B,)."""
    point = _start(problem, guess)
    final = Iterate(*(tensor.clone() for tensor in point))
    offsets = torch.zeros_like(problem.g)
    converged = torch.zeros_like(problem.lam, dtype=torch.bool)
    places = torch.arange(len(converged), device=converged.device)
    for step in range(max_steps + 1):
        response = respond(problem, point.L, point.alpha)
        progress = _measure(problem, point, response, tolerance)
        error = (progress.gap + progress.residual).view(-1)
        sound = response.definite & error.isfinite()
        going = sound & ~progress.centred & (step < max_steps)
        if not going.all():
            p = response.p / progress.norm2.clamp(min=1).sqrt().unsqueeze(2)
            for store, tensor in zip((*final, offsets), (*point, p @ point.L.mT), strict=True):
                store[places] = tensor
            converged[places] = sound & (error < 100 * progress.goal.view(-1))
            keep = going.nonzero().view(-1)
            if not len(keep):
                break
            places = places[keep]
            problem, point, response = _take(problem, keep), _take(point, keep), _take(response, keep)
            progress = Progress(*(t[keep] for t in progress))
        point = _advance(point, response, progress, method)
    return final, offsets, converged


def _take(batch: Batch, keep: Tensor) -> Batch:
    return type(batch)(*(tensor.index_select(0, keep) for tensor in batch))


def _start(problem: Problem, guess: Tensor | None) -> Iterate:
    H, g, lam, share = problem
    d = g.shape[2]
    eye = torch.eye(d, dtype=g.dtype, device=g.device)
    omega = (10.0 * share).clamp(1e-12, 1)
    total = omega.sum(1)
    L = eye.expand(len(g), d, d).clone()
    alpha = g.norm(dim=-1) + ((lam + 1e-2) / total)[:, None] * omega
    Z = eye * (alpha.sum(1) / total)[:, None, None]
    return Iterate(L, Z, alpha, torch.ones_like(alpha), omega)


def _measure(problem: Problem, point: Iterate, response: Response, tolerance: float) -> Progress:
    L, Z, alpha, s, omega = point
    p = response.p
    d = p.shape[2]
    norm2 = p.square().sum(2)
    order = omega.sum(1, keepdim=True) + d
    products = alpha * s
    gap = (products.sum(1, keepdim=True) + Z.diagonal(0, 1, 2).sum(1, keepdim=True)) / order
    violation = (norm2 + s - 1).abs_().mul_(alpha)
    residual = (violation.sum(1) + torch.linalg.matrix_norm(response.G - Z)).unsqueeze(1) / order
    value = (torch.bmm(problem.g, L) * p).sum(2)
    goal = torch.add(alpha, value, alpha=0.001).sum(1, keepdim=True) * tolerance / order
    eye = torch.eye(d, dtype=p.dtype, device=p.device)
    off = torch.cat([products / omega - goal, (Z - goal.unsqueeze(2) * eye).flatten(1)], 1).abs_().amax(1, keepdim=True)
    centred = (off < 0.01 * goal) & ((violation / omega).amax(1, keepdim=True) < 10 * goal) & (residual < 0.1 * goal)
    return Progress(gap, residual, goal, order, norm2, centred.view(-1))


def _advance(point: Iterate, response: Response, progress: Progress, method: SchurMethod) -> Iterate:
    L, Z, alpha, s, omega = point
    gap, residual, goal, order, norm2, _ = progress
    eye = torch.eye(L.shape[2], dtype=L.dtype, device=L.device)
    system = NewtonSystem(response, alpha, s, Z, method)
    excess = torch.where(norm2 > 1, 2 * norm2 * (norm2.sqrt() - 1), norm2 - 1)

    delta, d_alpha = system.solve(-response.G, excess)
    dZ = -Z - sym(torch.bmm(delta, Z))
    ds = -s - s * d_alpha / alpha
    t = _longest(delta, dZ, Z, d_alpha / alpha, ds / s).clamp(max=1)
    predicted = ((alpha + t * d_alpha) * (s + t * ds)).sum(1, keepdim=True)
    predicted += ((eye + t[..., None] * delta) * (Z + t[..., None] * dZ)).sum((1, 2))[:, None]
    tau = torch.maximum((predicted / order / gap).clamp(0, 1) ** 3 * gap, 0.1 * residual.minimum(10 * gap))
    t, tau = t * (tau > goal), tau.maximum(goal)
    target_Y = tau[..., None] * eye - t[..., None] * sym(torch.bmm(delta, dZ))
    target_s = (tau * omega - t * d_alpha * ds) / alpha
    delta, d_alpha = system.solve(target_Y - response.G, excess + target_s)
    dZ = target_Y - Z - sym(torch.bmm(delta, Z))
    ds = target_s - s - s * d_alpha / alpha
    t = (0.9 * _longest(delta, dZ, Z, d_alpha / alpha, ds / s)).clamp(max=1)
    C = torch.linalg.cholesky_ex(eye + t[..., None] * delta)[0]
    return Iterate(L @ C, C.mT @ (Z + t[..., None] * dZ) @ C, alpha + t * d_alpha, s + t * ds, omega)


def _longest(delta: Tensor, dZ: Tensor, Z: Tensor, *rates: Tensor) -> Tensor:
    root = torch.linalg.cholesky_ex(Z)[0]
    half = torch.linalg.solve_triangular(root, dZ, upper=False)
    both = torch.stack([delta, torch.linalg.solve_triangular(root, half.mT, upper=False)], 1)
    worst = torch.cat([torch.linalg.eigvalsh(both.nan_to_num_(0, 0, 0))[..., 0], *rates], 1).amin(1, keepdim=True)
    return -1 / worst.clamp(max=-1e-16)
