"""A fitted model as a PyTorch module."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn

from torch_clr.logic.condition import Condition
from torch_clr.model.gated_linear import GatedLinear
from torch_clr.tabular.coding.coding import Coding, columns_of
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.rules import Rule, coded_terms


class ServedRules(nn.Module):
    """The first of the `rules` that holds predicts a row. `torch.compile` and `torch.export` accept it.

    Attributes
    ----------
    coding : Coding
        `coding.tensors(frame)` gives the module's two inputs.
    rules : ModuleList of GatedLinear
        Each has its `condition`, and `weights` that can be trained further.
    global_weights : (d,) Parameter
    """

    def __init__(self, model: Model, conditional: Collection[str], global_outside: bool) -> None:
        super().__init__()
        gates = tuple(column for column in model.columns if column.name in conditional) or model.columns[:1]
        if not gates:
            raise ValueError("the model reads no column, so a module would have no input")
        columns, over_gates = columns_of(gates), Schema(model.names, model.named, gates, ())
        self.coding = Coding(Schema(model.names, model.named, model.columns, model.predictors), columns)
        self.rules = nn.ModuleList(
            GatedLinear(Condition(coded_terms(rule.condition, over_gates), columns), _weights(rule))
            for rule in model.rules
        )
        self.global_weights = nn.Parameter(_weights(model.global_fit))
        self.scale, self.global_outside = model.scale, global_outside

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """(..., N, C) and (..., N, d) to what the estimator's `predict` and `covers` give, each (..., N)."""
        prediction = y @ self.global_weights
        covered = torch.zeros_like(prediction, dtype=torch.bool)
        for rule in self.rules:
            own, holds = rule(x, y)
            prediction, covered = own.where(holds & ~covered, prediction), covered | holds
        prediction = prediction.exp() if self.scale == "log" else prediction
        return (prediction if self.global_outside else prediction.where(covered, torch.nan)), covered

    def extra_repr(self) -> str:
        return f"scale={self.scale!r}"


def _weights(rule: Rule) -> Tensor:
    return torch.from_numpy(np.array([*rule.coef, rule.intercept]))
