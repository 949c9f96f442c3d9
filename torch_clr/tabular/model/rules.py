"""Rules in the table's own names and units."""

from dataclasses import dataclass

import numpy as np

from torch_clr.tabular.coding.cells import Value
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.measures import Measure
from torch_clr.tabular.segment import Operator, Segment, Split


def name_text(name: str) -> str:
    """A column's name, in backticks unless it is one word."""
    is_word = name.isidentifier() and name not in ("and", "or", "is", "missing", "True", "False")
    return name if is_word else "`" + name.replace("`", "``") + "`"


def value_text(value: Value | None) -> str:
    """The shortest text that reads back as the same value. Text is in quotes."""
    return repr(value).removesuffix(".0")


@dataclass(frozen=True)
class Comparison:
    """One literal. No comparison holds on a missing cell, but for the operator `missing`, which has no value."""

    column: str
    operator: Operator
    value: Value | None

    def __str__(self) -> str:
        test = "is missing" if self.operator == "missing" else f"{self.operator} {value_text(self.value)}"
        return f"{name_text(self.column)} {test}"


@dataclass(frozen=True)
class Conjunction:
    """One term: the AND of its literals."""

    literals: tuple[Comparison, ...]

    def __str__(self) -> str:
        return " and ".join(self.phrases()) or "always true"

    def phrases(self) -> list[str]:
        """The literals as text, with a lower and an upper bound on one column as a range."""
        lower = {literal.column: literal for literal in self.literals if literal.operator == ">"}
        upper = {literal.column: literal for literal in self.literals if literal.operator == "<="}
        phrases = []
        for literal in self.literals:
            if literal is upper.get(literal.column) and literal.column in lower:
                phrases.append(f"{value_text(lower[literal.column].value)} < {literal}")
            elif literal is not lower.get(literal.column) or literal.column not in upper:
                phrases.append(str(literal))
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


@dataclass(frozen=True)
class TermFit:
    """The training rows of a rule on which one of its terms holds. Terms may share rows."""

    rows: int
    coverage: float
    error: Measure


@dataclass(frozen=True)
class Rule:
    """A condition, its linear model, and how they do on the training rows.

    Attributes
    ----------
    coef : tuple of float
        One coefficient for each of the estimator's `predictor_names_`.
    rows, coverage : int, float
        The number of rows that the rule covers and no earlier rule does, and their share of the weight.
    error : float
        The root mean squared error on those rows. The search saw them, so new rows will fare worse.
    terms : tuple of TermFit
        The same figures for each term of the condition.
    """

    condition: Disjunction
    coef: tuple[float, ...]
    intercept: float
    rows: int
    coverage: float
    error: Measure
    terms: tuple[TermFit, ...]

    def segment(self, schema: Schema) -> Segment:
        """The rule over the coded table."""

        def split(literal: Comparison) -> Split:
            code = 0.0 if literal.value is None else schema.column(literal.column).code(literal.value)
            return Split(schema.place(literal.column), literal.operator, code)

        terms = tuple(tuple(map(split, term.literals)) for term in self.condition.terms)
        return Segment(terms, np.array(self.coef, np.float64), self.intercept)


def condition_of(segment: Segment, schema: Schema) -> Disjunction:
    """The condition of a segment in the user's terms."""

    def comparison(split: Split) -> Comparison:
        column = schema.columns[split.column]
        value = None if split.operator == "missing" else column.decode(split.value)
        return Comparison(column.name, split.operator, value)

    return Disjunction(tuple(Conjunction(tuple(map(comparison, term))) for term in segment.terms))
