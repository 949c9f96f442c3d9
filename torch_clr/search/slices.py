"""`find_slice` on tensors: a readable condition whose rows have the highest or lowest mean of given costs."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torch_clr.equations.protocol import effective_rows, shares_of
from torch_clr.rows.patterns import Rows
from torch_clr.rows.refitting import coverage_margin
from torch_clr.rows.reservoir import sampled_numbers
from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition
from torch_clr.rules.literals import PackedTerms
from torch_clr.rules.terms import ColumnTerms
from torch_clr.search.bins import Bins, ConditionBatch, Ranked
from torch_clr.search.cover import HARD, LOOSE, STIFF, CoverGoal, best_cover, cover, sharpened
from torch_clr.search.problems import (
    SHORTFALL,
    CoverProblems,
    batch_groups,
    ranking,
    relative_weights,
    require_columns,
    share_in_float64,
)
from torch_clr.stored.pickles import public
from torch_clr.support.checks import (
    LARGEST_VALUE,
    batch_of_rows,
    batch_shape,
    require,
    require_between,
    require_count,
    require_seed,
    require_share,
    require_tensor,
)
from torch_clr.support.status import Status, status_of, warn_of_flags
from torch_clr.support.tensors import floating, map_tensors, places_in_batch, take
from torch_clr.support.threads import threads_for
from torch_clr.support.transforming import no_derivatives, refuse_vmap, uncompiled

MOST_COLUMNS = 64
_MOST_ROWS, _LEAST_ROWS = 2**15, 3  # the most rows that are searched, and the fewest in a slice
_BINS, _STARTS = 32, 3
_TRIMMED = 0.01  # costs are winsorised at this share of the slice's rows, so that no one row decides the condition
# The cover minimises the log of a mean. For costs of 1 + score / _SCALE, that is nearly linear in the mean score.
_SCALE = 16.0
# In standard errors of the slice's mean: what a literal must gain, and what moving a threshold off the grid must.
_PENALTY, _LEAST_MOVE = 0.35, 0.1
_ALLOWANCE = 2.0  # standard errors by which the mean of a whole region may fall short of that of its best part
_ADVICE = {
    Status.COVERAGE_MISSED: "the slice was found on a sample, and covers less than mu of all rows: raise mu a little",
    Status.MU_RAISED: "mu was raised, since a slice needs at least three rows",
    Status.SCREENED: f"only the {MOST_COLUMNS} columns that tell most about the costs, each by itself, were searched",
}


@public("torch_clr")
@dataclass(frozen=True, eq=False)
class Slice:
    """The result of `find_slice`: for each problem of a batch, a condition and the mean cost of its rows.

    Attributes
    ----------
    mean, overall : (...)
        The weighted mean cost of the slice, and of all rows. Both are differentiable in the costs and the sample
        weights. The slice was chosen for its mean, so on new rows that will be nearer the overall one.
    coverage : (...)
        The slice's share of the rows' weight.
    status : (...) int64
        `Status` flags, 0 if all went well.
    """

    mean: Tensor
    overall: Tensor
    coverage: Tensor
    status: Tensor
    _terms: ColumnTerms = field(repr=False)
    _chosen: Tensor = field(repr=False)

    @property
    def condition(self) -> Condition:
        """The condition of one problem. On a batch it raises a `ValueError`, so index that first."""
        if self.status.ndim:
            raise ValueError(f"this is a batch of shape {tuple(self.status.shape)}: use found[i].condition")
        return self._terms.condition(self._chosen.tolist())

    def covers(self, x: Tensor) -> Tensor:
        """Return the (..., N) mask of the rows of `x` (..., N, C) that are in each problem's slice."""
        require_tensor("x", x)
        self._terms.check(x)
        return self._terms.union(x, self._chosen[..., None, :])[..., 0, :]

    def __getitem__(self, index: Any) -> "Slice":
        """Return one problem of a batch, or some."""
        place = places_in_batch(self.status, index, "use .condition")
        return map_tensors(lambda values: values.flatten(0, self.status.ndim - 1)[place], self)


