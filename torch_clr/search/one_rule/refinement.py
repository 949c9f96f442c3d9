"""Two ways to improve on a cover of the observed errors, which overfits: it steers around single outliers.

`smoothed_cover` covers each row's expected cost instead. The expected costs come from gradient boosting with soft
trees, each grown a level at a time on the bins' histograms.

A condition can also be widened to its *regime*, all the rows on which its equation holds. Two tests then ask whether
the errors jump at the regime's edge, and whether thresholds can follow that edge.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, pad

from torch_clr.equations.protocol import weighted_mean
from torch_clr.losses import gram, quadratic_forms, solve
from torch_clr.search.bins import Bins, ConditionBatch, picked
from torch_clr.search.cover import HARD, CoverGoal, best_cover, cover
from torch_clr.search.one_rule.objectives import EXACT, LeastError, Regressions
from torch_clr.search.one_rule.regressions import Design, FittedConditions
from torch_clr.search.problems import SHORTFALL, CoverProblems, first_least
from torch_clr.support.tensors import take

_TREES, _DEPTH, _RATE = 20, 3, 0.35
_PRIOR_ROWS = 10.0  # each leaf is shrunk as if it had this many more rows that ask for no change
_MOST_CHANGE = 4.0  # a row asks for at most this much more than its estimate, as a multiple of that
_BANDWIDTH = 0.7  # thresholds are soft over this many times √N rows, so that none gains by hugging a costly region
_FIT_VARIANCE = 7.0  # the factor on the variance of the fit at a row, which also stands for the bias of extrapolating
_OBSERVED = 0.25  # the most that a row's observed cost counts beside its expected cost
_OTHER_REGIME = 3.0  # an equation with this many times the best one's error on its rows describes other rows
_FEW_ROWS = 100  # the number of covered rows at which it counts half of that, and the penalty holds as it is given

_BEYOND = 0.2  # the jump is measured on so many rows outside, as a share of those inside
_JUMP = 2.25  # the errors just outside a regime are at least this many times those inside
_ODDS_RATIO = 5.0  # rates differ from place to place in any table, so only this large an excess near an edge counts
_STAIRS, _STAIR_ROWS = 3.0, 200  # the log odds of a slanted edge that a staircase adds, on up to so many rows


def expected_errors(bins: Bins, errors: Tensor, weight: Tensor) -> Tensor:
    """Return a (B, N) estimate of each row's expected error, from the positive `errors` and the binned columns.

    It is gradient boosting with multiplicative steps, and nothing in it is random.
    """
    estimate = weighted_mean(errors, weight).expand_as(errors)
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

    A cost is the power `degree` of an error, and `penalty` is the charge for a literal. Each equation's errors flatter
    the rows that were chosen for it, so the equations' errors are averaged. The first equation is the best, and those
    that fit its rows far worse are left out of the average.
    """
    covered, errors = fitted.fit.covered, LeastError().costs(fitted.fit)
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


def widened(problems: CoverProblems, found: FittedConditions, penalty: float, tolerance: float) -> FittedConditions:
    """Return the (B, S) conditions `found`, each widened to the rows that fit its equation, which is not refitted.

    `penalty` is the charge for a literal, and `tolerance` is as in `CoverGoal`.
    """
    # With no coverage to reach at first, an impure term is dropped, and every term that is added is a pure one.
    goal = replace(misfit_goal(problems, found, penalty), phases=(0, HARD), tolerance=tolerance)
    conditions = cover(goal, problems, found.conditions, found.valid)[0]
    return replace(found, conditions=conditions, fit=replace(found.fit, covered=conditions.rows(problems.ranked)))


def best_refit(problems: CoverProblems, rows: Regressions, found: FittedConditions, penalty: float) -> FittedConditions:
    """Fit the equation of each of (B, S) conditions again on that condition's rows, and return the (B, 1) best.

    The best has the least log mean error, plus a charge of about `penalty` standard errors for each literal.
    """
    fit = rows.fitted(found.fit.covered)
    score = CoverGoal(LeastError().costs(fit), penalty).value(problems, found.conditions, fit.covered)
    return take(replace(found, fit=fit), first_least(score.where(found.valid, torch.inf))[:, None])


def misfit_goal(problems: CoverProblems, found: FittedConditions, penalty: float) -> CoverGoal:
    """Return a goal that rewards covering rows whose errors are like those inside the condition, and penalises others.

    A row's cost runs from -1, for an exact fit, to 2. `penalty` is the charge for a literal.
    """
    relative = found.fit.errors / _tolerance(problems, found.fit.errors, found.fit.covered)
    return CoverGoal((relative.square() - 1).clamp(max=2), penalty, total=True)


