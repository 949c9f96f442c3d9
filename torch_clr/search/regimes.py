"""Widen a condition to all the rows on which its equation holds, and see whether it ends at a cliff."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torch_clr.equations.protocol import Equation
from torch_clr.logic.bins import Bins, picked
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.local import HARD, CoverGoal, local_search
from torch_clr.search.policy import SearchPolicy
from torch_clr.search.problems import Problems, first_least
from torch_clr.support.records import map_tensors, take

_BEYOND = 1.2  # the cliff is judged on this many times the rows
_MOST_TOLERANT = 1.4  # past this, a category whose equation is only near would be taken in
_WORST = 2.0  # a row counts at most this many times against a condition as an exact one counts for it


def widened(
    problems: Problems,
    equation: Equation,
    conditions: ConditionBatch,
    errors: Tensor,
    going: Tensor,
    policy: SearchPolicy,
) -> tuple[ConditionBatch, Tensor]:
    """Give each of (B, S) equations the most rows that fit it and the fewest that don't. The best, and its errors."""
    inside = conditions.rows(problems.ranked)
    # With no coverage to reach at first, an impure term is dropped, and every term that is added is a pure one.
    phases = [(policy.raw_charge, stiffness) for stiffness in (0, HARD)]
    for _ in range(policy.refits + 1):
        task = CoverGoal(misfits(problems, errors, inside, policy), phases, total=True)
        conditions = local_search(problems, task, conditions, going, policy)[0]
        inside = conditions.rows(problems.ranked)
        errors = problems.errors(equation, inside)
        capped = errors.minimum(policy.worst_error * problems.usual(errors, inside))
        score = CoverGoal(capped, phases).value(problems, conditions, inside, policy).where(going, torch.inf)
        conditions, errors, inside, going = take((conditions, errors, inside, going), first_least(score)[:, None])
    return conditions, errors


def jump_evidence(problems: Problems, conditions: ConditionBatch, errors: Tensor, policy: SearchPolicy) -> Tensor:
    """(B, 1): by how many standard errors the cheapest rows that a wider condition adds are past a cliff."""
    inside, total = conditions.rows(problems.ranked), problems.weight.sum(-1)
    wider = replace(problems, mu=(_BEYOND * problems.mass(inside)[:, 0] / total).clamp(max=1))
    task = CoverGoal(errors, [(policy.raw_charge, policy.stiffness), (policy.raw_charge, HARD)])
    beyond = (
        local_search(wider, task, conditions, torch.ones_like(inside[..., 0]), policy)[0].rows(problems.ranked)
        & ~inside
    )
    # A mean would take a few outliers that the condition steers around for a cliff.
    logs = errors.clamp(min=0.2 * problems.usual(errors, inside)).log()
    jump = problems.mean(logs, beyond) - problems.mean(logs, inside)
    count = problems.mass(beyond) * (problems.rows / total)[:, None]
    return ((jump - math.log(policy.cliff)) * count.sqrt()).nan_to_num(0)


def misfits(problems: Problems, errors: Tensor, inside: Tensor, policy: SearchPolicy) -> Tensor:
    """Costs that are negative on the rows whose errors are more like those inside than those outside."""
    usual = problems.usual(errors, inside)
    # Two normal densities whose scales are r to 1 cross near √(π log r) times the lesser one's mean absolute value.
    crossing = (math.pi * (problems.usual(errors, ~inside) / usual).log()).sqrt().nan_to_num(0)
    return (
        (errors / (crossing.clamp(policy.tolerance, _MOST_TOLERANT * policy.tolerance) * usual)).square() - 1
    ).clamp(max=_WORST)


def sharpened(
    problems: Problems, task: CoverGoal, conditions: ConditionBatch, going: Tensor, policy: SearchPolicy
) -> ConditionBatch:
    """Move the thresholds of (B, 1) conditions off the grid, on ever finer grids around them."""
    ranked, half = problems.ranked, policy.bins // 2
    if not going.any():
        return conditions
    spacing = ranked.rank.shape[-1] / policy.bins
    while spacing > 1:
        spacing /= half - 1
        column, low, high, _ = conditions.code.flatten(1, 3).unbind(-1)
        own = map_tensors(lambda each, column=column: picked(each, column), ranked)
        step = (own.count * (spacing / ranked.rank.shape[-1])).ceil()[..., None]
        cuts = low.where(low > 0, high)[..., None] + (step * torch.arange(1 - half, half, device=low.device)).long()
        near = Bins.of(own, own.tidied(cuts), column)
        conditions = local_search(problems, replace(task, near=near), conditions, going, policy)[0]
    return conditions
