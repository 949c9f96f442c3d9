"""Find the starting equations, whose errors are the costs of the search's first covers.

They come from least squares on every term of one or two literals, with thresholds at the columns' octiles. On a wide
table, the fits of single literals also choose the columns to search.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.losses import TermLosses, gram, homogeneous, least_squares, outer_products, unpacked
from torch_clr.paper.list_regression import RegressionList
from torch_clr.paper.polishing import Polishing
from torch_clr.rules.columns import Columns
from torch_clr.search.bins import ALWAYS, Bins, Ranked, bag_sums, bags, picked
from torch_clr.search.one_rule.regressions import Design, SearchPolicy, dissimilar_sets
from torch_clr.search.problems import CoverProblems, first_least, ranking, some_rows
from torch_clr.support.tensors import block_size, map_tensors, take

OCTILES = 8
_BLOCK = 2**21  # elements of the Gram matrices that exist at once
_LEADING = 3  # the entries of `products` before the outer product
_RIDGE = 1e-6  # the sums are in float32
RATED_ROWS = 4096  # the most rows on which single literals are rated, to choose among the columns
_MANY_LEVELS = 4  # so many columns with more categories than octiles are kept, since no one literal shows their worth

_LIST_TERMS = 16  # the terms that list regression gets
_SHORTLIST, _SHORTLIST_ROWS = 100, 1000  # varied terms are chosen among so many, by their overlap on so many rows
_TRIMMED_ROWS, _TRIMMING_STEPS = 500, 4
_GROUP_COLUMNS = 2  # the columns with the most categories, in which shared equations are looked for


@dataclass(frozen=True, eq=False)
class PairFits:
    """The least-squares fits of P terms of one or two literals, for each of B problems.

    Attributes
    ----------
    literals : (P, 2) int64
        Numbered through all the columns of `bins`. The second may be the one that is always true.
    mass : (B, P)
        The weight of each term's rows.
    error : (B, P)
        The mean squared residual of each term's own fit. It is infinite for a term that is too small.
    overall, deviance : (B, P)
        The mean squared residual and the mean deviance, on those rows, of the fit on all rows.
    unknowns : int
        The number of coefficients in each fit.
    """

    bins: Bins
    literals: Tensor
    mass: Tensor
    error: Tensor
    overall: Tensor
    deviance: Tensor
    unknowns: int

    def codes(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Return the literals of the terms at the (B, S) indices `places`, as (B, S, 2, 4) entries of `Bins.code`.

        The second result is the (B, S, 2) mask of the real literals: all but the one that is always true.
        """
        literals = self.literals[places]
        code = picked(self.bins.code.flatten(1, 2), literals.flatten(1)).unflatten(1, (-1, 2))
        return code, literals % self.bins.code.shape[2] != ALWAYS

    def rows(self, places: Tensor, some: Tensor | slice) -> Tensor:
        """Return the (B, S, n) mask of the rows, among `some`, on which the terms at (B, S) indices hold."""
        literals, count = self.literals[places].flatten(1), self.bins.code.shape[2]
        by_bin = picked(self.bins.table.mT.flatten(1, 2) > 0, literals)
        first, second = (
            by_bin.gather(-1, picked(self.bins.of_row[..., some], literals // count)).unflatten(1, (-1, 2)).unbind(2)
        )
        return first & second


def products(values: Tensor, weight: Tensor, residuals: Tensor, deviance: Tensor) -> Tensor:
    """Return the (B, N, ·) float32 figures of each row that are summed over a term's rows to fit the term.

    They are the row's weight, and that weight times its squared residual, its deviance and the upper triangle of its
    outer product. `values`, `residuals` and `deviance` are those of the `Design`.
    """
    # With the target last, its error is the last pivot of a Cholesky factor.
    columns, weight = values.roll(-1, -1).mT.float(), weight.float()
    leading = torch.stack([weight, weight * residuals.float().square(), weight * deviance.float()], 1)
    return torch.cat([leading, outer_products(columns, weight)], 1).mT.contiguous()


def single_fits(bins: Bins, summed: Tensor, least_mass: Tensor) -> PairFits:
    """Fit least squares on the rows of every literal that weighs at least `least_mass`. `summed` is from `products`."""
    count = bins.code.shape[1] * bins.code.shape[2]
    literals = pad(torch.arange(count, device=summed.device)[:, None], (0, 1), value=ALWAYS)
    return PairFits(bins, literals, *_fits(bins.sums(summed).mT.flatten(1, 2), least_mass), _width(summed) - 1)


def pair_fits(bins: Bins, summed: Tensor, least_mass: Tensor) -> PairFits:
    """Fit least squares on every AND of two literals that weighs at least `least_mass`. `summed` is from `products`.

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
    return PairFits(bins, torch.cat(named), mass, error, overall, deviance, _width(summed) - 1)


def _width(sums: Tensor) -> int:
    """Return the size D + 1 of the loss matrices whose triangles are packed in these sums of `products`."""
    return int((2 * (sums.shape[-1] - _LEADING)) ** 0.5)


def _fits(sums: Tensor, least_mass: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the `mass`, `error`, `overall` and `deviance` of `PairFits`, from (B, P, ·) sums of `products`.

    A term whose mass is below `least_mass` is not fitted, and gets an infinite error.
    """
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
    """Return the most columns whose pairs of literals can all be fitted within `policy.pair_work` operations.

    The design has so many `rows`, and `width` columns with the target. The result is at least 2, and at most about half
    of `policy.max_columns`.
    """
    sums, factorisations = rows * (width**2 + 400), (2 * OCTILES) ** 2 * 150 * (width**2 + 25)
    return min(max(int((2 * policy.pair_work / (sums + factorisations)) ** 0.5), 2), policy.max_columns // 2 + 1)


def kept_columns(
    x: Tensor,
    columns: Columns,
    weight: Tensor,
    summed: Tensor,
    least_share: Tensor,
    rate: Callable[[PairFits], Tensor],
    required: Tensor,
    most: int,
) -> Tensor:
    """Return the indices of the `most` columns of (B, N, C) `x` whose best single literals rate best, best first.

    `rate` gives each literal's rating, of which lower is better, from its fit on the sums `summed` of `products`. A
    literal must cover the share `least_share` (B,). The columns in the (B, C) mask `required` are always kept, and so
    are a few with many categories.
    """
    some = some_rows(weight.shape[-1], RATED_ROWS, weight.device)
    x, weight, summed = x[:, some], weight[:, some], summed[:, some]
    step = max(block_size(_BLOCK, weight.device) // (len(weight) * max(len(some), 2 * OCTILES * summed.shape[-1])), 1)
    best, levels = [], []
    for source in torch.arange(len(columns), device=x.device).expand(len(x), -1).split(step, 1):
        ranked = Ranked.among(x, weight, columns, source)
        singles = single_fits(Bins.of(ranked, ranked.cuts(OCTILES)), summed, least_share * weight.sum(-1))
        best.append(rate(singles).unflatten(1, (source.shape[1], -1))[..., ALWAYS + 1 :].amin(-1))
        levels.append(ranked.levels)
    order, counts = ranking(torch.cat(best, 1)), torch.cat(levels, 1)
    turn = counts.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    claim = (2 * required + ((turn < _MANY_LEVELS) & (counts > OCTILES))).gather(1, order)
    return order.gather(1, claim.argsort(dim=-1, descending=True, stable=True)[:, :most].sort(-1).values)


def coarse_pairs(ranked: Ranked, summed: Tensor, least_mass: Tensor, k: int, most: int) -> PairFits:
    """Fit all pairs of literals on the first `most` columns or, if k is 1, the single literals of all columns.

    The thresholds are at the octiles. `summed` is from `products`, and a term that weighs less than `least_mass` is not
    fitted.
    """
    few = ranked if k == 1 else map_tensors(lambda each: each[:, :most].contiguous(), ranked)
    return (single_fits if k == 1 else pair_fits)(Bins.of(few, few.cuts(OCTILES)), summed, least_mass)


@dataclass(frozen=True, eq=False)
class StartingFits:
    """S starting equations for each of B problems.

    `points` (B, S, D) are their coefficients on the `Design`, and `valid` (B, S) is false for padding. `listed` is the
    answer of list regression, and `terms` (B, m) has the indices in `PairFits` of the terms that it was given.
    """

    points: Tensor
    valid: Tensor
    terms: Tensor
    listed: RegressionList

    @classmethod
    def none(cls, design: Design) -> "StartingFits":
        """Return an empty set of starting equations, with an empty answer of list regression."""
        points = design.values[:, :0, 1:]
        return cls(points, points[..., 0].bool(), points[..., 0].long(), RegressionList.left_out(points))


def find_starts(
    problems: CoverProblems,
    design: Design,
    pairs: PairFits,
    ratings: Tensor,
    policy: SearchPolicy,
    own: bool,
    list_regression: Callable[[TermLosses, Tensor], RegressionList] | None,
) -> StartingFits:
    """Collect the starting equations, given the fits of all `pairs` and their `ratings`.

    With `own`, they are the best terms' least squares, a trimmed fit, and equations that many categories share. With
    `list_regression`, one more is the head of the list that the paper's Algorithm 4 finds on some well-rated terms.
    """
    starts, order = StartingFits.none(design), ranking(ratings)
    sources, real = [(starts.points, starts.valid)], torch.ones_like(order[:, :1], dtype=torch.bool)
    if own and policy.term_points:
        places, valid = (
            (order[:, :1], real)
            if policy.term_points == 1
            else _varied_terms(problems, pairs, order, policy.term_points)
        )
        sources.append((design.losses(problems.weight, pairs.rows(places, slice(None))).least_squares(), valid))
    if own and policy.trimmed_terms:
        sources.append((_trimmed_fit(problems, design, pairs, order, policy.trimmed_terms), real))
    if own and policy.group_points:
        sources.append(_group_fits(problems, design, policy.group_points))
    if list_regression is not None:
        places, valid = _varied_terms(problems, pairs, order, _LIST_TERMS)
        losses = design.losses(problems.weight, pairs.rows(places, slice(None)) & valid[..., None])
        listed = list_regression(losses, problems.needed.minimum(losses.sizes.sum(-1)))
        # Its first equation, if the list has any.
        sources.append((pad(listed.points, (0, 0, 0, 1))[:, :1], pad(listed.valid, (0, 1))[:, :1]))
        starts = replace(starts, terms=places, listed=listed)
    points, valid = (torch.cat(each, 1) for each in zip(*sources, strict=True))
    return replace(starts, points=points, valid=valid)


def _varied_terms(problems: CoverProblems, pairs: PairFits, order: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the (B, count) indices of well-rated terms whose rows overlap little, and the mask of the real ones.

    `order` (B, P) lists the indices of the `pairs`, best first.
    """
    # Ever wider steps down the ranking reach past the many variants of the best terms.
    usable = pairs.error.isfinite().sum(-1, keepdim=True)
    steps = torch.linspace(0, 1, _SHORTLIST, dtype=torch.float64, device=order.device)
    shortlist = order.gather(1, (usable**steps + 1e-9).long() - 1)
    some = some_rows(problems.weight.shape[1], _SHORTLIST_ROWS, order.device)
    covered, weight = pairs.rows(shortlist, some), problems.weight[:, some]
    places, real = dissimilar_sets(covered, weight, shortlist >= 0, 0.5, count)
    return shortlist.gather(1, places), real


def _trimmed_fit(problems: CoverProblems, design: Design, pairs: PairFits, order: Tensor, most: int) -> Tensor:
    """Fit trimmed least squares on many terms, and return the (B, 1, D) fit with the least error on its best rows.

    The terms, at most `most`, are spread evenly over the ranking `order` of the `pairs`. A fit's best rows are the
    share μ of all rows that it fits best. If the condition needs three literals a term, no pair holds only its rows,
    and least squares on a pair is far off.
    """
    width, device = design.values.shape[-1], order.device
    some = some_rows(problems.weight.shape[1], max(_TRIMMED_ROWS, 30 * width), device)
    values, weight = design.values[:, some], problems.weight[:, some]
    count = min(max(2**14 // width**2, 8), most)
    places = torch.arange(count, device=device) * pairs.error.isfinite().sum(-1, keepdim=True) // count
    covered = pairs.rows(order.gather(1, places), some) * weight[:, None]
    total = covered.sum(-1, keepdim=True)

    def under_mean(each: Tensor) -> Tensor:
        return each * total <= (each * covered).sum(-1, keepdim=True) + 1e-9 * total

    # A fit on all of a term's rows bends to the step between two equations, and trimming can't unbend it. Its rows
    # with high targets, or with low ones, are more often of one kind.
    kept = under_mean(values[:, None, :, 0]) ^ (torch.arange(count, device=device) % 2 == 0)[:, None]
    for _ in range(_TRIMMING_STEPS + 1):
        points = least_squares(gram(values[:, None], covered * kept))
        errors = (homogeneous(points) @ values.mT).abs()
        kept = under_mean(errors.sqrt())
    errors = errors.where(weight[:, None] > 0, torch.inf).float().sort(-1).values
    wanted = torch.arange(len(some), device=device) <= (problems.mu * (weight > 0).sum(-1) - 1)[:, None, None]
    return take(points, first_least((errors.where(wanted, 0).double().sum(-1) + 1e-4).log())[:, None])


def _group_fits(problems: CoverProblems, design: Design, count: int) -> tuple[Tensor, Tensor]:
    """Return (B, S, D) starting equations that each fit many categories of a column, and the mask of real ones.

    Each of the two columns with the most categories gives up to `count` equations. If no column has more than eight
    categories, S is 0.
    """
    ranked = problems.ranked
    levels, column = (each[:, :_GROUP_COLUMNS] for each in ranked.levels.sort(dim=-1, descending=True, stable=True))
    used = int((levels > OCTILES).any(0).sum())
    if not used:
        return design.values[:, :0, 1:], design.values[:, :0, 0].bool()
    levels, rank = levels[:, :used], picked(ranked.rank, column[:, :used])
    weight = problems.weight[:, None] * (rank < levels[..., None])
    values, groups = design.values[:, None], int(levels.max())
    losses = TermLosses.of_groups(rank.clamp(max=groups - 1), values[..., 1:], -values[..., 0], weight, groups=groups)
    mass = problems.needed[:, None].minimum(weight.sum(-1) * (1 - 1e-9)).clamp(min=1e-9)
    found = Polishing(max_points=count, term_starts=64, max_rounds=10)(losses, mass)
    return found.points.flatten(1, 2), (found.valid & (levels > OCTILES)[..., None]).flatten(1)
