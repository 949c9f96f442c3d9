"""The test at a node of a tree, held as a mask over one column's ranks, and the choice of the best test."""

from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.rules.columns import Columns
from torch_clr.rules.cut_points import short_thresholds
from torch_clr.rules.splits import Split
from torch_clr.search.bins import Bins, Ranked
from torch_clr.support.blocks import summed_by

BINS = 24  # the scan for splits sees this many quantiles or categories of a column, and its missing cells


@dataclass(frozen=True, eq=False)
class NodeTests:
    """The tests at G nodes. A row goes to a node's first child if the test holds on it, and otherwise to the second.

    Attributes
    ----------
    column : (G,) int64
    holds : (G, V) bool
        Whether the test holds on each rank of its column. The last rank stands for a missing cell.
    cuts : (G, 2) int64
        On an ordered column, the lowest and the highest rank at which the second child could about as well begin.
    """

    column: Tensor
    holds: Tensor
    cuts: Tensor


@dataclass(frozen=True, eq=False)
class RankedColumns:
    """The ranks and bins of one problem's C columns of N rows, on which a tree's tests are chosen and evaluated.

    Attributes
    ----------
    rank, bin : (C, N) int64
        A missing cell has the rank V - 1 and the bin `BINS`.
    values : (C, V - 1) float64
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
        """Rank and bin the columns of (N, C) `x`, whose rows have the (N,) sample `weight`."""
        ranked = Ranked.of(x.mT[None], weight[None], columns.mask(columns.labels, x.device)[None])
        most, bins = max(int(ranked.count.max()), 1), Bins.of(ranked, ranked.cuts(BINS)).of_row[0]
        return cls(columns, ranked.rank[0].clamp(max=most), bins, ranked.values[0, :, :most], ranked.ordered[0])

    @property
    def ranks(self) -> int:
        """The number of ranks, V: the most distinct values in any column, and one more for a missing cell."""
        return self.values.shape[-1] + 1

    def answers(self, tests: NodeTests) -> Tensor:
        """Return the (G, N) mask of the rows on which each test holds."""
        return tests.holds.gather(1, self.rank[tests.column])

    def best_tests(
        self, column: Tensor, place: Tensor, regret: Tensor, counted: Tensor, dispersion: Tensor, least: float
    ) -> tuple[NodeTests, Tensor]:
        """Return the best test of a given `column` at each of G nodes, and whether each child gets `least` rows.

        The next three arguments have one shape, with an entry for each row of each node. `place` is V times the
        node's number plus the row's rank, `regret` is its cost in the first child less that in the second, and
        `counted` is false for padding.
        """
        values = torch.stack([regret.double().flatten(), counted.double().flatten()])
        regret, size = summed_by(place.flatten(), values, len(column) * self.ranks).view(2, len(column), -1)
        total, rank = size.sum(-1, keepdim=True), torch.arange(self.ranks, device=column.device)

        # Each threshold is tried with the missing cells in the second child, and then in the first.
        cost, below = (pad(each[:, None, :-1].cumsum(-1), (1, 0)) for each in (regret, size))
        cost = torch.cat([cost, cost + regret[:, None, -1:]], 1)
        below = torch.cat([below, below + size[:, None, -1:]], 1)
        cost = cost.where((below >= least) & (total[:, None] - below >= least), torch.inf)
        takes_missing = cost[:, 1].amin(-1, keepdim=True) < cost[:, 0].amin(-1, keepdim=True)
        # The median of the threshold's posterior is exact at a sharp edge, and steadier than the minimum at a soft one.
        posterior = (cost[:, 1].where(takes_missing, cost[:, 0]) / (-2 * dispersion[:, None])).softmax(-1)
        running, peak = posterior.cumsum(-1), posterior.amax(-1, keepdim=True)
        # The plausible cuts are the central ones, and all that tie with the best, as in a gap between the node's rows.
        is_plausible = ((running >= 0.2) & (running - posterior <= 0.8)) | (posterior >= 0.99 * peak)
        low, high = rank.where(is_plausible, self.ranks).amin(-1), rank.where(is_plausible, 0).amax(-1)
        middle = (running < 0.5).sum(-1)
        thresholded = (rank < middle[:, None]) | ((rank == self.ranks - 1) & takes_missing)

        # A category to which it makes no difference goes with the larger child.
        is_larger = (size * (regret < 0)).sum(-1, keepdim=True) > (size * (regret > 0)).sum(-1, keepdim=True)
        holds = thresholded.where(self.ordered[column, None], (regret < 0) | ((regret == 0) & is_larger))
        first = (size * holds).sum(-1)
        tests = NodeTests(column, holds, torch.stack([low, high], -1))
        return tests, (first >= least) & (total[:, 0] - first >= least)

    def best_tests_on(
        self, column: Tensor, members: Tensor, regret: Tensor, dispersion: Tensor, least: float
    ) -> tuple[NodeTests, Tensor]:
        """Return what `best_tests` does, from the (G, N) masks of the nodes' rows and their (G, N) regrets."""
        place = self.rank[column] + self.ranks * torch.arange(len(column), device=column.device)[:, None]
        return self.best_tests(column, place, regret.where(members, 0), members, dispersion, least)

    def branches(self, tests: NodeTests) -> list[tuple[list[Split], list[Split]]]:
        """Return, for both children of each test, the literals on the user's values whose OR leads to that child."""
        values = pad(self.values[tests.column], (1, 1), value=torch.inf)
        count = values.isfinite().sum(-1, keepdim=True)
        low, high = _shared(tests).clamp(min=1).minimum(count - 1).split(1, -1)
        is_date = self.columns.mask(self.columns.dates, values.device)[tests.column]
        thresholds = short_thresholds(values.gather(1, low)[:, 0], values.gather(1, high + 1)[:, 0], is_date)
        branches = []
        for node, (column, threshold) in enumerate(zip(tests.column.tolist(), thresholds.tolist(), strict=True)):
            holds, cells = tests.holds[node], self.values[column]
            sides = [cells[mask[:-1] & cells.isfinite()].tolist() for mask in (holds, ~holds)]
            if not all(sides):
                literals = [[Split(column, "not missing")] if side else [] for side in sides]
            elif column in self.columns.labels:
                literals = [[Split.of_set(column, frozenset(side), True)] for side in sides]
            else:
                literals = [[Split(column, "<=", threshold)], [Split(column, ">", threshold)]]
            literals[0 if holds[-1] else 1].append(Split(column, "missing"))
            branches.append((literals[0], literals[1]))
        return branches


def _shared(tests: NodeTests) -> Tensor:
    """Return the tests' `cuts`, narrowed so that tests of one column share a threshold if their cuts nearly overlap."""
    columns, cuts = tests.column.tolist(), tests.cuts.tolist()
    for first, second in 2 * list(combinations(range(len(cuts)), 2)):
        low, high = max(cuts[first][0], cuts[second][0]), min(cuts[first][1], cuts[second][1])
        slack = min(cuts[first][1] - cuts[first][0], cuts[second][1] - cuts[second][0]) / 2 + 1
        if columns[first] == columns[second] and low <= high + slack:
            cuts[first] = cuts[second] = sorted((low, high))
    return tests.cuts.new_tensor(cuts)
