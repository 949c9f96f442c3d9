"""A fitted model as SQL that agrees with Python on every row, or a refusal that says why it could not.

A `Dialect` holds what each engine needs in its own form, since a translation would lose digits or characters.
`_LiteralWriter` writes columns and single comparisons, and `_QueryWriter` joins them into conditions and equations.
Users' names and categories are quoted by sqlglot.
"""

import math
import re
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from sqlglot import ErrorLevel, exp

from torch_clr.rules.columns import Value, level_text, tidy
from torch_clr.rules.condition import Condition
from torch_clr.rules.named import Comparison
from torch_clr.stored.pickles import public
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.coding.spelling import BLANKS, TRUTHS
from torch_clr.tabular.model.fitted import Model


def _by_pattern(blank: str = r"[\t-\r\x1c-\x1f\x85\p{Z}]", flags: str = "", backslash: str = "\\\\") -> str:
    """Return a template for `Dialect.label` that trims white space with regular expressions."""
    spaced = rf"REGEXP_REPLACE(@, '\xa0', ' '{flags})"
    return f"REGEXP_REPLACE({spaced}, '^{blank}+|{blank}+$', ''{flags})".replace("\\", backslash)


@dataclass(frozen=True)
class Dialect:
    """One engine's SQL templates, in which `@` stands for the argument, and its limits.

    Attributes
    ----------
    label : str
        Text as Python reads a category: with no-break spaces as spaces, and without white space at either end.
    time, instant : str
        A date in a form that can be compared, without and with a time zone. Most engines need only the first.
    ticks, ticks_a_day : str, float
        The time since 1970 of either, and its unit.
    seconds : str, optional
        The length of a duration, where there is such a type. Its months and years are as long as they are when the
        engine's usual driver hands the duration to Python.
    number, text : str
        A cell cast to a number in double precision, and to text.
    exact : str
        Text in a form that is compared character by character.
    constant : str
        A number in double precision.
    infinity : str, optional
        Infinity, or the largest number, for an engine that can't cast 'inf' to a number.
    greatest, least : str
        The names of the functions that give the larger and the smaller of two numbers.
    bits : tuple of str
        The literals for false and true in a column of bits, if the engine has such columns.
    substitutes : bool
        Whether the engine replaces `${name}` by a variable, even within quotes.
    folds_names : bool
        Whether quoted names that differ only in letter case are the same column.
    lookup : str, optional
        The entry of `{effects}` at the place of `{cell}` among `{levels}`, or NULL. An engine needs this template if
        its `CASE` would compute the cell again for every level.
    longest : int, optional
        The most characters that a query may have.
    """

    label: str = _by_pattern()
    time: str = "CAST(@ AS TIMESTAMP)"
    instant: str | None = None
    ticks: str = "UNIX_MICROS(@)"
    ticks_a_day: float = 86400e6
    seconds: str | None = None
    number: str = "CAST(@ AS DOUBLE)"
    text: str = "CAST(@ AS TEXT)"
    exact: str = "@"
    constant: str = "@"
    infinity: str | None = None
    greatest: str = "GREATEST"
    least: str = "LEAST"
    bits: tuple[str, ...] = ()
    folds_names: bool = True
    substitutes: bool = False
    lookup: str | None = None
    longest: int | None = None


