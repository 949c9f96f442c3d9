"""Exact Shapley values of a fitted model, by the table's own columns."""

from typing import Any

import numpy as np

from torch_clr.explain.explanation import RuleExplanation
from torch_clr.explain.rule_lists import rule_model_shapley
from torch_clr.tabular.coding.coded import input_tensors
from torch_clr.tabular.model.fitted import Model


def explain_rows(model: Model, table: Any, baseline: Any) -> RuleExplanation[np.ndarray]:
    """Explain the rows of `table` against those of `baseline`, or against the typical row if that is None."""
    if baseline is None:
        background = np.array([[column.code(column.typical) for column in model.columns]])
    else:
        background = model.code(model.align(baseline), model.needed)
    coded = model.code(model.align(table), model.needed)
    rows, baselines = (input_tensors(cells, model.design(cells)) for cells in (coded, background))
    place = {name: place for place, name in enumerate(model.names)}
    players = [place[column.name] for column in model.columns], [place[each.column] for each in model.predictors]
    return rule_model_shapley(model.rule_model, rows, baselines, players, model.names).numpy()
