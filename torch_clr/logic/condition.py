"""A condition in disjunctive normal form: evaluate, simplify, print."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import permutations

import torch
from torch import Tensor

from torch_clr.support.checks import require_tensor

Literal = tuple[int, bool]


@dataclass(frozen=True, init=False)
class Condition:
    """An OR of terms, each an AND of literals. It is simplified when made, so `terms` may be shorter than given.

    Parameters
    ----------
    terms : iterable of iterables of (int, bool)
        A literal is the index of an attribute and the value that it must have. The empty term is always true.

    Examples
    --------
    >>> print(Condition([[(0, True), (2, False)], [(1, True), (3, True)], [(1, True), (3, False)]]))
    x1 or (x0 and not x2)
    """

    terms: tuple[tuple[Literal, ...], ...]

    def __init__(self, terms: Iterable[Iterable[Literal]]) -> None:
        given = [frozenset((int(index), bool(value)) for index, value in term) for term in terms]
        if negative := [index for term in given for index, _ in term if index < 0]:
            raise ValueError(f"attribute indices start at 0, got {negative[0]}")
        possible = {term for term in given if len(dict(term)) == len(term)}
        ordered = sorted((tuple(sorted(term)) for term in _simplified(possible)), key=lambda term: (len(term), term))
        object.__setattr__(self, "terms", tuple(ordered))

    def __call__(self, x: Tensor) -> Tensor:
        """The rows on which the condition holds: (..., N, n) bool to (..., N) bool."""
        require_tensor("x", x)
        if x.dtype != torch.bool:
            raise ValueError(f"x must be Boolean, got dtype {x.dtype}")
        needed = max((index + 1 for term in self.terms for index, _ in term), default=0)
        if x.shape[-1] < needed:
            raise ValueError(f"x must have at least {needed} attributes, got shape {tuple(x.shape)}")
        covered = x.new_zeros(x.shape[:-1])
        for term in self.terms:
            holds = torch.ones_like(covered)
            for index, value in term:
                holds = holds & (x[..., index] if value else ~x[..., index])
            covered = covered | holds
        return covered

    def format(self, names: Sequence[str] | None = None) -> str:
        """The condition as a Boolean expression, with `names` for the attributes, or x0, x1 and so on."""

        def show(term: tuple[Literal, ...]) -> str:
            text = " and ".join(("" if value else "not ") + (names[i] if names else f"x{i}") for i, value in term)
            return f"({text})" if len(term) > 1 and len(self.terms) > 1 else text or "True"

        return " or ".join(map(show, self.terms)) or "False"

    def __str__(self) -> str:
        return self.format()


def _simplified(terms: set[frozenset[Literal]]) -> set[frozenset[Literal]]:
    """Apply `a or (a and b) = a` and `a or (not a and b) = a or b` until neither shortens the formula."""
    for short, long in permutations(sorted(terms, key=sorted), 2):
        extra = short - long
        if not extra:
            return _simplified(terms - {long})
        opposite = {(index, not value) for index, value in extra}
        if len(extra) == 1 and opposite <= long:
            return _simplified(terms - {long} | {long - opposite})
    return terms
