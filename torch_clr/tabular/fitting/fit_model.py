"""Fit a table from start to end: plan its searches, run them, build the model, and measure it on held-out rows.

The final search, the folds, the curve and the resamples are planned together, and one rule's are searched as a batch.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from torch_clr.families import Normal
from torch_clr.rules.columns import Value
from torch_clr.tabular.coding.chunks import Chunk, ChunkReader
from torch_clr.tabular.coding.coded import CodedCondition, CodedRows
from torch_clr.tabular.coding.kinds import refuse_huge
from torch_clr.tabular.fitting.count_rules import counted_model
from torch_clr.tabular.fitting.find_conditions import ConditionFinder, FoundConditions, Job
from torch_clr.tabular.fitting.training_table import TrainingTable
from torch_clr.tabular.fitting.used_labels import with_used_labels
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import CurvePoint, HeldOut
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.model.residuals import residuals
from torch_clr.tabular.model.rules import Totals
from torch_clr.tabular.validation.by_column import with_bands, with_distributions
from torch_clr.tabular.validation.crossfit import curve_point, figures_of, held_out_of, with_boosting
from torch_clr.tabular.validation.diagnostics import (
    contrasts_of,
    family_notice,
    skew_notice,
    stability_of,
)
from torch_clr.tabular.validation.folding import Fold, Run, Sample, trial_of
from torch_clr.tabular.validation.related import series_column, unit_column
from torch_clr.tabular.validation.verdict import PATH, certify
from torch_clr.tabular.validation.widening import with_intervals, with_later_dates, with_new_units, with_profiles

# A point of the curve runs only as many folds as it takes to hold out this many rows.
_CURVE_ROWS = 1000
_FURTHER_FOLDS = 5  # the most folds that hold out whole units of a panel, or the later rows of a series
# Resamples of fewer rows, groups or stretches of time than this are much the same table, and so look stable.
_LEAST_RESAMPLED = 5
_UNITS = {"at random": "distinct rows", "by group": "groups", "by time": "times"}

# What a search is for: its purpose, its mu and its number.
Key = tuple[str, float, int]


class _Plan:
    """The searches of one fit.

    Attributes
    ----------
    last : Fold
        The final model's searches, one for each of `mus`, see the rows `last.train`. The other rows are kept back.
    folds, folds_at : list of Fold, dict
        The folds, and how many of them are searched at each mu.
    """

    def __init__(self, finder: ConditionFinder) -> None:
        self.finder, self.sample, self.parameters = finder, finder.sample, finder.parameters
        sample, parameters = finder.sample, finder.parameters
        share, count = parameters.kept_back, parameters.folds
        kept = sample.kept_back(share) if share else np.zeros(len(sample.rows), bool)
        # Rows that are kept back give the figures, which leaves only the curve to the folds.
        is_folded = count and (parameters.curve or not share)
        is_too_many = sample.split == "at random" and sample.listed is None and (count or 0) > len(sample.rows)
        folds = sample.folds(count, ~kept) if count and is_folded and not is_too_many else []
        notices, units, resamples = [], _UNITS[sample.split], parameters.resamples or 0
        if count and not share and sample.listed is None and len(folds) < count:
            if sample.split == "at random" or not folds:
                folds, notices = [], [f"No held-out figures: the table has too few {units} for {count} folds."]
            else:
                notices = [f"The table allows only {len(folds)} of the {count} folds {sample.split}."]
        if sample.split == "by group" and any(
            np.isin(sample.cluster[f.test], sample.cluster[f.train]).any() for f in folds
        ):
            notices.append(
                f"The folds from {sample.splitter} split groups between training and testing, which flatters the "
                "figures for new groups. To hold out whole groups, give folds as a number."
            )
        if folds and sample.split == "at random" and sample.listed is None and sample.blocks is not None:
            notices.append(
                f"Near copies were held out together: the table has {sample.cluster.max() + 1:,} independent rows."
            )
        if resamples and len(np.unique(sample.cluster[~kept])) < _LEAST_RESAMPLED:
            resamples = 0
            notices.append(f"No stability figures: the table has too few {units} to resample.")
        self.last, self.folds, self.resamples, self.notices = Fold(~kept, kept), folds, resamples, notices
        self.mus = PATH if parameters.within and parameters.condition is None else (parameters.mu,)
        self.folds_at: dict[float, int] = {}
        if folds:
            few = min(math.ceil(_CURVE_ROWS / np.mean([fold.test.sum() for fold in folds])), len(folds))
            self.folds_at = dict.fromkeys(sorted({*parameters.curve_coverages, parameters.mu} - {1.0}), few)
            self.folds_at |= {} if share else {parameters.mu: len(folds)}

    def jobs(self) -> dict[Key, Job]:
        """Return the searches that can run at once, keyed by purpose, mu and number. The final model's come first."""
        jobs = {("final", mu, 0): Job(self.last.train, mu) for mu in self.mus}
        for mu, count in self.folds_at.items():
            jobs |= {("fold", mu, place): Job(fold.train, mu) for place, fold in enumerate(self.folds[:count])}
        return jobs | (self.resample_jobs(self.mus[0]) if len(self.mus) == 1 else {})

    def resample_jobs(self, mu: float) -> dict[Key, Job]:
        drawn = self.sample.resamples(self.resamples, self.last.train, self.parameters.random_state)
        return {("resample", mu, place): Job(self.last.train, mu, counts) for place, counts in enumerate(drawn)}

    def runs(self, found: dict[Key, FoundConditions], folds: list[Fold], mu: float, final: Run) -> list[Run]:
        """Return the run of each of these folds, whose conditions were `found` at this mu."""
        runs = [self.run(fold, found["fold", mu, at].conditions, final.rule) for at, fold in enumerate(folds)]
        # A fold may cut all the rows into other segments. Each row is then credited to its final segment.
        return [replace(run, rule=final.rule) for run in runs] if self.parameters.max_segments else runs

    def run(self, fold: Fold, conditions: list[CodedCondition], final: np.ndarray | None = None) -> Run:
        """Fit these conditions on the fold's training rows, and return that model's predictions for all rows.

        `final` (n,) is each row's rule in the final model. With it, the fold's rules are renumbered to match those.
        """
        schema, equations, _ = self.finder.fitter.fit(conditions, fold.train)
        family = self.sample.family
        models = equations[:-1].rule_model(conditions, family), equations[-1:].rule_model([], family)
        return Run.of(self.sample.under(schema), fold, *models, final)