@uncompiled
def find_slice(
    x: Tensor,
    costs: Tensor,
    mu: float | Tensor = 0.1,
    *,
    columns: Columns | None = None,
    worst: bool = True,
    sample_weight: Tensor | None = None,
    k: int = 3,
    max_terms: int = 4,
    seed: int = 0,
) -> Slice:
    """Find a readable condition, on at least a share `mu` of the rows, where the mean cost is highest or lowest.

    The search aims at the mean on new rows, so it passes over conditions that owe theirs to a few rows' noise. Leading
    dimensions broadcast.

    Parameters
    ----------
    x : (..., N, C)
        Boolean, or real with NaN in missing cells.
    costs : (..., N)
        Any finite number for each row, such as a model's loss. Adding a constant to them changes no condition.
    mu : float or (...)
        The share of the rows' weight to cover.
    columns : Columns, optional
        The names and categories of `x`. By default every column of a real `x` holds numbers.
    worst : bool
        False looks for the lowest mean.
    sample_weight : (..., N), optional
    k, max_terms : int
        The most literals in a term, and the most terms in the condition.
    seed : int
        With more than 32,768 rows, it draws the sample that is searched. The figures come from all rows.

    Returns
    -------
    Slice

    Raises
    ------
    ValueError
        If a tensor has the wrong shape or values, or a setting is out of its range.

    Examples
    --------
    >>> x = torch.arange(200.0)[:, None]
    >>> found = find_slice(x, (x[:, 0] > 175).double(), mu=0.1, columns=Columns(["age"]))
    >>> print(found.condition, found.mean.item(), found.coverage.item())
    age > 175 1.0 0.12
    """
    batch = _checked_batch(x, costs, sample_weight, mu)
    if columns is None:
        columns = Columns.boolean(x.shape[-1]) if x.dtype == torch.bool else Columns(x.shape[-1])
    require_columns(columns)
    columns.check(x)
    if worst not in (True, False):
        raise ValueError(f"worst must be True or False, got {worst!r}")
    require_count("k", k)
    require_count("max_terms", max_terms)
    require_seed("seed", seed)
    wide = costs.double()
    weight = wide.new_ones(x.shape[-2]) if sample_weight is None else sample_weight.double()

    sample = Rows(x.detach(), weight.detach(), wide.detach()[..., None] * (1 if worst else -1))
    if is_sample := x.shape[-2] > _MOST_ROWS:
        some = torch.from_numpy(sampled_numbers(x.shape[-2], _MOST_ROWS, int(seed))).to(x.device)
        sample = Rows(sample.x[..., some, :], sample.mass[..., some], sample.moments[..., some, :])
    total = sample.mass.sum(-1)
    require(total > 0, "sample_weight.sum(-1)", total, "positive on the rows searched", total.ndim)
    asked = share_in_float64(mu).detach().to(x.device).expand(batch)
    mu = asked.maximum(_LEAST_ROWS / (sample.mass > 0).sum(-1).double()).clamp(max=1)
    aim = (mu + coverage_margin(sample, mu)).clamp(max=1) if is_sample else mu
    terms, chosen = _searched_in_groups(sample, aim, columns, k, max_terms)

    inside, everywhere = torch.broadcast_tensors(weight * terms.union(x, chosen[..., None, :])[..., 0, :], weight)
    mean, overall = ((each * wide).sum(-1) / each.sum(-1) for each in (inside, everywhere))
    coverage = inside.sum(-1) / everywhere.sum(-1)
    flags: dict[Status, Tensor | bool] = {
        Status.COVERAGE_MISSED: coverage < mu * (1 - 2 * SHORTFALL),
        Status.MU_RAISED: mu > asked,
        Status.SCREENED: len(columns) > MOST_COLUMNS,
    }
    warn_of_flags(status := status_of(flags, chosen[..., 0]), _ADVICE)
    dtype = floating(costs.dtype)
    return Slice(mean.to(dtype), overall.to(dtype), coverage.to(dtype), status, terms, chosen)


