"""Measure a fitted model on new labelled rows: in full, or by one score for model selection."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest

from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_share
from torch_clr.tabular.coding.canonical import Canonical
from torch_clr.tabular.coding.chunks import Chunk, Relations, read_weight
from torch_clr.tabular.coding.coded import Evidence, as_tensor
from torch_clr.tabular.coding.kinds import with_levels_of
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Estimate, Figures, HeldOut, NewRowFigures
from torch_clr.tabular.model.profiles import is_new
from torch_clr.tabular.validation.by_column import with_bands
from torch_clr.tabular.validation.crossfit import figures_of
from torch_clr.tabular.validation.drift import periods_of, refit_residuals, shifts_of
from torch_clr.tabular.validation.folding import Fold, Sample
from torch_clr.tabular.validation.ridge_baseline import baseline_residuals
from torch_clr.tabular.validation.trial import Run, Trial
from torch_clr.tabular.validation.verdict import does_better, is_within

# The ridge baseline and the refit are fitted on the new rows, so they are cross-validated there, in this many folds.
_FOLDS = 10
_VISIBLY_HIGHER = 1.1  # an error has worsened only if it has grown by this factor


def measure_new_rows(model: Model, chunk: Chunk, level: float, within: float | None) -> tuple[NewRowFigures, HeldOut]:
    """Return the model's figures on new labelled rows, and its predictions there.

    The figures tell how many rows the prediction intervals at `level` hold and, if `within` is given, how many are
    predicted to within that tolerance.
    """
    if not len(chunk):
        raise ValueError("the table has no rows whose weight is above zero")
    cells, kept, columns = model.code(chunk.frame, {*model.needed, *chunk.frame.columns}), model, list(model.columns)
    # The ridge baseline can use every column, so it gets the labels that the model did not keep.
    for place, column in enumerate(model.columns):
        if column.unlisted and column.name in chunk.frame:
            columns[place] = with_levels_of(column, chunk.frame[column.name])
            cells[:, place] = columns[place].read(chunk.frame[column.name])
    model = replace(model, columns=tuple(columns))
    rows = model.coded_rows(cells, chunk)
    unused, all_labels = np.zeros(len(columns), bool), all(column.categorical for column in columns)
    copies = Evidence.of(cells, rows.target, rows.weight, rows.exposure, all_labels).original
    table = Canonical(rows, copies, unused, unused, 0, np.zeros(len(model.predictors), bool))
    # The intervals must see a label that the model did not keep as a new one.
    counts = [len(each.levels) if each.kind == "category" else np.inf for each in kept.columns]
    then, relations = _as_at_training(kept, np.where(cells >= counts, -1, cells), chunk)
    sample = Sample.of(rows, table.row_of, relations, 0, model.family)
    everywhere = np.ones(len(sample.rows), bool)
    folds = replace(sample, time=None).folds(_FOLDS, everywhere) or [Fold(everywhere, everywhere)]
    trial = Trial.of(sample, [_run_of(model, sample, fold) for fold in folds])
    inside, cells = trial[trial.covered], np.where(sample.rows.cells >= counts, -1, sample.rows.cells)
    located, held = kept.locate(cells[inside.row], None if chunk.exposure is None else inside.exposure), None
    if model.has_intervals:
        low, high = kept.bounds(located, level).T
        holds, given = (low <= inside.actual) & (inside.actual <= high), ~np.isnan(low)
        held = inside[given].share(holds[given])
    measured, drift = _figures_and_drift(model, trial, then)
    is_close = None if within is None else is_within(inside.predicted, inside.actual, within, model.family)
    figures = NewRowFigures(
        **vars(with_bands(measured, kept, model, trial)),
        **drift,
        error_at_training=then,
        level=level,
        intervals_held=held,
        within=within,
        share_within=None if is_close is None else inside.share(is_close),
        unusual=inside.share(kept.oddness(located) > 1),
        periods=tuple(periods_of(inside, chunk.relations.time)),
        shifts=shifts_of(kept, replace(sample.rows, cells=cells), sample.time),
    )
    return figures, trial.held_out(chunk)


def _figures_and_drift(model: Model, trial: Trial, then: Estimate | None) -> tuple[Figures, dict[str, Any]]:
    """Return the figures, and the fields of `NewRowFigures` that tell of drift from the held-out error `then`.

    A model does not hold the ridge baseline, which reads labels that the model must not keep. So a ridge that is fitted
    on the new rows stands in for it, but only if those rows are like the training rows. Otherwise that ridge would know
    what no model could have known at training, and the global fit takes its place.
    """
    inside = trial[trial.covered]
    error = inside.error(inside.own)
    has_worsened = bool(then and error.low > then.high and error.value > _VISIBLY_HIGHER * then.value)
    if model.family.has_classes:
        return figures_of(model, trial, "new"), {"has_worsened": has_worsened}
    ridge, chance_gain = baseline_residuals(model, trial)
    refits = [refit_residuals(model, trial)[trial.covered], *[ridge[trial.covered]] * has_worsened]
    refit_helps = any(does_better(inside, each) for each in refits)
    refit_error = min(map(inside.error, refits), key=lambda each: each.value)
    drift = {"has_worsened": has_worsened, "refit_helps": refit_helps, "refit_error": refit_error}
    peer = trial.overall if has_worsened or refit_helps else ridge
    return figures_of(model, trial, "new", ridge=(peer, chance_gain)), drift


def _as_at_training(model: Model, cells: np.ndarray, chunk: Chunk) -> tuple[Estimate | None, Relations]:
    """Return the model's held-out error on rows like the chunk's, or None without figures, and the rows' `Relations`.

    `cells` are the chunk's coded cells. The error is that for new units of a panel, or for later dates of a series, if
    most of the rows are such. New units also become the rows' groups, unless the user gave groups or times.
    """
    figures, relations = model.figures, chunk.relations
    if figures is None:
        return None, relations
    name = figures.units
    if name is not None and name in chunk.frame and is_new(model, name, cells[:, model.place(name)]).mean() > 0.5:
        if relations.groups is None and relations.time is None:
            relations = replace(relations, groups=chunk.frame[name].map(str))
        return figures.new_unit_error, relations
    for profile in model.profiles:
        is_series = profile.column == figures.series
        if is_series and profile.ends and (cells[:, model.place(profile.column)] > profile.ends[1]).mean() > 0.5:
            return figures.later_error, relations
    return figures.error, relations


def _run_of(model: Model, sample: Sample, fold: Fold) -> Run:
    """Return the model's run on one fold. Its constants are those of the training rows, if the model has those."""
    run = Run.of(sample, fold, model.rule_model, model.global_model)
    constants = np.array([rule.domain and rule.domain.constant for rule in (*model.rules, model.global_fit)], float)
    if model.family.has_classes or np.isnan(constants).any():
        return run
    return replace(run, constant=constants[run.rule], null=np.full(len(run.rule), constants[-1]))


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


# scikit-learn asks a scorer what it takes: by the first method with metadata routing, and by the second without it.
vars(covered_score).update(get_metadata_routing=_requests, _accept_sample_weight=lambda: True)
