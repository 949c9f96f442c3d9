"""List the labels that a rule names: those in its condition, and those to which its equation gives an effect."""

from collections.abc import Iterable

import numpy as np

from torch_clr.rules.columns import Value
from torch_clr.rules.named import Comparison, Disjunction
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.rules import Rule

# A column's name, and the code of one of its labels in the coded table.
Label = tuple[str, float]


def used_labels(model: Model) -> set[Label]:
    """Return a (column name, code) pair for each level in the rules, the other rows' equation and the global fit."""
    return labels_of_rules(model, [*model.rules, model.fallback, model.global_fit])


def labels_of_rules(schema: Schema, rules: Iterable[Rule]) -> set[Label]:
    """Return a (column name, code) pair for each level that the rules' conditions or equations name."""
    return set().union(
        *(labels_of_condition(schema, each.condition) | labels_of_equation(schema, each) for each in rules)
    )


def labels_of_equation(schema: Schema, rule: Rule) -> set[Label]:
    """Return a (column name, code) pair for each level in the predictors whose coefficients are not zero."""
    return set().union(
        *(labels_of_predictor(schema, schema.predictors[place]) for place in np.flatnonzero(rule.slopes))
    )


def labels_of_predictor(schema: Schema, predictor: Predictor) -> set[Label]:
    """Return (column name, code) pairs for the predictor's own level, or for the levels in its table of effects."""
    levels = predictor.levels
    return {(predictor.column, code) for code in schema.column(predictor.column).codes(levels)} if levels else set()


def labels_of_condition(schema: Schema, condition: Disjunction) -> set[Label]:
    """Return a (column name, code) pair for each category that the condition names. A threshold is no label."""
    return {label for literal in condition.literals for label in labels_of_literal(schema, literal)}


def labels_of_literal(schema: Schema, literal: Comparison) -> list[Label]:
    """Return a (column name, code) pair for each of the literal's values, or [] if its column is no category."""
    if schema.column(literal.column).kind != "category":
        return []
    codes = schema.all_columns.encode(schema.place(literal.column), literal.values)
    return [(literal.column, code) for code in codes]


class Disclosure:
    """The labels that a model's conditions and equations use. No other label of a category may be shown.

    A label can name a person, so what is handed on has only those that the model needs.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.used = model, used_labels(model)
        self.contrasts = [each for each in model.contrasts if self.allows_value(each.column, each.level)]

    def allows(self, labels: set[Label]) -> bool:
        """Return whether all the labels may be shown. Numbers, dates and Booleans name no one, and always may."""
        return all(self.model.column(name).kind != "category" for name, _ in labels - self.used)

    def allows_value(self, column: str, value: Value | None) -> bool:
        """Return whether this value of the column may be shown."""
        return value is None or self.allows({(column, self.model.column(column).code(value))})
