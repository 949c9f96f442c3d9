"""Find the starting equations, whose errors are the costs of the search's first covers."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.losses import TermLosses, gram, homogeneous, least_squares
from torch_clr.paper.list_regression import RegressionList
from torch_clr.paper.polishing import Polishing
from torch_clr.search.bins import picked
from torch_clr.search.one_rule.design import Design
from torch_clr.search.one_rule.pairs import OCTILES, PairFits
from torch_clr.search.one_rule.policy import SearchPolicy
from torch_clr.search.one_rule.regressions import (
    distinct,
)
from torch_clr.search.problems import (
    CoverProblems,
    first_least,
    ranking,
    some_rows,
)
from torch_clr.support.records import take

_LIST_TERMS = 16  # the terms that list regression gets
_SHORTLIST, _SHORTLIST_ROWS = 100, 1000  # varied terms are chosen among so many, by their overlap on so many rows
_TRIMMED_ROWS, _TRIMMING_STEPS = 500, 4
_GROUP_COLUMNS = 2  # the columns with the most categories, in which shared equations are looked for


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
    """Return the (B, count) indices of well-rated terms whose rows overlap little, and the mask of the real ones."""
    # Ever wider steps down the ranking reach past the many variants of the best terms.
    usable = pairs.error.isfinite().sum(-1, keepdim=True)
    steps = torch.linspace(0, 1, _SHORTLIST, dtype=torch.float64, device=order.device)
    shortlist = order.gather(1, (usable**steps + 1e-9).long() - 1)
    some = some_rows(problems.weight.shape[1], _SHORTLIST_ROWS, order.device)
    covered, weight = pairs.rows(shortlist, some), problems.weight[:, some]
    places, real = distinct(covered, weight, shortlist >= 0, 0.5, count)
    return shortlist.gather(1, places), real


def _trimmed_fit(problems: CoverProblems, design: Design, pairs: PairFits, order: Tensor, most: int) -> Tensor:
    """Fit trimmed least squares on many terms, and return the (B, 1, D) fit with the least error on its best μ of rows.

    If the condition needs three literals a term, no pair holds only its rows, and least squares on a pair is far off.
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
    """Return (B, S, D) starting equations that each fit many levels of a column, and which are valid."""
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
