"""The predictors that equations make of a table's columns."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from torch_clr.logic.named import value_text
from torch_clr.logic.values import Value
from torch_clr.stored.pickles import stored_part
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.kinds import Column

MAX_PREDICTORS = 1000
# A column is offered with bends if it has this many distinct values, and as a logarithm if it is also this skewed.
_LEAST_VALUES, _SKEWED = 8, 1.0
# A category is offered by its commonest levels, at most this many.
_MOST_LEVELS = 30
# A level is offered if it has this many rows, or that many in a category with more levels than are offered, or else
# this share of the weight. A slope of its own would otherwise fit the noise of a few people, and name them.
_LEAST_ROWS, _LEAST_ROWS_AMONG_MANY, _AMPLE_SHARE = 2, 10, 0.05
# Whether a cell is missing is offered if that is so on this share of the rows.
_OFTEN_MISSING = 0.01
# These match a whole name, in lower case and with single spaces between its words.
_IDENTIFIER = re.compile(r"(.* )?(id|uid|uuid|pid|serial|phone)|id .*|flight|.+ (no|nr|num|number|key)")
_CODE = re.compile(r"(.* )?(code|zip|zipcode|postcode)")
_CALENDAR = re.compile(r"(?!.*\bper )(.* )?(month|mnth|weekday|dayofweek|day of week|dow)( (no|nr|num|number))?")


@stored_part
@dataclass(frozen=True)
class Predictor:
    """One column of an equation.

    Attributes
    ----------
    level : Value, optional
        If it is given, the predictor is 1 where the column has that level, and 0 elsewhere.
    spread, largest : float
        Its standard deviation on the training rows, and its largest magnitude there.
    transform : {"bend", "log", "missing", "beyond", "effects"}, optional
        A bend is `max(cell - knot, floor)`, with a floor of 0, and a log is the natural logarithm of that. "missing" is
        1 where the cell is missing, and 0 elsewhere. "beyond" is the signed distance from the range `ends` to the cell,
        which is 0 within that range. "effects" looks the cell up in the table `effects`.
    ends : (float, float), optional
        The column's range on the training rows.
    effects : tuple of (Value, float)
        The effect of each level. A missing cell, and a level that is not listed, have the effect 0.
    number : int
        Tells apart the tables of effects that a model has for one column. The first has the number 1.
    """

    column: str
    level: Value | None = None
    spread: float = 0.0
    largest: float = 0.0
    transform: Literal["bend", "log", "missing", "beyond", "effects"] | None = None
    knot: float = 0.0
    floor: float = 0.0
    ends: tuple[float, float] | None = None
    effects: tuple[tuple[Value, float], ...] = ()
    number: int = 1

    @property
    def label(self) -> str:
        return self.written(self.column) if self.level is None else f"{self.column} == {self.level!r}"

    @property
    def is_indicator(self) -> bool:
        """Whether the predictor tells only which level a cell has, and so has no range to keep within."""
        return self.level is not None or self.transform in ("missing", "effects")

    def written(self, name: str) -> str:
        """Return the predictor as a formula, for a column that is called `name`."""
        if self.transform is None:
            return name
        if self.transform == "missing":
            return f"{name} is missing"
        if self.transform == "beyond":
            return f"beyond({name})"
        if self.transform == "effects":
            return f"effect{'' if self.number == 1 else self.number}({name})"
        moved = f"{name} {'-' if self.knot > 0 else '+'} {value_text(abs(self.knot))}" if self.knot else name
        return f"log({moved})" if self.transform == "log" else f"max({moved}, 0)"

    def values(self, column: Column, cells: np.ndarray) -> np.ndarray:
        """Return the predictor's values for the coded cells of its column. A missing cell counts as the typical one."""
        cells = column.within_fences(cells)
        if self.transform == "missing":
            return np.isnan(cells)
        if self.transform == "effects":
            levels, effects = zip(*self.effects, strict=True)
            return np.append(effects, 0.0)[pd.Index(column.codes(levels)).get_indexer(cells)]
        cells = np.where(np.isnan(cells), column.code(column.typical), cells)
        if self.level is not None:
            return cells == column.code(self.level)
        if self.ends is not None:
            return cells - cells.clip(*self.ends)
        if self.transform is not None:
            cells = np.maximum(cells - self.knot, self.floor)
        return np.log(cells) if self.transform == "log" else cells

    def measured(self, values: np.ndarray, weight: np.ndarray) -> "Predictor":
        variance = np.average((values - np.average(values, weights=weight)) ** 2, weights=weight)
        return replace(self, spread=float(np.sqrt(variance)), largest=float(np.abs(values).max()))


