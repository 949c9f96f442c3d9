"""Find the conditions of the segments of a batch of problems: grow trees, merge their leaves, and list the segments."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from tqdm import tqdm

from torch_clr.equations.intercept import diagonal
from torch_clr.families import Family
from torch_clr.losses import gram
from torch_clr.rows.patterns import Rows
from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition
from torch_clr.search.bins import Ranked, bag_sums, bags
from torch_clr.search.problems import batch_groups
from torch_clr.search.segments.listing import branches, memberships, ordered, rows_of, with_short_thresholds, written
from torch_clr.search.segments.node_fits import NodeFits, StandardRows
from torch_clr.search.segments.node_tests import BINS, RankedColumns
from torch_clr.search.segments.partition import Merging
from torch_clr.search.segments.tree import Growth, grown
from torch_clr.support.tensors import take

_MOST_PREDICTORS = 32  # in the equations of a tree's nodes
# Any more are screened. That is routine, so a result is flagged only if the tree kept a small part of them.
MAX_SEARCH_PREDICTORS = 200
_LEAST_ROWS, _LEAST_SHARE = 15, 0.01  # of a leaf
_FOLDS = {0: 5, 2000: 3, 10_000: 2}  # from so many rows on, so many folds judge a tree well enough
_RIVALS, _MOST_WORK = 3, 3e6  # a tree looks ahead if its rows × columns × predictors are no more


def segment_conditions(
    columns: Columns, rows: Rows, family: Family, max_segments: int, seed: int, progress: bool
) -> list[tuple[Condition, ...]]:
    """Return, for each problem of a batch in turn, the ordered conditions of at most `max_segments` segments.

    The last segment takes the remaining rows and has no condition, so no conditions at all mean one segment.

    The target of the `rows` is on the link's scale if the family is quadratic. Rows with the same `labels` are held out
    together. If the rows have an `equation`, the trees use its costs, and leave it enough rows.
    """
    count, (length, dim) = rows.mass.shape[:-1].numel(), rows.moments.shape[-2:]
    if max_segments == 1:
        return [()] * count
    numbers = length * (len(columns) + dim + 20 * min(dim, _MOST_PREDICTORS))
    lists: list[tuple[Condition, ...]] = []
    with tqdm(desc="segmenting", total=count, leave=False, delay=1, disable=None if progress else True) as bar:
        for some, _ in batch_groups(rows, numbers, None):
            lists += _searched(columns, some, family, max_segments, seed)
            bar.update(len(some.mass))
    return lists


def _searched(
    columns: Columns, given: Rows, family: Family, max_segments: int, seed: int
) -> list[tuple[Condition, ...]]:
    """Return each problem's ordered conditions, as `segment_conditions` does, for rows with one batch dimension."""
    y, z, equation = given.moments[..., 1:], -given.moments[..., 0], given.equation
    rows = StandardRows.of(y, z, given.mass, given.offset, family, equation)
    weight = rows.weight[..., 0]
    lists: list[tuple[Condition, ...]] = [()] * len(z)
    cells = RankedColumns.of(columns, given.x, given.mass)
    rows = _screened(rows, cells)

    size, block = (weight > 0).sum(-1), _blocks(given.labels, weight, seed)
    least = max(_LEAST_ROWS, 0 if equation is None else 2 * equation.unknowns(y.shape[-1]))
    least_rows, folds = (_LEAST_SHARE * size).long().clamp(min=least), block.amax(-1) + 1
    for start, most in _FOLDS.items():
        folds = folds.where(size < start, folds.clamp(max=most))
    work = size * len(columns) * rows.y.any(1).sum(-1) * rows.z.shape[-1]
    rivals = torch.where(work <= _MOST_WORK, _RIVALS, 1)
    growth = Growth(block, folds * ((folds > 1) & (size >= 2 * least_rows)), rivals, least_rows, max_segments)
    if not growth.folds.any() or (trees := grown(rows, cells, growth)) is None:
        return lists
    if (found := (merging := Merging(rows, cells, trees, growth)).partition()) is None:
        return lists

    found, thresholds = with_short_thresholds(found, cells)
    noise = found.dispersion.gather(1, found.segment).gather(1, found.leaves(cells))
    x, is_counted = given.x[found.problems], weight[found.problems] > 0
    costs = merging.costs(found) / noise[:, None]
    paths, turn = ordered(found, found.answers(cells), costs, is_counted)
    drafts = written(paths, turn, branches(found, cells, thresholds))
    # A term for missing cells may hold on no row, and shortening the conditions may have left a segment too few rows.
    single = [[[term] for terms in each for term in terms] for each in drafts]
    for each, is_used in zip(drafts, (rows_of(single, columns, x) & is_counted[:, None]).any(-1).tolist(), strict=True):
        flags = iter(is_used)
        each[:] = [[term for term in terms if next(flags)] for terms in each]
    while True:
        sizes = (memberships(drafts, columns, x) & is_counted[:, None]).sum(-1) / least_rows[found.problems, None]
        shares = (own[: len(each) + 1] for each, own in zip(drafts, sizes.tolist(), strict=True))
        small = [(each, own.index(min(own))) for each, own in zip(drafts, shares, strict=True) if min(own) < 0.5]
        if not small:
            break
        for each, place in small:
            del each[min(place, len(each) - 1)]
    for problem, each in zip(found.problems.tolist(), drafts, strict=True):
        lists[problem] = tuple(Condition(terms, columns) for terms in each)
    return lists


