"""Find the split of each leaf whose two Newton steps lower the cost most.

A scan rates every cut of every column by score statistics, from one histogram. The best cuts of a few columns are
then rated exactly, from their loss matrices, and the winner's threshold moves to where its two equations meet.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.equations.intercept import diagonal
from torch_clr.logic.bins import bag_sums, bags
from torch_clr.segmented.node_tests import BINS, NodeTests, RankedColumns
from torch_clr.segmented.row_groups import RowGroups
from torch_clr.segmented.shrunk_fits import Fits, Grouped, centred

RIDGE_ROWS = 10.0  # while splits are compared, a child's slopes are held to its parent's as if by this many rows
_FINALISTS = 4
_SCANNED_TOGETHER = 64  # columns, which bounds the memory of the histogram


@dataclass(frozen=True, eq=False)
class RidgeSteps:
    """Ridge regressions of the residual, from loss matrices of `[y, residual]` with the intercept first.

    Attributes
    ----------
    gain : (...)
        How far the penalised cost falls.
    complexity : (...)
        Half the log-determinant in the marginal likelihood. It grows with the weights that the rows determine.
    """

    gain: Tensor
    complexity: Tensor
    factor: Tensor
    whitened: Tensor
    means: Tensor

    @classmethod
    def of(cls, matrices: Tensor, ridge: Tensor) -> "RidgeSteps":
        products, means = centred(matrices)
        factor = torch.linalg.cholesky_ex(products[..., :-1, :-1] + torch.diag_embed(ridge))[0]
        whitened = torch.linalg.solve_triangular(factor, products[..., :-1, -1:], upper=False)
        gain = whitened.square().sum((-1, -2)) + means[..., -1] * matrices[..., 0, -1]
        return cls(gain, (diagonal(factor).square() / ridge).log().sum(-1) / 2, factor, whitened, means)

    def steps(self) -> Tensor:
        """(..., d): the change of the weights."""
        slopes = torch.linalg.solve_triangular(self.factor.mT, self.whitened, upper=True)[..., 0]
        return torch.cat([(self.means[..., -1] - (self.means[..., :-1] * slopes).sum(-1))[..., None], slopes], -1)


@dataclass(frozen=True, eq=False)
class Proposals:
    """The best split of each of G leaves.

    Attributes
    ----------
    gain : (G,)
        The fall in the cost, less a charge for complexity. It is -inf where there is no split.
    steps : (G, 2, d)
        From the leaf's weights to those of its children.
    """

    tests: NodeTests
    gain: Tensor
    steps: Tensor


def best_splits(leaves: Grouped, fits: Fits, cells: RankedColumns, least: float) -> Proposals:
    """Propose a split of each leaf that leaves at least `least` rows to each child."""
    groups, leaf = leaves.groups, torch.arange(len(fits.unit), device=fits.unit.device)
    residual, curvature, _ = leaves.working(fits.weights)
    values = torch.cat([leaves.rows.y.float(), residual.float()[..., None]], -1)
    curvature, noise = (curvature / groups.spread(fits.unit)[:, None]).float(), fits.noise.float()
    total = groups.grams(values, curvature)
    # The second part keeps the matrices definite in float32.
    ridge = (RIDGE_ROWS / fits.relevance).float() + 1e-5 * diagonal(total)[:, 1:-1]
    unsplit = RidgeSteps.of(total, ridge)

    rating, choices, first_bins = scanned(groups, _scores(groups, values, curvature, total, unsplit), cells, least)
    charge = noise[:, None] * choices
    rating, column = (rating - charge).topk(min(_FINALISTS, len(cells.bin)))

    def children(first: Tensor) -> Tensor:
        own = groups.grams(values, curvature * first)
        return torch.stack([own, total - own], 1)

    binned = cells.bin[groups.spread(column)[..., None], groups.rows[:, None]]
    firsts = groups.spread(first_bins[leaf[:, None], column]).gather(-1, binned)
    split = RidgeSteps.of(torch.stack([children(first) for first in firsts.unbind(1)], 1), ridge[:, None, None])
    gain = split.gain.sum(-1) - unsplit.gain[:, None] - charge.gather(1, column)
    gain = gain - noise[:, None] * (split.complexity.sum(-1) - unsplit.complexity[:, None])
    gain, best = gain.where(rating.isfinite() & gain.isfinite(), -torch.inf).max(-1)

    column, steps = column[leaf, best], split.steps()[leaf, best]
    place = cells.rank[groups.spread(column)[:, None], groups.rows] + cells.ranks * groups.owner[:, None]
    for remaining in reversed(range(2)):
        first, second = (values[:, None, :, -1] - groups.spread(steps) @ values[..., :-1].mT).square().unbind(1)
        tests, is_valid = cells.best_tests(column, place, curvature * (first - second), groups.real, noise, least)
        if remaining:
            steps = RidgeSteps.of(children(tests.holds.flatten()[place]), ridge[:, None]).steps()
    return Proposals(tests, (gain * fits.unit).where(is_valid, -torch.inf), steps.double().nan_to_num(0, 0, 0))


def _scores(groups: RowGroups, values: Tensor, curvature: Tensor, total: Tensor, unsplit: RidgeSteps) -> Tensor:
    """(T S, 2 d + 1): each row's part in the score and in the information of each whitened predictor, and a 1."""
    identity = torch.eye(unsplit.factor.shape[-1], dtype=values.dtype, device=values.device)
    whitening = torch.linalg.solve_triangular(unsplit.factor, identity, upper=False).mT
    slopes = (values[..., 1:-1] - groups.spread(unsplit.means[:, None, :-1])) @ groups.spread(whitening)
    whitened = torch.cat([values[..., :1] * groups.spread(total[:, :1, :1] + 1e-30).rsqrt(), slopes], -1)
    residual = values[..., -1] - groups.products(values[..., :-1], unsplit.steps())
    weighted = whitened * curvature[..., None]
    return torch.cat([weighted * residual[..., None], weighted * whitened, groups.real[..., None]], -1).flatten(0, 1)


