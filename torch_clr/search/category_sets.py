"""Offer sets of categories to the local search, as further columns of literals.

A column's categories are sorted by their mean cost, and the sets on offer are the cheapest one, the cheapest two, and
so on. That makes the column an ordered one, for these costs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.search.bins import FIRST_CUT, Bins, bags, picked
from torch_clr.search.problems import FEW_LEVELS, CoverProblems
from torch_clr.support.blocks import summed_by


@dataclass(frozen=True, eq=False)
class LiteralPool:
    """The literals that each of R runs may use: those of the `bins`, which may end in columns of sets of categories.

    Attributes
    ----------
    level_bins : (R, C, V + 1) int64
        In a column of sets, literal j holds on the categories whose entry is at most j. 0 in any other column.
    optimism : (R, C, L) float64
        The standard errors by which each set looks better than it is, since it was chosen from many.
    """

    bins: Bins
    level_bins: Tensor
    optimism: Tensor


def with_sets(bins: Bins, problems: CoverProblems, problem: Tensor, cost: Tensor) -> LiteralPool:
    """Return the literals of the `bins` and the sets of each column's cheapest categories, for R runs' (R, N) costs.

    `problem` (R,) says which problem each run belongs to. The best of M choices looks about √(2 log M) standard errors
    better than it is. A set's optimism is that figure for the sets of its size, less the figure for one category.
    """
    ranked, (count, width), shape = problems.ranked, problems.set_sizes, bins.code.shape
    singles = LiteralPool(bins, bins.code.new_zeros(*shape[:2], width), bins.table.new_zeros(shape[:3]))
    if not count:
        return singles
    many, weight, needed = ranked.levels > FEW_LEVELS, problems.weight[problem], problems.needed[problem]
    column = (~many).argsort(dim=-1, stable=True)[:, :count]
    rank, levels = picked(ranked.rank, column)[problem], (ranked.levels * many).gather(1, column)[problem, :, None]
    bin_count = bins.table.shape[2] - 1
    place = rank.clamp(max=width - 1)
    exists = torch.arange(width, device=rank.device) < levels

    def by_level(values: Tensor) -> Tensor:
        return summed_by(place, values[:, None].expand_as(place), width)

    # Each category counts one more row of average cost, so that the smallest don't crowd both ends of the order.
    mean = (cost * weight).sum(-1) / weight.sum(-1)
    mass = by_level(weight)
    score = (by_level(cost * weight) + mean[:, None, None]) / (mass + 1)
    least = score.where(exists, torch.inf).amin(-1, keepdim=True)
    span = score.where(exists, -torch.inf).amax(-1, keepdim=True) - least
    height = ((score - least) / span).nan_to_num(0).round(decimals=9).where(exists, 2)
    order = height.argsort(dim=-1, stable=True)
    turn = order.argsort(-1)
    # Bins are even in the mean of the order and the cost, so that a gap in the costs gets an edge. Two more edges are
    # where the set is just large enough, and where the costs turn positive.
    spaced = ((turn / levels.clamp(min=1).double() + height) / 2 * (bin_count - 2)).long().clamp(max=bin_count - 3)
    before = mass.gather(-1, order).cumsum(-1).gather(-1, turn) - mass
    spaced = spaced + (before >= needed[:, None, None] * (1 - 1e-9)) + (score > 0)
    level_bins = turn.where(levels <= bin_count, spaced).where(exists, bin_count) + FIRST_CUT

    literal = torch.arange(bins.table.shape[-1], device=rank.device)
    sizes = ((level_bins[..., None] <= literal) & exists[..., None]).sum(-2)
    offered = (sizes > pad(sizes, (1, -1))) & (sizes < levels)
    table = (literal[: bin_count + 1, None] + FIRST_CUT <= literal) & offered[..., None, :]
    total, sizes = levels.double(), sizes.double()
    choices = (total + 1).lgamma() - (sizes + 1).lgamma() - (total - sizes + 1).lgamma()
    optimism = ((2 * choices).sqrt() - (2 * total.log()).sqrt()).clamp(min=0).where(offered, 0)
    code = pad(pad(column[problem, :, None, None], (0, 1)), (0, 1), value=ranked.missing)
    code = pad(code, (0, 1), value=-1).expand(*sizes.shape, -1)
    of_row = level_bins.gather(-1, place) - FIRST_CUT
    sets = Bins(of_row, *bags(of_row, bin_count + 1), code, table.double())
    return LiteralPool(
        bins.beside(sets), torch.cat([singles.level_bins, level_bins], 1), torch.cat([singles.optimism, optimism], 1)
    )
