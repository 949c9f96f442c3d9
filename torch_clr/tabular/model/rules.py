"""`Rule`, a fitted rule in the table's own names and units, and the `RuleModel` that predicts by a list of rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from torch_clr.rules.condition import Condition
from torch_clr.rules.named import Disjunction
from torch_clr.rules.rule_model import RuleModel
from torch_clr.stored.pickles import public, stored_part
from torch_clr.stored.plain_data import Measure
from torch_clr.tabular.coding.coded import CodedCondition, input_tensors
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.domain import Domain

Limits = tuple[tuple[float, float] | None, ...]
_BLOCK_CELLS = 2**20


@stored_part
@dataclass(frozen=True)
class TermFit:
    """The count, coverage and error of the training rows on which one term of a rule holds. Terms may share rows."""

    rows: int
    coverage: float
    error: Measure


@stored_part
@dataclass(frozen=True)
class Totals:
    """Weighted sums over a rule's training rows. Without an exposure, each row's is 1."""

    exposure: float
    observed: float
    predicted: Measure

    @property
    def observed_rate(self) -> float:
        """The mean target, for each unit of exposure."""
        return self.observed / self.exposure if self.exposure else np.nan

    @property
    def predicted_rate(self) -> float:
        """The mean prediction, for each unit of exposure."""
        return self.predicted / self.exposure if self.exposure else np.nan


@public("torch_clr.tabular")
@dataclass(frozen=True)
class Rule:
    """A condition, its linear model, and how they do on the training rows.

    Attributes
    ----------
    coef : tuple of float
        One coefficient for each of the estimator's `predictor_names_`, on the scale of the family's link. With
        T classes there are T such tuples, and `intercept` is a tuple of T numbers.
    rows, coverage : int, float
        The number of rows that the rule covers and no earlier rule does, and their share of the weight.
    error : float
        The root of the mean deviance on those rows, which for a plain number is the root mean squared error. The
        search saw them, so new rows will fare worse.
    terms : tuple of TermFit
        The same figures for each term of the condition.
    domain : Domain, optional
        The bounds beyond which a row is unlike those that the equation was fitted on.
    limits : tuple, optional
        For each predictor, the range within which the equation reads it, or None if it reads any value.
    totals : Totals, optional
        The sums of the exposure, the target and the prediction. A loaded model may lack them.
    class_totals : tuple of Totals
        With several classes, these take the place of `totals`. There is one for each class.
    """

    condition: Disjunction
    coef: tuple[Any, ...]
    intercept: Any
    rows: int
    coverage: float
    error: Measure
    terms: tuple[TermFit, ...]
    domain: Domain | None = field(default=None, repr=False)
    limits: Limits | None = field(default=None, repr=False)
    totals: Totals | None = field(default=None, repr=False)
    class_totals: tuple[Totals, ...] = field(default=(), repr=False)

    def of_class(self, place: int) -> "Rule":
        """Return the rule with only one of its classes' equations, which gives that class's score."""
        coef, totals = self.coef[place], self.class_totals[place]
        limits = self.limits and tuple(own if slope else None for own, slope in zip(self.limits, coef, strict=True))
        return replace(self, coef=coef, intercept=self.intercept[place], limits=limits, totals=totals, class_totals=())

    @property
    def slopes(self) -> np.ndarray:
        """Each predictor's coefficient, (d,). Of several classes, it is the coefficient with the largest magnitude."""
        coef = np.array(self.coef, float, ndmin=2)
        return coef[np.abs(coef).argmax(0), np.arange(coef.shape[1])]

    @property
    def bounds(self) -> np.ndarray:
        """The `limits` as a (d, 2) array, which is infinite where the equation reads any value."""
        limits = self.limits or (None,) * np.shape(self.coef)[-1]
        return np.array([each or (-np.inf, np.inf) for each in limits], float).reshape(-1, 2)


def as_tuples(values: np.ndarray) -> Any:
    """Return an array as a `Rule` holds it: as a float, or as nested tuples of floats."""
    return tuple(map(as_tuples, values)) if values.ndim else float(values)


def as_rule_model(rules: Sequence[Rule], schema: Schema, **settings: Any) -> RuleModel:
    """Return the `RuleModel` that predicts by these rules. The last takes all other rows, whatever its condition.

    The `settings` go to `RuleModel`.
    """
    limits = np.array([rule.bounds for rule in rules])
    coef, intercepts = np.array([rule.coef for rule in rules], float), np.array([rule.intercept for rule in rules])
    coef = np.moveaxis(coef, 1, -1)
    conditions = [rule.condition.coded(schema.all_columns) for rule in rules[:-1]]
    return rule_model_of(conditions, coef, intercepts, limits, columns=schema.all_columns, **settings)


def rule_model_of(
    conditions: Sequence[CodedCondition], coef: np.ndarray, intercepts: np.ndarray, limits: np.ndarray, **settings: Any
) -> RuleModel:
    """Return the model of R conditions and R + 1 equations, of which the last is for the rows that none covers.

    `coef` is (R + 1, d), `intercepts` (R + 1,) and `limits` (R + 1, d, 2). With T classes, the first two have a last
    dimension for them. The `settings` go to `RuleModel`.
    """
    limits = np.concatenate([limits, np.full((len(limits), 1, 2), [-np.inf, np.inf])], 1)
    return RuleModel(
        [Condition(each, settings.get("columns")) for each in conditions],
        torch.from_numpy(np.concatenate([coef, intercepts[:, None]], 1)),
        limits=torch.from_numpy(limits) if np.isfinite(limits).any() else None,
        **settings,
    ).requires_grad_(False)


@torch.no_grad()
def applied(model: RuleModel, cells: np.ndarray, predictors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's rule, or -1 if none holds, and its linear predictor without the exposure. Both are (N,).

    With T classes, the linear predictor is (N, T).
    """
    step = max(_BLOCK_CELLS // (cells.shape[1] + predictors.shape[1] + 1), 1)
    blocks = (slice(start, start + step) for start in range(0, max(len(cells), 1), step))
    outputs = (model(*input_tensors(cells[block], predictors[block])) for block in blocks)
    rule, linear = (torch.cat(each).numpy() for each in zip(*((out.rule, out.linear) for out in outputs), strict=True))
    return np.where(rule < len(model.weights) - 1, rule, -1), linear
