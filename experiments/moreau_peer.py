"""Program (1) as a bare cvxpylayers layer on Moreau, in the fastest form that we found for it."""

from collections.abc import Callable
from typing import Any

import cvxpy as cp
import numpy as np
import torch
from cvxpylayers.torch import CvxpyLayer
from torch import Tensor

import torch_clr as clr

Problem = tuple[Tensor, Tensor, Tensor]
Solve = Callable[[Tensor, Tensor, Tensor], Tensor]


def in_best_units(losses: clr.TermLosses, penalty: float) -> Problem:
    """H (1, m, d, d), g (1, m, d) and λ (1,), scaled so that tr Y is 2 and λ is near a quarter.

    Moreau's gradients are most accurate there. It gets these units free, although they take the solution to find.
    """
    sums = losses.sums()[None]
    H, g, lam = sums[..., 1:, 1:], -sums[..., 1:, 0], sums.new_full((1,), penalty)
    length = (clr.solvers.StructuredSolver()(H, g, lam).ellipsoid[0].trace() / 2).sqrt()
    stiffness = H.diagonal(0, 2, 3).mean(2).max()
    gain = (0.25 * stiffness / penalty).clamp(0.05, 3) / stiffness
    return H * gain, g * gain / length, lam * gain


def moreau_layer(terms: int, dim: int, tolerance: float | None = None, **settings: Any) -> Solve:
    """A function from a batch of H, g and λ to the offsets. `settings` are those of `moreau.IPMSettings`."""
    hessians = [cp.Parameter((dim, dim), PSD=True) for _ in range(terms)]
    pulls, penalty = cp.Parameter((terms, dim)), cp.Parameter(nonneg=True)
    V, Y = cp.Variable((terms, dim)), cp.Variable((dim, dim), symmetric=True)
    fit = cp.sum([cp.quad_form(V[i], hessian) for i, hessian in enumerate(hessians)]) - 2 * cp.sum(
        cp.multiply(pulls, V)
    )
    top = cp.concatenate([cp.broadcast_to(Y, (terms, dim, dim)), cp.reshape(V, (terms, dim, 1), order="C")], axis=2)
    bottom = cp.concatenate([cp.reshape(V, (terms, 1, dim), order="C"), np.ones((terms, 1, 1))], axis=2)
    problem = cp.Problem(cp.Minimize(fit + penalty * cp.trace(Y)), [cp.concatenate([top, bottom], axis=1) >> 0])
    if tolerance is not None:
        settings |= dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), tolerance)
    options = {"solver": cp.MOREAU, "canon_backend": "COO", "solver_args": {"ipm_settings": settings}}
    layer = CvxpyLayer(problem, [*hessians, pulls, penalty], [V], **options)
    return lambda H, g, lam: layer(*torch.unbind((H + H.mT) / 2, 1), g, lam)[0]
