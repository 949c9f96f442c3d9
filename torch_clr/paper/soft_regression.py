"""Soft regression: program (1), Algorithm 2, and Algorithm 1, which alternates between the two.

Program (1) gives each term its own coefficients, all within one ellipsoid. Algorithm 2 down-weights the terms that no
average of the others fits. Algorithm 1 repeats both until the ellipsoid is small.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_clr.losses import TermLosses
from torch_clr.paper.term_inputs import TermInputs
from torch_clr.solvers import CvxpyLayersSolver, Solver, StructuredSolver
from torch_clr.solvers.capped_simplex import minimise_over_averages
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.checks import require, require_count
from torch_clr.support.transforming import refuse_vmap, uncompiled

# A term with c = 0 has no determined weights. With this floor it gets their limit: its best point in the ellipsoid.
OUTLIER_FLOOR = 1e-8
# Excess losses this close to the largest one, relative to it, tie with it: their terms are all removed.
TIE = 1e-7
_UNSOLVED = "put the predictors on one scale, or pass a solver with a larger max_steps or tolerance"


@stored_part
@dataclass(frozen=True, eq=False)
class SDPSolution:
    """The solution of program (1), the soft-regression SDP.

    Attributes
    ----------
    weights : Tensor (..., m, d)
        Each term's coefficients ŵ_i. A term of size 0 gets the centre.
    ellipsoid : Tensor (..., d, d)
        The matrix Ŷ of the ellipsoid about the centre that contains every ŵ_i.
    converged : Tensor (...) bool
        Where False, the values are finite but not optimal, and pass no gradient through the solve.
    """

    weights: Tensor
    ellipsoid: Tensor
    converged: Tensor


@public("torch_clr")
class SoftRegressionSDP(nn.Module):
    """Solve program (1): minimise Σ c_i |t_i| f_i(w_i) + λ tr Y subject to (w_i − o)(w_i − o)' ⪯ Y.

    Term i has the size |t_i|, the mean loss f_i and the outlier weight c_i. It gets its own coefficients w_i, and the
    penalty λ on the trace of the ellipsoid Y shrinks them all towards the centre o.

    Parameters
    ----------
    solver : "native", "cvxpylayers" or a `torch_clr.solvers.Solver`

    Examples
    --------
    One term with loss (w − 2)² and λ = 1 settles halfway between its own fit and the centre:

    >>> losses = TermLosses(torch.tensor([[[4.0, -2.0], [-2.0, 1.0]]]), torch.ones(1))
    >>> SoftRegressionSDP()(losses, 1.0).weights
    tensor([[1.]])
    """

    def __init__(self, solver: str | Solver = "native") -> None:
        super().__init__()
        self.solver = as_solver(solver)

    @uncompiled
    def forward(
        self,
        losses: TermLosses,
        trace_penalty: Tensor | float,
        outlier_weights: Tensor | None = None,
        center: Tensor | None = None,
        *,
        warm_start: Tensor | None = None,
    ) -> SDPSolution:
        """Solve a batch of programs. Leading dimensions broadcast, and all but `warm_start` take gradients.

        Parameters
        ----------
        losses : TermLosses
            Matrices (..., m, d+1, d+1) and sizes |t_i| (..., m). A term of size 0 is padding.
        trace_penalty : float or Tensor (...)
            The penalty λ > 0 on the trace of the ellipsoid.
        outlier_weights : Tensor (..., m), optional
            The factors c_i ≥ 0 on the terms' losses; ones by default.
        center : Tensor (..., d), optional
            The centre o of the ellipsoid; the origin by default.
        warm_start : Tensor (..., m, d), optional
            The `weights` of a similar problem. It changes the number of steps, not the answer.

        Returns
        -------
        SDPSolution
            Each term's `weights` (..., m, d), the `ellipsoid` Y (..., d, d), and `converged` (...).

        Raises
        ------
        ValueError
            If a shape or a value is invalid, or the batch is past the solver's limits.
        """
        inputs = TermInputs(
            losses, trace_penalty=trace_penalty, outlier_weights=outlier_weights, center=center, warm_start=warm_start
        )
        check_size(self.solver, *inputs.size)
        optional = map(inputs.get, ("outlier_weights", "center", "warm_start"))
        solution = _solve_program(self.solver, inputs.losses(convex=True), inputs["trace_penalty"], *optional)
        inputs.warn_of(~solution.converged, "soft regression did not converge", _UNSOLVED)
        return inputs.output(solution)

    def extra_repr(self) -> str:
        return f"solver={self.solver!r}"


def as_solver(solver: str | Solver) -> Solver:
    """Return the back end that a name stands for, or the object itself. Anything else raises a ValueError."""
    if solver == "native":
        return StructuredSolver()
    if solver == "cvxpylayers":
        return CvxpyLayersSolver()
    if isinstance(solver, str | type) or not callable(solver):
        raise ValueError(f'solver must be "native", "cvxpylayers" or a Solver object, got {solver!r}')
    return solver


def check_size(solver: Solver, problems: int, terms: int, dim: int) -> None:
    """Raise a ValueError if the solver has limits and a batch of this size is past them."""
    if hasattr(solver, "check_size"):
        solver.check_size(problems, terms, dim)


def most_problems(solver: Solver, problems: int, terms: int, dim: int) -> int:
    """Return the number `problems`, halved until the solver accepts a batch of that size, but at least 1."""
    while problems > 1:
        try:
            check_size(solver, problems, terms, dim)
            break
        except ValueError:
            problems //= 2
    return problems


def _solve_program(
    solver: Solver,
    losses: TermLosses,
    trace_penalty: Tensor,
    outlier_weights: Tensor | None,
    center: Tensor | None,
    warm_start: Tensor | None,
) -> SDPSolution:
    """Solve program (1) for checked float64 inputs with one batch dimension.

    The sizes, the outlier weights and the centre are first folded into each term's quadratic.
    """
    live = losses.sizes > 0
    mass = torch.where(live, losses.sizes, 0)
    if outlier_weights is not None:
        largest = (outlier_weights.detach() * live).amax(1, keepdim=True)
        mass = mass * outlier_weights.maximum(OUTLIER_FLOOR * torch.where(largest > 0, largest, 1))
    H, g = losses.matrices[..., 1:, 1:], -losses.matrices[..., 1:, 0]
    origin = g.new_zeros(()) if center is None else center[:, None]
    if center is not None:
        g = g - (H @ origin[..., None])[..., 0]
    if not len(g):
        return SDPSolution(g, H[:, 0], live[:, 0])
    guess = None if warm_start is None else (warm_start - origin).detach()
    result = solver(mass[..., None, None] * H, mass[..., None] * g, trace_penalty, guess)
    return SDPSolution(torch.where(live[..., None], result.offsets, 0) + origin, result.ellipsoid, result.converged)


@stored_part
@dataclass(frozen=True, eq=False)
class Reweighting:
    """One update of the outlier weights.

    Attributes
    ----------
    outlier_weights : Tensor (..., m)
        The new factor c_i on each term's loss.
    excess_losses : Tensor (..., m)
        Each term's loss at the average of the terms' coefficients that suits it best (program (2)), less its loss at
        its own coefficients. This is the paper's z_i, and is 0 for a term of size 0.
    converged : Tensor (...) bool
        Whether a duality gap certifies all m programs. Where False, the outlier weights are unchanged.
    """

    outlier_weights: Tensor
    excess_losses: Tensor
    converged: Tensor


@public("torch_clr")
class OutlierReweighting(nn.Module):
    """Down-weight the terms that are fitted by no average of many terms' coefficients (Algorithm 2).

    Each outlier weight c_i is scaled by 1 − z_i/z_max, where z_i is the excess loss of term i at its best average.

    In that average term j counts for at most 2|t_j|/μN, so it must draw on terms that hold μN/2 rows together.

    Parameters
    ----------
    max_steps : int
        Interior-point steps, after which a problem is reported as not converged.
    """

    def __init__(self, *, max_steps: int = 60) -> None:
        super().__init__()
        require_count("max_steps", max_steps)
        self.max_steps = max_steps

    @uncompiled
    def forward(
        self, losses: TermLosses, weights: Tensor, outlier_weights: Tensor | None = None, *, good_mass: Tensor | float
    ) -> Reweighting:
        """Update the outlier weights of a batch. Leading dimensions broadcast, and all arguments take gradients.

        Parameters
        ----------
        losses : TermLosses
            Matrices (..., m, d+1, d+1) and sizes |t_i| (..., m). A term of size 0 is padding.
        weights : Tensor (..., m, d)
            Each term's coefficients ŵ, from program (1).
        outlier_weights : Tensor (..., m), optional
            The factors c_i ≥ 0 on the terms' losses; ones by default.
        good_mass : float or Tensor (...)
            μN, in the units of the sizes, and at most twice their sum.

        Returns
        -------
        Reweighting
            The new `outlier_weights` (..., m), and whether each problem's programs converged.

        Raises
        ------
        ValueError
            If a shape or a value is invalid, or `good_mass` is more than twice what the terms weigh.
        """
        inputs = TermInputs(losses, weights=weights, good_mass=good_mass, outlier_weights=outlier_weights)
        dtype = losses.matrices.dtype
        losses, weights, good_mass = inputs.losses(convex=True), inputs["weights"], inputs["good_mass"]
        feasible = (good_mass <= 2 * losses.sizes.sum(1)).view(inputs.batch)
        require(feasible, "good_mass", good_mass.view(inputs.batch), "at most twice the total size", feasible.ndim)
        c = torch.ones_like(losses.sizes) if outlier_weights is None else inputs["outlier_weights"]

        live = losses.sizes > 0
        H = losses.matrices[..., 1:, 1:]
        slopes = 2 * (losses.matrices[..., 1:, 0] + (H @ weights[..., None])[..., 0])
        caps = torch.where(live, 2 * losses.sizes / good_mass[:, None], 0)
        excess, error, certified = minimise_over_averages(H, slopes, weights, caps, self.max_steps)
        excess, converged = torch.where(live, excess, 0), (certified | ~live).all(1)
        inputs.warn_of(~converged, "outlier reweighting did not converge", "raise its max_steps")

        # An excess within the error of either program is noise, which dividing by z_max would magnify.
        precision = max(1e-8, torch.finfo(dtype).eps)
        noise = error + precision * (losses.at(weights).abs() + slopes.norm(dim=2) * weights.norm(dim=2))
        z = torch.where((c > 0) & (excess > noise) & converged[:, None], excess, 0)
        z_max = z.amax(1, keepdim=True)
        kept = 1 - z / torch.where(z_max > 0, z_max, 1)
        # A term under the SDP's floor is already gone. Left above zero, it would set z_max and waste a round.
        removed = (kept < TIE) | (c * kept < OUTLIER_FLOOR * (c * live).amax(1, keepdim=True))
        return inputs.output(Reweighting(torch.where(removed & (z > 0), 0, c * kept), excess, converged))

    def extra_repr(self) -> str:
        return f"max_steps={self.max_steps}"


@stored_part
@dataclass(frozen=True, eq=False)
class SoftRegressionResult:
    """The last solution of program (1) in Algorithm 1, with the outlier weights that gave it.

    Attributes
    ----------
    weights : Tensor (..., m, d)
        Each term's coefficients ŵ_i. A term of size 0 gets the centre.
    ellipsoid : Tensor (..., d, d)
        The matrix Ŷ of the ellipsoid about the centre that contains every ŵ_i.
    outlier_weights : Tensor (..., m)
        The factor c_i, in [0, 1], on each term's loss in the last solve.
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
        """The terms' detached (..., m, d) coefficients, to pass as `warm_start` to a like problem with any centre."""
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
            The penalty λ > 0 on the trace of the ellipsoid.
        trace_bound : float or Tensor (...), optional
            The trace of the ellipsoid at which reweighting stops, the paper's 6r²/μ. Without it there is one solve.
        good_mass : float or Tensor (...), optional
            μN, in the units of the sizes. Needed with `trace_bound`.
        center : Tensor (..., d), optional
            The centre o of the ellipsoid; the origin by default.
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
        given = {"trace_bound": trace_bound, "good_mass": good_mass, "center": center, "warm_start": warm_start}
        given = {name: value for name, value in given.items() if value is not None}
        inputs = TermInputs(losses, trace_penalty=trace_penalty, **given)
        refuse_vmap("SoftRegression", losses.matrices, losses.sizes, trace_penalty, *given.values())
        check_size(self.solver, *inputs.size)
        result = self._rounds(inputs)
        inputs.warn_of(~result.converged, "soft regression did not converge", _UNSOLVED)
        advice = "raise trace_bound, trace_penalty or max_rounds"
        inputs.warn_of(result.converged & ~result.bound_met, "the ellipsoid stayed above trace_bound", advice)
        return inputs.output(result)

    def _rounds(self, inputs: TermInputs) -> SoftRegressionResult:
        """Run the loop of Algorithm 1, on a batch with one dimension."""
        losses, penalty, center = inputs.losses(convex=True), inputs["trace_penalty"], inputs.get("center")
        first = _solve_program(self.solver, losses, penalty, None, center, inputs.get("warm_start"))
        estimates, ellipsoid, converged = first.weights, first.ellipsoid, first.converged
        c, solves = torch.ones_like(losses.sizes), torch.ones_like(converged, dtype=torch.int64)
        if (bound := inputs.get("trace_bound")) is None:
            return SoftRegressionResult(estimates, ellipsoid, c, solves, converged, _trace(ellipsoid) <= torch.inf)
        # Program (2) has no feasible point if the terms weigh less than μN/2 together.
        improvable = 2 * losses.sizes.sum(1) >= (good_mass := inputs["good_mass"])
        for _ in range(self.max_rounds - 1):
            (items,) = (improvable & converged & (_trace(ellipsoid) > bound)).nonzero(as_tuple=True)
            if not len(items):
                break
            part = TermLosses(losses.matrices[items], losses.sizes[items])
            update = self.reweighting(part, estimates[items], c[items], good_mass=good_mass[items])
            origin = None if center is None else center[items]
            again = _solve_program(self.solver, part, penalty[items], update.outlier_weights, origin, estimates[items])
            improvable[items] = (update.outlier_weights != c[items]).any(1)
            solves[items] += 1
            c = c.index_copy(0, items, update.outlier_weights)
            estimates = estimates.index_copy(0, items, again.weights)
            ellipsoid = ellipsoid.index_copy(0, items, again.ellipsoid)
            converged = converged.index_copy(0, items, again.converged & update.converged)
        return SoftRegressionResult(estimates, ellipsoid, c, solves, converged, _trace(ellipsoid) <= bound)

    def extra_repr(self) -> str:
        return f"solver={self.solver!r}, max_rounds={self.max_rounds}"


def _trace(matrices: Tensor) -> Tensor:
    return matrices.detach().diagonal(0, 1, 2).sum(1)
