"""Fit a table from start to end: plan its searches, run them, build the model, and measure it on held-out rows.

The final search, the folds, the curve and the resamples are planned together, and one rule's are searched as a batch.
"""

import math
from dataclasses import replace
from itertools import chain

import numpy as np

from torch_clr.families import Normal
from torch_clr.tabular.coding.chunks import ChunkReader
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.fitting.count_rules import counted_model
from torch_clr.tabular.fitting.find_conditions import ConditionFinder, Job, own_condition
from torch_clr.tabular.fitting.training_table import TrainingTable
from torch_clr.tabular.fitting.used_labels import with_used_labels
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Certificate, CurvePoint, Figures, HeldOut
from torch_clr.tabular.model.residuals import residuals
from torch_clr.tabular.model.rules import Totals
from torch_clr.tabular.validation.boosting import with_boosting
from torch_clr.tabular.validation.by_column import with_bands, with_distributions
from torch_clr.tabular.validation.crossfit import curve_point, figures_of
from torch_clr.tabular.validation.diagnostics import (
    contrasts_of,
    family_notice,
    skew_notice,
    stability_of,
)
from torch_clr.tabular.validation.folding import Fold, Sample
from torch_clr.tabular.validation.related import series_column, unit_column
from torch_clr.tabular.validation.trial import Run, Trial
from torch_clr.tabular.validation.verdict import PATH, certify
from torch_clr.tabular.validation.widening import with_intervals, with_later_dates, with_new_units, with_profiles

# A point of the curve runs only as many folds as it takes to hold out this many rows.
_CURVE_ROWS = 1000
_FURTHER_FOLDS = 5  # the most folds that hold out whole units of a panel, or the later rows of a series
# Resamples of fewer rows, groups or stretches of time than this are much the same table, and so look stable.
_LEAST_RESAMPLED = 5
_UNITS = {"at random": "distinct rows", "by group": "groups", "by time": "times"}


class _Plan:
    """The searches of one fit, which run as one batch, and the models that their conditions give.

    Attributes
    ----------
    last : Fold
        The final model's searches see the rows `last.train`. The other rows are kept back.
    finals, resamples : list of Job
        The final model's searches, one for each mu that it may have, and those of the resamples.
    folds : dict
        The searches of the folds at each mu.
    found : dict
        The conditions of each search that has run.
    """

    def __init__(self, table: TrainingTable, progress: bool) -> None:
        self.sample, self.parameters = sample, parameters = table.sample, table.parameters
        share, self.notices = parameters.kept_back, list[str]()
        kept = sample.kept_back(share) if share else np.zeros(len(sample.rows), bool)
        self.last, self.folds = Fold(~kept, kept), {}
        self.finder = ConditionFinder(table, progress, own_condition(table, ~kept))
        mus = PATH if parameters.within and parameters.condition is None else (parameters.mu,)
        self.finals = [Job(self.last, mu) for mu in mus]
        # Rows that are kept back give the figures, which leaves only the curve to the folds.
        if parameters.folds and (parameters.curve or not share) and (folds := self._folds(parameters.folds)):
            few = math.ceil(_CURVE_ROWS / np.mean([fold.test.sum() for fold in folds]))
            counts = dict.fromkeys(sorted({*parameters.curve_coverages, parameters.mu} - {1.0}), few)
            counts |= {} if share else {parameters.mu: len(folds)}
            self.folds = {mu: [Job(fold, mu) for fold in folds[:count]] for mu, count in counts.items()}
        self._draws = parameters.resamples or 0
        if self._draws and len(np.unique(sample.cluster[~kept])) < _LEAST_RESAMPLED:
            self._draws = 0
            self.notices.append(f"No stability figures: the table has too few {_UNITS[sample.split]} to resample.")
        self.resamples = self._resamples(mus[0]) if len(mus) == 1 else []
        self.found = self.finder.find([*self.finals, *chain(*self.folds.values()), *self.resamples])

    def certified(self) -> tuple[Job, Certificate]:
        """Return the final search whose rule keeps the tolerance best, with its certificate. Then run its resamples."""
        certificate = certify(self.sample, {job.mu: self._run(job) for job in self.finals}, self.parameters)
        self.resamples = self._resamples(certificate.mu)
        self.found |= self.finder.find(self.resamples)
        return next(job for job in self.finals if job.mu == certificate.mu), certificate

    def trial(self, sample: Sample, jobs: list[Job], final: Run) -> Trial:
        """Return the held-out predictions of these searches, with their rules numbered as in the `final` run."""
        runs = map(self._run, jobs)
        if self.parameters.max_segments:
            # A fold may cut all the rows into other segments. Each row is then credited to its final segment.
            return Trial.of(sample, [replace(run, rule=final.rule) for run in runs])
        return Trial.of(sample, [run.numbered_as(final, sample.rows.weight) for run in runs])

    def further_trial(self, sample: Sample, mu: float, final: Run) -> Trial:
        """Return the covered entries of a few more folds, of a `sample` that relates the rows in another way.

        There are none if the sample allows no fold, as when nearly all rows have the first date.
        """
        folds = sample.folds(min(self.parameters.folds or _FURTHER_FOLDS, _FURTHER_FOLDS), self.last.train)
        if not (jobs := [Job(fold, mu) for fold in folds]):
            return Trial.of(sample, [final])[np.arange(0)]
        self.found |= self.finder.find(jobs)
        trial = self.trial(sample, jobs, final)
        return trial[trial.covered]

    def _run(self, job: Job) -> Run:
        """Fit the job's conditions on its fold's training rows, and return that model's predictions for all rows."""
        conditions = self.found[job].conditions
        equations = self.finder.fitter.fit(conditions, job.fold.train)
        models = equations.rule_models(conditions, self.sample.family)
        return Run.of(self.sample.under(equations.schema), job.fold, *models)

    def _resamples(self, mu: float) -> list[Job]:
        drawn = self.sample.resamples(self._draws, self.last.train, self.parameters.random_state)
        return [Job(self.last, mu, counts) for counts in drawn]

    def _folds(self, count: int) -> list[Fold]:
        """Return up to `count` folds of the rows that are not kept back, and add the notices on those folds."""
        sample, is_random = self.sample, self.sample.split == "at random" and self.sample.listed is None
        folds = [] if is_random and count > len(sample.rows) else sample.folds(count, self.last.train)
        if len(folds) < count and sample.listed is None and not self.last.test.any():
            if is_random or not folds:
                units = _UNITS[sample.split]
                self.notices.append(f"No held-out figures: the table has too few {units} for {count} folds.")
                return []
            self.notices.append(f"The table allows only {len(folds)} of the {count} folds {sample.split}.")
        splits_clusters = any(np.isin(sample.cluster[each.test], sample.cluster[each.train]).any() for each in folds)
        if sample.split == "by group" and splits_clusters:
            self.notices.append(
                f"The folds from {sample.splitter} split groups between training and testing, which flatters the "
                "figures for new groups. To hold out whole groups, give folds as a number."
            )
        if folds and is_random and sample.blocks is not None:
            rows = sample.cluster.max() + 1
            self.notices.append(f"Near copies were held out together: the table has {rows:,} independent rows.")
        return folds


