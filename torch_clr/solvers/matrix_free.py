"""Solve the Newton system by conjugate gradients, in O(m d²) memory.

Asking whether a solve has finished makes the host wait for the device, so no iteration asks. One that has finished
stands still, and its answer doesn't depend on how long the others of its batch go on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_clr.solvers.eigen import eigh
from torch_clr.solvers.newton_system import apply, sym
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
        operator, allowed = _Operator.of(N, p, Z), self.allowed

        def solve(rhs: Tensor) -> Tensor:
            run = _Run(operator, rhs, STEP_TOLERANCE)
            used = sum(run.advance(allowed > count) for count in range(self.longest))
            self.allowed = torch.where(run.going(), 3 * used, used + used // 4 + 1).clamp(2, MAX_ITERATIONS)
            return run.answer()

        return solve

    def read(self, flag: Tensor) -> bool:
        answer, self.longest = torch.stack([flag, self.allowed.amax()]).tolist()
        return bool(answer)

    def keep(self, index: Tensor) -> None:
        self.allowed = self.allowed[index]


def matrix_free_schur(N: Tensor, p: Tensor, Z: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that solves the Newton system to full accuracy and differentiably, for derivatives."""
    return partial(_Solution.apply, N, p, Z)


class _Operator(NamedTuple):
    """The map Δ ↦ sym(ZΔ + Σ N_i Δ p_i p_i'), in a basis Q that parts Y's range from its null space.

    The scales of the two differ by a factor τ.

    It holds N_i Q, Q'p_i, Q'ZQ, Q, and its own diagonal, which is the preconditioner.
    """

    N: Tensor
    p: Tensor
    Z: Tensor
    Q: Tensor
    diagonal: Tensor

    @classmethod
    def of(cls, N: Tensor, p: Tensor, Z: Tensor) -> "_Operator":
        moment = (p * N.diagonal(0, 2, 3).sum(2, keepdim=True)).mT @ p
        Q = eigh(moment.nan_to_num(0, 0, 0))[1]
        N, p, Z = (N.flatten(1, 2) @ Q).view_as(N), p @ Q, Q.mT @ Z @ Q
        diagonal = sym((N * Q[:, None]).sum(2).mT @ p.square() + Z.diagonal(0, 1, 2)[:, None])
        return cls(N.flatten(0, 1), p, Z, Q, diagonal)

    def __call__(self, delta: Tensor) -> Tensor:
        N, p, Z, Q, _ = self
        pulled = p.bmm(delta).view(len(N), 1, -1).bmm(N.mT).view_as(p)
        return sym(torch.baddbmm(delta.bmm(Z), p.mT.bmm(pulled), Q))


class _Run:
    """One run of preconditioned conjugate gradients. Only the symmetric part of `rhs` counts."""

    def __init__(self, operator: _Operator, rhs: Tensor, tolerance: float) -> None:
        self.operator, self.residual = operator, sym(operator.Q.mT @ rhs @ operator.Q)
        self.delta, self.direction = torch.zeros_like(rhs), self.residual / operator.diagonal
        self.energy = _inner(self.residual, self.direction)
        self.goal = tolerance**2 * self.energy

    def going(self) -> Tensor:
        return self.energy > self.goal

    def advance(self, allowed: Tensor | bool = True) -> Tensor:
        """Take one iteration, and return the (B, 1, 1) mask of the problems that took it."""
        going, direction = self.going() & allowed, self.direction
        image = self.operator(direction)
        step = torch.where(going, self.energy / _inner(direction, image), 0)
        self.delta.addcmul_(step, direction)
        smoothed = self.residual.addcmul_(step, image, value=-1) / self.operator.diagonal
        previous, self.energy = self.energy, _inner(self.residual, smoothed)
        self.direction = smoothed.addcmul_(torch.where(going, self.energy / previous, 0), direction)
        return going

    def answer(self) -> Tensor:
        return sym(self.operator.Q @ self.delta @ self.operator.Q.mT)


def _to_the_end(N: Tensor, p: Tensor, Z: Tensor, rhs: Tensor) -> tuple[Tensor]:
    run, check = _Run(_Operator.of(N, p, Z), rhs, DERIVATIVE_TOLERANCE), FIRST_ITERATIONS
    for count in range(MAX_ITERATIONS):
        if count == check:
            if not run.going().any():
                break
            check += check // 2
        run.advance()
    return (run.answer(),)


class _Solution(torch.autograd.Function):
    """The solve for Δ as an autograd function, whose derivative is one more solve and keeps no iteration."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Tensor) -> Tensor:
        return untracked_batch(_to_the_end, *inputs)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3], output)
        ctx.save_for_forward(*inputs[:3], output)

    @staticmethod
    def backward(ctx: Any, delta_bar: Tensor) -> tuple[Tensor | None, ...]:
        N, p, Z, delta = ctx.saved_tensors
        U = _Solution.apply(N, p, Z, delta_bar)
        Up, delta_p = p @ U, p @ delta
        p_bar = apply(N, delta_p) @ U + apply(N.mT, Up) @ delta
        return -Up[..., None] * delta_p[..., None, :], -p_bar, -U @ delta, U

    @staticmethod
    def jvp(ctx: Any, dN: Tensor, dp: Tensor, dZ: Tensor, d_rhs: Tensor) -> Tensor:
        N, p, Z, delta = ctx.saved_tensors
        change = (apply(dN, p @ delta) + apply(N, dp @ delta)).mT @ p + apply(N, p @ delta).mT @ dp + dZ @ delta
        return _Solution.apply(N, p, Z, d_rhs - change)


def _inner(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2), keepdim=True)
