"""A model's `RuleModel` as two expressions: which rows are covered, and what is predicted."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch_clr.logic.condition import Condition
from torch_clr.logic.named import Comparison
from torch_clr.stored.pickles import public
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.sql.dialects import DIALECTS
from torch_clr.tabular.sql.literals import LiteralWriter, filled

# SQLite refuses a chain of 1,000 additions, and parsers that recurse give up sooner.
_CHAIN = 50
# Past this, PostgreSQL and MySQL stop a query whose exponential overflows or underflows.
_LARGEST_EXPONENT = 700.0


@public("torch_clr.tabular")
@dataclass(frozen=True)
class Sql:
    """Expressions over the table's columns that match `covers` and `predict`. The condition is never NULL.

    A classifier's prediction is the probability of its event.
    """

    condition: str
    prediction: str


def to_sql(model: Model, global_outside: bool, dialect: str = "sqlite") -> Sql:
    if dialect not in DIALECTS:
        raise ArgumentError("{dialect} must be one of {all}, got {got!r}", all=", ".join(DIALECTS), got=dialect)
    if model.family.inverse_sql is None:
        raise ValueError(f"the {model.family.name} family has no inverse_sql, so it can't be written as SQL")
    if model.exposure == "":
        raise ValueError("SQL needs the name of the exposure's column: fit with a named one, as in table['years']")
    writer = _Writer(model, dialect)
    conditions = [writer.condition(each) for each in model.rule_model.conditions]
    count = len(conditions) - model.covers_all
    cases = [f"WHEN {when} THEN {writer.prediction(place)}" for place, when in enumerate(conditions[:count])]
    otherwise = writer.prediction(count) if global_outside else "NULL"
    covered = "TRUE" if model.covers_all else f"COALESCE({_joined(' OR ', conditions)}, FALSE)"
    return Sql(covered, "\n  ".join(["CASE", *cases, f"ELSE {otherwise}"]) + "\nEND" if cases else otherwise)


class _Writer(LiteralWriter):
    def condition(self, condition: Condition) -> str:
        terms = [_joined(" AND ", [*map(self.holds, term.literals)] or ["TRUE"]) for term in condition.named().terms]
        return _joined(" OR ", [f"({term})" for term in terms] if len(terms) > 1 else terms or ["FALSE"])

    def prediction(self, place: int) -> str:
        """That of one equation, whose sum is in the order of `RuleModel`'s."""
        model, own = self.model, self.model.rule_model
        *coefs, intercept = own.weights[place].tolist()
        limits = [(-math.inf, math.inf)] * len(coefs) if own.limits is None else own.limits[place, :-1].tolist()
        slopes = zip(coefs, model.predictors, limits, strict=True)
        pieces = [
            f"{self.constant(coef)} * {self._within(self._value(each), *ends)}" for coef, each, ends in slopes if coef
        ]
        total, inverse = _joined(" + ", [self.constant(intercept), *pieces]), str(model.family.inverse_sql)
        bound = _LARGEST_EXPONENT if "EXP" in inverse.upper() else math.inf
        total = self._within(f"({total})", -bound, bound if model.ceiling is None else min(bound, model.ceiling))
        prediction = re.sub(r"\bx\b", lambda _: total, inverse)
        return f"{prediction} * {self.cell(Column(model.exposure, 'number'))}" if model.exposure else prediction

    def _value(self, predictor: Predictor) -> str:
        column = self.model.column(predictor.column)
        if predictor.transform == "missing":
            return f"CASE WHEN {self.is_missing(column)} THEN 1 ELSE 0 END"
        if predictor.level is not None:
            test = self.holds(Comparison(column.name, "==", predictor.level))
            test += f" OR {self.is_missing(column)}" if predictor.level == column.typical else ""
            return f"CASE WHEN {test} THEN 1 ELSE 0 END"
        cell = self.cell(column)
        if column.kind == "date":
            ticks = filled(self.dialect.number, filled(self.dialect.ticks, cell))
            cell = f"{ticks} / {self.constant(self.dialect.ticks_a_day)}"
        value = f"COALESCE({cell}, {self.constant(column.code(column.typical))})"
        if predictor.transform is not None:
            value = self._within(f"{value} - {self.constant(predictor.knot)}", predictor.floor, math.inf)
        return f"LN({value})" if predictor.transform == "log" else value

    def _within(self, value: str, low: float, high: float) -> str:
        value = f"{self.dialect.greatest}({value}, {self.constant(low)})" if math.isfinite(low) else value
        return f"{self.dialect.least}({value}, {self.constant(high)})" if math.isfinite(high) else value


def _joined(operator: str, parts: Sequence[str]) -> str:
    if len(parts) <= _CHAIN:
        return operator.join(parts)
    chains = (operator.join(parts[start : start + _CHAIN]) for start in range(0, len(parts), _CHAIN))
    return _joined(operator, [f"({chain})" for chain in chains])
