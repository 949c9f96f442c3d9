"""Find the splits of each node that lower the cost most, if each child takes one ridge Newton step from the node.

To rate every cut exactly would take a d × d solve for each. So the search has three stages.

1. The *scan* rates every cut of every column by a score test of whether the coefficients differ between the children,
much as model-based recursive partitioning does. With the predictors whitened in the node, it takes each child's
information matrix to be diagonal. A child's gain is then Σ score² / (information + ridge) over the predictors. Both
parts are sums over rows, so one histogram by bin and its cumulative sum give them for all cuts. Categories are first
put in an order, and then cut like numbers.

2. The best cuts of the few best columns, the *finalists*, are rated exactly from their children's Gram matrices. Each
pays a penalty for its further slopes, and for the number of cuts that it was chosen from.

3. The threshold of a split that is made leaves the grid of the bins, for the rank at which its two equations meet.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import diagonal
from torch_clr.search.bins import bag_sums, bags
from torch_clr.search.segments.node_fits import TINY, NodeFits, NodeRows, RidgeSteps, RowTiles
from torch_clr.search.segments.node_tests import BINS, NodeTests, RankedColumns
from torch_clr.support.tensors import block_size

_RIDGE_ROWS = 5.0  # while splits are compared, a child's slopes are held to its parent's as if by this many rows
_LEAST_VARIANCE = 0.1  # of a standardised predictor in a node, for that ridge
_FINALISTS = 4
_BLOCK = 2**20  # about the most numbers in the histogram of the columns that are scanned together


@dataclass(frozen=True, eq=False)
class Finalists:
    """The F best splits of each of G nodes, each on another column, with the best first.

    Attributes
    ----------
    column : (G, F) int64
    gain : (G, F)
        The fall in the cost, less a charge for complexity. It is -inf where there is no split.
    children : RidgeSteps
        The (G, F, 2, K) regressions of the node's residuals in its children.
    values, mass : (T, K, S, d + 1), (T, K, S)
        The rows `[y, residual]` of those regressions, and their weights over the node's dispersion.
    """

    column: Tensor
    gain: Tensor
    children: RidgeSteps
    values: Tensor
    mass: Tensor

    @classmethod
    def of(cls, nodes: NodeRows, fits: NodeFits, cells: RankedColumns, least: Tensor) -> "Finalists":
        """Return each node's best splits on the columns `cells` that leave at least (G,) `least` rows to a child."""
        tiles, dispersion = nodes.tiles, fits.dispersion[:, None]
        response, mass = nodes.working(linear := nodes.linear(fits.coefficients))
        values, mass = nodes.values(response - linear), mass / tiles.spread(dispersion[..., None])
        total = tiles.grams(values, mass)
        unsplit = RidgeSteps.of(total, ridge := split_ridge(total, nodes.sizes, fits.relevance))

        rating, choices, first_bins = scanned(tiles, _scores(nodes, values, mass, unsplit), cells, least)
        column = (choices - rating).argsort(dim=-1, stable=True)[:, :_FINALISTS].sort().values
        node = torch.arange(tiles.count, device=column.device)[:, None]
        binned = cells.bin.take(tiles.spread(column)[..., None] * cells.bin.shape[1] + tiles.rows[:, None])
        is_first = tiles.spread(first_bins[node, column]).gather(-1, binned.long())
        first = torch.stack([tiles.grams(values, mass * each) for each in is_first.split(1, 1)], 1)
        children = RidgeSteps.of(torch.stack([first, total[:, None] - first], 2), ridge[:, None, None])
        gain = penalised_loss(unsplit).sum(-1, keepdim=True) - penalised_loss(children).sum((2, 3))
        gain = (gain - choices.gather(1, column)).where(rating.gather(1, column).isfinite(), -torch.inf)
        gain = gain.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        # Of two columns that make the same split, the first wins whatever the rounding.
        order = gain.float().argsort(dim=-1, descending=True, stable=True)
        children = RidgeSteps(children.factor[node, order], children.ridge)
        return cls(column.gather(1, order), gain.gather(1, order) * dispersion, children, values, mass)

    def made(
        self, nodes: NodeRows, cells: RankedColumns, node: Tensor, place: Tensor, least: Tensor
    ) -> tuple[NodeTests, Tensor, Tensor, RowTiles]:
        """Make J splits: the finalists at the (J,) `place` of each `node`, with their thresholds at the best ranks.

        Returns their tests, the (J,) mask of those that leave enough rows to each child, the (2J, K, d) steps from
        the nodes' coefficients to the children's, and the children's rows. Split j has the children 2j and 2j + 1.
        """
        tiles, column = nodes.tiles, self.column[node, place]
        number = torch.full_like(self.column, -1).index_put_((node, place), torch.arange(len(node), device=node.device))
        tile, rival = (tiles.spread(number) >= 0).nonzero().unbind(1)
        split, rows = number[tiles.owner[tile], rival], tiles.rows[tile]
        steps = RidgeSteps(self.children.factor[node, place], self.children.ridge).coefficients()
        errors = (pad(steps, (0, 1), value=-1.0).transpose(1, 2)[split] @ self.values[tile].mT).square()
        regret = ((errors[:, :, 0] - errors[:, :, 1]) * self.mass[tile]).sum(1)
        lookup = cells.places(column, split[:, None], rows)
        tests, is_valid = cells.best_tests(column, lookup, regret, nodes.rows.weight[tile, 0] > 0, least[node])
        child = 2 * split[:, None] + ~tests.holds.take(lookup)
        real = (tiles.real[tile] & is_valid[split, None]).flatten().nonzero()[:, 0]
        return tests, is_valid, steps.flatten(0, 1), RowTiles.of(rows.take(real), child.take(real), 2 * len(node))