def fit_model(table: TrainingTable, progress: bool, source: ChunkReader | None) -> tuple[Model, HeldOut | None]:
    """Return the fitted model, and its held-out predictions or None if no rows were held out.

    The `table` is the whole of the user's, or a sample of `source`.
    """
    plan, parameters = _Plan(table, progress), table.parameters
    job, certificate = plan.certified() if parameters.within else (plan.finals[0], None)
    model, train = counted_model(plan.finder, job, plan.found[job], source), plan.last.train

    # From here on, the rows have the predictors that the model kept.
    sample = table.sample.under(model)
    final = Run.of(sample, plan.last, model.rule_model, model.global_model)
    rows, rule, linear = sample.rows[train], final.rule[train], final.linear[train]
    notices = [*table.notices, *model.notices, *plan.notices, *table.constraints.notices(model, rows, linear)]
    if certificate and not certificate.certified:
        notices.append(certificate.statement)
    if parameters.family == Normal() and model.searched:
        seeks_least_error = not (parameters.objective.compares_equations or model.covers_all)
        notices += family_notice(sample.rows) + (skew_notice(sample.rows) if seeks_least_error else [])
    resampled = [plan.found[each].conditions for each in plan.resamples]
    model = replace(
        with_profiles(model, rows),
        notices=tuple(notices),
        certificate=certificate,
        uncovered=_uncovered(model, rows, rule < 0, linear),
        stability=stability_of(model, rows, resampled, sample.split) if resampled else None,
        contrasts=contrasts_of(model, rows, rule >= 0),
    )
    trial = None
    if plan.last.test.any() or plan.folds:
        figures, trial = _measured(model, sample, plan, final)
        model = _with_related_rows(with_intervals(replace(model, figures=figures), trial), sample, plan, job.mu, final)
    kept = with_distributions(with_used_labels(model, table.rows), model, rows, rule)
    if trial is None or kept.figures is None:
        return kept, None
    return replace(kept, figures=with_bands(kept.figures, kept, model, trial)), trial.held_out(table.chunk)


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


def _measured(model: Model, sample: Sample, plan: _Plan, final: Run) -> tuple[Figures, Trial]:
    """Return the model's held-out figures, and the trial that gave them: of the kept-back rows, or of the folds."""
    parameters, trials = plan.parameters, {mu: plan.trial(sample, jobs, final) for mu, jobs in plan.folds.items()}
    if plan.last.test.any():
        figures = figures_of(model, trial := Trial.of(sample, [final]), "confirm")
    else:
        figures = figures_of(model, trial := trials[parameters.mu], "folds", final if model.searched else None)
    if model.covers_all:
        figures = replace(with_boosting(figures, model, trial), max_segments=parameters.max_segments)
    if parameters.curve and trials:
        points = {mu: curve_point(mu, each) for mu, each in (trials | {1.0: max(trials.values(), key=len)}).items()}
        if figures.source == "folds":
            points[parameters.mu] = CurvePoint(parameters.mu, figures.coverage, figures.error, figures.global_error)
        figures = replace(figures, curve=tuple(point for _, point in sorted(points.items())))
    return figures, trial


def _with_related_rows(model: Model, sample: Sample, plan: _Plan, mu: float, final: Run) -> Model:
    """Return the model measured on new units too if its rows are a panel, and on later rows if they are a series."""
    train, rows, plain = plan.last.train, sample.rows, replace(sample, time=None, listed=None)
    if sample.split != "by group" and (name := unit_column(model, rows[train], final.global_linear[train])) is not None:
        units = plain.grouped(rows.cells[:, model.place(name)], plan.parameters.random_state)
        model = with_new_units(model, name, plan.further_trial(units, mu, final))
    residual = residuals(model.family, rows, final.global_linear)
    if sample.split == "at random" and (name := series_column(model, rows, residual)) is not None:
        series = plain.in_time(np.unique(rows.cells[:, model.place(name)], return_inverse=True)[1])
        model = with_later_dates(model, name, plan.further_trial(series, mu, final))
    return model
