"""Back ends for the soft-regression SDP, and the protocol that one of your own must meet."""

from torch_clr.solvers.cvxpy_layer import CvxpyLayersSolver
from torch_clr.solvers.problem import Solver, SolverResult
from torch_clr.solvers.structured import StructuredSolver

__all__ = ["CvxpyLayersSolver", "Solver", "SolverResult", "StructuredSolver"]
