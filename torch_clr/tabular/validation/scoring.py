"""A score for model selection that knows about coverage."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest

from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_share
from torch_clr.tabular.coding.chunks import read_weight
from torch_clr.tabular.coding.coded import as_tensor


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
