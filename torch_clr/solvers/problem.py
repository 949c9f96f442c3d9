"""What the stages ask of a back end, and what both back ends share: the SDP's data in well-scaled units."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from torch_clr.stored.pickles import public

# H's diagonal is raised by this share, a little over its rounding error. Along a duplicated column that error is all
# the curvature there is, and if it is negative it can outweigh λ.
RIDGE = 4e-15
MOST_MATRICES = 2**14  # cuSOLVER refuses the eigenproblems of more than about 32,000 matrices in a call


@public("torch_clr.solvers")
@dataclass(frozen=True, eq=False)
class SolverResult:
    """A back end's answer to a batch of problems.

    Attributes
    ----------
    offsets : Tensor (B, m, d)
        Each term's coefficients less the centre, v_i.
    ellipsoid : Tensor (B, d, d)
        The matrix Y of the ellipsoid that contains every offset.
    converged : Tensor (B,) bool
        False where the problem went unsolved. Its values must still be finite.
    """

    offsets: Tensor
    ellipsoid: Tensor
    converged: Tensor


@runtime_checkable
class Solver(Protocol):
    """Any callable that minimises Σ (v_i' H_i v_i − 2 g_i' v_i) + λ tr Y subject to v_i v_i' ⪯ Y.

    Parameters
    ----------
    hessians : Tensor (B, m, d, d) float64
        H, symmetric and positive semidefinite. A term with H = 0 and g = 0 is padding.
    pulls : Tensor (B, m, d) float64
        g, the linear part of each term's loss.
    trace_penalty : Tensor (B,) float64
        λ > 0.
    warm_start : Tensor (B, m, d) float64, or None
        A guess at the offsets v, which a solver is free to ignore.
    """

    def __call__(
        self, hessians: Tensor, pulls: Tensor, trace_penalty: Tensor, warm_start: Tensor | None = None, /
    ) -> SolverResult:
        """Solve a batch of programs.

        Returns
        -------
        SolverResult
            A problem that goes unsolved is marked in `converged`, and does not raise.
        """


class Problem(NamedTuple):
    """A batch of SDPs, each to minimise Σ (v_i'H_i v_i − 2 g_i'v_i) + λ tr Y subject to v_i v_i' ⪯ Y.

    H is (B, m, d, d), g is (B, m, d), and `lam` is λ (B,). `share` (B, m) is the magnitude of each term's H and g
    relative to the largest term's, and is 0 for padding.
    """

    H: Tensor
    g: Tensor
    lam: Tensor
    share: Tensor

    def barrier_weights(self) -> Tensor:
        """Return the (B, m) weight ω of each term's log barrier, which is its `share`, kept above zero.

        With these weights, small terms are solved as accurately as large ones.
        """
        return self.share.clamp(min=1e-14)

    def detached_unless(self, keep: Tensor) -> "Problem":
        """Return the same problems, with no gradient, not even a NaN, reaching those outside `keep` (B,)."""
        return Problem(*(detached_unless(keep, tensor) for tensor in self))


@dataclass(frozen=True, eq=False)
class Units:
    """What is needed to take the solutions of rescaled SDPs back to the caller's units. Each field is (B,).

    `length` multiplies the offsets. `finite` marks the problems with finite data and a positive penalty. `posed` marks
    those of them that needed solving, since their answer is not simply zero.
    """

    length: Tensor
    finite: Tensor
    posed: Tensor

    def restore(self, offsets: Tensor, ellipsoid: Tensor, converged: Tensor) -> SolverResult:
        """Return the solution as a `SolverResult` in the caller's units.

        A problem that did not converge passes no gradient, and one with non-finite values gets zeros.
        """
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
    """Return the SDPs rescaled so that the largest H_i and the solution are of order one, and the `Units` used.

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


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return `torch.linalg.eigh` of (..., d, d) matrices, computed in chunks if they are many."""
    if matrices.shape[:-2].numel() <= MOST_MATRICES:
        return torch.linalg.eigh(matrices)
    values, vectors = zip(*map(torch.linalg.eigh, matrices.flatten(0, -3).split(MOST_MATRICES)), strict=True)
    return torch.cat(values).view(matrices.shape[:-1]), torch.cat(vectors).reshape(matrices.shape)


def eigvalsh(matrices: Tensor) -> Tensor:
    """Return `torch.linalg.eigvalsh` of (..., d, d) matrices, computed in chunks if they are many."""
    if matrices.shape[:-2].numel() <= MOST_MATRICES:
        return torch.linalg.eigvalsh(matrices)
    chunks = matrices.flatten(0, -3).split(MOST_MATRICES)
    return torch.cat([torch.linalg.eigvalsh(some) for some in chunks]).view(matrices.shape[:-1])
