"""From one problem's rows to its list of conditions: grow a tree, merge its leaves, and write them out."""

import torch
from torch import Tensor

from torch_clr.equations.subsets import Price, chosen_mask
from torch_clr.logic.columns import Columns
from torch_clr.logic.condition import Condition
from torch_clr.segmented.growth import grown
from torch_clr.segmented.listing import Listing
from torch_clr.segmented.merging import merged, retested
from torch_clr.segmented.node_tests import RankedColumns
from torch_clr.segmented.shrunk_fits import Fits, Grouped, centred
from torch_clr.segmented.standardising import TINY, Standardised
from torch_clr.support.records import map_tensors

MAX_SEARCH_PREDICTORS = 200
_LEAST_ROWS, _LEAST_SHARE = 15, 0.01  # of a leaf
_SPARE_LEAVES = 4  # beyond `max_segments`, since a segment may take several


def found_conditions(
    columns: Columns, x: Tensor, rows: Standardised, labels: Tensor | None, max_segments: int, least: int, seed: int
) -> tuple[Condition, ...]:
    """At most `max_segments - 1` conditions. Each segment has about `least` rows or more.

    Rows with the same (N,) `labels` are held out together.
    """
    least, block = max(least, _LEAST_ROWS, int(_LEAST_SHARE * len(x))), _blocks(labels, x, seed)
    folds = min(5 if len(x) < 2000 else 3, int(block.max()) + 1)
    if max_segments == 1 or folds == 1 or len(x) < 2 * least:
        return ()
    rows, cells = _screened(rows), RankedColumns.of(columns, x, rows.weight)
    tree = grown(rows, cells, block, folds, max_segments + _SPARE_LEAVES, least)
    if tree is None:
        return ()
    root, fits = (map_tensors(lambda values, at=at: values[at], tree.fits) for at in ([0], tree.leaves))
    if 1:
        members = tree.members(cells)[tree.leaves]
        tree = retested(tree, cells, rows.costs(fits.weights), fits.dispersion @ members.double(), least)
    members = tree.members(cells)[tree.leaves]
    segments = merged(Grouped.of(rows, members), fits, root, max_segments)
    if len(segments) == 1:
        return ()
    owns = x.new_tensor([[leaf in segment for leaf in range(len(members))] for segment in segments])
    for _ in range(2):
        members = owns @ tree.members(cells)[tree.leaves].double()
        fits = _refitted(rows, members > 0, root)
        costs = rows.costs(fits.weights)
        tree = retested(tree, cells, costs[owns.argmax(0)], fits.dispersion @ members, least)

    listing = Listing(x, costs / (fits.dispersion @ members).clamp(min=TINY))
    paths = listing.paths(tree.parents, cells.branches(tree.tests))
    terms = listing.ordered([[term for leaf in segment for term in paths[tree.leaves[leaf]]] for segment in segments])
    conditions = [Condition(each, columns) for each in terms]
    # Shortening the conditions may have left a segment too few rows.
    while conditions and (sizes := memberships(conditions, x).sum(-1)).min() < least / 2:
        del conditions[min(int(sizes.argmin()), len(conditions) - 1)]
    return tuple(conditions)


def memberships(conditions: list[Condition] | tuple[Condition, ...], x: Tensor) -> Tensor:
    """(R + 1, N) bool: the rows on which each condition is the first to hold, and those on which none does."""
    holds = torch.stack([*(condition(x) for condition in conditions), x.new_ones(len(x), dtype=torch.bool)])
    return holds & (holds.cumsum(0) == 1)


def _blocks(labels: Tensor | None, x: Tensor, seed: int) -> Tensor:
    """(N,) int64: each row's set of related rows, numbered from 0 in random order."""
    block = torch.arange(len(x), device=x.device) if labels is None else labels.unique(return_inverse=True)[1]
    order = torch.randperm(int(block.max()) + 1, generator=torch.Generator().manual_seed(seed), device="cpu")
    return order.to(x.device)[block]


def _refitted(rows: Standardised, members: Tensor, root: Fits) -> Fits:
    parent = map_tensors(lambda values: values.expand(len(members), *values.shape[1:]), root)
    return Grouped.of(rows, members).fitted(parent, 3)


def _screened(rows: Standardised) -> Standardised:
    """The rows with the predictors that forward selection takes first, if there are too many to search with."""
    if rows.y.shape[-1] <= MAX_SEARCH_PREDICTORS + 1:
        return rows
    everyone = Grouped.of(rows, rows.weight[None] > 0)
    products = centred(everyone.sums(everyone.constant().weights).matrices[0])[0]
    chosen = chosen_mask(products.roll((1, 1), (0, 1)), Price(), min(MAX_SEARCH_PREDICTORS // 2, len(rows.y) // 10 + 1))
    return rows.keeping(torch.cat([chosen.new_ones(1), chosen]))
