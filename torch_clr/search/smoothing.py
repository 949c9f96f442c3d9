"""A cover for costs that chance has less say in. One for the rows' own errors steers around single rows."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_clr.losses import gram, quadratic_forms, solve
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.design import Design
from torch_clr.search.forest import expected_errors
from torch_clr.search.local import HARD, CoverGoal, local_search
from torch_clr.search.policy import SearchPolicy
from torch_clr.search.problems import EXACT, Problems, first_least
from torch_clr.support.records import take

_OTHER_EQUATION = 3.0  # a guide with this many times the best one's error has another, and a mean would suit neither
_ROWS = 100  # the covered rows at which `smooth_charge` holds as it is given
_FEW_ROWS = 50  # with no more covered rows than this, their own costs would only lead a cover astray
_PRIOR_ROWS = 0.1  # keeps the leverage finite in a direction that the covered rows lack


def smoothed_cover(
    problems: Problems, design: Design, guides: ConditionBatch, errors: Tensor, degree: float, policy: SearchPolicy
) -> ConditionBatch:
    """The (B, 1) cover for what the fits on (B, S) `guides`, with their `errors`, cost on average."""
    covered = guides.rows(problems.ranked)
    own, squares = problems.mean(errors, covered), problems.mean(errors.square(), covered)
    share = (own <= _OTHER_EQUATION * own.amin(1, keepdim=True)).double()
    share = share / share.sum(1, keepdim=True)
    errors, blur = (share[:, None] @ errors)[:, 0], policy.blur * problems.rows.rsqrt()

    expected = expected_errors(problems.bins.softened(problems.ranked, blur)[0], errors, problems.weight, policy)
    noise = (share * (squares - EXACT**2)).sum(1, keepdim=True).clamp(min=0)
    risk = policy.risk * noise * _leverages(problems, design, covered).where(share[..., None] > 0, torch.inf).amin(1)
    own_share = policy.own_share * (1 - _FEW_ROWS / (problems.mu * problems.rows)).clamp(min=0)[:, None]
    costs = (expected.square() + risk) ** (degree / 2) * (1 - own_share) + errors**degree * own_share

    # Where a few rows carry the error, a search gains much by luck. With many rows, the forest alone guards against it.
    tails = ((share * squares / own.square()).sum(1) - 1).clamp(min=1).square().clamp(max=policy.heavy_tails)
    asked = replace(problems, rows=problems.rows / tails.square() * (problems.mu * problems.rows / _ROWS).sqrt())
    phases = [(policy.smooth_charge * degree / 2, stiffness) for stiffness in (policy.stiffness, HARD)]
    starts, task = ConditionBatch.joined(guides, guides[:1].always_true()), CoverGoal(costs[:, None], phases, blur=blur)
    found, values = local_search(asked, task, starts, torch.ones_like(starts.active[..., 0]), policy)
    found = take(found, first_least(values)[:, None])
    # With its thresholds hard again, it may fall a little short.
    short = problems.mass(found.rows(problems.ranked)) < problems.needed[:, None]
    return local_search(asked, CoverGoal(task.costs, phases[-1:], least_gain=torch.inf), found, short, policy)[0]


def _leverages(problems: Problems, design: Design, covered: Tensor) -> Tensor:
    """(B, S, N): at every row, the variance of a fit on the covered rows, as a multiple of the noise."""
    predictors = design.values[:, None, :, 1:]
    matrices = gram(predictors, covered * problems.weight[:, None])
    eye = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device).expand_as(matrices)
    return quadratic_forms(predictors, solve(matrices + _PRIOR_ROWS * eye, eye)).clamp(min=0)
