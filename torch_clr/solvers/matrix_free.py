"""Solve the Newton system by conjugate gradients, in O(m d²) memory.

Asking whether a solve has finished makes the host wait for the device, so no iteration asks. One that has finished
stands still, and its answer doesn't depend on how long the others of its batch go on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_clr.solvers.eigen import eigh
from torch_clr.solvers.newton import apply, sym
from torch_clr.support.transforming import untracked_batch

MAX_ITERATIONS = 2000
# The relative residuals to stop at, for a step of the interior-point method and for a derivative.
STEP_TOLERANCE, DERIVATIVE_TOLERANCE = 1e-8, 1e-13
# The iterations of the first step, and those before a derivative's solve first asks whether it has finished.
FIRST_ITERATIONS = 12


class MatrixFreeStepper:
    """A `Stepper` that allows each problem a few more iterations than its last step took, or thrice as many."""

    def __init__(self, problems: int, device: torch.device) -> None:
        self.allowed, self.longest = torch.full((problems, 1, 1), FIRST_ITERATIONS, device=device), FIRST_ITERATIONS

    def __call__(self, N: Tensor, p: Tensor, Z: Tensor) -> Callable[[Tensor], Tensor]:
        operator, allowed = (N, p, Z, *_preconditioner(N, p, Z)), self.allowed

        def solve(rhs: Tensor) -> Tensor:
            run = _Run(*operator, sym(rhs), STEP_TOLERANCE)
            used = sum(run.advance(allowed > count) for count in range(self.longest))
            self.allowed = torch.where(run.going(), 3 * used, used + used // 8 + 1).clamp(2, MAX_ITERATIONS)
            return run.delta

        return solve

    def read(self, flag: Tensor) -> bool:
        answer, self.longest = torch.stack([flag, self.allowed.amax()]).tolist()
        return bool(answer)

    def keep(self, index: Tensor) -> None:
        self.allowed = self.allowed[index]


def matrix_free_schur(N: Tensor, p: Tensor, Z: Tensor) -> Callable[[Tensor], Tensor]:
    """The `SchurMethod` for derivatives: it solves to the end, and can be differentiated."""
    return partial(_solve, N, p, Z, *untracked_batch(_preconditioner, N, p, Z))


def _preconditioner(N: Tensor, p: Tensor, Z: Tensor) -> tuple[Tensor, Tensor]:
    """A basis that parts Y's range from its null space, which differ by a factor τ, and the operator's diagonal."""
    moment = (p * N.diagonal(0, 2, 3).sum(2, keepdim=True)).mT @ p
    Q = eigh(moment.nan_to_num(0, 0, 0))[1]
    diagonals = ((N.flatten(1, 2) @ Q).view_as(N) * Q[:, None]).sum(2)
    return Q, sym(diagonals.mT @ (p @ Q).square() + (Z @ Q * Q).sum(1)[:, None])


class _Run:
    """Preconditioned conjugate gradients for Δ such that sym(ZΔ + Σ N_i Δ p_i p_i') = rhs."""

    def __init__(
        self, N: Tensor, p: Tensor, Z: Tensor, Q: Tensor, scale: Tensor, rhs: Tensor, tolerance: float
    ) -> None:
        self.N, self.p, self.Z, self.Q, self.scale = N, p, Z, Q, scale
        self.delta, self.residual, self.direction = torch.zeros_like(rhs), rhs, self._precondition(rhs)
        self.energy = _inner(rhs, self.direction)
        self.goal = tolerance**2 * self.energy

    def going(self) -> Tensor:
        return self.energy > self.goal

    def advance(self, allowed: Tensor | bool = True) -> Tensor:
        """One iteration. Returns which problems took it, (B, 1, 1)."""
        going, direction = self.going() & allowed, self.direction
        image = sym(_image(self.N, self.p, self.Z, direction))
        step = torch.where(going, self.energy / _inner(direction, image), 0)
        self.delta = torch.addcmul(self.delta, step, direction)
        self.residual = torch.addcmul(self.residual, step, image, value=-1)
        smoothed = self._precondition(self.residual)
        previous, self.energy = self.energy, _inner(self.residual, smoothed)
        self.direction = torch.addcmul(smoothed, torch.where(going, self.energy / previous, 0), direction)
        return going

    def _precondition(self, residual: Tensor) -> Tensor:
        Q = self.Q
        return sym(Q.bmm(Q.mT.bmm(residual).bmm(Q) / self.scale).bmm(Q.mT))


def _to_the_end(N: Tensor, p: Tensor, Z: Tensor, Q: Tensor, scale: Tensor, rhs: Tensor) -> tuple[Tensor]:
    run, check = _Run(N, p, Z, Q, scale, rhs, DERIVATIVE_TOLERANCE), FIRST_ITERATIONS
    for count in range(MAX_ITERATIONS):
        if count == check:
            if not run.going().any():
                break
            check += check // 2
        run.advance()
    return (run.delta,)


def _solve(N: Tensor, p: Tensor, Z: Tensor, Q: Tensor, scale: Tensor, rhs: Tensor) -> Tensor:
    return _Solution.apply(N, p, Z, Q, scale, sym(rhs))


class _Solution(torch.autograd.Function):
    """Δ, whose derivative is one more solve, not a tape of the iterations."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Tensor) -> Tensor:
        return untracked_batch(_to_the_end, *inputs)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:5], output)
        ctx.save_for_forward(*inputs[:5], output)

    @staticmethod
    def backward(ctx: Any, delta_bar: Tensor) -> tuple[Tensor | None, ...]:
        N, p, Z, Q, scale, delta = ctx.saved_tensors
        U = _solve(N, p, Z, Q, scale, delta_bar)
        Up, delta_p = p @ U, p @ delta
        p_bar = apply(N, delta_p) @ U + apply(N.mT, Up) @ delta
        return -Up[..., None] * delta_p[..., None, :], -p_bar, -U @ delta, None, None, U

    @staticmethod
    def jvp(ctx: Any, dN: Tensor, dp: Tensor, dZ: Tensor, *others: Tensor) -> Tensor:
        N, p, Z, Q, scale, delta = ctx.saved_tensors
        change = _image(dN, p, dZ, delta) + apply(N, dp @ delta).mT @ p + apply(N, p @ delta).mT @ dp
        return _solve(N, p, Z, Q, scale, others[-1] - change)


def _image(N: Tensor, p: Tensor, Z: Tensor, delta: Tensor) -> Tensor:
    return torch.baddbmm(Z.bmm(delta), apply(N, p.bmm(delta)).mT, p)


def _inner(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2), keepdim=True)
