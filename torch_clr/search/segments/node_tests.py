"""The tests at a tree's nodes: their form on the columns' ranks, and the best test of a given column."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.rules.columns import Columns
from torch_clr.search.bins import Ranked
from torch_clr.support.tensors import block_size, summed_by

BINS = 16  # the scan for splits sees this many quantiles or categories of a column, and its missing cells
_CELLS = 2**18  # that are ranked at once
_MOST_REGRET = 1e4  # dispersions: the regrets of all nodes share one running sum, which larger ones would swamp


@dataclass(frozen=True, eq=False)
class NodeTests:
    """The tests at G nodes. A row goes to a node's first child if the test holds on it, and otherwise to the second.

    Attributes
    ----------
    column : (G,) int64
    holds, seen : (G, V) bool
        Whether the test holds on each rank of its column, and whether a row of the node has that rank. The last rank
        stands for a missing cell.
    cuts : (G, 2) int64
        On an ordered column, the lowest and the highest rank at which the second child could about as well begin.
    """

    column: Tensor
    holds: Tensor
    seen: Tensor
    cuts: Tensor


@dataclass(frozen=True, eq=False)
class RankedColumns:
    """The ranks and bins of C columns of B problems of N rows, on which the trees' tests are chosen and evaluated.

    Attributes
    ----------
    rank, bin : (C, B N) int32, (C, B N) uint8
        A missing cell has the rank V - 1 and the bin `BINS`.
    values : (B, C, V - 1) float64
        The distinct values, padded with infinity.
    ordered : (C,) bool
    """

    columns: Columns
    rank: Tensor
    bin: Tensor
    values: Tensor
    ordered: Tensor

    @classmethod
    def of(cls, columns: Columns, x: Tensor, weight: Tensor) -> "RankedColumns":
        """Rank and bin the columns of (B, N, C) `x`, whose rows have the (B, N) sample `weight`."""
        categorical, step = columns.mask(columns.labels, x.device), block_size(_CELLS, x.device) // weight.numel() + 1
        parts = []
        for cells, kinds in zip(x.mT.split(step, 1), categorical.split(step), strict=True):
            ranked = Ranked.of(cells, weight, kinds.expand(len(x), -1))
            parts.append((ranked.rank.int(), ranked.binned(ranked.cuts(BINS)).byte(), ranked.values, ranked.count))
        rank, bins, values, count = (torch.cat(each, 1) for each in zip(*parts, strict=True))
        most = max(int(count.max()), 1)
        rank, bins = (each.transpose(0, 1).flatten(1) for each in (rank.clamp_(max=most), bins))
        return cls(columns, rank.contiguous(), bins.contiguous(), values[..., :most], ~categorical)

    @property
    def ranks(self) -> int:
        """The number of ranks, V: the most distinct values in any column, and one more for a missing cell."""
        return self.values.shape[-1] + 1

    def places(self, column: Tensor, node: Tensor, rows: Tensor) -> Tensor:
        """Return the index of each row's answer in the flattened `NodeTests.holds`.

        `column` is each node's tested column, and `node` indexes it as a flat list. `node` and `rows` broadcast, and
        pair a node with a row's number among all B N rows.
        """
        return self.rank.take(column.take(node) * self.rank.shape[1] + rows) + self.ranks * node

    def best_tests(
        self, column: Tensor, place: Tensor, regret: Tensor, counted: Tensor, least: Tensor
    ) -> tuple[NodeTests, Tensor]:
        """Return the best test of a given `column` at each of G nodes, and whether each child gets (G,) `least` rows.

        The other arguments have one shape, with an entry for each row of each node. `place` comes from `places`, the
        `regret` is the row's cost in the first child less that in the second, in dispersions, and `counted` is false
        for a row that must not count.
        """
        count, last = len(column), self.ranks - 1
        # The rows of one node that have one rank form a cell. The cells are sorted by node, and then by rank.
        cells, cell = place.flatten().unique(return_inverse=True)
        sums = torch.stack([regret.clamp(-_MOST_REGRET, _MOST_REGRET).flatten(), counted.flatten()])
        sums, node, rank = summed_by(cell, sums, len(cells)), cells // self.ranks, cells % self.ranks

        def running(values: Tensor) -> tuple[Tensor, Tensor]:
            """Return the cumulative sums of (·, cells) values within each node, and each cell's node's total."""
            totals = summed_by(node, values, count)
            return values.cumsum(-1) - (totals.cumsum(-1) - totals)[:, node], totals[:, node]

        def lowest(values: Tensor) -> Tensor:
            """Return the (·, G) minimum of (·, cells) values in each node."""
            start = values.new_zeros(len(values), count)
            return start.scatter_reduce_(1, node.expand_as(values), values, "amin", include_self=False)

        # A threshold follows each cell. It is tried with the missing cells in the second child, and then in the first.
        below, totals = running(torch.cat([sums, sums * (rank == last)]))
        cost, size = torch.stack([below[:2], below[:2] + totals[2:]], 1)
        is_allowed = (size.minimum(totals[1] - size) >= least[node]) & (rank < last)
        best = lowest(cost := cost.where(is_allowed, 1e100))
        takes_missing = best[1] < best[0] - 1e-6
        # The median of the threshold's posterior is exact at a sharp edge, and steadier than the minimum at a soft one.
        likelihood = ((best.amin(0)[node] - cost[1].where(takes_missing[node], cost[0])) / 2).exp()
        reached, total = running(likelihood[None])
        is_plausible = ((reached >= 0.2 * total) & (reached - likelihood <= 0.8 * total))[0] | (likelihood >= 0.99)
        following = (cells.roll(-1) - cells + rank).clamp(max=last)
        following = following.where(following > rank, last)
        middle = ((rank + following + 1) // 2).where(following < last, last)
        ends = torch.stack([middle, rank + 1, -following])
        cut, low, high = lowest(ends.where(torch.cat([reached >= 0.4999 * total, is_plausible.expand(2, -1)]), last))
        holds = torch.arange(self.ranks, device=cut.device) < cut[:, None]
        holds[:, -1] = takes_missing

        is_seen, is_ordered = sums[1] > 0, self.ordered[column]
        if self.columns.labels:
            # A category that the node lacks goes with the child that has more categories.
            prefers = sums[0] < 0
            rest = summed_by(node, (2.0 * prefers - 1) * (is_seen & (rank < last)), count) > 0
            sets = rest[:, None].repeat(1, self.ranks)
            sets.view(-1)[cells] = prefers.where(is_seen, rest[node])
            holds = holds.where(is_ordered[:, None], sets)
        seen = torch.zeros_like(holds)
        seen.view(-1)[cells] = is_seen
        first, everyone = summed_by(node, torch.stack([sums[1] * holds.take(cells), sums[1]]), count)
        return NodeTests(column, holds, seen, torch.stack([low, -high], -1)), first.minimum(everyone - first) >= least
