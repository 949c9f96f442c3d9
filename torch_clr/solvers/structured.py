"""The default back end: a batched interior-point method that uses the structure of the SDP.

It follows the central path of `newton_system.py` with Mehrotra's predictor and corrector. The first iterate is built
from a guess at the offsets v, which is a warm start or each term's ridge fit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_clr.solvers.implicit import attached, has_derivatives
from torch_clr.solvers.newton_system import (
    Iterate,
    MatrixFreeStepper,
    NewtonSystem,
    Response,
    SchurMethod,
    Stepper,
    apply,
    dense_schur,
    dense_stepper,
    matrix_free_schur,
    respond,
    sym,
)
from torch_clr.solvers.problem import Problem, SolverResult, eigh, eigvalsh, scaled
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count, require_positive
from torch_clr.support.transforming import tracked, uncompiled, untracked_batch

# A problem within ACCEPTED times its goal is solved. If rounding keeps it off the path, it stops after PATIENCE steps.
ACCEPTED, PATIENCE = 100, 10
# A warm start that needs more steps than this has stalled.
WARM_STEPS = 40


@public("torch_clr.solvers")
@dataclass(frozen=True, kw_only=True)
class StructuredSolver:
    """The `Solver` named "native": tensor operations only, linear in m, with first and second derivatives.

    Parameters
    ----------
    tolerance : float
        The duality gap to stop at, relative to λ tr Y plus a thousandth of the objective.
    max_steps : int
        Interior-point steps, after which a problem is reported as not converged.
    max_dense_dim : int
        Up to this d the Newton system is factorised. Above it, conjugate gradients solve it without forming it.
    max_dim : int
        A larger d is refused.
    max_gigabytes : float
        A batch that would need more working memory is refused.
    differentiable : bool
        False passes no gradient, and skips the last steps, which only gradients need. At a loose tolerance they are
        half of all steps.
    """

    tolerance: float = 1e-9
    max_steps: int = 100
    max_dense_dim: int = 32
    max_dim: int = 500
    max_gigabytes: float = 8.0
    differentiable: bool = True

    def __post_init__(self) -> None:
        require_positive("tolerance", self.tolerance)
        require_count("max_steps", self.max_steps)
        require_count("max_dense_dim", self.max_dense_dim, least=0)
        require_count("max_dim", self.max_dim)
        require_positive("max_gigabytes", self.max_gigabytes)

    def check_size(self, problems: int, terms: int, dim: int) -> None:
        """Check a batch's size before it is laid out in memory.

        Raises
        ------
        ValueError
            If the batch is past `max_dim` or `max_gigabytes`.
        """
        order = dim * (dim + 1) // 2 if dim <= self.max_dense_dim else 0
        gigabytes = 8e-9 * problems * (12 * terms * dim * (dim + 4) + 6 * order**2)
        needs = f"{problems} problem(s) of {terms} terms in {dim} dimensions would need about {gigabytes:.3g} GB"
        if dim > self.max_dim:
            raise ValueError(f"{needs}, and max_dim is {self.max_dim}: pass solver=StructuredSolver(max_dim={dim})")
        if gigabytes > self.max_gigabytes:
            raise ValueError(
                f"{needs}, and max_gigabytes is {self.max_gigabytes:g}: use fewer terms or a smaller batch, "
                "or pass solver=StructuredSolver(max_gigabytes=...)"
            )

    @uncompiled
    def __call__(
        self, hessians: Tensor, pulls: Tensor, trace_penalty: Tensor, warm_start: Tensor | None = None
    ) -> SolverResult:
        """Solve a batch of programs, as `Solver` describes them.

        Returns
        -------
        SolverResult
            It has first and second derivatives, unless `differentiable` is False.

        Raises
        ------
        ValueError
            If the batch is past `max_dim` or `max_gigabytes`.
        """
        self.check_size(*pulls.shape)
        if not self.differentiable:
            hessians, pulls, trace_penalty = hessians.detach(), pulls.detach(), trace_penalty.detach()
        problem, units = scaled(hessians, pulls, trace_penalty)
        guess = [] if warm_start is None else [warm_start / units.length[:, None, None]]
        offsets, converged, *last = untracked_batch(self._iterate, *problem, *guess)
        point = Iterate(*last)
        if not (self.differentiable and tracked(*problem)):
            return units.restore(offsets, point.L @ point.L.mT, converged)
        solution = attached(problem.detached_unless(converged), offsets, point, self._schur(pulls.shape[2]))
        return units.restore(*solution, converged)

    def _iterate(
        self, H: Tensor, g: Tensor, lam: Tensor, share: Tensor, guess: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Solve the scaled SDPs `Problem(H, g, lam, share)` without autograd, starting from any `guess`.

        Return each term's point less the ellipsoid's centre, the (B,) mask of the problems that converged, and the
        fields of the last `Iterate`.
        """
        problem, stop = Problem(H, g, lam, share), Stop(self.tolerance, self.max_steps, on_path=self.differentiable)
        # Small problems are bound by the overhead of each operation, which is lowest in inference mode.
        with torch.inference_mode():
            point, offsets, converged = iterate(problem, guess, self._stepper, stop)
            if self.differentiable:
                converged &= has_derivatives(problem, point, self._schur(g.shape[2]))
        return tuple(tensor.clone() for tensor in (offsets, converged, *point))

    def _schur(self, dim: int) -> SchurMethod:
        return dense_schur if dim <= self.max_dense_dim else matrix_free_schur

    def _stepper(self, problem: Problem) -> Stepper:
        (problems, _, dim), device = problem.g.shape, problem.g.device
        return dense_stepper(dim, device) if dim <= self.max_dense_dim else MatrixFreeStepper(problems, device)


