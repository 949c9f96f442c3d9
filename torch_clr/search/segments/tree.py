"""Grow a model tree for each problem of a batch, and prune it by cross-validation.

A problem has a tree on all its rows and a tree without each fold. All trees of all problems grow together, one level
at a time, so the number of operations depends on the depth alone.

The best single split often leads to a poor tree. So the growth *looks ahead*: a node makes several rival splits, and
keeps the one that gains most together with the best splits of its two children.

The pruning is CART's. Each price of a split gives every tree its best subtree, and the folds' trees choose the price.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.search.segments.node_fits import NodeFits, NodeRows, RowTiles, StandardRows, row_costs
from torch_clr.search.segments.node_tests import NodeTests, RankedColumns
from torch_clr.search.segments.split_search import Finalists
from torch_clr.support.tensors import added_at, map_tensors, summed_by

_SPARE_LEAVES = 10  # beyond `max_segments`, since a segment may take several
_SPARE_LEVELS = 3  # beyond those of a balanced tree with `max_segments` leaves
# The share of the held-out cost that a split must save, and that for a spare leaf, which lengthens a condition.
_SPLIT_PRICE, SPARE_PRICE = 0.0005, 0.004
# A tree must beat one equation by this many standard errors plus this many dispersions. The margin allows for the
# same held-out rows having chosen the subtree. The gain of a spurious tree often rests on a few rows.
_STANDARD_ERRORS, _DISPERSIONS = 1.0, 9.0
_LEAST_GAIN = 6.0  # dispersions that a split must gain to be tried
_PATIENCE, _PROGRESS = 2, 0.01  # so many levels in a row may fail to save this share of the held-out cost
_LOOKING_LEVELS = 3  # the levels on which a node makes rival splits
_RIVAL_GAIN = 0.3  # the share of the best split's gain that a rival must have
_REACH = 4.0  # standard deviations of one equation's residuals, past which a held-out cost grows only linearly
_PRICES = 48  # of a split that are tried, each √2 times less than the last


@dataclass(frozen=True, eq=False)
class Growth:
    """How the trees of B problems may grow.

    Attributes
    ----------
    block : (B, N) int64
        Numbers the sets of related rows in random order. A block's fold is its number modulo `folds`.
    folds, rivals, least : (B,) int64
        The folds, or 0 for a problem that gets no tree; the most rival splits of a node; the fewest rows in a leaf.
    """

    block: Tensor
    folds: Tensor
    rivals: Tensor
    least: Tensor
    max_segments: int


@dataclass(frozen=True, eq=False)
class Splits:
    """J splits of the trees of a batch. Every split comes after the split above it.

    Attributes
    ----------
    problem, fold : (J,) int64
        The split's problem, and the fold that its tree holds out, which is -1 for the tree on all rows.
    node : (J,) int64
        The node that is split: 2j or 2j + 1 for the first or the second child of split j, and negative for a root.
    gain : (J,)
    coefficients : (J, 2, K, d)
        The equations of the two children.
    """

    problem: Tensor
    fold: Tensor
    node: Tensor
    gain: Tensor
    tests: NodeTests
    coefficients: Tensor


@dataclass(frozen=True, eq=False)
class Trees:
    """The `splits` of every problem's trees, with Q ways to prune the tree on all rows.

    Attributes
    ----------
    kept, scores : (J, Q) bool, (B, Q)
        The splits that remain, and the log of the held-out cost plus the charge for them. The first way scores best,
        and the others have fewer leaves to merge.
    roots : NodeFits
        Each problem's fit on all rows.
    reach : (B,)
        The residual beyond which a squared error grows only linearly.
    """

    splits: Splits
    kept: Tensor
    scores: Tensor
    roots: NodeFits
    reach: Tensor


def grown(rows: StandardRows, cells: RankedColumns, growth: Growth) -> Trees | None:
    """Grow and prune each problem's tree. Return None if no problem has a split to make."""
    (count, length), device = growth.block.shape, growth.block.device
    fold_of_row, weight = (growth.block % growth.folds.clamp(min=1)[:, None]).flatten(), rows.weight.flatten()
    problem, fold = (torch.arange(-1, 5, device=device) < growth.folds[:, None]).nonzero().unbind(1)
    root, row = (rows.weight[problem, :, 0] > 0).nonzero().unbind(1)
    tiles, fold = RowTiles.of(problem[root] * length + row, root, len(problem)), fold - 1
    steps = 1 if rows.is_robust else 2

    def fitted(parent: NodeFits, start: Tensor, steps: int) -> tuple[NodeRows, NodeFits, Tensor]:
        """Fit each node in `tiles` by `steps` Newton steps from the coefficients `start`, shrunk towards its `parent`.

        Return the nodes' rows, their fits, and the mask of the rows that they hold out, in T tiles of S rows.
        """
        is_held = (tiles.take(fold_of_row) == tiles.spread(fold)[:, None]) & tiles.real
        nodes = NodeRows.of(rows, tiles, tiles.real & ~is_held)
        return nodes, nodes.fitted(parent, start, steps), is_held

    def held_out(values: Tensor, is_held: Tensor) -> Tensor:
        """Move the (T, S) values of held-out rows to those rows' places among all B N. Other rows get 0."""
        return summed_by(tiles.rows.flatten(), values.where(is_held, 0).flatten(), len(weight))

    def held_out_costs(is_held: Tensor) -> Tensor:
        costs = row_costs(nodes.rows, nodes.linear(fits.coefficients), tiles.spread(reach[problem, None, None]))
        return weight * held_out(costs.sum(1), is_held)

    parent = NodeFits.constant(rows)[problem]
    nodes, fits, is_held = fitted(parent, parent.coefficients, steps + 2)
    roots = fits[(fold < 0).nonzero()[:, 0]]
    reach = _REACH * roots.noise[:, 0, 0].sqrt()
    costs = held_out_costs(is_held)
    overall = costs.view(count, -1).sum(1) + roots.dispersion
    finalists = None
    number, is_alive = torch.full_like(problem, -1), growth.folds[problem] > 0
    levels: list[Splits] = []
    idle, lowest = torch.zeros_like(overall), overall
    savings: list[tuple[Tensor, Tensor]] = []  # for each level: each row's split, and the held-out cost that it saves
    depth = (growth.max_segments - 1).bit_length() + _SPARE_LEVELS
    for level in range(depth):
        if not (is_alive := is_alive & (idle < _PATIENCE)[problem]).any():
            break
        finalists = finalists or Finalists.of(nodes, fits, cells, growth.least[problem])
        # A node is split if that gains enough. The folds' trees stop when the tree on all rows does.
        floor = _SPLIT_PRICE * costs.view(count, -1).sum(1)[problem] + _LEAST_GAIN * fits.dispersion
        is_alive = is_alive & (finalists.gain[:, 0] > floor)
        is_alive &= summed_by(problem, (is_alive & (fold < 0)).double(), count)[problem] > 0
        rivals = growth.rivals[problem, None] if level + 1 < depth and level < _LOOKING_LEVELS else 1
        is_tried = finalists.gain > floor.maximum(_RIVAL_GAIN * finalists.gain[:, 0])[:, None]
        is_tried &= is_alive[:, None] & (torch.arange(finalists.gain.shape[1], device=device) < rivals)
        node, place = is_tried.nonzero().unbind(1)
        if not len(node):
            break
        tests, is_valid, moves, tiles = finalists.made(nodes, cells, node, place, growth.least[problem])
        gain, outlook = finalists.gain[node, place], torch.full_like(finalists.gain, -torch.inf)
        both = node.repeat_interleave(2, output_size=2 * len(node))
        problem, fold, parent = problem[both], fold[both], fits[both]
        nodes, fits, is_held = fitted(parent, parent.coefficients + moves, steps)
        finalists = Finalists.of(nodes, fits, cells, growth.least[problem]) if place.any() else None

        ahead = 0 if finalists is None else finalists.gain[:, 0].clamp(min=0).view(-1, 2).sum(1)
        outlook[node, place] = (gain + ahead).where(is_valid, -torch.inf)
        wins = is_valid & (outlook.float().argmax(1)[node] == place)
        splits = Splits(problem[::2], fold[::2], number[node], gain, tests, fits.coefficients.unflatten(0, (-1, 2)))
        own = sum(len(each.gain) for each in levels) + wins.cumsum(0) - 1
        number, is_alive = torch.stack([2 * own, 2 * own + 1], 1).flatten(), torch.stack([wins, wins], 1).flatten()
        winners = wins.nonzero()[:, 0]
        levels.append(map_tensors(lambda values, at=winners: values.index_select(0, at), splits))
        is_held &= tiles.spread(is_alive)[:, None]
        split = held_out(tiles.spread(number // 2 + 1)[:, None].double(), is_held).long() - 1
        savings.append((split, (costs - held_out_costs(is_held)).where(split >= 0, 0)))
        costs = costs - savings[-1][1]
        total = costs.view(count, -1).sum(1)
        idle, lowest = (idle + 1).where(total > lowest * (1 - _PROGRESS), 0), lowest.minimum(total)
    if not any(len(each.gain) for each in levels):
        return None
    splits = map_tensors(lambda *parts: torch.cat(parts), *levels)
    split, saved = (torch.stack(each) for each in zip(*savings, strict=True))
    kept, scores = _pruned(splits, len(levels), split.clamp(min=0), saved, overall, roots.dispersion, growth)
    return Trees(splits, kept, scores, roots, reach)


def _pruned(
    splits: Splits, depth: int, split: Tensor, saved: Tensor, overall: Tensor, dispersion: Tensor, growth: Growth
) -> tuple[Tensor, Tensor]:
    """Return the (J, Q) mask of the splits that each way of pruning keeps, and those ways' (B, Q) scores.

    They are `Trees.kept` and `Trees.scores`. No split is kept unless the best tree clearly beats one equation. On each
    of the `depth` levels, a row is held out from one (depth, B N) `split`, which has `saved` some of the row's cost.
    `overall` (B,) is the held-out cost of one equation, and `dispersion` (B,) is that equation's.
    """
    problem, count, is_main = splits.problem, len(overall), splits.fold < 0
    prices = overall[problem, None] * 2 ** (-torch.arange(_PRICES, device=overall.device).double() / 2)
    share = 1 - (~is_main).double() / growth.folds[problem]
    own, above = (splits.gain / share)[:, None] - prices, (splits.node // 2).where(splits.node >= 0, len(problem))
    value = own
    for _ in range(depth - 1):
        value = added_at(pad(own, (0, 0, 0, 1)), above, value.clamp(min=0))[:-1]
    kept = value > 0
    for _ in range(depth - 1):
        kept = kept & pad(kept, (0, 0, 0, 1), value=True)[above]

    by_split = torch.stack([summed_by(split.flatten(), saved.flatten(), len(problem)), is_main], 1)
    gain, size = added_at(own.new_zeros(count, 2, _PRICES), problem, by_split[..., None] * kept[:, None]).unbind(1)
    spare = (size + 1 - growth.max_segments).clamp(min=0)
    charge = size * (dispersion / overall + _SPLIT_PRICE)[:, None] + spare * (SPARE_PRICE - _SPLIT_PRICE)
    score = ((overall[:, None] - gain).log() + charge).where(spare <= _SPARE_LEAVES, torch.inf)
    most = spare.gather(1, score.float().argmin(1, keepdim=True)) * spare.new_tensor([1, 0.5, 0])
    best = score[:, None].where(spare[:, None] <= most[..., None], torch.inf).float().argmin(-1)
    kept = kept.gather(1, best[problem])

    gains = summed_by(growth.block, (saved * kept[split, 0]).sum(0).view(count, -1), growth.block.shape[1])
    total, blocks = gains.sum(1), growth.block.amax(1) + 1
    error = ((gains.square().sum(1) * blocks - total.square()) / (blocks - 1).clamp(min=1)).clamp(min=0).sqrt()
    is_clear = total > _STANDARD_ERRORS * error + _DISPERSIONS * dispersion
    return kept & (is_main & is_clear[problem])[:, None], score.gather(1, best)