_ESCAPED_BLANKS = "".join(f"\\u{ord(blank):04x}" for blank in BLANKS)
DIALECTS = {
    "sqlite": Dialect(
        label=f"TRIM(REPLACE(@, CHAR(160), ' '), CHAR({','.join(str(ord(blank)) for blank in BLANKS)}))",
        time="JULIANDAY(@)",
        ticks="ROUND((@ - 2440587.5) * 86400000)",
        ticks_a_day=86400e3,
        # SQLite casts any text to a number, and so '' and 'NA' to 0.
        number="CASE WHEN @ GLOB '*[0-9]*' THEN CAST(@ AS REAL) END",
        infinity="9e999",
        greatest="MAX",
        least="MIN",
    ),
    "duckdb": Dialect(
        label=_by_pattern(flags=", 'g'", backslash="\\"),
        instant="CAST(@ AS TIMESTAMPTZ)",
        ticks="EPOCH_US(@)",
        # EPOCH would count 12 months as 365.25 days, although DuckDB stores 360 days from pandas as 12 months.
        seconds="EPOCH_US(@) / 1e6",
        lookup="LIST_EXTRACT([{effects}], LIST_POSITION([{levels}], {cell}))",
    ),
    "postgres": Dialect(
        label=_by_pattern(r"[\t-\r\u001c- \u0085\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]", ", 'g'", "\\"),
        instant="CAST(@ AS TIMESTAMPTZ)",
        ticks="EXTRACT(EPOCH FROM @)",
        ticks_a_day=86400.0,
        # The epoch gives each year 365.25 days, and psycopg gives it 365.
        seconds="EXTRACT(EPOCH FROM @) - 21600 * EXTRACT(YEAR FROM @)",
        number="CAST(@ AS DOUBLE PRECISION)",
        folds_names=False,
    ),
    "mysql": Dialect(
        time="CAST(@ AS DATETIME(6))",
        ticks="TIMESTAMPDIFF(MICROSECOND, '1970-01-01', @)",
        # Numbers and bits have the character set "binary". Any other cell is read as text, since MySQL would cast an
        # ENUM or a SET to its index, and blank text to 0.
        number=(
            "CASE WHEN CHARSET(@) = 'binary' THEN CAST(@ AS DOUBLE) "
            "WHEN CAST(@ AS CHAR) REGEXP '[0-9]' THEN CAST(CAST(@ AS CHAR) AS DOUBLE) END"
        ),
        text="CAST(@ AS CHAR)",
        infinity=repr(sys.float_info.max),
        # The usual collations ignore letter case and accents.
        exact="CAST(@ AS BINARY)",
        bits=("X'00'", "X'01'"),
    ),
    "spark": Dialect(time="CAST(@ AS TIMESTAMP_LTZ)", text="CAST(@ AS STRING)", substitutes=True),
    "bigquery": Dialect(number="CAST(@ AS FLOAT64)", text="CAST(@ AS STRING)", longest=2**20),
    "snowflake": Dialect(
        label=f"TRIM(REPLACE(@, CHR(160), ' '), '{_ESCAPED_BLANKS}')",
        time="CAST(@ AS TIMESTAMP_NTZ)",
        instant="CAST(@ AS TIMESTAMP_TZ)",
        ticks="DATE_PART(EPOCH_MICROSECOND, @)",
        # Snowflake reads a numeric literal as a fixed-point number, even one with an exponent.
        constant="CAST('@' AS DOUBLE)",
        folds_names=False,
    ),
}


_OPERATORS = {"==": "=", "!=": "<>"}


def quoted(name: str, dialect: str) -> str:
    """Return a column's or a table's name as a quoted identifier of the dialect."""
    if DIALECTS[dialect].substitutes and "${" in name:
        raise ValueError(f"{dialect} would take part of the name {name!r} for a variable: rename it")
    # SQLite takes a name in double quotes for a string if no column has it, and a name in backticks never.
    return exp.to_identifier(name, quoted=True).sql("mysql" if dialect == "sqlite" else dialect)


