"""Exact Shapley values of a `RuleModel`, on the scale of its link."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_clr.explain.explanation import RuleExplanation
from torch_clr.explain.rule_lists import RuleRows, rule_list_shapley
from torch_clr.logic.packed import columns_read, covered_rows
from torch_clr.model.rule_model import RuleModel


def rule_model_shapley(
    model: RuleModel,
    rows: tuple[Tensor, Tensor],
    background: tuple[Tensor, Tensor],
    players: tuple[Sequence[int], Sequence[int]],
    names: Sequence[str],
    weights: Tensor | None = None,
) -> RuleExplanation[Tensor]:
    """Explain `rows` against `background`, each a pair `(x, y)`.

    `players` gives the player, among the `names`, of each column of `x` and of `y`. Further columns of `y` belong to
    no player, and must be ones. `weights` stand in for the model's own, so that gradients can reach them.
    """
    weights = model.weights if weights is None else weights
    conditions, (of_x, of_y) = model.conditions, players
    terms = [term for condition in conditions for term in condition.terms]

    def rule_rows(x: Tensor, y: Tensor) -> RuleRows:
        satisfied = x.new_ones(len(x), len(terms), len(names), dtype=torch.bool)
        for place, term in enumerate(terms):
            for literal, column in zip(term, columns_read([term]), strict=True):
                satisfied[:, place, of_x[column]] &= covered_rows([[literal]], x)
        read = y[:, None] if model.limits is None else y[:, None].clamp(*model.limits.unbind(-1))
        parts = (read * weights)[..., : len(of_y)]
        owners = torch.tensor(of_y, dtype=torch.int64, device=y.device)
        return RuleRows(satisfied, parts.new_zeros(*parts.shape[:2], len(names)).index_add(-1, owners, parts))

    term_rules = [place for place, condition in enumerate(conditions) for _ in condition.terms]
    intercepts = weights[:, len(of_y) :].sum(-1)
    return rule_list_shapley(rule_rows(*rows), rule_rows(*background), term_rules, intercepts, names)
