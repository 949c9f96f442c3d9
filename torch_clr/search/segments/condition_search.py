"""Find the conditions of one problem's segments: grow a tree, merge its leaves, and write them as a list."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_clr.equations.intercept import Centred
from torch_clr.equations.protocol import shares_of, trimmed_shares
from torch_clr.equations.subsets import Price, chosen_mask
from torch_clr.families import Family
from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition
from torch_clr.search.segments.growth import grown
from torch_clr.search.segments.listing import Listing
from torch_clr.search.segments.merging import partitioned
from torch_clr.search.segments.node_fits import NodeRows, StandardRows, constant_fits
from torch_clr.search.segments.node_tests import RankedColumns

MAX_SEARCH_PREDICTORS = 200
_MANY_ROWS = 2000  # from here on, fewer folds judge a tree well enough
_LEAST_ROWS, _LEAST_SHARE = 15, 0.01  # of a leaf


def found_conditions(
    columns: Columns,
    x: Tensor,
    y: Tensor,
    z: Tensor,
    weight: Tensor,
    offset: Tensor | None,
    labels: Tensor | None,
    family: Family,
    max_segments: int,
    least: int,
    seed: int,
) -> tuple[Condition, ...]:
    """Return the ordered conditions of at most `max_segments` segments, each of about `least` rows or more.

    The last segment takes the remaining rows and has no condition, so no conditions at all mean one segment.

    Every row has a positive weight, and `z` is on the link's scale if the family is quadratic. Rows with the same (N,)
    `labels` are held out together.
    """
    least, block = max(least, _LEAST_ROWS, int(_LEAST_SHARE * len(x))), _blocks(labels, x, seed)
    folds = min(5 if len(x) < _MANY_ROWS else 3, int(block.max()) + 1)
    if max_segments == 1 or folds == 1 or len(x) < 2 * least:
        return ()
    weight = trimmed_shares(shares_of(weight))
    rows = _screened(StandardRows.of(y, z, weight, offset, family))
    cells = RankedColumns.of(columns, x, rows.weight)
    tree = grown(rows, cells, block, folds, max_segments, least)
    if tree is None:
        return ()
    found = partitioned(tree, rows, cells, max_segments, least)
    if len(found.segments) == 1:
        return ()
    listing = Listing(x, found.costs(rows) / found.noise(cells))
    paths = listing.paths(found.tree.parents, cells.branches(found.tree.tests))
    terms = listing.ordered([[term for leaf in segment for term in paths[leaf]] for segment in found.segments])
    conditions = [Condition(each, columns) for each in terms]
    # Shortening the conditions may have left a segment too few rows.
    while conditions and (sizes := memberships(conditions, x).sum(-1)).min() < least / 2:
        del conditions[min(int(sizes.argmin()), len(conditions) - 1)]
    return tuple(conditions)


def memberships(conditions: list[Condition] | tuple[Condition, ...], x: Tensor) -> Tensor:
    """Return the (R + 1, N) mask of the rows on which each condition is the first to hold, and of the other rows."""
    holds = torch.stack([*(condition(x) for condition in conditions), x.new_ones(len(x), dtype=torch.bool)])
    return holds & (holds.cumsum(0) == 1)


def _blocks(labels: Tensor | None, x: Tensor, seed: int) -> Tensor:
    """Return each row's (N,) block, numbered from 0 in random order. Without `labels`, every row is a block."""
    block = torch.arange(len(x), device=x.device) if labels is None else labels.unique(return_inverse=True)[1]
    order = torch.randperm(int(block.max()) + 1, generator=torch.Generator().manual_seed(seed), device="cpu")
    return order.to(x.device)[block]


def _screened(rows: StandardRows) -> StandardRows:
    """Return the rows with only the predictors that forward selection takes first, if there are too many to search."""
    if rows.y.shape[-1] <= MAX_SEARCH_PREDICTORS + 1:
        return rows
    everyone, is_first = rows.weight[None] > 0, torch.arange(rows.y.shape[-1], device=rows.y.device) == 0
    constant = constant_fits(rows, everyone).coefficients
    covariances = Centred.of(NodeRows.of(rows, everyone).matrices(constant, constant)[0][0], is_first).matrices
    chosen = chosen_mask(covariances, Price(), min(MAX_SEARCH_PREDICTORS // 2, len(rows.y) // 10 + 1))
    return replace(rows, y=rows.y[:, chosen | is_first])
