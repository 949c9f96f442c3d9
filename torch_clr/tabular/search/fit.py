"""A linear fit that outliers and scarce rows don't wreck."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_clr.tabular.search.problem import Problem, first_least

# Each is (the weight that the whole table gets beside the covered rows, a ridge in rows).
PENALTIES = (
    (0.0, 0.0), (0.0, 0.01), (0.0, 0.1), (0.0, 1.0), (0.0, 4.0),
    (0.003, 0.0), (0.02, 0.1), (0.1, 0.1), (0.1, 3.0), (0.5, 1.0), (0.5, 10.0),
)  # fmt: skip
_BLOCK = 2**23


@dataclass(frozen=True, eq=False)
class Fit:
    """The (1 + d,) coefficients, and (N,) residuals of rows that the fit did not see: covered rows are left out."""

    weights: Tensor
    residuals: Tensor


class RobustFit(nn.Module):
    """Huber regression on the covered rows, with its slopes shrunk as far as leave-one-out errors ask.

    The intercept makes the mean residual 0, since the aim is still the squared error.

    Parameters
    ----------
    penalties : sequence of (float, float)
        The choices: a pull towards the slopes of the whole table, and a ridge. `[(0, 0)]` shrinks nothing.
    huber : float
        Residuals past this many standard deviations weigh less.
    rounds : int
        Of reweighting. With 0 and no penalty, this is least squares.
    """

    def __init__(self, penalties: Sequence[tuple[float, float]] = PENALTIES, huber: float = 1.5, rounds: int = 2):
        super().__init__()
        self.penalties, self.huber, self.rounds = tuple(penalties), huber, rounds

    def forward(self, problem: Problem, covered: Tensor) -> Fit:
        inside = covered.nonzero()[:, 0]
        design, target, weight = problem.design[inside], problem.target[inside], problem.weight[inside]
        share = weight / weight.sum()
        centre = share @ design[:, 1:]
        varies = (design != design[0]).any(0)
        design[:, 1:] = (design[:, 1:] - centre) * varies[1:]
        curvature, pull = self._priors(problem, varies)

        parts = max(_BLOCK // design.numel(), 1)
        trials = [
            _solve(design, target, weight, *prior)
            for prior in zip(curvature.split(parts), pull.split(parts), strict=True)
        ]
        weights, left_out = (torch.cat(tensors) for tensors in zip(*trials, strict=True))
        # A power below 2 keeps one wild row from making the choice.
        best = first_least(((left_out.abs().pow(1.5) @ share) + 1e-15).log())
        weights, left_out = weights[best], left_out[best]
        for _ in range(self.rounds):
            bend = self.huber * 1.25 * (left_out.abs() @ share) + 1e-15
            damped = weight * (bend / left_out.abs()).clamp(max=1)
            weights, left_out = (t[0] for t in _solve(design, target, damped, curvature[best, None], pull[best, None]))
        shift = share @ (target - design @ weights)
        weights[0] += shift - centre @ weights[1:]
        return Fit(weights, (problem.target - problem.design @ weights).index_copy_(0, inside, left_out - shift))

    def _priors(self, problem: Problem, varies: Tensor) -> tuple[Tensor, Tensor]:
        borrowed, ridge = torch.tensor(self.penalties, dtype=torch.float64).T
        slopes = torch.eye(problem.design.shape[1], dtype=torch.float64)
        slopes[0, 0] = 0
        # A slope that was borrowed for a column that the condition holds constant would only mislead a reader.
        kept = nn.functional.pad(varies, (0, 1), value=True)
        whole = problem.centred_gram * kept * kept[:, None]
        return borrowed[:, None, None] * whole[:-1, :-1] + ridge[:, None, None] * slopes, borrowed[:, None] * whole[
            :-1, -1
        ]


def _solve(design: Tensor, target: Tensor, weight: Tensor, curvature: Tensor, pull: Tensor) -> tuple[Tensor, Tensor]:
    """Weights (P, D) and leave-one-out residuals (P, n), for each of P priors."""
    weighted = design.T * weight
    matrix = weighted @ design + curvature
    # Collinear columns share their effect, and a column that is constant on these rows gets none.
    matrix.diagonal(dim1=1, dim2=2).mul_(1 + 1e-11).add_(1e-18 * weight.sum())
    factor = torch.linalg.cholesky_ex(matrix).L
    weights = torch.cholesky_solve((weighted @ target + pull)[..., None], factor)[..., 0]
    whitening = torch.linalg.solve_triangular(factor, torch.eye(len(weighted), dtype=factor.dtype), upper=False)
    leverage = (whitening @ design.T).square_().sum(1) * weight
    # A row that the fit must pass through has no residual, and yet the fit could not have predicted it.
    forced = leverage > 1 - 1e-6
    return weights, torch.where(forced, 1.0, (target - weights @ design.T) / (1 - leverage))


def leverages(problem: Problem, covered: Tensor) -> Tensor:
    """For every row, the variance of a fit on the covered rows there, as a multiple of the noise: (N,)."""
    matrix = problem.gram(covered)[:-1, :-1]
    matrix.diagonal().add_(0.1)
    return (torch.linalg.solve(matrix, problem.design.T).T * problem.design).sum(1)