class _LiteralWriter:
    """The writer of a model's columns, constants and single comparisons in one dialect of SQL."""

    def __init__(self, model: Model, dialect: str) -> None:
        self.model, self.name, self.dialect = model, dialect, DIALECTS[dialect]

    def holds(self, literal: Comparison) -> str:
        """Return a test that is true where the comparison holds, and false or NULL elsewhere."""
        column = self.model.column(literal.column)
        operator, written = literal.written()
        if written is None:
            return self.is_missing(column) if operator == "missing" else f"NOT ({self.is_missing(column)})"
        values, affirms = written if isinstance(written, tuple) else (written,), operator in ("==", "in")
        if column.kind == "boolean":
            return self._is_truth(column, [truth for truth in (True, False) if (truth in values) == affirms])
        cell, operands = self.cell(column), [each for forms in self.operands(column, values) for each in forms]
        if operator not in ("in", "not in") and len(operands) == 1:
            return f"{cell} {_OPERATORS.get(operator, operator)} {operands[0]}"
        return f"{cell} {'IN' if affirms else 'NOT IN'} ({', '.join(operands)})"

    def is_missing(self, column: Column) -> str:
        """Return a test that is true where Python takes the column's cell for missing."""
        if column.kind == "boolean":
            return f"NOT COALESCE({self._is_truth(column, [True, False])}, FALSE)"
        return f"{self.cell(column)} IS NULL"

    def cell(self, column: Column) -> str:
        """Return the column as an expression that can be compared, and is NULL where Python sees a missing cell."""
        dialect, cell = self.dialect, self.column_name(column.name)
        if column.spelling is not None:
            raise ValueError(
                f"column {column.name!r} held {column.kind}s as text that SQL does not read: "
                f"convert it to {column.kind}s, and fit again"
            )
        if column.duration:
            if dialect.seconds is None:
                raise ValueError(
                    f"column {column.name!r} holds durations, which are stored in no one way in {self.name}: "
                    "convert it to seconds, as with .dt.total_seconds(), and fit again"
                )
            cell = filled(dialect.seconds, cell)
        if column.kind == "date":
            return self._moment(column, cell)
        if column.kind == "number" or _has_numbers(column):
            return filled(dialect.number, cell)
        cell = filled(dialect.text, cell)
        # The levels of a loaded model may be told apart by their padding, and one of them may be blank.
        if any(isinstance(level, str) and (not level or level != tidy(level)) for level in column.levels):
            return filled(dialect.exact, cell)
        cell = filled(dialect.label, f"LOWER({cell})" if column.kind == "boolean" else cell)
        return f"NULLIF({filled(dialect.exact, cell)}, '')"

    def column_name(self, name: str) -> str:
        """Return a column's quoted name, or raise a ValueError if the engine can't tell it from another."""
        others = {*self.model.names, self.model.target} - {name} if self.dialect.folds_names else ()
        if twins := sorted(other for other in others if other.lower() == name.lower()):
            raise ValueError(
                f"the columns {name!r} and {twins[0]!r} differ only in letter case, so {self.name} can't tell them "
                "apart: rename one, and fit again"
            )
        return quoted(name, self.name)

    def constant(self, number: float) -> str:
        """Return a number as a literal in double precision.

        It always has an exponent, since most engines would otherwise read a decimal of fixed width, whose products
        overflow.
        """
        text = repr(float(number))
        return filled(self.dialect.constant, text if "e" in text else f"{text.removesuffix('.0')}e0")

    def operands(self, column: Column, values: Sequence[Value]) -> list[list[str]]:
        """Return for each value the literals that `cell` may equal where the column has that value.

        A form that is itself another level of the column is left out.
        """
        if column.kind == "number":
            return [[self.constant(float(value))] for value in values]
        if column.kind == "date":
            return [[self._date(column, value)] for value in values]
        if _has_numbers(column):
            numbers = set(column.levels)
            return [self._number_forms(value, numbers) for value in values]
        texts = set(map(level_text, column.levels))
        return [self._text_forms(column, value, texts) for value in values]

    def _is_truth(self, column: Column, truths: Sequence[bool]) -> str:
        """Return a test of whether a Boolean column has one of the `truths`.

        The test compares text, since Booleans are stored as such, as 0 and 1, as bits and as words.
        """
        words = [self._text(word) for word, truth in TRUTHS.items() if bool(truth) in truths]
        words += [bit for truth, bit in enumerate(self.dialect.bits) if bool(truth) in truths]
        return f"{self.cell(column)} IN ({', '.join(words)})" if words else "FALSE"

    def _date(self, column: Column, value: Value) -> str:
        # SQLite would round to the millisecond, and so put the last moment of a day in the next.
        moment = datetime.fromisoformat(str(value))
        text = moment.isoformat(" ", "milliseconds" if self.name == "sqlite" and moment.microsecond else "auto")
        return self._moment(column, self._text(text))

    def _moment(self, column: Column, date: str) -> str:
        """Return the expression `date` in a form that can be compared, with a time zone if the column has one."""
        return filled(self.dialect.instant if column.zoned and self.dialect.instant else self.dialect.time, date)

    def _number_forms(self, value: Value, taken: set[Value]) -> list[str]:
        # A category such as 0.2 may be stored in single precision, and be widened from there.
        forms = {float(np.float32(value)), float(str(np.float32(value)))} if isinstance(value, float) else set()
        # SQLite writes a float into a text column with 15 digits.
        forms |= {float(f"{each:.15g}") for each in forms}
        return [self.constant(each) for each in (float(value), *sorted(forms - taken))]

    def _text_forms(self, column: Column, value: Value, taken: set[str]) -> list[str]:
        if isinstance(value, float) or (isinstance(value, int) and abs(value) >= 2**63):
            raise ValueError(
                f"column {column.name!r} has the number {value!r} among its categories, which each engine spells in "
                "its own way: convert the column to text, and fit again"
            )
        text = level_text(value)
        others = [unicodedata.normalize("NFD", text), *[f"{text}.0"] * text.lstrip("-").isdecimal()]
        others += [text.lower(), str(int(value)), f"{int(value)}.0"] if isinstance(value, bool) else []
        # A driver hands a bit to Python as a Boolean, or as a byte, whose label is the way that it prints.
        bits = [bit for truth, bit in enumerate(self.dialect.bits) if text in (str(bool(truth)), str(bytes([truth])))]
        return [self._text(each) for each in (text, *(other for other in others if other not in taken))] + bits

    def _text(self, text: str) -> str:
        pieces = re.split(r"(?<=\$)(?=\{)", text) if self.dialect.substitutes else [text]
        written = [exp.Literal.string(each).sql(self.name, unsupported_level=ErrorLevel.RAISE) for each in pieces]
        return written[0] if len(written) == 1 else f"CONCAT({', '.join(written)})"


