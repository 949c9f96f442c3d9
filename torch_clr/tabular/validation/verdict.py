"""Decide what held-out rows allow a fit to claim.

`verdict` judges the rules against simpler models on the same rows: the global fit, the ridge baseline (a robust
regression on every column) and a constant for each rule. `certify` finds the widest rule that keeps a tolerance.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betaincinv

from torch_clr.families import Family
from torch_clr.tabular.model.measures import Certificate, PathPoint, Reason, Verdict
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.model.residuals import quantile
from torch_clr.tabular.validation.estimates import Mean, effective_sample_size
from torch_clr.tabular.validation.folding import Sample
from torch_clr.tabular.validation.trial import Run, Trial

# A finding must lower the mean squared error by this share, however many rows vouch for it.
_WORTHWHILE = 0.05
# Most of a deviance is the chance in the outcomes themselves, which no model removes, so a smaller share of it counts.
_WORTHWHILE_DEVIANCE = 0.01
# A reader takes an error for lower, and asks why it doesn't count, if its square is this share of the other's.
_VISIBLE = 0.8
# Errors are capped at this quantile, so that a few outliers decide nothing.
_CAP = 0.98
# Rows with little noise by chance attract the search in every fold, which can double the variance. This is about 2%.
_Z_QUIETER = 3.0
_ROWS_TO_CLAIM, _CLUSTERS_TO_CLAIM = 10, 4
PATH = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


@dataclass(frozen=True)
class _Contest:
    """The rules against one rival model, on the covered held-out rows.

    `ratio` is the rules' mean squared residual over the rival's, and `capped_ratio` is the same with the largest
    residuals capped. `is_won` says that the rules are better, both significantly and by a worthwhile margin.
    """

    ratio: float
    capped_ratio: float
    is_won: bool

    @classmethod
    def of(cls, inside: Trial, other: np.ndarray, chance_gain: float = 0.0) -> "_Contest":
        """Compare the rules' residuals with the `other` residuals, which a rival model leaves on the same rows.

        To win, the rules must lower the mean square by more than `chance_gain`. Residuals are capped only in a
        quadratic family, since capping other deviances would favour overconfidence.
        """
        errors, is_quadratic = np.abs([inside.own, other]), inside.sample.family.is_quadratic
        capped = errors.clip(max=is_quadratic * quantile(errors.max(0), _CAP, inside.weight) or np.inf)
        costs, squares = capped if is_quadratic else errors**2, np.square([*errors, *capped])
        own, rival, capped_own, capped_rival = np.average(squares, axis=1, weights=inside.weight).clip(min=1e-300)
        gain = Mean.of(costs[1] - costs[0], inside.weight, inside.cluster)
        is_enough = capped_rival - capped_own > max(_worthwhile(inside) * capped_rival, chance_gain)
        with np.errstate(over="ignore"):
            return cls(own / rival, capped_own / capped_rival, gain.value > gain.margin(0.99) and is_enough)


def verdict(
    trial: Trial, baseline: np.ndarray, chance_gain: float, needs_slopes: bool
) -> tuple[Verdict, Reason | None]:
    """Return the verdict on the rules, and the reason why it is not a better one, or None if there is none to give.

    Parameters
    ----------
    baseline : (m,)
        The residuals of the ridge baseline.
    chance_gain : float
        What the rule could gain in mean squared error from that fit's sampling noise alone.
    needs_slopes : bool
        Whether the rule must also beat a constant.
    """
    inside, overall = trial[trial.covered], math.sqrt(np.average(trial.overall**2, weights=trial.weight))
    if overall <= 1e-7 * np.std(trial.linear) + 1e-14 * np.abs(trial.linear).max():
        # The global fit is exact, and what is left to compare is rounding error.
        return "nothing", None
    if not _is_enough(inside):
        return "nothing", "too_few_rows"
    against_global, worthwhile = _Contest.of(inside, inside.overall), _worthwhile(trial)
    against_baseline = _Contest.of(inside, baseline[trial.covered], chance_gain)
    against_constant = _Contest.of(inside, inside.constant)
    is_flat = needs_slopes and min(against_constant.ratio, against_constant.capped_ratio) > 1 - 2 * worthwhile
    is_won, worst = against_global.is_won and against_baseline.is_won, max(against_global.ratio, against_baseline.ratio)
    is_quieter = _is_enough(trial[~trial.covered]) and _is_quieter(trial, baseline)
    if is_flat and (is_won or is_quieter or against_global.ratio < _VISIBLE):
        return "quieter" if is_won or is_quieter else "nothing", "constant"
    if is_won and worst < 1:
        return "beats_global", None
    lesser: Verdict = "quieter" if is_quieter else "nothing"
    if is_won:
        return lesser, "few_large_errors"
    if worst < _VISIBLE:
        return lesser, "unproven"
    is_closer = against_global.ratio < (1 - worthwhile if against_global.is_won else _VISIBLE)
    return lesser, "plain" if is_closer and against_baseline.ratio > against_global.ratio else None


def does_better(inside: Trial, other: np.ndarray) -> bool:
    """Return whether the `other` residuals on the trial's rows are clearly, and visibly, smaller than the model's."""
    if len(np.unique(inside.row)) < _ROWS_TO_CLAIM:
        return False
    contest = _Contest.of(replace(inside, own=other, cluster=inside.row), inside.own)
    return contest.is_won and contest.ratio < 1 - 2 * _worthwhile(inside)


def _worthwhile(trial: Trial) -> float:
    """Return the share by which a finding must lower the mean deviance."""
    return _WORTHWHILE if trial.sample.family.is_quadratic else _WORTHWHILE_DEVIANCE


def _is_enough(side: Trial) -> bool:
    """Return whether these held-out rows are enough distinct rows and clusters to support a claim."""
    return len(np.unique(side.row)) >= _ROWS_TO_CLAIM and len(np.unique(side.cluster)) >= _CLUSTERS_TO_CLAIM


def _is_quieter(trial: Trial, baseline: np.ndarray) -> bool:
    """Return whether the covered rows are less noisy than the rest, judged by the baseline's absolute residuals.

    The rule's error must also be lower than the global fit's on all rows. The variance is pooled: rows that happen to
    lack large errors would otherwise look both less noisy and certain.
    """
    weight, sides = trial.weight, (trial.covered, ~trial.covered)
    errors = np.abs(baseline).clip(max=quantile(np.abs(baseline), _CAP, weight))
    here, there = (np.average(errors[side], weights=weight[side]) for side in sides)
    variance = np.average((errors - np.average(errors, weights=weight)) ** 2, weights=weight)
    sizes = (effective_sample_size(errors[side], weight[side], trial.cluster[side]) for side in sides)
    standard_error = math.sqrt(variance * sum(1 / count for count in sizes))
    own = np.average(trial.own[trial.covered] ** 2, weights=weight[trial.covered])
    is_worthwhile = own < (1 - _WORTHWHILE) * np.average(trial.overall**2, weights=weight)
    return bool(is_worthwhile and there - here > _Z_QUIETER * standard_error)


def is_within(predicted: np.ndarray, actual: np.ndarray, within: float, family: Family) -> np.ndarray:
    """Return the mask of the predictions within the tolerance, a share of the target if errors are relative."""
    return np.abs(predicted - actual) <= within * (actual if family.has_relative_errors else 1)


def certify(sample: Sample, runs: dict[float, Run], parameters: Parameters) -> Certificate:
    """Return the certificate of the run to keep. `runs` has the rule that was found at each mu.

    That run is the widest that is certified, or else the one with the highest lower bound. Each rule gets an
    exact binomial test. The chance of error is shared out among the rules that could pass, and one that passes hands
    its share on to the next wider one. That is Wiens's fallback procedure, which bounds the chance that any rule is
    certified wrongly.
    """
    within, reliability, risk = parameters.within or 0.0, parameters.reliability or 0.0, 1 - parameters.confidence
    rows, family, fold = sample.rows, sample.family, next(iter(runs.values())).fold
    covered, weight = {mu: run.rule >= 0 for mu, run in runs.items()}, rows.weight
    predicted = {mu: family.inverse_of_array(run.linear + rows.offset) for mu, run in runs.items()}
    close = {mu: is_within(each, rows.target, within, family) for mu, each in predicted.items()}

    def share(mask: np.ndarray, among: np.ndarray) -> float:
        return float(weight @ (mask & among) / (weight @ among)) if among.any() else np.nan

    def lower_bound(mu: float, risk: float) -> float:
        """Return the one-sided Clopper-Pearson bound on the share of one run's covered rows within the tolerance."""
        if not reached[mu] > 0:
            return 0.0
        tested = covered[mu] & fold.test
        count = effective_sample_size(close[mu][tested] * 1.0, weight[tested], sample.cluster[tested])
        return float(betaincinv(reached[mu] * count, max(1 - reached[mu], 0) * count + 1, risk))

    # Values of mu that give one rule are one test. Neither the order nor the eligibility looks at a kept-back target.
    order = sorted({covered[mu].tobytes(): mu for mu in runs}.values(), key=lambda mu: share(covered[mu], fold.train))
    eligible = [mu for mu in order if share(close[mu], covered[mu] & fold.train) >= reliability or len(order) == 1]
    eligible = [mu for mu in eligible if reliability ** (covered[mu] & fold.test).sum() < risk]
    reached = {mu: share(close[mu], covered[mu] & fold.test) for mu in order}
    bounds, passed, level = {mu: lower_bound(mu, risk / len(order)) for mu in order}, [], 0.0
    for mu in eligible:
        level += risk / len(eligible)
        bounds[mu] = lower_bound(mu, level)
        if bounds[mu] >= reliability:
            passed.append(mu)
        else:
            level = 0.0
    chosen = passed[-1] if passed else max(order, key=bounds.__getitem__)
    path = tuple(PathPoint(mu, share(covered[mu], fold.test), reached[mu], mu in passed) for mu in order)
    asked = within, family.has_relative_errors, reliability, parameters.confidence
    return Certificate(*asked, bool(passed), chosen, reached[chosen], bounds[chosen], path)
