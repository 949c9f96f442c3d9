"""Remove the literals and terms of a condition that the others imply."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from torch_clr.tabular.segment import Split, Term

_Item = TypeVar("_Item")


def simplified(terms: Iterable[Term]) -> tuple[Term, ...]:
    """The same condition on any table, with the terms in their given order."""
    tight = [tuple(sorted(_without(term, lambda split, other: _implies(other, split)))) for term in terms]
    return _without(tight, lambda term, other: all(any(_implies(mine, its) for mine in term) for its in other))


def _without(items: Iterable[_Item], is_idle_beside: Callable[[_Item, _Item], bool]) -> tuple[_Item, ...]:
    distinct = list(dict.fromkeys(items))
    return tuple(
        item for item in distinct if not any(is_idle_beside(item, other) for other in distinct if other != item)
    )


def _implies(first: Split, second: Split) -> bool:
    if first.column != second.column:
        return False
    match first.operator, second.operator:
        case "<=", "<=":
            return first.value <= second.value
        case ">", ">":
            return first.value >= second.value
        case "==", "!=":
            return first.value != second.value
    return first == second
