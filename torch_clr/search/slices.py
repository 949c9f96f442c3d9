"""`find_slice` on tensors.

The cover of the search on real columns, for given costs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torch_clr.conditional_regression import ConditionalLinearRegression
from torch_clr.equations import Equation, LeastSquares
from torch_clr.paper.list_regression import RegressionList
from torch_clr.paper.results import Result
from torch_clr.rows.inputs import LARGEST_VALUE
from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition
from torch_clr.search.bins import Bins, Ranked
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.cover import local_search
from torch_clr.search.cover_goal import HARD, LOOSE, SHORTFALL, STIFF, CoverGoal
from torch_clr.search.edges import sharpened
from torch_clr.search.one_rule.column_search import ColumnSearch
from torch_clr.search.one_rule.engine import Found, Request
from torch_clr.search.problems import Problems, first_least, ranking
from torch_clr.stored.pickles import public
from torch_clr.support.checks import batch_shape, require, require_tensor
from torch_clr.support.notices import reported_by_caller
from torch_clr.support.records import take
from torch_clr.support.status import Status, warn_of_flags
from torch_clr.support.transforming import uncompiled

MOST_COLUMNS = 64
_BINS, _STARTS = 32, 3
_TRIMMED = 0.01  # costs are winsorised at this share of the slice's rows, so that no one row decides the condition
# The cover minimises the log of a mean. For costs of 1 - score / _SCALE, that is nearly linear in the mean score.
_SCALE = 16.0
# In standard errors of the slice's mean: what a literal must gain, and what moving a threshold off the grid must.
_PENALTY, _LEAST_MOVE = 0.35, 0.1
_ALLOWANCE = 2.0  # standard errors by which the mean of a whole region may fall short of that of its best part


@dataclass(frozen=True, eq=False)
class SliceCover:
    """Stands in for the search's engine. It looks for the rows with the highest mean of the request's `z`."""

    columns: Columns
    k: int
    max_terms: int
    list_regression: None = None

    def is_wide(self, rows: int, dim: int) -> bool:
        return len(self.columns) > MOST_COLUMNS

    def __call__(self, request: Request, advance: Callable[[], object]) -> Found:
        weight = request.weight * ((request.weight > 0).sum(-1, keepdim=True) / request.weight.sum(-1, keepdim=True))
        mu, rows = (request.mu + request.margin).clamp(max=1), weight.sum(-1).square() / weight.square().sum(-1)
        scores = _standardised(request.z, weight, _TRIMMED * mu)
        ranked, source = self._ranked(request.x.mT, weight, scores)
        problems = Problems(ranked, Bins.of(ranked, ranked.cuts(_BINS)), weight, mu, rows * _SCALE**2)
        costs = 1 - scores.clamp(-_SCALE / 2, _SCALE / 2)[:, None] / _SCALE
        goal = CoverGoal(costs, _PENALTY, [LOOSE / _SCALE, STIFF / _SCALE, HARD])
        starts = self._starts(problems, scores)
        found, values = local_search(problems, goal, starts, torch.ones_like(starts.active[..., 0]))
        found = _refined(replace(problems, rows=rows), costs, take(found, first_least(values)[:, None]))

        terms = found.packed(ranked, source, self.columns.mask(self.columns.dates, weight.device)[source])
        # The term with the highest mean is printed first.
        order = ranking(-problems.mean(scores[:, None], found.term_rows(ranked)[:, 0]).nan_to_num(-_SCALE))[:, None]
        none = request.y[:, :0]
        chosen = order.where(found.active.gather(2, order), -1)
        return Found(
            terms, chosen, found.active.any(-1), torch.zeros_like(request.y[:, :1]), RegressionList.left_out(none)
        )

    def _ranked(self, cells: Tensor, weight: Tensor, scores: Tensor) -> tuple[Ranked, Tensor]:
        """The (B, C, N) columns that are searched, and their places in `x`. Of too many, it keeps the best."""
        categorical = self.columns.mask(self.columns.labels, cells.device).expand(len(cells), -1)
        source = torch.arange(cells.shape[1], device=cells.device).expand(len(cells), -1)
        if cells.shape[1] > MOST_COLUMNS:
            blocks = zip(cells.split(MOST_COLUMNS, 1), categorical.split(MOST_COLUMNS, 1), strict=True)
            each = (Ranked.of(block, weight, kinds) for block, kinds in blocks)
            contrasts = [_contrasts(Bins.of(ranked, ranked.cuts(_BINS)), weight, scores).amax(-1) for ranked in each]
            source = ranking(-torch.cat(contrasts, 1))[:, :MOST_COLUMNS].sort(-1).values
            cells, categorical = cells.take_along_dim(source[..., None], 1), categorical.gather(1, source)
        return Ranked.of(cells, weight, categorical), source

    def _starts(self, problems: Problems, scores: Tensor) -> ConditionBatch:
        """The best literal of each of the best columns."""
        contrast, literal = _contrasts(problems.bins, problems.weight, scores).max(-1)
        column = ranking(-contrast)[:, :_STARTS]
        problem = torch.arange(len(column), device=column.device)[:, None]
        literal = literal.gather(1, column)
        code = problems.bins.code[problem, column, literal][:, :, None]
        return ConditionBatch.of_terms(code, (literal > 0)[..., None], problems.ranked, self.k, self.max_terms)


def _refined(problems: Problems, costs: Tensor, found: ConditionBatch) -> ConditionBatch:
    """The (B, 1) conditions with exact thresholds, or the whole regions that they lie in if those are about as good.

    Where a region of equal costs is larger than μ, the best condition is a part of it that was chosen for its noise.
    """
    ranked, going = problems.ranked, torch.ones_like(found.active[..., 0])
    inside = found.rows(ranked)
    mean = problems.mean(costs, inside)
    variance = problems.mean((costs - mean[..., None]).square(), inside)[:, 0]
    # With these rows, `unit` is the standard error of the slice's own mean.
    own = replace(problems, rows=problems.rows / variance.clamp(min=1e-6))
    found = sharpened(own, CoverGoal(costs, _PENALTY, least_gain=_LEAST_MOVE), found, going)

    inside = found.rows(ranked)
    mean = problems.mean(costs, inside)
    midway = (mean + problems.mean(costs, ~inside).nan_to_num(1)) / 2
    problems = replace(own, rows=own.rows.minimum(problems.rows * _SCALE**2))
    # The coverage is only a penalty here, since an edge off the grid may reach it once it is sharpened.
    goal = CoverGoal(costs - midway[..., None], 1.0, [STIFF / _SCALE], total=True)
    whole = sharpened(problems, goal, local_search(problems, goal, found, going)[0], going)
    covered = whole.rows(ranked)
    mass, saved = problems.mass(covered), found.used.sum((2, 3)) - whole.used.sum((2, 3))
    allowance = own.unit[:, None] * (_ALLOWANCE * (problems.mass(covered & ~inside) / mass).sqrt() + _PENALTY * saved)
    reaches = mass >= problems.needed[:, None] * (1 - SHORTFALL)
    is_as_good = reaches & (problems.mean(costs, covered) - mean <= allowance)
    return take(ConditionBatch.joined(found, whole), is_as_good.long())


def _standardised(costs: Tensor, weight: Tensor, trimmed: Tensor) -> Tensor:
    """The (B, N) costs with mean 0 and variance 1, once a share `trimmed` (B,) at each end has been winsorised."""
    share = weight / weight.sum(-1, keepdim=True)
    ordered, order = costs.sort(-1)
    levels = torch.stack([trimmed, 1 - trimmed], -1) * (1 - 1e-9)
    low, high = ordered.gather(1, torch.searchsorted(share.gather(1, order).cumsum(-1), levels))[..., None].unbind(1)
    offsets = (costs.clamp(low, high).where(low < high, costs) - low).where(weight > 0, 0)
    offsets = offsets / offsets.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(offsets.dtype).tiny)
    offsets = offsets - (offsets * share).sum(-1, keepdim=True)
    spread = (offsets.square() * share).sum(-1, keepdim=True).sqrt()
    return offsets / spread.where(spread > 0, 1)


def _contrasts(bins: Bins, weight: Tensor, scores: Tensor) -> Tensor:
    """(B, C, L): by how many standard errors the mean score of each literal's rows is above that of the others."""
    total, mass = bins.sums(torch.stack([scores * weight, weight], -1).float()).unbind(2)
    share, both = mass / mass[..., :1], mass * (mass[..., :1] - mass) / mass[..., :1]
    return ((total - share * total[..., :1]) * both.rsqrt()).where(both > 1e-3, 0)


