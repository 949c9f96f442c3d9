"""Widen a condition to all the rows on which its equation holds, and see whether it ends at a cliff."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torch_clr.equations.protocol import Equation
from torch_clr.logic.bins import Bins, picked
from torch_clr.search.drafts import Drafts
from torch_clr.search.local import HARD, Task, local_search
from torch_clr.search.policy import SearchPolicy
from torch_clr.search.problems import Problems, first_least
from torch_clr.support.records import map_tensors, take

_BEYOND = 1.2  # the cliff is judged on this many times the rows
_WORST = 2.0  # a row counts at most this many times against a condition as an exact one counts for it


def widened(
    problems: Problems, equation: Equation, drafts: Drafts, errors: Tensor, policy: SearchPolicy
) -> tuple[Drafts, Tensor, Tensor]:
    """The (B, 1) condition with most rows that fit and fewest that don't; its errors; and whether it has a cliff."""
    going, charge = torch.ones_like(drafts.active[..., 0]), 2 * policy.raw_charge
    inside = drafts.rows(problems.ranked)
    start = Drafts.joined(drafts, drafts.always_true())
    for _ in range(policy.refits + 1):
        task = Task(misfits(problems, errors, inside, policy), [(charge, 0.5), (charge, HARD)], total=True)
        found, values = local_search(problems, task, start, going.expand(-1, start.active.shape[1]), policy)
        start = drafts = take(found, first_least(values)[:, None])
        inside = drafts.rows(problems.ranked)
        errors = problems.errors(equation, inside)
    share = problems.mass(inside)[:, 0] / problems.weight.sum(-1)
    wider = replace(problems, mu=(_BEYOND * share).clamp(max=1))
    task = Task(errors, [(policy.raw_charge, policy.stiffness), (policy.raw_charge, HARD)])
    beyond = local_search(wider, task, drafts, going, policy)[0].rows(problems.ranked) & ~inside
    # A mean would take a few outliers that the condition steers around for a cliff.
    logs = errors.clamp(min=0.2 * problems.mean(errors, inside)[..., None]).log()
    jump = problems.mean(logs, beyond) - problems.mean(logs, inside)
    count = problems.mass(beyond) * (problems.rows / problems.weight.sum(-1))[:, None]
    return drafts, errors, jump - policy.cliff_z * count.rsqrt() > math.log(policy.cliff)


def misfits(problems: Problems, errors: Tensor, inside: Tensor, policy: SearchPolicy) -> Tensor:
    """Costs that are negative on the rows whose errors are like those inside."""
    usual = problems.mean(errors, inside)[..., None]
    usual = problems.mean(errors.minimum(5 * usual), inside)[..., None]
    return (errors / (policy.tolerance * usual) - 1).clamp(max=_WORST)


def sharpened(problems: Problems, task: Task, drafts: Drafts, going: Tensor, policy: SearchPolicy) -> Drafts:
    """Move the thresholds of (B, 1) conditions off the grid, on ever finer grids around them."""
    ranked, half = problems.ranked, policy.bins // 2
    if not going.any():
        return drafts
    spacing = ranked.rank.shape[-1] / policy.bins
    while spacing > 1:
        spacing /= half - 1
        column, low, high, _ = drafts.code.flatten(1, 3).unbind(-1)
        own = map_tensors(lambda each, column=column: picked(each, column), ranked)
        step = (own.count * (spacing / ranked.rank.shape[-1])).ceil()[..., None]
        cuts = low.where(low > 0, high)[..., None] + (step * torch.arange(1 - half, half, device=low.device)).long()
        near = Bins.of(own, own.tidied(cuts), column)
        drafts = local_search(problems, replace(task, near=near), drafts, going, policy)[0]
    return drafts
