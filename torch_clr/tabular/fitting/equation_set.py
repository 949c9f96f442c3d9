"""The arrays of several equations while they are being fitted, and the `RuleModel` that they then make."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from torch_clr.equations.protocol import Fit
from torch_clr.families import Family
from torch_clr.rules.rule_model import RuleModel
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.coded_rule import CodedCondition, rule_model_of


@dataclass(frozen=True, eq=False)
class EquationSet:
    """S equations on d `predictors`, with their (S, d) `coef`, their (S,) `intercepts` and their (S, d, 2) `limits`.

    `set_aside` marks the fitted rows that were left out as outliers.
    """

    predictors: tuple[Predictor, ...]
    coef: np.ndarray
    intercepts: np.ndarray
    limits: np.ndarray
    set_aside: np.ndarray

    @classmethod
    def of(cls, predictors: Sequence[Predictor], fit: Fit) -> "EquationSet":
        """Return the equations of a fit on these predictors and a column of ones."""
        coefficients = fit.weights.numpy(force=True) + 0.0
        limits = np.full((len(coefficients), len(predictors), 2), [-np.inf, np.inf])
        if fit.limits is not None:
            has_range = np.array([not each.is_indicator for each in predictors], bool)
            limits[:, has_range] = fit.limits[..., :-1, :].numpy(force=True)[..., has_range, :]
        count = fit.values.shape[-1]
        left = np.zeros(count, bool) if fit.set_aside is None else fit.set_aside.reshape(-1, count).any(0).numpy()
        return cls(tuple(predictors), coefficients[:, :-1], coefficients[:, -1], limits, left)

    def on(self, predictors: Sequence[Predictor]) -> "EquationSet":
        """Return the same equations on other predictors, which include all that have a coefficient."""
        own = {predictor: place for place, predictor in enumerate(self.predictors)}
        places, count = [own.get(each, len(own)) for each in predictors], len(self.coef)
        coef = np.column_stack([self.coef, np.zeros(count)])[:, places]
        limits = np.concatenate([self.limits, np.full((count, 1, 2), [-np.inf, np.inf])], 1)[:, places]
        return replace(self, predictors=tuple(predictors), coef=coef, limits=limits)

    def used(self) -> "EquationSet":
        """Return the equations without the predictors that have no coefficient."""
        return self.on([self.predictors[place] for place in np.flatnonzero(self.coef.any(0))])

    def plus(self, predictors: Sequence[Predictor], coef: np.ndarray) -> "EquationSet":
        """Return the equations with these (S, k) coefficients added."""
        whole = self.on(list(dict.fromkeys([*self.predictors, *predictors])))
        whole.coef[:, [whole.predictors.index(each) for each in predictors]] += coef
        return whole

    def terms(self, schema: Schema, cells: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """Return the (N, d) clamped predictors times the coefficients of each row's segment, given (S, N) masks."""
        own, design = masks.argmax(0), replace(schema, predictors=self.predictors).design(cells)
        return design.clip(self.limits[own, :, 0], self.limits[own, :, 1]) * self.coef[own]

    def without_constants(self, schema: Schema, cells: np.ndarray, masks: np.ndarray, names: set[str]) -> "EquationSet":
        """Return the equations with each indicator of these columns in the intercept, wherever its rows all agree."""
        design = replace(schema, predictors=self.predictors).design(cells)
        is_named = np.array([each.is_indicator and each.column in names for each in self.predictors], bool)
        constants = self.coef * is_named * np.array([np.ptp(design[mask], axis=0) == 0 for mask in masks])
        added = (constants * design[masks.argmax(1)]).sum(1)
        return replace(self, coef=self.coef - constants, intercepts=self.intercepts + added)

    def __getitem__(self, places: Sequence[int] | np.ndarray) -> "EquationSet":
        """Return a copy of the equations at these places, which may repeat."""
        return replace(self, coef=self.coef[places], intercepts=self.intercepts[places], limits=self.limits[places])

    def __setitem__(self, places: Sequence[int] | np.ndarray, other: "EquationSet") -> None:
        """Put other equations, on the same predictors, at these places."""
        self.coef[places], self.intercepts[places], self.limits[places] = other.coef, other.intercepts, other.limits

    def rule_model(self, conditions: Sequence[CodedCondition], family: Family) -> RuleModel:
        """Return the model of S - 1 conditions, in which the last equation is for the rows that none covers."""
        return rule_model_of(conditions, self.coef, self.intercepts, self.limits, family=family)


def aligned(schema: Schema, sets: Sequence[EquationSet]) -> tuple[Schema, list[EquationSet]]:
    """Return the schema of all the predictors that these sets have, and each set on those predictors.

    The predictors are in the order of the schema's own, and the tables of effects of each column are numbered.
    """
    rank = {predictor: place for place, predictor in enumerate(schema.predictors)}
    predictors = list(dict.fromkeys(predictor for each in sets for predictor in each.predictors))
    by_level = {each.column for each in predictors if each.level is not None and each not in rank}

    def position(each: Predictor) -> tuple[float, ...]:
        """Return a sort key by which a column's random effects stand together, after the other terms."""
        if each.level is not None and each.column in by_level:
            return len(rank), schema.place(each.column), schema.column(each.column).code(each.level)
        return (rank.get(each, len(rank) + 1),)

    predictors.sort(key=position)
    tables: Counter[str] = Counter()
    numbered = []
    for each in predictors:
        tables[each.column] += each.transform == "effects"
        numbered.append(replace(each, number=tables[each.column]) if each.transform == "effects" else each)
    sets = [replace(each.on(predictors), predictors=tuple(numbered)) for each in sets]
    return replace(schema, predictors=tuple(numbered)), sets