def filled(template: str, argument: str) -> str:
    """Return a dialect's template with the argument in place of each `@`."""
    return template.replace("@", argument)


def _has_numbers(column: Column) -> bool:
    """Return whether all the column's levels are numbers that double precision holds exactly."""
    return bool(column.levels) and all(
        type(level) is float or (type(level) is int and abs(level) <= 2**53) for level in column.levels
    )


# SQLite refuses a chain of 1,000 additions, and parsers that recurse give up sooner.
_CHAIN = 50
# Some engines limit the length of a list of expressions, so a long table of effects is a sum of shorter ones.
_MOST_CASES = 1000
# Some engines stop a query whose exponential overflows or underflows. None does within this much of 0.
_SAFE_EXPONENT = 700.0
_OVERFLOWING_EXPONENT = math.log(sys.float_info.max)


@public("torch_clr.tabular")
@dataclass(frozen=True)
class Sql:
    """SQL expressions over the table's columns, which match `covers` and `predict`. The condition is never NULL.

    A classifier's prediction is the probability of its event. With three or more classes, it is the most probable
    label, and `probabilities` has an expression for each of `classes_`.
    """

    condition: str
    prediction: str
    probabilities: tuple[str, ...] = ()


def to_sql(model: Model, predicts_outside: bool, dialect: str = "sqlite") -> Sql:
    """Return the model as SQL. Unless `predicts_outside`, the prediction is NULL on a row that no rule covers."""
    if dialect not in DIALECTS:
        raise ArgumentError("{dialect} must be one of {all}, got {got!r}", all=", ".join(DIALECTS), got=dialect)
    if model.family.inverse_sql is None and not model.scores:
        raise ValueError(f"the {model.family.name} family has no inverse_sql, so it can't be written as SQL")
    if model.exposure == "":
        raise ValueError("SQL needs the name of the exposure's column: fit with a named one, as in table['years']")
    writer = _QueryWriter(model, dialect)
    conditions = [writer.condition(each) for each in model.rule_model.conditions]
    covered = "TRUE" if model.covers_all else f"COALESCE({_joined(' OR ', conditions)}, FALSE)"
    probabilities: list[str] = []
    if model.scores:
        prediction, *probabilities = writer.classes(conditions[:-1])
    elif predicts_outside and not model.covers_all:
        prediction = writer.prediction(conditions)
    else:
        prediction = writer.prediction(conditions[:-1])
        prediction = prediction if model.covers_all else f"CASE WHEN {covered} THEN {prediction} END"
    length, longest = len(prediction) + sum(map(len, probabilities)), writer.dialect.longest
    if longest is not None and length > longest:
        raise ValueError(
            f"the prediction has {length:,} characters, and a query in {dialect} may have {longest:,}: "
            "leave the categories with the most levels out of the equations, and fit again"
        )
    return Sql(covered, prediction, tuple(probabilities))