def first_iterate(problem: Problem, warm_start: Tensor | None) -> Iterate:
    """Return the first iterate: from `warm_start` (B, m, d) if that nearly solves a problem, else from ridge fits."""
    if warm_start is None:
        return _around(problem, _ridge_fits(problem), least_depth=1.0)[0]
    warm, misfit = _around(problem, warm_start * (problem.share > 0).unsqueeze(2), least_depth=0.01)
    useful = misfit < 1
    if useful.all():
        return warm
    cold = _around(problem, _ridge_fits(problem), least_depth=1.0)[0]
    return Iterate(*(w.where(useful.view(-1, *[1] * (w.ndim - 1)), c) for w, c in zip(warm, cold, strict=True)))


def _ridge_fits(problem: Problem) -> Tensor:
    """Return each term's ridge fit, whose penalty is three times the term's share of the trace penalty λ."""
    H, g, lam, _ = problem
    omega = problem.barrier_weights()
    ridge = omega * (3 * lam[:, None] / omega.sum(1, keepdim=True) + 1e-10)
    factor = torch.linalg.cholesky_ex(H + torch.diag_embed(ridge.unsqueeze(2).expand_as(g)))[0]
    half = torch.linalg.solve_triangular(factor, g.unsqueeze(3), upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True).squeeze(3)


