"""Exact Shapley values of a list of rules, each a DNF with a linear model, with a global linear model last.

The model is a sum of games "this cube of coalitions, times a linear function", and each has a closed form. If every
column is present with probability u, a cube with p columns in and q out has the mean u^p (1 - u)^q (fixed + u free),
where `free` is what the other columns add to the linear function. A Shapley value is the derivative in one column's
probability, integrated over u, and so a sum of beta functions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_clr.explain.cubes import first_term_cubes
from torch_clr.explain.explanation import RuleExplanation, column_names
from torch_clr.model.prediction import first_rule
from torch_clr.support.checks import require_finite

_CHUNK_CELLS = 2**22


class RuleRows(NamedTuple):
    """Rows, as a list of R rules with t terms in all sees them.

    Attributes
    ----------
    satisfied : (n, t, d) bool
        Whether the column satisfies all of the term's literals on that column. True where the term has none.
    contributions : (n, R + 1, d)
        What the column adds to each rule's linear model, and last to the global one.
    """

    satisfied: Tensor
    contributions: Tensor


def rule_list_shapley(
    rows: RuleRows,
    background: RuleRows,
    term_rules: Sequence[int],
    intercepts: Tensor,
    names: Sequence[str] | None = None,
) -> RuleExplanation[Tensor]:
    """Explain `rows`, by the mean over the baselines in `background`. The first rule that holds predicts.

    Parameters
    ----------
    term_rules : t integers
        The rule, from 0 to R - 1, to which each term belongs.
    intercepts : (R + 1,)
    """
    if len(background.satisfied) == 0:
        raise ValueError("the background must have at least one row")
    require_finite("the rows' contributions", rows.contributions)
    require_finite("the background's contributions", background.contributions)
    order = sorted(range(len(term_rules)), key=term_rules.__getitem__)
    models = [*sorted(term_rules), len(intercepts) - 1]
    gates = (~(rows.satisfied.all(0).all(0) & background.satisfied.all(0).all(0))).nonzero()[:, 0]
    # Measured from one baseline, a column that never changes gets exactly zero, and large offsets cost no digits.
    origin = background.contributions[0].double()
    offsets = intercepts.double() + origin.sum(-1)

    def reduced(satisfied: Tensor, contributions: Tensor) -> RuleRows:
        return RuleRows(satisfied[..., gates][:, order], contributions.double() - origin)

    baselines, weights = _merge_alike(reduced(*background))
    per_row = len(weights) * max(len(order) * len(gates), len(intercepts)) + origin.numel()
    step = max(1, _CHUNK_CELLS // per_row)
    chunks = []
    for piece in zip(rows.satisfied.split(step), rows.contributions.split(step), strict=True):
        chunk = reduced(*piece)
        chunks.append(
            (*_two_parts(chunk, baselines, weights, gates, models, offsets), _predict(chunk, models, offsets))
        )
    dtype = rows.contributions.dtype
    condition, coefficients, prediction = (torch.cat(parts).to(dtype) for parts in zip(*chunks, strict=True))
    return RuleExplanation(
        values=condition + coefficients,
        standard_errors=torch.zeros_like(condition),
        base_value=(weights @ _predict(baselines, models, offsets)).to(dtype).repeat(len(prediction)),
        prediction=prediction,
        calls=0,
        names=column_names(names, origin.shape[-1]),
        through_condition=condition,
        through_coefficients=coefficients,
    )


def _merge_alike(background: RuleRows) -> tuple[RuleRows, Tensor]:
    """Baselines that satisfy the same literals act as their mean does, with their share as its weight."""
    satisfied, contributions = background
    # The constant column is there because `unique` refuses rows of no width.
    patterns = torch.cat([satisfied.flatten(1), satisfied.new_ones(len(satisfied), 1)], 1)
    patterns, group, counts = patterns.unique(dim=0, return_inverse=True, return_counts=True)
    sums = contributions.new_zeros(len(counts), *contributions.shape[1:]).index_add(0, group, contributions)
    merged = RuleRows(patterns[:, :-1].reshape(len(counts), *satisfied.shape[1:]), sums / counts[:, None, None])
    return merged, counts.double() / len(satisfied)


def _predict(rows: RuleRows, models: list[int], offsets: Tensor) -> Tensor:
    model = torch.tensor(models, device=offsets.device)[first_rule(rows.satisfied.all(-1).mT)]
    return (offsets + rows.contributions.sum(-1)).gather(1, model[:, None])[:, 0]


def _two_parts(
    rows: RuleRows, baselines: RuleRows, weights: Tensor, gates: Tensor, models: list[int], offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """The (n, d) values through the condition and through the coefficients. `gates` are the columns that terms read."""
    (n, n_models, d), m = rows.contributions.shape, len(weights)
    if n == 0:
        return offsets.new_zeros(0, d), offsets.new_zeros(0, d)
    own, other = rows.satisfied.transpose(0, 1)[:, :, None], baselines.satisfied.transpose(0, 1)[:, None]
    needs = (own.to(torch.int8) - other.to(torch.int8)).flatten(1, 2)
    possible = (own | other).all(-1).flatten(1, 2)
    row_gates, baseline_gates = rows.contributions[..., gates], baselines.contributions[..., gates]
    row_totals, baseline_totals = rows.contributions.sum(-1), baselines.contributions.sum(-1)

    gate_parts = offsets.new_zeros(n, 2, len(gates))
    shares = offsets.new_zeros(n_models, n * m)
    for term, cubes in first_term_cubes(needs, possible):
        model, row, baseline = models[term], cubes.pair // m, cubes.pair % m
        parts, share = _cube_values(
            cubes.sides,
            weight=cubes.sign * weights[baseline],
            start=offsets[model] + baseline_totals[baseline, model],
            change=row_totals[row, model] - baseline_totals[baseline, model],
            steps=row_gates[row, model] - baseline_gates[baseline, model],
        )
        gate_parts.index_add_(0, row, parts)
        shares[model].index_add_(0, cubes.pair, share)

    # A column outside the conditions earns its step in each model, times the share of orders in which that one applies.
    shares = shares.view(n_models, n, m)
    outside = torch.einsum("rn,nrd->nd", shares.sum(-1), rows.contributions)
    outside = outside - torch.einsum("rnm,mrd->nd", shares, baselines.contributions)
    condition = torch.zeros_like(outside).index_copy(1, gates, gate_parts[:, 0])
    return condition, outside.index_copy(1, gates, gate_parts[:, 1])


def _cube_values(sides: Tensor, weight: Tensor, start: Tensor, change: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Both parts of the values of L cubes, (L, 2, c), and the share of its step that a free column earns, (L,).

    The linear function is `start` at the baseline and `start + change` at the row. `steps` are the c columns' parts of
    that change. A column that switches the model takes half of its own step on each side of the switch.
    """
    present, absent = (sides > 0).double(), (sides < 0).double()
    p, q = present.sum(-1), absent.sum(-1)
    share = weight * (torch.lgamma(p + 1) + torch.lgamma(q + 1) - torch.lgamma(p + q + 2)).exp()
    entering, leaving = share * (p + q + 1) / p.clamp(min=1), share * (p + q + 1) / q.clamp(min=1)
    taken = (steps * present).sum(-1)
    fixed, free = start + taken, change - taken - (steps * absent).sum(-1)
    gain = entering * fixed + share * free
    loss = leaving * fixed + share * free * (p + 1) / q.clamp(min=1)
    halves = steps * (present * entering[:, None] + absent * leaving[:, None]) / 2
    condition = present * gain[:, None] - absent * loss[:, None] - halves
    coefficients = halves + steps * (sides == 0) * share[:, None]
    return torch.stack([condition, coefficients], 1), share
