"""Real columns as ranks and as bins, and conditions on those ranks.

`Ranked` holds the ranks: a search on them can't tell a column from any increasing function of it. `Bins` groups the
ranks, so that one histogram gives the sums over the rows of every literal. `ConditionBatch` holds conditions as tensors
of one shape, and translates them from the user's values to ranks and back.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from torch_clr.rules.columns import Columns
from torch_clr.rules.literals import PackedTerms, Test
from torch_clr.rules.thresholds import short_thresholds
from torch_clr.support.tensors import map_tensors, summed_by

# Each column's literals: always true; missing; then `<=` or `==` for each cut; then `>` or `!=` for each cut.
ALWAYS, FIRST_CUT = 0, 2


@dataclass(frozen=True, eq=False)
class Ranked:
    """The ranks of C columns of N rows, for each of B problems. A row of weight 0 counts as missing in every column.

    Attributes
    ----------
    rank : (B, C, N) int64
        Each cell's place among the column's distinct values, or `missing`.
    values : (B, C, N) float64
        Those values, rising, and padded with infinity. `count` (B, C) is their number.
    below : (B, C, N + 2) float64
        For each rank, the share of the weight on lower ranks.
    ordered : (B, C) bool
        False for categories, and for a column with one value, on which only `==` says anything.
    """

    rank: Tensor
    values: Tensor
    count: Tensor
    below: Tensor
    ordered: Tensor

    @classmethod
    def of(cls, columns: Tensor, weight: Tensor, categorical: Tensor) -> "Ranked":
        """Rank (B, C, N) cells, given the rows' (B, N) weights and the (B, C) mask of the categorical columns."""
        rows = columns.shape[-1]
        cells, order = columns.where(weight[:, None] > 0, torch.nan).nan_to_num(torch.inf).contiguous().sort(-1)
        present = cells < torch.inf
        first = pad(cells[..., 1:] > cells[..., :-1], (1, 0), value=True) & present
        rank = (first.cumsum(-1) - 1).where(present, rows + 1)
        values = cells.new_full((*cells.shape[:2], rows + 2), torch.inf).scatter_(-1, rank, cells)[..., :rows]
        share = (weight / weight.sum(-1, keepdim=True))[:, None].expand_as(cells).gather(-1, order)
        below = pad(summed_by(rank, share, rows + 2).cumsum(-1), (1, -1))
        count = first.sum(-1)
        return cls(torch.empty_like(rank).scatter_(-1, order, rank), values, count, below, ~categorical & (count > 1))

    @classmethod
    def among(cls, x: Tensor, weight: Tensor, columns: Columns, source: Tensor) -> "Ranked":
        """Rank the columns of (B, N, C) `x` that have the (B, J) indices `source`."""
        cells = x.mT.take_along_dim(source[..., None], 1)
        return cls.of(cells, weight, columns.mask(columns.labels, x.device)[source])

    @property
    def missing(self) -> int:
        """The rank that marks a missing cell. The rank just below this one belongs to no row."""
        return self.rank.shape[-1] + 1

    @property
    def levels(self) -> Tensor:
        """The (B, C) number of categories in each column, which is 0 for an ordered column."""
        return self.count * ~self.ordered

    def cuts(self, bins: int) -> Tensor:
        """Return each column's (B, C, bins - 1) cuts as ranks: its weighted quantiles, or its heaviest categories.

        A cut of an ordered column is the first rank of a bin. A column with fewer cuts is padded with `missing`.
        """
        steps = torch.arange(1, bins, device=self.rank.device)
        count, total = self.count[..., None], self.below[..., -1:]
        # With equal weights, these are the "lower" quantiles.
        last_row = 1 / (self.rank < self.missing).sum(-1, keepdim=True).clamp(min=1).double()
        wanted = total * ((1 - last_row) * steps / bins + 1e-12)
        quantiles = torch.searchsorted(self.below, wanted, right=True)
        # A value that fills several quantiles needs a cut below it as well as above.
        quantiles = quantiles - pad(quantiles[..., 1:] == quantiles[..., :-1], (1, 0)).long()
        cuts = steps.where(count <= bins, quantiles)
        if not self.ordered.all():
            mass = pad(self.below.diff(dim=-1)[..., : int(self.levels.max())], (0, bins))
            heaviest = mass.round(decimals=12).argsort(dim=-1, descending=True, stable=True)[..., : bins - 1]
            cuts = cuts.where(self.ordered[..., None], heaviest)
        return self.tidied(cuts)

    def binned(self, cuts: Tensor) -> Tensor:
        """Return each cell's (B, C, N) bin among those that the (B, C, Q - 1) `cuts` make, or Q if it is missing.

        Each category among the cuts has a bin of its own, and all other categories share the bin Q - 1.
        """
        place, last = torch.searchsorted(cuts, self.rank, right=True), cuts.shape[-1]
        named = pad(cuts, (1, 0), value=-1).gather(-1, place) == self.rank
        of_row = place.where(self.ordered[..., None], (place - 1).where(named, last))
        return of_row.where(self.rank < self.missing, last + 1)

    def tidied(self, cuts: Tensor) -> Tensor:
        """Return the (B, C, Q) `cuts` sorted, less those that repeat or separate no rows, padded with `missing`."""
        cuts = cuts.sort(-1).values
        new = pad(cuts[..., 1:] > cuts[..., :-1], (1, 0), value=True)
        useful = new & (cuts >= self.ordered[..., None]) & (cuts < self.count[..., None])
        return cuts.where(useful, self.missing).sort(-1).values


