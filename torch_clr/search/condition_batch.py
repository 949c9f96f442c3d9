"""Conditions as the search holds them: tensors of one shape, on the ranks of the columns.

Sets of categories, as further columns of literals.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.rules.cut_points import short_thresholds
from torch_clr.rules.packed import PackedTerms, Test
from torch_clr.search.bins import FIRST_CUT, Bins, Ranked, bags, in_range, picked
from torch_clr.search.problems import PLAIN_LEVELS, Problems
from torch_clr.support.blocks import summed_by
from torch_clr.support.records import map_tensors


@dataclass(frozen=True, eq=False)
class ConditionBatch:
    """Conditions with room for T terms of k literals. The leading dimensions are problems and runs, (B, S).

    Attributes
    ----------
    code : (..., T, k, 4) int64
        As in `Bins`.
    members : (..., T, k, V + 1) bool
        The ranks in a set of categories. All true for any other literal.
    optimism : (..., T, k) float64
        The standard errors by which a set of categories looks better than it is, beyond those of a plain literal.
    used, active : (..., T, k), (..., T) bool
        The places that hold a literal, and those that hold a term.
    """

    code: Tensor
    members: Tensor
    optimism: Tensor
    used: Tensor
    active: Tensor

    @staticmethod
    def of_terms(code: Tensor, used: Tensor, ranked: Ranked, k: int, max_terms: int) -> "ConditionBatch":
        """One term each, from (B, S, j, 4) literals and their mask. Literals past the k-th must be unused."""
        room = (0, k - used.shape[-1], 0, max_terms - 1)
        code, used = pad(code[:, :, None], (0, 0, *room)), pad(used[:, :, None], room)
        members = used.new_ones(*used.shape, int(ranked.levels.max()) + 1)
        active = pad(used.new_ones(*used.shape[:2], 1), room[2:])
        return ConditionBatch(code, members, torch.zeros_like(used, dtype=torch.float64), used, active)

    @staticmethod
    def joined(*parts: "ConditionBatch") -> "ConditionBatch":
        """The conditions of all the parts, along the dimension of the runs."""
        return map_tensors(lambda *tensors: torch.cat(tensors, 1), *parts)

    @staticmethod
    def unpacked(terms: PackedTerms, active: Tensor, ranked: Ranked, weight: Tensor) -> "ConditionBatch":
        """The inverse of `packed`, for one (B, T, k) condition each, as far as these rows allow.

        On an ordered column a literal becomes the one threshold that keeps all its rows, and goes if that parts none.
        A term with no weight goes too, and a condition that is left with none is always true.
        """
        missing, column = ranked.missing, terms.attribute
        values, count, ordered = (
            picked(each, column.flatten(1)).unflatten(1, column.shape[1:])
            for each in (ranked.values, ranked.count, ranked.ordered)
        )
        operands = terms.operands.contiguous()
        among = operands.gather(-1, torch.searchsorted(operands, values).clamp(max=operands.shape[-1] - 1)) == values
        answer = (values > operands[..., :1]).where((terms.test == Test.ABOVE.value)[..., None], among)
        held = pad((answer == terms.value[..., None]) & (values < torch.inf), (0, 1))
        first = held.byte().argmax(-1)
        end = (held * torch.arange(1, missing + 1, device=held.device)).amax(-1)

        is_missing = terms.test == Test.MISSING.value
        is_cut = ordered & ~is_missing
        low = first.where(is_cut, missing * is_missing)
        high = end.where(is_cut & (first == 0), missing + is_missing.long())
        code = torch.stack([column, low, high, torch.full_like(low, -1)], -1)
        members = held[..., : int(ranked.levels.max()) + 1] | (ordered | is_missing)[..., None]
        used = ~terms.unused & ~(is_cut & (first == 0) & (end == count))
        conditions = ConditionBatch(code, members, torch.zeros_like(low, dtype=torch.float64), used, active)
        conditions = map_tensors(lambda each: each[:, None], conditions)
        active = (conditions.term_rows(ranked) & (weight > 0)[:, None, None]).any(-1)
        used = conditions.used & active[..., None]
        return replace(
            conditions, used=used, active=active.where(active.any(-1, keepdim=True), conditions.always_true().active)
        )

    def __getitem__(self, runs: slice) -> "ConditionBatch":
        return map_tensors(lambda each: each[:, runs], self)

    def always_true(self) -> "ConditionBatch":
        """As many conditions, each of one term with no literal."""
        first = torch.arange(self.active.shape[-1], device=self.active.device) == 0
        return replace(self, used=torch.zeros_like(self.used), active=first.expand_as(self.active))

    def thresholds(self, ranked: Ranked) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Every literal's column, the first rank above its cut, its side (1 for `>`, -1 for `<=`), each (B, S T k).

        The last mask says which literals are thresholds at all.
        """
        column, low, high, _ = self.code.flatten(1, 3).unbind(-1)
        is_threshold = ranked.ordered.gather(1, column) & (low < ranked.missing) & self.used.flatten(1)
        return column, low.where(low > 0, high).clamp(max=ranked.missing), 2 * low.sign() - 1, is_threshold

    def literal_rows(self, ranked: Ranked) -> Tensor:
        """The (B, S, T, k, N) mask of the rows on which each literal holds. An empty slot holds on all."""
        rank = picked(ranked.rank, self.code[..., 0].flatten(1)).unflatten(1, self.used.shape[1:])
        holds = in_range(rank, self.code)
        if self.members.shape[-1] > 1:
            holds &= self.members.gather(-1, rank.clamp(max=self.members.shape[-1] - 1))
        return holds | ~self.used[..., None]

    def term_rows(self, ranked: Ranked) -> Tensor:
        """The (B, S, T, N) mask of the rows on which each term holds."""
        return self.literal_rows(ranked).view(torch.uint8).amin(-2).bool() & self.active[..., None]

    def rows(self, ranked: Ranked) -> Tensor:
        """The (B, S, N) mask of the rows on which each condition holds."""
        return self.term_rows(ranked).view(torch.uint8).amax(-2).bool()

    def packed(self, ranked: Ranked, source: Tensor, is_date: Tensor) -> PackedTerms:
        """All S T terms of each problem on the user's own cells. `source` and `is_date` (B, C) describe the columns."""
        column, low, high, hole = (each.flatten(1) for each in self.code.unbind(-1))
        problem, last = torch.arange(len(column), device=column.device)[:, None], ranked.missing - 2
        is_missing = low == ranked.missing
        is_above = ranked.ordered.gather(1, column) & ~is_missing
        cut = low.where(low > 0, high)
        below, above = (ranked.values[problem, column, (cut + step).clamp(0, last)] for step in (-1, 0))
        threshold = short_thresholds(below, above, is_date.gather(1, column))

        rank = torch.arange(self.members.shape[-1], device=column.device)
        exists = rank < ranked.count.gather(1, column)[..., None]
        inside = exists & self.members.flatten(1, 3) & in_range(rank, self.code.flatten(1, 3))
        # A set that lists what it leaves out takes in unseen categories, so it must be much the shorter to be chosen.
        negated = (hole >= 0) | (3 * inside.sum(-1) > 2 * exists.sum(-1)) & (inside != exists).any(-1)
        levels = ranked.values[problem[..., None], column[..., None], rank.clamp(max=last)]
        operands = (
            levels.where(exists & (inside != negated[..., None]) & ~is_above[..., None], torch.inf).sort(-1).values
        )
        operands[..., 0] = threshold.where(is_above, operands[..., 0])
        operands = operands.where((self.used.flatten(1) & ~is_missing)[..., None], torch.inf)
        size = max(int((operands < torch.inf).sum(-1).max()), 1)
        test = torch.where(is_missing, Test.MISSING.value, torch.where(is_above, Test.ABOVE.value, Test.AMONG.value))
        value = (low > 0).where(is_above, ~negated | is_missing)
        terms = PackedTerms(source.gather(1, column), value, ~self.used.flatten(1), test, operands[..., :size])
        return map_tensors(lambda each: each.unflatten(1, (-1, self.used.shape[-1])), terms)


