"""Widen a condition to its *regime*, all the rows on which its equation holds, and test the regime's edge."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.search.bins import picked
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.cover import HARD, CoverGoal, cover
from torch_clr.search.one_rule.regressions import (
    FittedConditions,
    RegressionProblems,
)
from torch_clr.search.problems import (
    CoverProblems,
    first_least,
)
from torch_clr.support.records import take

_BEYOND = 0.2  # the jump is measured on so many rows outside, as a share of those inside
_JUMP = 2.25  # the errors just outside a regime are at least this many times those inside
_ODDS_RATIO = 5.0  # rates differ from place to place in any table, so only this large an excess near an edge counts
_STAIRS, _FEW_ROWS = 3.0, 200  # the log odds of a slanted edge that a staircase adds, on up to so many rows


def widened(problems: RegressionProblems, found: FittedConditions, penalty: float) -> FittedConditions:
    """Widen each of (B, S) conditions to the rows that fit its equation, refit, and return the (B, 1) best."""
    # With no coverage to reach at first, an impure term is dropped, and every term that is added is a pure one.
    goal = replace(misfit_goal(problems, found, penalty), phases=(0, HARD))
    conditions = cover(goal, problems, found.conditions, found.valid)[0]
    covered = conditions.rows(problems.ranked)
    errors = problems.held_out_errors(covered)
    score = CoverGoal(problems.capped(errors, covered), penalty).value(problems, conditions, covered)
    found = replace(found, conditions=conditions, covered=covered, errors=errors)
    return take(found, first_least(score.where(found.valid, torch.inf))[:, None])


def misfit_goal(problems: CoverProblems, found: FittedConditions, penalty: float) -> CoverGoal:
    """Return a goal that rewards covering rows whose errors are like those inside the condition, and penalises others.

    A row's cost runs from -1, for an exact fit, to 2.
    """
    relative = found.errors / _tolerance(problems, found.errors, found.covered)
    return CoverGoal((relative.square() - 1).clamp(max=2), penalty, total=True)


def jump_evidence(problems: CoverProblems, regime: FittedConditions) -> Tensor:
    """Return the (B, 1) z-score for the errors just outside a regime being over `_JUMP` times those inside."""
    inside, errors = regime.covered, regime.errors
    distance = -_depths(problems, regime.conditions)
    nearest, order = distance.sort(-1)
    reached = (~inside * problems.weight[:, None]).gather(-1, order).cumsum(-1)
    last = (reached < _BEYOND * problems.mass(inside)[..., None]).sum(-1, keepdim=True).clamp(max=order.shape[-1] - 1)
    beyond = ~inside & (distance <= nearest.gather(-1, last))
    # Without the logarithm, a few outliers that the condition steers around would pass for a jump.
    logs = errors.clamp(min=0.2 * problems.typical(errors, inside)).log()
    jump = problems.mean(logs, beyond) - problems.mean(logs, inside)
    count = (
        problems.mass(beyond).minimum(_BEYOND * problems.mass(inside))
        * (problems.rows / problems.weight.sum(-1))[:, None]
    )
    return ((jump - math.log(_JUMP)) * count.sqrt()).nan_to_num(0)


def leak_evidence(problems: CoverProblems, conditions: ConditionBatch, errors: Tensor) -> Tensor:
    """Return the (B, 1) log odds that rows which fit and rows which don't are mixed along each condition's edge.

    That is the sign of a slanted or curved edge, which thresholds can't follow. It adds two scan statistics: one for
    an excess of rows that fit just outside, and one for an excess of gross errors just inside.
    """
    depth = _depths(problems, conditions)
    inside = depth > 0
    relative = errors / _tolerance(problems, errors, inside)
    distance, order = depth.abs().sort(dim=-1, stable=True)
    weight = problems.weight * (problems.rows / problems.weight.sum(-1))[:, None]
    rows = torch.cat([inside, ~inside], 1) * weight[:, None]
    events = rows * torch.cat([relative > 2, relative < 1], 1)
    # For every distance, a 2 × 2 table: the events and the other rows, nearer to the edge than that and farther.
    counts = torch.stack([events, rows - events])
    totals = counts.sum(-1, keepdim=True)
    near = (counts.take_along_dim(order[None], -1) * distance.isfinite()).cumsum(-1)
    far = (totals - near).clamp(min=0)
    ratio = _log_likelihood(near) + _log_likelihood(far) - _log_likelihood(totals)
    is_excess = (near[0] * far[1] > _ODDS_RATIO * near[1] * far[0]) & (near.sum(0) < far.sum(0))
    size = totals[:, :, 0].sum(0)
    # A staircase can part a few rows exactly, and is then the only sign of a slant.
    prior = _STAIRS * (_FEW_ROWS / size).clamp(max=1) * _has_stairs(problems, conditions)
    # The more distances are scanned, the larger the greatest ratio is by chance.
    return ratio.where(is_excess, 0).amax(-1).sum(-1, keepdim=True) - size.log() + prior


def _depths(problems: CoverProblems, conditions: ConditionBatch) -> Tensor:
    """Return the (B, 1, N) signed distance of each row from the edge of (B, 1) conditions, positive inside.

    The distance is the share of the rows that a threshold must pass for the row to change sides. It is infinite if only
    a category or a missing cell could move the row.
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


def _has_stairs(problems: CoverProblems, conditions: ConditionBatch) -> Tensor:
    """Return the (B, 1) mask of the staircases: conditions that bound a column from one side at two thresholds."""
    column, cut, side, is_threshold = conditions.thresholds(problems.ranked)
    bound = ((column + 1) * side).where(is_threshold, 0)
    return (
        ((bound[:, None] == bound[..., None]) & (cut[:, None] != cut[..., None]) & is_threshold[..., None])
        .flatten(1)
        .any(1, keepdim=True)
    )


def _log_likelihood(counts: Tensor) -> Tensor:
    """Return the maximised log likelihood of a binomial sample with these (2, ...) counts."""
    total = counts.sum(0)
    return counts.xlogy(counts).sum(0) - total.xlogy(total)


def _tolerance(problems: CoverProblems, errors: Tensor, inside: Tensor) -> Tensor:
    """Return the (B, S, 1) error that is as likely inside as outside, kept within 2 to 2.8 typical errors inside.

    Two normal densities whose scales are r to 1 cross near √(π log r) times the lesser one's mean absolute value. A
    larger tolerance would take in a category whose equation is only nearly the same.
    """
    typical = problems.typical(errors, inside)
    crossing = (math.pi * (problems.typical(errors, ~inside) / typical).log()).sqrt().nan_to_num(0)
    return crossing.clamp(2, 2.8) * typical
