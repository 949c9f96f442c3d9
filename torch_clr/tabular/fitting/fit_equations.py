"""Fit an equation under each of some given conditions, on the predictors that a training table offers."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, product

import numpy as np

from torch_clr.equations import Equation, Generalised, Select
from torch_clr.equations.classes import class_fits
from torch_clr.equations.protocol import LevelEffects
from torch_clr.equations.select import shrunken_equation
from torch_clr.equations.shrinkage import Category
from torch_clr.rules.columns import Value
from torch_clr.rules.literals import columns_read, covered_rows
from torch_clr.support.notices import reported_by_caller
from torch_clr.support.transforming import no_derivatives
from torch_clr.tabular.coding.coded import CodedCondition, CodedRows, as_tensor
from torch_clr.tabular.coding.predictors import LEAST_ROWS, MOST_LEVELS, Predictor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.fitting.equation_set import EquationSet, aligned
from torch_clr.tabular.fitting.training_table import TrainingTable
from torch_clr.tabular.fitting.trends import with_trends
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
        # The user's own fitter as it refits on all rows, which it can't if constraints have changed that fitter.
        self.refitter = None
        if (own := parameters.fitter) is not None and self.constraints.constrained(own, self.schema)[0] is own:
            self.refitter = None if parameters.family.has_classes else Generalised(own, parameters.family)

    def fit(self, conditions: Sequence[CodedCondition], train: np.ndarray) -> EquationSet:
        """Fit R conditions on the rows `train`. The first condition that holds takes a row.

        Returns R + 2 equations on the predictors in use: those of the rules, that of the other rows and the global fit.
        Unless the other rows exist and `outside` is "rest", their equation is the global fit too.
        """
        given, holds = self.parameters, np.array([*(covered_rows(each, self.rows.cells) for each in conditions), train])
        masks = holds & (holds.cumsum(0) == 1) & train
        filled, overall = np.flatnonzero(masks.any(1)), self._by_default(train[None])
        if given.fitter is None:
            shared = self._by_default(masks[filled])
            if given.select and not given.max_segments:
                # A rule is read by itself, so it drops the shared terms that its own condition holds constant.
                read = {self.schema.columns[place].name for each in conditions for place in columns_read(each)}
                read -= set(self.constraints.required)
                shared = shared.without_constants(self.rows.cells, masks[filled], read).used()
            parts = [(filled, shared)]
        else:
            own, rest = np.split(filled, [np.searchsorted(filled, len(conditions))])
            fitters = (own, partial(self._by_own_fitter, given.fitter)), (rest, self._by_default)
            parts = [(places, fit(masks[places])) for places, fit in fitters if len(places)]
        *sets, overall = aligned(self.schema, [*(each for _, each in parts), overall])
        # A condition that holds on none of a fold's rows falls back on the fit of all of them.
        equations, outliers = overall[[0] * (len(masks) + 1)], np.zeros(len(train), bool)
        for (places, _), found in zip(parts, sets, strict=True):
            equations[places], outliers[masks[places].any(0)] = found, found.set_aside
        for place, name in product(filled.tolist(), self.constraints.required):
            equations.borrow(place, overall, name, self.rows.cells[masks[place]])
        if given.outside != "rest":
            equations[[-2]] = overall
        return replace(equations, set_aside=outliers)

    def search_terms(self, train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (d,) mask of the predictors for a search on the rows `train`, and the (n, T) random effects.

        A search gets only the bends that the global fit of its own training rows has chosen. It also gets the sum of
        that fit's random effects, for each of T outputs, since it would otherwise spend its conditions on sets of
        levels. The tree gets no column that the fit refuses, since it would merge leaves that only that column can
        reconcile.
        """
        fit, offered = self._by_default(train[None]), self.schema.predictors
        blocks = {each.column for each in set(fit.predictors) - set(offered) if each.is_indicator}
        levels = fit.on([each for each in fit.predictors if each.is_indicator and each.column in blocks])
        effects = levels.terms(self.rows.cells, np.ones((1, len(train)), bool)).sum(1).reshape(len(train), -1)
        refused = fit.refused if self.parameters.max_segments else ()
        is_chosen = np.array([each.transform != "bend" or each in fit.predictors for each in offered], bool)
        return is_chosen & np.array([each.column not in refused for each in offered], bool), effects

    def parts_classes(self, conditions: Sequence[CodedCondition], train: np.ndarray) -> bool:
        """Return whether these segments fit a target of several classes better than the global fit, after a penalty.

        The tree sets each class against all others, and may split only because a class lies between two others. One
        multinomial regression needs no split for that. On the rows `train`, the fall in deviance must exceed a penalty
        for each further segment's intercepts, for the choice of its condition, and for the slopes that the segments
        add. One segment gives False.
        """
        if len(conditions) == 1:
            return False
        equations, rows, family = self.fit(conditions, train), self.rows[train], self.parameters.family
        design, models = equations.schema.design(rows.cells), equations.rule_models(conditions, family)
        own, overall = (residuals(family, rows, applied(each, rows.cells, design)[1]) ** 2 for each in models)
        count = rows.weight.sum() ** 2 / (rows.weight @ rows.weight)
        price = 2 * (equations.intercepts.shape[1] - 1 + np.log(count * rows.cells.shape[1]))
        added = _distinct_slopes(equations.coef[: len(conditions)]) - _distinct_slopes(equations.coef[-1:])
        penalty = (len(conditions) - 1) * price + _SLOPE_PRICE * added
        return bool(count * np.average(overall - own, weights=rows.weight) > penalty)

    def runners_up(
        self, conditions: Sequence[CodedCondition], schema: Schema, rows: CodedRows
    ) -> Iterator[tuple[CodedCondition, EquationSet]]:
        """Yield each of the other candidates for the first rule, with its one equation on the `rows` that it covers.

        The predictors are those of the final `schema`.
        """
        equation = self.parameters.fitter or self._default(schema).on_table(()).rough()
        rows = self.constraints.as_fitted(rows, schema) if self._has_limits else rows
        step = max(_BATCH_CELLS // (rows.predictors.size + len(rows)), 1)
        for some in (conditions[start : start + step] for start in range(0, len(conditions), step)):
            found = self._fitted(equation, schema, rows, np.array([covered_rows(each, rows.cells) for each in some]))
            yield from ((condition, found[[place]]) for place, condition in enumerate(some))

    def _by_default(self, masks: np.ndarray) -> EquationSet:
        """Return the default equations of disjoint segments, given as (S, n) masks. They share the terms they can.

        The result is cached, since the search and the final fit ask for some of the same equations.
        """
        if (key := np.packbits(masks).tobytes()) not in self._default_fits:
            train = np.logical_or.reduce(masks)
            rows, masks = self.rows[train], masks[:, train]
            rows = self.constraints.as_fitted(rows, self.schema) if self._has_limits else rows
            found = self._selected(rows, masks)
            while name := _resting_on_rounding(found, rows, masks, self.table):
                found = self._selected(rows, masks, (*found.refused, name))
            self._default_fits[key] = with_trends(found, rows, masks, self.table) if self._has_limits else found
        return self._default_fits[key]

    def _by_own_fitter(self, fitter: Equation, masks: np.ndarray) -> EquationSet:
        """Return the equations that the user's own `fitter` gives these (S, n) masks."""
        train = np.logical_or.reduce(masks)
        return self._fitted(fitter.shared(), self.schema, self.rows[train], masks[:, train])

    def _default(self, schema: Schema) -> Select:
        """Return the default fitter for the schema's predictors, as the estimator's arguments set it."""
        is_plain = [not each.transform and len(schema.column(each.column).levels) <= 2 for each in schema.predictors]
        settings = self.parameters.family, self.parameters.select, self.parameters.max_predictors
        return shrunken_equation(*settings, extrapolate=not self._has_limits, plain=np.flatnonzero(is_plain).tolist())

    def _selected(self, rows: CodedRows, masks: np.ndarray, refused: tuple[str, ...] = ()) -> EquationSet:
        """Return the default equations of the (S, n) masks, from random effects and all but the `refused` columns."""
        offered = [each.column not in refused for each in self.schema.predictors]
        schema = replace(self.schema, predictors=tuple(compress(self.schema.predictors, offered)))
        levels = (_Levels.of(name, self.schema, rows, name in self.constraints.required) for name in self.table.blocks)
        equation, blocks = self._default(schema).shared(), [each for each in levels if each is not None]
        if self.parameters.select or blocks:
            equation = equation.on_table([block.category for block in blocks])
        design = rows.predictors[:, offered] if refused else rows.predictors
        # Segments print the equation that they share, so there a shared bend is the shorter form.
        parts = masks[: 0 if self.parameters.max_segments else None]
        design, bends = _straightened(schema.predictors, design, parts, self.constraints.signs)
        found = self._fitted(equation, schema, replace(rows, predictors=design), masks, blocks)
        for part, place, line in bends:
            slope, found.coef[part, place] = found.coef[part, place], 0.0
            if line is not None:
                found.coef[part, line] += slope
                found.intercepts[part] -= slope * schema.predictors[place].knot
        return replace(found.used() if self.parameters.select else found, refused=refused)

    @no_derivatives()
    def _fitted(
        self, equation: Equation, schema: Schema, rows: CodedRows, masks: np.ndarray, blocks: Sequence["_Levels"] = ()
    ) -> EquationSet:
        """Return the fit of `equation` to each of the (S, n) masks of rows, in the family and under the constraints.

        `blocks` describe the categories that `equation` offers as random effects. Their effects become predictors.
        """
        (equation, lift), family = self.constraints.constrained(equation, schema), self.parameters.family
        design = rows.predictors if lift is None else rows.predictors @ lift
        _, y, z, weight = replace(rows, cells=rows.cells[:, :0], predictors=design).tensors()
        given = y[None], z[None], as_tensor(masks) * weight
        with reported_by_caller():
            if family.has_classes:
                fits = class_fits(equation, *given, len(self.table.classes or ()))
            else:
                offset = None if rows.exposure is None else as_tensor(rows.offset)[None]
                fits = [Generalised(equation, family).fitted(*given, offset)]
        sets = [EquationSet.of(schema, fit, lift) for fit in fits]
        for place, fit in enumerate(fits):
            for each in fit.blocks:
                sets[place] = blocks[each.place].added_to(sets[place], each)
        return EquationSet.stacked(sets) if family.has_classes else sets[0]


@dataclass(frozen=True, eq=False)
class _Levels:
    """The `levels` of the column `name` that can have random effects, and the `category` that offers them to a fit."""

    name: str
    levels: list[Value]
    category: Category

    @classmethod
    def of(cls, name: str, schema: Schema, rows: CodedRows, is_required: bool) -> "_Levels | None":
        """Return the column's levels that have enough of these rows for an effect, or None if none has."""
        column = schema.column(name)
        cells = column.within_fences(rows.cells[:, schema.place(name)])
        codes, sizes = np.unique(cells[~np.isnan(cells)], return_counts=True)
        if not len(codes := codes[sizes >= LEAST_ROWS]):
            return None
        # A few levels each become a predictor, which reads a missing cell as the typical one.
        cells = np.nan_to_num(cells, nan=column.code(column.typical)) if len(codes) <= MOST_LEVELS else cells
        places = as_tensor(np.where(np.isin(cells, codes), np.searchsorted(codes, cells), len(codes)))
        price = _PRICE_OF_FEW if len(column.levels) <= MOST_LEVELS and column.categorical else _PRICE_OF_MANY
        category = Category(places, len(codes), price, not column.categorical, is_required and column.categorical)
        return cls(name, [column.decode(code) if column.categorical else int(code) for code in codes], category)

    def added_to(self, found: EquationSet, block: LevelEffects) -> EquationSet:
        """Return the equations with terms for the column's fitted random effects.

        A few levels each get an indicator. Many levels share one table of effects.
        """
        effects, count = block.effects.tolist(), len(found.coef)
        holds = np.ones(count) if block.segment is None else np.eye(count)[block.segment]
        if len(self.levels) <= MOST_LEVELS:
            return found.plus([Predictor(self.name, level) for level in self.levels], np.outer(holds, effects))
        table = tuple((level, effect) for level, effect in zip(self.levels, effects, strict=True) if effect)
        return found.plus([Predictor(self.name, transform="effects", effects=table)], holds[:, None] * bool(table))


def _straightened(
    predictors: Sequence[Predictor], design: np.ndarray, masks: np.ndarray, monotonic: Collection[str]
) -> tuple[np.ndarray, list[tuple[int, int, int | None]]]:
    """Return the (N, d) design in which a bend is straight in each part that lies almost wholly on one side of it.

    The parts of a table share their terms, so a bend at the edge of a rule could otherwise stand in for the rule's own
    slope. That equation would be harder to read, and would not go on at that slope beyond the training range. `masks`
    (S, N) mark the parts' rows. The bends of the `monotonic` columns stay, since the constraints are on those pieces.

    The list has three indices for each change: of the part, of the bend, and of the column's straight term. The bend
    now equals that term less the knot or, if the last is None, 0.
    """
    design, changes = design.copy() if len(masks) else design, []
    for place, bend in enumerate(predictors):
        for part, mask in enumerate(masks if bend.transform == "bend" and bend.column not in monotonic else ()):
            offsets = design[mask, line := predictors.index(Predictor(bend.column))] - bend.knot
            below, above = (np.mean(each**2) ** 0.5 for each in (offsets.clip(max=0), offsets.clip(min=0)))
            if min(below, above) <= _OVERHANG * offsets.std():
                design[mask, place] = offsets * (below < above)
                changes.append((part, place, line if below < above else None))
    return design, changes


def _resting_on_rounding(found: EquationSet, rows: CodedRows, masks: np.ndarray, table: TrainingTable) -> str | None:
    """Return the name of the column whose rounding errors move the predictions most, or None if none moves them much.

    Two columns may be one quantity, of which one is rounded. Huge opposite slopes on the two then fit the target with
    the rounding errors, and the prediction changes when the column is recorded with more digits. A required
    column is never named, and nor is any column of an equation that does not select or has several classes.
    """
    if not table.parameters.select or table.parameters.family.has_classes:
        return None
    terms, moves = found.terms(rows.cells, masks), {}
    spread = np.std(terms.sum(1) + found.intercepts[masks.argmax(0)])
    numbers = dict.fromkeys(each.column for each in found.predictors if not each.is_indicator)
    for name in (each for each in numbers if each not in table.constraints.required):
        own, place = [each.column == name for each in found.predictors], table.schema.place(name)
        effect = terms[:, own].sum(1)
        effect -= (masks @ effect / masks.sum(1)) @ masks  # the rest is cancelled by the segments' intercepts
        if effect.std() > _CANCELLED * spread and (unit := _last_digit(rows.cells[:, place])):
            # A rounding error is spread evenly over one unit.
            moved = rows.cells + unit / 12**0.5 * (np.arange(rows.cells.shape[1]) == place)
            moves[name] = np.sqrt(np.mean((found.terms(moved, masks) - terms).sum(1) ** 2))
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
