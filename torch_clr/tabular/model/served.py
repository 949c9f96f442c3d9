"""The released view of a fitted model as a PyTorch module."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_clr.model.exposure import ExposedModule
from torch_clr.model.gated_linear import GatedLinear
from torch_clr.model.prediction import capped, equation_values, first_rule
from torch_clr.model.rule_model import RuleModel
from torch_clr.tabular.coding.coding import Coding
from torch_clr.tabular.model.stored import scale_of, upgraded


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

    @property
    def scale(self) -> str:
        return scale_of(self.family)

    def forward(self, x: Tensor, y: Tensor, exposure: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return what the estimator's `predict` and `covers` give, each (..., N), for (..., N, C) and (..., N, d).

        A model that was fitted with an exposure raises a `ValueError` without the `exposure` (..., N).
        """
        rules: Any = self.rules
        rule = first_rule(torch.stack([each.covers(x) for each in rules], -1).unsqueeze(-1))[..., 0]
        weights = [*(each.weights for each in rules), self.global_weights]
        limits = [None] * len(weights) if self.limits is None else self.limits.unbind()
        # A matrix product for each rule, unlike the sum in `RuleModel`, gives stored modules their last bit.
        values = torch.stack([equation_values(y, *each) for each in zip(weights, limits, strict=True)], -1)
        linear = capped(values.take_along_dim(rule[..., None], -1)[..., 0], self.ceiling)
        prediction = self.family.inverse(self._with_exposure(linear, exposure))
        covered = rule < len(rules)
        return (prediction if self.global_outside else prediction.where(covered, torch.nan)), covered

    def extra_repr(self) -> str:
        return f"family={self.family.name!r}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_buffers"] = {"limits": None, "ceiling": None, **state["_buffers"]}
        super().__setstate__(upgraded(state))
