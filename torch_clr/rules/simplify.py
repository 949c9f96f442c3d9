"""Shorten a condition, without changing its rows on any table."""

from collections.abc import Iterable
from itertools import permutations

from torch_clr.rules.splits import Split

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
    """Return a term with its literals on each column merged where possible, or None if it can never hold."""
    term: set[Literal] = set()
    splits: dict[int, list[Split]] = {}
    for literal in literals:
        if isinstance(literal, Split):
            # A column keeps at most one split of each kind, so this is quick however long the term.
            others = splits.setdefault(literal.column, [])
            for other in list(others):
                if merged := literal.both(other):
                    literal = merged
                    others.remove(other)
                    term.remove(other)
            others.append(literal)
        term.add(literal)
    if any(_opposite(literal) in term for literal in term):
        return None
    is_empty = any(isinstance(each, Split) and each.affirms and each.value == () for each in term)
    return None if is_empty else frozenset(term)


def _beside(short: _Term, long: _Term) -> _Term:
    """Return the term `long`, simplified given that it is in an OR with `short`. If it is redundant, return `short`."""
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
    """Return the literal that holds exactly where this one fails, or None if there is none.

    A comparison has none, for it fails on a missing cell, and so does its negation.
    """
    if not isinstance(literal, Split):
        return literal[0], not literal[1]
    if literal.operator in ("missing", "not missing"):
        return Split(literal.column, "not missing" if literal.affirms else "missing")
    return None
