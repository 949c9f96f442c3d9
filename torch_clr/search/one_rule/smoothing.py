"""Cover each row's expected cost, since a cover of the observed costs overfits: it steers around single outliers.

The expected costs come from gradient boosting with soft trees, each grown a level at a time on the bins' histograms.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from torch_clr.losses import gram, quadratic_forms, solve
from torch_clr.search.bins import Bins
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.cover import HARD, CoverGoal, best_cover, cover
from torch_clr.search.one_rule.design import Design
from torch_clr.search.one_rule.regressions import (
    EXACT,
    FittedConditions,
)
from torch_clr.search.problems import (
    SHORTFALL,
    CoverProblems,
    first_least,
)

_TREES, _DEPTH, _RATE = 20, 3, 0.35
_PRIOR_ROWS = 10.0  # each leaf is shrunk as if it had this many more rows that ask for no change
_MOST_CHANGE = 4.0  # a row asks for at most this much more than its estimate, as a multiple of that
_BANDWIDTH = 0.7  # thresholds are soft over this many times √N rows, so that none gains by hugging a costly region
_FIT_VARIANCE = 7.0  # the factor on the variance of the fit at a row, which also stands for the bias of extrapolating
_OBSERVED = 0.25  # the most that a row's observed cost counts beside its expected cost
_OTHER_REGIME = 3.0  # an equation with this many times the best one's error on its rows describes other rows
_FEW_ROWS = 100  # the number of covered rows at which it counts half of that, and the penalty holds as it is given


def expected_errors(bins: Bins, errors: Tensor, weight: Tensor) -> Tensor:
    """Estimate the mean of (B, N) positive `errors` at each row, by gradient boosting with multiplicative steps.

    Nothing in it is random.
    """
    estimate = ((errors * weight).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True)).expand_as(errors)
    (problems, columns, _, size), rows = bins.table.shape, errors.shape[1]
    problem = torch.arange(problems, device=errors.device)[:, None]
    # The second half of a column's literals are the complements of the first, but for its missing cells.
    table = bins.table[..., : size // 2 + 1].flatten(0, 1).contiguous()
    size = table.shape[-1]
    by_bin, of_row = table.float().mT.flatten(0, 1), bins.of_row.flatten(0, 1)
    places = (bins.rows + rows * problem.int()).flatten()
    firsts, first_literal = (bins.firsts + columns * rows * problem.int()).flatten(), problem * columns * size
    root = torch.ones_like(errors[:, None], dtype=torch.float32)
    for _ in range(_TREES):
        change = (errors / estimate - 1).clamp_(max=_MOST_CHANGE)
        wide = torch.stack([change * weight, weight], -1)
        channels, leaves = wide.float().unsqueeze(-1), root
        for level in range(_DEPTH):
            weighted = (leaves.mT.contiguous().unsqueeze(2) * channels).view(problems * rows, -1)
            histogram = embedding_bag(places, weighted, firsts, mode="sum").view(len(table), -1, 2 << level)
            inside = histogram.double().mT.bmm(table).view(problems, columns, 2, -1, size)
            sums, mass = torch.stack([inside, inside[:, :1, ..., :1] - inside]).unbind(3)
            gain = (sums.square() / (mass + _PRIOR_ROWS)).sum(0).transpose(1, 2).flatten(2)
            best = first_least(gain / gain.amax(-1, keepdim=True).add_(1e-9).neg_()) + first_literal
            chosen = leaves * embedding(best, by_bin).gather(-1, embedding(best // size, of_row))
            leaves = torch.cat([chosen, leaves - chosen], 1)
        leaves = leaves.double()
        sums, mass = leaves.bmm(wide).unbind(-1)
        estimate = estimate.addcmul(
            estimate, (sums / (mass + _PRIOR_ROWS)).unsqueeze(1).bmm(leaves).squeeze(1), value=_RATE
        )
    return estimate


def smoothed_cover(
    problems: CoverProblems,
    design: Design,
    fitted: FittedConditions,
    starts: ConditionBatch,
    degree: float,
    penalty: float,
) -> ConditionBatch:
    """Return the best (B, 1) cover, from any of the `starts`, of the expected costs of the `fitted` equations.

    A cost is the power `degree` of an error. Each equation's errors flatter the rows that were chosen for it, so they
    are averaged. The first equation is the best, and those that fit its rows far worse are left out of the average.
    """
    covered, errors = fitted.covered, problems.capped(fitted.errors, fitted.covered)
    on_best = problems.mean(errors, covered[:, :1])
    agrees = fitted.valid & (on_best <= _OTHER_REGIME * on_best[:, :1])
    share = agrees / agrees.sum(1, keepdim=True).double()
    noise = (share * (problems.mean(errors.square(), covered) - EXACT**2)).sum(1, keepdim=True).clamp(min=0)
    leverage = _leverages(problems, design, covered).where(agrees[..., None], torch.inf).amin(1)
    errors, bandwidth = (share[:, None] @ errors)[:, 0], _BANDWIDTH * problems.rows.rsqrt()
    expected = expected_errors(problems.bins.softened(problems.ranked, bandwidth)[0], errors, problems.weight)
    size = problems.mu * problems.rows / _FEW_ROWS
    observed = _OBSERVED * (1 - 0.5 / size).clamp(min=0)[:, None]
    costs = ((expected.square() + _FIT_VARIANCE * noise * leverage) ** (degree / 2)).lerp(errors**degree, observed)

    # With many rows the forest alone guards against chance, so the penalty falls faster than a standard error does.
    problems = replace(problems, rows=problems.rows * size.sqrt())
    goal = CoverGoal(costs[:, None], penalty * degree / 2, bandwidth=bandwidth)
    found = best_cover(goal, problems, starts)
    # With its thresholds hard again, it may fall a little short.
    is_short = problems.mass(found.rows(problems.ranked)) < problems.needed[:, None] * (1 - SHORTFALL)
    repair = replace(goal, phases=[HARD], least_gain=torch.inf, bandwidth=None)
    return cover(repair, problems, found, is_short)[0]


def _leverages(problems: CoverProblems, design: Design, covered: Tensor) -> Tensor:
    """Return each row's (B, S, N) leverage: the variance there of a fit on the covered rows, over that of the noise."""
    predictors = design.values[:, None, :, 1:]
    matrices = gram(predictors, covered * problems.weight[:, None])
    eye = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device).expand_as(matrices)
    # A tenth of a row keeps the variance finite in a direction that the covered rows lack.
    return quadratic_forms(predictors, solve(matrices + 0.1 * eye, eye)).clamp(min=0)
