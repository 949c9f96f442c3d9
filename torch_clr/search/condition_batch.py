"""Conditions as the searches hold them: tensors of one shape, whose literals test the ranks of the columns."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.rules.cut_points import short_thresholds
from torch_clr.rules.packed import PackedTerms, Test
from torch_clr.search.bins import Ranked, in_range, picked
from torch_clr.support.records import map_tensors


@dataclass(frozen=True, eq=False)
class ConditionBatch:
    """S conditions for each of B problems, each with room for T terms of k literals on the columns' ranks.

    Attributes
    ----------
    code : (..., T, k, 4) int64
        Each literal's column and range of ranks, as in `Bins.code`.
    members : (..., T, k, V + 1) bool
        The ranks in a set of categories. All true for any other literal.
    optimism : (..., T, k) float64
        The standard errors by which a set of categories looks better than it is, beyond those of one category.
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
        """Return conditions of one term each, from (B, S, j, 4) literals and the mask of the `used` ones.

        Literals past the k-th must be unused.
        """
        room = (0, k - used.shape[-1], 0, max_terms - 1)
        code, used = pad(code[:, :, None], (0, 0, *room)), pad(used[:, :, None], room)
        members = used.new_ones(*used.shape, int(ranked.levels.max()) + 1)
        active = pad(used.new_ones(*used.shape[:2], 1), room[2:])
        return ConditionBatch(code, members, torch.zeros_like(used, dtype=torch.float64), used, active)

    @staticmethod
    def joined(*parts: "ConditionBatch") -> "ConditionBatch":
        """Concatenate the conditions of all the parts, along the dimension S."""
        return map_tensors(lambda *tensors: torch.cat(tensors, 1), *parts)

    @staticmethod
    def unpacked(terms: PackedTerms, active: Tensor, ranked: Ranked, weight: Tensor) -> "ConditionBatch":
        """Translate one (B, T, k) condition for each problem from the user's values to ranks: the inverse of `packed`.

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
        """Return a batch of the same shape, in which every condition holds on all rows."""
        first = torch.arange(self.active.shape[-1], device=self.active.device) == 0
        return replace(self, used=torch.zeros_like(self.used), active=first.expand_as(self.active))

    def thresholds(self, ranked: Ranked) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Describe every literal as a threshold, in four tensors of shape (B, S T k).

        They are its column, the first rank above its cut, its side (1 for `>`, -1 for `<=`), and whether the literal is
        a threshold at all.
        """
        column, low, high, _ = self.code.flatten(1, 3).unbind(-1)
        is_threshold = ranked.ordered.gather(1, column) & (low < ranked.missing) & self.used.flatten(1)
        return column, low.where(low > 0, high).clamp(max=ranked.missing), 2 * low.sign() - 1, is_threshold

    def literal_rows(self, ranked: Ranked) -> Tensor:
        """Return the (B, S, T, k, N) mask of the rows on which each literal holds. An empty slot holds on all."""
        rank = picked(ranked.rank, self.code[..., 0].flatten(1)).unflatten(1, self.used.shape[1:])
        holds = in_range(rank, self.code)
        if self.members.shape[-1] > 1:
            holds &= self.members.gather(-1, rank.clamp(max=self.members.shape[-1] - 1))
        return holds | ~self.used[..., None]

    def term_rows(self, ranked: Ranked) -> Tensor:
        """Return the (B, S, T, N) mask of the rows on which each term holds."""
        return self.literal_rows(ranked).view(torch.uint8).amin(-2).bool() & self.active[..., None]

    def rows(self, ranked: Ranked) -> Tensor:
        """Return the (B, S, N) mask of the rows on which each condition holds."""
        return self.term_rows(ranked).view(torch.uint8).amax(-2).bool()

    def packed(self, ranked: Ranked, source: Tensor, is_date: Tensor) -> PackedTerms:
        """Translate all S T terms of each problem from ranks to the user's values, with short, round thresholds.

        `source` (B, C) has the index in `x` of each ranked column, and `is_date` (B, C) marks the dates.
        """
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
