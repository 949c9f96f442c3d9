"""Every term of one or two coarse literals, each with its own least-squares fit.

Bound the work on a wide table: choose the columns for the search, and fewer for the pairs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.losses import outer_products, unpacked
from torch_clr.search.bins import ALWAYS, Bins, Ranked, bag_sums, bags, picked
from torch_clr.search.one_rule.policy import SearchPolicy
from torch_clr.search.problems import ranking, some_rows
from torch_clr.support.blocks import block_size
from torch_clr.support.records import map_tensors

OCTILES = 8
_BLOCK = 2**21  # elements of the Gram matrices that exist at once
_LEADING = 3  # the entries of `products` before the outer product
_RIDGE = 1e-6  # the sums are in float32
_ROWS = 4096  # that rate the columns
_BLOCK = 2**21
_MANY_LEVELS = 4  # so many columns with more categories than octiles are kept, since no one literal shows their worth


@dataclass(frozen=True, eq=False)
class Pairs:
    """P terms of each problem. Their `error` (B, P) is a mean square, infinite for a term that is too small.

    Attributes
    ----------
    literals : (P, 2) int64
        Numbered through all the columns of `bins`. The second may be the one that is always true.
    mass : (B, P)
        The weight of each term's rows.
    overall, deviance : (B, P)
        The mean squared residual and the mean deviance, on those rows, of the fit on all rows.
    unknowns : int
        Of each fit.
    """

    bins: Bins
    literals: Tensor
    mass: Tensor
    error: Tensor
    overall: Tensor
    deviance: Tensor
    unknowns: int

    def codes(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, S, 2, 4) literals of the terms at (B, S) places, and the mask of those that say something."""
        literals = self.literals[places]
        code = picked(self.bins.code.flatten(1, 2), literals.flatten(1)).unflatten(1, (-1, 2))
        return code, literals % self.bins.code.shape[2] != ALWAYS

    def rows(self, places: Tensor, some: Tensor | slice) -> Tensor:
        """(B, S) places to (B, S, n) bool, on `some` rows."""
        literals, count = self.literals[places].flatten(1), self.bins.code.shape[2]
        by_bin = picked(self.bins.table.mT.flatten(1, 2) > 0, literals)
        first, second = (
            by_bin.gather(-1, picked(self.bins.of_row[..., some], literals // count)).unflatten(1, (-1, 2)).unbind(2)
        )
        return first & second


def products(values: Tensor, weight: Tensor, residuals: Tensor, deviance: Tensor) -> Tensor:
    """Return the (B, N, ·) figures that are summed over a term's rows.

    They are a row's weight, and that weight times its squared residual, its deviance and its outer product.
    """
    # With the target last, its error is the last pivot of a Cholesky factor.
    columns, weight = values.roll(-1, -1).mT.float(), weight.float()
    leading = torch.stack([weight, weight * residuals.float().square(), weight * deviance.float()], 1)
    return torch.cat([leading, outer_products(columns, weight)], 1).mT.contiguous()


def single_fits(bins: Bins, summed: Tensor, least_mass: Tensor) -> Pairs:
    """Fit the rows of every literal."""
    count = bins.code.shape[1] * bins.code.shape[2]
    literals = pad(torch.arange(count, device=summed.device)[:, None], (0, 1), value=ALWAYS)
    return Pairs(bins, literals, *_fits(bins.sums(summed).mT.flatten(1, 2), least_mass), _width(summed) - 1)


def pair_fits(bins: Bins, summed: Tensor, least_mass: Tensor) -> Pairs:
    """Fit every AND of two literals.

    Two columns cut the rows into cells. Each row is summed once, into its cell, and the cells add up to the terms.
    """
    problems, columns, side, count = bins.table.shape
    literal = torch.arange(count, device=summed.device)
    step = max(block_size(_BLOCK, summed.device) // (problems * max(count**2 * summed.shape[-1], summed.shape[1])), 1)
    parts, named = [], []
    for first, second in torch.triu_indices(columns, columns, device=summed.device).split(step, 1):
        cells = bag_sums(*bags(bins.of_row[:, first] * side + bins.of_row[:, second], side**2), summed)
        halves = bins.table[:, first].mT @ cells.view(problems, len(first), side, -1).double()
        sums = bins.table[:, second, None].mT @ halves.unflatten(-1, (side, -1))
        # A single literal counts once, as a pair within its own column.
        within = (first == second)[:, None, None]
        new = torch.where(within, literal[:, None] > literal, (literal[:, None] > ALWAYS) & (literal > ALWAYS))
        new[:, ALWAYS, ALWAYS] = second == 0
        both = torch.broadcast_tensors(
            first[:, None, None] * count + literal[:, None], second[:, None, None] * count + literal
        )
        named.append(torch.stack(both, -1).flatten(0, 2))
        parts.append(_fits(sums.flatten(1, 3), least_mass[:, None].where(new.flatten(), torch.inf)))
    mass, error, overall, deviance = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    return Pairs(bins, torch.cat(named), mass, error, overall, deviance, _width(summed) - 1)


def _width(sums: Tensor) -> int:
    return int((2 * (sums.shape[-1] - _LEADING)) ** 0.5)


def _fits(sums: Tensor, least_mass: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The four figures of `Pairs`, from (B, P, ·) sums of `products`."""
    mass, width = sums[..., 0].clone(), _width(sums)
    large = (mass >= least_mass.view(len(mass), -1)).flatten().nonzero()[:, 0]
    error = torch.full_like(mass, torch.inf)
    for some in large.split(max(block_size(_BLOCK, sums.device) // 8 // width**2, 1)):
        chosen = sums.flatten(0, 1).index_select(0, some)
        matrices = unpacked(chosen[:, _LEADING:], width)
        matrices.diagonal(dim1=1, dim2=2).mul_(1 + _RIDGE).add_(_RIDGE * 1e-2 * chosen[:, :1])
        factor, failed = torch.linalg.cholesky_ex(matrices.mT)
        error.view(-1)[some] = (factor[:, -1, -1].square() / chosen[:, 0]).where(failed == 0, 1 / _RIDGE)
    return mass, error.clamp(min=10 * _RIDGE), sums[..., 1] / mass, sums[..., 2] / mass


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
