"""The peer that can't be read: gradient boosting with a small step and early stopping, in a model's own folds."""

from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from torch_clr.tabular.coding.coded import as_tensor
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Figures
from torch_clr.tabular.model.residuals import residuals
from torch_clr.tabular.validation.folding import Sample
from torch_clr.tabular.validation.trial import Trial

_MOST_LEVELS = 255  # that scikit-learn takes as categories
_SETTINGS = {
    "learning_rate": 0.06,
    "max_iter": 1000,
    "early_stopping": True,
    "n_iter_no_change": 15,
    "min_samples_leaf": 10,
    "l2_regularization": 5.0,
    "max_features": 0.6,
    "tol": 1e-12,
    "random_state": 0,
}
_FEWEST_LEAVES, _MOST_LEAVES = 8, 31  # between these, a tree has a third of the root of the number of rows
_WATCHED = 6  # one in this many of the training rows tells when to stop
# With fewer rows, or fewer of the rarer outcome, too few can be set aside to stop early on.
_LEAST_ROWS, _LEAST_EVENTS = 32, 8


def with_boosting(figures: Figures, model: Model, trial: Trial) -> Figures:
    """Return the figures with the error and the AUC of gradient boosting in the trial's folds.

    They stay as they are if the family has no such loss, or if a fold has too little to fit.
    """
    # This import is slow, and most fits never need it.
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    rows, family, values = trial.sample.rows, model.family, []
    is_category = np.array([0 < len(column.levels) < _MOST_LEVELS for column in model.columns], bool)
    exposure, target = np.exp(rows.offset), rows.target
    has_labels = family.has_classes or (family.has_events and np.isin(target, (0, 1)).all())
    if not (has_labels or family.takes_exposure or family.is_quadratic):
        return figures
    wanted = family.link(as_tensor(target)).numpy() if family.is_quadratic else target / exposure
    weight = rows.weight * exposure / np.mean(rows.weight * exposure)
    for fold in (run.fold for run in trial.runs):
        watched = _watched(trial.sample, fold.train)
        fitted = fold.train & ~watched
        has_cells = ~np.isnan(rows.cells[fitted]).all(0)
        rarer = np.count_nonzero(target[fitted] != np.median(target[fitted]))
        lacks_label = has_labels and len(np.unique(target[fitted])) < len(model.classes or (0, 1))
        if fitted.sum() < _LEAST_ROWS or rarer < _LEAST_EVENTS or lacks_label or not has_cells.any():
            return figures
        leaves = int(np.clip(fitted.sum() ** 0.5 / 3, _FEWEST_LEAVES, _MOST_LEAVES))
        settings: dict[str, Any] = {"categorical_features": is_category[has_cells], "max_leaf_nodes": leaves}
        # The Poisson loss estimates the mean of any target that is not negative. Its penalty is in the target's units.
        scale = float(np.average(wanted[fitted], weights=weight[fitted])) if family.takes_exposure else 1.0
        settings |= _SETTINGS | ({"loss": "poisson"} if family.takes_exposure else {})
        booster = (HistGradientBoostingClassifier if has_labels else HistGradientBoostingRegressor)(**settings)
        cells, z = rows.cells[:, has_cells], wanted / scale
        stop = {"X_val": cells[watched], "y_val": z[watched], "sample_weight_val": weight[watched]}
        with threadpool_limits(1, "openmp"):
            booster.fit(cells[fitted], z[fitted], weight[fitted], **stop)
            predicted = getattr(booster, "decision_function", booster.predict)(cells[fold.test])
        values.append(np.log(predicted * scale) if family.takes_exposure else predicted)
    error = trial.error(residuals(family, trial.rows, linear := np.concatenate(values)))
    return replace(figures, boosted_error=error, boosted_auc=trial.area_under_curve(linear))


def _watched(sample: Sample, train: np.ndarray) -> np.ndarray:
    """Return the mask of the `train` rows that are set aside for early stopping: whole clusters, if possible."""
    labels = sample.cluster if len(np.unique(sample.cluster[train])) >= 2 * _WATCHED else np.arange(len(train))
    return train & np.isin(labels, np.unique(labels[train])[::_WATCHED])