_ADVICE = {
    Status.COVERAGE_MISSED: "the slice was found on a sample, and covers less than mu of all rows: raise mu a little",
    Status.MU_RAISED: "mu was raised, since a slice needs at least three rows",
    Status.SCREENED: f"only the {MOST_COLUMNS} columns that tell most about the costs, each by itself, were searched",
}


@public("torch_clr")
@dataclass(frozen=True, eq=False)
class Slice:
    """A condition for each problem of a batch, with the mean cost of its rows.

    Attributes
    ----------
    mean, overall : (...)
        The weighted mean cost of the slice, and of all rows. Both are differentiable in the costs and the weights. The
        slice was chosen for its mean, so on new rows that will be nearer the overall one.
    coverage : (...)
        The slice's share of the rows' weight.
    status : (...) int64
        `Status` flags, 0 if all went well.
    """

    mean: Tensor
    overall: Tensor
    coverage: Tensor
    status: Tensor
    _result: Result = field(repr=False)

    @property
    def condition(self) -> Condition:
        """The condition of one problem. On a batch it raises a `ValueError`, so index that first."""
        if self.status.ndim:
            raise ValueError(f"this is a batch of shape {tuple(self.status.shape)}: use found[i].condition")
        return self._result.best.condition

    def covers(self, x: Tensor) -> Tensor:
        """Return the rows of each problem's slice: (..., N, C) to (..., N) bool."""
        return self._result.covers(x)[..., 0, :]

    def __getitem__(self, index: Any) -> "Slice":
        """Return one problem of a batch, or some."""
        if not self.status.ndim:
            raise IndexError("this slice is for one problem, not a batch: use .condition")
        return Slice(
            self.mean[index], self.overall[index], self.coverage[index], self.status[index], self._result[index]
        )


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
    require_tensor("x", x)
    require_tensor("costs", costs)
    if x.ndim < 2 or costs.shape[-1:] != x.shape[-2:-1] or not x.numel():
        shapes = f"{tuple(x.shape)} and {tuple(costs.shape)}"
        raise ValueError(f"x and costs must have shapes (..., N, C) and (..., N), with no size of 0, got {shapes}")
    if costs.is_complex() or costs.device != x.device:
        raise ValueError(f"costs must be real and on the device of x, got {costs.dtype} on {costs.device}")
    if worst not in (True, False):
        raise ValueError(f"worst must be True or False, got {worst!r}")
    batch_shape(x=x.shape[:-2], costs=costs.shape[:-1])
    wide = costs.double()
    require(wide.abs() <= LARGEST_VALUE, "costs", wide, f"finite and at most {LARGEST_VALUE:g} in size", costs.ndim - 1)
    if columns is None and x.dtype != torch.bool:
        columns = Columns(x.shape[-1])
    search = _SliceSearch(columns, k, max_terms=max_terms, max_candidates=1, progress=False)
    module = ConditionalLinearRegression(mu, seed=seed, search=search, equation=LeastSquares())
    with reported_by_caller():
        result = module(x, wide.new_ones(x.shape[-2], 1), wide.detach() * (1 if worst else -1), sample_weight)
    weight = torch.ones_like(wide) if sample_weight is None else sample_weight.double()
    inside, everywhere = torch.broadcast_tensors(weight * result.covers(x)[..., 0, :], weight)
    figures = [(each * wide).sum(-1) / each.sum(-1) for each in (inside, everywhere)]
    mean, overall, coverage = (
        each.to(costs.dtype if costs.is_floating_point() else torch.float64)
        for each in (*figures, result.coverage[..., 0])
    )
    status = result.status & sum(_ADVICE)
    warn_of_flags(status, _ADVICE)
    return Slice(mean, overall, coverage, status, result)


class _SliceSearch(ColumnSearch):
    """Checks, samples and batches the rows as the search on real columns does. It takes the target for the cost."""

    def _engine(self, columns: Columns, equation: Equation, seed: int) -> Any:
        return SliceCover(columns, self.k, self.max_terms)
