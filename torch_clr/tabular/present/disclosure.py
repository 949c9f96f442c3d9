"""Which labels may be shown. A label can name a person, so what is handed on has only those that the model uses."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch_clr.logic.named import Disjunction
from torch_clr.logic.values import Value
from torch_clr.tabular.model.findings import Contrast
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.rules import Rule

# The name of a column, and one of its values.
Label = tuple[str, Value | None]


@dataclass(frozen=True)
class Disclosure:
    """The labels that a model's conditions and equations use. No other label of a category may be shown."""

    model: Model
    used: frozenset[Label]

    @classmethod
    def of(cls, model: Model) -> "Disclosure":
        rules = (*model.rules, model.fallback, model.global_fit)
        labels = ((*_condition_labels(rule.condition), *_equation_labels(model, rule)) for rule in rules)
        return cls(model, frozenset().union(*labels))

    def allows(self, column: str, value: Value | None) -> bool:
        """Whether this value of the column may be shown. Numbers, dates and Booleans are no labels."""
        return value is None or (column, value) in self.used or self.model.column(column).kind != "category"

    def allows_condition(self, condition: Disjunction) -> bool:
        return all(self.allows(*label) for label in _condition_labels(condition))

    def allows_equation(self, rule: Rule) -> bool:
        return all(self.allows(*label) for label in _equation_labels(self.model, rule))

    @property
    def contrasts(self) -> list[Contrast]:
        """The model's contrasts, without those of a label that may not be shown."""
        return [each for each in self.model.contrasts if self.allows(each.column, each.level)]


def _condition_labels(condition: Disjunction) -> Iterator[Label]:
    for term in condition.terms:
        for literal in term.literals:
            values = literal.value if isinstance(literal.value, tuple) else [literal.value]
            yield from ((literal.column, value) for value in values)


def _equation_labels(model: Model, rule: Rule) -> list[Label]:
    return [(each.column, each.level) for each, slope in zip(model.predictors, rule.coef, strict=True) if slope]
