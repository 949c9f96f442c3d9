"""The SDP's data in well-scaled units, and each term's best point inside a given ellipsoid."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_clr.solvers.interface import SolverResult

# H's diagonal is raised by this share, a little over its rounding error. Along a duplicated column that error is all
# the curvature there is, and if it is negative it can outweigh λ.
RIDGE = 4e-15
BISECTIONS = 60


class Problem(NamedTuple):
    """A batch of SDPs: H (B, m, d, d), g (B, m, d), λ (B,), and each term's size (B, m) relative to the largest."""

    H: Tensor
    g: Tensor
    lam: Tensor
    share: Tensor

    def barrier_weights(self) -> Tensor:
        """Return the (B, m) weights ω of the barriers, by size, so that light terms are solved as well as heavy."""
        return self.share.clamp(min=1e-14)

    def detached_unless(self, keep: Tensor) -> "Problem":
        """Return the same problems, with no gradient, not even a NaN, reaching those outside `keep` (B,)."""
        return Problem(*(detached_unless(keep, tensor) for tensor in self))


@dataclass(frozen=True, eq=False)
class Units:
    """The scale factors that take a solution back to the caller's units."""

    length: Tensor
    finite: Tensor
    posed: Tensor

    def restore(self, offsets: Tensor, ellipsoid: Tensor, converged: Tensor) -> SolverResult:
        """Undo the scaling. Unsolved problems get finite values and no gradient."""
        length = torch.where(self.posed, self.length, 0)[:, None, None]
        offsets, ellipsoid = offsets * length, ellipsoid * length * length
        finite = self.finite & (offsets.sum((1, 2)) + ellipsoid.sum((1, 2))).isfinite()
        converged = finite & (converged | ~self.posed)
        offsets, ellipsoid = (
            torch.where(converged[:, None, None], tensor, torch.where(finite[:, None, None], tensor.detach(), 0))
            for tensor in (offsets, ellipsoid)
        )
        return SolverResult(offsets, ellipsoid, converged)


def detached_unless(keep: Tensor, tensor: Tensor) -> Tensor:
    return torch.where(keep.view(-1, *[1] * (tensor.ndim - 1)), tensor, tensor.detach())


def scaled(H: Tensor, g: Tensor, lam: Tensor) -> tuple[Problem, Units]:
    """Rescale each problem so that its stiffest term and its offsets are of order one.

    Padding has no say in the units. A problem with non-finite data, or with g = 0, whose answer is zero, is replaced
    by a harmless one, so that the back ends meet neither.
    """
    stiffness, pull, penalty = H.detach().diagonal(0, 2, 3).abs().mean(2), g.detach().abs().amax(2), lam.detach()
    live = (stiffness > 0) | (pull > 0)
    curvature = stiffness.amax(1) + penalty / live.sum(1).clamp(min=1)
    force = pull.amax(1)
    length = force / curvature
    finite = (H.detach().sum((1, 2, 3)) + length + curvature).isfinite() & (penalty > 0)
    posed = finite & (length > 0)
    live = live & posed[:, None]
    curvature, force, length = (torch.where(posed, unit, 1) for unit in (curvature, force, length))
    stand_in = (~posed).to(g.dtype)
    share = torch.where(live, torch.maximum(stiffness / curvature[:, None], pull / force[:, None]), stand_in[:, None])
    ridge = 1 + RIDGE * torch.eye(g.shape[2], dtype=g.dtype, device=g.device)
    problem = Problem(
        torch.where(live[..., None, None], H, 0) * (ridge / curvature[:, None, None, None]),
        torch.where(live[..., None], g, stand_in[:, None, None]) / force[:, None, None],
        torch.where(posed, lam, 1) / curvature,
        share / share.amax(1, keepdim=True),
    )
    return problem, Units(length, finite, posed)


def best_inside(H: Tensor, g: Tensor, Y: Tensor) -> Tensor:
    """Minimise v'H_i v − 2g_i'v subject to vv' ⪯ Y, for H (m, d, d), g (m, d) and Y (d, d), which may be singular.

    The answer is v = Yu with u = (HY + αI)⁻¹g, at the least α for which u'Yu ≤ 1. It has first derivatives.
    """
    eye = torch.eye(len(Y), dtype=Y.dtype, device=Y.device)
    with torch.no_grad():
        values, vectors = torch.linalg.eigh(Y)
        L = vectors * values.clamp(min=0).sqrt()
        curvatures, axes = torch.linalg.eigh(L.mT @ H @ L)
        curvatures, pulls = curvatures.clamp(min=0), ((g @ L)[:, None] @ axes)[:, 0]
        alpha = pulls.norm(dim=1, keepdim=True) + curvatures[:, -1:] + torch.finfo(Y.dtype).tiny
        low = least = 1e-10 * alpha
        for _ in range(BISECTIONS):
            middle = low.sqrt() * alpha.sqrt()
            outside = (pulls / (curvatures + middle)).norm(dim=1, keepdim=True) > 1
            low, alpha = torch.where(outside, middle, low), torch.where(outside, alpha, middle)
        decline = 2 * (pulls**2 / (curvatures + alpha) ** 3).sum(1, keepdim=True)
        decline = torch.where(low > least, decline, torch.inf)
    HY = H @ (Y + (L @ L.mT - Y).detach())
    u = torch.linalg.solve(HY + alpha[..., None] * eye, g)
    reach = (u @ Y * u).sum(1, keepdim=True)
    # A Newton step of length zero, which gives α its derivative where the constraint binds.
    alpha = alpha + (reach - reach.detach()) / decline
    return torch.linalg.solve(HY + alpha[..., None] * eye, g) @ (Y + (L @ L.mT - Y).detach())
