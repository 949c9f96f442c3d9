"""Which labels may be shown. A label can name a person, so what is handed on has only those that the model uses."""

from torch_clr.rules.columns import Value
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.named_labels import Label, used_labels


class Disclosure:
    """The labels that a model's conditions and equations use. No other label of a category may be shown."""

    def __init__(self, model: Model) -> None:
        self.model, self.used = model, used_labels(model)
        self.contrasts = [each for each in model.contrasts if self.allows_value(each.column, each.level)]

    def allows(self, labels: set[Label]) -> bool:
        """Return whether all the labels may be shown. Numbers, dates and Booleans name no one, and always may."""
        return all(self.model.column(name).kind != "category" for name, _ in labels - self.used)

    def allows_value(self, column: str, value: Value | None) -> bool:
        """Return whether this value of the column may be shown."""
        return value is None or self.allows({(column, self.model.column(column).code(value))})
