"""The optimality conditions of the SDP, and their Newton system.

Write Y = LL', and give each constraint v_i' Y⁻¹ v_i ≤ 1 a multiplier α_i. Then v_i = L p_i, where p_i = K_i⁻¹ L'g_i and
K_i = L'H_i L + α_i I. Everything here is in the frame where Y = I, so a step is dY = LΔL'. The central path is

    ‖p_i‖² + s_i = 1,    α_i s_i = τ ω_i,    G := λL'L − Σ α_i p_i p_i' = Z = τI.

`DenseSchur` solves the Newton system by Cholesky, as a matrix of order n = d(d+1)/2.

`MatrixFreeStepper` solves it by conjugate gradients, in O(m d²) memory. Asking whether such a solve has finished makes
the host wait for the device, so no iteration asks. A solve that has finished stands still, and its answer doesn't
depend on how long the others of its batch go on.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torch_clr.solvers.problem import Problem, eigh
from torch_clr.support.transforming import untracked_batch

# Takes N (B, m, d, d), p (B, m, d) and Z (B, d, d), and gives the inverse of Δ ↦ sym(ZΔ + Σ N_i Δ p_i p_i').
SchurMethod = Callable[[Tensor, Tensor, Tensor], Callable[[Tensor], Tensor]]
_LARGEST_CACHED = 16
MAX_ITERATIONS = 2000
# The relative residuals to stop at, for a step of the interior-point method and for a derivative.
STEP_TOLERANCE, DERIVATIVE_TOLERANCE = 1e-8, 1e-13
# The iterations of the first step, and those before a derivative's solve first asks whether it has finished.
FIRST_ITERATIONS = 12


class Stepper(Protocol):
    """A solver of the Newton systems of one batch. It may learn from each step, and waits for a GPU only in `read`."""

    def __call__(self, N: Tensor, p: Tensor, Z: Tensor) -> Callable[[Tensor], Tensor]: ...

    def read(self, flag: Tensor) -> bool:
        """Return the tensor `flag` as a bool. In the same wait for the device, fetch what the next step needs."""

    def keep(self, index: Tensor) -> None:
        """Drop the state of every problem of the batch but those at `index`."""


def sym(matrix: Tensor) -> Tensor:
    return (matrix + matrix.mT).mul_(0.5)


def apply(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Return the products of (..., d, d) matrices with (..., d) vectors."""
    return (matrices @ vectors.unsqueeze(-1)).squeeze(-1)


class Iterate(NamedTuple):
    """A point of the interior-point method: L and Z (B, d, d), and the multipliers α and slacks s (B, m)."""

    L: Tensor
    Z: Tensor
    alpha: Tensor
    s: Tensor


class Response(NamedTuple):
    """What follows in closed form from L and α: each term's offset p, and the factors behind it.

    It holds L'HL, L'g, a root R of K⁻¹ = R'R, p, G, and whether every K of a problem is definite.
    """

    H: Tensor
    g: Tensor
    R: Tensor
    p: Tensor
    G: Tensor
    definite: Tensor


def divide(R: Tensor, vectors: Tensor) -> Tensor:
    """Return K⁻¹ times the (B, m, d) `vectors`, given the (B, m, d, d) roots `R` with K⁻¹ = R'R.

    Two products with R lose half as many digits as one with K⁻¹.
    """
    R = R.flatten(0, 1)
    return R.mT.bmm(R.bmm(vectors.reshape(len(R), -1, 1))).view_as(vectors)


def respond(problem: Problem, L: Tensor, alpha: Tensor) -> Response:
    B, m, d = problem.g.shape
    HL = problem.H.reshape(B, m * d, d).bmm(L).view(B, m, d, d)
    H, g = HL.mT.reshape(B, m * d, d).bmm(L).view(B, m, d, d), problem.g.bmm(L)
    eye = torch.eye(d, dtype=L.dtype, device=L.device)
    factor, info = torch.linalg.cholesky_ex(torch.addcmul(H, alpha.view(B, m, 1, 1), eye))
    R = torch.linalg.solve_triangular(factor, eye, upper=False)
    p = divide(R, g)
    G = torch.baddbmm(L.mT.bmm(L) * problem.lam.view(B, 1, 1), p.mT, alpha.unsqueeze(2) * p, alpha=-1)
    return Response(H, g, R, p, G, ~info.any(1))


