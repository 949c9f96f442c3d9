"""Fit an equation under each of some given conditions, on the predictors that a training table offers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from torch_clr.equations import Equation, Generalised, Select
from torch_clr.equations.classes import class_fits
from torch_clr.equations.protocol import LevelEffects
from torch_clr.equations.select import shrunken_equation
from torch_clr.equations.shrinkage import Category
from torch_clr.rules.literals import columns_read, covered_rows
from torch_clr.support.notices import reported_by_caller
from torch_clr.support.transforming import no_derivatives
from torch_clr.tabular.coding.coded import CodedCondition, CodedRows, as_tensor
from torch_clr.tabular.coding.predictors import LEAST_ROWS, MOST_LEVELS, Predictor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.fitting.equation_set import EquationSet, aligned, with_trends
from torch_clr.tabular.fitting.training_table import TrainingTable
from torch_clr.tabular.model.residuals import residuals
from torch_clr.tabular.model.rules import applied

_BATCH_CELLS = 2**22
_SLOPE_PRICE = 4.0  # in deviance: twice what AIC asks, since a slope was selected for its fit to the same rows
# The `Category.price` of a few labels, and that of many labels or of whole numbers, which chance fits more often.
_PRICE_OF_FEW, _PRICE_OF_MANY = 3.0, 7.0
# A part lies on one side of a knot if it reaches past the knot by less than this, as a root mean square over its rows
# and in standard deviations of its cells.
_OVERHANG = 0.02
_MOST_DECIMALS = 6
# In standard deviations of the fitted values: how large a column's terms must be to be cancelled by another column's,
# and how far the column's rounding may then move a prediction.
_CANCELLED, _MOST_MOVE = 2.0, 0.05


class EquationFitter:
    """Fits equations to parts of the sample of a training table, as the estimator's arguments ask."""

    def __init__(self, table: TrainingTable) -> None:
        self.table, self.rows, self.schema = table, table.sample.rows, table.schema
        self.parameters, self.constraints = (parameters := table.parameters), table.constraints
        self._has_limits = parameters.select or bool(parameters.max_segments and parameters.fitter is None)
        self._has_limits &= not parameters.extrapolate
        self._default_fits: dict[bytes, EquationSet] = {}
        self._rounded: dict[bytes, set[str]] = {}
        # The user's own fitter as it refits on all rows, which it can't if constraints have changed that fitter.
        self.refitter = None
        if (own := parameters.fitter) is not None and self._constrained(own, self.schema.predictors)[0] is own:
            self.refitter = None if parameters.family.has_classes else Generalised(own, parameters.family)

    def fit(self, conditions: Sequence[CodedCondition], train: np.ndarray) -> tuple[Schema, EquationSet, bool]:
        """Fit R conditions on the rows `train`. The first condition that holds takes a row.

        Returns the schema of the predictors in use; R + 2 equations, which are those of the rules, that of the other
        rows and the global fit; and whether the other rows have an equation of their own, and not the global fit again.
        """
        given, holds = self.parameters, np.array([*(covered_rows(each, self.rows.cells) for each in conditions), train])
        masks = holds & (holds.cumsum(0) == 1) & train
        filled, overall = np.flatnonzero(masks.any(1)), self.global_fit(train)
        if given.fitter is None:
            shared = overall if len(filled) == 1 else self._by_default(masks[filled])
            if given.select and not given.max_segments:
                # A rule is read by itself, so it drops the shared terms that its own condition holds constant.
                read = {self.schema.columns[place].name for each in conditions for place in columns_read(each)}
                read -= set(self.constraints.required)
                shared = shared.without_constants(self.schema, self.rows.cells, masks[filled], read).used()
            parts = [(filled, shared)]
        else:
            own, rest = np.split(filled, [np.searchsorted(filled, len(conditions))])
            fitters = (own, self._by_own_fitter), (rest, self._by_default)
            parts = [(places, fit(masks[places])) for places, fit in fitters if len(places)]
        schema, (*sets, overall) = aligned(self.schema, [*(each for _, each in parts), overall])
        # A condition that holds on none of a fold's rows falls back on the fit of all of them.
        equations, outliers = overall[[0] * (len(masks) + 1)], np.zeros(len(train), bool)
        for (places, _), found in zip(parts, sets, strict=True):
            equations[places], outliers[masks[places].any(0)] = found, found.set_aside
        for place, name in product(filled.tolist(), self.constraints.required):
            equations.borrow(place, overall, schema, name, self.rows.cells[masks[place]])
        if not (has_rest := given.outside == "rest" and bool(masks[-1].any())):
            equations[[-2]] = overall
        return schema, replace(equations, set_aside=outliers), has_rest

    def global_fit(self, train: np.ndarray) -> EquationSet:
        """Return the one equation of all the rows `train`."""
        return self._by_default(train[None])

    def rounded_columns(self, train: np.ndarray) -> set[str]:
        """Return the columns that the global fit of the rows `train` refuses, since it would rest on their rounding."""
        self.global_fit(train)
        return self._rounded[np.packbits(train).tobytes()]

    def parts_classes(self, conditions: Sequence[CodedCondition], train: np.ndarray) -> bool:
        """Return whether these segments fit a target of several classes better than the global fit, after a penalty.

        The tree sets each class against all others, and may split only because a class lies between two others. One
        multinomial regression needs no split for that. On the rows `train`, the fall in deviance must exceed a penalty
        for each further segment's intercepts, for the choice of its condition, and for the slopes that the segments
        add. One segment gives False.
        """
        if len(conditions) == 1:
            return False
        schema, equations, _ = self.fit(conditions, train)
        rows, family = self.rows[train], self.parameters.family
        models = equations[:-1].rule_model(conditions, family), equations[-1:].rule_model([], family)
        design = schema.design(rows.cells)
        own, overall = (residuals(family, rows, applied(each, rows.cells, design)[1]) ** 2 for each in models)
        count = rows.weight.sum() ** 2 / (rows.weight @ rows.weight)
        price = 2 * (equations.intercepts.shape[1] - 1 + np.log(count * rows.cells.shape[1]))
        added = _distinct_slopes(equations.coef[: len(conditions)]) - _distinct_slopes(equations.coef[-1:])
        penalty = (len(conditions) - 1) * price + _SLOPE_PRICE * added
        return bool(count * np.average(overall - own, weights=rows.weight) > penalty)

    def runners_up(self, conditions: Sequence[CodedCondition], schema: Schema, rows: CodedRows) -> list[EquationSet]:
        """Return an `EquationSet` of one equation for each condition, fitted on the `rows` that it covers.

        The conditions are the other candidates for the first rule. The predictors are those of the final `schema`.
        """
        equation = self.parameters.fitter or self._default(schema.predictors).on_table(()).rough()
        rows = self.constraints.as_fitted(rows, schema) if self._has_limits else rows
        step, sets = max(_BATCH_CELLS // (rows.predictors.size + len(rows)), 1), []
        for start in range(0, len(conditions), step):
            some = conditions[start : start + step]
            masks = np.array([covered_rows(each, rows.cells) for each in some])
            found = self._fitted(equation, schema.predictors, rows, masks)
            sets += [found[[place]] for place in range(len(some))]
        return sets

    def _by_default(self, masks: np.ndarray) -> EquationSet:
        """Return the default equations of disjoint segments, given as (S, n) masks. They share the terms they can.

        The result is cached, since the search and the final fit ask for some of the same equations.
        """
        if (key := np.packbits(masks).tobytes()) not in self._default_fits:
            self._default_fits[key] = self._with_limits(masks, self._rounded.setdefault(key, set()))
        return self._default_fits[key]

    def _with_limits(self, masks: np.ndarray, rounded: set[str]) -> EquationSet:
        """Select and fit the default equations of the (S, n) masks, and set how far each term is extrapolated.

        The columns that are refused for their rounding are added to `rounded`.
        """
        train = np.logical_or.reduce(masks)
        rows, masks, predictors = self.rows[train], masks[:, train], self.schema.predictors
        rows = self.constraints.as_fitted(rows, self.schema) if self._has_limits else rows
        offered, given = np.ones(len(predictors), bool), self.parameters
        while True:
            found = self._selected(rows, masks, offered)
            may_drop = given.select and not given.family.has_classes
            name = resting_on_rounding(found, self.schema, rows, masks, self.constraints.required) if may_drop else None
            if name is None:
                break
            rounded.add(name)
            offered &= [each.column != name for each in predictors]
        if not self._has_limits:
            return found
        table = self.schema, rows, masks, self.table.endless, given.family
        if given.family.has_classes:
            # The classes share their limits, so a term goes on only if it may in all of them.
            return replace(found, limits=with_trends(found.magnitudes(), *table, False, self.constraints).limits)
        return with_trends(found, *table, given.max_predictors is None, self.constraints)

    def _by_own_fitter(self, masks: np.ndarray) -> EquationSet:
        """Return the equations that the user's own fitter gives these (S, n) masks."""
        assert self.parameters.fitter is not None
        train = np.logical_or.reduce(masks)
        return self._fitted(self.parameters.fitter.shared(), self.schema.predictors, self.rows[train], masks[:, train])

    def _default(self, predictors: Sequence[Predictor]) -> Select:
        """Return the default fitter for these predictors, as the estimator's arguments set it."""
        given = self.parameters
        is_plain = [each.transform is None and len(self.schema.column(each.column).levels) <= 2 for each in predictors]
        settings = given.family, given.select, given.max_predictors
        return shrunken_equation(*settings, extrapolate=not self._has_limits, plain=np.flatnonzero(is_plain).tolist())

    def _selected(self, rows: CodedRows, masks: np.ndarray, offered: np.ndarray) -> EquationSet:
        """Return the default equations of the (S, n) masks, from random effects and the predictors marked `offered`."""
        predictors = [each for each, is_offered in zip(self.schema.predictors, offered, strict=True) if is_offered]
        rows = rows if offered.all() else replace(rows, predictors=rows.predictors[:, offered])
        levels = (_Levels.of(name, self.schema, rows, name in self.constraints.required) for name in self.table.blocks)
        equation, blocks = self._default(predictors).shared(), [each for each in levels if each is not None]
        if self.parameters.select or blocks:
            equation = equation.on_table([block.category for block in blocks])
        # Segments print the equation that they share, so there a shared bend is the shorter form.
        parts = masks[: 0 if self.parameters.max_segments else None]
        straight = Straightening.of(predictors, rows.predictors, parts, self.constraints.signs)
        found = self._fitted(equation, predictors, replace(rows, predictors=straight.design), masks, blocks)
        return straight.restated(found).used() if self.parameters.select else straight.restated(found)

    def _constrained(self, equation: Equation, predictors: Sequence[Predictor]) -> tuple[Equation, np.ndarray | None]:
        return self.constraints.constrained(
            equation, predictors, self.schema, self.parameters.max_predictors is not None
        )

    @no_derivatives()
    def _fitted(
        self,
        equation: Equation,
        predictors: Sequence[Predictor],
        rows: CodedRows,
        masks: np.ndarray,
        blocks: Sequence["_Levels"] = (),
    ) -> EquationSet:
        """Return the fit of `equation` to each of the (S, n) masks of rows, in the family and under the constraints.

        `blocks` describe the categories that `equation` offers as random effects. Their effects become predictors.
        """
        (equation, lift), family = self._constrained(equation, predictors), self.parameters.family
        design = rows.predictors if lift is None else rows.predictors @ lift
        _, y, z, weight = replace(rows, cells=rows.cells[:, :0], predictors=design).tensors()
        given = y[None], z[None], as_tensor(masks) * weight
        with reported_by_caller():
            if family.has_classes:
                fits = class_fits(equation, *given, len(self.table.classes or ()))
            else:
                offset = None if rows.exposure is None else as_tensor(rows.offset)[None]
                fits = [Generalised(equation, family).fitted(*given, offset)]
        sets = [EquationSet.of(predictors, fit, lift) for fit in fits]
        for place, fit in enumerate(fits):
            for each in fit.blocks:
                sets[place] = sets[place].plus(*blocks[each.place].terms(each, len(masks)))
        return EquationSet.stacked(sets) if family.has_classes else sets[0]


@dataclass(frozen=True, eq=False)
class _Levels:
    """The `codes` of a column's levels that can have random effects, and the `category` that offers them to a fit."""

    name: str
    schema: Schema
    codes: np.ndarray
    category: Category

    @classmethod
    def of(cls, name: str, schema: Schema, rows: CodedRows, is_required: bool) -> "_Levels | None":
        """Return the column's levels that have enough of these rows for an effect, or None if none has."""
        column = schema.column(name)
        cells = column.within_fences(rows.cells[:, schema.place(name)])
        codes, sizes = np.unique(cells[~np.isnan(cells)], return_counts=True)
        if not len(codes := codes[sizes >= LEAST_ROWS]):
            return None
        is_few = len(codes) <= MOST_LEVELS
        # A few levels each become a predictor, which reads a missing cell as the typical one.
        cells = np.nan_to_num(cells, nan=column.code(column.typical)) if is_few else cells
        places = np.where(np.isin(cells, codes), np.searchsorted(codes, cells), len(codes))
        price = _PRICE_OF_FEW if len(column.levels) <= MOST_LEVELS and column.categorical else _PRICE_OF_MANY
        category = Category(
            as_tensor(places), len(codes), price, not column.categorical, is_required and column.categorical
        )
        return cls(name, schema, codes, category)

    def terms(self, block: LevelEffects, segments: int) -> tuple[list[Predictor], np.ndarray]:
        """Return k predictors that stand for a column's fitted random effects, and their (`segments`, k) slopes.

        A few levels each get an indicator. Many levels share one table of effects.
        """
        column, effects = self.schema.column(self.name), block.effects.numpy()
        levels = [column.decode(code) if column.categorical else int(code) for code in self.codes]
        holds = np.ones(segments) if block.segment is None else np.eye(segments)[block.segment]
        if len(levels) <= MOST_LEVELS:
            return [Predictor(self.name, level) for level in levels], np.outer(holds, effects)
        table = tuple((level, effect) for level, effect in zip(levels, effects.tolist(), strict=True) if effect)
        return [Predictor(self.name, transform="effects", effects=table)], holds[:, None] * bool(table)


@dataclass(frozen=True)
class _StraightBend:
    """A bend that is a straight line within one segment, since that segment's rows lie on one side of the `knot`.

    `part` is the segment's index, `place` the bend's index among the predictors, and `line` that of the column itself.
    If `rises` is true, the bend equals the column less the knot there, and otherwise it is 0.
    """

    part: int
    place: int
    line: int
    knot: float
    rises: bool


@dataclass(frozen=True, eq=False)
class Straightening:
    """An (N, d) `design` in which some `bends` have been made straight, and the way back from its coefficients.

    The parts of a table share their terms, so a bend at the edge of a rule could otherwise stand in for the rule's own
    slope. That equation would be harder to read, and would not go on at that slope beyond the training range.
    """

    design: np.ndarray
    bends: list[_StraightBend]

    @classmethod
    def of(
        cls, predictors: Sequence[Predictor], design: np.ndarray, masks: np.ndarray, monotonic: Collection[str]
    ) -> "Straightening":
        """Return the design in which a bend is made straight in each segment that lies almost wholly on one side of it.

        `masks` (S, N) mark the segments' rows. The bends of the `monotonic` columns stay as they are, since the
        constraints are on those very pieces.
        """
        lines = {each.column: place for place, each in enumerate(predictors) if each == Predictor(each.column)}
        design, bends = design.copy() if len(masks) else design, []
        for place, bend in enumerate(predictors):
            for part, mask in enumerate(masks if bend.transform == "bend" and bend.column not in monotonic else ()):
                offsets = design[mask, lines[bend.column]] - bend.knot
                below, above = (np.mean(each**2) ** 0.5 for each in (offsets.clip(max=0), offsets.clip(min=0)))
                if min(below, above) <= _OVERHANG * offsets.std():
                    design[mask, place] = offsets * (below < above)
                    bends.append(_StraightBend(part, place, lines[bend.column], bend.knot, below < above))
        return cls(design, bends)

    def restated(self, found: EquationSet) -> EquationSet:
        """Return equations that were fitted to `design` as equations on the predictors' own values."""
        coef, intercepts = found.coef.copy(), found.intercepts.copy()
        for bend in self.bends:
            slope, coef[bend.part, bend.place] = coef[bend.part, bend.place] * bend.rises, 0.0
            coef[bend.part, bend.line] += slope
            intercepts[bend.part] -= slope * bend.knot
        return replace(found, coef=coef, intercepts=intercepts)


def resting_on_rounding(
    found: EquationSet, schema: Schema, rows: CodedRows, masks: np.ndarray, kept: Collection[str]
) -> str | None:
    """Return the name of the column whose rounding errors move the predictions most, or None if none moves them much.

    Two columns may be one quantity, of which one is rounded. Huge opposite slopes on the two then fit the target with
    the rounding errors, and the prediction changes when the column is recorded with more digits. The
    `kept` columns are never named.
    """
    terms, moves = found.terms(schema, rows.cells, masks), {}
    spread = np.std(terms.sum(1) + found.intercepts[masks.argmax(0)])
    for name in dict.fromkeys(
        each.column for each in found.predictors if not each.is_indicator and each.column not in kept
    ):
        own, place = [each.column == name for each in found.predictors], schema.place(name)
        effect = terms[:, own].sum(1)
        effect -= (masks @ effect / masks.sum(1)) @ masks  # the rest is cancelled by the segments' intercepts
        if effect.std() > _CANCELLED * spread and (unit := _last_digit(rows.cells[:, place])):
            # A rounding error is spread evenly over one unit.
            moved = rows.cells + unit / 12**0.5 * (np.arange(rows.cells.shape[1]) == place)
            moves[name] = np.sqrt(np.mean((found.terms(schema, moved, masks) - terms).sum(1) ** 2))
    worst = max(moves, key=moves.__getitem__, default=None)
    return worst if worst is not None and moves[worst] > _MOST_MOVE * spread else None


def _last_digit(cells: np.ndarray) -> float | None:
    """Return the unit of the cells' last decimal, or None for whole numbers and for cells that were not rounded."""
    cells = cells[~np.isnan(cells)]
    decimals = next((each for each in range(_MOST_DECIMALS + 1) if (cells == cells.round(each)).all()), 0)
    return 10.0**-decimals if decimals and len(np.unique(cells)) > 2 else None


def _distinct_slopes(coef: np.ndarray) -> int:
    """Return the number of slopes that are not 0 in the (S, d, T) `coef`. One that segments share counts once."""
    ordered = np.sort(coef, 0)
    is_new = ~np.isclose(ordered, np.concatenate([np.zeros_like(ordered[:1]), ordered[:-1]]), 1e-9, 0)
    return int((is_new & (ordered != 0)).sum())
