"""Find the split of each leaf that lowers the cost most, if each child takes one ridge Newton step from the leaf.

To rate every cut exactly would take a d × d solve for each. So the search has three stages.

1. The *scan* rates every cut of every column by a score test of whether the coefficients differ between the children,
much as model-based recursive partitioning does. With the predictors whitened in the leaf, it takes each child's
information matrix to be diagonal. A child's gain is then Σ score² / (information + ridge) over the predictors. Both
parts are sums over rows, so one histogram by bin and its cumulative sum give them for all cuts. Categories are first
put in an order, and then cut like numbers.

2. The best cuts of the few best columns are rated exactly, from their children's loss matrices. Each pays a penalty for
its further slopes, and for the number of cuts that it was chosen from.

3. The winner's threshold leaves the grid of the bins, for the rank at which its two equations meet.
"""

import math
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import diagonal
from torch_clr.losses import PenalisedFit, homogeneous, whitening
from torch_clr.rules.columns import Columns
from torch_clr.rules.literals import Split
from torch_clr.rules.thresholds import short_thresholds
from torch_clr.search.bins import Bins, Ranked, bag_sums, bags
from torch_clr.search.segments.node_fits import NodeFits, NodeRows, RowTiles
from torch_clr.support.tensors import summed_by

BINS = 24  # the scan for splits sees this many quantiles or categories of a column, and its missing cells

RIDGE_ROWS = 10.0  # while splits are compared, a child's slopes are held to its parent's as if by this many rows
_FINALISTS = 4
_SCANNED_TOGETHER = 64  # columns, which bounds the memory of the histogram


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


def ridge_steps(matrices: Tensor, ridge: Tensor) -> PenalisedFit:
    """Return the ridge regressions of the residuals, for loss matrices whose first predictor is the free intercept."""
    return PenalisedFit(matrices, pad(ridge, (1, 0)))


def complexity(steps: PenalisedFit) -> Tensor:
    """Return the slopes' Occam penalty: half the log-determinant of their posterior over their prior precision."""
    assert steps.penalties is not None
    mass = steps.matrices[..., 1, 1]
    return (steps.log_determinant() - mass.where(mass > 0, 1).log() - steps.penalties[..., 1:].log().sum(-1)) / 2


@dataclass(frozen=True, eq=False)
class SplitProposals:
    """The best split of each of G leaves: its test, its gain, and the change that it makes to the coefficients.

    Attributes
    ----------
    gain : (G,)
        The fall in the cost, less a charge for complexity. It is -inf where there is no split.
    steps : (G, 2, d)
        From the leaf's coefficients to those of its children.
    """

    tests: NodeTests
    gain: Tensor
    steps: Tensor


def best_splits(leaves: NodeRows, fits: NodeFits, cells: RankedColumns, least: float) -> SplitProposals:
    """Propose a split of each leaf that leaves at least `least` rows to each child."""
    groups, leaf = leaves.groups, torch.arange(len(fits.unit), device=fits.unit.device)
    response, curvature = leaves.working(linear := leaves.linear(fits.coefficients))
    values = leaves.values(response - linear).float()
    curvature, noise = (curvature / groups.spread(fits.unit)[:, None]).float(), fits.noise.float()
    total = groups.grams(values, curvature)
    # The second part keeps the matrices definite in float32.
    ridge = (RIDGE_ROWS / fits.relevance).float() + 1e-5 * diagonal(total)[:, 2:]
    unsplit = ridge_steps(total, ridge)

    # Stage 1: scan all columns, and keep the finalists.
    rating, choices, first_bins = scanned(groups, _scores(groups, values, curvature, unsplit), cells, least)
    charge = noise[:, None] * choices
    rating, column = (rating - charge).topk(min(_FINALISTS, len(cells.bin)))

    def children(first: Tensor) -> Tensor:
        """Return the (G, 2) loss matrices of the rows in the (T, S) mask `first`, and of each leaf's other rows."""
        own = groups.grams(values, curvature * first)
        return torch.stack([own, total - own], 1)

    # Stage 2: rate the finalists' cuts exactly.
    binned = cells.bin[groups.spread(column)[..., None], groups.rows[:, None]]
    firsts = groups.spread(first_bins[leaf[:, None], column]).gather(-1, binned)
    split = ridge_steps(torch.stack([children(first) for first in firsts.unbind(1)], 1), ridge[:, None, None])
    gain = split.gain().sum(-1) - unsplit.gain()[:, None] - charge.gather(1, column)
    gain = gain - noise[:, None] * (complexity(split).sum(-1) - complexity(unsplit)[:, None])
    gain, best = gain.where(rating.isfinite() & gain.isfinite(), -torch.inf).max(-1)

    # Stage 3: move the threshold to where the two equations meet, refit them, and move it once more.
    column, steps = column[leaf, best], split.coefficients[leaf, best]
    place = cells.rank[groups.spread(column)[:, None], groups.rows] + cells.ranks * groups.owner[:, None]
    for remaining in reversed(range(2)):
        first, second = (groups.spread(homogeneous(steps)) @ values.mT).square().unbind(1)
        tests, is_valid = cells.best_tests(column, place, curvature * (first - second), groups.real, noise, least)
        if remaining:
            steps = ridge_steps(children(tests.holds.flatten()[place]), ridge[:, None]).coefficients
    return SplitProposals(tests, (gain * fits.unit).where(is_valid, -torch.inf), steps.double().nan_to_num(0, 0, 0))


