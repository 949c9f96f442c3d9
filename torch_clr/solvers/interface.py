"""What the stages ask of a back end."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from torch_clr.stored.pickles import public


@public("torch_clr.solvers")
@dataclass(frozen=True, eq=False)
class SolverResult:
    """A back end's answer to a batch of problems.

    Attributes
    ----------
    offsets : Tensor (B, m, d)
        Each term's v_i, its weights less the centre.
    ellipsoid : Tensor (B, d, d)
        Y.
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
        g.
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
