"""The optimality conditions of the SDP, and their Newton system.

The SDP minimises Σ (v_i'H_i v_i − 2 g_i'v_i) + λ tr Y subject to v_i v_i' ⪯ Y, as in `problem.Solver`.
Write Y = LL', and give each constraint v_i' Y⁻¹ v_i ≤ 1 a multiplier α_i. Then v_i = L p_i, where p_i = K_i⁻¹ L'g_i and
K_i = L'H_i L + α_i I. Everything here is in the frame where Y = I, so a step is dY = LΔL'. The central path is

    ‖p_i‖² + s_i = 1,    α_i s_i = τ ω_i,    G := λL'L − Σ α_i p_i p_i' = Z = τI.

Here s_i is a slack, Z the dual matrix of Y, τ the barrier parameter, and ω_i the weight of term i's barrier.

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
    """A solver of the Newton systems at successive steps of one batch of SDPs.

    It may keep state from step to step, and it waits for a GPU only in `read`.
    """

    def __call__(self, N: Tensor, p: Tensor, Z: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function from `rhs` to the symmetric (B, d, d) Δ that solves sym(ZΔ + Σ N_i Δ p_i p_i') = rhs."""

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
    """The variables of the interior-point method at one step, for a batch of SDPs.

    L (B, d, d) is a factor of the ellipsoid Y = LL', and Z (B, d, d) is the ellipsoid's dual matrix. `alpha` and `s`
    (B, m) are the multiplier and the slack of each term's constraint to lie within the ellipsoid.
    """

    L: Tensor
    Z: Tensor
    alpha: Tensor
    s: Tensor


