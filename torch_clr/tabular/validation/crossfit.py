"""The figures of a list of rules, from the runs of some folds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from torch_clr.tabular.model.domain import quantile
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Coefficient, CurvePoint, Estimate, Figures, HeldOut, RuleFigures, Source
from torch_clr.tabular.model.rule_list import first_match
from torch_clr.tabular.segment import Segment, term_holds
from torch_clr.tabular.validation.estimates import conformal_radii, error_estimate, share_estimate
from torch_clr.tabular.validation.folding import Sample
from torch_clr.tabular.validation.inference import refitted
from torch_clr.tabular.validation.plain_fit import PlainDesign, PlainFit
from torch_clr.tabular.validation.trial import Run, Trial, trial_of
from torch_clr.tabular.validation.verdict import verdict

# About this many of the held-out rows could have come from the wrong side of a threshold, where none did.
_STRAYS = 2


@dataclass(frozen=True)
class _Gap:
    """How the folds' rules differ from the final one, on the rows that each was fitted to.

    Attributes
    ----------
    coverage : float
        What the final rule covers more than they do.
    disagreement : float
        The share of the rows that only one of the two covers.
    variance : float
        The mean square of the logarithm of their error over the final rule's.
    """

    coverage: float = 0.0
    disagreement: float = 0.0
    variance: float = 0.0

    @classmethod
    def of(cls, sample: Sample, runs: Sequence[Run], final: Run, rules: Sequence[int]) -> "_Gap":
        weight, shipped = sample.rows.weight, np.isin(final.rule, rules)

        def log_error(run: Run, mask: np.ndarray) -> float:
            square = np.average(run.own[mask] ** 2, weights=weight[mask]) if mask.any() else 0.0
            return math.log(square) / 2 if square > 0 else math.nan

        gaps = []
        for run in runs:
            covered, train = np.isin(run.rule, rules), run.fold.train
            coverage = np.average(shipped, weights=weight) - np.average(covered, weights=weight * train)
            ratio = log_error(run, covered & train) - log_error(final, shipped)
            gaps.append([coverage, np.average(covered != shipped, weights=weight), np.nan_to_num(ratio) ** 2])
        return cls(*np.average(gaps, axis=0, weights=[weight @ run.fold.test for run in runs]).tolist())


def figures_of(model: Model, sample: Sample, runs: Sequence[Run], source: Source, final: Run | None = None) -> Figures:
    """The figures of the model's rules. `final` is their own run, if each fold had a search of its own."""
    trial, segments = trial_of(sample, runs), model.segments()[:-1]
    plain, chance_gain = _plain_residuals(model, sample, runs)

    def gap_of(rules: Sequence[int]) -> _Gap:
        return _Gap() if final is None else _Gap.of(sample, runs, final, rules)

    def rule_figures(index: int) -> RuleFigures:
        inside = trial[trial.rule == index]
        term_errors = [math.nan] * len(segments[index].terms)
        coefficients: tuple[Coefficient, ...] = ()
        if final is None:
            holding = (inside[term_holds(term, sample.rows.cells)[inside.row]] for term in segments[index].terms)
            term_errors = [error_estimate(part.own, part.weight).value for part in holding]
            tested, covered = (np.isin(np.arange(len(sample.rows)), part.row) for part in (trial, inside))
            labels = [predictor.label for predictor in model.predictors]
            coefficients = refitted(sample, covered, tested & ~covered, np.flatnonzero(model.rules[index].coef), labels)
        radii = conformal_radii(inside.own, inside.weight, inside.draw)
        coverage, error, global_error = _estimates(trial, trial.rule == index, gap_of([index]))
        error = _with_strays(error, sample, inside, segments, [index])
        return RuleFigures(coverage, error, global_error, tuple(term_errors), radii, coefficients)

    gap, inside = gap_of(range(len(segments))), trial[trial.covered]
    coverage, error, global_error = _estimates(trial, trial.covered, gap)
    plain_error = error_estimate(plain[trial.covered], inside.weight, inside.draw, gap.variance)
    needs_slopes = any(any(rule.coef) for rule in model.rules) and model.objective == "error"
    judged, reason = verdict(trial, plain, chance_gain, needs_slopes)
    rules = tuple(map(rule_figures, range(len(segments))))
    if (
        judged != "beats_global"
        and reason is None
        and any(each.differs for rule in rules for each in rule.coefficients)
    ):
        reason = "slopes"
    return Figures(
        folds=len(runs) if source == "folds" else 1,
        rows=int(np.isin(sample.row_of, trial.row).sum()),
        verdict=judged,
        coverage=coverage,
        error=_with_strays(error, sample, inside, segments, range(len(segments))),
        global_error=global_error,
        global_error_all=error_estimate(trial.overall, trial.weight, trial.draw),
        rules=rules,
        curve=(),
        plain_error=plain_error if plain_error.value < global_error.value else global_error,
        constant_error=error_estimate(inside.constant, inside.weight, inside.draw, gap.variance),
        reason=reason,
        source=source,
        split=f"from {sample.splitter}" if sample.splitter and source == "folds" else sample.split,
    )


