"""Tell how new rows differ from the training rows: whether a refit helps, in which periods, and in which columns."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.kinds import UNLISTED, infer_column
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import ColumnShift, Period
from torch_clr.tabular.model.residuals import residuals
from torch_clr.tabular.validation.estimates import UNKNOWN, bands_of, error_estimate, rate_estimate
from torch_clr.tabular.validation.folding import Run, Sample, Trial, rises_with
from torch_clr.tabular.validation.ridge_baseline import BaselineDesign, RidgeBaseline

_MOST_PERIODS = 12
# So many columns are listed, of those that moved by this many standard deviations and this many standard errors.
_MOST_SHIFTS, _LEAST_SHIFT, _STANDARD_ERRORS = 5, 0.2, 3.0


def refit_residuals(model: Model, sample: Sample, runs: Sequence[Run]) -> np.ndarray:
    """Return the residuals of a refit of the model's own terms, with each fold's test rows predicted by the others.

    The refit is a ridge regression that starts from the model's predictions. It has no column that the model lacks, so
    it gains only where the coefficients have become wrong.
    """
    rows, family, (linear, rule) = sample.rows, sample.family, (runs[0].linear, runs[0].rule)
    is_used = np.any([each.slopes for each in (*model.rules, model.fallback)], axis=0)
    terms = np.column_stack([rows.predictors[:, is_used], rule[:, None] == np.unique(rule)[1:]])
    design = BaselineDesign.on([np.ones(len(rows)), *terms.T], [], rows.weight)
    fits = (RidgeBaseline.of(design, rows, run.fold.train, sample.cluster, family, linear) for run in runs)
    return np.concatenate(
        [residuals(family, rows, fit.predicted)[run.fold.test] for fit, run in zip(fits, runs, strict=True)]
    )


def periods_of(sample: Sample, inside: Trial, time: pd.Series) -> tuple[Period, ...]:
    """Return the error and the bias of the covered rows, `inside`, in each period of the table's `time`.

    Neighbouring periods are joined if they are many, or have few rows.
    """
    assert sample.time is not None
    column, coded = infer_column(time, np.ones(len(time)))
    values, ranks, periods = np.unique(coded), sample.time[inside.row], []
    if not len(ranks):
        return ()
    is_few = len(np.unique(ranks)) <= _MOST_PERIODS
    band = bands_of(ranks, inside.weight, np.unique(ranks) if is_few else _MOST_PERIODS)
    for each in np.unique(band):
        # Within its own period, a row is one observation.
        part, own = replace(inside, cluster=inside.row)[band == each], ranks[band == each]
        bias = UNKNOWN if sample.family.has_classes else rate_estimate(part.predicted - part.actual, part)
        ends = column.decode(values[own.min()]), column.decode(values[own.max()])
        periods.append(
            Period(*ends, int(np.isin(sample.row_of, part.row).sum()), error_estimate(part.own, part.weight), bias)
        )
    return tuple(periods)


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
            size = (now - profile.mean) / profile.spread
            shifts.append(
                ColumnShift(column.name, "commonest" if column.categorical else "mean", profile.mean, now, size)
            )
    least = max(_LEAST_SHIFT, _STANDARD_ERRORS * np.sqrt(1 / len(rows) + 1 / model.rows))
    return tuple(
        sorted((each for each in shifts if abs(each.size) >= least), key=lambda each: -abs(each.size))[:_MOST_SHIFTS]
    )
