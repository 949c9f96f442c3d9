"""Write the segments of a tree as an ordered list of short conditions.

A row takes the first condition that holds, so a condition need not exclude the rows of those before it, and the last
segment needs none.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_clr.rules.splits import Split

Term = tuple[Split, ...]
_TOLERANCE = 4.0  # dispersions that the cost may rise for a literal or a term less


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
