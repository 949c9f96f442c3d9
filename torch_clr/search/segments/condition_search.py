"""Find the conditions of one problem's segments: grow a tree, merge its leaves, and write them as a list.

A row takes the first condition that holds, so a condition need not exclude the rows of those before it, and the last
segment needs none.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torch_clr.equations.intercept import Centred
from torch_clr.equations.protocol import shares_of, trimmed_shares
from torch_clr.equations.subsets import Price, chosen_mask
from torch_clr.families import Family
from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition
from torch_clr.rules.literals import Split
from torch_clr.search.segments.node_fits import NodeRows, StandardRows, constant_fits
from torch_clr.search.segments.split_search import RankedColumns
from torch_clr.search.segments.tree import grown, partitioned

MAX_SEARCH_PREDICTORS = 200
_MANY_ROWS = 2000  # from here on, fewer folds judge a tree well enough
_LEAST_ROWS, _LEAST_SHARE = 15, 0.01  # of a leaf

Term = tuple[Split, ...]
_TOLERANCE = 4.0  # dispersions that the cost may rise for a literal or a term less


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


@dataclass(frozen=True, eq=False)
class Listing:
    """Writes a tree's segments as short conditions, dropping literals and terms that matter little on these rows.

    Attributes
    ----------
    x : (N, C)
    costs : (S, N)
        Each row's cost under each segment's equation, in units of the noise.
    """

    x: Tensor
    costs: Tensor
    _answers: dict[Split, Tensor] = field(default_factory=dict)

    def paths(self, parents: list[int], branches: list[tuple[list[Split], list[Split]]]) -> list[list[Term]]:
        """Return the terms whose OR selects each node of a tree. A branch that also takes missing cells needs two."""
        terms: list[list[Term]] = [[()]]
        for parent, sides in zip(parents, branches, strict=True):
            for literals in sides:
                longer = [(*term, literal) for term in terms[parent] for literal in literals]
                terms.append([term for term in longer if self.holds(term).any()])
        return terms

    def ordered(self, segments: list[list[Term]]) -> list[list[Term]]:
        """Turn the terms of S disjoint segments into those of S - 1 ordered conditions, taking the shortest first."""
        owner = torch.stack([self.covered(terms) for terms in segments]).byte().argmax(0)
        # What a row loses in each segment. A gain is not counted, since that would fit the conditions to noise.
        losses = (self.costs - self.costs.gather(0, owner[None])).clamp(min=0)
        remaining, is_open, conditions = dict(enumerate(segments)), self.holds(()), []
        while len(remaining) > 1:
            drafts = {}
            for segment, terms in remaining.items():
                elsewhere = losses[[other for other in remaining if other != segment]].amax(0)
                terms = [self._shortened(term, is_open, losses[segment]) for term in terms]
                drafts[segment] = self._fewest(terms, is_open, elsewhere * (owner == segment))
            first = min(drafts, key=lambda segment: _length(drafts[segment]))
            conditions.append([self._with_short_sets(term, is_open) for term in drafts[first]])
            is_open = is_open & ~self.covered(drafts[first])
            del remaining[first]
        return conditions

    def holds(self, term: Term) -> Tensor:
        """Return the (N,) mask of the rows on which all literals of the term hold."""
        rows = torch.ones_like(self.x[:, 0], dtype=torch.bool)
        for literal in term:
            if literal not in self._answers:
                self._answers[literal] = literal.holds(self.x)
            rows = rows & self._answers[literal]
        return rows

    def covered(self, terms: list[Term]) -> Tensor:
        """Return the (N,) mask of the rows on which any of the terms holds."""
        return torch.stack([~self.holds(()), *map(self.holds, terms)]).any(0)

    def _shortened(self, term: Term, is_open: Tensor, loss: Tensor) -> Term:
        """Return the term without the literals that keep out only rows which would lose little in this segment.

        `is_open` marks the rows that no earlier condition takes, and `loss` is each row's rise in cost in this segment.
        """
        loss = loss * (is_open & ~self.holds(term))
        while len(term) > 1:
            fails = ~torch.stack([self._answers[literal] for literal in term])
            count = fails.sum(0)
            lost, place = (((count == 1) & fails).to(loss.dtype) @ loss + loss @ (count == 0).to(loss.dtype)).min(0)
            if lost > _TOLERANCE:
                break
            term = term[: int(place)] + term[int(place) + 1 :]
        return term

    def _fewest(self, terms: list[Term], is_open: Tensor, loss: Tensor) -> list[Term]:
        """Return the terms, largest first, without any whose own rows would lose little in every other segment."""
        terms = sorted(terms, key=lambda term: -int((self.holds(term) & is_open).sum()))
        for place in reversed(range(len(terms))):
            others = terms[:place] + terms[place + 1 :]
            if others and loss[is_open & ~self.covered(others)].sum() <= _TOLERANCE:
                terms = others
        return terms

    def _with_short_sets(self, term: Term, is_open: Tensor) -> Term:
        """Return the term with each set of categories written as "in" or as "not in", whichever names fewer."""
        for column in sorted({literal.column for literal in term if literal.codes}):
            others = tuple(literal for literal in term if literal.column != column)
            cells, is_inside = self.x[:, column], self.holds(term)
            is_tested = is_open & self.holds(others) & ~cells.isnan()
            inside, outside = (frozenset(cells[is_tested & side].unique().tolist()) for side in (is_inside, ~is_inside))
            affirms = len(inside) <= len(outside) or not outside
            term = (*others, Split.of_set(column, inside if affirms else outside, affirms))
        return term


def _length(terms: list[Term]) -> float:
    """Return the length of a condition: its number of literals, plus a half for each term."""
    return sum(len(term) + 0.5 for term in terms)
