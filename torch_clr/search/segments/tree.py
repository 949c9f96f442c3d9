"""Grow a model tree, and merge its leaves into segments.

`grown` takes the best split first, and chooses the tree's size by cross-validation. The tree on all rows and the tree
without each fold grow together, as one batch.

`partitioned` merges the leaves that one equation fits, and moves the tree's tests to where equations meet.
A greedy first tree can waste splits before its leaves are pure, but its pure leaves reveal the equations. With those
known, finding the conditions is classification, which is far easier. So a second tree classifies the rows by the
equation that fits them, and the better of the two trees is kept.
"""

from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.search.segments.node_fits import (
    GROSS_ERROR,
    NOISE_FLOOR,
    TINY,
    NodeFits,
    NodeRows,
    RowTiles,
    StandardRows,
    constant_fits,
)
from torch_clr.search.segments.split_search import (
    RIDGE_ROWS,
    NodeTests,
    RankedColumns,
    SplitProposals,
    best_splits,
    complexity,
    ridge_steps,
    scanned,
)
from torch_clr.support.tensors import along, map_tensors, summed_by

Record = TypeVar("Record")
_SPARE_LEAVES = 10  # beyond `max_segments`, since a segment may take several
# The share of the held-out cost that a split must save, and that for a spare leaf, which lengthens a condition.
_SPLIT_PRICE, _SPARE_PRICE = 0.0005, 0.008
# A tree must beat one equation by this many standard errors plus this many dispersions.
_STANDARD_ERRORS, _DISPERSIONS = 0.5, 9.0
_PATIENCE = 3  # splits in a row that may fail to lower the held-out cost

_LEAST_GAIN = 4.0  # in rows' worth of Gini impurity
_SEGMENT_PRICE = 10.0  # dispersions that a segment must save, since its boundary was chosen from many


@dataclass(frozen=True, eq=False)
class Tree:
    """A binary tree of K splits. Node 0 is the root, and split k makes node 2k + 1, where its test holds, and 2k + 2.

    Attributes
    ----------
    parents : list of K int
        The node that each split divides.
    tests : NodeTests
    fits : NodeFits
        The equation of every node, as it was fitted while the tree grew.
    """

    parents: list[int]
    tests: NodeTests
    fits: NodeFits

    @property
    def leaves(self) -> list[int]:
        """The numbers of the nodes that are not split, rising."""
        return [node for node in range(2 * len(self.parents) + 1) if node not in self.parents]

    def members(self, cells: RankedColumns) -> Tensor:
        """Return the (2K + 1, N) mask of the rows in every node."""
        answers = cells.answers(self.tests)
        members = [answers.new_ones(answers.shape[-1])]
        for parent, holds in zip(self.parents, answers, strict=True):
            members += [members[parent] & holds, members[parent] & ~holds]
        return torch.stack(members)


