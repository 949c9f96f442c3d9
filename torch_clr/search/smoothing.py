"""A cover for each row's expected cost. A cover for the observed costs overfits: it steers around single outliers."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_clr.losses import gram, quadratic_forms, solve
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.cover_goal import HARD, SHORTFALL, CoverGoal
from torch_clr.search.design import Design
from torch_clr.search.forest import expected_errors
from torch_clr.search.local import local_search
from torch_clr.search.objective import Fitted
from torch_clr.search.problems import EXACT, Problems, first_least
from torch_clr.support.records import take

_BANDWIDTH = 0.7  # thresholds are soft over this many times √N rows, so that none gains by hugging a costly region
_FIT_VARIANCE = 7.0  # the factor on the variance of the fit at a row, which also stands for the bias of extrapolating
_OBSERVED = 0.25  # the most that a row's observed cost counts beside its expected cost
_FEW_ROWS = 100  # the number of covered rows at which it counts half of that, and the penalty holds as it is given
_HEAVY_TAILS = 8.0  # the most that heavy tails multiply the penalty by


def smoothed_cover(problems: Problems, design: Design, fitted: Fitted, degree: float, penalty: float) -> ConditionBatch:
    """The (B, 1) cover for the expected cost of the average of (B, S) `fitted` equations, from the best of them.

    A cost is the power `degree` of an error. The average of several equations' errors overfits less than any one.
    """
    covered, errors = fitted.covered, problems.capped(fitted.errors, fitted.covered)
    means, squares = problems.mean(errors, covered), problems.mean(errors.square(), covered)
    errors, bandwidth, count = errors.mean(1), _BANDWIDTH * problems.rows.rsqrt(), problems.mu * problems.rows
    expected = expected_errors(problems.bins.softened(problems.ranked, bandwidth)[0], errors, problems.weight)
    noise = (squares - EXACT**2).mean(1, keepdim=True).clamp(min=0)
    variance = _FIT_VARIANCE * noise * _leverages(problems, design, covered).amin(1)
    observed = _OBSERVED * (1 - _FEW_ROWS / 2 / count).clamp(min=0)[:, None]
    costs = (expected.square() + variance) ** (degree / 2) * (1 - observed) + errors**degree * observed

    # Where a few rows carry the error, a literal gains more by chance, so the penalty grows with the square of the
    # errors' relative variance. With many rows the forest alone guards against chance, and the penalty falls.
    tails = ((squares / means.square()).mean(1) - 1).clamp(min=1).square().clamp(max=_HEAVY_TAILS)
    problems = replace(problems, rows=problems.rows / tails.square() * (count / _FEW_ROWS).sqrt())
    goal = CoverGoal(costs[:, None], penalty * degree / 2, bandwidth=bandwidth)
    found, values = local_search(problems, goal, fitted.conditions, fitted.valid)
    found = take(found, first_least(values)[:, None])
    # With its thresholds hard again, it may fall a little short.
    is_short = problems.mass(found.rows(problems.ranked)) < problems.needed[:, None] * (1 - SHORTFALL)
    repair = replace(goal, phases=[HARD], least_gain=torch.inf, bandwidth=None)
    return local_search(problems, repair, found, is_short)[0]


def _leverages(problems: Problems, design: Design, covered: Tensor) -> Tensor:
    """(B, S, N): at every row, the variance of a fit on the covered rows, as a multiple of the noise."""
    predictors = design.values[:, None, :, 1:]
    matrices = gram(predictors, covered * problems.weight[:, None])
    eye = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device).expand_as(matrices)
    # A tenth of a row keeps the variance finite in a direction that the covered rows lack.
    return quadratic_forms(predictors, solve(matrices + 0.1 * eye, eye)).clamp(min=0)
