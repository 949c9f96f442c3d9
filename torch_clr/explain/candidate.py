"""Exact Shapley values of one candidate of the pipeline."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torch_clr.explain.explanation import RuleExplanation, column_names
from torch_clr.explain.rule_lists import rule_model_shapley
from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition
from torch_clr.rules.rule_model import RuleModel
from torch_clr.support.checks import require_tensor

if TYPE_CHECKING:
    from torch_clr.paper.results import Candidate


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
        The coefficients for the rows outside the condition. By default the model is zero there.
    names : sequence of str, optional
        The n + d names. By default the columns' own, or x0, x1, ..., and then y0, y1, ...

    Returns
    -------
    RuleExplanation
        On the scale of the family's link.

    Raises
    ------
    ValueError
        If the shapes disagree, or a value is not finite.

    Notes
    -----
    The time is linear in the columns outside the condition. At worst it is exponential in the condition's terms or in
    its columns, whichever are fewer. If putting in a cell switches the equation, the column's own step counts half in
    each of the value's two parts.
    """
    weights = candidate.weights
    if otherwise is not None and otherwise.shape != weights.shape:
        raise ValueError(f"otherwise must have the shape {tuple(weights.shape)}, got {tuple(otherwise.shape)}")
    models = torch.stack([weights, torch.zeros_like(weights) if otherwise is None else otherwise])
    for prefix, own_x, own_y in (("", x, y), ("baseline_", baseline_x, baseline_y)):
        _check_rows(prefix, candidate.condition, len(weights), own_x, own_y)
    if baseline_x.shape[1] != x.shape[1]:
        raise ValueError(f"baseline_x must have the {x.shape[1]} attributes of x, got {baseline_x.shape[1]}")
    n, d, limits = x.shape[1], len(weights), candidate.limits
    if limits is not None:
        limits = torch.stack([limits, limits.new_tensor([-torch.inf, torch.inf]).expand_as(limits)])
    own = [*(candidate.condition.columns or Columns(n)).names, *(f"y{place}" for place in range(d))]
    model, players = RuleModel([candidate.condition], models, limits=limits), (range(n), range(n, n + d))
    names = column_names(own if names is None else names, n + d)
    return rule_model_shapley(model, (x, y), (baseline_x, baseline_y), players, names, models)


def _check_rows(prefix: str, condition: Condition, d: int, x: Tensor, y: Tensor) -> None:
    require_tensor(f"{prefix}x", x)
    require_tensor(f"{prefix}y", y)
    if x.ndim != 2 or y.shape != (len(x), d):
        found = f"{tuple(x.shape)} and {tuple(y.shape)}"
        raise ValueError(f"{prefix}x and {prefix}y must have the shapes (rows, n) and (rows, {d}), got {found}")
    if condition.columns is not None:
        condition.columns.check(x)
    condition(x[:0])