def grown(
    rows: StandardRows, cells: RankedColumns, block: Tensor, folds: int, max_segments: int, least: float
) -> Tree | None:
    """Grow a tree to the size with the least penalised held-out cost. Return None if one equation does as well.

    `block` (N,) numbers the sets of related rows in random order, and each child has at least `least` rows.
    """
    fold, tree = block % folds, torch.arange(folds + 1, device=block.device)
    is_training = fold != tree[:, None]  # the last tree holds nothing out
    leaf = torch.zeros_like(is_training, dtype=torch.int64)
    newest = NodeRows.of(rows, is_training)
    fits = newest.fitted(constant_fits(rows, is_training), 3 if rows.family.is_quadratic else 4)
    nodes, ranges = _appended(None, (fits, newest.groups.ranges(newest.rows.y)), len(tree))
    dispersion, reach = fits.dispersion[-1], 4 * newest.huber_threshold(newest.linear(fits.coefficients))[-1]
    costs = [_held_out_costs(rows, nodes.coefficients, ranges, fold, leaf, reach)]
    floor = NOISE_FLOOR * len(block)
    proposals: SplitProposals | None = None
    parents: list[int] = []
    best, charge, scores = 0, 0.0, [float((costs[0].sum() + floor).log())]
    while len(parents) + 1 < max_segments + _SPARE_LEAVES and len(parents) - best < _PATIENCE:
        proposals = _appended(proposals, best_splits(newest, fits, cells, least), len(tree))
        gain, node = proposals.gain.max(-1)
        if not gain[-1].isfinite():
            break
        proposals.gain[tree, node] = -torch.inf
        chosen, parent = map_tensors(lambda values, node=node: values[tree, node], (proposals, nodes))
        holds, is_inside = cells.answers(chosen.tests), (leaf == node[:, None]) & gain.isfinite()[:, None]
        parents.append(int(node[-1]))
        leaf = (2 * len(parents) - holds.long()).where(is_inside, leaf)
        sides = torch.stack([holds, ~holds], 1) & (is_inside & is_training)[:, None]
        newest = NodeRows.of(rows, sides.flatten(0, 1))
        parent = parent.repeated(2)
        start = parent.coefficients + chosen.steps.flatten(0, 1) if rows.family.is_quadratic else None
        fits = newest.fitted(parent, 2 if rows.family.is_quadratic else 3, start)
        nodes, ranges = _appended((nodes, ranges), (fits, newest.groups.ranges(newest.rows.y)), len(tree))
        costs.append(_held_out_costs(rows, nodes.coefficients, ranges, fold, leaf, reach))
        charge += float(dispersion / (costs[0].sum() + floor))
        charge += _SPLIT_PRICE if len(parents) < max_segments else _SPARE_PRICE
        scores.append(float((costs[-1].sum() + floor).log()) + charge)
        best = scores.index(min(scores))

    gains = summed_by(block, costs[0] - costs[best], int(block.max()) + 1)
    doubt = _STANDARD_ERRORS * gains.std() * len(gains) ** 0.5 + _DISPERSIONS * dispersion
    if proposals is None or gains.sum() <= doubt:
        return None
    tests = map_tensors(lambda values: values[-1, parents[:best]], proposals.tests)
    return Tree(parents[:best], tests, map_tensors(lambda values: values[-1, : 2 * best + 1], nodes))


def _appended(nodes: Record | None, new: Record, trees: int) -> Record:
    """Append the newest nodes, which come tree by tree, to a record whose first two dimensions are trees and nodes."""
    new = map_tensors(lambda values: values.unflatten(0, (trees, -1)), new)
    return new if nodes is None else map_tensors(lambda *both: torch.cat(both, 1), nodes, new)


def _held_out_costs(
    rows: StandardRows, coefficients: Tensor, ranges: tuple[Tensor, Tensor], fold: Tensor, leaf: Tensor, reach: Tensor
) -> Tensor:
    """Return each row's (N,) cost in the tree that never saw it. Past a residual of `reach`, it is Huber's loss."""
    node = fold * coefficients.shape[1] + leaf.gather(0, fold[None])[0]
    coefficients, low, high = (each.flatten(0, 1).index_select(0, node) for each in (coefficients, *ranges))
    costs = rows.family.deviance((rows.y.clamp(low, high) * coefficients).sum(-1) + rows.offset, rows.z)
    if rows.family.is_quadratic:
        costs = costs.minimum((GROSS_ERROR * reach).square())
        costs = costs - (costs.sqrt() - reach).clamp(min=0).square()
    return rows.weight * costs


def regrown(tree: Tree, cells: RankedColumns, shares: Tensor, max_leaves: int, least: float) -> Tree:
    """Grow a classification tree for the (N, S) `shares`, each row's probability of following each of S equations."""
    tree = replace(tree, parents=[], tests=map_tensors(lambda values: values[:0], tree.tests))
    newest, proposals = [0], {}
    while len(tree.leaves) < max_leaves:
        groups = RowTiles.of(members := tree.members(cells)[newest])
        real, sizes = groups.real[..., None].double(), members.sum(-1)[:, None]
        centred = (groups.take(shares) - groups.spread(members.double() @ shares / sizes)[:, None]) * real
        information = (real / groups.spread(sizes)[:, None]).expand_as(centred)
        scores = torch.cat([centred * information.sqrt(), information, real], -1).flatten(0, 1).float()
        gain, _, first_bins = scanned(groups, scores, cells, least)
        gain, column = gain.max(-1)
        is_first = first_bins[torch.arange(len(newest), device=gain.device), column].gather(1, cells.bin[column])
        sides = (torch.stack([is_first, ~is_first]) & members).double()
        means = sides @ shares / sides.sum(-1, keepdim=True).clamp(min=1)
        first, second = means.square().sum(-1, keepdim=True) - 2 * means @ shares.mT
        tests, is_valid = cells.best_tests_on(column, members, first - second, torch.full_like(gain, 0.1), least)
        for place, node in enumerate(newest):
            test = map_tensors(lambda values, place=place: values[place, None], tests)
            proposals[node] = (float(gain[place]) if is_valid[place] else 0.0, test)
        node = max(proposals, key=lambda each: proposals[each][0])
        best, test = proposals.pop(node)
        if best < _LEAST_GAIN:
            break
        tests = map_tensors(lambda *both: torch.cat(both), tree.tests, test)
        tree = replace(tree, parents=[*tree.parents, node], tests=tests)
        newest = [2 * len(tree.parents) - 1, 2 * len(tree.parents)]
    return tree


