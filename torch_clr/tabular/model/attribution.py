"""Exact Shapley values of a fitted model, by the table's own columns."""

from typing import Any

import numpy as np
import torch

from torch_clr.explain.explanation import RuleExplanation
from torch_clr.explain.rule_lists import RuleRows, rule_list_shapley
from torch_clr.tabular.model.fitted import Model


def explain_rows(model: Model, table: Any, baseline: Any) -> RuleExplanation[np.ndarray]:
    """Explain the rows of `table` against those of `baseline`, or against the typical row if that is None."""
    if baseline is None:
        background = np.array([[column.code(column.typical) for column in model.columns]])
    else:
        background = model.code(model.align(baseline), model.needed)
    term_rules = [index for index, rule in enumerate(model.rules) for _ in rule.condition.terms]
    intercepts = [rule.intercept for rule in (*model.rules, model.global_fit)]
    return rule_list_shapley(
        _rule_rows(model, model.code(model.align(table), model.needed)),
        _rule_rows(model, background),
        term_rules,
        torch.from_numpy(np.array(intercepts)),
        model.names,
    ).numpy()


def _rule_rows(model: Model, coded: np.ndarray) -> RuleRows:
    """Gather the literals and the predictors under the columns that they come from."""
    segments = model.segments()
    terms = [term for segment in segments[:-1] for term in segment.terms]
    satisfied = np.ones((len(coded), len(terms), len(model.names)), bool)
    for index, term in enumerate(terms):
        for split in term:
            satisfied[:, index, model.names.index(model.columns[split.column].name)] &= split.holds(coded)
    contributions = np.zeros((len(coded), len(segments), len(model.names)))
    coefs = np.array([segment.coef for segment in segments]).T
    for predictor, values, coef in zip(model.predictors, model.design(coded).T, coefs, strict=True):
        contributions[:, :, model.names.index(predictor.column)] += np.outer(values, coef)
    return RuleRows(torch.from_numpy(satisfied), torch.from_numpy(contributions))
