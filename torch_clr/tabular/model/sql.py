"""A fitted model as SQL expressions."""

from dataclasses import dataclass

from torch_clr.logic.named import Comparison
from torch_clr.tabular.coding.cells import Value
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.coding.schema import Predictor
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.rules import Rule

_OPERATORS = {"<=": "<=", ">": ">", "==": "=", "!=": "<>"}
_JULIAN_DAY_OF_1970 = 2440587.5
# SQLite refuses a chain of 1,000 additions.
_SUM_LENGTH = 200


@dataclass(frozen=True)
class Sql:
    """Expressions over the table's columns that match `covers` and `predict`. The condition is never NULL."""

    condition: str
    prediction: str


def to_sql(model: Model, global_outside: bool) -> Sql:
    conditions = [_condition(model, rule) for rule in model.rules]
    cases = [f"WHEN {when} THEN {_equation(model, rule)}" for when, rule in zip(conditions, model.rules, strict=True)]
    otherwise = _equation(model, model.global_fit) if global_outside else "NULL"
    prediction = "\n  ".join(["CASE", *cases, f"ELSE {otherwise}"]) + "\nEND"
    return Sql(f"COALESCE({' OR '.join(conditions)}, FALSE)", prediction)


def _condition(model: Model, rule: Rule) -> str:
    terms = (" AND ".join(_comparison(model, literal) for literal in term.literals) for term in rule.condition.terms)
    return " OR ".join(f"({term or 'TRUE'})" for term in terms)


def _comparison(model: Model, literal: Comparison) -> str:
    column = model.column(literal.column)
    if literal.value is None:
        return f"{_cell(column)} IS NULL"
    return f"{_cell(column)} {_OPERATORS[literal.operator]} {_value(column, literal.value)}"


def _equation(model: Model, rule: Rule) -> str:
    products = zip(rule.coef, model.predictors, strict=True)
    pieces = [repr(rule.intercept), *(f"{coef!r} * {_predictor(model, predictor)}" for coef, predictor in products)]
    sums = (" + ".join(pieces[start : start + _SUM_LENGTH]) for start in range(0, len(pieces), _SUM_LENGTH))
    return " + ".join(f"({text})" for text in sums)


def _predictor(model: Model, predictor: Predictor) -> str:
    column = model.column(predictor.column)
    cell = _cell(column)
    if predictor.level is not None:
        # Inside COALESCE, SQLite would no longer match the category 3 with the text '3'.
        or_missing = f" OR {cell} IS NULL" if predictor.level == column.typical else ""
        return f"(CASE WHEN {cell} = {_value(column, predictor.level)}{or_missing} THEN 1 ELSE 0 END)"
    filled = f"COALESCE({cell}, {_value(column, column.typical)})"
    return f"({filled} - {_JULIAN_DAY_OF_1970})" if column.kind == "date" else filled


def _cell(column: Column) -> str:
    name = '"' + column.name.replace('"', '""') + '"'
    return f"julianday({name})" if column.kind == "date" else name


def _value(column: Column, value: Value) -> str:
    if not isinstance(value, str):
        return repr(value).upper()
    text = "'" + value.replace("'", "''") + "'"
    return f"julianday({text})" if column.kind == "date" else text