def scanned(groups: RowGroups, scores: Tensor, cells: RankedColumns, least: float) -> tuple[Tensor, ...]:
    """The best cut of each of C columns in each leaf, as if the `scores` were uncorrelated in both children.

    Returns its (G, C) rating, the (G, C) logarithm of the number of cuts, and the (G, C, bins) mask of the first child.
    """
    chunks = zip(cells.bin.split(_SCANNED_TOGETHER), cells.ordered.split(_SCANNED_TOGETHER), strict=True)
    scans = [_scan(groups, scores, *chunk, least) for chunk in chunks]
    return tuple(torch.cat(each).transpose(0, 1) for each in zip(*scans, strict=True))


def _scan(groups: RowGroups, scores: Tensor, bins: Tensor, ordered: Tensor, least: float) -> tuple[Tensor, ...]:
    dim, width = scores.shape[-1] // 2, BINS + 1
    keys = bins.index_select(1, groups.rows.flatten()) + width * groups.owner.repeat_interleave(groups.rows.shape[1])
    histogram = bag_sums(*bags(keys[None], groups.count * width), scores[None]).view(len(bins), groups.count, width, -1)
    position = torch.arange(width, device=bins.device).repeat(len(bins), groups.count, 1)
    if len(unordered := (~ordered).nonzero()[:, 0]):
        categories = histogram[unordered]
        order = _category_order(categories[..., :dim], categories[..., -1:])
        histogram[unordered], position[unordered] = categories.take_along_dim(order[..., None], -2), order.argsort(-1)
    running = histogram.cumsum(-2)
    total, first = running[..., -1:, :], running[..., :-1, :]
    second, ridge = total - first, (1 - total[..., dim:-1]).clamp(min=0) + 1e-3
    rating = first[..., :dim].square() / (first[..., dim:-1] + ridge)
    rating = (rating + second[..., :dim].square() / (second[..., dim:-1] + ridge)).sum(-1)
    is_filled = histogram[..., -1] > 0
    is_valid = (first[..., -1] >= least) & (second[..., -1] >= least) & is_filled[..., :-1]
    rating, cut = rating.where(is_valid, -torch.inf).max(-1)
    gaps = (is_filled.sum(-1) - 1).clamp(min=1).to(rating.dtype)
    return rating, gaps.log().where(ordered[:, None], (gaps - 1) * math.log(2)), position <= cut[..., None]


def _category_order(scores: Tensor, counts: Tensor) -> Tensor:
    """Sort the categories along the first principal component of their (..., bins, d) scores, by power iteration."""
    scale = counts.clamp(min=1).rsqrt()
    similarity = (scaled := scores * scale) @ scaled.mT
    similarity = torch.linalg.matrix_power(similarity / (diagonal(similarity).sum(-1)[..., None, None] + 1e-30), 4)
    component = similarity.take_along_dim(diagonal(similarity).argmax(-1)[..., None, None], -1)
    return (component * scale)[..., 0].argsort(dim=-1, stable=True)
