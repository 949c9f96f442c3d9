"""Fit gradient boosting in the same folds, to show what a model that need not be readable achieves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

from torch_clr.tabular.coding.coded import as_tensor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.validation.folding import Fold, Sample

_MOST_LEVELS = 255  # that scikit-learn takes as categories
_MOST_TREES = 500
# With fewer rows, or fewer of the rarer outcome, too few can be set aside to stop early on.
_LEAST_ROWS, _LEAST_EVENTS = 40, 10


def boosted_values(sample: Sample, schema: Schema, folds: Sequence[Fold]) -> np.ndarray | None:
    """Return gradient boosting's linear predictor for each fold's test rows, or None if it can't be fitted."""
    rows, family, values = sample.rows, sample.family, []
    is_category = np.array([0 < len(column.levels) < _MOST_LEVELS for column in schema.columns], bool)
    exposure, target = np.exp(rows.offset), rows.target
    settings: dict[str, Any] = {"max_iter": _MOST_TREES, "early_stopping": True, "random_state": 0}
    for fold in folds:
        train = fold.train
        has_cells = ~np.isnan(rows.cells[train]).all(0)
        rarer = np.count_nonzero(target[train] != np.median(target[train]))
        if train.sum() < _LEAST_ROWS or rarer < _LEAST_EVENTS or not has_cells.any():
            return None
        cells, weight = rows.cells[:, has_cells], (rows.weight * exposure)[train]
        settings["categorical_features"] = is_category[has_cells]
        if family.has_events and np.isin(target, (0, 1)).all():
            booster, wanted = HistGradientBoostingClassifier(**settings), target
        elif family.takes_exposure:
            # The Poisson loss estimates the mean of any target that is not negative.
            booster, wanted = HistGradientBoostingRegressor(loss="poisson", **settings), target / exposure
        elif family.is_quadratic:
            booster, wanted = HistGradientBoostingRegressor(**settings), family.link(as_tensor(target)).numpy()
        else:
            return None
        with threadpool_limits(1, "openmp"):
            booster.fit(cells[train], wanted[train], weight / weight.mean())
            predicted = getattr(booster, "decision_function", booster.predict)(cells[fold.test])
        values.append(np.log(predicted) if family.takes_exposure else predicted)
    return np.concatenate(values)