@dataclass(frozen=True, eq=False)
class LiteralPool:
    """The literals that each of R runs may use.

    Attributes
    ----------
    level_bins : (R, C, V + 1) int64
        In a column of sets, literal j holds on the categories whose entry is at most j. 0 in any other column.
    optimism : (R, C, L) float64
        As in `ConditionBatch`.
    """

    bins: Bins
    level_bins: Tensor
    optimism: Tensor


def with_sets(bins: Bins, problems: Problems, problem: Tensor, cost: Tensor) -> LiteralPool:
    """Add the sets of each column's cheapest categories to the `bins` of R runs, for their (R, N) costs.

    `problem` (R,) says which problem each run belongs to. The best of M choices looks about √(2 log M) standard errors
    better than it is. A set's optimism is that figure for the sets of its size, less the figure for one category.
    """
    ranked, (count, width), shape = problems.ranked, problems.set_sizes, bins.code.shape
    plain = LiteralPool(bins, bins.code.new_zeros(*shape[:2], width), bins.table.new_zeros(shape[:3]))
    if not count:
        return plain
    many, weight, needed = ranked.levels > PLAIN_LEVELS, problems.weight[problem], problems.needed[problem]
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
        bins.beside(sets), torch.cat([plain.level_bins, level_bins], 1), torch.cat([plain.optimism, optimism], 1)
    )
