"""Program (1) of the paper: one solve of the soft-regression SDP."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_clr.losses import TermLosses
from torch_clr.paper.term_inputs import TermInputs, read_inputs
from torch_clr.solvers import CvxpyLayersSolver, Solver, StructuredSolver
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.notices import warn_if_outermost
from torch_clr.support.transforming import uncompiled

# A term with c = 0 has no determined weights. With this floor it gets their limit: its best point in the ellipsoid.
OUTLIER_FLOOR = 1e-8


@stored_part
@dataclass(frozen=True, eq=False)
class SDPSolution:
    """The solution of program (1), the soft-regression SDP.

    Attributes
    ----------
    weights : Tensor (..., m, d)
        Each term's ŵ_i. A term of size 0 gets the centre.
    ellipsoid : Tensor (..., d, d)
        Ŷ, which holds every ŵ_i − o.
    converged : Tensor (...) bool
        Where False, the values are finite but not optimal, and pass no gradient through the solve.
    """

    weights: Tensor
    ellipsoid: Tensor
    converged: Tensor


@public("torch_clr")
class SoftRegressionSDP(nn.Module):
    """Solve program (1): minimise Σ c_i |t_i| f_i(w_i) + λ tr Y subject to (w_i − o)(w_i − o)' ⪯ Y.

    Each term i gets its own coefficients w_i, and the ellipsoid Y shrinks them all towards the centre o.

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
            λ > 0.
        outlier_weights : Tensor (..., m), optional
            c_i ≥ 0; ones by default.
        center : Tensor (..., d), optional
            o; the origin by default.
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
        inputs = read_inputs(
            losses,
            {"trace_penalty": trace_penalty},
            outlier_weights=outlier_weights,
            center=center,
            warm_start=warm_start,
        )
        check_size(self.solver, *inputs.size)
        solution = solve(
            self.solver,
            inputs.losses(),
            inputs["trace_penalty"],
            inputs.get("outlier_weights"),
            inputs.get("center"),
            inputs.get("warm_start"),
        )
        warn_unless_converged(solution.converged, inputs)
        return SDPSolution(*map(inputs.output, (solution.weights, solution.ellipsoid, solution.converged)))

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
    """Return `problems`, halved until the solver accepts a batch of that many. The solver may still refuse one."""
    while problems > 1:
        try:
            check_size(solver, problems, terms, dim)
            break
        except ValueError:
            problems //= 2
    return problems


def solve(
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


def warn_unless_converged(converged: Tensor, inputs: TermInputs) -> None:
    if (items := inputs.failures(converged)) is not None:
        warn_if_outermost(
            f"soft regression did not converge{items}: put the predictors on one scale, "
            "or pass a solver with a larger max_steps or tolerance",
        )
