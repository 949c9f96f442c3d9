"""A fitted model as SQL: one expression tree, which sqlglot writes in each dialect."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

import sqlglot
from sqlglot import exp

from torch_clr.logic.columns import Value
from torch_clr.logic.named import Comparison
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.cells import level_text
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.coding.schema import Predictor
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.rules import Rule

_OPERATORS: dict[str, Any] = {"<=": exp.LTE, ">": exp.GT, "<": exp.LT, ">=": exp.GTE, "==": exp.EQ, "!=": exp.NEQ}
_TRUTHS = {True: ("true", "1", "1.0"), False: ("false", "0", "0.0")}
# SQLite refuses a chain of 1,000 additions, and parsers that recurse give up sooner.
_CHAIN = 50


@dataclass(frozen=True)
class _Dialect:
    """What sqlglot can't translate without losing digits, in the dialect's own SQL. Each is a function of `x`.

    `time` and `instant` make a date comparable, without and with a time zone. `ticks` counts from 1970 to either, and
    a day has `ticks_a_day`. `seconds` is the length of a duration, where there is such a type.
    """

    time: str
    instant: str
    ticks: str
    ticks_a_day: float = 86400e6
    seconds: str | None = None
    number: str = "CAST(x AS DOUBLE)"


_EPOCH = "EXTRACT(EPOCH FROM x)"
_DIALECTS = {
    # SQLite casts any text to a number, and so '' and 'NA' to 0.
    "sqlite": _Dialect(
        "JULIANDAY(x)",
        "JULIANDAY(x)",
        "ROUND((x - 2440587.5) * 86400000)",
        86400e3,
        number="CASE WHEN x GLOB '*[0-9]*' THEN CAST(x AS REAL) END",
    ),
    "duckdb": _Dialect("CAST(x AS TIMESTAMP)", "CAST(x AS TIMESTAMPTZ)", "EPOCH_US(x)", seconds=_EPOCH),
    "postgres": _Dialect("CAST(x AS TIMESTAMP)", "CAST(x AS TIMESTAMPTZ)", _EPOCH, 86400.0, seconds=_EPOCH),
    "mysql": _Dialect(
        "CAST(x AS DATETIME(6))", "CAST(x AS DATETIME(6))", "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', x)"
    ),
    "spark": _Dialect("CAST(x AS TIMESTAMP_LTZ)", "CAST(x AS TIMESTAMP_LTZ)", "UNIX_MICROS(x)"),
    "bigquery": _Dialect("CAST(x AS TIMESTAMP)", "CAST(x AS TIMESTAMP)", "UNIX_MICROS(x)"),
    "snowflake": _Dialect("CAST(x AS TIMESTAMP_NTZ)", "CAST(x AS TIMESTAMP_TZ)", "DATE_PART(EPOCH_MICROSECOND, x)"),
}


@dataclass(frozen=True)
class Sql:
    """Expressions over the table's columns that match `covers` and `predict`. The condition is never NULL."""

    condition: str
    prediction: str


def to_sql(model: Model, global_outside: bool, dialect: str = "sqlite") -> Sql:
    if dialect not in _DIALECTS:
        raise ArgumentError("{dialect} must be one of {all}, got {got!r}", all=", ".join(_DIALECTS), got=dialect)
    if model.family.inverse_sql is None:
        raise ValueError(f"the {model.family.name} family has no inverse_sql, so it can't be written as SQL")
    writer = _Writer(model, dialect)
    conditions = [writer.condition(rule) for rule in model.rules]
    cases = [
        f"WHEN {when.sql(dialect)} THEN {writer.equation(rule).sql(dialect)}"
        for when, rule in zip(conditions, model.rules, strict=True)
    ]
    otherwise = writer.equation(model.global_fit) if global_outside else exp.Null()
    covered = exp.Coalesce(this=_joined(exp.Or, conditions), expressions=[exp.false()])
    return Sql(covered.sql(dialect), "\n  ".join(["CASE", *cases, f"ELSE {otherwise.sql(dialect)}"]) + "\nEND")


def quoted(name: str, dialect: str) -> str:
    # SQLite takes a name in double quotes for a string if no column has it, and a name in backticks never.
    return exp.to_identifier(name, quoted=True).sql("mysql" if dialect == "sqlite" else dialect)


