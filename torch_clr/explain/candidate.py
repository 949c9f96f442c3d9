"""Exact Shapley values of one candidate of the pipeline."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.explain.explanation import RuleExplanation
from torch_clr.explain.rule_lists import RuleRows, rule_list_shapley
from torch_clr.logic.columns import Columns
from torch_clr.logic.condition import Condition
from torch_clr.logic.splits import Split
from torch_clr.support.checks import require_tensor

if TYPE_CHECKING:
    from torch_clr.results import Candidate


def candidate_shapley(
    candidate: "Candidate",
    x: Tensor,
    y: Tensor,
    baseline_x: Tensor,
    baseline_y: Tensor,
    *,
    otherwise: Tensor | None = None,
    names: Sequence[str] | None = None,
) -> RuleExplanation[Tensor]:
    """Explain the model `y @ candidate.weights` where the condition holds, and `y @ otherwise` elsewhere.

    Parameters
    ----------
    x, y : (N, n), (N, d)
        The rows to explain, with `x` Boolean or real as in the search. The n + d players are its columns, then the
        predictors.
    baseline_x, baseline_y : (M, n), (M, d)
        The background set, which may be one row.
    otherwise : (d,), optional
        The weights outside the condition. By default the model is zero there.
    names : sequence of str, optional
        The n + d names. By default the columns' own, or x0, x1, ..., and then y0, y1, ...
    """
    weights = candidate.weights
    if otherwise is not None and otherwise.shape != weights.shape:
        raise ValueError(f"otherwise must have the shape {tuple(weights.shape)}, got {tuple(otherwise.shape)}")
    models = torch.stack([weights, torch.zeros_like(weights) if otherwise is None else otherwise])
    rows = _rule_rows("", candidate.condition, models, x, y)
    background = _rule_rows("baseline_", candidate.condition, models, baseline_x, baseline_y)
    if baseline_x.shape[1] != x.shape[1]:
        raise ValueError(f"baseline_x must have the {x.shape[1]} attributes of x, got {baseline_x.shape[1]}")
    if names is None:
        columns = candidate.condition.columns or Columns(x.shape[1])
        names = [*columns.names, *(f"y{i}" for i in range(y.shape[1]))]
    return rule_list_shapley(rows, background, [0] * len(candidate.condition.terms), models.new_zeros(2), names)


def _rule_rows(prefix: str, condition: Condition, models: Tensor, x: Tensor, y: Tensor) -> RuleRows:
    require_tensor(f"{prefix}x", x)
    require_tensor(f"{prefix}y", y)
    d = models.shape[1]
    if x.ndim != 2 or y.shape != (len(x), d):
        found = f"{tuple(x.shape)} and {tuple(y.shape)}"
        raise ValueError(f"{prefix}x and {prefix}y must have the shapes (rows, n) and (rows, {d}), got {found}")
    if condition.columns is not None:
        condition.columns.check(x)
    satisfied = x.new_ones(len(x), len(condition.terms), x.shape[1] + d, dtype=torch.bool)
    for place, term in enumerate(condition.terms):
        for literal in term:
            column = literal.column if isinstance(literal, Split) else literal[0]
            satisfied[:, place, column] &= Condition([[literal]])(x)
    return RuleRows(satisfied, pad(y[:, None] * models, (x.shape[1], 0)))
