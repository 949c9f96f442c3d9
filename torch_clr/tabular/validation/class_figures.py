"""The held-out figures of a model of several classes, which has no rates, no intervals and no standard errors."""

import math
from collections.abc import Sequence

import numpy as np

from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Figures, RuleFigures, Source
from torch_clr.tabular.validation.estimates import error_estimate, share_estimate
from torch_clr.tabular.validation.folding import Run, Sample, trial_of
from torch_clr.tabular.validation.verdict import verdict


def class_figures(model: Model, sample: Sample, runs: Sequence[Run], source: Source) -> Figures:
    """Return the model's `Figures`. Its segments cover all rows, and are judged against the global fit alone."""
    trial, rules = trial_of(sample, runs), []
    for place, rule in enumerate(model.rules):
        inside = trial[trial.rule == place]
        coverage = share_estimate(trial.rule == place, trial.weight, trial.cluster)
        errors = (error_estimate(each, inside.weight, inside.cluster) for each in (inside.own, inside.overall))
        rules.append(RuleFigures(coverage, next(errors), next(errors), (math.nan,) * len(rule.terms), ()))
    error, overall, constant = (
        error_estimate(each, trial.weight, trial.cluster) for each in (trial.own, trial.overall, trial.constant)
    )
    judged, reason = verdict(trial, trial.overall, 0.0, needs_slopes=False, is_quadratic=False)
    return Figures(
        folds=len(runs) if source == "folds" else 1,
        rows=int(np.isin(sample.row_of, trial.row).sum()),
        verdict=judged,
        coverage=share_estimate(trial.covered, trial.weight, trial.cluster),
        error=error,
        global_error=overall,
        global_error_all=overall,
        rules=tuple(rules),
        curve=(),
        plain_error=overall,
        constant_error=constant,
        constant_error_all=error_estimate(trial.null, trial.weight, trial.cluster),
        reason=reason,
        source=source,
        split=f"from {sample.splitter}" if sample.splitter and source == "folds" else sample.split,
        error_all=error,
        covers_all=True,
        accuracy=share_estimate(trial.predicted.argmax(1) == trial.actual, trial.weight, trial.cluster),
    )
