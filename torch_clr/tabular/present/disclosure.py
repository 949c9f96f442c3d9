"""Which labels may be shown. A label can name a person, so what is handed on has only those that the model uses."""

from dataclasses import dataclass

from torch_clr.rules.columns import Value
from torch_clr.rules.named import Disjunction
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Contrast
from torch_clr.tabular.model.named_labels import (
    Label,
    labels_of_condition,
    labels_of_equation,
    labels_of_predictor,
    used_labels,
)
from torch_clr.tabular.model.rules import Rule


@dataclass(frozen=True)
class Disclosure:
    """The labels that a model's conditions and equations use. No other label of a category may be shown."""

    model: Model
    used: frozenset[Label]

    @classmethod
    def of(cls, model: Model) -> "Disclosure":
        return cls(model, frozenset(used_labels(model)))

    def allows(self, column: str, value: Value | None) -> bool:
        """Return whether this value of the column may be shown."""
        return value is None or self._allows_all({(column, self.model.column(column).code(value))})

    def allows_condition(self, condition: Disjunction) -> bool:
        """Return whether every label that the condition names may be shown."""
        return self._allows_all(labels_of_condition(self.model, condition))

    def allows_equation(self, rule: Rule) -> bool:
        """Return whether every label that the rule's equation names may be shown."""
        return self._allows_all(labels_of_equation(self.model, rule))

    def allows_predictor(self, predictor: Predictor) -> bool:
        """Return whether every label that the predictor names may be shown."""
        return self._allows_all(labels_of_predictor(self.model, predictor))

    @property
    def contrasts(self) -> list[Contrast]:
        """The model's contrasts, without those of a label that may not be shown."""
        return [each for each in self.model.contrasts if self.allows(each.column, each.level)]

    def _allows_all(self, labels: set[Label]) -> bool:
        """Return whether all the labels may be shown. Numbers, dates and Booleans name no one, and always may."""
        return all(self.model.column(name).kind != "category" for name, _ in labels - self.used)
