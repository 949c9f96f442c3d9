"""Measure a fitted model on new labelled rows."""

from dataclasses import replace

import numpy as np
import pandas as pd

from torch_clr.tabular.coding.canonical import canonical
from torch_clr.tabular.coding.chunks import Chunk
from torch_clr.tabular.coding.coded import Evidence
from torch_clr.tabular.coding.kinds import with_levels_of
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Estimate, HeldOut, NewRowFigures
from torch_clr.tabular.validation.crossfit import figures_of, held_out_of
from torch_clr.tabular.validation.estimates import share_estimate
from torch_clr.tabular.validation.folding import Fold, Run, Sample, trial_of
from torch_clr.tabular.validation.tolerance import is_within

# The ridge baseline and the constant have to be fitted, so they are cross-validated on these rows, in this many folds.
_FOLDS = 10


def measure_new_rows(model: Model, chunk: Chunk, level: float, within: float | None) -> tuple[NewRowFigures, HeldOut]:
    """Return the model's figures and predictions on these rows, checking intervals at `level` and any tolerance."""
    if not len(chunk):
        raise ValueError("the table has no rows whose weight is above zero")
    cells = model.code(chunk.frame, {*model.needed, *chunk.frame.columns})
    model = _with_unlisted_levels(model, chunk.frame)
    for place, column in enumerate(model.columns):
        if column.unlisted and column.name in chunk.frame:
            cells[:, place] = column.read(chunk.frame[column.name])
    rows = model.coded_rows(cells, chunk)
    unused = np.zeros(len(model.columns), bool)
    all_labels = all(column.categorical for column in model.columns)
    copies = Evidence.of(cells, rows.target, rows.weight, rows.exposure, all_labels).original
    table = canonical(rows, copies, unused, unused, 0, np.zeros(len(model.predictors), bool))
    sample = Sample.of(rows, table.row_of, chunk.relations, 0, model.family)
    everywhere = np.ones(len(sample.rows), bool)
    folds = replace(sample, time=None).folds(_FOLDS, everywhere) or [Fold(everywhere, everywhere)]
    models = model.rule_model, model.global_model
    runs = [Run.of(sample, fold, *models) for fold in folds]
    trial = trial_of(sample, runs)
    inside = trial[trial.covered]
    located = model.locate(sample.rows.cells[inside.row], inside.exposure)

    def share(holds: np.ndarray) -> Estimate:
        return share_estimate(holds, inside.weight, inside.cluster)

    held = None
    if model.figures is not None and not model.family.has_events:
        low, high = model.bounds(located, level).T
        held = share((low <= inside.actual) & (inside.actual <= high))
    figures = NewRowFigures(
        **vars(figures_of(model, sample, runs, "new")),
        level=level,
        intervals_held=held,
        within=within,
        share_within=None
        if within is None
        else share(is_within(inside.predicted, inside.actual, within, model.family)),
        unusual=share(model.oddness(located) > 1),
    )
    return figures, held_out_of(sample, trial, chunk)


def _with_unlisted_levels(model: Model, frame: pd.DataFrame) -> Model:
    """Return the model with the new rows' labels that it did not keep, so that the baseline can use every column."""
    columns = (
        with_levels_of(each, frame[each.name]) if each.unlisted and each.name in frame else each
        for each in model.columns
    )
    return replace(model, columns=tuple(columns))