class Response(NamedTuple):
    """Each term's best offset from the centre for an ellipsoid LL' and multipliers α, with the factors behind it.

    All are in the coordinates in which the ellipsoid is the unit ball.

    Attributes
    ----------
    H, g : (B, m, d, d), (B, m, d)
        The quadratic and linear parts of each term's loss: L'HL and L'g of the problem's own.
    R : (B, m, d, d)
        A root of K⁻¹ = R'R, where K = H + αI.
    p : (B, m, d)
        The offsets, K⁻¹g.
    G : (B, d, d)
        λL'L − Σ α_i p_i p_i' for the trace penalty λ, which is the Lagrangian's gradient in the ellipsoid.
    definite : (B,) bool
        Whether every K of a problem is positive definite.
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
    """Return the terms' best offsets, as a `Response`, for the ellipsoid LL' and the (B, m) multipliers `alpha`."""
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
    """The linear equations for one Newton step of the SDP: Δ for the ellipsoid, and dα for the terms' multipliers.

    The ellipsoid LL' moves by LΔL'. `alpha`, `s` and `Z` are as in `Iterate`, and H, K and p as in `Response`. With q =
    K⁻¹p, r = 2αq − p and D = 2p'q + s/α for each term i, the equations are

        sym(ZΔ + Σ 2α_i K_i⁻¹H_i Δ p_i p_i' + Σ dα_i r_i p_i') = rhs_Y,    D_i dα_i − r_i'Δp_i = rhs_α_i.

    Eliminating dα leaves the map Δ ↦ sym(ZΔ + Σ N_i Δ p_i p_i'), with N = 2αK⁻¹H + rr'/D, which `method` inverts.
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
        """Return the ellipsoid's step Δ (B, d, d) and the multipliers' step dα (B, m), for these right-hand sides.

        Only the symmetric part of `rhs_Y` counts.
        """
        delta = self.solve_schur(torch.baddbmm(rhs_Y, self.p.mT, self.r_over_D * rhs_alpha.unsqueeze(2), alpha=-1))
        return delta, torch.addcdiv((self.p.bmm(delta) * self.r_over_D).sum(2), rhs_alpha, self.D)


def dense_schur(N: Tensor, p: Tensor, Z: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function from `rhs` to the Δ that solves sym(ZΔ + Σ N_i Δ p_i p_i') = rhs, by Cholesky, differentiably.

    `NewtonSystem` defines the arguments. No table of indices is cached, since a tensor that is made under a
    `torch.func` transform is of no use outside it.
    """
    return DenseSchur(p.shape[2], p.device)(N, p, Z)


def dense_stepper(d: int, device: torch.device) -> "DenseSchur":
    """Return the Cholesky `Stepper` for d predictors, for use in inference mode.

    For a small d the stepper is cached, since its tables of indices take a third of a step's time to make.
    """
    return _cached(d, device) if d <= _LARGEST_CACHED else DenseSchur(d, device)


class DenseSchur:
    """A `Stepper` that forms the Newton system for d predictors as a dense matrix, and solves it by Cholesky.

    The unknowns are the d(d + 1)/2 entries in the upper triangle of the symmetric step. The object holds only tables of
    indices, so it serves any batch.
    """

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
    """Return a function from `rhs` to the Δ that solves sym(ZΔ + Σ N_i Δ p_i p_i') = rhs, by conjugate gradients.

    `NewtonSystem` defines the arguments. The solve is differentiable, and is run to the accuracy that derivatives need.
    """
    return partial(_Solution.apply, N, p, Z)


class _Operator(NamedTuple):
    """The left side of the SDP's Newton system, as a linear map that conjugate gradients apply without a matrix.

    The map takes a symmetric (d, d) step Δ of the ellipsoid to the symmetric part of ZΔ + Σ N_i Δ p_i p_i'. For term i,
    p_i is its offset from the centre, and N_i is the (d, d) curvature that is left once its multiplier is eliminated
    (see `NewtonSystem`). Z is the ellipsoid's dual matrix. Steps go in and come out in the basis Q.

    Attributes
    ----------
    N, p, Z : (B·m, d, d), (B, m, d), (B, d, d)
        N_i Q, Q'p_i and Q'ZQ.
    Q : (B, d, d)
        An orthonormal basis that parts the ellipsoid's long axes from its flat ones, where the map is far smaller.
    diagonal : (B, d, d)
        The map's diagonal in that basis, which is the preconditioner.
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
    """The state of preconditioned conjugate gradients on `operator`(Δ) = `rhs`, for a batch of (d, d) matrices Δ.

    A problem has finished once its residual has shrunk by the factor `tolerance`. Only the symmetric part of `rhs`
    counts.
    """

    def __init__(self, operator: _Operator, rhs: Tensor, tolerance: float) -> None:
        self.operator, self.residual = operator, sym(operator.Q.mT @ rhs @ operator.Q)
        self.delta, self.direction = torch.zeros_like(rhs), self.residual / operator.diagonal
        self.energy = _inner(self.residual, self.direction)
        self.goal = tolerance**2 * self.energy

    def going(self) -> Tensor:
        """Return the (B, 1, 1) mask of the problems that have not yet reached the tolerance."""
        return self.energy > self.goal

    def advance(self, allowed: Tensor | bool = True) -> Tensor:
        """Take one iteration in place, on the unfinished problems that are `allowed`. Return their (B, 1, 1) mask."""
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
    """Solve the Newton system by conjugate gradients, to the accuracy that derivatives need. Return the tuple (Δ,).

    `N`, `p` and `Z` define the system's linear map, as in `_Operator`, and `rhs` is its right-hand side.
    """
    run, check = _Run(_Operator.of(N, p, Z), rhs, DERIVATIVE_TOLERANCE), FIRST_ITERATIONS
    for count in range(MAX_ITERATIONS):
        if count == check:
            if not run.going().any():
                break
            check += check // 2
        run.advance()
    return (run.answer(),)


class _Solution(torch.autograd.Function):
    """The conjugate-gradient solve of the Newton system as an autograd function, from (N, p, Z, rhs) to the step Δ.

    Its derivative is one more solve, so no iteration is stored.
    """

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