@dataclass(frozen=True, eq=False)
class Bins:
    """C binned columns, each with Q bins, one more for missing cells, and L = 2Q literals, for R problems or runs.

    Attributes
    ----------
    of_row : (R, C, N) int64
        Each cell's bin.
    rows, firsts : (R, C N), (R, C (Q + 1)) int32
        The rows in order of column and bin, and where each bin begins in that list.
    code : (R, C, L, 4) int64
        Each literal's column, and the ranks that it holds on: from `low` to below `high`, but for `hole`.
    table : (R, C, Q + 1, L) float64
        How far each literal holds on each bin. All 0 for the places of cuts that a column lacks.
    """

    of_row: Tensor
    rows: Tensor
    firsts: Tensor
    code: Tensor
    table: Tensor

    @classmethod
    def of(cls, ranked: Ranked, cuts: Tensor) -> "Bins":
        """Bin the ranked columns at the (R, C, Q - 1) `cuts`, which are laid out as `Ranked.cuts` gives them."""
        missing, ordered, last, of_row = ranked.missing, ranked.ordered[..., None], cuts.shape[-1], ranked.binned(cuts)
        zero, end = torch.zeros_like(cuts), torch.full_like(cuts, missing)
        low = torch.cat([zero[..., :1], end[..., :1], zero.where(ordered, cuts), cuts.where(ordered, zero)], -1)
        high = torch.cat([end[..., :1] + 1, end[..., :1] + 1, cuts + ~ordered, end], -1)
        hole = pad(cuts.where(~ordered, -1), (FIRST_CUT + last, 0), value=-1)
        count, has_missing = ranked.count[..., None], ranked.below[..., -1:] < 1 - 1e-12
        exists = (cuts < missing) & ((count > 1) | has_missing)
        exists = torch.cat(
            [zero[..., :1] == 0, has_missing & (count > 0), exists, exists & (ordered | (count > 2))], -1
        )
        column = torch.arange(cuts.shape[1], device=cuts.device)
        code = torch.stack([column[..., None].expand_as(low), low, high, hole], -1)

        examples = pad(cuts, (1, 0)).where(ordered, pad(cuts, (0, 1), value=missing - 1))
        table = in_range(pad(examples, (0, 1), value=missing)[..., None, :], code) & exists[..., None]
        return cls(of_row, *bags(of_row, last + 2), code, table.mT.double().contiguous())

    def sums(self, values: Tensor) -> Tensor:
        """Sum values over the rows of every literal: (R, N, M) float32 to (R, C, M, L) float64."""
        histogram = bag_sums(self.rows, self.firsts, values)
        return histogram.view(*self.table.shape[:3], -1).mT.double() @ self.table

    def softened(self, ranked: Ranked, width: Tensor) -> tuple["Bins", Tensor]:
        """Return these bins with soft thresholds, and the (R, C, Q + 1) middle of each bin as a quantile level.

        Each threshold's step becomes a normal distribution function, whose standard deviation is the share `width` (R,)
        of the rows' weight.
        """
        cuts = self.code[..., FIRST_CUT : self.code.shape[2] // 2 + 1, 2].clamp(max=ranked.missing)
        edges = ranked.below.gather(-1, pad(pad(cuts, (1, 0)), (0, 2), value=ranked.missing))
        middles = (edges[..., 1:] + edges[..., :-1]) / 2
        under = torch.special.ndtr((edges[..., None, 1:-2] - middles[..., None]) / width[:, None, None, None])
        table = torch.cat([self.table[..., :FIRST_CUT], under, 1 - under], -1) * (self.table.amax(-2, keepdim=True) > 0)
        table[..., -1, :] = self.table[..., -1, :]
        return replace(self, table=table.where(ranked.ordered[..., None, None], self.table)), middles

    def beside(self, other: "Bins") -> "Bins":
        """Return bins that have these columns and then the columns of `other`."""
        other = replace(other, firsts=other.firsts + self.rows.shape[1])
        return Bins(*(torch.cat(pair, 1) for pair in zip(vars(self).values(), vars(other).values(), strict=True)))


def in_range(rank: Tensor, code: Tensor) -> Tensor:
    """Return the (..., N) mask of the ranks on which literals hold, for (..., 4) literals as in `Bins.code`."""
    _, low, high, hole = code[..., None].unbind(-2)
    return (rank >= low) & (rank < high) & (rank != hole)


def picked(columns: Tensor, index: Tensor) -> Tensor:
    """Return `columns[r, index[r, j]]` as (R, J, ...), for (R, C, ...) `columns`. This is far faster than a gather."""
    places = index.add(torch.arange(len(index), device=index.device).unsqueeze(1), alpha=columns.shape[1])
    return columns.flatten(0, 1).index_select(0, places.flatten()).view(*index.shape, *columns.shape[2:])


def bags(of_row: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sort the rows by their (R, C, N) bins `of_row`, of which each column has `count`.

    Return the (R, C N) indices of the rows in order of column and bin, and the (R, C count) position at which each bin
    begins in that list. These are the `rows` and `firsts` of `Bins`.
    """
    runs, columns, rows = of_row.shape
    # One flat sort of small integers is a radix sort on the CPU.
    keys = (of_row + count * torch.arange(runs * columns, device=of_row.device).view(runs, columns, 1)).flatten()
    keys, order = keys.to(torch.int16 if runs * columns * count < 2**15 else torch.int32).sort(stable=True)
    firsts = torch.searchsorted(keys, torch.arange(runs * columns * count, dtype=keys.dtype, device=keys.device))
    firsts = firsts.view(runs, -1)
    return (order.int() % rows).view(runs, -1), (firsts - firsts[:, :1]).int()


def bag_sums(rows: Tensor, firsts: Tensor, values: Tensor) -> Tensor:
    """Return the (R C bins, M) sums of (R, N, M) values over each bin's rows, from the `rows` and `firsts` of `bags`.

    Each bin is summed in order, so a run's sums don't depend on the rest of the batch.
    """
    if len(rows) > 1:
        run = torch.arange(len(rows), dtype=torch.int32, device=rows.device)[:, None]
        rows, firsts = rows + values.shape[1] * run, firsts + rows.shape[1] * run
    flat = values.contiguous().view(-1, values.shape[-1])
    return embedding_bag(rows.flatten(), flat, firsts.flatten(), mode="sum")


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
        """Return (B, S) conditions of one term each, with room for `max_terms` terms of `k` literals.

        `code` (B, S, j, 4) has each term's literals as in `Bins.code`, and `used` (B, S, j) marks the real ones.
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
        """Translate each problem's (B, T, k) `terms` from the user's values to ranks, as a (B, 1) batch.

        This is the inverse of `packed`. `active` (B, T) marks the real terms, and `weight` (B, N) weighs the rows. On
        an ordered column a literal becomes the one threshold that keeps all its rows, and is dropped if that threshold
        separates no rows. A term whose rows have no weight is dropped too, and a condition with no term left is always
        true.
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
        """Return a slice of the S conditions, for every problem."""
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

        `source` (B, C) has the index in `x` of each ranked column, and `is_date` (B, C) marks the dates. The terms that
        are not `active` are translated too.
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
