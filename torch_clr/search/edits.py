"""One step of the local search: rate every edit of many conditions at once, and make the best edit of each.

This is the inner loop of `cover`. A fit takes many steps on small tensors, where PyTorch's overhead for each
operation outweighs the arithmetic, so the code is tuned to use few operations. The idea is as follows.

1. An edit copies a term, opens one slot of the copy, and puts the copy in place of a term or beside the others.
`edit_table` lists the E edits. Which literal fills the slot is left open.

2. That literal matters only on the rows where the rest of its term holds and no other term does: the rows that it
*decides*. Their mask is a product of k rows of `CoverRuns.factors`, which a step keeps up to date.

3. The objective needs two sums over the covered rows, of the weighted cost and of the weight. Each is a sum over the
other terms' rows, plus a sum over the decided rows on which the new literal holds.

4. One histogram adds up the decided rows by bin, for all columns and edits. Its product with the table of which literal
holds on which bin gives both sums for all E C L choices, in time of order E C (N + Q L).

Three idioms recur. `embedding` copies whole rows by index and `embedding_bag` sums rows by bin, both much faster than
`gather` and `index_add`. Runs are stacked along one flat dimension, so an index is shifted by the `first_*` offset of
its run. Masks are floats, so that AND is a product and a soft threshold needs no code of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, pad

from torch_clr.search.problems import SHORTFALL, TIE, first_least, ranking

LEAST_GAIN = 1e-4  # an edit that lowers the objective by less is not made
_AIM = 1.03  # a penalised phase aims at this multiple of μ, since its optimum falls somewhat short
_TINY = 2.0**-30  # stands for 0 in a product, so that a factor can be divided out again


@dataclass(frozen=True, eq=False)
class CoverRuns:
    """The state of R runs of the local search. Each has U terms: the T of its condition, an empty one, and new ones.

    A term has k slots for literals. There are N rows, C columns, and L literals and Q bins for each column. A new term
    has one promising literal, and waits outside the condition for an edit to give it a second.

    Attributes
    ----------
    place, phase, unit : (R,)
        Each run's place among all B S, its current phase, and its `CoverGoal.unit`.
    literal : (R, U, k) int64
        0 for none. Below C L, a literal of the pool; from there on, one of the starting condition.
    active : (R, T + 1) bool
    factors : (R, U k + T + 1, N) float32
        The rows of every literal; then, for each term, the rows that the other terms leave uncovered.
    channels, narrow_channels : (R, N, 2)
        Each row's weighted cost and its weight: in float64 over the weight to be covered, and in float32 as they are.
    price : (R, C L + T k)
        Each literal's penalty.
    of_row, rows, firsts, table
        As in `Bins`, with the `table` over the weight to be covered.
    by_bin : (R, C L, Q + 1) float32
        How far each literal holds on each bin.
    """

    place: Tensor
    phase: Tensor
    unit: Tensor
    literal: Tensor
    active: Tensor
    factors: Tensor
    channels: Tensor
    narrow_channels: Tensor
    price: Tensor
    of_row: Tensor
    rows: Tensor
    firsts: Tensor
    table: Tensor
    by_bin: Tensor


def phase_table(phases: Sequence[float], tolerance: float) -> list[tuple[float, ...]]:
    """Return the constants of each phase as a row, and a last row, which allows no edit, for runs that have ended.

    `phases` holds each phase's factor on the penalty for too small a coverage, or infinity for a hard constraint.

    A row has the log of the multiple of μ to aim at; a and b in the penalty a (s + b)² on a log shortfall s > 0; the
    `CoverGoal.tolerance`; and the least gain of an edit. The hard penalty is at least 40, which is more than two logs
    of mean costs differ by.
    """
    hard = (math.log(1 - SHORTFALL), 2.5, 4.0, 0.0)
    rows = [hard if math.isinf(each) else (math.log(_AIM), each, 0.0, tolerance) for each in phases]
    return [*((*row, LEAST_GAIN) for row in rows), (*rows[-1], math.inf)]


def edit_table(terms: int, k: int, new_terms: int) -> list[list[int]]:
    """Return one row of integers for each edit of a condition of at most `terms` terms with `k` literals each.

    An edit copies a term, puts a literal in one of its slots, and replaces a term with the copy or adds it. Its row has
    the term copied, the slot, the term replaced (the empty one for none), and the indices of the masks in
    `CoverRuns.factors` whose AND selects the rows on which the new literal matters. The first `terms` + 1 rows copy the
    empty term, and stand for dropping a term and for no edit. The rest are in the order of `Editor.possible_edits`.
    `new_terms` counts the terms of one literal that wait outside the condition, as `CoverRuns` describes.
    """
    slots = [(term, slot) for term in range(terms) for slot in range(k)]
    edits = [(terms, 0, term) for term in range(terms + 1)] + [(terms, 0, terms)]
    edits += [(term, slot, term) for term, slot in slots] + [(term, slot, terms) for term, slot in slots]
    edits += [(terms + 1 + new, 1, terms) for new in range(new_terms)]
    uncovered = (terms + 1 + new_terms) * k
    return [
        [term, slot, replaced, *(term * k + other for other in range(k) if other != slot), uncovered + replaced]
        for term, slot, replaced in edits
    ]


class Editor:
    """Makes the steps of the local search, and changes `runs` in place.

    `phases` and `edits` are the tensors of `phase_table` and `edit_table`, and `total` and `least_gain` are as in
    `CoverGoal`. After a step, `value` (R,) is each run's objective before that step's edit. All other attributes are
    views and indices that would otherwise be made again in every step.
    """

    def __init__(self, runs: CoverRuns, phases: Tensor, edits: Tensor, total: bool, least_gain: float) -> None:
        self.runs, self.edits, self.total, self.least_gain, self.value = runs, edits, total, least_gain, runs.unit
        (count, places, k), rows, device = runs.literal.shape, runs.factors.shape[-1], edits.device
        self.terms = terms = runs.active.shape[1] - 1
        self.columns, _, self.size = runs.table.shape[1:]
        self.phases = phases.float().T[..., None, None, None].contiguous()
        # Where each run begins in the tensors that are flattened over the runs.
        self.run = torch.arange(count, device=device)
        self.each_run = run = self.run[:, None]
        self.first_factor = (run * runs.factors.shape[1])[..., None]
        self.first_literal, self.first_column = run * runs.by_bin.shape[1], run * self.columns
        self.rows = (runs.rows + rows * run.int()).flatten()
        self.firsts = (runs.firsts + runs.rows.shape[1] * run.int()).flatten()
        # Views of the state: to write to one is to write to `runs`.
        self.holds = runs.factors[:, : places * k].unflatten(1, (places, k))
        self.own_holds, self.uncovered = self.holds[:, : terms + 1], runs.factors[:, places * k :]
        self.all_factors, self.by_bin = runs.factors.view(-1, rows), runs.by_bin.flatten(0, 1)
        self.of_row, self.table = runs.of_row.flatten(0, 1), runs.table.flatten(0, 1)
        self.literals, self.own_literals = runs.literal.view(count, -1), runs.literal[:, :terms]
        self.own_active, self.active = runs.active[:, :terms, None], runs.active[..., None]
        self.channels = runs.narrow_channels[..., None]
        self.price = runs.price[:, : self.columns * self.size].float().view(count, self.columns, 1, -1)
        # For each edit that writes a literal: the term that it replaces, and the factors of the rows that it decides.
        self.replaced, self.parts = edits[terms + 1 :, 2], edits[terms + 1 :, 3:]
        self.drops = torch.arange(terms + 1, device=device).expand(count, -1)
        self.new_terms = torch.arange(terms + 1, places, device=device).expand(count, -1)
        self.one = runs.factors.new_ones(())

    def possible_edits(self) -> Tensor:
        """Return the (R, E) mask of the edits that each of R runs can make. A new literal takes the first free slot."""
        used = self.own_literals > 0
        free = (~used).cumsum(-1)
        has_room = ~self.own_active.all(1)
        # A literal may be changed or added in place. Or a term of two or more is copied, with one of them changed.
        changes = (used | (free == 1)) & self.own_active
        additions = (used & (free[..., -1:] < used.shape[-1] - 1)).flatten(1) & has_room
        return torch.cat([has_room, changes.flatten(1), additions, has_room.expand_as(self.new_terms)], 1)

    def step(self, possible: Tensor, count: int) -> None:
        """Make each run's best edit, if any helps. A run that saves no more than the tolerance goes to its next phase.

        `possible` is the mask from `possible_edits`, and no run has more than `count` possible edits.
        """
        runs, terms, size = self.runs, self.terms, len(possible)
        *phase, tolerance, least_gain = self.phases.index_select(1, runs.phase).unbind()
        # For each term: the rows that the other terms leave uncovered, and the sums and the penalties of those terms.
        # The product over the other terms is the product over all of them, divided by the term's own factor.
        outside = torch.addcmul(self.one, self.own_holds.prod(2), self.active, value=-1).add_(_TINY)
        uncovered = self.uncovered.copy_(outside.prod(1, keepdim=True) / outside)
        others = (1 - uncovered).double().bmm(runs.channels).mT
        prices = runs.price.gather(1, self.literals)
        term_prices = prices.view_as(runs.literal)[:, : terms + 1].sum(-1)
        other_prices = term_prices.sum(-1, keepdim=True) - term_prices

        # Rate every edit with every literal, from one histogram of the rows that the edit's new literal decides.
        possible, edit = (each[:, :count] for each in possible.sort(dim=1, descending=True, stable=True))
        parts = self.parts[edit] + self.first_factor
        decided = embedding(parts, self.all_factors).prod(2)
        weighted = (decided.mT.contiguous().unsqueeze(2) * self.channels).view(-1, 2 * count)
        histogram = embedding_bag(self.rows, weighted, self.firsts, mode="sum").view(len(self.table), -1, 2 * count)
        sums = histogram.double().mT.bmm(self.table).view(size, self.columns, 2, count, -1)
        beginnings = self._beginnings(sums.select(3, 0))
        sums += others.gather(2, self.replaced[edit].unsqueeze(1).expand(-1, 2, -1)).view(size, 1, 2, -1, 1)
        scores = self._objective(sums.float(), *phase).add_(self.price)
        # `parts` also indexes the prices: those of the copied term's other literals, and that of the other terms.
        by_edit = scores.amin(3).amin(1) + torch.cat([prices, other_prices], 1).take(parts).sum(-1)

        # Rate the condition without each term. Without the empty one, it is the condition as it is.
        dropped = self._objective(others.float().reshape(size, 1, 2, -1, 1), *phase).view(size, -1) + other_prices
        self.value = dropped.select(1, -1)
        # The options are T drops, no edit, and the other edits. No edit gets a head start of the least gain.
        options = torch.cat([dropped, by_edit.where(possible, torch.inf)], 1)
        options.select(1, terms).sub_(least_gain.view(-1))
        if self.least_gain:
            is_reached = others[:, 1, -1] >= 1 - SHORTFALL
            options.select(1, terms).sub_((self.least_gain * runs.unit).where(is_reached, 0))
        choice = first_least(options)
        saves_little = options[self.run, choice] > self.value - tolerance.view(-1) * runs.unit
        runs.phase.add_((choice == terms) | saves_little).clamp_(max=self.phases.shape[1] - 1)
        literal = first_least(scores[self.run, :, (choice - (terms + 1)).clamp_(min=0)].flatten(1))
        chosen = torch.cat([self.drops, edit + (terms + 1)], 1)[self.run, choice]
        self._apply(self.edits[chosen], literal, choice > terms, beginnings)

    def _objective(self, sums: Tensor, log_aim: Tensor, stiffness: Tensor, jump: Tensor) -> Tensor:
        """Return the objective of every edit with every literal, as (runs, columns, edits, literals).

        `sums` is (runs, columns, 2, edits, literals): the covered cost and weight. It is overwritten. The result lacks
        the literals' own penalties, but includes `stiffness * (s + jump)²` where the log of the coverage is s > 0 short
        of `log_aim`.
        """
        value, log_mass = sums.unbind(2)
        if self.total:
            log_mass.clamp_(min=1e-30).log_()
        else:
            sums.clamp_(min=1e-30).log_()
            value = value - log_mass
        shortfall = (log_aim - log_mass).clamp_(min=0)
        shortfall.addcmul_(shortfall.sign(), jump)
        return torch.addcmul(value, shortfall.mul_(shortfall), stiffness)

    def _beginnings(self, sums: Tensor) -> Tensor:
        """Return the (runs, new terms) indices of the literals with which the next step's new terms begin.

        They are the literals that best pick out cheap rows among the uncovered, by a two-sample z statistic, and each
        is on another column. `sums` (runs, columns, 2, literals) has the cost and the weight of each literal's
        uncovered rows.
        """
        cost, mass = sums.unbind(2)
        all_cost, all_mass = sums[:, :1, :, :1].unbind(2)
        share = mass / all_mass
        gain = torch.addcmul(cost, share, all_cost, value=-1) * (share * (1 - share) + TIE).rsqrt_()
        loss, literal = gain.nan_to_num_(0).float().min(-1)
        column = ranking(loss / loss.amin(1, keepdim=True).neg_().clamp_(min=1e-30))[:, : self.new_terms.shape[1]]
        return literal.gather(1, column).add_(column, alpha=self.size)

    def _apply(self, edit: Tensor, literal: Tensor, writes: Tensor, beginnings: Tensor) -> None:
        """Make each run's `edit`, a row of `edit_table`, and give its new terms the first literals `beginnings`.

        Where `writes` is true the edit's slot gets the `literal`. Elsewhere the edit drops a term, or changes nothing.
        """
        runs, run = self.runs, self.run
        source, slot, replaced = edit.unbind(1)[:3]
        # A new term takes the first vacant place. So does the empty term that a run copies when it makes no edit.
        target = replaced.where(replaced < self.terms, runs.active.min(1).indices)
        runs.literal[run, target] = runs.literal[run, source]
        self.holds[run, target] = self.holds[run, source]
        runs.active[run, target] = writes
        # One assignment writes the edit's literal and the new terms' first literals, and one more writes their rows.
        literal = torch.cat([(literal * writes).unsqueeze(1), beginnings], 1)
        term = torch.cat([target.unsqueeze(1), self.new_terms], 1)
        slot = pad(slot.unsqueeze(1), (0, beginnings.shape[1]))
        runs.literal[self.each_run, term, slot] = literal
        of_row = embedding(literal // self.size + self.first_column, self.of_row)
        self.holds[self.each_run, term, slot] = embedding(literal + self.first_literal, self.by_bin).gather(-1, of_row)
