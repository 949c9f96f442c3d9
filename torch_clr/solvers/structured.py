"""The default back end: a batched interior-point method that uses the structure of the SDP."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.solvers.implicit import attached, has_derivatives
from torch_clr.solvers.interface import SolverResult
from torch_clr.solvers.interior_point import Stop, iterate
from torch_clr.solvers.matrix_free import MatrixFreeStepper, matrix_free_schur
from torch_clr.solvers.newton_system import Iterate, SchurMethod, Stepper, dense_schur, dense_stepper
from torch_clr.solvers.problem import Problem, scaled
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count, require_positive
from torch_clr.support.transforming import tracked, uncompiled, untracked_batch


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
        False passes no gradient, and skips the last steps, which only gradients need: half of a loose solve's.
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
