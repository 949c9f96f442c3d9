"""A condition in disjunctive normal form, over Boolean attributes or real columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_clr.logic.columns import Columns
from torch_clr.logic.named import Comparison, Conjunction, Disjunction
from torch_clr.logic.packed import PackedTerms
from torch_clr.logic.simplify import Literal, simplified
from torch_clr.logic.splits import Split
from torch_clr.support.checks import require_tensor


@dataclass(frozen=True, init=False)
class Condition:
    """An OR of terms, each an AND of literals. It is simplified when made, so `terms` may be shorter than given.

    Parameters
    ----------
    terms : iterable of iterables of (int, bool), or of Split
        On Boolean `x`, a literal is the index of an attribute and the value that it must have. On real columns it is
        a `Split`. The empty term is always true.
    columns : Columns, optional
        The names and categories of real columns.

    Examples
    --------
    >>> print(Condition([[(0, True), (2, False)], [(1, True), (3, True)], [(1, True), (3, False)]]))
    x1 or (x0 and not x2)
    >>> columns = Columns(["age", "town"], categorical={"town": ["a", "b", "c"]})
    >>> print(Condition([[Split(0, ">", 40), Split(1, "==", code)] for code in (0, 2)], columns))
    age > 40 and town in {'a', 'c'}
    """

    terms: tuple[tuple[Any, ...], ...]
    columns: Columns | None = field(default=None, compare=False, repr=False)

    def __init__(self, terms: Iterable[Iterable[Literal]], columns: Columns | None = None) -> None:
        given = [
            [each if isinstance(each, Split) else (int(each[0]), bool(each[1])) for each in term] for term in terms
        ]
        kinds = {isinstance(literal, Split) for term in given for literal in term}
        if len(kinds | ({True} if columns is not None else set())) > 1:
            raise ValueError("the literals of real columns must all be Splits, not (index, value) pairs")
        if negative := [index for index in _indices(given) if index < 0]:
            raise ValueError(f"attribute indices start at 0, got {negative[0]}")
        if columns is None and True in kinds:
            columns = Columns(max(_indices(given)) + 1)
        if columns is not None and max(_indices(given), default=0) >= len(columns):
            raise ValueError(f"there are {len(columns)} columns, but a Split reads column {max(_indices(given))}")
        ordered = [tuple(sorted(term)) for term in simplified(given if columns else sorted(map(sorted, given)))]
        if columns is None:
            ordered.sort(key=lambda term: (len(term), term))
        object.__setattr__(self, "terms", tuple(ordered))
        object.__setattr__(self, "columns", columns)

    def __call__(self, x: Tensor) -> Tensor:
        """The rows on which the condition holds: (..., N, n), Boolean or real as its literals are, to (..., N) bool."""
        require_tensor("x", x)
        if self.columns is None and x.dtype != torch.bool:
            raise ValueError(f"x must be Boolean, got dtype {x.dtype}")
        needed = max(_indices(self.terms), default=-1) + 1
        if x.shape[-1] < needed:
            raise ValueError(f"x must have at least {needed} attributes, got shape {tuple(x.shape)}")
        rows = x if x.ndim > 1 else x[None]
        return PackedTerms.of(self.terms, x.device)(rows).any(-2).view(x.shape[:-1])

    def on_array(self, coded: Any) -> Any:
        """As a call, from a NumPy array of real columns to another."""
        if isinstance(coded, Tensor):
            return self(coded)
        used = sorted(set(_indices(self.terms))) or [0][: coded.shape[-1]]
        terms = [[Split(used.index(each.column), each.operator, each.value) for each in term] for term in self.terms]
        cells = torch.from_numpy(coded[:, used])
        return PackedTerms.of(terms, cells.device)(cells).any(-2).numpy()

    def named(self, names: Sequence[str] | None = None) -> Disjunction:
        """A condition on real columns, with their names, categories and dates in place of indices and codes."""
        if self.columns is None:
            raise ValueError("only a condition on real columns has a named form: use format(names)")
        return named_terms(self.terms, self.columns, names)

    def format(self, names: Sequence[str] | None = None) -> str:
        """The condition as text, with `names` in place of the columns' own, or of x0, x1 and so on."""
        if self.columns is not None:
            return str(self.named(names)) or "False"

        def show(term: tuple[tuple[int, bool], ...]) -> str:
            text = " and ".join(("" if value else "not ") + (names[i] if names else f"x{i}") for i, value in term)
            return f"({text})" if len(term) > 1 and len(self.terms) > 1 else text or "True"

        return " or ".join(map(show, self.terms)) or "False"

    def __str__(self) -> str:
        return self.format()


def named_terms(terms: Iterable[Iterable[Split]], columns: Columns, names: Sequence[str] | None = None) -> Disjunction:
    """The terms as they are, in the user's own words."""

    def comparison(split: Split) -> Comparison:
        name = (names or columns.names)[split.column]
        if split.operator == "missing":
            return Comparison(name, split.operator, None)
        if isinstance(split.value, tuple):
            return Comparison(name, split.operator, tuple(columns.decode(split.column, code) for code in split.value))
        return Comparison(name, split.operator, columns.decode(split.column, split.value))

    return Disjunction(tuple(Conjunction(tuple(map(comparison, term))) for term in terms))


def _indices(terms: Iterable[Iterable[Literal]]) -> list[int]:
    return [literal.column if isinstance(literal, Split) else literal[0] for term in terms for literal in term]