def _blocks(labels: Tensor | None, weight: Tensor, seed: int) -> Tensor:
    """Return each row's (B, N) block, numbered from 0 in random order. Without `labels`, every row is a block.

    The rows of weight 0 have no say in the others' numbers, and are given block 0.
    """
    block = (weight > 0).cumsum(-1) - 1
    if labels is not None:
        cells = labels.unique(return_inverse=True)[1].double()[:, None]
        block = Ranked.of(cells, weight, torch.ones_like(cells[..., 0], dtype=torch.bool)).rank[:, 0]
    block, place = block.where(weight > 0, 0), torch.arange(weight.shape[1], device=weight.device)
    keys = torch.rand(len(place), generator=torch.Generator().manual_seed(seed), dtype=torch.float64, device="cpu")
    order = keys.to(place.device).where(place <= block.amax(-1, keepdim=True), 1).argsort(dim=-1, stable=True)
    return order.gather(1, block).where(weight > 0, 0)


def _screened(rows: StandardRows, cells: RankedColumns) -> StandardRows:
    """Return the rows without the predictors that are all zeros, and with a bounded number of the others.

    Of too many, those are kept that have the largest slopes in one equation for all rows, or whose slopes vary most
    between the bins of some column of `cells`. One more predictor is then the others' joint part in that equation.
    """
    is_used = rows.y[..., 1:].any(1)
    count = is_used.sum(-1, keepdim=True)
    order, rest = (~is_used).argsort(dim=-1, stable=True), rows.y[..., :0]
    most = max(int(count.max()), 1)
    if most > _MOST_PREDICTORS:
        level = NodeFits.constant(rows).coefficients[:, None, :, 0]
        response, curvature = rows.family.working(level + rows.offset, rows.z)
        weight = (rows.weight * curvature).mean(-1)
        weight = weight / weight.mean(-1, keepdim=True) * (weight > 0).double().mean(-1, True)
        targets = response - rows.offset
        products = gram(rows.y, weight) + torch.diag_embed(pad(count.double().expand_as(order), (1, 0), value=1e-9))
        slopes = torch.linalg.solve_ex(products, rows.y.mT @ (targets * weight[..., None])).result
        residuals = (targets - rows.y @ slopes) * weight[..., None]
        size = slopes.square().sum(-1)[:, 1:] * diagonal(products)[:, 1:]
        by_output = [_variation(rows.y[..., 1:] * each[..., None], weight, cells) for each in residuals.unbind(-1)]
        variation = torch.stack(by_output).sum(0)
        turn = torch.stack([size, variation]).float().argsort(dim=-1, descending=True, stable=True).argsort(-1).amin(0)
        order = turn.where(is_used, is_used.shape[1]).argsort(dim=-1, stable=True)
        most = _MOST_PREDICTORS
        others = slopes.scatter(1, pad(order[:, :most] + 1, (1, 0))[..., None].expand(-1, -1, slopes.shape[-1]), 0)
        rest = rows.y @ others
        rest = rest / ((rest.square() * rows.weight).sum(1, True) / rows.weight.sum(1, True)).sqrt().clamp(min=1e-100)
        # With few rows, that part would be mostly fitted noise.
        rest = rest * ((weight > 0).sum(-1, keepdim=True) >= 5 * count)[..., None]
    kept = pad(order[:, :most].sort().values + 1, (1, 0))
    return replace(rows, y=torch.cat([take(rows.y.mT, kept).mT, rest], -1).contiguous())


def _variation(scores: Tensor, weight: Tensor, cells: RankedColumns) -> Tensor:
    """Return a (B, d) measure of how much each slope varies with the columns of `cells`.

    `scores` (B, N, d) are each row's predictors times its weighted residual. The measure is a χ² statistic for their
    sums by bin, less its degrees of freedom, in the column where that is largest.
    """
    scores = scores / scores.square().sum(1, keepdim=True).sqrt().clamp(min=1e-100)
    values = torch.cat([scores, (weight / weight.sum(-1, keepdim=True))[..., None]], -1).float()
    best = []
    for bins in cells.bin.view(len(cells.bin), *weight.shape).transpose(0, 1).split(16, 1):
        sums = bag_sums(*bags(bins.long(), BINS + 1), values).view(*bins.shape[:2], BINS + 1, -1)
        share = sums[..., -1:]
        best.append((sums[..., :-1].square() / share.clamp(min=1e-30) - 1.0 * (share > 0)).sum(2).amax(1))
    return torch.stack(best).amax(0).double()