def fit_model(
    rows: Chunk,
    named: bool,
    target: str,
    parameters: Parameters,
    progress: bool,
    source: ChunkReader | None = None,
    not_in_conditions: Collection[str] = (),
    classes: tuple[Value, ...] | None = None,
) -> tuple[Model, HeldOut | None]:
    """Return the fitted model, and its held-out predictions or None if no rows were held out.

    `rows` are the whole table, or a sample of `source`. `named` says whether the table's columns had names, and
    `target` is the target's name. The columns in `not_in_conditions` may enter only the equations. `classes` are a
    classifier's labels.
    """
    if rows.frame.shape[1] == 0:
        raise ValueError("the table has no columns besides the target")
    if len(rows) == 0:
        raise ValueError("the table has no rows whose weight is above zero")
    refuse_huge(pd.Series(rows.target, rows.frame.index, name=target), rows.target)
    training = TrainingTable(rows, named, parameters, not_in_conditions, classes)
    sample, finder = training.sample, ConditionFinder(training, target, progress)
    plan = _Plan(finder)
    found, train = finder.find(plan.jobs()), plan.last.train

    mu, certificate = plan.mus[0], None
    if parameters.within:
        path = [plan.run(plan.last, found["final", each, 0].conditions) for each in plan.mus]
        place, certificate = certify(sample, path, plan.mus, parameters)
        mu = plan.mus[place]
        if plan.resamples:
            found |= finder.find(plan.resample_jobs(mu))
    model = counted_model(finder, found["final", mu, 0], train, source or training.table_rows(train), target)

    # From here on, the rows have the predictors that the model kept.
    sample = sample.under(model)
    final = Run.of(sample, plan.last, model.rule_model, model.global_model)
    notices = [*training.notices, *model.notices, *plan.notices]
    notices += training.constraints.notices(model, sample.rows[train], final.linear[train])
    if certificate and not certificate.certified:
        notices.append(certificate.statement)
    if parameters.family == Normal() and model.searched:
        seeks_least_error = not (parameters.objective.compares_equations or model.covers_all)
        notices += family_notice(sample.rows) + (skew_notice(sample.rows) if seeks_least_error else [])
    resampled = [each.conditions for key, each in found.items() if key[0] == "resample"]
    model = replace(
        model,
        notices=tuple(notices),
        certificate=certificate,
        uncovered=_uncovered(model, sample.rows[train], final.rule[train] < 0, final.linear[train]),
        stability=stability_of(model, sample.rows[train], resampled, sample.split) if resampled else None,
        contrasts=contrasts_of(model, sample.rows[train], final.rule[train] >= 0),
    )
    model, trial = with_profiles(model, sample.rows[train]), None
    if plan.last.test.any() or plan.folds:
        model, runs = _measured(model, sample, plan, found, final)
        model = _with_related_rows(with_intervals(model, sample, runs), sample, plan, mu, final)
        trial = trial_of(sample, runs)
    kept = with_distributions(with_used_labels(model, training.rows), model, sample.rows[train], final.rule[train])
    if trial is None or kept.figures is None:
        return kept, None
    figures = with_bands(kept.figures, kept, model, sample.rows, trial)
    return replace(kept, figures=figures), held_out_of(sample, trial, rows)


