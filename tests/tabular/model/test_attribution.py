from itertools import product
from math import comb

import numpy as np
import pandas as pd
import pytest


def brute_force(estimator, row, baseline):
    """Shapley's formula over every mixture of two one-row frames."""
    masks = np.array(list(product([False, True], repeat=row.shape[1])))
    pair = pd.concat([baseline, row])
    mixtures = {name: pair[name].iloc[masks[:, place].astype(int)].array for place, name in enumerate(row)}
    worth, sizes, d = estimator.predict(pd.DataFrame(mixtures)), masks.sum(1), row.shape[1]
    weights = np.array([1 / (d * comb(d - 1, size)) for size in range(d)])
    return np.array([(worth[has] - worth[~has]) @ weights[sizes[~has]] for has in masks.T])


def test_values_match_brute_force(awkward_fit):
    estimator, frame = awkward_fit
    rows, background = frame.groupby(estimator.segment_of(frame)).head(3), frame[-2:]
    explanation = estimator.explain(rows, background)
    expected = [[brute_force(estimator, rows[i : i + 1], background[j : j + 1]) for j in (0, 1)] for i in range(9)]
    np.testing.assert_allclose(explanation.values, np.mean(expected, axis=1), rtol=0, atol=1e-10)
    np.testing.assert_allclose(explanation.base_value, estimator.predict(background).mean())
    assert explanation.names == tuple(map(str, frame))


def test_the_default_baseline_is_the_typical_row(planted_fit):
    estimator, frame, _, _ = planted_fit
    typical = {name: frame[name].sort_values().iloc[149] for name in ("size", "depth", "day")}
    typical |= {name: frame[name].mode()[0] for name in ("city", "flag")}
    explanation = estimator.explain(frame)
    np.testing.assert_array_equal(explanation.values, estimator.explain(frame, pd.DataFrame([typical])).values)
    np.testing.assert_allclose(explanation.base_value + explanation.values.sum(1), estimator.predict(frame))


def test_each_column_acts_through_its_own_role(planted_fit):
    estimator, frame, _, _ = planted_fit
    explanation = estimator.explain(frame)
    np.testing.assert_allclose(explanation.through_condition + explanation.through_coefficients, explanation.values)
    for place, name in enumerate(explanation.names):
        if name not in estimator.model_.in_conditions:
            assert not explanation.through_condition[:, place].any()
        if not any(name in label for label in estimator.predictor_names_):
            assert not explanation.through_coefficients[:, place].any()
    assert explanation.through_condition[:, explanation.names.index("city")].any()


def test_conversion_to_shap(planted_fit):
    pytest.importorskip("shap")
    estimator, frame, _, _ = planted_fit
    converted = estimator.explain(frame).to_shap(frame)
    assert converted.feature_names == list(frame)
    np.testing.assert_allclose(converted.values.sum(1) + converted.base_values, estimator.predict(frame))
