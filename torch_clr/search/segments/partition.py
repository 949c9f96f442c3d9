"""Merge the leaves of pruned trees into segments, and move the trees' tests to where the segments' equations meet."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_clr.search.segments.grafting import best_grafts, savings
from torch_clr.search.segments.node_fits import TINY, NodeFits, NodeRows, RidgeSteps, RowTiles, StandardRows, row_costs
from torch_clr.search.segments.node_tests import NodeTests, RankedColumns
from torch_clr.search.segments.split_search import split_ridge
from torch_clr.search.segments.tree import Growth, Trees
from torch_clr.support.tensors import Record, along, map_tensors

_SEGMENT_PRICE = 10.0  # dispersions that a segment must save, since its boundary was chosen from many
_WEAK = 0.01  # the share of a split's ridge that the joint fit of several leaves gets
_GRAFTINGS = 2  # rounds, in each of which every leaf may hand one part to another segment


@dataclass(frozen=True, eq=False)
class Partition:
    """The trees of some `problems` (B,) of a batch, each with room for J splits and L = J + 1 leaves.

    Attributes
    ----------
    rows : (B, N) int64
        The numbers of the problems' rows among all rows of the batch.
    tests : NodeTests
        Their tensors begin with the dimensions (B, J).
    paths : (B, L, J) float64
        1 where a leaf lies below a split's first child, -1 where it lies below the second, and 0 elsewhere. A place
        without a leaf has only zeros.
    segment : (B, L) int64
        Each leaf's segment, which is numbered as one of its leaves is.
    coefficients, dispersion : (B, L, K, d), (B, L)
        The equation of the segment that has each number.
    score : (B,)
        As in `Trees.scores`.
    """

    problems: Tensor
    rows: Tensor
    tests: NodeTests
    paths: Tensor
    segment: Tensor
    coefficients: Tensor
    dispersion: Tensor
    score: Tensor

    @classmethod
    def of(cls, trees: Trees, length: int) -> "Partition | None":
        """Return the pruned trees that have a split, with each leaf as a segment, or None if no tree has one.

        `length` is the number of rows in a problem. A problem appears once for each distinct way to prune its tree.
        """
        splits, (kept, way) = trees.splits, trees.kept.nonzero().unbind(1)
        by_problem: dict[tuple[int, int], tuple[list[int], dict[int, list[int]]]] = {}
        for split, node, *key in torch.stack([kept, splits.node[kept], splits.problem[kept], way], 1).tolist():
            own, leaves = by_problem.setdefault((key[0], key[1]), ([], {node: []}))
            path = leaves.pop(node)
            leaves |= {2 * split + side: [*path, *[0] * (len(own) - len(path)), 1 - 2 * side] for side in (0, 1)}
            own.append(split)
        if not by_problem:
            return None
        by_problem = dict({tuple(tree[0]): (key, tree) for key, tree in sorted(by_problem.items())}.values())
        most = max(len(own) for own, _ in by_problem.values())

        def padded(lists: list[list[int]], size: int) -> Tensor:
            return kept.new_tensor([each + [0] * (size - len(each)) for each in lists])

        own_splits = padded([own for own, _ in by_problem.values()], most)
        nodes = padded([list(leaves) for _, leaves in by_problem.values()], most + 1)
        paths = [path for _, each in by_problem.values() for path in [*each.values(), *[[]] * (most + 1 - len(each))]]
        problems, way = kept.new_tensor(list(by_problem)).unbind(1)
        return cls(
            problems,
            problems[:, None] * length + torch.arange(length, device=kept.device),
            map_tensors(lambda values: values[own_splits], splits.tests),
            padded(paths, most).view(len(problems), -1, most).double(),
            torch.arange(most + 1, device=kept.device).expand_as(nodes),
            splits.coefficients.flatten(0, 1)[nodes],
            trees.roots.dispersion[problems, None].expand_as(nodes),
            trees.scores[problems, way],
        )

    def with_grafts(self, tests: NodeTests, target: Tensor, side: Tensor) -> "Partition":
        """Return the partition in which each leaf is split by its own test, unless its (B, L) `side` is 0.

        The `tests` are (B, L) too. The first child moves where `side` is 1, and the second where it is -1. That child
        joins the segment of the (B, L) `target` leaf, and the other keeps the leaf's place.
        """
        (count, size), added = side.shape, int((side != 0).sum(1).max())
        if not added:
            return self
        leaf = (side == 0).argsort(dim=1, stable=True)[:, :added]
        grafted = torch.arange(count, device=side.device)[:, None], leaf
        side, place = side.gather(1, leaf), torch.arange(size + added, device=side.device)
        stays = -side[:, None] * (leaf[:, None] == place[:size, None])
        moves = torch.cat([self.paths[grafted] * side.abs()[..., None], torch.diag_embed(side)], -1)
        segment = self.segment.gather(1, target.gather(1, leaf)).where(side != 0, place[size:])

        def joined(old: Tensor, new: Tensor) -> Tensor:
            return torch.cat([old, new[grafted]], 1)

        return replace(
            self,
            tests=map_tensors(joined, self.tests, tests),
            paths=torch.cat([torch.cat([self.paths, stays], -1), moves], 1),
            segment=torch.cat([self.segment, segment], 1),
            coefficients=joined(self.coefficients, self.coefficients),
            dispersion=joined(self.dispersion, self.dispersion),
        )

    def lookups(self, cells: RankedColumns) -> Tensor:
        """Return the (B, J, N) `RankedColumns.places` of every row at every split."""
        split = torch.arange(self.tests.column.numel(), device=self.rows.device).view(len(self.rows), -1, 1)
        return cells.places(self.tests.column, split, self.rows[:, None])

    def answers(self, cells: RankedColumns) -> Tensor:
        """Return the (B, J, N) answers of the tests on every row: 1 where a test holds, and -1 elsewhere."""
        return 2 * self.tests.holds.take(self.lookups(cells)).double() - 1

    def leaves(self, cells: RankedColumns) -> Tensor:
        """Return each row's (B, N) leaf."""
        return failures(self.paths, self.answers(cells)).min(1).indices


