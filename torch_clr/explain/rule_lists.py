"""Exact Shapley values of a `RuleModel`, on the scale of its link.

A coalition takes some columns from a row and the rest from a baseline. A *cube* is the set of coalitions that contain
certain columns and lack certain others. For one row and one baseline a term is a cube, or never holds: it needs the
columns on which only the row satisfies it, and must lack those on which only the baseline does. "This term is the first
to hold" is then a signed sum of cubes.

So the model is a sum of games "this cube, times a linear function", and each has a closed form. If every column is
present with probability u, a cube with p columns in and q out has the mean u^p (1 - u)^q (fixed + u free), where `free`
is what the other columns add to the linear function. A Shapley value is the derivative in one column's probability,
integrated over u, and so a sum of beta functions.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_clr.explain.explanation import RuleExplanation, column_names
from torch_clr.rules.literals import columns_read, covered_rows
from torch_clr.rules.prediction import first_rule
from torch_clr.rules.rule_model import RuleModel
from torch_clr.support.checks import require_finite

MAX_CUBES = 2**20
# Cubes and rows are worked on in chunks of about this many tensor elements.
_CUBE_CHUNK_CELLS = 2**20
_ROW_CHUNK_CELLS = 2**22


class Cubes(NamedTuple):
    """L cubes. A cube is the set of all coalitions that contain certain of the c columns and lack certain others.

    Each cube is added to a sum or subtracted from it, by its `sign`.
    """

    pair: Tensor  # (L,) the pair of a row and a baseline to which each cube belongs
    sides: Tensor  # (L, c) int8: 1 for a column in the coalition, -1 for one out of it, 0 for a free one
    sign: Tensor  # (L,) int8

    def take(self, index: Tensor | slice) -> "Cubes":
        return Cubes(self.pair[index], self.sides[index], self.sign[index])


def first_term_cubes(needs: Tensor, possible: Tensor) -> Iterator[tuple[int, Cubes]]:
    """Yield a term's index with the `Cubes` of coalitions on which that term is the first to hold, in bounded chunks.

    For each pair of a row and a baseline, `needs` (t, pairs, c) has 1 for a column that a term needs in the coalition,
    -1 for one that it needs left out, and otherwise 0. `possible` (t, pairs) says whether the term holds on any
    coalition. The index t, one past the last term, stands for no term. More than `MAX_CUBES` cubes for one pair raise a
    ValueError.
    """
    terms, pairs, columns = needs.shape
    # Disjoint cubes number at most 2^c. Inclusion-exclusion at most doubles them with each term.
    remove = _subtract if terms < columns else _carve
    everything = Cubes(torch.arange(pairs, device=needs.device), needs.new_zeros(pairs, columns), needs.new_ones(pairs))
    made = everything.pair.new_zeros(terms + 1, pairs)
    stack = [(0, everything)]
    while stack:
        term, cubes = stack.pop()
        count = len(cubes.pair)
        if count > 1 and count * columns > _CUBE_CHUNK_CELLS:
            stack += [(term, cubes.take(slice(count // 2))), (term, cubes.take(slice(count // 2, None)))]
            continue
        made[term] += torch.bincount(cubes.pair, minlength=pairs)
        if made[term].max() > MAX_CUBES:
            raise ValueError(
                f"the conditions have {terms} terms over {columns} columns, and split one row into more than "
                f"{MAX_CUBES:,} cases, the limit for exact values; estimate them with explain.shapley instead"
            )
        if term == terms:
            yield term, cubes
            continue
        need = needs[term, cubes.pair]
        meets = possible[term, cubes.pair] & ~(need * cubes.sides < 0).any(-1)
        met = cubes.take(meets)
        extra = need[meets] * (met.sides == 0)
        yield term, met._replace(sides=met.sides + extra)
        stack.append((term + 1, _join(cubes.take(~meets), remove(met, extra))))


def _carve(cubes: Cubes, extra: Tensor) -> Cubes:
    """Return disjoint cubes that make up `cubes` without the coalitions that also meet all the demands in `extra`.

    `extra` (L, c) has 1 for a column that must be in the coalition, -1 for one that must be out, and otherwise 0. Its
    row i applies to cube i, and must be 0 in the columns that the cube already fixes. There is one new cube for each
    demand, in which that demand is the first to fail.
    """
    parent, failing = extra.nonzero(as_tuple=True)
    order = torch.arange(extra.shape[-1], device=extra.device)
    kept = (order < failing[:, None]).to(torch.int8) - (order == failing[:, None]).to(torch.int8)
    children = cubes.take(parent)
    return children._replace(sides=children.sides + kept * extra[parent])


def _subtract(cubes: Cubes, extra: Tensor) -> Cubes:
    """Return the same coalitions as `_carve`, in fewer cubes.

    Where `extra` fixes more than two columns, they are two signed cubes: the whole, minus the part that meets `extra`.
    """
    long = extra.count_nonzero(-1) > 2
    whole = cubes.take(long)
    part = Cubes(whole.pair, whole.sides + extra[long], -whole.sign)
    return _join(whole, part, _carve(cubes.take(~long), extra[~long]))


def _join(*groups: Cubes) -> Cubes:
    return Cubes(*(torch.cat(parts) for parts in zip(*groups, strict=True)))


class RuleRows(NamedTuple):
    """What each of d columns contributes, on n rows, to the terms and equations of R rules with t terms in all.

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
    """Return the exact Shapley values of `rows`, averaged over `background`. The first rule that holds predicts.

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
    step = max(1, _ROW_CHUNK_CELLS // per_row)
    chunks = (reduced(*each) for each in zip(rows.satisfied.split(step), rows.contributions.split(step), strict=True))
    found = [
        (*_two_parts(each, baselines, weights, gates, models, offsets), _predict(each, models, offsets))
        for each in chunks
    ]
    dtype = rows.contributions.dtype
    condition, coefficients, prediction = (torch.cat(parts).to(dtype) for parts in zip(*found, strict=True))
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
    """Replace the baselines that satisfy the same literals by their mean. Return the means and their shares."""
    satisfied, contributions = background
    # The constant column is there because `unique` refuses rows of no width.
    patterns = torch.cat([satisfied.flatten(1), satisfied.new_ones(len(satisfied), 1)], 1)
    patterns, group, counts = patterns.unique(dim=0, return_inverse=True, return_counts=True)
    sums = contributions.new_zeros(len(counts), *contributions.shape[1:]).index_add(0, group, contributions)
    merged = RuleRows(patterns[:, :-1].reshape(len(counts), *satisfied.shape[1:]), sums / counts[:, None, None])
    return merged, counts.double() / len(satisfied)


def _predict(rows: RuleRows, models: list[int], offsets: Tensor) -> Tensor:
    """Return the (n,) predictions of `rows`, each by the equation of the first term that holds.

    `models` gives the index of each term's equation, and last that of the global fit. `offsets` are their intercepts.
    """
    model = torch.tensor(models, device=offsets.device)[first_rule(rows.satisfied.all(-1).mT)]
    return (offsets + rows.contributions.sum(-1)).gather(1, model[:, None])[:, 0]


def _two_parts(
    rows: RuleRows, baselines: RuleRows, weights: Tensor, gates: Tensor, models: list[int], offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (n, d) Shapley values that come through the conditions, and those through the coefficients.

    `weights` are the shares of the `baselines`, and `gates` the indices of the columns that the terms read. `models`
    gives the index of each term's equation, and last that of the global fit. `offsets` are the equations' intercepts.
    """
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
    """Return the Shapley values of L games, each a linear function on one cube of coalitions and zero elsewhere.

    `sides` (L, c) are the cubes, as in `Cubes`, and `weight` multiplies each game. The linear function is `start` at
    the baseline and `start + change` at the row, and `steps` (L, c) are the c columns' parts of that change. A column
    that switches the equation takes half of its own step on each side of the switch.

    Returns the (L, 2, c) values through the condition and through the coefficients, and the (L,) share of its own step
    that a column earns if the cube does not fix it.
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


def rule_model_shapley(
    model: RuleModel,
    rows: tuple[Tensor, Tensor],
    background: tuple[Tensor, Tensor],
    players: tuple[Sequence[int], Sequence[int]],
    names: Sequence[str],
    weights: Tensor | None = None,
) -> RuleExplanation[Tensor]:
    """Return the exact Shapley values of the `model` at `rows` against `background`, each a pair `(x, y)`.

    `players` is a pair of lists, for `x` and for `y`, of the index in `names` that each column is credited to. Further
    columns of `y` belong to no player, and must be ones. The coefficients `weights` replace the model's own, so that
    gradients can reach them.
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
