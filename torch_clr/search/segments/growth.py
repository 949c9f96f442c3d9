"""Grow a model tree, best split first, and choose its size by cross-validation.

The tree on all rows and the tree without each fold grow together, as one batch.
"""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from torch_clr.search.segments.node_fits import (
    GROSS_ERROR,
    NOISE_FLOOR,
    NodeFits,
    NodeRows,
    StandardRows,
    constant_fits,
)
from torch_clr.search.segments.node_tests import NodeTests, RankedColumns
from torch_clr.search.segments.split_search import SplitProposals, best_splits
from torch_clr.support.blocks import summed_by
from torch_clr.support.records import map_tensors

Record = TypeVar("Record")
_SPARE_LEAVES = 10  # beyond `max_segments`, since a segment may take several
# The share of the held-out cost that a split must save, and that for a spare leaf, which lengthens a condition.
_SPLIT_PRICE, _SPARE_PRICE = 0.0005, 0.008
# A tree must beat one equation by this many standard errors plus this many dispersions.
_STANDARD_ERRORS, _DISPERSIONS = 0.5, 9.0
_PATIENCE = 3  # splits in a row that may fail to lower the held-out cost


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
