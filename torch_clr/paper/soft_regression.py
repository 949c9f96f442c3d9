"""Algorithm 1 of the paper: solve the SDP, and down-weight outlying terms until the ellipsoid is small."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_clr.losses import TermLosses
from torch_clr.paper.reweighting import OutlierReweighting
from torch_clr.paper.sdp import as_solver, check_size, solve, warn_unless_converged
from torch_clr.paper.term_inputs import TermInputs, read_inputs
from torch_clr.solvers import Solver
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.checks import require_count
from torch_clr.support.notices import warn_if_outermost
from torch_clr.support.transforming import refuse_vmap, uncompiled


@stored_part
@dataclass(frozen=True, eq=False)
class SoftRegressionResult:
    """The last solution of program (1) in Algorithm 1, with the outlier weights that gave it.

    Attributes
    ----------
    weights : Tensor (..., m, d)
        Each term's ŵ_i. A term of size 0 gets the centre.
    ellipsoid : Tensor (..., d, d)
        Ŷ.
    outlier_weights : Tensor (..., m)
        The c_i of the last solve.
    solves : Tensor (...) int64
        How many times the SDP was solved.
    converged : Tensor (...) bool
        Whether every solve and every reweighting converged.
    bound_met : Tensor (...) bool
        Whether tr Ŷ ≤ `trace_bound`.
    """

    weights: Tensor
    ellipsoid: Tensor
    outlier_weights: Tensor
    solves: Tensor
    converged: Tensor
    bound_met: Tensor

    @property
    def warm_start(self) -> Tensor:
        """The (..., m, d) start for a similar problem, whatever its centre. Index and scatter it by term."""
        return self.weights.detach()


@public("torch_clr")
class SoftRegression(nn.Module):
    """Algorithm 1: solve program (1), and down-weight outlying terms by Algorithm 2, until tr Ŷ is within a bound.

    Parameters
    ----------
    solver : "native", "cvxpylayers" or a `torch_clr.solvers.Solver`
    reweighting : nn.Module, optional
        Called as `OutlierReweighting` is, which is the default.
    max_rounds : int
        The most solves for one problem.
    """

    def __init__(
        self, solver: str | Solver = "native", *, reweighting: nn.Module | None = None, max_rounds: int = 50
    ) -> None:
        super().__init__()
        require_count("max_rounds", max_rounds)
        self.solver = as_solver(solver)
        self.reweighting = OutlierReweighting() if reweighting is None else reweighting
        self.max_rounds = max_rounds

    @uncompiled
    def forward(
        self,
        losses: TermLosses,
        trace_penalty: Tensor | float,
        *,
        trace_bound: Tensor | float | None = None,
        good_mass: Tensor | float | None = None,
        center: Tensor | None = None,
        warm_start: Tensor | None = None,
    ) -> SoftRegressionResult:
        """Run Algorithm 1 on a batch of problems, whose leading dimensions broadcast.

        The result is differentiable in `losses`, `trace_penalty`, `good_mass` and `center`, through every round, with
        the number of rounds held fixed.

        Parameters
        ----------
        losses : TermLosses
            Matrices (..., m, d+1, d+1) and sizes |t_i| (..., m). A term of size 0 is padding.
        trace_penalty : float or Tensor (...)
            λ > 0.
        trace_bound : float or Tensor (...), optional
            The paper's 6r²/μ. Without it there is one solve.
        good_mass : float or Tensor (...), optional
            μN, in the units of the sizes. Needed with `trace_bound`.
        center : Tensor (..., d), optional
            o; the origin by default.
        warm_start : Tensor (..., m, d), optional
            The `warm_start` of an earlier result. It changes the number of steps, not the answer.

        Returns
        -------
        SoftRegressionResult
            Each problem's last solution, with its outlier weights.

        Raises
        ------
        ValueError
            If a shape or a value is invalid, `trace_bound` comes without `good_mass`, or the batch is past the solver's
            limits.
        """
        if trace_bound is not None and good_mass is None:
            raise ValueError("good_mass must be given with trace_bound, got None")
        inputs = read_inputs(
            losses,
            {"trace_penalty": trace_penalty, "trace_bound": torch.inf if trace_bound is None else trace_bound},
            good_mass=good_mass,
            center=center,
            warm_start=warm_start,
        )
        refuse_vmap("SoftRegression", *inputs.tensors.values())
        check_size(self.solver, *inputs.size)
        estimates, ellipsoid, outlier_weights, solves, converged = self._rounds(inputs)
        bound_met = _trace(ellipsoid) <= inputs["trace_bound"]
        warn_unless_converged(converged, inputs)
        if (converged & ~bound_met).any():
            warn_if_outermost(
                f"the ellipsoid stayed above trace_bound{inputs.name_items(converged & ~bound_met)}: "
                "raise trace_bound, trace_penalty or max_rounds",
            )
        return SoftRegressionResult(
            *map(inputs.output, (estimates, ellipsoid, outlier_weights, solves, converged, bound_met))
        )

    def _rounds(self, inputs: TermInputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Run the loop of Algorithm 1. Return ŵ, Ŷ, c, the count of solves, and whether all of them converged."""
        losses, penalty, bound = inputs.losses(), inputs["trace_penalty"], inputs["trace_bound"]
        center, good_mass = inputs.get("center"), inputs.get("good_mass")
        first = solve(self.solver, losses, penalty, None, center, inputs.get("warm_start"))
        estimates, ellipsoid, converged = first.weights, first.ellipsoid, first.converged
        c, solves = torch.ones_like(losses.sizes), torch.ones_like(converged, dtype=torch.int64)
        if good_mass is None:
            return estimates, ellipsoid, c, solves, converged
        # Program (2) has no feasible point if the terms weigh less than μN/2 together.
        improvable = 2 * losses.sizes.sum(1) >= good_mass
        for _ in range(self.max_rounds - 1):
            (items,) = (improvable & converged & (_trace(ellipsoid) > bound)).nonzero(as_tuple=True)
            if not len(items):
                break
            part = TermLosses(losses.matrices[items], losses.sizes[items])
            update = self.reweighting(part, estimates[items], c[items], good_mass=good_mass[items])
            origin = None if center is None else center[items]
            again = solve(self.solver, part, penalty[items], update.outlier_weights, origin, estimates[items])
            improvable[items] = (update.outlier_weights != c[items]).any(1)
            solves[items] += 1
            c = c.index_copy(0, items, update.outlier_weights)
            estimates = estimates.index_copy(0, items, again.weights)
            ellipsoid = ellipsoid.index_copy(0, items, again.ellipsoid)
            converged = converged.index_copy(0, items, again.converged & update.converged)
        return estimates, ellipsoid, c, solves, converged

    def extra_repr(self) -> str:
        return f"solver={self.solver!r}, max_rounds={self.max_rounds}"


def _trace(matrices: Tensor) -> Tensor:
    return matrices.detach().diagonal(0, 1, 2).sum(1)
