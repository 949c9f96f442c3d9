"""Grow a second tree, which sorts the rows by the equation that fits them.

A greedy first tree can waste splits before its leaves are pure, but its pure leaves reveal the equations. With those
known, finding the conditions is classification, which is far easier.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torch_clr.segmented.growth import Tree
from torch_clr.segmented.node_tests import RankedColumns
from torch_clr.segmented.row_groups import RowGroups
from torch_clr.segmented.split_search import scanned
from torch_clr.support.records import map_tensors

_LEAST_GAIN = 4.0  # in rows' worth of Gini impurity


def regrown(tree: Tree, cells: RankedColumns, shares: Tensor, max_leaves: int, least: float) -> Tree:
    """A classification tree for (N, S) `shares`, the probability that each row follows each equation."""
    tree = replace(tree, parents=[], tests=map_tensors(lambda values: values[:0], tree.tests))
    newest, proposals = [0], {}
    while len(tree.leaves) < max_leaves:
        groups = RowGroups.of(members := tree.members(cells)[newest])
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