@dataclass(frozen=True, eq=False)
class Partition:
    """A tree whose leaves are grouped into S `segments`, with the `fits` of those segments' equations."""

    tree: Tree
    segments: list[list[int]]
    fits: NodeFits

    def members(self, cells: RankedColumns) -> Tensor:
        """Return the (S, N) mask of the rows in each segment."""
        members = self.tree.members(cells)
        return torch.stack([members[leaves].any(0) for leaves in self.segments])

    def costs(self, rows: StandardRows) -> Tensor:
        """Return each row's (S, N) weighted deviance under each equation, capped so that no outlier moves a test."""
        costs = rows.weight * rows.family.deviance(self.fits.coefficients @ rows.y.mT + rows.offset, rows.z)
        return costs.minimum((2 * GROSS_ERROR) ** 2 * self.fits.dispersion.max())

    def noise(self, cells: RankedColumns) -> Tensor:
        """Return the (N,) dispersion of the segment that each row is in."""
        return self.fits.dispersion @ self.members(cells).double()


def partitioned(tree: Tree, rows: StandardRows, cells: RankedColumns, max_segments: int, least: float) -> Partition:
    """Merge a grown tree's leaves into at most `max_segments` segments, or those of a second tree if it is better."""
    root, fits = (map_tensors(lambda values, at=at: values[at], tree.fits) for at in ([0], tree.leaves))

    def settled(found: Partition) -> Partition:
        """Return the partition after two rounds of moving its tests, merging its segments and refitting."""
        # Rows on the wrong side of a test would keep equal leaves apart, so the tests move before each merging.
        for most in (len(found.segments), max_segments):
            found = _retested(found, rows, cells, least)
            parts = NodeRows.of(rows, found.members(cells))
            fits = parts.fitted(root.repeated(parts.groups.count), 1, found.fits.coefficients)
            merged = _merged(parts, fits, root, most)
            segments = [[leaf for part in each for leaf in found.segments[part]] for each in merged]
            found = replace(found, segments=segments)
            found = replace(found, fits=NodeRows.of(rows, found.members(cells)).fitted(root.repeated(len(segments)), 3))
        return _retested(found, rows, cells, least)

    def rating(found: Partition) -> float:
        """Return Akaike's criterion, with a segment's intercept and boundary counted as four coefficients."""
        cost = (found.costs(rows) * found.members(cells)).sum()
        return float((cost + TINY).log() + 2 * (found.fits.freedom + 4).sum() / len(rows.z))

    first = settled(Partition(tree, [[leaf] for leaf in tree.leaves], fits))
    if len(first.segments) < 3:
        return first
    costs, dispersion = first.costs(rows), first.fits.dispersion[:, None]
    # An equation that mixes two segments has a large variance, and so loses its rows to the pure ones.
    costs = costs / dispersion + dispersion.log() if rows.family.is_quadratic else costs / dispersion.mean()
    shares = (-costs / 2).softmax(0).mT
    tree = regrown(tree, cells, shares, 2 * len(tree.leaves), least)
    winners = (tree.members(cells)[tree.leaves].double() @ shares).argmax(-1)
    if len(used := winners.unique()) < 2:
        return first
    segments = [[leaf for leaf, won in zip(tree.leaves, winners == each, strict=True) if won] for each in used]
    second = settled(Partition(tree, segments, map_tensors(lambda values: values[used], first.fits)))
    return min(first, second, key=rating)