def failures(paths: Tensor, answers: Tensor) -> Tensor:
    """Return how many tests on each of (B, L, J) `paths` each row fails, as (B, L, N).

    `answers` come from `Partition.answers`. A row is in the leaf where it fails none. An empty path gives infinity.
    """
    length = paths.abs().sum(-1, keepdim=True)
    return (length.where(length > 0, torch.inf) - paths @ answers) / 2


@dataclass(frozen=True, eq=False)
class Merging:
    """Turns the `trees` that were grown on these `rows` and `cells` into a `Partition`."""

    rows: StandardRows
    cells: RankedColumns
    trees: Trees
    growth: Growth

    def partition(self) -> Partition | None:
        """Return the segments of the problems whose tree has a split, or None if none has."""
        found = Partition.of(self.trees, self.growth.block.shape[1])
        if found is None:
            return None
        # Rows on the wrong side of a test would keep equal leaves apart, so the tests move before the merging.
        found, nodes, fits = self._refitted(self._retested(found))
        if found.paths.shape[1] > 2:
            found = self._best_merged(found, nodes, fits)
        for _ in range(_GRAFTINGS):
            found, is_grafted = self._grafted(found)
            if not is_grafted.any():
                break
            # Segments may have differed only in the rows that they have now lost.
            merged = self._merged(*self._refitted(found))
            found = _where(is_grafted, self._retested(self._refitted(merged)[0]), found)
        return found

    def _best_merged(self, found: Partition, nodes: NodeRows, fits: NodeFits) -> Partition:
        """Merge the leaves, and keep the way to prune each problem's tree that then scores best."""
        before = self._criterion(found, nodes, fits)
        found, nodes, fits = self._refitted(self._merged(found, nodes, fits))
        score = (found.score.exp() + self._criterion(found, nodes, fits) - before).float()
        is_rival = found.problems[:, None] == found.problems
        best = score.where(is_rival, torch.inf).argmin(1).unique()
        return self._retested(map_tensors(lambda values: values[best], found))

    def _grafted(self, found: Partition) -> tuple[Partition, Tensor]:
        """Return the partition with each leaf's best graft, and the (B,) mask of the problems that got any.

        A graft splits a leaf, and gives one child to another segment whose equation fits it better.
        """
        size, leaf = found.segment.shape[1], found.leaves(self.cells)
        weight, dispersion = self.rows.weight[found.problems, :, 0], found.dispersion.gather(1, found.segment)
        saved = savings(self.costs(found), dispersion, weight, leaf) * found.paths.any(-1, keepdim=True)
        problem, row = (weight > 0).nonzero().unbind(1)
        least, counts = (each.repeat_interleave(size) for each in (self.growth.least[found.problems], weight.sum(1)))
        rows, node = found.rows[problem, row], leaf[problem, row] + size * problem
        grafts = best_grafts(saved[problem, :, row], rows, node, self.cells, least, counts)
        tests, target, side = _by_problem(grafts, size)
        return found.with_grafts(tests, target, side), side.any(1)

    def _criterion(self, found: Partition, nodes: NodeRows, fits: NodeFits) -> Tensor:
        """Return the (B,) value of Mallows's estimate of the segments' total cost on new rows."""
        reach = self.trees.reach[found.problems][nodes.tiles.owner // found.segment.shape[1], None, None]
        costs = nodes.tiles.sums(nodes.rows.weight * row_costs(nodes.rows, nodes.linear(fits.coefficients), reach))
        return (costs + 2 * (fits.freedom + 1) * fits.noise * fits.unit).view(len(found.problems), -1).sum(1)

    def costs(self, found: Partition) -> Tensor:
        """Return each row's (B, L, N) weighted cost under the equation of each leaf's segment."""
        rows = map_tensors(lambda values: values[found.problems, None].mT, self.rows)
        coefficients = found.coefficients.take_along_dim(found.segment[..., None, None], 1)
        linear = (coefficients.flatten(1, 2) @ rows.y[:, 0]).unflatten(1, coefficients.shape[1:3])
        return (rows.weight * row_costs(rows, linear, self.trees.reach[found.problems, None, None, None])).sum(2)

    def _refitted(self, found: Partition) -> tuple[Partition, NodeRows, NodeFits]:
        """Return the partition with its equations fitted again, and the rows and the fits of its B L segments."""
        count, size = found.segment.shape
        problem, row = (self.rows.weight[found.problems, :, 0] > 0).nonzero().unbind(1)
        segment = found.segment.gather(1, found.leaves(self.cells))[problem, row] + size * problem
        tiles = RowTiles.of(found.rows[problem, row], segment, count * size)
        nodes, roots = NodeRows.of(self.rows, tiles, tiles.real), found.problems[:, None].expand(-1, size).flatten()
        fits = nodes.fitted(self.trees.roots[roots], found.coefficients.flatten(0, 1), 2)
        coefficients = nodes.without_idle_slopes(fits.coefficients).view_as(found.coefficients)
        return replace(found, coefficients=coefficients, dispersion=fits.dispersion.view(count, size)), nodes, fits

    def _retested(self, found: Partition) -> Partition:
        """Return the partition with each threshold or set at its best, given the other tests and the equations."""
        failed, costs = failures(found.paths, answers := found.answers(self.cells)), self.costs(found)
        inside, sides = (failed == 0).double(), found.paths.mT
        # A row that fails just one test on a leaf's path would reach that leaf if that test went the other way.
        beside = costs.where(failed == 1, 0)
        elsewhere = (sides.abs() @ beside - answers * (sides @ beside)) / 2
        regret = answers * ((costs * inside).sum(1, keepdim=True) - elsewhere)
        is_counted = (sides.abs() @ inside > 0) & (self.rows.weight[found.problems] > 0).mT
        noise = found.dispersion.gather(1, found.segment)[:, None] @ inside
        noise = (noise * is_counted).sum(-1, keepdim=True) / (is_counted.sum(-1, keepdim=True) + TINY)
        entries = is_counted.flatten().nonzero()[:, 0]
        place, regret = found.lookups(self.cells).take(entries), (regret / noise).take(entries)
        least = self.growth.least[found.problems].repeat_interleave(size := sides.shape[1])
        best = self.cells.best_tests(found.tests.column.flatten(), place, regret, torch.ones_like(regret), least)
        tests, is_valid = _by_problem(best, size)
        return replace(found, tests=_where(is_valid, tests, found.tests))

    def _merged(self, found: Partition, nodes: NodeRows, fits: NodeFits) -> Partition:
        """Return the partition with segments merged in pairs, the most alike first.

        Merging goes on while there are too many segments, or one equation fits some pair about as well as two.
        `nodes` and `fits` come from `_refitted`. A merged segment gets the joint equation of its parts.
        """
        (count, size), device = found.segment.shape, found.segment.device
        roots = self.trees.roots[found.problems]
        response, mass = nodes.working(nodes.linear(fits.coefficients))
        origin = roots.coefficients[:, None].expand_as(found.coefficients)
        matrices = nodes.tiles.grams(nodes.values(response - nodes.linear(origin.flatten(0, 1))), mass)
        matrices = matrices.unflatten(0, (count, size))
        rows = (nodes.sizes * (nodes.mass > TINY)).view(count, size)
        noise, segment, is_merged = found.dispersion * rows, found.segment, torch.zeros_like(rows, dtype=torch.bool)
        worth = rows.new_full((count, size, size), torch.inf)
        is_new = torch.ones_like(worth, dtype=torch.bool).triu(1)
        while True:
            own, *pair = (is_new & (rows[:, None] * rows[..., None] > 0)).nonzero().unbind(1)
            both = own[:, None], torch.stack(pair, 1)
            worth[own, pair[0], pair[1]] = _worth(matrices[both], rows[both], noise[both], roots.relevance[own])
            lowest, place = worth.flatten(1).float().min(1)
            going = ((lowest <= 0) | ((rows > 0).sum(1) > self.growth.max_segments)).nonzero()[:, 0]
            if not len(going):
                break
            kept, gone = (going, place[going] // size), (going, place[going] % size)
            for values in (matrices, rows, noise):
                values[kept] += values[gone]
            rows[gone], worth[gone], worth[going, :, gone[1]] = 0, torch.inf, torch.inf
            number = torch.arange(size, device=device).repeat(count, 1).index_put_(gone, kept[1])
            segment, is_kept = number.gather(1, segment), torch.zeros_like(rows, dtype=torch.bool)
            is_kept[kept] = is_merged[kept] = True
            is_new = (is_kept[:, None] | is_kept[..., None]).triu(1)
        # From the equation of one leaf, a robust fit would take the rows of the other leaves for outliers.
        ridge = split_ridge(matrices, rows.clamp(min=1)[..., None, None], roots.relevance[:, None])
        joint = origin + RidgeSteps.of(matrices, _WEAK * ridge).coefficients()
        return replace(found, segment=segment, coefficients=_where(is_merged, joint, found.coefficients))


def _where(mask: Tensor, record: Record, other: Record) -> Record:
    """Return the tensors of `record` where a `mask` of their first dimensions holds, and elsewhere those of `other`."""
    return map_tensors(lambda own, others: own.where(along(mask, own), others), record, other)


def _by_problem(record: Record, size: int) -> Record:
    """Return the `record` with the first dimension of each tensor split into one for the problems and one of `size`."""
    return map_tensors(lambda values: values.unflatten(0, (-1, size)), record)


def _worth(pairs: Tensor, rows: Tensor, noise: Tensor, relevance: Tensor) -> Tensor:
    """Return the (P,) cost that two equations save over one, less a penalty, for P pairs of segments.

    `pairs` (P, 2, K, d + 1, d + 1) are their Gram matrices. `rows` (P, 2) are their effective sizes, and `noise` is
    that times their dispersions. `relevance` is as in `NodeFits`.
    """
    total, size = pairs.sum(1), rows.sum(1, keepdim=True)
    # The smaller part's noise decides how far two fits differ by chance.
    noise = (noise / rows * rows.flip(-1)).sum(-1) / size[:, 0]
    ridge = split_ridge(total, size[..., None], relevance)
    # Both parts step from their joint fit. The identity's last column turns a residual into that fit's residual.
    change = torch.eye(total.shape[-1], dtype=total.dtype, device=total.device).repeat(*total.shape[:2], 1, 1)
    change[..., :-1, -1] = -RidgeSteps.of(total, _WEAK * ridge).coefficients()
    pairs = change.mT[:, None] @ pairs @ change[:, None]
    steps = RidgeSteps.of(torch.cat([pairs, pairs.sum(1, keepdim=True)], 1), ridge[:, None])
    first, second, together = (steps.loss() + 2 * noise[:, None, None] * steps.complexity()).sum(-1).unbind(1)
    return (together - first - second - _SEGMENT_PRICE * noise).nan_to_num(0, 0, 0)