def split_ridge(matrices: Tensor, rows: Tensor, relevance: Tensor) -> Tensor:
    """Return the (..., d - 1) ridge that shrinks the slopes of a part of a node towards the node's own.

    `matrices` are the node's Gram matrices of `[y, residual]`, `rows` is its effective sample size, and `relevance` is
    as in `NodeFits`. The ridge follows each predictor's variance in the node, which may be far below its variance on
    the whole table.
    """
    mass = matrices[..., 0, :1]
    squares = diagonal(matrices)[..., 1:-1]
    variances = squares - matrices[..., 0, 1:-1].square() / (mass + TINY)
    return _RIDGE_ROWS * (variances + _LEAST_VARIANCE * mass + 1e-6 * squares) / (rows * relevance) + 1e-100


def penalised_loss(steps: RidgeSteps) -> Tensor:
    """Return the loss that the ridge regressions `steps` leave, plus the Occam penalty for their slopes.

    The loss must be in units of the dispersion.
    """
    return steps.loss() + steps.complexity()


def _scores(nodes: NodeRows, values: Tensor, mass: Tensor, unsplit: RidgeSteps) -> Tensor:
    """Return the (T, S, 2 K d + 1) terms that the scan sums: each row's scores, its information, and a count of 1.

    A score is a whitened predictor times the residual and the working weight, and the information is that predictor's
    weighted square. All are 0 for a row without weight.
    """
    lower = unsplit.factor
    eye = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    whitening = torch.linalg.solve_triangular(lower, eye, upper=False)
    whitening[..., -1, :] *= lower[..., -1, -1:]
    whitened = ((values @ nodes.tiles.spread(whitening).mT) * mass.sqrt().unsqueeze(-1)).float().transpose(1, 2)
    predictors, counted = whitened[..., :-1], (nodes.rows.weight > 0).mT
    return torch.cat([(predictors * whitened[..., -1:]).flatten(2), predictors.square().flatten(2), counted], -1)


def scanned(tiles: RowTiles, scores: Tensor, cells: RankedColumns, least: Tensor) -> tuple[Tensor, ...]:
    """Find the best cut of each of C columns in each of G nodes, by the score test in this module's docstring.

    `scores` is laid out as `_scores` returns it, and a cut must leave (G,) `least` rows to each child. Returns the
    cuts' (G, C) ratings, the (G, C) log of the number of cuts that each was chosen from, and the (G, C, bins) mask of
    the bins in the first child.
    """
    counted = scores[..., -1].flatten().nonzero()[:, 0]
    rows, node = tiles.rows.take(counted), tiles.owner[counted // tiles.rows.shape[1]]
    parts = histograms(scores.flatten(0, 1).index_select(0, counted), rows, node, tiles.count, cells)
    scans = [_best_cuts(histogram, ordered, least[:, None]) for histogram, ordered in parts]
    return tuple(torch.cat(each).transpose(0, 1) for each in zip(*scans, strict=True))


def histograms(
    values: Tensor, rows: Tensor, node: Tensor, count: int, cells: RankedColumns
) -> Iterator[tuple[Tensor, Tensor]]:
    """Sum the (E, M) `values` of some `rows` by bin in each of `count` nodes, for a few columns at a time.

    Yields the (C, G, bins, M) sums, and the (C,) mask of the ordered columns.
    """
    width, node = BINS + 1, node.int()
    step = block_size(_BLOCK, rows.device) // max(count * width * values.shape[-1], len(rows)) + 1
    for bins, ordered in zip(cells.bin.split(step), cells.ordered.split(step), strict=True):
        sums = bag_sums(*bags((bins.index_select(1, rows) + width * node)[None], count * width), values[None])
        yield sums.view(len(bins), count, width, -1), ordered


def _best_cuts(histogram: Tensor, ordered: Tensor, least: Tensor) -> tuple[Tensor, ...]:
    """Return what `scanned` does, with the columns first, from a (C, G, bins, ·) `histogram` of the scores.

    The bins of the columns that are not `ordered` are sorted in place in the histogram.
    """
    dim, width = histogram.shape[-1] // 2, histogram.shape[-2]
    position = torch.arange(width, device=ordered.device).repeat(*histogram.shape[:2], 1)
    if len(unordered := (~ordered).nonzero()[:, 0]):
        categories = histogram[unordered]
        order = _category_order(categories[..., :dim], categories[..., -1:])
        histogram[unordered], position[unordered] = categories.take_along_dim(order[..., None], -2), order.argsort(-1)
    # Cut j sends the first j + 1 bins to the first child. After whitening, a node's information and its ridge add up
    # to 1 in each direction, so a child's information and ridge are what the other child's information lacks of 1.
    first = histogram.new_ones(width, width).tril() @ histogram
    second = first[..., -1:, :] - first
    rating = first[..., :dim].square().div_(1.001 - second[..., dim:-1])
    rating = rating.addcdiv_(second[..., :dim].square(), 1.001 - first[..., dim:-1]).sum(-1)
    is_filled = histogram[..., -1] > 0
    rating, cut = rating.where((first[..., -1].minimum(second[..., -1]) >= least) & is_filled, -torch.inf).max(-1)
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
