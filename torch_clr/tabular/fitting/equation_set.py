"""The arrays of several equations while they are being fitted."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from torch_clr.equations.protocol import Fit
from torch_clr.families import Family
from torch_clr.rules.rule_model import RuleModel
from torch_clr.tabular.coding.coded import CodedCondition
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.rules import rule_model_of


@dataclass(frozen=True, eq=False)
class EquationSet:
    """S equations on the d predictors of a `schema`: their (S, d) `coef`, (S,) `intercepts` and (S, d, 2) `limits`.

    With T classes, `coef` and `intercepts` have a last dimension for them. `set_aside` marks the fitted rows that were
    left out as outliers, and `refused` names the columns that were left out since the fit would rest on their rounding.
    """

    schema: Schema
    coef: np.ndarray
    intercepts: np.ndarray
    limits: np.ndarray
    set_aside: np.ndarray
    refused: tuple[str, ...] = ()

    @classmethod
    def of(cls, schema: Schema, fit: Fit, lift: np.ndarray | None) -> "EquationSet":
        """Return the equations of a `fit`, whose last coefficient is the intercept.

        The fit was made on the schema's predictors or, with a (d, D) matrix `lift`, on their product with that matrix.
        """
        coefficients, count = fit.weights.numpy(force=True), fit.values.shape[-1]
        coef = coefficients[:, :-1] if lift is None else coefficients[:, :-1] @ lift.T
        limits = np.full((*coef.shape, 2), [-np.inf, np.inf])
        if fit.limits is not None:
            has_range = np.flatnonzero([not each.is_indicator for each in schema.predictors])
            limits[:, has_range] = fit.limits.numpy(force=True)[..., has_range, :]
        left = np.zeros(count, bool) if fit.set_aside is None else fit.set_aside.reshape(-1, count).any(0).numpy()
        return cls(schema, coef + 0.0, coefficients[:, -1] + 0.0, limits, left)

    @staticmethod
    def stacked(sets: Sequence["EquationSet"]) -> "EquationSet":
        """Return the equations of several classes, from a set for each. The classes share the narrowest limits."""
        sets = [each.on(_all_predictors(sets)) for each in sets]
        parts = zip(*((each.coef, each.intercepts, each.limits) for each in sets), strict=True)
        coef, intercepts, limits = (np.stack(each, -1) for each in parts)
        limits = np.stack([limits[..., 0, :].max(-1), limits[..., 1, :].min(-1)], -1)
        return replace(sets[0], coef=coef, intercepts=intercepts, limits=limits)

    @property
    def predictors(self) -> tuple[Predictor, ...]:
        return self.schema.predictors

    def where(self, is_wanted: Callable[[Predictor], bool]) -> np.ndarray:
        """Return the (d,) mask of the predictors that are wanted."""
        return np.array([is_wanted(each) for each in self.predictors], bool)

    def magnitudes(self) -> "EquationSet":
        """Return equations of one output, whose slopes are the sums over the classes of the absolute slopes.

        So a slope is 0 only if it is 0 in every class. The intercepts are 0.
        """
        return replace(self, coef=np.abs(np.atleast_3d(self.coef)).sum(-1), intercepts=np.zeros(len(self.coef)))

    def on(self, predictors: Sequence[Predictor]) -> "EquationSet":
        """Return the same equations on other predictors. A new one has the slope 0, and an absent one is dropped."""
        own = {predictor: place for place, predictor in enumerate(self.predictors)}
        places, count = [own.get(each, len(own)) for each in predictors], len(self.coef)
        coef = np.concatenate([self.coef, np.zeros_like(self.intercepts)[:, None]], 1)[:, places]
        limits = np.concatenate([self.limits, np.full((count, 1, 2), [-np.inf, np.inf])], 1)[:, places]
        return replace(self, schema=replace(self.schema, predictors=tuple(predictors)), coef=coef, limits=limits)

    def used(self) -> "EquationSet":
        """Return the equations without the predictors that have no coefficient."""
        return self.on([self.predictors[place] for place in np.flatnonzero(self.magnitudes().coef.any(0))])

    def plus(self, predictors: Sequence[Predictor], coef: np.ndarray) -> "EquationSet":
        """Return the equations with the (S, k) `coef` added to the slopes of these k `predictors`, which may be new."""
        whole = self.on(list(dict.fromkeys([*self.predictors, *predictors])))
        whole.coef[:, [whole.predictors.index(each) for each in predictors]] += coef
        return whole

    def terms(self, cells: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """Return each row's (N, d) terms: its predictors, clamped to the limits, times its own equation's slopes.

        `masks` (S, N) mark each equation's rows in the coded `cells` (N, C). With T classes the result is (N, d, T).
        """
        own, design = masks.argmax(0), self.schema.design(cells)
        return (design.clip(self.limits[own, :, 0], self.limits[own, :, 1]).T * self.coef[own].T).T

    def without_constants(self, cells: np.ndarray, masks: np.ndarray, names: set[str]) -> "EquationSet":
        """Return the equations with each indicator that is constant on an equation's rows moved into its intercept.

        Only the indicators of the columns in `names` are moved. `masks` (S, N) mark each equation's rows in `cells`.
        """
        design = self.schema.design(cells)
        is_named = self.where(lambda each: each.is_indicator and each.column in names)
        constants = self.coef * is_named * np.array([np.ptp(design[mask], axis=0) == 0 for mask in masks])
        added = (constants * design[masks.argmax(1)]).sum(1)
        return replace(self, coef=self.coef - constants, intercepts=self.intercepts + added)

    def borrow(self, place: int, other: "EquationSet", name: str, cells: np.ndarray) -> None:
        """Copy the slopes of the column `name` from the one equation in `other` to the equation at `place`, in place.

        Nothing is done unless that equation has no slope in the column, and the column is constant in the coded `cells`
        of its rows. The intercept is adjusted, so that the predictions of those rows stay as they are.
        """
        own, values = self.where(lambda each: each.column == name), cells[:, self.schema.place(name)]
        if self.coef[place, own].any() or len(np.unique(values)) > 1:
            return
        self.coef[place, own], self.limits[place, own] = other.coef[0, own], other.limits[0, own]
        self.intercepts[place] -= other.terms(cells[:1], np.ones((1, 1), bool))[0, own].sum(0)

    def __getitem__(self, places: Sequence[int] | np.ndarray | slice) -> "EquationSet":
        """Return the equations at these places, which may repeat."""
        return replace(self, coef=self.coef[places], intercepts=self.intercepts[places], limits=self.limits[places])

    def __setitem__(self, places: Sequence[int] | np.ndarray, other: "EquationSet") -> None:
        """Put other equations, on the same predictors, at these places."""
        self.coef[places], self.intercepts[places], self.limits[places] = other.coef, other.intercepts, other.limits

    def rule_models(self, conditions: Sequence[CodedCondition], family: Family) -> tuple[RuleModel, RuleModel]:
        """Return the model of R conditions and that of the global fit, from the R + 2 equations of a table's fit."""
        parts = (conditions, self[:-1]), ((), self[-1:])
        rules, whole = (rule_model_of(each, fit.coef, fit.intercepts, fit.limits, family=family) for each, fit in parts)
        return rules, whole


def aligned(schema: Schema, sets: Sequence[EquationSet]) -> list[EquationSet]:
    """Return each set on all the predictors that any of them has.

    The predictors are in the order of the `schema`'s own, and the tables of effects of each column are numbered.
    """
    rank, predictors = {predictor: place for place, predictor in enumerate(schema.predictors)}, _all_predictors(sets)
    by_level = {each.column for each in predictors if each.level is not None and each not in rank}

    def position(each: Predictor) -> tuple[float, ...]:
        """Return a sort key by which a column's random effects stand together, after the other terms."""
        if each.level is not None and each.column in by_level:
            return len(rank), schema.place(each.column), schema.column(each.column).code(each.level)
        return (rank.get(each, len(rank) + 1),)

    predictors.sort(key=position)
    numbers = {name: itertools.count(1) for name in schema.names}
    numbered = tuple(replace(each, number=next(numbers[each.column])) if each.effects else each for each in predictors)
    return [replace(each.on(predictors), schema=replace(schema, predictors=numbered)) for each in sets]


def _all_predictors(sets: Sequence[EquationSet]) -> list[Predictor]:
    return list(dict.fromkeys(predictor for each in sets for predictor in each.predictors))
