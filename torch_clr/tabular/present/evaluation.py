"""The result of an estimator's `evaluate`."""

from dataclasses import dataclass, field
from typing import Any

from torch_clr.stored.pickles import public
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import HeldOut, NewRowFigures
from torch_clr.tabular.model.saved import json_values
from torch_clr.tabular.present.summary import evaluation_text, figures_dict


@public("torch_clr.tabular")
@dataclass(frozen=True, kw_only=True)
class Evaluation(NewRowFigures):
    """The figures of a model on new rows. Its `coefficients` are refitted there, with standard errors.

    Attributes
    ----------
    held_out : HeldOut
        The predictions.
    """

    held_out: HeldOut = field(repr=False, compare=False)
    model: Model = field(repr=False, compare=False)

    def summary(self) -> str:
        """Return the rules, their figures on these rows, the verdict and the coefficients, as plain text."""
        return evaluation_text(self.model, self)

    def to_dict(self) -> dict[str, Any]:
        """Return the figures, the verdict and the coefficients as values that `json.dumps` takes."""
        names = ("level", "intervals_held", "within", "share_within", "unusual")
        return figures_dict(self.model, self) | json_values({name: getattr(self, name) for name in names})
