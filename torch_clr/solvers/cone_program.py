"""A batch of problems through cvxpylayers and its solver Moreau. This is the only file that imports them or cvxpy."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import cvxpy as cp
import moreau
import numpy as np
import torch
from cvxpylayers.torch import CvxpyLayer
from torch import Tensor

# Advice on speed, from Moreau and from CVXPY, that no caller of ours can act on.
_ADVICE = "Batch size has changed|backward_with_mode: batch size|Objective contains too many subexpressions"
# A compiled layer keeps the state of its last solve, and threads share the cache of layers.
_lock = threading.RLock()


def device_for(tensor: Tensor) -> torch.device:
    """Return the device on which Moreau solves: the tensor's GPU if the CUDA build is installed, else the CPU."""
    return tensor.device if tensor.is_cuda and moreau.device_available("cuda") else torch.device("cpu")


def solve(H: Tensor, g: Tensor, lam: Tensor, tolerance: float, max_steps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Solve B programs: minimise Σ (v_i'H_i v_i − 2 g_i'v_i) + λ tr Y subject to v_i v_i' ⪯ Y.

    `H` is (B, m, d, d), `g` (B, m, d) and `lam` (B,). Returns v (B, m, d), Y (B, d, d) and the (B,) mask of the solved
    problems. A problem that was not solved passes no gradient.
    """
    # The layer reads only the upper triangle of H, and would give all of the gradient to that.
    return _Layer.apply((H + H.mT) / 2, g, lam, tolerance, max_steps)


class _Layer(torch.autograd.Function):
    """The cvxpylayers solve as an autograd function, which also returns the mask of the problems that were solved.

    The backward pass rescales the incoming gradient, so that small gradients are as accurate as large ones. It has no
    second derivatives.
    """

    @staticmethod
    def forward(ctx: Any, H: Tensor, g: Tensor, lam: Tensor, tolerance: float, max_steps: int) -> tuple[Tensor, ...]:
        with _using_moreau(g.device), torch.inference_mode(False), torch.set_grad_enabled(any(ctx.needs_input_grad)):
            layer = _compiled(*g.shape[1:], tolerance, max_steps, g.device)
            H, g, lam = ctx.inputs = [tensor.detach().clone().requires_grad_() for tensor in (H, g, lam)]
            v, Y = ctx.outputs = layer(*H.unbind(1), g, lam)
            # The layer returns the last iterate of a failed solve without a word, so the status comes from its solver.
            statuses = layer.ctx.solver_ctx.get_torch_solver(g.device.type).info.status
        accepted = (moreau.SolverStatus.Solved, moreau.SolverStatus.AlmostSolved)
        ctx.solved = torch.tensor([status in accepted for status in statuses], device=g.device)
        return v.detach(), Y.detach(), ctx.solved.clone()

    @staticmethod
    def backward(ctx: Any, v_bar: Tensor, Y_bar: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError('cvxpylayers has no second derivatives: use solver="native" with create_graph=True')
        # Moreau refines a gradient to an absolute tolerance, so it would leave a small one unrefined.
        size = torch.cat([v_bar, Y_bar], 1).abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(v_bar.dtype).tiny)
        with _using_moreau(size.device):
            found = torch.autograd.grad(ctx.outputs, ctx.inputs, (v_bar / size, Y_bar / size), retain_graph=True)
        solved, size = ctx.solved[:, None], size[:, 0]
        return *((each.reshape(len(size), -1) * size).where(solved, 0).view(each.shape) for each in found), None, None


@contextmanager
def _using_moreau(device: torch.device) -> Iterator[None]:
    """Prepare for calls to the solver Moreau: take its lock, set the devices that it uses, and hide its speed advice.

    Inside the block the default device is the CPU, and `device` is the current GPU if it is one.
    """
    gpu = device.index if device.type == "cuda" else -1
    with _lock, torch.device("cpu"), torch.cuda.device(gpu), warnings.catch_warnings():
        warnings.filterwarnings("ignore", _ADVICE)
        yield


@lru_cache(maxsize=16)
def _compiled(m: int, d: int, tolerance: float, max_steps: int, device: torch.device) -> Any:
    """Return the cvxpylayers layer for this shape and these settings, built once.

    The cache is here because a module that held a layer could not be copied.

    Moreau reads its settings once, at the layer's first solve, and ignores any that come with a later call.
    """
    hessians = [cp.Parameter((d, d), PSD=True) for _ in range(m)]
    pulls, penalty = cp.Parameter((m, d)), cp.Parameter(nonneg=True)
    V, Y = cp.Variable((m, d)), cp.Variable((d, d), symmetric=True)
    squares = cp.sum([cp.quad_form(V[term], hessian) for term, hessian in enumerate(hessians)])
    objective = squares - 2 * cp.sum(cp.multiply(pulls, V)) + penalty * cp.trace(Y)
    # One stack of the blocks [[Y, v], [v', 1]] compiles four times faster than a constraint for each term.
    top = cp.concatenate([cp.broadcast_to(Y, (m, d, d)), cp.reshape(V, (m, d, 1), order="C")], axis=2)
    bottom = cp.concatenate([cp.reshape(V, (m, 1, d), order="C"), np.ones((m, 1, 1))], axis=2)
    problem = cp.Problem(cp.Minimize(objective), [cp.concatenate([top, bottom], axis=1) >> 0])
    accepted = dict.fromkeys(("reduced_tol_gap_abs", "reduced_tol_gap_rel", "reduced_tol_feas"), 100 * tolerance)
    method = moreau.IPMSettings(
        # An offset's error can be the square root of the duality gap, so Moreau aims far below the tolerance.
        tol_gap_abs=1e-4 * tolerance,
        tol_gap_rel=1e-4 * tolerance,
        tol_feas=tolerance,
        **accepted,
        max_step_fraction=0.9,  # longer steps leave the central path, and save no iterations
        direct_solve_method="faer-1t" if device.type == "cpu" else "cudss",
        diff_method="exact",
        equilibrate_enable=False,  # it would undo the caller's choice of units
        chordal_decomposition_enable=False,
    )
    settings = {"solver": "ipm", "max_iter": min(max_steps, 2**31 - 1), "verbose": False, "ipm_settings": method}
    parameters = [*hessians, pulls, penalty]
    layer = CvxpyLayer(problem, parameters, [V, Y], solver=cp.MOREAU, canon_backend="COO", solver_args=settings)
    return layer.to(device)
