"""Cover costs: given a cost for each row, find a short condition on enough rows whose mean cost is low.

`cover` is a local search over conditions with thresholds on the grid of the bins, and `sharpened` then moves those
thresholds to their exact best places. Neither knows where the costs come from: `find_slice` passes the user's, and the
search for one rule passes the errors of an equation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.search.bins import ALWAYS, FIRST_CUT, Bins, ConditionBatch, bags, picked
from torch_clr.search.edits import LEAST_GAIN, CoverRuns, Editor, edit_table, phase_table
from torch_clr.search.problems import FEW_LEVELS, SHORTFALL, TIE, CoverProblems, first_least
from torch_clr.support.tensors import constant, map_tensors, summed_by, take

# How stiffly a phase penalises too small a coverage. From no condition at all, a loose first phase finds a pure term
# before the coverage forces a mixed one. A hard phase treats the coverage as a constraint.
LOOSE, STIFF, HARD = 0.5, 2.0, torch.inf
ROUGHLY = 0.5  # the `CoverGoal.tolerance` of a cover that a later one improves on
_NEW_TERMS = 4  # the literals that a new term may begin with, besides those of the other terms
_MAX_STEPS = 100


@dataclass(frozen=True, eq=False)
class CoverGoal:
    """The rows' costs, and what `cover` minimises: the log of the covered rows' mean cost, plus penalties.

    Attributes
    ----------
    costs : (B, S, N) or (B, 1, N)
        Each row's cost, for each of the S conditions or for all alike. Unless `total` is set, costs must be positive.
    penalty : float
        What a literal must save, in multiples of `unit`. A set of categories pays its optimism besides.
    phases : sequence of float
        The search goes through these in turn, each as the factor on the squared log of a shortfall in coverage. If the
        last is `HARD`, the search ends on a condition that reaches the coverage.
    total : bool
        Minimise the sum of the costs over the weight to be covered instead. Costs may then be negative.
    least_gain : float
        Once the coverage is reached, an edit must also save this many units.
    tolerance : float
        A phase that is not `HARD` ends with the first edit that saves less than this many units.
    bandwidth : (B,), optional
        Smooth each threshold with a normal kernel, whose standard deviation is this share of the rows.
    spread : float
        About the standard deviation of the costs over their mean. The penalties and the phases are multiplied by it.
    """

    costs: Tensor
    penalty: float
    phases: Sequence[float] = (STIFF, HARD)
    total: bool = False
    least_gain: float = 0.0
    tolerance: float = 0.0
    bandwidth: Tensor | None = None
    spread: float = 1.0

    def unit(self, problems: CoverProblems) -> Tensor:
        """Return the (B,) unit of the penalties, which is about one standard error of the objective."""
        return self.spread * problems.unit

    def value(self, problems: CoverProblems, conditions: ConditionBatch, covered: Tensor) -> Tensor:
        """Return the (B, S) objective of conditions that hold on the rows `covered`, ignoring any lack of coverage."""
        cost = problems.mass(self.costs * covered)
        cost = cost / problems.needed[:, None] if self.total else (cost / problems.mass(covered)).log()
        penalties = ((self.penalty + conditions.optimism) * conditions.used).sum((-2, -1))
        return cost + penalties * self.unit(problems)[:, None]


def cover(
    goal: CoverGoal, problems: CoverProblems, start: ConditionBatch, going: Tensor | None = None
) -> tuple[ConditionBatch, Tensor]:
    """Improve each of the (B, S) `start` conditions by local search, until no edit lowers the `goal`'s objective.

    An edit changes, adds or drops a literal, or adds or drops a term. `going` (B, S) marks the conditions to improve,
    which by default are all.

    One histogram rates an edit for every literal at once, so terms of any length are reached without being listed. A
    hard limit on the coverage would block most edits, since few keep the number of rows. So it starts as a penalty.

    Returns
    -------
    conditions : ConditionBatch
        The improved conditions. Outside the mask `going` they are as in `start`.
    values : (B, S)
        The conditions' objectives, which are infinite outside that mask.
    """
    going = torch.ones_like(start.active[..., 0]) if going is None else going
    values = goal.costs.new_full((going.numel(),), torch.inf)
    place = going.flatten().nonzero()[:, 0]
    if not len(place):
        return start, values.view(going.shape)
    terms, k = start.used.shape[-2:]
    everything = map_tensors(lambda each: each.flatten(0, 1), start)
    first = map_tensors(lambda each: each[place], everything)
    pool, runs = _begin(problems, goal, start, first, place)
    phases = constant(phase_table([goal.spread * each for each in goal.phases], goal.tolerance), values)
    edits = constant(edit_table(terms, k, runs.literal.shape[1] - terms - 1), place)
    editor = Editor(runs, phases, edits, goal.total, goal.least_gain)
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
            editor = Editor(runs, phases, edits, goal.total, goal.least_gain)
        editor.step(possible, count)
    found = _decoded(pool, first, literal[:, :terms], active[:, :terms])
    found = map_tensors(lambda old, new: old.index_put((place,), new).unflatten(0, going.shape), everything, found)
    return found, values.view(going.shape)


def best_cover(goal: CoverGoal, problems: CoverProblems, starts: ConditionBatch) -> ConditionBatch:
    """Run `cover` from each of the (B, S) `starts`, and return each problem's (B, 1) best condition."""
    found, values = cover(goal, problems, starts)
    return take(found, first_least(values)[:, None])


