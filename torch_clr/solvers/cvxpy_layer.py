"""The reference back end: the SDP as a cvxpylayers layer."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from torch_clr.solvers.interface import SolverResult
from torch_clr.solvers.problem import scaled
from torch_clr.solvers.trust_region import best_inside
from torch_clr.support.checks import require_count, require_positive
from torch_clr.support.transforming import transformed, uncompiled

# SCS's tolerance is absolute, so it leaves a term that is this much smaller than the largest one loosely placed.
LIGHT_SHARE = 1e-3


@dataclass(frozen=True, kw_only=True)
class CvxpyLayersSolver:
    """The `Solver` named "cvxpylayers": SCS through cvxpylayers, on the CPU, with first derivatives only.

    Parameters
    ----------
    tolerance : float
        SCS's `eps`. An answer counts as converged if it meets the optimality conditions to 100 times this.
    max_steps : int
        SCS's `max_iters`.
    max_entries : int
        A problem with more than this many entries m·d² in its matrices H is refused.
    """

    tolerance: float = 1e-8
    max_steps: int = 100_000
    max_entries: int = 200_000

    def __post_init__(self) -> None:
        require_positive("tolerance", self.tolerance)
        require_count("max_steps", self.max_steps)
        require_count("max_entries", self.max_entries)

    def check_size(self, problems: int, terms: int, dim: int) -> None:
        """Raise ValueError if a batch of this size is past the limits."""
        if terms * dim**2 > self.max_entries:
            raise ValueError(
                f"{terms} terms in {dim} dimensions make {terms * dim**2} entries, and max_entries is "
                f'{self.max_entries}: pass solver="native", or solver=CvxpyLayersSolver(max_entries=...)'
            )

    @uncompiled
    def __call__(
        self, hessians: Tensor, pulls: Tensor, trace_penalty: Tensor, warm_start: Tensor | None = None
    ) -> SolverResult:
        self.check_size(*pulls.shape)
        # Imported here so that the default path never loads cvxpy.
        from torch_clr.solvers.cone_program import solve

        problem, units = scaled(hessians, pulls, trace_penalty)
        if transformed(*problem) or any(unpack_dual(tensor).tangent is not None for tensor in problem):
            raise NotImplementedError(
                'cvxpylayers has no torch.func or forward mode: use solver="native", or torch.autograd.grad'
            )
        H, g, lam, share = (tensor.cpu() for tensor in problem)
        with torch.device("cpu"):
            offsets, ellipsoid, converged = torch.zeros_like(g), torch.zeros_like(H[:, 0]), torch.zeros_like(lam).bool()
            # One problem at a time, so that a failure loses only that one, and its padding can be left out.
            for item in units.posed.nonzero().view(-1).tolist():
                live = share[item] > 0
                v, Y, converged[item] = solve(H[item, live], g[item, live], lam[item], self.tolerance, self.max_steps)
                offsets[item, live], ellipsoid[item] = v, Y
                light = live & (share[item] < LIGHT_SHARE)
                if light.any() and Y.trace() > 0:
                    offsets[item, light] = best_inside(H[item, light], g[item, light], Y)
        return units.restore(*(tensor.to(pulls.device) for tensor in (offsets, ellipsoid, converged)))
