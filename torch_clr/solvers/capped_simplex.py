"""Program (2): many convex quadratics, each minimised over the capped averages of the same points.

With a_j = cap_j·u_j and the rows X_j = cap_j·(w_j, 1), each program has 0 ≤ u ≤ 1 and sees u only through
X'u = (average, total). So the Newton system of an interior-point method reduces to d + 1 unknowns.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.solvers.newton_system import apply
from torch_clr.support.transforming import tracked, untracked_batch

# Duality gaps, relative to the range of a program's objective: the one to stop at, and the largest that is accepted.
GOAL, ACCEPTED = 1e-11, 1e-8
# Programs are solved in blocks of at most this many variables, since all of them together have m² a problem.
BLOCK = 2**21


class _Programs(NamedTuple):
    """B batches of n quadratic programs, each over the weighted averages w of the same m points.

    A program minimises w'Qw/2 + b'w subject to (w, 1) = X'u and 0 ≤ u ≤ 1. Q is (B, n, d, d) and b is (B, n, d). Row j
    of X (B, m, d + 1) is (point j, 1) times that point's cap, the largest weight that it may have in the average.
    """

    Q: Tensor
    b: Tensor
    X: Tensor

    def conditions(self, u: Tensor, nu: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the Lagrangian (B, n, 1), its gradient in `u` (B, n, m), and its gradient in `nu` (B, n, 1).

        `u` holds each point's weight as a share of its cap. `nu` is the multiplier of the constraint that the weights
        sum to 1, so the last gradient is their sum less 1.
        """
        moments = u @ self.X
        w, surplus = moments[..., :-1], moments[..., -1:] - 1
        gradient = apply(self.Q, w) + self.b
        value = ((gradient + self.b) * w).sum(2, keepdim=True) / 2 + nu * surplus
        return value, torch.cat([gradient, nu], 2) @ self.X.mT, surplus


class _NewtonSystem:
    """The Newton system of an interior-point step for `programs`, factorised once by the Woodbury identity.

    `stiffness` (B, n, m) is the curvature of the barriers on the bounds of u. The equations for the steps du and dν are
    (X diag(Q, 0) X' + diag(stiffness)) du + caps·dν = rhs and caps'du = −surplus, with u, X and Q as in `_Programs`.
    """

    def __init__(self, programs: _Programs, stiffness: Tensor) -> None:
        self.X = X = programs.X.detach()
        d = X.shape[2] - 1
        self.give = 1 / stiffness
        self.Q = pad(programs.Q.detach(), (0, 1, 0, 1))
        self.Q[..., d, d] = 1
        moments = (self.give @ (X[..., None] * X[..., None, :]).flatten(2)).unflatten(2, (d + 1, d + 1))
        matrix = self.Q @ moments
        matrix.diagonal(0, 2, 3)[..., :d] += 1
        self.factor = torch.linalg.lu_factor_ex(matrix)[:2]

    def solve(self, rhs: Tensor, surplus: Tensor) -> tuple[Tensor, Tensor]:
        """Return the steps of u (B, n, m) and of the multiplier ν (B, n, 1). `surplus` is the weights' sum less 1."""
        reduced = apply(self.Q, (self.give * rhs) @ self.X) + pad(surplus, (self.X.shape[2] - 1, 0))
        force = torch.linalg.lu_solve(*self.factor, reduced[..., None])[..., 0]
        return self.give * (rhs - force @ self.X.mT), force[..., -1:]