class _Writer:
    def __init__(self, model: Model, dialect: str) -> None:
        self.model, self.name, self.dialect = model, dialect, _DIALECTS[dialect]

    def condition(self, rule: Rule) -> exp.Expression:
        terms = ([self._holds(literal) for literal in term.literals] or [exp.true()] for term in rule.condition.terms)
        return _joined(exp.Or, [_joined(exp.And, term) for term in terms])

    def equation(self, rule: Rule) -> exp.Expression:
        products = zip(rule.coef, self.model.predictors, strict=True)
        pieces = [exp.Mul(this=_double(coef), expression=self._predictor(each)) for coef, each in products if coef]
        total = _joined(exp.Add, [_double(rule.intercept), *pieces])
        return exp.Exp(this=total) if self.model.scale == "log" else total

    def _holds(self, literal: Comparison) -> exp.Expression:
        column = self.model.column(literal.column)
        operator, written = literal.written()
        if written is None:
            return self._is_missing(column)
        values = written if isinstance(written, tuple) else (written,)
        if column.kind == "boolean":
            wanted = [truth for truth in _TRUTHS if (truth in values) == (operator in ("==", "in"))]
            return self._is_truth(column, wanted) if wanted else exp.false()
        cell, operands = self._cell(column), [each for value in values for each in self._operands(column, value)]
        if operator in _OPERATORS and len(operands) == 1:
            test: exp.Expression = _OPERATORS[operator](this=cell, expression=operands[0])
        else:
            test = exp.In(this=cell, expressions=operands)
            test = test if operator in ("==", "in") else exp.Not(this=exp.Paren(this=test))
        if operator in ("!=", "not in") and _has_blanks(column):
            return exp.And(this=test, expression=exp.NEQ(this=exp.Trim(this=cell.copy()), expression=_text("")))
        return test

    def _is_missing(self, column: Column) -> exp.Expression:
        if column.kind == "boolean":
            known = exp.Coalesce(this=self._is_truth(column, [True, False]), expressions=[exp.false()])
            return exp.Not(this=known)
        cell = self._cell(column)
        cell = exp.Nullif(this=exp.Trim(this=cell), expression=_text("")) if _has_blanks(column) else cell
        return exp.Is(this=cell, expression=exp.Null())

    def _is_truth(self, column: Column, truths: list[bool]) -> exp.Expression:
        """Through text, since Booleans are stored as such, as 0 and 1, and as words."""
        words = [_text(word) for truth in truths for word in _TRUTHS[truth]]
        return exp.In(this=exp.Lower(this=self._cell(column)), expressions=words)

    def _predictor(self, predictor: Predictor) -> exp.Expression:
        column = self.model.column(predictor.column)
        if predictor.level is not None:
            test = self._holds(Comparison(column.name, "==", predictor.level))
            if predictor.level == column.typical:
                test = exp.Or(this=test, expression=self._is_missing(column))
            return exp.Case(ifs=[exp.If(this=test, true=exp.Literal.number(1))], default=exp.Literal.number(0))
        cell = self._cell(column)
        if column.kind == "date":
            ticks = exp.Cast(this=self._apply(self.dialect.ticks, cell), to=exp.DataType.build("double"))
            cell = exp.Div(this=ticks, expression=_double(self.dialect.ticks_a_day), typed=True, safe=False)
        return exp.Coalesce(this=cell, expressions=[_double(column.code(column.typical))])

    def _cell(self, column: Column) -> exp.Expression:
        cell: exp.Expression = exp.column(column.name, quoted=True)
        if self.name == "sqlite":
            cell = exp.Var(this=quoted(column.name, self.name))
        if column.spelling is not None:
            raise ValueError(
                f"column {column.name!r} held {column.kind}s as text that SQL does not read: "
                f"convert it to {column.kind}s, and fit again"
            )
        if column.duration:
            if self.dialect.seconds is None:
                raise ValueError(
                    f"column {column.name!r} holds durations, which are stored in no one way in {self.name}: "
                    "convert it to seconds, as with .dt.total_seconds(), and fit again"
                )
            cell = self._apply(self.dialect.seconds, cell)
        if column.kind == "date":
            return self._apply(self.dialect.instant if column.zoned else self.dialect.time, cell)
        if column.kind == "number" or _has_numbers(column):
            return self._apply(self.dialect.number, cell)
        return exp.Cast(this=cell, to=exp.DataType.build("text"))

    def _operands(self, column: Column, value: Value) -> list[exp.Expression]:
        """The value, in each form that `_cell` may give it."""
        if column.kind == "number" or _has_numbers(column):
            return [_double(float(value))]
        if column.kind != "date":
            text = level_text(value)
            others = _TRUTHS[value] if isinstance(value, bool) else [f"{text}.0"] * text.lstrip("-").isdecimal()
            return [_text(text), *(_text(other) for other in others if other not in map(level_text, column.levels))]
        # SQLite would round to the millisecond, and so put the last moment of a day in the next.
        moment = datetime.fromisoformat(str(value))
        text = moment.isoformat(" ", "milliseconds" if self.name == "sqlite" and moment.microsecond else "auto")
        return [self._apply(self.dialect.instant if column.zoned else self.dialect.time, _text(text))]

    def _apply(self, function: str, argument: exp.Expression) -> exp.Expression:
        tree = _parsed(function, self.name)
        return tree.transform(lambda node: argument.copy() if node == exp.column("x") else node)


@cache
def _parsed(function: str, dialect: str) -> Any:
    return sqlglot.parse_one(function, dialect=dialect)


def _has_numbers(column: Column) -> bool:
    return bool(column.levels) and all(
        type(level) in (int, float) and abs(float(level)) <= 2**53 for level in column.levels
    )


def _has_blanks(column: Column) -> bool:
    """Whether a blank cell is missing. In a model that an earlier release saved, it may be a category."""
    return column.kind == "category" and not _has_numbers(column) and all(str(level).strip() for level in column.levels)


def _double(number: float) -> exp.Expression:
    """Without an exponent, most engines would read a decimal of fixed width, whose products overflow."""
    text = repr(float(number))
    return exp.Literal(this=text if "e" in text else f"{text.removesuffix('.0')}e0", is_string=False)


def _text(text: str) -> exp.Expression:
    return exp.Literal.string(text)


def _joined(operator: type[exp.Expression], parts: Sequence[exp.Expression]) -> exp.Expression:
    if len(parts) > _CHAIN:
        chains = [_joined(operator, parts[start : start + _CHAIN]) for start in range(0, len(parts), _CHAIN)]
        return _joined(operator, [exp.Paren(this=each) for each in chains])
    parts = [exp.Paren(this=part) if operator is exp.Or and isinstance(part, exp.And) else part for part in parts]
    total = parts[0]
    for part in parts[1:]:
        total = operator(this=total, expression=part)
    return total
