"""The named view of a condition, with column names, category labels and dates, as it is printed and saved."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from torch_clr.rules.columns import Columns, Value
from torch_clr.rules.literals import Operator, Split, covered_rows
from torch_clr.stored.pickles import stored_part

_LISTED = 6


def name_text(name: str) -> str:
    """Return a column's name as a condition prints it: in backticks, unless it is an identifier and no keyword."""
    is_word = name.isidentifier() and name not in ("and", "or", "is", "in", "not", "missing", "True", "False")
    return name if is_word else in_backticks(name)


def in_backticks(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def value_text(value: Value | tuple[Value, ...] | None) -> str:
    """Return the shortest text that reads back as the same value. Text is in quotes, and a set in braces."""
    return f"{{{', '.join(map(value_text, value))}}}" if isinstance(value, tuple) else repr(value).removesuffix(".0")


@stored_part
@dataclass(frozen=True)
class Comparison:
    """One literal, by the name of its column. Only the operator `missing` holds on a missing cell.

    The value of `in` and `not in` is a tuple of categories, and that of `missing` and `not missing` is None.
    """

    column: str
    operator: Operator
    value: Value | tuple[Value, ...] | None

    def __str__(self) -> str:
        operator, value = self.written()
        return f"{name_text(self.column)} {f'is {operator}' if value is None else f'{operator} {value_text(value)}'}"

    @property
    def values(self) -> tuple[Value, ...]:
        """The values that the literal compares with, which may be none, one or several."""
        return () if self.value is None else self.value if isinstance(self.value, tuple) else (self.value,)

    def written(self) -> tuple[str, Value | tuple[Value, ...] | None]:
        """Return the operator and the value to print.

        `age < 40` is held as `<=` the last float below 40. Such a threshold comes back here as `<` or `>=` the round
        number or date.
        """
        if self.operator in ("<=", ">"):
            above: Value | None = None
            if isinstance(self.value, float):
                above = math.nextafter(self.value, math.inf) + 0.0
            elif isinstance(self.value, str) and ":59.999999" in self.value and not self.value.startswith("9999"):
                above = str(datetime.fromisoformat(self.value) + timedelta(microseconds=1)).removesuffix(" 00:00:00")
            if above is not None and (above == 0 or len(str(above)) + 4 < len(str(self.value))):
                return "<" if self.operator == "<=" else ">=", above
        return self.operator, self.value

    def coded(self, columns: Columns) -> Split:
        """Return this literal as a `Split` on `columns`, matched by name and label.

        Categories that `columns` lacks are left out. An absent column, or one of another kind, raises a ValueError.
        """
        place = columns.place(self.column)
        if self.value is None:
            return Split(place, self.operator)
        if self.operator in ("<=", ">") and columns.labels.get(place):
            raise ValueError(f"the condition has a threshold on {self.column!r}, which holds categories")
        codes = columns.encode(place, self.values)
        if self.operator in ("<=", ">"):
            return Split(place, self.operator, *codes)
        return Split.of_set(place, frozenset(codes), self.operator in ("==", "in"))

    def brief(self) -> str:
        """Return the literal as text, with a long set of categories cut short."""
        if not isinstance(self.value, tuple) or len(self.value) <= _LISTED + 1:
            return str(self)
        return f"{str(replace(self, value=self.value[:_LISTED]))[:-1]}, … {len(self.value) - _LISTED:,} more}}"


@stored_part
@dataclass(frozen=True)
class Conjunction:
    """One term: the AND of its literals."""

    literals: tuple[Comparison, ...]

    def __str__(self) -> str:
        return " and ".join(self.phrases()) or "always true"

    def phrases(self, brief: bool = False) -> list[str]:
        """Return one text for each literal, except that a lower and an upper bound on a column make one range.

        With `brief`, a long set of categories is cut short.
        """
        lower = {literal.column: literal for literal in self.literals if literal.operator == ">"}
        upper = {literal.column: literal for literal in self.literals if literal.operator == "<="}
        phrases = []
        for literal in self.literals:
            if literal is upper.get(literal.column) and literal.column in lower:
                operator, value = lower[literal.column].written()
                phrases.append(f"{value_text(value)} {operator.replace('>', '<')} {literal}")
            elif literal is not lower.get(literal.column) or literal.column not in upper:
                phrases.append(literal.brief() if brief else str(literal))
        return phrases


@stored_part
@dataclass(frozen=True)
class Disjunction:
    """A `Condition` by the names of its columns and categories, and accepted wherever one is. `str` prints it."""

    terms: tuple[Conjunction, ...]
    # What `on` attaches. They are no fields, so they take no part in comparisons or in a saved model.
    columns: ClassVar[Columns | None] = None
    _coding: ClassVar[Any] = None

    @classmethod
    def of(cls, terms: Iterable[Iterable[Split]], columns: Columns, names: Sequence[str] = ()) -> "Disjunction":
        """Return the named view of these terms, without simplifying. `names` replace the columns' own."""

        def comparison(split: Split) -> Comparison:
            name = (names or columns.names)[split.column]
            if split.operator in ("missing", "not missing"):
                return Comparison(name, split.operator, None)
            if isinstance(split.value, tuple):
                return Comparison(name, split.operator, tuple(columns.decode(split.column, v) for v in split.value))
            return Comparison(name, split.operator, columns.decode(split.column, split.value))

        return cls(tuple(Conjunction(tuple(map(comparison, term))) for term in terms))

    def on(self, columns: Columns, coding: Any = None) -> "Disjunction":
        """Return a copy that can be called on an `x` of these `columns`.

        With a table's `coding`, which turns a frame into that `x`, the copy can be called on a frame too.
        """
        attached = replace(self)
        vars(attached).update(columns=columns, _coding=coding)
        return attached

    def coded(self, columns: Columns) -> tuple[tuple[Split, ...], ...]:
        """Return the terms as `Split`s on `columns`, without simplifying. An absent column raises a ValueError."""
        return tuple(tuple(literal.coded(columns) for literal in term.literals) for term in self.terms)

    def __call__(self, x: Any) -> Any:
        """Return the mask of the rows on which the condition holds: a tensor for a tensor, else a NumPy array.

        An estimator's condition takes a frame, or the `x` that its `coding_` makes of one.
        """
        if self.columns is None:
            raise ValueError("this condition does not know the columns of x: use condition.on(columns)")
        if self._coding is not None and not isinstance(x, Tensor):
            x = self._coding.tensors(x, self.names)[0].numpy()
        elif not isinstance(x, Tensor | np.ndarray):
            raise ValueError(f"x must be a tensor or an array of the condition's columns, got {type(x).__name__}")
        if self.columns.are_named:
            self.columns.check(x)
        return covered_rows(self.coded(self.columns), x)

    @property
    def literals(self) -> list[Comparison]:
        """The literals of all the terms."""
        return [literal for term in self.terms for literal in term.literals]

    @property
    def names(self) -> set[str]:
        """The names of the columns that the condition reads."""
        return {literal.column for literal in self.literals}

    def __str__(self) -> str:
        several = len(self.terms) > 1
        return " or ".join(f"({term})" if several and len(term.phrases()) > 1 else str(term) for term in self.terms)

    def __repr__(self) -> str:
        return f"<{self}>"

    def _stored_arguments(self) -> dict[str, Any]:
        return {} if self.columns is None else {"columns": self.columns, "coding": self._coding}

    @classmethod
    def _from_stored(cls, arguments: dict[str, Any]) -> "Disjunction":
        bare, columns = cls(arguments["terms"]), arguments.get("columns")
        return bare if columns is None else bare.on(columns, arguments.get("coding"))
