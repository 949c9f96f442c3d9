"""Bound the work on a wide table: choose the columns for the search, and fewer for the pairs."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_clr.logic.bins import ALWAYS, Bins
from torch_clr.logic.blocks import block_size
from torch_clr.logic.ranked import Ranked
from torch_clr.search.pairs import OCTILES, Pairs, pair_fits, single_fits
from torch_clr.search.policy import SearchPolicy
from torch_clr.search.problems import ranking, some_rows
from torch_clr.support.records import map_tensors

_ROWS = 4096  # that rate the columns
_BLOCK = 2**21
_MANY_LEVELS = 4  # so many columns with more categories than octiles are kept, since no one literal shows their worth


def pair_columns(rows: int, width: int, policy: SearchPolicy) -> int:
    """The most columns whose pairs fit in the policy's work."""
    sums, factorisations = rows * (width**2 + 400), (2 * OCTILES) ** 2 * 150 * (width**2 + 25)
    return min(max(int((2 * policy.pair_work / (sums + factorisations)) ** 0.5), 2), policy.max_columns // 2 + 1)


def kept_columns(
    columns: Tensor,
    categorical: Tensor,
    weight: Tensor,
    summed: Tensor,
    least_share: Tensor,
    rate: Callable[[Pairs], Tensor],
    required: Tensor,
    most: int,
) -> Tensor:
    """The places of `most` of the (B, C, N) columns, in order of their best literal. The `required` ones are kept."""
    some = some_rows(weight.shape[-1], _ROWS, weight.device)
    weight, summed = weight[:, some], summed[:, some]
    step = max(block_size(_BLOCK, weight.device) // (len(weight) * max(len(some), 2 * OCTILES * summed.shape[-1])), 1)
    best, levels = [], []
    for cells, kinds in zip(columns.split(step, 1), categorical.split(step, 1), strict=True):
        ranked = Ranked.of(cells[..., some], weight, kinds)
        singles = single_fits(Bins.of(ranked, ranked.cuts(OCTILES)), summed, least_share * weight.sum(-1))
        best.append(rate(singles).unflatten(1, (cells.shape[1], -1))[..., ALWAYS + 1 :].amin(-1))
        levels.append(ranked.levels)
    order, counts = ranking(torch.cat(best, 1)), torch.cat(levels, 1)
    turn = counts.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    claim = (2 * required + ((turn < _MANY_LEVELS) & (counts > OCTILES))).gather(1, order)
    return order.gather(1, claim.argsort(dim=-1, descending=True, stable=True)[:, :most].sort(-1).values)


def coarse_pairs(ranked: Ranked, summed: Tensor, least_mass: Tensor, k: int, most: int) -> Pairs:
    """The terms of the first `most` columns or, if k is 1, of all."""
    few = ranked if k == 1 else map_tensors(lambda each: each[:, :most].contiguous(), ranked)
    return (single_fits if k == 1 else pair_fits)(Bins.of(few, few.cuts(OCTILES)), summed, least_mass)
