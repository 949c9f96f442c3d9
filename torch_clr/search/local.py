"""A cover by local search: from each row's cost to a short DNF whose rows cost little."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.logic.bins import ALWAYS, Bins, picked
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.level_sets import LiteralPool, with_sets
from torch_clr.search.policy import SearchPolicy
from torch_clr.search.problems import TIE, Problems, first_least, ranking
from torch_clr.support.records import map_tensors

HARD = math.inf
SHORTFALL = 1e-6  # the sums are in float32, so a coverage this close to μ counts as reached
_BARRIER = 20.0  # more than any two means of costs differ by, as logarithms
_LEAST_GAIN = 1e-4
_MAX_STEPS = 100


@dataclass(frozen=True, eq=False)
class CoverGoal:
    """What (B, S) covers are asked for.

    Attributes
    ----------
    costs : (B, S, N)
    phases : sequence of (float, float)
        In each, what a literal must save, in units of `Problems.unit`; and the stiffness of the penalty on a
        shortfall in coverage. A last one that is `HARD` ends on a condition that reaches the coverage.
    total : bool
        Minimise the sum of the costs, which wants every row that costs less than 0, and not the log of their mean.
    least_gain : float
        Once the coverage is reached, an edit must also save this many units.
    blur : (B,), optional
        Soften each threshold over this share of the rows.
    near : Bins, optional
        The literals of each run, in place of its problem's.
    """

    costs: Tensor
    phases: Sequence[tuple[float, float]]
    total: bool = False
    least_gain: float = 0.0
    blur: Tensor | None = None
    near: Bins | None = None

    def value(self, problems: Problems, conditions: ConditionBatch, covered: Tensor, policy: SearchPolicy) -> Tensor:
        """(B, S): what the last phase makes of conditions that reach the coverage with the rows `covered`."""
        cost = problems.mass(self.costs * covered)
        cost = cost / problems.needed[:, None] if self.total else (cost / problems.mass(covered)).log()
        price = self.phases[-1][0] * conditions.length + policy.set_price * (conditions.optimism * conditions.used).sum(
            (-2, -1)
        )
        return cost + price * problems.unit[:, None]


@dataclass(frozen=True, eq=False)
class _Runs:
    """The R runs that are still going. Their conditions have further places, in which new terms are prepared."""

    place: Tensor
    phase: Tensor
    conditions: ConditionBatch
    holds: Tensor  # (R, T + 1 + fresh, k, N)
    channels: Tensor  # (R, N, 2): the weighted cost, and the weight
    needed: Tensor
    unit: Tensor
    pool: LiteralPool


def local_search(
    problems: Problems, task: CoverGoal, start: ConditionBatch, going: Tensor, policy: SearchPolicy
) -> tuple[ConditionBatch, Tensor]:
    """Make the best edit until none helps: change, add or drop a literal, or add or drop a term.

    One histogram rates an edit for every literal at once, so terms of any length are reached without being listed. A
    hard limit on the coverage would block most edits, since few keep the number of rows. So it starts as a penalty.

    Returns the conditions and their (B, S) values. Runs outside the mask `going` are unchanged, with infinite values.
    """
    found = map_tensors(lambda each: each.flatten(0, 1).clone(), start)
    values = task.costs.new_full((going.numel(),), torch.inf)
    if going.any():
        runs, terms = _begin(problems, task, start, going, policy), start.active.shape[-1]
        phases = values.new_tensor([_penalties(*phase, policy) for phase in task.phases])
        for step in range(_MAX_STEPS):
            runs, value = _step(runs, terms, phases[runs.phase], task, policy)
            done = (runs.phase == len(phases)) | (step == _MAX_STEPS - 1)
            if not (count := int(done.sum())):
                continue
            # A run that has ended leaves the batch.
            values[runs.place] = value
            for kept, current in zip(vars(found).values(), vars(runs.conditions).values(), strict=True):
                kept[runs.place] = current[:, :terms]
            if count == len(done):
                break
            runs = _only(runs, (~done).nonzero()[:, 0])
    return map_tensors(lambda each: each.unflatten(0, going.shape), (found, values))


def _only(runs: _Runs, index: Tensor) -> _Runs:
    return map_tensors(lambda each: each.index_select(0, index), runs)


def _penalties(charge: float, stiffness: float, policy: SearchPolicy) -> tuple[float, float, float, float]:
    """The charge, the share of the needed weight to aim at, and the factors on a shortfall's square and on its sign."""
    return (charge, 1 - SHORTFALL, 0, _BARRIER) if stiffness == HARD else (charge, policy.aim, stiffness, 0)