def sharpened(goal: CoverGoal, problems: CoverProblems, conditions: ConditionBatch, going: Tensor) -> ConditionBatch:
    """Return the (B, 1) conditions with each threshold moved from the bins' edges to the best rank, one at a time.

    The conditions must reach the coverage, and still do afterwards. Those outside the (B, 1) mask `going` stay as they
    are.
    """
    ranked, weight, needed = problems.ranked, problems.weight[:, None], problems.needed[:, None, None]
    channels = torch.stack([goal.costs * weight, weight]) / needed
    column, _, side, movable = conditions.thresholds(ranked)
    rank, is_above = picked(ranked.rank, column), (side > 0)[..., None]
    cuts = torch.arange(1, ranked.missing + 1, device=rank.device)
    allowed = (cuts < ranked.count.gather(1, column)[..., None]) & (movable & going)[..., None]
    problem, least_gain = (
        torch.arange(len(rank), device=rank.device),
        LEAST_GAIN + goal.least_gain * goal.unit(problems),
    )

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


@dataclass(frozen=True, eq=False)
class LiteralPool:
    """The literals that each of R runs may use: those of the `bins`, which may end in columns of sets of categories.

    Attributes
    ----------
    level_bins : (R, C, V + 1) int64
        In a column of sets, literal j holds on the categories whose entry is at most j. 0 in any other column.
    optimism : (R, C, L) float64
        The standard errors by which each set looks better than it is, since it was chosen from many.
    """

    bins: Bins
    level_bins: Tensor
    optimism: Tensor


def with_sets(bins: Bins, problems: CoverProblems, problem: Tensor, cost: Tensor) -> LiteralPool:
    """Return a `LiteralPool` for R runs: the `bins`' literals, and sets of the categories of least `cost` (R, N).

    A column's categories are sorted by their mean cost, and the sets on offer are the cheapest one, the cheapest two,
    and so on. That makes the column an ordered one, for these costs.

    `problem` (R,) says which problem each run belongs to. The best of M choices looks about √(2 log M) standard errors
    better than it is. A set's optimism is that figure for the sets of its size, less the figure for one category.
    """
    ranked, (count, width), shape = problems.ranked, problems.set_sizes, bins.code.shape
    singles = LiteralPool(bins, bins.code.new_zeros(*shape[:2], width), bins.table.new_zeros(shape[:3]))
    if not count:
        return singles
    many, weight, needed = ranked.levels > FEW_LEVELS, problems.weight[problem], problems.needed[problem]
    column = (~many).argsort(dim=-1, stable=True)[:, :count]
    rank, levels = picked(ranked.rank, column)[problem], (ranked.levels * many).gather(1, column)[problem, :, None]
    bin_count = bins.table.shape[2] - 1
    place = rank.clamp(max=width - 1)
    exists = torch.arange(width, device=rank.device) < levels

    def by_level(values: Tensor) -> Tensor:
        return summed_by(place, values[:, None].expand_as(place), width)

    # Each category counts one more row of average cost, so that the smallest don't crowd both ends of the order.
    mean = (cost * weight).sum(-1) / weight.sum(-1)
    mass = by_level(weight)
    score = (by_level(cost * weight) + mean[:, None, None]) / (mass + 1)
    least = score.where(exists, torch.inf).amin(-1, keepdim=True)
    span = score.where(exists, -torch.inf).amax(-1, keepdim=True) - least
    height = ((score - least) / span).nan_to_num(0).round(decimals=9).where(exists, 2)
    order = height.argsort(dim=-1, stable=True)
    turn = order.argsort(-1)
    # Bins are even in the mean of the order and the cost, so that a gap in the costs gets an edge. Two more edges are
    # where the set is just large enough, and where the costs turn positive.
    spaced = ((turn / levels.clamp(min=1).double() + height) / 2 * (bin_count - 2)).long().clamp(max=bin_count - 3)
    before = mass.gather(-1, order).cumsum(-1).gather(-1, turn) - mass
    spaced = spaced + (before >= needed[:, None, None] * (1 - 1e-9)) + (score > 0)
    level_bins = turn.where(levels <= bin_count, spaced).where(exists, bin_count) + FIRST_CUT

    literal = torch.arange(bins.table.shape[-1], device=rank.device)
    sizes = ((level_bins[..., None] <= literal) & exists[..., None]).sum(-2)
    offered = (sizes > pad(sizes, (1, -1))) & (sizes < levels)
    table = (literal[: bin_count + 1, None] + FIRST_CUT <= literal) & offered[..., None, :]
    total, sizes = levels.double(), sizes.double()
    choices = (total + 1).lgamma() - (sizes + 1).lgamma() - (total - sizes + 1).lgamma()
    optimism = ((2 * choices).sqrt() - (2 * total.log()).sqrt()).clamp(min=0).where(offered, 0)
    code = pad(pad(column[problem, :, None, None], (0, 1)), (0, 1), value=ranked.missing)
    code = pad(code, (0, 1), value=-1).expand(*sizes.shape, -1)
    of_row = level_bins.gather(-1, place) - FIRST_CUT
    sets = Bins(of_row, *bags(of_row, bin_count + 1), code, table.double())
    return LiteralPool(
        bins.beside(sets), torch.cat([singles.level_bins, level_bins], 1), torch.cat([singles.optimism, optimism], 1)
    )


