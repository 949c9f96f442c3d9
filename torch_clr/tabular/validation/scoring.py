"""A score for model selection that knows about coverage."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline

from torch_clr.support.checks import require_share
from torch_clr.tabular.coding.frames import read_target, read_weight


def covered_score(estimator: Any, X: Any, y: Any, sample_weight: Any = None, *, mu: float | None = None) -> float:
    """Minus the mean squared error on the covered rows. Pass it as `scoring=` to scikit-learn's model selection.

    If the rule covers less than `mu` of the rows, the shortfall is charged at the error of the global fit on the
    uncovered rows, or at the rule's own if that is higher. So covering too little never pays.

    Parameters
    ----------
    estimator : a fitted ConditionalRegressor, or a Pipeline that ends in one
    X, y, sample_weight : (N, C), (N,), (N,)
    mu : float, optional
        The coverage to demand. The default is the estimator's own, so fix it to compare different values of `mu`.
    """
    while isinstance(estimator, Pipeline):
        X, estimator = estimator[:-1].transform(X) if len(estimator) > 1 else X, estimator[-1]
    mu = estimator.mu if mu is None else mu
    require_share("mu", mu)
    match, prediction = estimator._fitted().apply(X)
    rows = pd.RangeIndex(len(match))
    weight = read_weight(sample_weight, rows)
    share, loss = weight / weight.sum(), (prediction - read_target(y, rows)) ** 2
    inside, outside = (share[part] @ loss[part] / (share[part].sum() or np.inf) for part in (match >= 0, match < 0))
    reached = min(share[match >= 0].sum() / mu, 1.0)
    return -float(reached * inside + (1 - reached) * max(inside, outside))
