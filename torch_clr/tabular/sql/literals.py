"""A model's columns, and the comparisons on them, as SQL. Users' names and categories are quoted by sqlglot."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import datetime

import numpy as np
from sqlglot import ErrorLevel, exp

from torch_clr.rules.columns import Value, level_text, tidy
from torch_clr.rules.named import Comparison
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.coding.spelling import TRUTHS
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.sql.dialects import DIALECTS

_OPERATORS = {"==": "=", "!=": "<>"}


def quoted(name: str, dialect: str) -> str:
    """Return a column's or a table's name as a quoted identifier of the dialect."""
    if DIALECTS[dialect].substitutes and "${" in name:
        raise ValueError(f"{dialect} would take part of the name {name!r} for a variable: rename it")
    # SQLite takes a name in double quotes for a string if no column has it, and a name in backticks never.
    return exp.to_identifier(name, quoted=True).sql("mysql" if dialect == "sqlite" else dialect)


class LiteralWriter:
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
            return filled(dialect.instant if column.zoned else dialect.time, cell)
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
        return filled(self.dialect.instant if column.zoned else self.dialect.time, self._text(text))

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
        return [self._text(each) for each in (text, *(other for other in others if other not in taken))]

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