def _around(problem: Problem, v: Tensor, least_depth: float) -> tuple[Iterate, Tensor]:
    """Return an interior-point iterate built from a guess `v` (B, m, d) at the offsets, and the guess's (B,) gap.

    At the optimum v determines the rest: with y_i = g_i − H_i v_i, α_i = y_i'v_i = ‖L'y_i‖ and λY² = Σ α_i v_i v_i'.
    The gap is the relative amount by which these disagree. The larger it is, the further inside the constraints the
    iterate is put, on a scale from `least_depth` to 1.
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


class Stop(NamedTuple):
    """When the interior-point method stops: at the relative duality gap `tolerance`, or after `max_steps` steps.

    With `on_path`, it also waits until the iterate is on the central path, which derivatives need.
    """

    tolerance: float
    max_steps: int
    on_path: bool


class _Progress(NamedTuple):
    """How far each SDP's iterate is from the solution.

    `omega` (B, m) weights the terms' barriers. `norm2` (B, m) is each offset's squared length, where 1 is the
    ellipsoid's boundary. `gap` is the duality gap, `residual` the infeasibility, and `goal` the gap at which to stop.
    These three are (B, 1), and are divided by the barriers' total weight to compare with the barrier parameter.
    """

    omega: Tensor
    norm2: Tensor
    gap: Tensor
    residual: Tensor
    goal: Tensor


_Batch = TypeVar("_Batch", Iterate, Problem, Response, _Progress)


def iterate(
    problem: Problem, warm_start: Tensor | None, stepper: Callable[[Problem], Stepper], stop: Stop
) -> tuple[Iterate, Tensor, Tensor]:
    """Solve a batch of SDPs. Return the last iterates, the (B, m, d) offsets, and the (B,) mask of converged ones.

    `stepper(problem)` makes the solver of the Newton systems. A problem that fails from `warm_start` is solved again
    without it.
    """
    budget = stop if warm_start is None else stop._replace(max_steps=min(stop.max_steps, WARM_STEPS))
    first = first_iterate(problem, warm_start)
    point, offsets, converged = _follow_path(problem, first, stepper(problem), budget)
    if warm_start is not None and not converged.all():
        failed = (~converged).nonzero().view(-1)
        cold, *rest = iterate(_take(problem, failed), None, stepper, stop)
        for store, tensor in zip((*point, offsets, converged), (*cold, *rest), strict=True):
            store.index_copy_(0, failed, tensor)
    return point, offsets, converged


def _follow_path(problem: Problem, point: Iterate, method: Stepper, stop: Stop) -> tuple[Iterate, Tensor, Tensor]:
    """Step along the central path until every problem stops. Return the iterates, the offsets and `converged`.

    A problem leaves the batch when it ends, and no step depends on another problem.
    """
    omega, max_steps = problem.barrier_weights(), stop.max_steps
    # Off the path, a problem ends as soon as it is accepted.
    tolerance = stop.tolerance if stop.on_path else stop.tolerance / ACCEPTED
    final, offsets = Iterate(*map(torch.empty_like, point)), torch.empty_like(problem.g)
    converged = torch.zeros_like(problem.lam, dtype=torch.bool)
    places = torch.arange(len(converged), device=converged.device)
    steps_near = torch.zeros_like(places)
    for step in range(max_steps + 1):
        response = respond(problem, point.L, point.alpha)
        progress = _measure(point, response, omega, tolerance)
        error = ((progress.gap + progress.residual) / progress.goal).view(-1).where(response.definite, torch.nan)
        if step == max_steps or not method.read((error >= ACCEPTED).all()):
            solved = error < ACCEPTED
            ended = solved
            if stop.on_path:
                steps_near += solved
                ended = _on_path(point, response.G, progress) | (solved & (steps_near > PATIENCE))
            ended = ended | error.isnan() | (step == max_steps)
            if ended.any():
                # Pulling each p into the unit ball makes even an unsolved problem's answer feasible.
                p = response.p / progress.norm2.clamp(min=1).sqrt().unsqueeze(2)
                for store, tensor in zip((*final, offsets, converged), (*point, p @ point.L.mT, solved), strict=True):
                    store.index_copy_(0, places, tensor)
                keep = (~ended).nonzero().view(-1)
                if not len(keep):
                    break
                problem, point, response = _take(problem, keep), _take(point, keep), _take(response, keep)
                progress, omega, places, steps_near = _take(progress, keep), omega[keep], places[keep], steps_near[keep]
                method.keep(keep)
        point = _advance(point, response, progress, method)
    return final, offsets, converged


def _take(batch: _Batch, keep: Tensor) -> _Batch:
    return type(batch)(*(tensor.index_select(0, keep) for tensor in batch))


def _measure(point: Iterate, response: Response, omega: Tensor, tolerance: float) -> _Progress:
    _, Z, alpha, s = point
    p = response.p
    norm2 = (p * p).sum(2)
    # Σα is λ tr Y at the optimum. The objective's part keeps the goal above rounding when λ is tiny.
    size = torch.add(alpha, (response.g * p).sum(2), alpha=1e-3)
    by_term = torch.stack([alpha * s, (norm2 + s).sub_(1).abs_().mul_(alpha), size, omega]).sum(2, keepdim=True)
    products, violation, size, order = by_term.unbind()
    order = order + p.shape[2]
    gap = products + Z.diagonal(0, 1, 2).sum(1, keepdim=True)
    residual = violation + torch.linalg.vector_norm((response.G - Z).flatten(1), dim=1, keepdim=True)
    return _Progress(omega, norm2, gap / order, residual / order, tolerance * size / order)


def _on_path(point: Iterate, G: Tensor, progress: _Progress) -> Tensor:
    """Return the (B,) mask of the iterates that lie on the central path, at the duality gap `progress.goal`.

    `G` is `Response.G`, which equals the dual matrix Z on the path. A small gap alone gives wrong gradients.
    """
    _, Z, alpha, s = point
    omega, norm2, _, residual, goal = progress
    off_Z = (Z - torch.diag_embed(goal.expand(-1, Z.shape[1]))).flatten(1)
    weighted = alpha / omega
    # Each deviation over its allowance. A tighter one costs a step, and makes gradients no more accurate.
    centring = torch.cat([weighted * s - goal, off_Z, (G - Z).flatten(1)], 1) / 0.02
    # The infeasibilities get more room, since rounding sets a floor under them.
    return torch.cat([centring, residual / 0.1, weighted * (norm2 + s - 1) / 2], 1).abs_().amax(1) < goal.view(-1)


def _advance(point: Iterate, response: Response, progress: _Progress, method: Stepper) -> Iterate:
    """Take one predictor-corrector step from `point`, and return the next iterate."""
    L, Z, alpha, s = point
    omega, norm2, gap, residual, goal = progress
    eye = torch.eye(L.shape[2], dtype=L.dtype, device=L.device)
    system = NewtonSystem(response, alpha, s, Z, method)
    # A point outside the ellipsoid is pulled in as in a trust-region solve, where 1/‖p‖ is nearly linear in α.
    excess = torch.where(norm2 > 1, norm2.sqrt().sub_(1).mul_(norm2).mul_(2), norm2 - 1)

    # The predictor aims at τ = 0, so s and Z change at the rate −1 − (the rate of α and Y). Its length only sets
    # the next τ, for which Δ's diagonal does as well as its eigenvalues.
    delta, d_alpha = system.solve(-response.G, excess)
    rate = d_alpha / alpha
    t = torch.cat([rate, delta.diagonal(0, 1, 2)], 1).add_(0.5).abs_().amax(1, keepdim=True).add_(0.5)
    t = t.clamp_(min=1).reciprocal_()
    tau = torch.maximum((1 - t) ** 3 * gap, torch.minimum(0.1 * residual, gap)).maximum(goal)

    # The corrector adds the predictor's second-order terms, except in the last steps, which only centre.
    t = t * (gap > 5 * goal)
    target_Z = delta.bmm(sym(torch.baddbmm(Z, delta, Z))).mul_(t.unsqueeze(2)).addcmul_(tau.unsqueeze(2), eye)
    target_s = torch.addcmul(tau * omega / alpha, t * s, rate.addcmul(rate, rate))
    delta, d_alpha = system.solve(target_Z - response.G, excess + target_s)
    dZ = sym(torch.baddbmm(target_Z - Z, delta, Z, alpha=-1))
    rate = d_alpha / alpha
    ds = torch.addcmul(target_s - s, s, rate, value=-1)

    margin = (1 - tau / gap).clamp_(0.95, 0.999)
    t = margin / _fastest_fall(delta, dZ, Z, rate, ds / s).maximum(margin)
    C = torch.linalg.cholesky_ex(torch.addcmul(eye, t.unsqueeze(2), delta))[0]
    Z = C.mT.bmm(torch.addcmul(Z, t.unsqueeze(2), dZ)).bmm(C)
    return Iterate(L.bmm(C), Z, torch.addcmul(alpha, t, d_alpha), torch.addcmul(s, t, ds))


def _fastest_fall(delta: Tensor, dZ: Tensor, Z: Tensor, *rates: Tensor) -> Tensor:
    """Return the (B, 1) reciprocal of the longest step that keeps the variables of the interior-point method positive.

    `delta` is the ellipsoid's relative change, `dZ` the change of its dual matrix `Z`, and `rates` the (B, m) relative
    changes of the multipliers and slacks. A result of 0 or less means that no step is too long.
    """
    root = torch.linalg.cholesky_ex(Z)[0]
    half = torch.linalg.solve_triangular(root, dZ, upper=False)
    relative = torch.stack([delta, torch.linalg.solve_triangular(root, half.mT, upper=False)], 1)
    # One NaN would make eigvalsh raise for the whole batch.
    eigenvalues = eigvalsh(relative.nan_to_num_(0, 0, 0).flatten(0, 1))
    return torch.cat([eigenvalues.view(len(Z), -1), *rates], 1).amin(1, keepdim=True).neg_()