class NewtonSystem:
    """The linearised conditions. With q = K⁻¹p, r = 2αq − p and D = 2p'q + s/α they are

        sym(ZΔ + Σ 2α_i K_i⁻¹L'H_i L Δ p_i p_i' + Σ dα_i r_i p_i') = rhs_Y,    D_i dα_i − r_i'Δp_i = rhs_α_i.

    Eliminating dα leaves the operator of `SchurMethod`, with N = 2αK⁻¹L'HL + rr'/D.
    """

    def __init__(self, response: Response, alpha: Tensor, s: Tensor, Z: Tensor, method: SchurMethod) -> None:
        self.p = p = response.p
        q = divide(response.R, p)
        twice_alpha = (alpha + alpha).unsqueeze(2)
        r = twice_alpha * q - p
        self.D = torch.add(s / alpha, (p * q).sum(2), alpha=2)
        self.r_over_D = r / self.D.unsqueeze(2)
        # I − αK⁻¹ is the same matrix and cheaper, but it cancels to noise where Y is nearly singular.
        R = response.R.flatten(0, 1)
        N = R.mT.bmm(R.bmm(response.H.flatten(0, 1))).view_as(response.H)
        N = torch.addcmul(N.mul_(twice_alpha.unsqueeze(3)), r.unsqueeze(3), self.r_over_D.unsqueeze(2))
        self.solve_schur = method(N, p, Z)

    def solve(self, rhs_Y: Tensor, rhs_alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Return the step Δ (B, d, d) and dα (B, m). Only the symmetric part of `rhs_Y` counts."""
        delta = self.solve_schur(torch.baddbmm(rhs_Y, self.p.mT, self.r_over_D * rhs_alpha.unsqueeze(2), alpha=-1))
        return delta, torch.addcdiv((self.p.bmm(delta) * self.r_over_D).sum(2), rhs_alpha, self.D)


def dense_schur(N: Tensor, p: Tensor, Z: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that solves the Newton system by Cholesky, differentiably.

    No table is cached, since a tensor that is made under a transform is of no use outside it.
    """
    return DenseSchur(p.shape[2], p.device)(N, p, Z)


def dense_stepper(d: int, device: torch.device) -> "DenseSchur":
    """Return the Cholesky `Stepper` for d predictors, for use in inference mode.

    The tables for a small d are cached, since they take as long to make as a third of a step.
    """
    return _cached(d, device) if d <= _LARGEST_CACHED else DenseSchur(d, device)


class DenseSchur:
    """A `Stepper` for one d, in the basis e_a e_b' + e_b e_a' (a ≤ b) of the symmetric matrices."""

    def __init__(self, d: int, device: torch.device) -> None:
        self.a, self.b = a, b = torch.triu_indices(d, d, device=device)
        n = len(a)
        place = a.new_empty(d, d)
        place[a, b] = place[b, a] = torch.arange(n, device=device)
        self.packed, self.unpacked = a * d + b, place.flatten()
        self.straight = (place[a[:, None], a] * n + place[b[:, None], b]).flatten()
        self.crossed = (place[a[:, None], b] * n + place[b[:, None], a]).flatten()
        self.on_diagonal = (a == b).double()
        self.doubled = 1 + torch.eye(d, dtype=torch.float64, device=device)

    def __call__(self, N: Tensor, p: Tensor, Z: Tensor) -> Callable[[Tensor], Tensor]:
        B, m, d = p.shape
        n = len(self.a)
        columns = p.mT.contiguous()
        outer = columns.index_select(1, self.a) * columns.index_select(1, self.b)
        # Σ N_i ⊗ p_i p_i' + Z ⊗ I over the upper triangles: one product, whose entries are then dealt out.
        kron = torch.bmm(outer, N.flatten(2).gather(2, self.packed.expand(B, m, n)))
        kron = torch.addcmul(kron, self.on_diagonal.unsqueeze(1), self._pack(Z).unsqueeze(1))
        kron = (kron + kron.mT).view(B, n * n)
        schur = kron.gather(1, self.straight.expand(B, -1)) + kron.gather(1, self.crossed.expand(B, -1))
        factor = torch.linalg.cholesky_ex(schur.view(B, n, n))[0]

        def solve(rhs: Tensor) -> Tensor:
            half = torch.linalg.solve_triangular(factor, self._pack(rhs + rhs.mT).unsqueeze(2), upper=False)
            step = torch.linalg.solve_triangular(factor.mT, half, upper=True)
            return step.index_select(1, self.unpacked).view(B, d, d) * self.doubled

        return solve

    def read(self, flag: Tensor) -> bool:
        return bool(flag)

    def keep(self, index: Tensor) -> None:
        """Do nothing, since this stepper holds no state for a problem."""

    def _pack(self, matrix: Tensor) -> Tensor:
        return matrix.flatten(1).index_select(1, self.packed)


_cached = lru_cache(DenseSchur)


class MatrixFreeStepper:
    """A `Stepper` that solves by conjugate gradients, without forming the matrix.

    Each problem may take a few more iterations than its last solve did, or three times as many if that one did not
    finish.
    """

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