def _begin(problems: Problems, task: CoverGoal, start: ConditionBatch, going: Tensor, policy: SearchPolicy) -> _Runs:
    place = going.flatten().nonzero()[:, 0]
    problem, ranked = place // going.shape[1], problems.ranked
    bins, holds = problems.bins, start.literal_rows(ranked).float()
    if task.blur is not None:
        bins, middles = bins.softened(ranked, task.blur)
        holds = _softened(holds, start, problems, middles, task.blur)
    cost, weight = task.costs.expand(*going.shape, -1).flatten(0, 1)[place], problems.weight[problem]
    if task.near is None:
        own = map_tensors(lambda each: each.index_select(0, problem), bins)
        pool = with_sets(own, ranked, problem, cost, weight, problems.needed[problem])
    else:
        pool = LiteralPool.plain(map_tensors(lambda each: each.index_select(0, place), task.near), ranked)
    spare = 1 + (policy.fresh_stems if start.used.shape[-1] > 1 else 0)

    def widened(each: Tensor, value: int = 0) -> Tensor:
        return pad(each.flatten(0, 1)[place], (*[0, 0] * (each.ndim - 3), 0, spare), value=value)

    conditions = replace(map_tensors(widened, start), members=widened(start.members, 1))
    channels = torch.stack([cost * weight, weight], -1).float()
    needed, unit = problems.needed[problem], problems.unit[problem]
    return _Runs(place, torch.zeros_like(place), conditions, widened(holds, 1), channels, needed, unit, pool)


def _softened(holds: Tensor, conditions: ConditionBatch, problems: Problems, middles: Tensor, blur: Tensor) -> Tensor:
    """The rows of the conditions' literals, with their thresholds as soft as those of `Bins.softened`."""
    ranked, (column, low, high, _) = problems.ranked, conditions.code.flatten(1, 3).unbind(-1)
    problem = torch.arange(len(column), device=column.device)[:, None]
    edge = ranked.below[problem, column, low.where(low > 0, high).clamp(max=ranked.missing)]
    side = torch.where(low > 0, -1, 1) / blur[:, None]
    by_bin = torch.special.ndtr((edge[..., None] - picked(middles, column)) * side[..., None]).float()
    by_bin[..., -1] = 0
    is_threshold = ranked.ordered.gather(1, column) & (low < ranked.missing) & conditions.used.flatten(1)
    soft = by_bin.gather(-1, picked(problems.bins.of_row, column))
    return soft.where(is_threshold[..., None], holds.flatten(1, 3)).view_as(holds)


def _step(runs: _Runs, terms: int, phase: Tensor, task: CoverGoal, policy: SearchPolicy) -> tuple[_Runs, Tensor]:
    """Make each run's best edit, or else move it to its next phase. Also gives its value before that."""
    conditions, bins, k = runs.conditions, runs.pool.bins, runs.holds.shape[2]
    run = torch.arange(len(phase), device=phase.device)
    # For each term, the rows that the other terms leave open; and last those that all leave open.
    closed = math.prod(runs.holds[:, : terms + 1].unbind(2), start=conditions.active[:, : terms + 1, None])
    around = (1 - closed).repeat(1, 2, 1)
    open_rows = math.prod((around[:, i : i + terms + 1] for i in range(2, terms + 1)), start=around[:, 1 : terms + 2])
    kept = (1 - open_rows).double() @ runs.channels.double()
    has_room = ~conditions.active[:, :terms].all(1)
    if conditions.active.shape[1] > terms + 1:
        _prepare_fresh_stems(runs, terms + 1, open_rows[:, -1])

    source, slot, replaced, possible = _edits(conditions, terms, has_room)
    added = picked(open_rows, replaced)
    for other in range(1, k):
        added *= picked(runs.holds.flatten(1, 2), source * k + (slot + other) % k)
    sums = bins.sums((added.mT.contiguous()[:, :, None] * runs.channels[..., None]).flatten(2))
    sums = sums.add_(picked(kept, replaced).mT.reshape(len(run), 1, -1, 1)).float().unflatten(2, (2, -1))

    charge, set_price = (phase[:, 0] * runs.unit)[:, None, None], policy.set_price * runs.unit[:, None, None]
    each_price = (charge + set_price * conditions.optimism) * conditions.used
    term_price = each_price.sum(-1)
    rest_price = term_price[:, :terms].sum(-1, keepdim=True) - term_price[:, : terms + 1]
    stem_price = rest_price.gather(1, replaced) + (term_price[..., None] - each_price)[run[:, None], source, slot]
    literal_price = charge + set_price * runs.pool.optimism
    literal_price[..., ALWAYS] = 0

    dropped = _value(kept.float().unbind(-1), runs.needed, phase, task.total) + rest_price
    scores = _value(sums.unbind(2), runs.needed, phase, task.total).add_(literal_price.float()[:, :, None])
    by_edit = (scores.amin(3).amin(1) + stem_price).where(possible, torch.inf)
    value, dropped = dropped[:, -1], dropped[:, :-1].where(conditions.active[:, :terms], torch.inf)
    options = torch.cat([dropped, by_edit], 1)
    least_gain = torch.where(kept[:, -1, 1] >= runs.needed * (1 - SHORTFALL), task.least_gain * runs.unit, 0)
    better, choice = options.amin(1) < value - _LEAST_GAIN - least_gain, first_least(options)

    edit = (choice - terms).clamp(min=0)
    source, slot, replaced = (each[run, edit] for each in (source, slot, replaced))
    literal = first_least(scores[run, :, edit].flatten(1))
    # Dropping a term copies the blank one over it. A run that makes no edit writes to the blank one, which is reset.
    drops = choice < terms
    target = choice.where(drops, replaced.where(replaced < terms, conditions.active.min(1).indices)).where(
        better, terms
    )
    makes = better & ~drops
    for each in (*vars(conditions).values(), runs.holds):
        each[run, target] = each[run, source.where(makes, terms)]
    conditions.active[run, target] = makes
    _write(runs, target[:, None], slot[:, None], (literal * makes)[:, None])
    return replace(runs, phase=runs.phase + ~better), value