class _QueryWriter(_LiteralWriter):
    """The writer of a model's conditions and equations in one dialect of SQL."""

    def condition(self, condition: Condition) -> str:
        terms = [_joined(" AND ", [*map(self.holds, term.literals)] or ["TRUE"]) for term in condition.named().terms]
        return _joined(" OR ", [f"({term})" for term in terms] if len(terms) > 1 else terms or ["FALSE"])

    def prediction(self, conditions: Sequence[str]) -> str:
        """Return the prediction of the first equation whose condition holds, or else of the equation after those."""
        model, total = self.model, f"({self._linear(conditions)})"
        total = total if model.ceiling is None else self._within(total, -math.inf, model.ceiling)
        if not model.exposure:
            return self._inverse_link(total)
        exposure = self.cell(Column(model.exposure, "number"))
        prediction = self._inverse_link(f"({total} + LN({exposure}))")
        return f"CASE WHEN {exposure} > 0 THEN {prediction} WHEN {exposure} = 0 THEN 0 END"

    def classes(self, conditions: Sequence[str]) -> list[str]:
        """Return the label whose score is the first of the greatest, and then the probability of each class."""
        labels = self.model.classes or ()
        scores = [f"({_QueryWriter(each, self.name)._linear(conditions)})" for each in self.model.scores]
        are_numbers = all(type(label) in (int, float) for label in labels)
        written = map(repr, labels) if are_numbers else (self._text(str(label)) for label in labels)
        cases = "".join(f"\nWHEN {score} THEN {label}" for score, label in zip(scores, written, strict=True))
        found = [f"CASE {self.dialect.greatest}({', '.join(scores)}){cases}\nEND"]
        for place, own in enumerate(scores):
            others = scores[:place] + scores[place + 1 :]
            odds = (f"EXP({self._within(f'{other} - {own}', -_SAFE_EXPONENT, _SAFE_EXPONENT)})" for other in others)
            found.append(f"1 / (1 + {' + '.join(odds)})")
        return found

    def _inverse_link(self, value: str) -> str:
        """Return the family's inverse link of the expression, in a form that no engine stops at."""
        inverse = str(self.model.family.inverse_sql)
        if inverse == "EXP(x)":
            # As in Python, an overflow gives infinity and an underflow 0. A CASE would write the long value again.
            low, high = self.constant(-_SAFE_EXPONENT), self.constant(_OVERFLOWING_EXPONENT)
            held = self._within(value, -_SAFE_EXPONENT, _OVERFLOWING_EXPONENT)
            infinity = self.dialect.infinity or filled(self.dialect.number, "'inf'")
            return f"COALESCE(EXP(NULLIF({held}, {high})) - EXP({low}), {infinity})"
        held = self._within(value, -_SAFE_EXPONENT, _SAFE_EXPONENT) if "EXP" in inverse.upper() else value
        return re.sub(r"\bx\b", lambda _: held, inverse)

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