def _checked_batch(x: Tensor, costs: Tensor, sample_weight: Tensor | None, mu: float | Tensor) -> tuple[int, ...]:
    """Check the tensors that `find_slice` was given, and return the shape of their batch."""
    batch = batch_of_rows({"x": x}, {"costs": costs, "sample_weight": sample_weight})
    require_count("the number of rows", x.shape[-2])
    refuse_vmap("the search", x, costs, sample_weight, mu)
    require_share("mu", mu)
    require_between("costs", costs, -LARGEST_VALUE, LARGEST_VALUE, costs.ndim - 1)
    if sample_weight is not None:
        require_between("sample_weight", sample_weight, 0, LARGEST_VALUE, sample_weight.ndim - 1)
    require(~x.isinf(), "x", x, "finite, or NaN for a missing cell", x.ndim - 2)
    return batch_shape(data=batch, mu=mu.shape if isinstance(mu, Tensor) else ())


def _searched_in_groups(rows: Rows, mu: Tensor, columns: Columns, k: int, max_terms: int) -> tuple[ColumnTerms, Tensor]:
    """Find the condition with the highest mean cost in each problem of a batch, which has the shape of `mu`.

    `rows.moments` has the costs. Return the terms and their indices as `_searched` does, which gets a few problems at a
    time.
    """
    rows, count = replace(rows, mass=rows.mass.expand(*mu.shape, -1)), rows.mass.shape[-1]
    numbers = count * (100 + min(len(columns), MOST_COLUMNS) + len(columns) // 8)
    with threads_for(mu.numel() * count * (len(columns) + 1)), no_derivatives():
        parts = [_searched(*group, columns, k, max_terms) for group in batch_groups(rows, numbers, mu)]
    # Joined outside `no_derivatives`, the results are ordinary tensors.
    found = PackedTerms.joined([terms for terms, _ in parts], 0), torch.cat([chosen for _, chosen in parts])
    terms, chosen = map_tensors(lambda each: each.reshape(mu.shape + each.shape[1:]), found)
    return ColumnTerms(terms, columns), chosen


def _searched(sample: Rows, mu: Tensor, columns: Columns, k: int, max_terms: int) -> tuple[PackedTerms, Tensor]:
    """Find the condition with the highest mean cost in each of B problems. `sample.moments` has the costs.

    Returns the (B, T) terms, and the (B, T) indices of those that are in the condition, by falling mean cost and padded
    with -1.
    """
    x, weight = sample.x.double(), relative_weights(sample.mass)
    rows, scores = effective_rows(shares_of(weight))[..., 0], standardised(sample.moments[..., 0], weight, mu)
    source = torch.arange(len(columns), device=x.device).expand(len(x), -1)
    if len(columns) > MOST_COLUMNS:
        each = (Ranked.among(x, weight, columns, some) for some in source.split(MOST_COLUMNS, 1))
        contrasts = [_contrasts(Bins.of(ranked, ranked.cuts(_BINS)), weight, scores).amax(-1) for ranked in each]
        source = ranking(-torch.cat(contrasts, 1))[:, :MOST_COLUMNS].sort(-1).values
    ranked = Ranked.among(x, weight, columns, source)
    problems = CoverProblems(ranked, Bins.of(ranked, ranked.cuts(_BINS)), weight, mu, rows)
    goal = least_mean_goal(-scores[:, None])
    found = best_cover(replace(goal, phases=(LOOSE, STIFF, HARD)), problems, _starts(problems, scores, k, max_terms))
    found = whole_region(problems, goal.costs, found)

    terms = found.packed(ranked, source, columns.mask(columns.dates, weight.device)[source])
    order = ranking(-problems.mean(scores[:, None], found.term_rows(ranked)[:, 0]).nan_to_num(-_SCALE))
    return terms, order.where(found.active[:, 0].gather(1, order), -1)


def _starts(problems: CoverProblems, scores: Tensor, k: int, max_terms: int) -> ConditionBatch:
    """Return the conditions that the covers start from: the best literal of each of the few best columns.

    The best literal is the one whose rows have the highest mean of the (B, N) `scores`, by a z statistic.
    """
    contrast, literal = _contrasts(problems.bins, problems.weight, scores).max(-1)
    column = ranking(-contrast)[:, :_STARTS]
    problem = torch.arange(len(column), device=column.device)[:, None]
    literal = literal.gather(1, column)
    code = problems.bins.code[problem, column, literal][:, :, None]
    return ConditionBatch.of_terms(code, (literal > 0)[..., None], problems.ranked, k, max_terms)


def least_mean_goal(scores: Tensor) -> CoverGoal:
    """Return the `CoverGoal` that seeks the rows with the lowest mean of the standardised (B, S, N) `scores`.

    The scores have a mean of 0 and a variance of 1. They become positive costs near 1, whose log mean is nearly linear
    in the mean score.
    """
    return CoverGoal(1 + scores.clamp(-_SCALE / 2, _SCALE / 2) / _SCALE, _PENALTY, spread=1 / _SCALE)


def whole_region(problems: CoverProblems, costs: Tensor, found: ConditionBatch) -> ConditionBatch:
    """Return the (B, 1) conditions `found` with their thresholds refined, and widened where that costs little.

    Where a region of equally low costs is larger than μ, the best condition is a part of it that was chosen for its
    noise. So the condition on the whole region is returned instead, if its mean cost is about as low. The `costs` (B,
    1, N) are those of `least_mean_goal`.
    """
    ranked, going = problems.ranked, torch.ones_like(found.active[..., 0])
    inside = found.rows(ranked)
    mean = problems.mean(costs, inside)
    variance = problems.mean((costs - mean[..., None]).square(), inside)[:, 0]
    # With these rows, `unit` is the standard error of the slice's own mean.
    own = replace(problems, rows=problems.rows / variance.clamp(min=1e-6))
    found = sharpened(CoverGoal(costs, _PENALTY, least_gain=_LEAST_MOVE), own, found, going)

    inside = found.rows(ranked)
    mean = problems.mean(costs, inside)
    midway = (mean + problems.mean(costs, ~inside).nan_to_num(1)) / 2
    problems = replace(own, rows=own.rows.minimum(problems.rows * _SCALE**2))
    # The coverage is only a penalty here, since an edge off the grid may reach it once it is sharpened.
    goal = CoverGoal(costs - midway[..., None], 1.0, [STIFF / _SCALE], total=True)
    whole = sharpened(goal, problems, cover(goal, problems, found, going)[0], going)
    covered = whole.rows(ranked)
    mass, saved = problems.mass(covered), found.used.sum((2, 3)) - whole.used.sum((2, 3))
    allowance = own.unit[:, None] * (_ALLOWANCE * (problems.mass(covered & ~inside) / mass).sqrt() + _PENALTY * saved)
    reaches = mass >= problems.needed[:, None] * (1 - SHORTFALL)
    is_as_good = reaches & (problems.mean(costs, covered) - mean <= allowance)
    return take(ConditionBatch.joined(found, whole), is_as_good.long())


def standardised(costs: Tensor, weight: Tensor, mu: Tensor) -> Tensor:
    """Return the (B, N) costs, winsorised and then standardised to a weighted mean of 0 and a variance of 1.

    The share that is winsorised in each tail is 1% of `mu` (B,). Costs that are all equal give zeros.
    """
    share, trimmed = weight / weight.sum(-1, keepdim=True), _TRIMMED * mu
    ordered, order = costs.sort(-1)
    levels = torch.stack([trimmed, 1 - trimmed], -1) * (1 - 1e-9)
    low, high = ordered.gather(1, torch.searchsorted(share.gather(1, order).cumsum(-1), levels))[..., None].unbind(1)
    offsets = (costs.clamp(low, high).where(low < high, costs) - low).where(weight > 0, 0)
    offsets = offsets / offsets.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(offsets.dtype).tiny)
    offsets = offsets - (offsets * share).sum(-1, keepdim=True)
    spread = (offsets.square() * share).sum(-1, keepdim=True).sqrt()
    return offsets / spread.where(spread > 0, 1)


def _contrasts(bins: Bins, weight: Tensor, scores: Tensor) -> Tensor:
    """Return (B, C, L) z statistics: how far the mean score of each literal's rows is above that of the other rows."""
    total, mass = bins.sums(torch.stack([scores * weight, weight], -1).float()).unbind(2)
    share, both = mass / mass[..., :1], mass * (mass[..., :1] - mass) / mass[..., :1]
    return ((total - share * total[..., :1]) * both.rsqrt()).where(both > 1e-3, 0)