def _edits(conditions: ConditionBatch, terms: int, has_room: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each edit copies a term, gives one of its places any literal, and replaces a term with that, or adds it.

    Returns, each (R, E): the term, the place, the term replaced (`terms` for none), and which edits are real.
    """
    used, k = conditions.used, conditions.used.shape[-1]
    first_free = ~used & ((~used).cumsum(-1) == 1)
    changes = ((used | first_free) & conditions.active[..., None])[:, :terms]
    additions = torch.cat([(used & (used.sum(-1, keepdim=True) > 1))[:, :terms], first_free[:, terms:]], 1)
    possible = torch.cat([changes, additions & has_room[:, None, None]], 1).flatten(1)
    count = int(possible.sum(1).max())
    possible, edit = (each[:, :count] for each in possible.sort(dim=1, descending=True, stable=True))
    term = edit // k
    return term.where(term < terms, term - terms), edit % k, term.clamp(max=terms), possible


def _prepare_fresh_stems(runs: _Runs, first: int, open_rows: Tensor) -> None:
    """Begin the spare terms with the literals, each of another column, that best part cheap rows from the open ones."""
    cost, mass = runs.pool.bins.sums(runs.channels * open_rows[..., None]).unbind(2)
    all_cost, all_mass = cost[:, :1, :1], mass[:, :1, :1]
    both = mass * (all_mass - mass)
    gain = ((mass * all_cost / all_mass - cost) * both.rsqrt()).where(both > TIE * all_mass.square(), 0)
    loss = (-gain / gain.amax((1, 2), keepdim=True)).nan_to_num_(0, 0, 0)
    column = ranking(loss.amin(-1))[:, : runs.holds.shape[1] - first]
    literal = column * loss.shape[-1] + first_least(picked(loss, column))
    term = first + torch.arange(column.shape[1], device=column.device)
    _write(runs, term, torch.zeros_like(term), literal)


def _write(runs: _Runs, term: Tensor, slot: Tensor, literal: Tensor) -> None:
    """Put (R, J) literals, numbered through all the columns, at these places."""
    conditions, pool = runs.conditions, runs.pool
    run = torch.arange(len(literal), device=literal.device)[:, None]
    column, literal = literal // pool.optimism.shape[-1], literal % pool.optimism.shape[-1]
    conditions.code[run, term, slot] = pool.bins.code[run, column, literal]
    conditions.used[run, term, slot] = literal != ALWAYS
    runs.holds[run, term, slot] = pool.bins.holds(column, literal)
    if conditions.members.shape[-1] > 1:
        conditions.members[run, term, slot] = pool.level_bins[run, column] <= literal[..., None]
        conditions.optimism[run, term, slot] = pool.optimism[run, column, literal]


def _value(sums: Sequence[Tensor], needed: Tensor, phase: Tensor, total: bool) -> Tensor:
    """The objective but for the literals' prices, from the (R, ...) sums of cost and of weight in float32."""
    cost, mass = sums
    shape = (-1, *[1] * (cost.ndim - 1))
    needed, (_, aim, stiffness, barrier) = needed.float().view(shape), phase.float().T.reshape(4, *shape)
    mass = mass.clamp(min=1e-20)
    value = cost / needed if total else (cost / mass).clamp_(min=1e-20).log_()
    shortfall = (needed * aim / mass).log_().clamp_(min=0)
    return value.addcmul_(shortfall, (shortfall * stiffness).add_(barrier)).addcmul_(shortfall.sign_(), barrier)
