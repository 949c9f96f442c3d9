"""A condition in its user's own words: as it is printed and saved."""

import math
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from torch_clr.logic.columns import Value
from torch_clr.logic.splits import Operator

_LISTED = 6


def name_text(name: str) -> str:
    """A column's name, in backticks unless it is one word."""
    is_word = name.isidentifier() and name not in ("and", "or", "is", "in", "not", "missing", "True", "False")
    return name if is_word else "`" + name.replace("`", "``") + "`"


def value_text(value: Value | tuple[Value, ...] | None) -> str:
    """The shortest text that reads back as the same value. Text is in quotes, and a set in braces."""
    return f"{{{', '.join(map(value_text, value))}}}" if isinstance(value, tuple) else repr(value).removesuffix(".0")


@dataclass(frozen=True)
class Comparison:
    """One literal. No comparison holds on a missing cell, but for the operator `missing`, which has no value.

    The value of `in` and `not in` is a tuple of categories.
    """

    column: str
    operator: Operator
    value: Value | tuple[Value, ...] | None

    def __str__(self) -> str:
        operator, value = self.written()
        return f"{name_text(self.column)} {'is missing' if value is None else f'{operator} {value_text(value)}'}"

    def written(self) -> tuple[str, Value | tuple[Value, ...] | None]:
        """The operator and the value. A threshold just below a round one is that one, with `<` or `>=`."""
        if self.operator in ("<=", ">"):
            above: Value | None = None
            if isinstance(self.value, float):
                above = math.nextafter(self.value, math.inf) + 0.0
            elif isinstance(self.value, str) and ":59.999999" in self.value and not self.value.startswith("9999"):
                above = str(datetime.fromisoformat(self.value) + timedelta(microseconds=1)).removesuffix(" 00:00:00")
            if above is not None and (above == 0 or len(str(above)) + 4 < len(str(self.value))):
                return "<" if self.operator == "<=" else ">=", above
        return self.operator, None if self.operator == "missing" else self.value

    def brief(self) -> str:
        """As `str`, with a long set cut short."""
        if not isinstance(self.value, tuple) or len(self.value) <= _LISTED + 1:
            return str(self)
        return f"{str(replace(self, value=self.value[:_LISTED]))[:-1]}, … {len(self.value) - _LISTED:,} more}}"


@dataclass(frozen=True)
class Conjunction:
    """One term: the AND of its literals."""

    literals: tuple[Comparison, ...]

    def __str__(self) -> str:
        return " and ".join(self.phrases()) or "always true"

    def phrases(self, brief: bool = False) -> list[str]:
        """The literals as text, with a lower and an upper bound on one column as a range. `brief` cuts long sets."""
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


@dataclass(frozen=True)
class Disjunction:
    """A condition: the OR of its terms. `str` prints it."""

    terms: tuple[Conjunction, ...]

    def __str__(self) -> str:
        several = len(self.terms) > 1
        return " or ".join(f"({term})" if several and len(term.phrases()) > 1 else str(term) for term in self.terms)

    def __repr__(self) -> str:
        return f"<{self}>"
