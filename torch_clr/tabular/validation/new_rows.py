"""Measure a fitted model on new labelled rows: in full, or by one score for model selection."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest

from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_share
from torch_clr.tabular.coding.canonical import canonical
from torch_clr.tabular.coding.chunks import Chunk, read_weight
from torch_clr.tabular.coding.coded import Evidence, as_tensor
from torch_clr.tabular.coding.kinds import with_levels_of
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Estimate, HeldOut, NewRowFigures
from torch_clr.tabular.validation.by_column import with_bands
from torch_clr.tabular.validation.crossfit import figures_of, held_out_of
from torch_clr.tabular.validation.estimates import share_estimate
from torch_clr.tabular.validation.folding import Fold, Run, Sample, trial_of
from torch_clr.tabular.validation.verdict import is_within

# The ridge baseline and the constant have to be fitted, so they are cross-validated on these rows, in this many folds.
_FOLDS = 10


def measure_new_rows(model: Model, chunk: Chunk, level: float, within: float | None) -> tuple[NewRowFigures, HeldOut]:
    """Return the model's figures and predictions on these rows, checking intervals at `level` and any tolerance."""
    if not len(chunk):
        raise ValueError("the table has no rows whose weight is above zero")
    cells = model.code(chunk.frame, {*model.needed, *chunk.frame.columns})
    kept, model = model, _with_unlisted_levels(model, chunk.frame)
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
    located = model.locate(sample.rows.cells[inside.row], None if chunk.exposure is None else inside.exposure)

    def share(holds: np.ndarray) -> Estimate:
        return share_estimate(holds, inside.weight, inside.cluster)

    held = None
    if model.figures is not None and not (model.family.has_events or model.family.has_classes):
        low, high = model.bounds(located, level).T
        held = share((low <= inside.actual) & (inside.actual <= high))
    figures = NewRowFigures(
        **vars(with_bands(figures_of(model, sample, runs, "new"), kept, model, sample.rows, trial)),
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


@public("torch_clr.tabular")
def covered_score(
    estimator: Any, X: Any, y: Any, sample_weight: Any = None, *, mu: float | None = None, exposure: Any = None
) -> float:
    """Score the covered rows. Pass it as `scoring=` to scikit-learn's model selection.

    If the rule covers less than `mu` of the rows, the shortfall is charged at the error on the uncovered rows, or at
    the rule's own if that is higher. So covering too little never pays. With metadata routing, it asks for
    `sample_weight` and `exposure`.

    Parameters
    ----------
    estimator : a fitted estimator of this package, or a Pipeline that ends in one
    X, y, sample_weight, exposure : (N, C), (N,), (N,), (N,)
    mu : float, optional
        The coverage to demand. The default is the estimator's own, so fix it to compare different values of `mu`.

    Returns
    -------
    float
        Minus the mean squared error or, for events, counts and amounts, minus the mean deviance.

    Raises
    ------
    ValueError
        If `mu` is not in (0, 1], or the rows are not like those of the fit.
    """
    while isinstance(estimator, Pipeline):
        X, estimator = estimator[:-1].transform(X) if len(estimator) > 1 else X, estimator[-1]
    mu = getattr(estimator, "mu", 1.0) if mu is None else mu
    require_share("mu", mu)
    model = estimator._fitted()
    rows = model.read(X, exposure)
    index, covered = pd.RangeIndex(len(rows.rule)), rows.rule >= 0
    weight = read_weight(sample_weight, index)
    share, actual = weight / weight.sum(), model.target_reader().read(y, index, np.zeros(len(index), bool))
    if model.family.is_quadratic:
        loss = (model.in_units(rows.value) - actual) ** 2
    else:
        loss = model.family.deviance(as_tensor(rows.value), as_tensor(actual)).numpy()
    inside, outside = (share[part] @ loss[part] / (share[part].sum() or np.inf) for part in (covered, ~covered))
    reached = min(share[covered].sum() / mu, 1.0)
    return -float(reached * inside + (1 - reached) * max(inside, outside))


def _requests() -> MetadataRequest:
    request = MetadataRequest(owner="covered_score")
    for name in ("sample_weight", "exposure"):
        request.score.add_request(param=name, alias=True)
    return request


vars(covered_score)["get_metadata_routing"] = _requests
