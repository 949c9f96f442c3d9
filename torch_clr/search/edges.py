"""The edge of a condition: put its thresholds at their best ranks, and measure how far each row is from it."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.search.bins import picked
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.cover_goal import LEAST_GAIN, SHORTFALL, CoverGoal
from torch_clr.search.problems import TIE, Problems, first_least
from torch_clr.support.blocks import summed_by


def sharpened(problems: Problems, goal: CoverGoal, conditions: ConditionBatch, going: Tensor) -> ConditionBatch:
    """Move the thresholds of (B, 1) conditions off the grid, one at a time, each to the best of all ranks.

    The conditions must reach the coverage, and still do afterwards. Those outside the mask `going` stay as they are.
    """
    ranked, weight, needed = problems.ranked, problems.weight[:, None], problems.needed[:, None, None]
    channels = torch.stack([goal.costs * weight, weight]) / needed
    column, _, side, movable = conditions.thresholds(ranked)
    rank, is_above = picked(ranked.rank, column), (side > 0)[..., None]
    cuts = torch.arange(1, ranked.missing + 1, device=rank.device)
    allowed = (cuts < ranked.count.gather(1, column)[..., None]) & (movable & going)[..., None]
    problem, least_gain = torch.arange(len(rank), device=rank.device), LEAST_GAIN + goal.least_gain * problems.unit

    def objective(cost: Tensor, mass: Tensor) -> Tensor:
        return (cost if goal.total else (cost / mass).log()).where(mass >= 1 - SHORTFALL, torch.inf)

    for _ in range(2 * column.shape[1]):
        fails = ~conditions.literal_rows(ranked)[:, 0]
        failures = fails.sum(2, keepdim=True, dtype=torch.int16)
        active = conditions.active[:, 0, :, None, None]
        in_term = (failures == 0) & active
        in_others = in_term.sum(1, keepdim=True, dtype=torch.int16) > in_term
        # A literal decides the rows on which the rest of its term holds, and no other term does.
        decided = ((failures == fails) & active & ~in_others).flatten(1, 2)
        below = summed_by(rank, channels * decided, ranked.missing + 1)[..., :-1].cumsum(-1)
        others = (channels * in_others[:, :, 0]).sum(-1).repeat_interleave(fails.shape[2], -1)[..., None]
        values = objective(*(others + (below[..., -1:] - below).where(is_above, below))).where(allowed, torch.inf)
        literal = first_least(values.amin(-1))
        values = values[problem, literal]
        best = values.amin(-1, keepdim=True)
        moves = best[:, 0] < objective(*(channels[:, :, 0] * in_term.any(1)[:, 0]).sum(-1)) - least_gain
        if not moves.any():
            break
        # Rows that the literal doesn't decide leave a stretch of equally good ranks, and its middle is the safest.
        ties = (values <= best + TIE / 100).cumsum(-1)
        cut = cuts[(2 * ties >= ties[:, -1:]).max(-1).indices]
        code = conditions.code.flatten(1, 3).clone()
        place = (problem, literal, 2 - is_above[problem, literal, 0].long())
        code[place] = cut.where(moves, code[place])
        conditions = replace(conditions, code=code.view_as(conditions.code))
    return conditions


def depths(problems: Problems, conditions: ConditionBatch) -> Tensor:
    """(B, 1, N): how far inside (B, 1) conditions each row is, which is negative outside.

    It is the share of the rows that every threshold must pass for the row to change sides, and infinite if only a
    category or a missing cell could move it.
    """
    ranked = problems.ranked
    column, cut, _, is_threshold = conditions.thresholds(ranked)
    rank, below = picked(ranked.rank, column), picked(ranked.below, column)
    middles = (below + pad(below[..., 1:], (0, 1), value=1)) / 2
    distance = (middles.gather(-1, rank) - below.gather(-1, cut[..., None])).abs()
    distance = distance.where(is_threshold[..., None] & (rank < ranked.missing), torch.inf)
    holds = conditions.literal_rows(ranked)
    distance = distance.view_as(holds)
    return distance.where(holds, -distance).amin(-2).where(conditions.active[..., None], -torch.inf).amax(-2)