def _uncovered(model: Model, rows: CodedRows, left: np.ndarray, linear: np.ndarray) -> Totals | None:
    """Return the totals of the rows in the mask `left`, which no rule covers, given each row's `linear` predictor.

    If `rows` are a sample, the totals are scaled to the whole table. The result is None if every row is covered, or if
    the model has no totals.
    """
    if not left.any() or model.global_fit.totals is None:
        return None
    exposure = np.exp(rows.offset)
    sums = np.array([exposure, rows.target, model.in_units(linear + rows.offset)])[:, left] @ rows.weight[left]
    return Totals(*(sums * model.global_fit.totals.exposure / (rows.weight @ exposure)).tolist())


def _measured(
    model: Model, sample: Sample, plan: _Plan, found: dict[Key, FoundConditions], final: Run
) -> tuple[Model, list[Run]]:
    """Return the model with its held-out figures, and the runs that gave them: the folds', or else `final` alone."""
    parameters = plan.parameters
    runs_at = {mu: plan.runs(found, plan.folds[:count], mu, final) for mu, count in plan.folds_at.items()}
    if plan.last.test.any():
        runs = [final]
        figures = figures_of(model, sample, runs, "confirm")
    else:
        runs = runs_at[parameters.mu]
        figures = figures_of(model, sample, runs, "folds", final if model.searched else None)
    if model.covers_all:
        figures = replace(with_boosting(figures, model, sample, runs), max_segments=parameters.max_segments)
    if parameters.curve and runs_at:
        longest = max(runs_at.values(), key=len)
        points = {mu: curve_point(mu, trial_of(sample, each)) for mu, each in (runs_at | {1.0: longest}).items()}
        if figures.source == "folds":
            points[parameters.mu] = CurvePoint(parameters.mu, figures.coverage, figures.error, figures.global_error)
        figures = replace(figures, curve=tuple(point for _, point in sorted(points.items())))
    return replace(model, figures=figures), runs


def _with_related_rows(model: Model, sample: Sample, plan: _Plan, mu: float, final: Run) -> Model:
    """Return the model measured on new units too if its rows are a panel, and on later rows if they are a series."""
    train, parameters, cells = plan.last.train, plan.parameters, sample.rows.cells
    plain = replace(sample, time=None, listed=None)

    def runs_of(related: Sample) -> list[Run]:
        folds = related.folds(min(parameters.folds or _FURTHER_FOLDS, _FURTHER_FOLDS), train)
        jobs = {("fold", mu, at): Job(fold.train, mu) for at, fold in enumerate(folds)}
        given = dict.fromkeys(jobs, FoundConditions(model.conditions, [], []))
        return plan.runs(plan.finder.find(jobs) if model.searched and jobs else given, folds, mu, final)

    if sample.split != "by group" and (name := unit_column(model, sample.rows[train])) is not None:
        units = plain.grouped(cells[:, model.place(name)], parameters.random_state)
        model = with_new_units(model, units, name, runs_of(units))
    residual = residuals(model.family, sample.rows, final.global_linear)
    if sample.split == "at random" and (name := series_column(model, sample.rows, residual)) is not None:
        series = plain.in_time(np.unique(cells[:, model.place(name)], return_inverse=True)[1])
        model = with_later_dates(model, series, name, runs_of(series))
    return model
