"""Keep the estimators' `monotonic_cst` and `require`, from the columns of a table down to an equation's coefficients.

A monotonic column stays out of the conditions, so a row's equation does not change with that column. Within each
equation, the column's curve is a sum of pieces that each only rise, and every piece's coefficient keeps the column's
sign. The result is restated on the usual lines, bends and levels, so a constrained model is an ordinary one.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np
import pandas as pd

from torch_clr.equations import Equation
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.kinds import Column, label_of
from torch_clr.tabular.coding.predictors import MAX_PREDICTORS, Predictor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.coding.usable import UsableTable, column_notices, resolve_names
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.model.residuals import working_rows

# Past its end, a piece is the difference of two growing terms. It keeps this share of its slope there, since their
# rounding errors would make an exactly flat curve wobble both ways.
_LEFTOVER = 1e-8
_CLEAR = 3.0  # standard errors by which the target must go against a column's direction for a notice


@dataclass(frozen=True, eq=False)
class Constraints:
    """The direction of each monotonic column, as its entry in `signs`, and the names of the `required` columns.

    `trusted` has the range of the ordinary cells of each monotonic column that also has far ones. To count a far cell
    as missing would break the constraint, so an equation reads that cell as the nearer end of this range. `is_capped`
    says that `max_predictors` is set.
    """

    signs: dict[str, int]
    required: tuple[str, ...]
    is_capped: bool
    trusted: dict[str, tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, parameters: Parameters, names: list[str], in_condition: Collection[str]) -> "Constraints":
        """Return the constraints that the parameters set on a table whose columns have these `names`.

        `in_condition` names the columns in the user's own condition. A conflict with that condition, `condition_on` or
        `regress_on` raises an error.
        """
        signs = dict(parameters.monotonic_cst or ())
        constraints = cls(signs, parameters.require or (), parameters.max_predictors is not None)
        regressors = resolve_names(parameters.regress_on, "regress_on", names)
        conditional = resolve_names(parameters.condition_on, "condition_on", names) or ()
        for name in constraints.names:
            argument = "{monotonic_cst}" if name in constraints.signs else "{require}"
            if regressors is not None and name not in regressors:
                raise ArgumentError(f"{{name!r}} is in {argument}, so it must be in {{regress_on}} too", name=name)
            if name in constraints.signs and (name in conditional or name in in_condition):
                other = "{condition_on}" if name in conditional else "{condition}"
                reason = "a prediction could jump the wrong way where a condition on it ends"
                raise ArgumentError(f"{{name!r}} is in {argument}, so it can't be in {other}: {reason}", name=name)
        return constraints

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.signs, *self.required]))

    def on_table(self, usable: UsableTable, frame: pd.DataFrame) -> tuple["Constraints", UsableTable]:
        """Return the constraints with their `trusted` ranges, and the table with its monotonic columns adjusted.

        Those columns lose their fences and may not enter a condition. A category's levels are put in the order that its
        dtype in `frame` declares.
        """
        columns, cells, trusted = list(usable.columns), usable.cells, {}
        for place, column in enumerate(usable.columns):
            if column.name not in self.signs:
                continue
            if column.kind == "category":
                cells = cells.copy(order="K")
                columns[place] = _in_declared_order(column, frame[column.name].dtype)
                cells[:, place] = columns[place].read(frame[column.name])
                continue
            if column.has_outliers:
                within = column.within_fences(cells[:, place])
                trusted[column.name] = float(np.nanmin(within)), float(np.nanmax(within))
            columns[place] = replace(column, fences=(None, None), has_outliers=False)
        usable = replace(usable, columns=tuple(columns), cells=cells, conditional=usable.conditional - set(self.signs))
        return replace(self, trusted=trusted), usable

    def offered(
        self, predictors: Sequence[Predictor], blocks: list[str], columns: Sequence[Column]
    ) -> tuple[tuple[Predictor, ...], list[str]]:
        """Return the `predictors` and the `blocks`, changed to give each level of a monotonic category a predictor.

        `blocks` names the columns that are offered as random effects, and loses the monotonic ones. The typical level
        stays the reference. A required column that is in neither list raises an error.
        """
        ordered = [each for each in columns if each.name in self.signs and each.kind == "category"]
        levels = [Predictor(each.name, level) for each in ordered for level in each.levels if level != each.typical]
        # The levels stand together, so that equal effects are also added up with the same rounding.
        predictors = (*(each for each in predictors if each not in levels), *levels)
        blocks = [name for name in blocks if name not in self.signs]
        for name in self.required:
            if name not in blocks and not any(each.column == name and not each.transform for each in predictors):
                reason = "it does not vary, or has only levels that are too rare or too many for these settings"
                raise ArgumentError("{require}: {name!r} can't enter an equation: {why}", name=name, why=reason)
        return predictors, blocks

    def as_fitted(self, rows: CodedRows, schema: Schema) -> CodedRows:
        """Return the rows with the far cells of the monotonic columns at the ends of their `trusted` ranges."""
        if not self.trusted:
            return rows
        cells = rows.cells.copy()
        for name, ends in self.trusted.items():
            cells[:, schema.place(name)] = cells[:, schema.place(name)].clip(*ends)
        return replace(rows, cells=cells, predictors=schema.design(cells))

    def constrained(self, equation: Equation, schema: Schema) -> tuple[Equation, np.ndarray | None]:
        """Return the fitter `equation` under the constraints, and a (d, D) matrix that makes its design.

        The constrained fitter is for the schema's d predictors times that matrix, or for the predictors as they are if
        the matrix is None. The first d columns are the predictors themselves, with zeros for an ordered category's
        levels. The others are that category's steps, and the rising pieces of the monotonic curves. Under a cap on the
        predictors a curve gets no such pieces, since each takes two slopes.
        """
        if not self.names:
            return equation, None
        predictors, lift, pieces = schema.predictors, np.eye(len(schema.predictors)), []
        signs = [0 if each.transform == "missing" else self.signs.get(each.column, 0) for each in predictors]
        is_required = [each.column in self.required and not each.transform for each in predictors]
        for name in sorted(self.signs.keys() & {each.column for each in predictors}):
            if is_ordered := (column := schema.column(name)).kind == "category":
                lift[:, [each.column == name and each.level is not None for each in predictors]] = 0
            own = _steps(column, predictors) if is_ordered else [] if self.is_capped else _ramps(name, predictors)
            pieces += own
            signs += [self.signs[name]] * len(own)
            is_required += [is_ordered and name in self.required] * len(own)
        lift = np.column_stack([lift, *pieces])
        required = np.flatnonzero(lift.any(0) & np.array(is_required, bool)).tolist()
        try:
            return equation.constrained([*signs, 0], required), lift if pieces else None
        except ValueError as error:
            argument = "{monotonic_cst}" if any(signs) else "{require}"
            other = "{max_predictors}" if self.is_capped else "{fitter}"
            raise ArgumentError(f"{argument} conflicts with {other}: {{error}}", error=error) from None

    def notices(self, model: Model, rows: CodedRows, linear: np.ndarray) -> list[str]:
        """Return the notices of far cells, and of the columns that lack an effect which the user would expect.

        Those are the required columns without an effect under some rule, and the monotonic columns without any effect
        that the target clearly goes against. `linear` is the model's linear predictor on its training `rows`.
        """
        far = "they are read as the nearer end of the other cells' range, which keeps the prediction monotonic"
        idle, opposed, rules = {}, {}, (*model.rules, *filter(None, [model.rest]))
        for name in self.names:
            own = np.array([each.column == name and each.transform != "missing" for each in model.predictors], bool)
            has_effect = [rule.slopes[own].any() for rule in rules]
            if name in self.required and not all(has_effect):
                cause = "its effect would go the wrong way, or " * (name in self.signs)
                idle[name] = f"{cause}it does not vary on that equation's rows"
            elif not any(has_effect) and self.signs[name] * _trend(model, name, rows, linear) < -_CLEAR:
                opposed[name] = "the target clearly moves the other way. Check the direction of the constraint"
        found = column_notices("Found outliers in", dict.fromkeys(self.trusted, far))
        found += column_notices("No equation uses the monotonic", opposed)
        return found + column_notices("An equation has a coefficient of 0 for the required", idle)


def _trend(model: Model, name: str, rows: CodedRows, linear: np.ndarray) -> float:
    """Return the score statistic, in robust standard errors, for a slope in the ranks of the column `name`."""
    steps, ranks = working_rows(model.family, rows, linear), pd.Series(rows.cells[:, model.place(name)]).rank(pct=True)
    scores = steps.weight * (steps.target - linear) * (ranks - ranks.mean()).fillna(0).to_numpy()
    return float(scores.sum() / (np.linalg.norm(scores) or 1))


def _in_declared_order(column: Column, dtype: object) -> Column:
    """Return an ordered category with all its declared levels, in their order. An unseen one still has a place.

    A no and a yes need no declared order.
    """
    if not (isinstance(dtype, pd.CategoricalDtype) and dtype.ordered):
        answers = sorted(column.levels, key=lambda level: str(level).casefold())
        if [str(each).casefold() for each in answers] in (["no", "yes"], ["n", "y"], ["false", "true"], ["0", "1"]):
            return replace(column, levels=tuple(answers))
        template = (
            "{monotonic_cst}: the categories of {name!r} have no order. Give them one, with "
            "pd.Categorical(cells, categories, ordered=True) (--order)"
        )
        raise ArgumentError(template, name=column.name)
    if (count := len(dtype.categories)) > MAX_PREDICTORS:
        template = "{monotonic_cst}: {name!r} has {count:,} categories, and the limit is {most:,}. Code them as numbers"
        raise ArgumentError(template, name=column.name, count=count, most=MAX_PREDICTORS)
    labels = dict.fromkeys(label for label in map(label_of, dtype.categories) if label != "")
    return replace(column, levels=tuple(labels))


def _ramps(name: str, predictors: Sequence[Predictor]) -> list[np.ndarray]:
    """Return the pieces of a number's curve that rise from the start or from one knot, and stop at a later knot.

    Each piece is a (d,) vector of coefficients on the `predictors`. `name` is that of the column.
    """
    knots = {
        each.knot if each.transform else -np.inf: place
        for place, each in enumerate(predictors)
        if each.column == name and each.level is None and each.transform in (None, "bend")
    }
    places = np.arange(len(predictors))
    pairs = combinations(sorted(knots), 2)
    return [(1 + _LEFTOVER) * (places == knots[low]) - (places == knots[high]) for low, high in pairs]


def _steps(column: Column, predictors: Sequence[Predictor]) -> list[np.ndarray]:
    """Return a step up between each two neighbouring levels, as a (d,) vector of coefficients on the `predictors`.

    Every step is 0 at the typical level. A step is left out unless each level that it moves has a predictor.
    """
    base, count = column.code(column.typical), len(column.levels)
    levels = [each.level if each.column == column.name else None for each in predictors]
    codes = np.array([np.nan if level is None else column.code(level) for level in levels])
    steps = [(1.0 * (codes >= at), count - at) if at > base else (-1.0 * (codes < at), at) for at in range(1, count)]
    return [step for step, moved in steps if np.count_nonzero(step) == moved]
