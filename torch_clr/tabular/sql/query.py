"""A model's `RuleModel` as two expressions: which rows are covered, and what is predicted."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch_clr.rules.columns import Value
from torch_clr.rules.condition import Condition
from torch_clr.rules.named import Comparison
from torch_clr.stored.pickles import public
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.sql.dialects import DIALECTS
from torch_clr.tabular.sql.literals import LiteralWriter, filled

# SQLite refuses a chain of 1,000 additions, and parsers that recurse give up sooner.
_CHAIN = 50
# Some engines limit the length of a list of expressions, so a long table of effects is a sum of shorter ones.
_MOST_CASES = 1000
# Past this, PostgreSQL and MySQL stop a query whose exponential overflows or underflows.
_LARGEST_EXPONENT = 700.0


@public("torch_clr.tabular")
@dataclass(frozen=True)
class Sql:
    """Two SQL expressions over the table's columns, which match `covers` and `predict`. The condition is never NULL.

    A classifier's prediction is the probability of its event.
    """

    condition: str
    prediction: str


def to_sql(model: Model, global_outside: bool, dialect: str = "sqlite") -> Sql:
    """Return the model as SQL. Unless `global_outside`, the prediction is NULL on a row that no rule covers."""
    if dialect not in DIALECTS:
        raise ArgumentError("{dialect} must be one of {all}, got {got!r}", all=", ".join(DIALECTS), got=dialect)
    if model.family.inverse_sql is None:
        raise ValueError(f"the {model.family.name} family has no inverse_sql, so it can't be written as SQL")
    if model.exposure == "":
        raise ValueError("SQL needs the name of the exposure's column: fit with a named one, as in table['years']")
    writer = _Writer(model, dialect)
    conditions = [writer.condition(each) for each in model.rule_model.conditions]
    covered = "TRUE" if model.covers_all else f"COALESCE({_joined(' OR ', conditions)}, FALSE)"
    if global_outside and not model.covers_all:
        prediction = writer.prediction(conditions)
    else:
        prediction = writer.prediction(conditions[:-1])
        prediction = prediction if model.covers_all else f"CASE WHEN {covered} THEN {prediction} END"
    if (longest := writer.dialect.longest) is not None and len(prediction) > longest:
        raise ValueError(
            f"the prediction has {len(prediction):,} characters, and a query in {dialect} may have {longest:,}: "
            "leave the categories with the most levels out of the equations, and fit again"
        )
    return Sql(covered, prediction)


class _Writer(LiteralWriter):
    """The writer of a model's conditions and equations in one dialect of SQL."""

    def condition(self, condition: Condition) -> str:
        terms = [_joined(" AND ", [*map(self.holds, term.literals)] or ["TRUE"]) for term in condition.named().terms]
        return _joined(" OR ", [f"({term})" for term in terms] if len(terms) > 1 else terms or ["FALSE"])

    def prediction(self, conditions: Sequence[str]) -> str:
        """Return the prediction of the first equation whose condition holds, or else of the equation after those."""
        model, inverse = self.model, str(self.model.family.inverse_sql)
        total = f"({self._linear(conditions)})"
        bound = _LARGEST_EXPONENT if "EXP" in inverse.upper() else math.inf
        total = self._within(total, -bound, bound if model.ceiling is None else min(bound, model.ceiling))
        prediction = re.sub(r"\bx\b", lambda _: total, inverse)
        return f"{prediction} * {self.cell(Column(model.exposure, 'number'))}" if model.exposure else prediction

    def _linear(self, conditions: Sequence[str]) -> str:
        """Return the value of each row's equation. A table of effects is long, so it stands once, after the cases."""
        own, count = self.model.rule_model, len(conditions) + 1
        weights = own.weights[:count].tolist()
        sums, tables = [[self.constant(each[-1])] for each in weights], []
        for place, predictor in enumerate(self.model.predictors):
            coefs = [each[place] for each in weights]
            if not any(coefs):
                continue
            limits = [(-math.inf, math.inf)] * count if own.limits is None else own.limits[:count, place].tolist()
            value = self._value(predictor)
            if predictor.transform == "effects" and limits == limits[:1] * count:
                factor = _first_case(conditions, [self.constant(coef) for coef in coefs])
                tables.append(f"{factor} * {self._within(value, *limits[0])}")
                continue
            for pieces, coef, ends in zip(sums, coefs, limits, strict=True):
                pieces += [f"{self.constant(coef)} * {self._within(value, *ends)}"] * bool(coef)
        return _joined(" + ", [_first_case(conditions, [_joined(" + ", pieces) for pieces in sums]), *tables])

    def _value(self, predictor: Predictor) -> str:
        """Return the expression for a predictor, which equals what `Predictor.values` computes."""
        column = self.model.column(predictor.column)
        if predictor.transform == "effects":
            return self._effect(column, predictor.effects)
        if column.categorical:
            tests = [] if predictor.level is None else [self.holds(Comparison(column.name, "==", predictor.level))]
            tests += [self.is_missing(column)] * (predictor.level in (None, column.typical))
            return _indicator(" OR ".join(tests))
        if predictor.transform == "missing":
            return _indicator(f"{self._number(column)} IS NULL")
        value = f"COALESCE({self._number(column)}, {self.constant(column.code(column.typical))})"
        if predictor.level is not None:
            return _indicator(f"{value} = {self.constant(column.code(predictor.level))}")
        if predictor.ends is not None:
            return f"({value} - {self._within(value, *predictor.ends)})"
        if predictor.transform is not None:
            value = self._within(f"{value} - {self.constant(predictor.knot)}", predictor.floor, math.inf)
        return f"LN({value})" if predictor.transform == "log" else value

    def _number(self, column: Column) -> str:
        """Return a number, or a date as days since 1970. It is NULL if the cell is missing or outside the fences."""
        cell = self.cell(column)
        if column.kind == "date":
            ticks = filled(self.dialect.number, filled(self.dialect.ticks, cell))
            cell = f"{ticks} / {self.constant(self.dialect.ticks_a_day)}"
        fences = zip((">=", "<="), column.fences, strict=True)
        tests = [f"{cell} {operator} {self.constant(fence)}" for operator, fence in fences if fence is not None]
        return f"CASE WHEN {' AND '.join(tests)} THEN {cell} END" if tests else cell

    def _effect(self, column: Column, effects: Sequence[tuple[Value, float]]) -> str:
        """Return the cell's entry in a table of effects, or 0 if it has none."""
        cell = self.cell(column) if column.categorical else self._number(column)
        operands = zip(self.operands(column, [level for level, _ in effects]), effects, strict=True)
        entries = {form: self.constant(effect) for forms, (_, effect) in operands for form in forms}
        if (lookup := self.dialect.lookup) is not None:
            found = lookup.format(cell=cell, levels=", ".join(entries), effects=", ".join(entries.values()))
            return f"COALESCE({found}, 0)"
        cases = [f"WHEN {level} THEN {effect}" for level, effect in entries.items()]
        parts = (" ".join(cases[start : start + _MOST_CASES]) for start in range(0, len(cases), _MOST_CASES))
        return f"({_joined(' + ', [f'CASE {cell} {part} ELSE 0 END' for part in parts])})"

    def _within(self, value: str, low: float, high: float) -> str:
        """Return the expression clamped to the range from `low` to `high`, either of which may be infinite."""
        value = f"{self.dialect.greatest}({value}, {self.constant(low)})" if math.isfinite(low) else value
        return f"{self.dialect.least}({value}, {self.constant(high)})" if math.isfinite(high) else value


def _indicator(test: str) -> str:
    return f"CASE WHEN {test} THEN 1 ELSE 0 END"


def _first_case(conditions: Sequence[str], values: Sequence[str]) -> str:
    """Return the value of the first condition that holds, or the last value if none holds."""
    if len(set(values)) == 1:
        return values[0]
    cases = [f"WHEN {when} THEN {value}" for when, value in zip(conditions, values[:-1], strict=True)]
    return "\n  ".join(["CASE", *cases, f"ELSE {values[-1]}"]) + "\nEND"


def _joined(operator: str, parts: Sequence[str]) -> str:
    """Return the parts joined by the operator, in bracketed groups if one chain would be too long."""
    if len(parts) <= _CHAIN:
        return operator.join(parts)
    chains = (operator.join(parts[start : start + _CHAIN]) for start in range(0, len(parts), _CHAIN))
    return _joined(operator, [f"({chain})" for chain in chains])
