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

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import diagonal
from torch_clr.losses import PenalisedFit, homogeneous, whitening
from torch_clr.search.bins import bag_sums, bags
from torch_clr.search.segments.node_fits import NodeFits, NodeRows, RowTiles
from torch_clr.search.segments.node_tests import BINS, NodeTests, RankedColumns

RIDGE_ROWS = 10.0  # while splits are compared, a child's slopes are held to its parent's as if by this many rows
_FINALISTS = 4
_SCANNED_TOGETHER = 64  # columns, which bounds the memory of the histogram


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
