"""Program (1) in CVXPY with Clarabel: the peer that the solver's speed and accuracy are measured against."""

import statistics
import time
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import torch
from torch import Tensor

import torch_clr as clr


class PeerSolution(NamedTuple):
    """The optimal value, and the CPU time of the call to Clarabel, which leaves out CVXPY's compilation."""

    objective: float
    seconds: float


def paper_problem(seed: int = 0, rows: int = 100_000) -> tuple[clr.TermLosses, float]:
    """The first program of the paper's experiment: its losses (m = 98, d = 10) and λ = √(8μ′)·N′tS/r."""
    data = clr.datasets.planted(rows=rows, attributes=7, dim=10, n_terms=4, mu=0.5, noise=10.0, seed=seed)
    losses = clr.Rows.of(data.x, data.y.double(), data.z.double()).losses(clr.Terms.up_to(7, 2))
    duplicated = float(losses.sizes.sum())
    return losses, (8 * 0.5 * rows / duplicated) ** 0.5 * duplicated * 4 * 0.1 / 100


def objective(losses: clr.TermLosses, trace_penalty: float, weights: Tensor, ellipsoid: Tensor) -> float:
    """Σ |t_i| f_i(w_i) + λ tr Y for one problem."""
    return float((losses.sizes * losses.at(weights)).sum() + trace_penalty * ellipsoid.trace())


def solve_with_clarabel(losses: clr.TermLosses, trace_penalty: float, center: Tensor | None = None) -> PeerSolution:
    """Solve one problem as the paper states it, with a semidefinite block for each term, at Clarabel's defaults."""
    scale = float(losses.sizes.max())
    A = (losses.matrices * losses.sizes[:, None, None]).double().numpy(force=True) / scale
    m, d = len(A), A.shape[1] - 1
    origin = (torch.zeros(d) if center is None else center).numpy(force=True)
    W, Y = cp.Variable((m, d)), cp.Variable((d, d), symmetric=True)
    fit = sum(cp.quad_form(W[i], A[i, 1:, 1:], assume_PSD=True) + 2 * A[i, 0, 1:] @ W[i] for i in range(m))
    offsets = [W[i : i + 1] - origin[None] for i in range(m)]
    problem = cp.Problem(
        cp.Minimize(fit + A[:, 0, 0].sum() + trace_penalty / scale * cp.trace(Y)),
        [cp.bmat([[Y, v.T], [v, np.ones((1, 1))]]) >> 0 for v in offsets],
    )
    compiled, chain, inverse = problem.get_problem_data("CLARABEL", solver_opts={})
    began = time.process_time()
    solution = chain.solve_via_data(problem, compiled, solver_opts={"max_threads": 1})
    seconds = time.process_time() - began
    problem.unpack_results(solution, chain, inverse)
    return PeerSolution(problem.value * scale, seconds)


def clarabel_seconds(repeats: int = 3) -> float:
    """Clarabel's own median time for one solve at m = 98, d = 10: the unit of the speed figures."""
    return statistics.median(solve_with_clarabel(*paper_problem(seed)).seconds for seed in range(repeats))