def curve_point(mu: float, trial: Trial) -> CurvePoint:
    """At `mu` = 1 it is the global fit on all rows."""
    if mu == 1:
        trial = replace(trial, rule=np.zeros_like(trial.rule), own=trial.overall)
    return CurvePoint(mu, *_estimates(trial, trial.covered, _Gap()))


def held_out_of(model: Model, sample: Sample, trial: Trial, target: np.ndarray, weight: np.ndarray) -> HeldOut:
    """The predictions for the table's own rows, whose `target` and `weight` these are. Each has its last test."""
    entry = np.full(len(sample.rows), -1)
    entry[trial.row] = np.arange(len(trial.row))
    rows = np.flatnonzero(entry[sample.row_of] >= 0)
    trial = trial[entry[sample.row_of[rows]]]
    predictions = (model.in_units(trial.actual + residual) for residual in (trial.own, trial.overall))
    return HeldOut(
        model.in_units(target[rows]), next(predictions), next(predictions), trial.covered, weight[rows], rows
    )


def _estimates(trial: Trial, mask: np.ndarray, gap: _Gap) -> tuple[Estimate, Estimate, Estimate]:
    """The coverage of `mask`, the error there, and the global fit's."""
    inside = trial[mask]
    return (
        share_estimate(mask, trial.weight, trial.draw, gap.coverage, gap.disagreement),
        error_estimate(inside.own, inside.weight, inside.draw, gap.variance),
        error_estimate(inside.overall, inside.weight, inside.draw, gap.variance),
    )


def _with_strays(
    error: Estimate, sample: Sample, inside: Trial, segments: Sequence[Segment], rules: Sequence[int]
) -> Estimate:
    """Raise the upper end by what a few rows from beyond a threshold would add.

    A threshold stands in a gap between two training rows, and the true edge may be anywhere in that gap. New rows from
    its far side are so rare that the held-out ones often include none, and they can err far more than the rest.
    """
    rows, match, squares = sample.rows, first_match(segments, sample.rows.cells), [0.0]
    for index in rules:
        segment, outside = segments[index], match != index
        if outside.any() and any(split.operator in ("<=", ">") for term in segment.terms for split in term):
            misses = np.abs(rows.predictors @ segment.coef + segment.intercept - rows.target)[outside]
            misses = misses.clip(max=quantile(misses, 0.99, rows.weight[outside]))
            squares.append(float(np.average(misses**2, weights=rows.weight[outside])))
    added = _STRAYS * max(squares) / max(len(np.unique(inside.row)), 1)
    return replace(error, high=math.sqrt(error.high**2 + added))


def _plain_residuals(model: Model, sample: Sample, runs: Sequence[Run]) -> tuple[np.ndarray, float]:
    """Those of the plain fit on the trial's rows, and what a rule could gain on it by chance."""
    rows, residuals, gains = sample.rows, [], []
    design = PlainDesign.of(rows, model, {model.place(name) for name in model.in_conditions})
    for run in runs:
        fit = PlainFit.of(design, rows, run.fold.train, sample.draw)
        residuals.append((fit.predicted - rows.target)[run.fold.test])
        gains.append(fit.chance_gain(rows.weight * (run.rule >= 0) * design.tame))
    return np.concatenate(residuals), float(np.mean(gains))
