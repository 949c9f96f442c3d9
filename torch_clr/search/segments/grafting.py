"""Hand parts of leaves to other segments, whose equations fit them better.

A tree pays for two new equations at every split, so it misses a small part of a leaf that follows an equation which
another segment already has. A *graft* splits a leaf and gives one child to that segment. It adds a term to a condition,
and no coefficient.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.search.segments.node_tests import NodeTests, RankedColumns
from torch_clr.search.segments.split_search import histograms
from torch_clr.search.segments.tree import SPARE_PRICE

_PRICE = 10.0  # dispersions that a graft must save, besides the charge for choosing it from many
_MOST_SAVING = 25.0  # dispersions that one row may count for or against a graft, so that no outlier decides it


def savings(costs: Tensor, dispersion: Tensor, weight: Tensor, leaf: Tensor) -> Tensor:
    """Return the (B, L, N) cost that each row would save by moving from its (B, N) `leaf` to each other leaf.

    The saving is in units of the dispersion, and is clipped at ±25. The leaves' segments have these (B, L, N) weighted
    `costs` and (B, L) `dispersion`. The likelihood allows for each segment's own noise, and so recognises the rows of a
    precise equation among noisy ones. A row saves no more than its cost falls, since a move must improve the
    predictions too.
    """
    dispersion, leaf = dispersion[..., None], leaf[:, None]
    surprise = costs / dispersion + weight[:, None] * dispersion.log()
    smaller = dispersion.minimum(dispersion.take_along_dim(leaf, 1))
    saved = (surprise.gather(1, leaf) - surprise).minimum((costs.gather(1, leaf) - costs) / smaller)
    return saved.clamp(-_MOST_SAVING, _MOST_SAVING)


def best_grafts(
    saved: Tensor, rows: Tensor, node: Tensor, cells: RankedColumns, least: Tensor, size: Tensor
) -> tuple[NodeTests, Tensor, Tensor]:
    """Find the best graft in each of G leaves: a split of which one child moves to another leaf's segment.

    Parameters
    ----------
    saved : (E, L)
        What each of the (E,) `rows`, which lies in the leaf `node`, would save in each leaf of its problem.
    least, size : (G,)
        The fewest rows in a child, and the rows of the leaf's problem.

    Returns
    -------
    tests : NodeTests
    target : (G,) int64
        The leaf whose segment takes the child that moves.
    side : (G,) int64
        1 if the first child moves, -1 if the second does, and 0 if no graft is worth its price.
    """
    parts = histograms(pad(saved, (0, 1), value=1.0), rows, node, len(least), cells)
    ratings = [_ratings(histogram, ordered, least) for histogram, ordered in parts]
    rating, place = torch.cat(ratings).transpose(0, 1).flatten(1).float().max(1)
    column, is_second, target = torch.unravel_index(place, (len(cells.ordered), 2, saved.shape[1]))
    side = 1 - 2 * is_second
    regret = -side[node] * saved.gather(1, target[node, None])[:, 0]
    lookup = cells.places(column, node, rows)
    tests, is_valid = cells.best_tests(column, lookup, regret, torch.ones_like(regret), least)
    price = _PRICE + 2 * math.log(len(cells.ordered)) + SPARE_PRICE * size
    return tests, target, side * (is_valid & (rating > price))


def _ratings(histogram: Tensor, ordered: Tensor, least: Tensor) -> Tensor:
    """Return the (C, G, 2, L) saving if the first or the second child of a column's best cut moves to each leaf.

    The (C, G, bins, L + 1) `histogram` has the savings and then the rows. A cut pays for the number of its rivals.
    """
    below = histogram.cumsum(2)
    parts = torch.stack([below, below[:, :, -1:] - below], 2)
    is_allowed = parts[..., -1:].amin(2, keepdim=True) >= least[:, None, None, None]
    by_threshold = parts[..., :-1].where(is_allowed, -torch.inf).amax(3)
    gains, counts = histogram[..., :-1], histogram[..., -1:]
    moved = (counts * (gains > 0)).sum(2)
    is_allowed = moved.minimum(counts.sum(2) - moved) >= least[:, None]
    by_set = gains.clamp(min=0).sum(2).where(is_allowed, -torch.inf)
    gaps = ((counts > 0).sum(2, keepdim=True) - 1).clamp(min=1).double()
    by_threshold, by_set = by_threshold - 2 * gaps.log(), by_set[:, :, None] - 2 * math.log(2) * gaps
    return by_threshold.where(ordered[:, None, None, None], by_set)