def _begin(
    problems: CoverProblems, goal: CoverGoal, start: ConditionBatch, first: ConditionBatch, place: Tensor
) -> tuple[LiteralPool, CoverRuns]:
    """Return the `LiteralPool` and the initial `CoverRuns` of the local search.

    There is one run for each of the (B, S) `start` conditions at the flat indices `place` (R,). `first` holds just
    those R conditions.
    """
    count, terms, k = start.used.shape[1:]
    problem, bins, holds = place // count, problems.bins, start.literal_rows(problems.ranked).float()
    if goal.bandwidth is not None:
        bins, middles = bins.softened(problems.ranked, goal.bandwidth)
        holds = _softened(holds, start, problems, middles, goal.bandwidth)
    cost = goal.costs.expand(-1, count, -1).flatten(0, 1)[place]
    weight, needed, unit = problems.weight[problem], problems.needed[problem], goal.unit(problems)[problem]
    pool = with_sets(map_tensors(lambda each: each.index_select(0, problem), bins), problems, problem, cost)

    price = (goal.penalty + pool.optimism) * unit[:, None, None]
    price[..., ALWAYS] = torch.inf
    price = torch.cat([price.flatten(1), (goal.penalty + first.optimism.flatten(1)) * unit[:, None]], 1)
    price[:, ALWAYS] = 0
    literal = torch.arange(price.shape[1] - terms * k, price.shape[1], device=place.device).view(terms, k) * first.used
    spare = 1 + (min(_NEW_TERMS, pool.optimism.shape[1]) if k > 1 else 0)
    factors = pad(holds.flatten(0, 1)[place].flatten(1, 2), (0, 0, 0, spare * k + terms + 1), value=1)
    channels, needed = torch.stack([cost * weight, weight], -1), needed[:, None, None]
    runs = CoverRuns(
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


def _softened(
    holds: Tensor, conditions: ConditionBatch, problems: CoverProblems, middles: Tensor, width: Tensor
) -> Tensor:
    """Return the (B, S, T, k, N) memberships `holds` of the conditions' literals, with each threshold smoothed.

    `middles` has each bin's middle as a quantile level, and `width` (B,) is the kernel's, both as in `Bins.softened`.
    """
    column, cut, side, is_threshold = conditions.thresholds(problems.ranked)
    edge = picked(problems.ranked.below, column).gather(-1, cut[..., None])
    by_bin = torch.special.ndtr((picked(middles, column) - edge) * (side / width[:, None])[..., None]).float()
    by_bin[..., -1] = 0
    soft = by_bin.gather(-1, picked(problems.bins.of_row, column))
    return soft.where(is_threshold[..., None], holds.flatten(1, 3)).view_as(holds)


def _decoded(pool: LiteralPool, first: ConditionBatch, literal: Tensor, active: Tensor) -> ConditionBatch:
    """Return R conditions from the (R, T, k) numbers of their literals and the (R, T) mask of their terms.

    As in `CoverRuns.literal`, a number stands for a literal of the `pool`, or of the run's starting condition in
    `first`.
    """
    places, size = literal.flatten(1), pool.optimism.shape[-1]
    code = picked(torch.cat([pool.bins.code.flatten(1, 2), first.code.flatten(1, 2)], 1), places)
    optimism = torch.cat([pool.optimism.flatten(1), first.optimism.flatten(1)], 1).gather(1, places)
    own = places - pool.optimism.shape[1] * size
    members = picked(pool.level_bins, places.where(own < 0, 0) // size) <= (places % size)[..., None]
    members = members.where((own < 0)[..., None], picked(first.members.flatten(1, 2), own.clamp(min=0)))
    shape = literal.shape
    return ConditionBatch(code.view(*shape, -1), members.view(*shape, -1), optimism.view(shape), literal > 0, active)