def jump_evidence(problems: CoverProblems, regime: FittedConditions) -> Tensor:
    """Return the (B, S) z-score for the errors just outside a condition being over `_JUMP` times those inside.

    `regime` holds the conditions with their fits. The score is 0 if no row is outside.
    """
    inside, errors = regime.fit.covered, regime.fit.errors
    distance = -_depths(problems, regime.conditions)
    nearest, order = distance.sort(-1)
    reached = (~inside * problems.weight[:, None]).gather(-1, order).cumsum(-1)
    last = (reached < _BEYOND * problems.mass(inside)[..., None]).sum(-1, keepdim=True).clamp(max=order.shape[-1] - 1)
    beyond = ~inside & (distance <= nearest.gather(-1, last))
    # Without the logarithm, a few outliers that the condition steers around would pass for a jump.
    logs = errors.clamp(min=0.2 * problems.typical(errors, inside)).log()
    jump = problems.mean(logs, beyond) - problems.mean(logs, inside)
    count = (
        problems.mass(beyond).minimum(_BEYOND * problems.mass(inside))
        * (problems.rows / problems.weight.sum(-1))[:, None]
    )
    return ((jump - math.log(_JUMP)) * count.sqrt()).nan_to_num(0)


def leak_evidence(problems: CoverProblems, conditions: ConditionBatch, errors: Tensor) -> Tensor:
    """Return the (B, 1) log odds that rows which fit and rows which don't are mixed along each condition's edge.

    That is the sign of a slanted or curved edge, which thresholds can't follow. It adds two scan statistics: one for
    an excess of rows that fit just outside, and one for an excess of gross errors just inside.
    """
    depth = _depths(problems, conditions)
    inside = depth > 0
    relative = errors / _tolerance(problems, errors, inside)
    distance, order = depth.abs().sort(dim=-1, stable=True)
    weight = problems.weight * (problems.rows / problems.weight.sum(-1))[:, None]
    rows = torch.cat([inside, ~inside], 1) * weight[:, None]
    events = rows * torch.cat([relative > 2, relative < 1], 1)
    # For every distance, a 2 × 2 table: the events and the other rows, nearer to the edge than that and farther.
    counts = torch.stack([events, rows - events])
    totals = counts.sum(-1, keepdim=True)
    near = (counts.take_along_dim(order[None], -1) * distance.isfinite()).cumsum(-1)
    far = (totals - near).clamp(min=0)
    ratio = _log_likelihood(near) + _log_likelihood(far) - _log_likelihood(totals)
    is_excess = (near[0] * far[1] > _ODDS_RATIO * near[1] * far[0]) & (near.sum(0) < far.sum(0))
    size = totals[:, :, 0].sum(0)
    # A staircase can part a few rows exactly, and is then the only sign of a slant.
    prior = _STAIRS * (_STAIR_ROWS / size).clamp(max=1) * _has_stairs(problems, conditions)
    # The more distances are scanned, the larger the greatest ratio is by chance.
    return ratio.where(is_excess, 0).amax(-1).sum(-1, keepdim=True) - size.log() + prior


def _depths(problems: CoverProblems, conditions: ConditionBatch) -> Tensor:
    """Return the (B, S, N) signed distance of each row from the edge of (B, S) conditions, positive inside.

    The distance is the share of the rows that a threshold must pass for the row to change sides. It is infinite if only
    a category or a missing cell could move the row.
    """
    ranked = problems.ranked
    column, cut, _, is_threshold = conditions.thresholds(ranked)
    rank, below = picked(ranked.rank, column), picked(ranked.below, column)
    middles = (below + pad(below[..., 1:], (0, 1), value=1)) / 2
    distance = (middles.gather(-1, rank) - below.gather(-1, cut[..., None])).abs()
    distance = distance.where(is_threshold[..., None] & (rank < ranked.missing), torch.inf)
    holds = conditions.literal_rows(ranked)
    distance = distance.view_as(holds)
    return distance.where(holds, -distance).amin(-2).where(conditions.active[..., None], -torch.inf).amax(-2)


def _has_stairs(problems: CoverProblems, conditions: ConditionBatch) -> Tensor:
    """Return the (B, 1) mask of the staircases: conditions that bound a column from one side at two thresholds."""
    column, cut, side, is_threshold = conditions.thresholds(problems.ranked)
    bound = ((column + 1) * side).where(is_threshold, 0)
    return (
        ((bound[:, None] == bound[..., None]) & (cut[:, None] != cut[..., None]) & is_threshold[..., None])
        .flatten(1)
        .any(1, keepdim=True)
    )


def _log_likelihood(counts: Tensor) -> Tensor:
    """Return the maximised log likelihood of binomial samples, from (2, ...) `counts` of successes and failures."""
    total = counts.sum(0)
    return counts.xlogy(counts).sum(0) - total.xlogy(total)


def _tolerance(problems: CoverProblems, errors: Tensor, inside: Tensor) -> Tensor:
    """Return the (B, S, 1) size of error that is as likely on the rows `inside` as on the others.

    The result is kept within 2 to 2.8 times the typical error inside. Two normal densities whose scales are r to 1
    cross near √(π log r) times the lesser one's mean absolute value. A larger tolerance would take in a category whose
    equation is only nearly the same.
    """
    typical = problems.typical(errors, inside)
    crossing = (math.pi * (problems.typical(errors, ~inside) / typical).log()).sqrt().nan_to_num(0)
    return crossing.clamp(2, 2.8) * typical
