"""The cover of the search on real columns, for given costs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_clr.logic.bins import Bins
from torch_clr.logic.columns import Columns
from torch_clr.logic.ranked import Ranked
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.cover_goal import HARD, LOOSE, SHORTFALL, STIFF, CoverGoal
from torch_clr.search.edges import sharpened
from torch_clr.search.engine import Found, Request
from torch_clr.search.local import local_search
from torch_clr.search.problems import Problems, first_least, ranking
from torch_clr.stages.list_regression import RegressionList
from torch_clr.support.records import take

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