def _merged(leaves: NodeRows, fits: NodeFits, root: NodeFits, max_segments: int) -> list[list[int]]:
    """Merge groups of rows in pairs, the most alike first, and return the groups that make up each segment.

    Merging goes on while there are over `max_segments`, or while some pair is not worth keeping apart.
    """
    matrices, curvature = leaves.matrices(fits.coefficients, root.coefficients.expand_as(fits.coefficients))
    rows, dispersion = leaves.sizes.clone(), fits.dispersion.clone()
    distance = (fits.coefficients - root.coefficients)[:, 1:].square().mean(0)
    distance = distance + distance.mean() + 1e-12
    segments = {leaf: [leaf] for leaf in range(len(rows))}
    worth = dispersion.new_full((len(rows), len(rows)), torch.inf)
    pairs = torch.combinations(torch.arange(len(rows), device=rows.device))
    while len(segments) > 1:
        ridge = RIDGE_ROWS * (curvature[pairs].sum(-1) / rows[pairs].sum(-1))[:, None] / root.relevance
        # The smaller leaf's noise decides how far two fits differ by chance.
        noise = (dispersion[pairs] * rows[pairs].flip(-1)).sum(-1) / rows[pairs].sum(-1)
        worth[pairs[:, 0], pairs[:, 1]] = _worth(matrices[pairs], ridge, noise, distance)
        kept, gone = divmod(int(worth.argmin()), len(worth))
        if len(segments) <= max_segments and worth[kept, gone] > 0:
            break
        segments[kept] += segments.pop(gone)
        dispersion[kept] = (dispersion * rows)[[kept, gone]].sum() / rows[[kept, gone]].sum()
        for values in (matrices, curvature, rows):
            values[kept] += values[gone]
        worth[gone], worth[:, gone] = torch.inf, torch.inf
        pairs = pairs.new_tensor([sorted((kept, other)) for other in segments if other != kept]).view(-1, 2)
    return list(segments.values())


def _retested(found: Partition, rows: StandardRows, cells: RankedColumns, least: float) -> Partition:
    """Return the partition with each node's threshold or set at its best, given the other tests and the equations."""
    tree, costs = found.tree, found.costs(rows)
    below = {leaf: own for leaves, own in zip(found.segments, costs, strict=True) for leaf in leaves}
    regrets: list[Tensor] = []
    for split, holds in reversed(list(enumerate(cells.answers(tree.tests)))):
        first, second = below[2 * split + 1], below[2 * split + 2]
        below[tree.parents[split]] = first.where(holds, second)
        regrets.insert(0, first - second)
    members = tree.members(cells)[tree.parents]
    noise = members.double() @ found.noise(cells) / members.sum(-1).clamp(min=1)
    tests, is_valid = cells.best_tests_on(tree.tests.column, members, torch.stack(regrets), noise, least)
    tests = map_tensors(lambda new, old: new.where(along(is_valid, new), old), tests, tree.tests)
    return replace(found, tree=replace(tree, tests=tests))


def _worth(pairs: Tensor, ridge: Tensor, noise: Tensor, distance: Tensor) -> Tensor:
    """Return the cost that two equations save over one, less a penalty, for each of (P, 2) pairs of loss matrices."""
    # Both start from their joint fit, whose ridge must be weak where the noise is small beside the slopes' `distance`.
    weak = (0.3 * noise[:, None] / distance).minimum(ridge) + 1e-9 * ridge
    pairs = _moved(pairs, ridge_steps(pairs.sum(1), weak).coefficients[:, None])
    apart, together = ridge_steps(pairs, ridge[:, None]), ridge_steps(pairs.sum(1), ridge)
    charge = 2 * (complexity(apart).sum(-1) - complexity(together)) + _SEGMENT_PRICE
    return (apart.gain().sum(-1) - together.gain() - noise * charge).nan_to_num(0, 0, 0)


def _moved(matrices: Tensor, step: Tensor) -> Tensor:
    """Return the loss matrices of the residuals that are left once the coefficients have taken this (..., d) `step`."""
    identity = torch.eye(matrices.shape[-1], dtype=step.dtype, device=step.device)
    change = identity + pad(step, (1, 0))[..., None] * identity[0]
    return change.mT @ matrices @ change