def _scores(groups: RowTiles, values: Tensor, curvature: Tensor, unsplit: PenalisedFit) -> Tensor:
    """Return the (T S, 2 d + 1) terms that the scan sums: each row's scores, its information, and a count of 1.

    A score is a whitened predictor times the residual and the working weight, and the information is that predictor's
    weighted square. The count is 0 for padding.
    """
    assert unsplit.penalties is not None
    products = unsplit.matrices[:, 1:, 1:] + torch.diag_embed(unsplit.penalties)
    whitened = values[..., 1:] @ groups.spread(whitening(products, 1e-7))
    residual = groups.products(values, -homogeneous(unsplit.coefficients))
    weighted = whitened * curvature[..., None]
    return torch.cat([weighted * residual[..., None], weighted * whitened, groups.real[..., None]], -1).flatten(0, 1)


def scanned(groups: RowTiles, scores: Tensor, cells: RankedColumns, least: float) -> tuple[Tensor, ...]:
    """Find the best cut of each of C columns in each of G leaves, by the score test in this module's docstring.

    `scores` is laid out as `_scores` returns it, and a cut must leave `least` rows to each child. Returns the cuts' (G,
    C) ratings, the (G, C) log of the number of cuts that each was chosen from, and the (G, C, bins) mask of the bins in
    the first child.
    """
    chunks = zip(cells.bin.split(_SCANNED_TOGETHER), cells.ordered.split(_SCANNED_TOGETHER), strict=True)
    scans = [_scan(groups, scores, *chunk, least) for chunk in chunks]
    return tuple(torch.cat(each).transpose(0, 1) for each in zip(*scans, strict=True))


def _scan(groups: RowTiles, scores: Tensor, bins: Tensor, ordered: Tensor, least: float) -> tuple[Tensor, ...]:
    """Do the work of `scanned` for a few columns with these (C, N) `bins`. The results have the columns first."""
    dim, width = scores.shape[-1] // 2, BINS + 1
    # One histogram, of shape (C, G, bins, 2 d + 1), sums the rows' terms by column, leaf and bin.
    keys = bins.index_select(1, groups.rows.flatten()) + width * groups.owner.repeat_interleave(groups.rows.shape[1])
    histogram = bag_sums(*bags(keys[None], groups.count * width), scores[None]).view(len(bins), groups.count, width, -1)
    position = torch.arange(width, device=bins.device).repeat(len(bins), groups.count, 1)
    if len(unordered := (~ordered).nonzero()[:, 0]):
        categories = histogram[unordered]
        order = _category_order(categories[..., :dim], categories[..., -1:])
        histogram[unordered], position[unordered] = categories.take_along_dim(order[..., None], -2), order.argsort(-1)
    # Cut j sends the first j + 1 bins to the first child. After whitening, a leaf's information and its ridge add up
    # to 1 in each direction, so the ridge is what the information lacks of 1.
    running = histogram.cumsum(-2)
    total, first = running[..., -1:, :], running[..., :-1, :]
    second, ridge = total - first, (1 - total[..., dim:-1]).clamp(min=0) + 1e-3
    rating = first[..., :dim].square() / (first[..., dim:-1] + ridge)
    rating = (rating + second[..., :dim].square() / (second[..., dim:-1] + ridge)).sum(-1)
    is_filled = histogram[..., -1] > 0
    is_valid = (first[..., -1] >= least) & (second[..., -1] >= least) & is_filled[..., :-1]
    rating, cut = rating.where(is_valid, -torch.inf).max(-1)
    # An ordered column offers one cut in each gap between its bins, and categories about 2 ** (gaps - 1) subsets.
    gaps = (is_filled.sum(-1) - 1).clamp(min=1).to(rating.dtype)
    return rating, gaps.log().where(ordered[:, None], (gaps - 1) * math.log(2)), position <= cut[..., None]


def _category_order(scores: Tensor, counts: Tensor) -> Tensor:
    """Return the order of the categories along the first principal component of their (..., bins, d) scores."""
    scale = counts.clamp(min=1).rsqrt()
    similarity = (scaled := scores * scale) @ scaled.mT
    # Power iteration: each column of a high power of the matrix is close to a multiple of its first eigenvector.
    similarity = torch.linalg.matrix_power(similarity / (diagonal(similarity).sum(-1)[..., None, None] + 1e-30), 4)
    component = similarity.take_along_dim(diagonal(similarity).argmax(-1)[..., None, None], -1)
    return (component * scale)[..., 0].argsort(dim=-1, stable=True)
