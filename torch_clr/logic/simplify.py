"""Shorten a condition, without changing its rows on any table."""

from collections.abc import Iterable
from itertools import permutations

from torch_clr.logic.splits import Split

# The index of a Boolean attribute and the value that it must have, or a test of a real column.
Literal = tuple[int, bool] | Split
_Term = frozenset[Literal]


def simplified(terms: Iterable[Iterable[Literal]]) -> list[_Term]:
    """Merge literals and terms until none merge. The terms keep their order."""
    kept = list(dict.fromkeys(term for term in map(_tightened, terms) if term is not None))
    while True:
        for short, long in permutations(kept, 2):
            if (shorter := _beside(short, long)) != long:
                kept = list(dict.fromkeys(shorter if term == long else term for term in kept))
                break
        else:
            return kept


def _tightened(literals: Iterable[Literal]) -> _Term | None:
    """A term with one literal where it had several that one can stand for. None if it can never hold."""
    term = frozenset(literals)
    for first, second in permutations(sorted(term), 2):
        if second == _opposite(first):
            return None
        if isinstance(first, Split) and isinstance(second, Split) and (merged := first.both(second)):
            return _tightened(term - {first, second} | {merged})
    return None if any(isinstance(each, Split) and each.affirms and each.value == () for each in term) else term


def _beside(short: _Term, long: _Term) -> _Term:
    """What `long` may become in an OR with `short`. Where that is `short` itself, it adds nothing."""
    extra = [literal for literal in short if not any(_implies(mine, literal) for mine in long)]
    if not extra:
        return short
    if len(extra) > 1:
        return long
    if (opposite := _opposite(extra[0])) in long:
        return long - {opposite}
    if len(short - long) == len(long - short) == 1:
        (first,), (second,) = short - long, long - short
        if isinstance(first, Split) and isinstance(second, Split) and (merged := first.either(second)):
            return long - {second} | {merged}
    return long


def _implies(first: Literal, second: Literal) -> bool:
    return first == second or (isinstance(first, Split) and isinstance(second, Split) and first.both(second) == first)


def _opposite(literal: Literal) -> Literal | None:
    """A split has none, for it fails on a missing cell, and so does its negation."""
    return None if isinstance(literal, Split) else (literal[0], not literal[1])
