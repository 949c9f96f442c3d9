"""A cover by local search: from each row's cost to a short DNF whose rows cost little."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.search.bins import ALWAYS, picked
from torch_clr.search.condition_batch import ConditionBatch, LiteralPool, with_sets
from torch_clr.search.cover_goal import CoverGoal
from torch_clr.search.edits import Editor, Runs, edit_table, phase_table
from torch_clr.search.problems import Problems
from torch_clr.support.constants import constant
from torch_clr.support.records import map_tensors

_NEW_TERMS = 4  # the literals that a new term may begin with, besides those of the other terms
_MAX_STEPS = 100


def local_search(
    problems: Problems, goal: CoverGoal, start: ConditionBatch, going: Tensor
) -> tuple[ConditionBatch, Tensor]:
    """Make the best edit until none helps: change, add or drop a literal, or add or drop a term.

    One histogram rates an edit for every literal at once, so terms of any length are reached without being listed. A
    hard limit on the coverage would block most edits, since few keep the number of rows. So it starts as a penalty.

    Returns
    -------
    conditions : ConditionBatch
        Those outside the (B, S) mask `going` are as in `start`.
    values : (B, S)
        Their objectives, which are infinite outside that mask.
    """
    values = goal.costs.new_full((going.numel(),), torch.inf)
    place = going.flatten().nonzero()[:, 0]
    if not len(place):
        return start, values.view(going.shape)
    terms, k = start.used.shape[-2:]
    everything = map_tensors(lambda each: each.flatten(0, 1), start)
    first = map_tensors(lambda each: each[place], everything)
    pool, runs = _begin(problems, goal, start, first, place)
    phases = constant(phase_table(goal.phases), values)
    edits = constant(edit_table(terms, k, runs.literal.shape[1] - terms - 1), place)
    editor = Editor(runs, goal, phases, edits)
    literal, active = runs.literal.clone(), runs.active.clone()
    for step in range(_MAX_STEPS + 1):
        possible, is_done = editor.possible_edits(), runs.phase == len(goal.phases)
        count, done = torch.stack([possible.sum(1).max(), is_done.sum()]).tolist()
        if step == _MAX_STEPS:
            done = len(is_done)
        if 2 * done >= len(is_done):
            # Runs that have ended make no edits, but they cost time until they leave the batch.
            literal[runs.place], active[runs.place] = runs.literal, runs.active
            values[place[runs.place]] = editor.value
            if done == len(is_done):
                break
            left = is_done.argsort(stable=True)[: len(is_done) - done]
            runs, possible = map_tensors(lambda each, left=left: each.index_select(0, left), (runs, possible))
            editor = Editor(runs, goal, phases, edits)
        editor.step(possible, count)
    found = _decoded(pool, first, literal[:, :terms], active[:, :terms])
    found = map_tensors(lambda old, new: old.index_put((place,), new).unflatten(0, going.shape), everything, found)
    return found, values.view(going.shape)


def _begin(
    problems: Problems, goal: CoverGoal, start: ConditionBatch, first: ConditionBatch, place: Tensor
) -> tuple[LiteralPool, Runs]:
    """The literals that the runs at `place` may use, and their state at their `first` conditions."""
    count, terms, k = start.used.shape[1:]
    problem, bins, holds = place // count, problems.bins, start.literal_rows(problems.ranked).float()
    if goal.bandwidth is not None:
        bins, middles = bins.softened(problems.ranked, goal.bandwidth)
        holds = _softened(holds, start, problems, middles, goal.bandwidth)
    cost = goal.costs.expand(-1, count, -1).flatten(0, 1)[place]
    weight, needed, unit = problems.weight[problem], problems.needed[problem], problems.unit[problem]
    pool = with_sets(map_tensors(lambda each: each.index_select(0, problem), bins), problems, problem, cost)

    price = (goal.penalty + pool.optimism) * unit[:, None, None]
    price[..., ALWAYS] = torch.inf
    price = torch.cat([price.flatten(1), (goal.penalty + first.optimism.flatten(1)) * unit[:, None]], 1)
    price[:, ALWAYS] = 0
    literal = torch.arange(price.shape[1] - terms * k, price.shape[1], device=place.device).view(terms, k) * first.used
    spare = 1 + (min(_NEW_TERMS, pool.optimism.shape[1]) if k > 1 else 0)
    factors = pad(holds.flatten(0, 1)[place].flatten(1, 2), (0, 0, 0, spare * k + terms + 1), value=1)
    channels, needed = torch.stack([cost * weight, weight], -1), needed[:, None, None]
    runs = Runs(
        torch.arange(len(place), device=place.device),
        torch.zeros_like(place),
        unit,
        pad(literal, (0, 0, 0, spare)),
        pad(first.active, (0, 1)),
        factors,
        channels / needed,
        channels.float(),
        price,
        pool.bins.of_row,
        pool.bins.rows,
        pool.bins.firsts,
        pool.bins.table / needed[..., None],
        pool.bins.table.float().mT.flatten(1, 2).contiguous(),
    )
    return pool, runs


def _softened(holds: Tensor, conditions: ConditionBatch, problems: Problems, middles: Tensor, width: Tensor) -> Tensor:
    """The rows of the conditions' literals, with their thresholds as soft as those of `Bins.softened`."""
    column, cut, side, is_threshold = conditions.thresholds(problems.ranked)
    edge = picked(problems.ranked.below, column).gather(-1, cut[..., None])
    by_bin = torch.special.ndtr((picked(middles, column) - edge) * (side / width[:, None])[..., None]).float()
    by_bin[..., -1] = 0
    soft = by_bin.gather(-1, picked(problems.bins.of_row, column))
    return soft.where(is_threshold[..., None], holds.flatten(1, 3)).view_as(holds)


def _decoded(pool: LiteralPool, first: ConditionBatch, literal: Tensor, active: Tensor) -> ConditionBatch:
    """The conditions with these (R, T, k) literals, numbered as in `Runs`."""
    places, size = literal.flatten(1), pool.optimism.shape[-1]
    code = picked(torch.cat([pool.bins.code.flatten(1, 2), first.code.flatten(1, 2)], 1), places)
    optimism = torch.cat([pool.optimism.flatten(1), first.optimism.flatten(1)], 1).gather(1, places)
    own = places - pool.optimism.shape[1] * size
    members = picked(pool.level_bins, places.where(own < 0, 0) // size) <= (places % size)[..., None]
    members = members.where((own < 0)[..., None], picked(first.members.flatten(1, 2), own.clamp(min=0)))
    shape = literal.shape
    return ConditionBatch(code.view(*shape, -1), members.view(*shape, -1), optimism.view(shape), literal > 0, active)
