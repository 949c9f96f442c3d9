"""A fitted model as a PyTorch module that returns the prediction and the covered rows."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_clr.rules.condition import Condition
from torch_clr.rules.prediction import ExposedModule, capped, equation_values, first_rule
from torch_clr.rules.rule_model import GatedLinear, RuleModel
from torch_clr.stored.pickles import stored_part
from torch_clr.tabular.coding.schema import Coding


@stored_part
class ServedRules(ExposedModule):
    """A `RuleModel`, laid out as a module for each rule. `torch.compile` and `torch.export` accept it.

    Attributes
    ----------
    coding : Coding
        `coding.tensors(frame)` gives the module's two inputs.
    rules : ModuleList of GatedLinear
        Each has its `condition`, and `weights` that can be trained further.
    global_weights : (d,) Parameter
    """

    limits: Tensor | None
    ceiling: Tensor | None

    def __init__(self, model: RuleModel, coding: Coding, global_outside: bool) -> None:
        super().__init__()
        self.rules = nn.ModuleList(map(GatedLinear, model.conditions, model.weights))
        self.global_weights = nn.Parameter(model.weights[-1].detach().clone())
        self.register_buffer("limits", model.limits)
        self.register_buffer("ceiling", model.ceiling)
        self.coding, self.family, self.global_outside = coding, model.family, global_outside
        self.needs_exposure = model.needs_exposure

    def forward(self, x: Tensor, y: Tensor, exposure: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the predictions and the mask of the covered rows, each (..., N), as `predict` and `covers` do.

        `x` is (..., N, C) and `y` is (..., N, d). Unless `global_outside` is set, an uncovered row's prediction is NaN.
        A model that was fitted with an exposure raises a `ValueError` without the `exposure` (..., N).
        """
        rules: Any = self.rules
        rule = first_rule(torch.stack([each.covers(x) for each in rules], -1).unsqueeze(-1))[..., 0]
        weights = [*(each.weights for each in rules), self.global_weights]
        limits = [None] * len(weights) if self.limits is None else self.limits.unbind()
        # A matrix product for each rule, unlike the sum in `RuleModel`, keeps the last bit of a stored module.
        values = torch.stack([equation_values(y, *each) for each in zip(weights, limits, strict=True)], -1)
        linear = capped(values.take_along_dim(rule[..., None], -1)[..., 0], self.ceiling)
        prediction = self.family.inverse(self._with_exposure(linear, exposure))
        covered = rule < len(rules)
        return (prediction if self.global_outside else prediction.where(covered, torch.nan)), covered

    def extra_repr(self) -> str:
        return f"family={self.family.name!r}"

    def _stored_arguments(self) -> dict[str, Any]:
        """Return the arguments of a blank module of this shape, which the `state_dict` fills."""
        conditions = [Condition([[]], self.coding.columns)] * len(self.rules)
        weights = torch.zeros_like(self.global_weights).expand(len(self.rules) + 1, -1)
        settings: dict[str, Any] = {"ceiling": self.ceiling, "needs_exposure": self.needs_exposure}
        return {"model": RuleModel(conditions, weights, self.family, self.limits, **settings)}
