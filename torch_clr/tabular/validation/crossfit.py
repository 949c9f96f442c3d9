"""Work out the held-out figures of a model from the predictions of its folds, beside those of gradient boosting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from torch_clr.rules.literals import covered_rows
from torch_clr.tabular.coding.chunks import Chunk
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Coefficient, CurvePoint, Estimate, Figures, HeldOut, RuleFigures, Source
from torch_clr.tabular.model.residuals import quantile, residuals
from torch_clr.tabular.model.rules import applied, as_rule_model
from torch_clr.tabular.validation.boosting import boosted_values
from torch_clr.tabular.validation.class_figures import class_figures
from torch_clr.tabular.validation.estimates import (
    area_under_curve,
    calibration,
    conformal_quantiles,
    error_estimate,
    observed_rate,
    rate_estimate,
    share_estimate,
)
from torch_clr.tabular.validation.folding import Run, Sample, Trial, trial_of
from torch_clr.tabular.validation.inference import measurable_places, refitted
from torch_clr.tabular.validation.ridge_baseline import BaselineDesign, RidgeBaseline
from torch_clr.tabular.validation.verdict import verdict

# About this many of the held-out rows could have come from the wrong side of a threshold, where none did.
_MISPLACED_ROWS = 2


@dataclass(frozen=True)
class _FoldDifference:
    """How the folds' rules differ from the final rule, on average. A coverage or an error is on training rows.

    Attributes
    ----------
    coverage : float
        The final rule's coverage less the mean coverage of the folds' rules.
    disagreement : float
        The share of all rows that a fold's rule or the final rule covers, but not both.
    variance : float
        The mean square of the logarithm of a fold's training error over the final rule's.
    """

    coverage: float = 0.0
    disagreement: float = 0.0
    variance: float = 0.0

    @classmethod
    def of(cls, sample: Sample, runs: Sequence[Run], final: Run, rules: Sequence[int]) -> "_FoldDifference":
        """Return the mean difference of the `runs` from the `final` one, in the rules with the indices `rules`."""
        weight, in_final = sample.rows.weight, np.isin(final.rule, rules)

        def log_error(run: Run, mask: np.ndarray) -> float:
            square = (
                np.average(residuals(sample.family, sample.rows, run.linear)[mask] ** 2, weights=weight[mask])
                if mask.any()
                else 0.0
            )
            return math.log(square) / 2 if square > 0 else math.nan

        differences = []
        for run in runs:
            covered, train = np.isin(run.rule, rules), run.fold.train
            coverage = np.average(in_final, weights=weight) - np.average(covered, weights=weight * train)
            ratio = log_error(run, covered & train) - log_error(final, in_final)
            differences.append([coverage, np.average(covered != in_final, weights=weight), np.nan_to_num(ratio) ** 2])
        return cls(*np.average(differences, axis=0, weights=[weight @ run.fold.test for run in runs]).tolist())


def figures_of(
    model: Model,
    sample: Sample,
    runs: Sequence[Run],
    source: Source,
    final: Run | None = None,
    ridge: tuple[np.ndarray, float] | None = None,
) -> Figures:
    """Return the model's held-out `Figures`.

    `final` is the model's own run, given if each fold had its own search. If `ridge` is given, it is used in place of
    the result of `baseline_residuals`.
    """
    if model.family.has_classes:
        return class_figures(model, sample, runs, source)
    trial, conditions = trial_of(sample, runs), model.conditions
    baseline, chance_gain = ridge or baseline_residuals(model, sample, runs)

    def difference_of(rules: Sequence[int]) -> _FoldDifference:
        return _FoldDifference() if final is None else _FoldDifference.of(sample, runs, final, rules)

    beyond, has_events = _deviances_beyond(model, sample), model.family.has_events

    def rule_figures(index: int) -> RuleFigures:
        """Return the figures of the rule with this index, or with -1 those of the rows that no rule covers."""
        inside = trial[trial.rule == index]
        term_errors = [math.nan] * len(conditions[index]) if index >= 0 else []
        coefficients: tuple[Coefficient, ...] = ()
        if final is None and index >= 0:
            holding = (inside[covered_rows([term], sample.rows.cells)[inside.row]] for term in conditions[index])
            term_errors = [error_estimate(part.own, part.weight).value for part in holding]
            tested, covered = (np.isin(np.arange(len(sample.rows)), part.row) for part in (trial, inside))
            places = measurable_places(model, np.array(model.rules[index].coef), sample.rows.predictors[covered])
            coefficients = refitted(sample, covered, tested & ~covered, places, model.labels)
        radii = conformal_quantiles(inside.own, inside.weight, inside.cluster) if index >= 0 and not has_events else ()
        coverage, error, global_error = _estimates(trial, trial.rule == index, difference_of([index]))
        return RuleFigures(
            coverage,
            _with_misplaced_rows(error, inside, beyond[index] if index >= 0 else 0.0),
            global_error,
            tuple(term_errors),
            radii,
            coefficients,
            observed=observed_rate(inside, has_events),
            predicted=rate_estimate(inside.predicted, inside).value,
            bias=rate_estimate(inside.predicted - inside.actual, inside),
        )

    difference, inside = difference_of(range(len(conditions))), trial[trial.covered]
    coverage, error, global_error = _estimates(trial, trial.covered, difference)
    plain_error = error_estimate(baseline[trial.covered], inside.weight, inside.cluster, difference.variance)
    has_slopes = any(any(rule.coef) for rule in (*model.rules, model.global_fit))
    needs_slopes = has_slopes and not (model.objective.compares_equations or model.covers_all)
    judged, reason = verdict(trial, baseline, chance_gain, needs_slopes, model.family.is_quadratic)
    rules = tuple(map(rule_figures, range(len(conditions))))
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
        error=_with_misplaced_rows(error, inside, max(beyond)),
        global_error=global_error,
        global_error_all=error_estimate(trial.overall, trial.weight, trial.cluster),
        rules=rules,
        curve=(),
        plain_error=plain_error if plain_error.value < global_error.value else global_error,
        constant_error=error_estimate(inside.constant, inside.weight, inside.cluster, difference.variance),
        constant_error_all=error_estimate(trial.null, trial.weight, trial.cluster),
        reason=reason,
        source=source,
        split=f"from {sample.splitter}" if sample.splitter and source == "folds" else sample.split,
        rest=None if trial.covered.all() else rule_figures(-1),
        covers_all=model.covers_all,
        error_all=error_estimate(trial.own, trial.weight, trial.cluster),
        auc=area_under_curve(trial, trial.linear) if has_events else None,
        global_auc=area_under_curve(trial, trial.global_predicted) if has_events else None,
        calibration=calibration(trial, has_events),
    )


def curve_point(mu: float, trial: Trial) -> CurvePoint:
    """Return the held-out coverage and errors at one `mu`. At 1 they are those of the global fit on all rows."""
    if mu == 1:
        trial = replace(trial, rule=np.zeros_like(trial.rule), own=trial.overall)
    return CurvePoint(mu, *_estimates(trial, trial.covered, _FoldDifference()))


def with_boosting(figures: Figures, model: Model, sample: Sample, runs: Sequence[Run]) -> Figures:
    """Return the figures with the error and AUC of gradient boosting in the same folds, if boosting can be fitted."""
    if (linear := boosted_values(sample, model, [run.fold for run in runs])) is None:
        return figures
    trial = trial_of(sample, runs)
    error = error_estimate(residuals(model.family, sample.rows[trial.row], linear), trial.weight, trial.cluster)
    auc = area_under_curve(trial, linear) if model.family.has_events else None
    return replace(figures, boosted_error=error, boosted_auc=auc)


def held_out_of(sample: Sample, trial: Trial, table: Chunk) -> HeldOut:
    """Return the held-out predictions in the order of the `table`'s rows. A row tested twice has its last test.

    Rows that no fold tested are left out.
    """
    entry = np.full(len(sample.rows), -1)
    entry[trial.row] = np.arange(len(trial.row))
    rows = np.flatnonzero(entry[sample.row_of] >= 0)
    trial = trial[entry[sample.row_of[rows]]]
    return HeldOut(table.target[rows], trial.predicted, trial.global_predicted, trial.covered, table.weight[rows], rows)


def _estimates(trial: Trial, mask: np.ndarray, difference: _FoldDifference) -> tuple[Estimate, Estimate, Estimate]:
    """Return the coverage of the rows in `mask`, the model's error on them, and the global fit's error on them.

    The `difference` between the folds' rules and the final one shifts the coverage, and widens the intervals.
    """
    inside = trial[mask]
    return (
        share_estimate(mask, trial.weight, trial.cluster, difference.coverage, difference.disagreement),
        error_estimate(inside.own, inside.weight, inside.cluster, difference.variance),
        error_estimate(inside.overall, inside.weight, inside.cluster, difference.variance),
    )


def _deviances_beyond(model: Model, sample: Sample) -> list[float]:
    """Return, for each rule, the winsorised mean deviance of its equation on the rows that are not the rule's own.

    It is 0 for a rule whose condition has no threshold, and for all rules if they are segments of every row.
    """
    rows, squares = sample.rows, []
    match = applied(model.rule_model, rows.cells, rows.predictors)[0]
    for index, condition in enumerate(model.conditions):
        outside = rows[match != index]
        has_threshold = any(split.operator in ("<=", ">") for term in condition for split in term)
        if model.covers_all or not (len(outside) and has_threshold):
            squares.append(0.0)
            continue
        linear = applied(as_rule_model([model.rules[index]], model), outside.cells, outside.predictors)[1]
        sizes = np.abs(residuals(model.family, outside, linear))
        sizes = sizes.clip(max=quantile(sizes, 0.99, outside.weight))
        squares.append(float(np.average(sizes**2, weights=outside.weight)))
    return squares


def _with_misplaced_rows(error: Estimate, inside: Trial, deviance_beyond: float) -> Estimate:
    """Return the error with the upper end of its interval raised by a few rows from beyond a threshold.

    A threshold stands in a gap between two training rows, and the true edge may be anywhere in that gap. New rows from
    its far side are so rare that the held-out ones often include none, and they can err far more than the rest.
    `inside` holds the rule's held-out rows, and `deviance_beyond` is its mean deviance on other rows.
    """
    added = _MISPLACED_ROWS * deviance_beyond / max(len(np.unique(inside.row)), 1)
    return replace(error, high=math.sqrt(error.high**2 + added))


def baseline_residuals(model: Model, sample: Sample, runs: Sequence[Run]) -> tuple[np.ndarray, float]:
    """Return the ridge baseline's residuals on the runs' test rows, and a rule's possible gain by chance.

    The residuals are in the order of `trial_of`. The gain is the folds' mean of `RidgeBaseline.chance_gain`.
    """
    rows, family, found, gains = sample.rows, sample.family, [], []
    first = {model.place(name) for name in model.in_conditions}
    design = BaselineDesign.of(rows, model, first, residuals(family, rows, runs[0].global_linear))
    for run in runs:
        fit = RidgeBaseline.of(design, rows, run.fold.train, sample.cluster, family)
        found.append(residuals(family, rows, fit.predicted)[run.fold.test])
        gains.append(fit.chance_gain(rows.weight * (run.rule >= 0) * design.ordinary))
    return np.concatenate(found), float(np.mean(gains))