def plain_predictors(columns: Sequence[Column]) -> tuple[Predictor, ...]:
    """Each column as it is. A category gives a predictor for each level but its commonest, which is the intercept's."""
    predictors = []
    for column in columns:
        if column.kind == "category":
            predictors += [Predictor(column.name, level) for level in column.levels if level != column.typical]
        else:
            predictors.append(Predictor(column.name, True if column.kind == "boolean" else None))
    if len(predictors) > MAX_PREDICTORS:
        raise ArgumentError(
            "the regression would have {count:,} predictors, one for each number and for each level of a category, "
            "and the limit is {most:,}: name fewer columns in {regress_on}",
            count=len(predictors),
            most=MAX_PREDICTORS,
        )
    return tuple(predictors)


def candidate_predictors(
    columns: Sequence[Column], table: np.ndarray, weight: np.ndarray, named: Collection[str] = ()
) -> tuple[Predictor, ...]:
    """What an equation may choose among, given the (N, C) coded `table` of these columns.

    The plain predictors come first. Indicators of missing cells, levels of numbers that are labels, logarithms of
    skewed columns and bends at the quartiles follow, as far as the limit on the number of predictors allows. An
    identifier offers nothing. A column that the user has `named` is never taken for an identifier or a label.
    """
    narrowed, derived = [], []
    for column, cells in zip(columns, table.T, strict=True):
        cells, mass = cells[~np.isnan(cells)], weight[~np.isnan(cells)]
        role = "value" if column.name in named else _role(column, cells)
        if role == "identifier":
            continue
        if mass.sum() <= (1 - _OFTEN_MISSING) * weight.sum():
            derived.append(Predictor(column.name, transform="missing"))
        if role == "label":
            derived += [Predictor(column.name, int(level)) for level in np.unique(cells)]
            continue
        if column.kind == "category":
            column = replace(column, levels=_offered_levels(column, cells, mass))
        elif column.kind == "number":
            derived += _curves(column.name, cells, mass)
        narrowed.append(column)
    plain = plain_predictors(narrowed)
    if len(plain) + len(derived) > len(table):
        # With more candidates than rows, some bends fit the noise, and hide the slopes of the columns themselves.
        derived = [each for each in derived if each.transform != "bend"]
    return (*plain, *derived)[:MAX_PREDICTORS]


def _offered_levels(column: Column, cells: np.ndarray, weight: np.ndarray) -> tuple[Value, ...]:
    """Return the commonest levels of a category. The lightest row counts as one, so that weights act as rows do."""
    totals = np.bincount(cells.astype(int), weight, len(column.levels))
    rows = _LEAST_ROWS if len(column.levels) <= _MOST_LEVELS + 1 else _LEAST_ROWS_AMONG_MANY
    least = min(rows * weight.min(), _AMPLE_SHARE * weight.sum()) * (1 - 1e-9)
    commonest = np.sort(np.argsort(-totals, kind="stable")[: _MOST_LEVELS + 1])
    return tuple(column.levels[place] for place in commonest if totals[place] >= least)


def _role(column: Column, cells: np.ndarray) -> Literal["value", "label", "identifier"]:
    """Whole numbers may label rows and not measure them, as months and flight numbers do. Only the name can tell."""
    is_whole = column.kind == "number" and bool((cells == cells.round()).all())
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name))).lower()
    if is_whole and _CALENDAR.fullmatch(words) and ((cells >= 0) & (cells <= 12)).all():
        return "label"
    if (is_whole or column.kind == "category") and _IDENTIFIER.fullmatch(words):
        return "identifier"
    if is_whole and _CODE.fullmatch(words):
        return "label" if len(np.unique(cells)) <= _MOST_LEVELS else "identifier"
    return "value"


def _curves(name: str, cells: np.ndarray, weight: np.ndarray) -> list[Predictor]:
    if len(np.unique(cells)) < _LEAST_VALUES:
        return []
    least, most = cells.min(), cells.max()
    quartiles = np.quantile(cells, [0.25, 0.5, 0.75], method="inverted_cdf", weights=weight)
    # A knot keeps two digits of the distance between the quartiles, so that it is short.
    decimals = 1 - int(np.floor(np.log10(quartiles[2] - quartiles[0] or most - least)))
    knots = sorted({round(float(each), decimals) + 0.0 for each in quartiles})
    curves = [Predictor(name, transform="bend", knot=knot) for knot in knots if least < knot < most]
    offsets = (cells - np.average(cells, weights=weight)) / (most - least)
    if least >= 0 and np.average(offsets**3, weights=weight) > _SKEWED * np.average(offsets**2, weights=weight) ** 1.5:
        knot = 0.0 if least > 0 else -1.0
        curves.insert(0, Predictor(name, transform="log", knot=knot, floor=float(least - knot) / 100))
    return curves
