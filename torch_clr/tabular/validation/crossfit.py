"""Work out the held-out figures of a model from the predictions of its folds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from torch_clr.rules.literals import covered_rows
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import CurvePoint, Estimate, Figures, FiguresSource, RuleFigures
from torch_clr.tabular.model.residuals import quantile, residuals
from torch_clr.tabular.model.rules import applied, as_rule_model
from torch_clr.tabular.validation.estimates import conformal_quantiles
from torch_clr.tabular.validation.inference import refitted
from torch_clr.tabular.validation.ridge_baseline import baseline_residuals
from torch_clr.tabular.validation.trial import Run, Trial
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
    def of(cls, trial: Trial, final: Run | None, rules: Sequence[int]) -> "_FoldDifference":
        """Return the mean difference of the trial's runs from any `final` one, in the rules at the indices `rules`."""
        if final is None:
            return cls()
        rows, weight, in_final = trial.sample.rows, trial.sample.rows.weight, np.isin(final.rule, rules)

        def log_error(run: Run, mask: np.ndarray) -> float:
            total = weight[mask] @ residuals(trial.sample.family, rows, run.linear)[mask] ** 2
            return math.log(total / weight[mask].sum()) / 2 if total > 0 else math.nan

        differences = []
        for run in trial.runs:
            covered, train = np.isin(run.rule, rules), run.fold.train
            coverage = np.average(in_final, weights=weight) - np.average(covered, weights=weight * train)
            ratio = log_error(run, covered & train) - log_error(final, in_final)
            differences.append([coverage, np.average(covered != in_final, weights=weight), np.nan_to_num(ratio) ** 2])
        return cls(*np.average(differences, axis=0, weights=[weight @ run.fold.test for run in trial.runs]).tolist())

    def estimates(self, trial: Trial, mask: np.ndarray, beyond: float = 0.0) -> tuple[Estimate, Estimate, Estimate]:
        """Return the coverage of the entries in `mask`, the model's error on them, and the global fit's error on them.

        This difference shifts the coverage, and widens the intervals. The upper end of the model's error also allows
        for a few rows from beyond a threshold, on which the mean deviance is `beyond`. A threshold stands in a gap
        between two training rows, and the true edge may be anywhere in that gap. New rows from its far side are so rare
        that the held-out ones often include none, and they can err far more than the rest.
        """
        inside = trial[mask]
        error, overall = (inside.error(each, self.variance) for each in (inside.own, inside.overall))
        high = math.sqrt(error.high**2 + _MISPLACED_ROWS * beyond / max(len(np.unique(inside.row)), 1))
        return trial.share(mask, self.coverage, self.disagreement), replace(error, high=high), overall


def figures_of(
    model: Model,
    trial: Trial,
    source: FiguresSource,
    final: Run | None = None,
    ridge: tuple[np.ndarray, float] | None = None,
) -> Figures:
    """Return the model's held-out `Figures`.

    `final` is the model's own run, given if each fold had its own search. If `ridge` is given, it is used in place of
    the result of `baseline_residuals`. Several classes have no such baseline, and are judged against the global fit.
    """
    family, sample, inside, places = model.family, trial.sample, trial[trial.covered], range(len(model.rules))
    baseline, chance_gain = (trial.overall, 0.0) if family.has_classes else ridge or baseline_residuals(model, trial)
    beyond = [_deviance_beyond(model, sample.rows, place) for place in places]
    rules = tuple(_rule_figures(model, trial, final, place, beyond[place]) for place in places)
    difference = _FoldDifference.of(trial, final, places)
    coverage, error, global_error = difference.estimates(trial, trial.covered, max(beyond))
    plain_error = inside.error(baseline[trial.covered], difference.variance)
    has_slopes = any(rule.slopes.any() for rule in (*model.rules, model.global_fit))
    needs_slopes = has_slopes and not (model.objective.compares_equations or model.covers_all)
    judged, reason = verdict(trial, baseline, chance_gain, needs_slopes)
    if judged != "beats_global" and any(each.differs for rule in rules for each in rule.coefficients):
        reason = reason or "slopes"
    return Figures(
        folds=len(trial.runs) if source == "folds" else 1,
        rows=trial.table_rows,
        verdict=judged,
        coverage=coverage,
        error=error,
        global_error=global_error,
        global_error_all=trial.error(trial.overall),
        rules=rules,
        curve=(),
        plain_error=plain_error if plain_error.value < global_error.value else global_error,
        constant_error=inside.error(inside.constant, difference.variance),
        constant_error_all=trial.error(trial.null),
        reason=reason,
        source=source,
        split=f"from {sample.splitter}" if sample.splitter and source == "folds" else sample.split,
        rest=None if trial.covered.all() else _rule_figures(model, trial, final, -1),
        covers_all=model.covers_all,
        error_all=trial.error(trial.own),
        auc=trial.area_under_curve(trial.linear),
        global_auc=trial.area_under_curve(trial.global_predicted),
        accuracy=trial.share(trial.predicted.argmax(1) == trial.actual) if family.has_classes else None,
    )


def curve_point(mu: float, trial: Trial) -> CurvePoint:
    """Return the held-out coverage and errors at one `mu`. At 1 they are those of the global fit on all rows."""
    if mu == 1:
        trial = replace(trial, rule=np.zeros_like(trial.rule), own=trial.overall)
    return CurvePoint(mu, *_FoldDifference().estimates(trial, trial.covered))


def _rule_figures(model: Model, trial: Trial, final: Run | None, index: int, beyond: float = 0.0) -> RuleFigures:
    """Return the figures of the rule with this index, or with -1 those of the rows that no rule covers.

    Several classes have no rates, no intervals and no standard errors.
    """
    inside, terms = trial[trial.rule == index], model.conditions[index] if index >= 0 else ()
    estimates = _FoldDifference.of(trial, final, [index]).estimates(trial, trial.rule == index, beyond)
    figures = RuleFigures(*estimates, term_errors=(math.nan,) * len(terms), radii=())
    if model.family.has_classes:
        return figures
    if terms and final is None:
        holding = (inside[covered_rows([term], trial.sample.rows.cells)[inside.row]] for term in terms)
        term_errors = tuple(part.error(part.own).value for part in holding)
        figures = replace(figures, term_errors=term_errors, coefficients=refitted(model, trial, index))
    if terms and not model.family.has_events:
        figures = replace(figures, radii=conformal_quantiles(inside.own, inside.weight, inside.cluster))
    observed, bias = inside.observed_rate(model.family.has_events), inside.rate(inside.predicted - inside.actual)
    return replace(figures, observed=observed, predicted=inside.rate(inside.predicted).value, bias=bias)


def _deviance_beyond(model: Model, rows: CodedRows, index: int) -> float:
    """Return the winsorised mean deviance of the equation of the rule at `index`, on the rows that are not its own.

    It is 0 for a rule whose condition has no threshold, and for all rules if they are segments of every row.
    """
    if model.covers_all or not any(split.operator in ("<=", ">") for term in model.conditions[index] for split in term):
        return 0.0
    if not len(rows := rows[applied(model.rule_model, rows.cells, rows.predictors)[0] != index]):
        return 0.0
    linear = applied(as_rule_model([model.rules[index]], model), rows.cells, rows.predictors)[1]
    sizes = np.abs(residuals(model.family, rows, linear))
    return float(np.average(sizes.clip(max=quantile(sizes, 0.99, rows.weight)) ** 2, weights=rows.weight))
