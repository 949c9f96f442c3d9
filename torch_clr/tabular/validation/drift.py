"""Tell how new rows differ from the training rows: whether a refit helps, in which periods, and in which columns."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.kinds import UNLISTED, infer_column
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import ColumnShift, Period
from torch_clr.tabular.model.residuals import residuals
from torch_clr.tabular.validation.estimates import UNKNOWN, bands_of, wide_edges
from torch_clr.tabular.validation.folding import rises_with
from torch_clr.tabular.validation.ridge_baseline import RidgeBaseline
from torch_clr.tabular.validation.trial import Trial

_MOST_PERIODS = 12
# So many columns are listed, of those that moved by this many standard deviations and this many standard errors.
_MOST_SHIFTS, _LEAST_SHIFT, _STANDARD_ERRORS = 5, 0.2, 3.0


def refit_residuals(model: Model, trial: Trial) -> np.ndarray:
    """Return the residuals of a refit of the model's own terms, with each fold's test rows predicted by the others.

    The refit is a ridge regression that starts from the model's predictions. It has no column that the model lacks, so
    it gains only where the coefficients have become wrong.
    """
    rows, linear, rule = trial.sample.rows, trial.runs[0].linear, trial.runs[0].rule
    is_used = np.any([each.slopes for each in (*model.rules, model.fallback)], axis=0)
    ridge = RidgeBaseline(trial.sample, [*rows.predictors.T[is_used], *(rule == np.unique(rule)[1:, None])], [])
    values = [ridge.fit(run.fold.train, linear)[0][run.fold.test] for run in trial.runs]
    return residuals(model.family, trial.rows, np.concatenate(values))


def periods_of(inside: Trial, time: pd.Series | None) -> Iterator[Period]:
    """Yield the error and the bias of the covered rows, `inside`, in each period of the table's `time`, if it has one.

    Neighbouring periods are joined if they are many, or have few rows.
    """
    if time is None or inside.sample.time is None or not len(inside):
        return
    column, coded = infer_column(time, np.ones(len(time)))
    values, ranks = np.unique(coded), inside.sample.time[inside.row]
    band = np.searchsorted(wide_edges(ranks, np.unique(ranks)), ranks)
    band = band if len(np.unique(ranks)) <= _MOST_PERIODS else bands_of(ranks, inside.weight, _MOST_PERIODS)
    for mask in (band == each for each in np.unique(band)):
        # Within its own period, a row is one observation.
        part, ends = replace(inside, cluster=inside.row)[mask], values[[ranks[mask].min(), ranks[mask].max()]]
        bias = UNKNOWN if inside.sample.family.has_classes else part.rate(part.predicted - part.actual)
        yield Period(column.decode(ends[0]), column.decode(ends[1]), part.table_rows, part.error(part.own), bias)


def shifts_of(model: Model, rows: CodedRows, time: np.ndarray | None) -> tuple[ColumnShift, ...]:
    """Return the largest clear shifts from training to these `rows`, in the columns that the model reads.

    The mean of a date, or of a column that rises with the rows' `time`, is expected to move and is not reported.
    Nor is that of the column that names a panel's units.
    """
    shifts = []
    for profile in model.profiles:
        column = model.column(profile.column)
        given = rows.cells[:, model.place(column.name)]
        before, now = column.missing / model.rows, float(np.mean(np.isnan(given)))
        spread = np.sqrt(max(before * (1 - before), now * (1 - now)))
        shifts.append(ColumnShift(column.name, "missing", before, now, float((now - before) / (spread or 1))))
        present = ~np.isnan(cells := column.within_fences(given))
        is_time = column.kind == "date" or (time is not None and rises_with(cells, time))
        is_unit = model.figures is not None and column.name == model.figures.units
        if present.any() and profile.spread and not (is_time or is_unit) and column.typical != UNLISTED:
            values = cells == column.code(column.typical) if column.categorical else cells
            now = float(np.average(values[present], weights=rows.weight[present]))
            measure: Literal["commonest", "mean"] = "commonest" if column.categorical else "mean"
            shifts.append(ColumnShift(column.name, measure, profile.mean, now, (now - profile.mean) / profile.spread))
    least = max(_LEAST_SHIFT, _STANDARD_ERRORS * np.sqrt(1 / len(rows) + 1 / model.rows))
    shifts.sort(key=lambda each: -abs(each.size))
    return tuple(each for each in shifts[:_MOST_SHIFTS] if abs(each.size) >= least)