def minimise_over_averages(
    H: Tensor, slopes: Tensor, points: Tensor, caps: Tensor, max_steps: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For each i, minimise e'H_i e + slopes_i'e, where e = Σ a_j points_j − points_i, Σ a_j = 1 and 0 ≤ a ≤ caps.

    H is (B, m, d, d), `slopes` and `points` are (B, m, d), and `caps` is (B, m) with a sum of at least 1. Returns three
    (B, m) tensors: the minima, which have first and second derivatives, a bound on each one's error, and the mask of
    the programs that converged.
    """
    # A cap above 1 never binds, and a sum of exactly 1 leaves no interior to start from.
    caps = caps.clamp(max=2)
    caps = caps * ((1 + 1e-9) / caps.sum(1, keepdim=True)).clamp(min=1)
    mean = ((caps / caps.sum(1, keepdim=True))[:, None] @ points).detach()
    spread = ((points.detach() - mean).norm(dim=2) * (caps > 0)).amax(1)[:, None, None]
    # Points that agree to nine digits differ by a solver's error only.
    spread = spread.maximum(1e-9 * mean.norm(dim=2, keepdim=True))
    spread = torch.where(spread > 0, spread, 1)
    shift = mean - points
    bend = apply(H, shift)
    at_mean = ((bend + slopes) * shift).sum(2)
    Q, b = 2 * H * spread[..., None] ** 2, (2 * bend + slopes) * spread
    scale = (Q.diagonal(0, 2, 3).mean(2) + b.norm(dim=2)).detach()
    unit = torch.where(scale > 0, scale, 1)
    Q, b = Q / unit[..., None, None], b / unit[..., None]
    X = caps[..., None] * pad((points - mean) / spread, (0, 1), value=1.0)
    block = max(1, BLOCK // max(1, caps.numel()))
    parts = [
        _minimise(_Programs(*part, X), max_steps) for part in zip(Q.split(block, 1), b.split(block, 1), strict=True)
    ]
    value, gap = (torch.cat(tensors, 1)[..., 0] for tensors in zip(*parts, strict=True))
    return at_mean + scale * value, scale * gap.clamp(min=GOAL) * 10, gap < ACCEPTED


def _minimise(programs: _Programs, max_steps: int) -> tuple[Tensor, Tensor]:
    """Return each program's minimum, with first and second derivatives, and its duality gap, both (B, n, 1)."""
    u, nu, stiffness, gap = untracked_batch(lambda *data: _iterate(_Programs(*data), max_steps), *programs)
    # At a fixed solution the Lagrangian has the minimum's first derivatives (the envelope theorem). Half a Newton
    # step along the change in its slopes is zero to first order, and supplies the second derivatives.
    value, slope, surplus = programs.conditions(u, nu)
    if tracked(value):
        slope, surplus = slope - slope.detach(), surplus - surplus.detach()
        du, d_nu = _NewtonSystem(programs, torch.where(gap < ACCEPTED, stiffness, 1)).solve(-slope, surplus)
        value = value + ((slope * du).sum(2, keepdim=True) + surplus * d_nu) / 2
    return value, gap


def _iterate(programs: _Programs, max_steps: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Run Mehrotra's interior-point method, and return each program's iterate with the least duality gap.

    The iterate is the variables u, the multiplier ν of their sum, the barriers' curvature at u, and the gap.
    """
    caps = programs.X[:, None, :, -1]
    total = caps.sum(2, keepdim=True)
    # Each bound's barrier counts as its cap does, so padding has no effect on the path.
    omega = (caps / total).clamp(min=1e-30)
    u = (1 / total).expand(-1, programs.b.shape[1], caps.shape[2])
    room = torch.stack([u, 1 - u])
    nu = torch.zeros_like(u[..., :1])
    slope = programs.conditions(u, nu)[1]
    price = torch.stack([slope, -slope]).clamp(min=0) + 0.1 * omega / room
    best = u, nu, torch.ones_like(u), torch.full_like(nu, torch.inf)
    for _ in range(max_steps + 1):
        u, stiffness = room[0], (price / room).sum(0)
        _, slope, surplus = programs.conditions(u, nu)
        # What the linearised Lagrangian could still gain at a corner of the box: a bound on the error for any ν.
        gap = torch.where(slope > 0, slope * u, -slope * room[1]).sum(2, keepdim=True) + surplus.abs()
        better = (gap < best[3]) & (best[3] > GOAL)
        u_best, nu_best, stiffness_best, gap_best = (
            torch.where(better, new, old) for new, old in zip((u, nu, stiffness, gap), best, strict=True)
        )
        best = u_best, nu_best, stiffness_best, gap_best
        if not ((gap_best > GOAL) & (better | (gap_best >= ACCEPTED)) & gap.isfinite()).any():
            break
        room, price, nu = _advance(_NewtonSystem(programs, stiffness), room, price, nu, slope, surplus, omega)
    return best


def _advance(
    system: _NewtonSystem, room: Tensor, price: Tensor, nu: Tensor, slope: Tensor, surplus: Tensor, omega: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Take one predictor-corrector step, and return the new `room`, `price` and `nu`.

    `room` (2, B, n, m) is the variables' distance to their lower and upper bounds, and `price` holds the multipliers of
    those bounds. `nu` is the multiplier of the constraint that the weights sum to 1, and `surplus` is their sum less 1.
    `slope` is the Lagrangian's gradient in the variables, and `omega` weights each variable's barrier.
    """

    def direction(target: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        push = target / room
        du, d_nu = system.solve(push[0] - push[1] - slope, surplus)
        d_room = torch.stack([du, -du])
        rate = d_room / room
        d_price = push - price * (1 + rate)
        worst = torch.minimum(rate, d_price / price).amin((0, 3))[..., None]
        return d_room, d_price, d_nu, (-0.99 / worst.clamp(max=-0.99))

    d_room, d_price, _, t = direction(room.new_zeros(()))
    gap = (room * price).sum((0, 3))[..., None]
    predicted = ((room + t * d_room) * (price + t * d_price)).sum((0, 3))[..., None]
    tau = ((predicted / gap) ** 3 * gap / 2).clamp(min=GOAL / 10)
    d_room, d_price, d_nu, t = direction(tau * omega - t * d_room * d_price)
    return room + t * d_room, price + t * d_price, nu + t * d_nu
