"""A condition in disjunctive normal form, over Boolean attributes or real columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torch_clr.rules.columns import Columns
from torch_clr.rules.literals import Literal, Split, columns_read, covered_rows, simplified
from torch_clr.rules.named import Disjunction
from torch_clr.rules.parsing import parse_condition
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_tensor


@public("torch_clr", weights_only=True)
@dataclass(frozen=True, init=False)
class Condition:
    """An OR of terms, each an AND of literals. A condition is simplified when made, so `terms` may be shorter.

    Parameters
    ----------
    terms : iterable of iterables of (int, bool), or of Split
        On Boolean `x`, a literal is the index of an attribute and the value that it must have. On real columns it is
        a `Split`. The empty term is always true.
    columns : Columns, optional
        The names and categories of real columns.

    Raises
    ------
    ValueError
        If the two kinds of literal are mixed, or one reads a column that `columns` lacks.

    Examples
    --------
    >>> print(Condition([[(0, True), (2, False)], [(1, True), (3, True)], [(1, True), (3, False)]]))
    x1 or (x0 and not x2)
    >>> columns = Columns(["age", "town"], categorical={"town": ["a", "b", "c"]})
    >>> print(Condition([[Split(0, ">", 40), Split(1, "==", code)] for code in (0, 2)], columns))
    age > 40 and town in {'a', 'c'}
    >>> Condition.parse("age > 40 and town != 'b'", columns)(torch.tensor([[50.0, 0], [50, 1]]))
    tensor([ True, False])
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
        if negative := [index for index in columns_read(given) if index < 0]:
            raise ValueError(f"attribute indices start at 0, got {negative[0]}")
        if columns is None and True in kinds:
            columns = Columns(max(columns_read(given)) + 1)
        if columns is not None and max(columns_read(given), default=0) >= len(columns):
            raise ValueError(f"there are {len(columns)} columns, but a Split reads column {max(columns_read(given))}")
        ordered = [tuple(sorted(term)) for term in simplified(given if columns else sorted(map(sorted, given)))]
        if columns is None:
            ordered.sort(key=lambda term: (len(term), term))
        object.__setattr__(self, "terms", tuple(ordered))
        object.__setattr__(self, "columns", columns)

    @classmethod
    def parse(cls, text: str, columns: Columns | Sequence[str]) -> "Condition":
        """Return the `Condition` that `text` states, as printed or as people type it. No text is run as code.

        It also reads `<`, `>=`, `=`, `<>`, `between` and nested parentheses, up to 200 terms once multiplied out.

        Raises
        ------
        ValueError
            With the place in the text and what is wrong there, such as an unknown column or category.
        """
        columns = columns if isinstance(columns, Columns) else Columns(columns)
        return cls(parse_condition(text, columns).coded(columns), columns)

    def __call__(self, x: Tensor) -> Tensor:
        """Return the (..., N) mask of the rows of `x` (..., N, n), Boolean or real, on which the condition holds."""
        require_tensor("x", x)
        if self.columns is None and x.dtype != torch.bool:
            raise ValueError(f"x must be Boolean, got dtype {x.dtype}")
        return covered_rows(self.terms, x)

    def bound_to(self, columns: Columns) -> "Condition":
        """Return the same condition for an `x` of other columns.

        Columns are matched by name and categories by label. Where either side has no names, they go by position.

        Raises
        ------
        ValueError
            If a column that the condition reads is absent, or is of another kind.
        """
        if self.columns is None:
            return Condition([[Split(place, "==", value) for place, value in term] for term in self.terms], columns)
        if self.columns == columns:
            return self
        last = max(columns_read(self.terms), default=0)
        if last >= len(columns) and not self._goes_by_name(columns):
            raise ValueError(f"there are {len(columns)} columns, but `{self}` reads column {last}")

        def bound(split: Split, own: Columns = self.columns) -> Split:
            place = columns.place(own.names[split.column]) if self._goes_by_name(columns) else split.column
            has_labels = bool(own.labels.get(split.column)), bool(columns.labels.get(place))
            if not all(has_labels) and not (self._goes_by_name(columns) and any(has_labels)):
                return replace(split, column=place)
            (literal,) = Disjunction.of([[split]], own).literals
            return replace(literal, column=columns.names[place]).coded(columns)

        return Condition([map(bound, term) for term in self.terms], columns)

    def _goes_by_name(self, columns: Columns) -> bool:
        """Return whether the condition's columns are matched to `columns` by name, and not by position.

        A subset of an array's columns, such as x0 and x2, counts as named, and is found by name among all of them.
        """
        assert self.columns is not None
        own, others = set(self.columns.names), set(columns.names)
        return (self.columns.are_named and (columns.are_named or own <= others)) or (
            columns.are_named and others <= own
        )

    def named(self, names: Sequence[str] | None = None) -> Disjunction:
        """Return the condition as a `Disjunction`, which has column names, category labels and dates.

        `names` replace the columns' own. A condition on Boolean attributes raises a ValueError.
        """
        if self.columns is None:
            raise ValueError("only a condition on real columns has a named form: use format(names)")
        view = Disjunction.of(self.terms, self.columns, names or ())
        return view if names else view.on(self.columns)

    def format(self, names: Sequence[str] | None = None) -> str:
        """Return the condition as text, with `names` in place of the columns' own, or of x0, x1 and so on."""
        if self.columns is not None:
            return str(self.named(names)) or "False"

        def show(term: tuple[tuple[int, bool], ...]) -> str:
            text = " and ".join(("" if value else "not ") + (names[i] if names else f"x{i}") for i, value in term)
            return f"({text})" if len(term) > 1 and len(self.terms) > 1 else text or "True"

        return " or ".join(map(show, self.terms)) or "False"

    def __str__(self) -> str:
        return self.format()


def as_condition(condition: Condition | Disjunction | str, columns: Columns | None) -> Condition:
    """Return a condition in any form as a `Condition` on these `columns`, or on its own if they are None."""
    if isinstance(condition, Disjunction):
        if (own := condition.columns or columns) is None:
            raise ValueError(f"`{condition}` does not know the columns of x: give them, or use condition.on(columns)")
        condition = Condition(condition.coded(own), own)
    elif isinstance(condition, str):
        if columns is None:
            raise ValueError(f"a condition as text needs the columns of x: use Condition.parse({condition!r}, columns)")
        return Condition.parse(condition, columns)
    elif not isinstance(condition, Condition):
        raise ValueError(f'a condition must be a clr.Condition or text such as "age > 40", got {condition!r:.80}')
    return condition if columns is None else condition.bound_to(columns)
