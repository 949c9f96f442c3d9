"""Read a condition from text: the syntax that we print, and the usual ways to type it. The text is never run."""

import ast
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, timedelta
from difflib import get_close_matches
from typing import Any, NoReturn

from torch_clr.rules.columns import Columns, Value, level_text, tidy, to_moment
from torch_clr.rules.named import Comparison, Conjunction, Disjunction, in_backticks
from torch_clr.support.notices import listing, shortened, unknown_column

MAX_TERMS, MAX_LITERALS, MAX_DEPTH = 200, 5000, 50

_TOKEN = re.compile(
    r"""(?P<name>`(?:[^`]|``)*+`)|(?P<text>'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
    r"""|(?P<sign>[<>=!]=|<>|&&|\|\||[<>=≤≥≠&|(){}\[\],])|(?P<word>[^\s`'"<>=!≤≥≠&|(){}\[\],]+)|(?P<stray>\S)"""
)
_NUMBER = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?")
_ALIASES = {"=": "==", "<>": "!=", "≠": "!=", "≤": "<=", "≥": ">=", "&": "and", "&&": "and", "|": "or", "||": "or"}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_BRACKETS = {"{": "}", "(": ")", "[": "]"}
_SHOWN = 30

# An OR of ANDs.
_Terms = list[tuple[Comparison, ...]]


def parse_condition(text: str, columns: Columns, barred: Mapping[str, str] | None = None) -> Disjunction:
    """Parse `text` as a condition on `columns`, and return it as a `Disjunction`. Bad text raises a ValueError.

    The result has only the operators that we print, and holds on exactly the rows that the text means: `age >= 40`
    becomes `age > x` for the last x below 40, and prints as it was typed. `barred` maps the names of
    other columns to the reason why the text may not use them.
    """
    if text.strip() in ("True", "False"):
        return Disjunction((Conjunction(()),) * (text.strip() == "True"))
    reader = _Reader(text, columns, barred or {})
    terms = reader.disjunction(depth=0)
    if reader.next.kind != "end":
        reader.fail(reader.next, "this ) closes nothing" if reader.next.text == ")" else "expected 'and' or 'or'")
    return Disjunction(tuple(map(Conjunction, terms)))


def mentioned_columns(text: str, names: Sequence[str]) -> list[str]:
    """Return the `names` that `text` may refer to, before the columns' kinds are known. This never raises."""
    words = {match[0].casefold() for match in _TOKEN.finditer(text)}
    return [name for name in names if words & {each.casefold() for each in (name, in_backticks(name), f'"{name}"')}]


@dataclass(frozen=True)
class _Token:
    """A piece of the text that begins at character `start`. Its `kind` is a group of `_TOKEN`, "start" or "end"."""

    kind: str
    text: str
    start: int


@dataclass(frozen=True)
class _Column:
    """What the parser knows of a column, and how the column's values are written.

    `kind` is "number", "category", "boolean" or "date". `levels` maps each category's text to its label, and `zoned`
    says whether dates have a time zone.
    """

    name: str
    kind: str
    levels: dict[str, Value]
    zoned: bool

    @classmethod
    def of(cls, columns: Columns, name: str) -> "_Column":
        place = columns.place(name)
        labels = columns.labels.get(place, ())
        # Codes that have no labels are written as numbers.
        kind = "date" if place in columns.dates else "category" if labels else "number"
        is_boolean = len(labels) == 2 and labels[0] is False and labels[1] is True
        levels = {level_text(label): label for label in labels}
        return cls(name, "boolean" if is_boolean else kind, levels, columns.dates.get(place, False))

    def value(self, text: str, below: bool) -> Value:
        """Return the value that `text` spells or, if `below`, the last one before it. Bad text raises a ValueError."""
        if self.kind == "category":
            return self._level(text)
        if self.kind == "date":
            return self._date(text, below)
        if self.kind == "boolean":
            if text.lower() not in ("true", "false", "1", "0"):
                raise ValueError(f"{self.name!r} is true or false: expected True or False")
            return text.lower() in ("true", "1")
        number = float(text) if _NUMBER.fullmatch(text) else math.nan
        number = math.nextafter(number, -math.inf) if below and math.isfinite(number) else number
        if not math.isfinite(number):
            raise ValueError(f"{self.name!r} holds numbers: expected one such as 12.5")
        return number

    def _level(self, text: str) -> Value:
        """Return the category that `text` spells. The error for an unknown one suggests the nearest."""
        for spelling in (text, text.removesuffix(".0"), tidy(text)):
            if spelling in self.levels:
                return self.levels[spelling]
        text = shortened(text, 80)
        nearest = get_close_matches(text, self.levels, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"it has {listing(list(self.levels))}"
        raise ValueError(f"{self.name!r} has no category {text!r}; {hint}")

    def _date(self, text: str, below: bool) -> str:
        """Return the date in `text` as conditions print it or, if `below`, the microsecond before it.

        For a column with a time zone the result is in UTC, which is also assumed where `text` has no zone.
        """
        moment = to_moment(text)
        if moment is None or (moment.tzinfo and not self.zoned):
            dates = "dates" if self.zoned else "dates without a time zone"
            raise ValueError(f"{self.name!r} holds {dates}: expected one such as '2024-03-31' or '2024-03-31 12:00'")
        if self.zoned:
            moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        return str(moment - timedelta(microseconds=below)).removesuffix(" 00:00:00")


class _Reader:
    """A recursive-descent parser of conditions, with one method for each rule of the grammar."""

    def __init__(self, text: str, columns: Columns, barred: Mapping[str, str]) -> None:
        self.text, self.columns, self.barred = text, columns, barred
        self.names = dict.fromkeys([*columns.names, *barred])
        self._tokens = (_Token(str(match.lastgroup), match[0], match.start()) for match in _TOKEN.finditer(text))
        self.next = _Token("start", "", 0)
        self.take()

    def take(self) -> _Token:
        """Return the token `next`, and move on by one. A stray character after that token raises a ValueError."""
        token, self.next = self.next, next(self._tokens, _Token("end", "", len(self.text)))
        if self.next.kind == "stray":
            self.fail(self.next, "'!' must be followed by '='" if self.next.text == "!" else "this quote is not closed")
        return token

    def accept(self, *keywords: str) -> str | None:
        """Consume the next token if it is one of these keywords or an alias, and return the keyword, or else None."""
        keyword = _ALIASES.get(self.next.text, self.next.text.lower())
        return keyword if keyword in keywords and self.take() else None

    def expect(self, *keywords: str) -> str:
        """Consume the next token and return it as one of these keywords. Any other token raises a ValueError."""
        return self.accept(*keywords) or self.fail(self.next, f"expected {' or '.join(map(repr, keywords))}")

    def fail(self, token: _Token, problem: str) -> NoReturn:
        """Raise a ValueError that states the `problem` and shows where the `token` is in the text."""
        before, after = self.text[: token.start], self.text[token.start :]
        before = "…" * (len(before) > _SHOWN) + before[-_SHOWN:]
        place = shortened(f"{before}▶{after[:_SHOWN]}{'…' * (len(after) > _SHOWN)}", 3 * _SHOWN)
        raise ValueError(f"cannot read the condition at character {token.start + 1} ({place}): {problem}")

    def disjunction(self, depth: int) -> _Terms:
        """Parse tests joined by `and` and `or`, inside `depth` open parentheses, and return an OR of ANDs."""
        terms = self.conjunction(depth)
        while self.accept("or"):
            terms += self.conjunction(depth)
            self._limit(len(terms), sum(map(len, terms)))
        return terms

    def conjunction(self, depth: int) -> _Terms:
        """Parse tests joined by `and`, inside `depth` open parentheses, and multiply them out to an OR of ANDs."""
        terms = self.test(depth)
        while self.accept("and"):
            others = self.test(depth)
            literals = len(others) * sum(map(len, terms)) + len(terms) * sum(map(len, others))
            self._limit(len(terms) * len(others), literals)
            terms = [term + other for term in terms for other in others]
        return terms

    def test(self, depth: int) -> _Terms:
        """Parse one test of a column, or one condition in parentheses, and return it as an OR of ANDs."""
        if self.next.text == "(" and depth == MAX_DEPTH:
            self.fail(self.next, f"more than {MAX_DEPTH} parentheses are open")
        if self.accept("("):
            terms = self.disjunction(depth + 1)
            self.expect(")")
            return terms
        first = self._operand("a column")
        word = first.text.lower()
        if word == "always" and self.accept("true"):
            return [()]
        if first.text == "not" or (word == "not" and first.text not in self.names):
            if (column := self._find(self.take())) is None or column.kind != "boolean":
                self.fail(first, "'not' goes before a true-or-false column: write the opposite comparison instead")
            return [(Comparison(column.name, "==", False),)]
        if operator := self.accept(*_MIRRORED):
            return [self._chain(first, operator)]
        return self._phrase(self._column(first))

    def _chain(self, first: _Token, operator: str) -> tuple[Comparison, ...]:
        """Parse the rest of a comparison such as `age > 40`, `40 < age` or `40 < age <= 75`.

        `first` and `operator` have been consumed already. The result has one comparison, or two for a range.
        """
        second = self._operand("a value")
        if last := self.accept(*_MIRRORED):
            column, third = self._column(second), self._operand("a value")
            return self._compare(column, _MIRRORED[operator], first), self._compare(column, last, third)
        if not self._find(first) and first.kind != "name" and (named := self._find(second)):
            return (self._compare(named, _MIRRORED[operator], first),)
        return (self._compare(self._column(first), operator, second),)

    def _phrase(self, column: _Column) -> _Terms:
        """Parse the test in words that follows a column: `is missing`, `between`, `in`, or nothing for a Boolean."""
        if self.accept("is"):
            negated = self.accept("not")
            self.expect("missing", "null")
            return [(Comparison(column.name, "not missing" if negated else "missing", None),)]
        if self.accept("between"):
            low = self._compare(column, ">=", self._operand("a value"))
            self.expect("and")
            return [(low, self._compare(column, "<=", self._operand("a value")))]
        if keyword := self.accept("in", "not"):
            if keyword == "not":
                self.expect("in")
            closing = _BRACKETS[self.expect(*_BRACKETS)]
            values = [self._value(column, self._operand("a value"))]
            while self.expect(",", closing) == ",":
                values.append(self._value(column, self._operand("a value")))
            return [(Comparison(column.name, "in" if keyword == "in" else "not in", tuple(dict.fromkeys(values))),)]
        if column.kind != "boolean":
            self.fail(self.next, f"expected a test of {column.name!r}, such as > 3, == 'a', in {{…}} or is missing")
        return [(Comparison(column.name, "==", True),)]

    def _compare(self, column: _Column, operator: Any, token: _Token) -> Comparison:
        """Return the comparison of a `column` with the value in `token`.

        `<` and `>=` become `<=` and `>` the last value before that one.
        """
        if column.levels and operator not in ("==", "!="):
            self.fail(token, f"the values of {column.name!r} have no order: use ==, != or in {{…}}")
        value = self._value(column, token, below=operator in ("<", ">="))
        return Comparison(column.name, "<=" if operator == "<" else ">" if operator == ">=" else operator, value)

    def _value(self, column: _Column, token: _Token, below: bool = False) -> Value:
        """Return the value of the `column` that a token spells or, if `below`, the last value before that."""
        if token.kind == "name":
            self.fail(token, "a column can be compared with a value, but not with another column")
        text = self._unquoted(token)
        try:
            return column.value(text, below)
        except (ValueError, OverflowError) as error:
            self.fail(token, str(error))

    def _operand(self, wanted: str) -> _Token:
        """Consume and return the next token, which must be a name or a value. The error says what was `wanted`."""
        if self.next.kind in ("sign", "end"):
            self.fail(self.next, f"expected {wanted}")
        return self.take()

    def _unquoted(self, token: _Token) -> str:
        if token.kind != "text":
            return token.text[1:-1].replace("``", "`") if token.kind == "name" else token.text
        try:
            with warnings.catch_warnings(action="ignore"):
                return str(ast.literal_eval(token.text))
        except (SyntaxError, ValueError):
            self.fail(token, r"this text can't be read: write a backslash as \\, and a line break as \n")

    def _find(self, token: _Token) -> _Column | None:
        """Return the column that a token names, or None if it names none that the condition may use.

        Single quotes and numbers are values, whatever the columns are called.
        """
        if token.text.startswith("'") or _NUMBER.fullmatch(token.text):
            return None
        name = self._unquoted(token)
        found = [name] if name in self.names else [each for each in self.names if each.casefold() == name.casefold()]
        return _Column.of(self.columns, found[0]) if len(found) == 1 and found[0] not in self.barred else None

    def _column(self, token: _Token) -> _Column:
        """Return the column that a token names, or raise a ValueError that says why it can't be used."""
        if (column := self._find(token)) is None:
            if (name := self._unquoted(token)) in self.names:
                self.fail(token, self.barred.get(name, "to mean the column, put its name in backticks"))
            has_more_words = any(other.startswith(f"{name} ") for other in self.names)
            hint = " A name of several words goes in backticks" if has_more_words else ""
            self.fail(token, unknown_column(shortened(name, 80), self.columns.names) + hint)
        return column

    def _limit(self, terms: int, literals: int) -> None:
        """Raise a ValueError if a condition with so many `terms` and `literals` is too large."""
        if terms > MAX_TERMS or literals > MAX_LITERALS:
            self.fail(self.next, f"as an OR of ANDs it has over {MAX_TERMS} terms or {MAX_LITERALS:,} comparisons")
