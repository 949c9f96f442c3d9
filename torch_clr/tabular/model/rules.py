"""Rules in the table's own names and units."""

from dataclasses import dataclass, field

import numpy as np

from torch_clr.logic.named import Comparison, Conjunction, Disjunction
from torch_clr.logic.splits import Split
from torch_clr.tabular.coding.coding import columns_of
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.domain import Domain
from torch_clr.tabular.model.measures import Measure
from torch_clr.tabular.segment import Segment, Term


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
    domain : Domain, optional
        The bounds beyond which a row is unlike those that the equation was fitted on.
    """

    condition: Disjunction
    coef: tuple[float, ...]
    intercept: float
    rows: int
    coverage: float
    error: Measure
    terms: tuple[TermFit, ...]
    domain: Domain | None = field(default=None, repr=False)

    def segment(self, schema: Schema) -> Segment:
        """The rule over the coded table."""

        return Segment(coded_terms(self.condition, schema), np.array(self.coef, np.float64), self.intercept)


def coded_terms(condition: Disjunction, schema: Schema) -> tuple[Term, ...]:
    """A condition in the user's words as terms over the coded table."""

    def split(literal: Comparison) -> Split:
        place, code, value = schema.place(literal.column), schema.column(literal.column).code, literal.value
        if value is None:
            return Split(place, literal.operator)
        return Split(place, literal.operator, tuple(map(code, value)) if isinstance(value, tuple) else code(value))

    return tuple(tuple(map(split, term.literals)) for term in condition.terms)


def condition_of(segment: Segment, schema: Schema) -> Disjunction:
    """The condition of a segment in the user's words."""
    return (
        Disjunction.of(segment.terms, columns_of(schema.columns)) if schema.columns else Disjunction((Conjunction(()),))
    )
