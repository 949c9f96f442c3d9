"""The predictors that equations make of a table's columns."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

import numpy as np
import pandas as pd

from torch_clr.rules.columns import Value
from torch_clr.rules.named import value_text
from torch_clr.stored.pickles import stored_part
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.kinds import Column

MAX_PREDICTORS = 1000
# Levels and curves may take up so many values. Those with clear evidence, in standard errors, may take up many, and
# always have room for so many predictors.
_FEW_VALUES, _MANY_VALUES, _LEAST_ROOM, _CLEAR = 2**20, 2**24, 100, 4.0
_SCREENED_ROWS = 2**14
# A column is offered with bends if it has this many distinct values, and as a logarithm if it is also this skewed.
_LEAST_VALUES, _SKEWED = 8, 1.0
_FINE_KNOTS = (0.03, 0.1, 0.375, 0.625, 0.9, 0.97)  # the quantiles that a finer curve bends at, besides the quartiles
# A category with more levels than this gets a table of effects, and not a predictor for each level.
MOST_LEVELS = 30
# A level needs this many rows to have an effect, and so does the state of being missing.
LEAST_ROWS = 2
# A level that is picked out of several needs this many rows, and this share of them. Its slope would otherwise fit the
# noise of a few people, and name them.
_ROWS_TO_PICK, _SHARE_TO_PICK = 10, 0.02


@stored_part
@dataclass(frozen=True)
class Predictor:
    """One predictor of an equation: a column of the table, one of its levels, or a transform of it.

    Attributes
    ----------
    level : Value, optional
        If it is given, the predictor is 1 where the column has that level, and 0 elsewhere.
    spread, largest : float
        The predictor's standard deviation on the training rows, and its largest magnitude there.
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
    def levels(self) -> list[Value]:
        """The levels that the predictor names: its own `level`, or those in its table of `effects`."""
        return [level for level, _ in self.effects] if self.level is None else [self.level]

    @property
    def is_indicator(self) -> bool:
        """Whether the predictor depends only on a cell's level or on its being missing, and so needs no limits."""
        return self.level is not None or self.transform in ("missing", "effects")

    def written(self, name: str) -> str:
        """Return the predictor's transform as a formula in a column called `name`. A `level` is not written."""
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
        """Return the predictor's (N,) values for the coded `cells` of its `column`.

        A cell that is missing or outside the fences counts as the typical one, except under "missing" and "effects".
        """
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
        """Return the predictor with the `spread` and the `largest` magnitude of these weighted values."""
        variance = np.average((values - np.average(values, weights=weight)) ** 2, weights=weight)
        return replace(self, spread=float(np.sqrt(variance)), largest=float(np.abs(values).max()))


def plain_predictors(
    columns: Sequence[Column], table: np.ndarray, counts: np.ndarray, named: Collection[str] = ()
) -> tuple[Predictor, ...]:
    """Return the untransformed predictors of the columns, whose coded cells are the (N, C) `table`.

    `counts` (N,) is the number of independent rows that each row stands for. A category gives a predictor for each
    level but its commonest, which is the intercept's. Unless the user has `named` the category, a level of one row
    gives none, and nor does a category of many levels.
    """
    predictors = []
    for column, cells in zip(columns, table.T, strict=True):
        if column.kind != "category":
            predictors.append(Predictor(column.name, True if column.kind == "boolean" else None))
        elif column.name in named or len(column.levels) <= MOST_LEVELS:
            predictors += _levels(column, cells, counts, least=0 if column.name in named else LEAST_ROWS)
    if len(predictors) > MAX_PREDICTORS:
        raise ArgumentError(
            "the regression would have {count:,} predictors, one for each number and for each level of a category, "
            "and the limit is {most:,}: name fewer columns in {regress_on}",
            count=len(predictors),
            most=MAX_PREDICTORS,
        )
    return tuple(predictors)


def candidate_predictors(
    columns: Sequence[Column], table: np.ndarray, counts: np.ndarray, finer: Collection[str] = ()
) -> tuple[Predictor, ...]:
    """Return the predictors that an equation may choose among, for columns with the (N, C) coded `table`.

    `counts` (N,) is the number of independent rows that each row stands for. The numbers and the columns of two values
    come first. Common levels, indicators of missing cells, logarithms of skewed columns and bends at the quartiles
    follow. The columns named in `finer` get more bends, since neither conditions nor random effects will shape their
    curves. If the candidates would outnumber the rows, none of them is a bend.
    """
    is_plain = [len(each.levels) <= 2 for each in columns]
    least = max(_ROWS_TO_PICK, _SHARE_TO_PICK * counts.sum())
    plain = plain_predictors(list(compress(columns, is_plain)), table[:, is_plain], counts)
    derived = []
    for column, cells in zip(columns, table.T, strict=True):
        missing = np.isnan(column.within_fences(cells))
        if counts[missing].sum() >= LEAST_ROWS * (1 - 1e-9):
            derived.append(Predictor(column.name, transform="missing"))
        if len(column.levels) > 2:
            derived += _levels(column, cells, counts, least)
        elif not column.categorical:
            derived += _curves(column, cells[~missing], counts[~missing], column.name in finer)
    if len(plain) + len(derived) > counts.sum():
        # With more candidates than rows, some bends fit the noise, and hide the slopes of the columns themselves.
        derived = [each for each in derived if each.transform != "bend"]
    return (*plain, *derived)


def promising(
    candidates: Sequence[Predictor], columns: Sequence[Column], table: np.ndarray, z: np.ndarray, named: Collection[str]
) -> tuple[Predictor, ...]:
    """Return the `candidates` that a fit has room for, given the (N, C) coded `table` and (N, K) responses `z`.

    A small table keeps them all. A large one keeps every column's straight line. It keeps the indicators of levels and
    the transforms only of the `named` columns, and of the columns in which those predictors explain most of the
    residuals of a linear fit.
    """
    by_name = {column.name: (column, cells) for column, cells in zip(columns, table.T, strict=True)}
    derived: dict[str, list[Predictor]] = {}
    for each in candidates:
        if each.transform or len(by_name[each.column][0].levels) > 2:
            derived.setdefault(each.column, []).append(each)
    count = sum(map(len, derived.values()))
    if count * len(table) <= _FEW_VALUES and len(candidates) <= MAX_PREDICTORS:
        return tuple(candidates)
    rows = np.random.default_rng(0).permutation(np.lexsort(z.T))[:_SCREENED_ROWS]

    def explained(predictors: Sequence[Predictor], targets: np.ndarray) -> np.ndarray:
        """Return the part of the centred targets that a weak ridge regression on these predictors fits."""
        design = np.zeros((len(predictors), len(rows)))
        for values, each in zip(design, predictors, strict=True):
            values[:] = each.values(by_name[each.column][0], by_name[each.column][1][rows])
            values[:] = (values - values.mean()) / (values.std() or 1)
        return np.linalg.solve(design @ design.T + 0.01 * np.eye(len(design)), design @ targets).T.dot(design).T

    plain = [each for each in candidates if each not in derived.get(each.column, ())]
    residuals = z[rows].clip(*np.quantile(z[rows], [0.001, 0.999], axis=0))
    residuals -= residuals.mean(0)
    residuals -= explained(plain, residuals)
    evidence = {}
    for name, own in derived.items():
        gain = np.square(explained([*own, *(each for each in plain if each.column == name)], residuals)).sum()
        statistic = gain / (residuals.var(0).sum() or 1)
        evidence[name] = np.inf if name in named else (statistic - len(own)) / np.sqrt(2 * len(own))
    kept: list[Predictor] = []
    for name in sorted(derived, key=evidence.__getitem__, reverse=True):
        room = max(_MANY_VALUES / len(table), _LEAST_ROOM) if evidence[name] > _CLEAR else _FEW_VALUES / len(table)
        if name in named or len(kept) + len(derived[name]) <= min(room, MAX_PREDICTORS - len(plain)):
            kept += derived[name]
    return tuple(filter({*plain, *kept}.__contains__, candidates))


def _levels(column: Column, cells: np.ndarray, counts: np.ndarray, least: float) -> list[Predictor]:
    """Return an indicator for each level whose rows' `counts` add up to `least` or more, except the commonest."""
    present = ~np.isnan(cells)
    rows = np.bincount(cells[present].astype(int), counts[present], len(column.levels))
    levels = compress(column.levels, rows >= least * (1 - 1e-9))
    return [Predictor(column.name, level) for level in levels if level != column.typical]


def _curves(column: Column, cells: np.ndarray, weight: np.ndarray, is_fine: bool) -> list[Predictor]:
    """Return predictors that let a column's effect curve: hinges at its quartiles, and its logarithm if skewed.

    A column with few distinct values gets none. With `is_fine` there are more hinges, and such a column gets one at
    each inner value.
    """
    if len(values := np.unique(cells)) < _LEAST_VALUES:
        return [Predictor(column.name, transform="bend", knot=knot) for knot in values[1:-1].tolist() if is_fine]
    name, least, most = column.name, cells.min(), cells.max()
    uneven = weight if np.ptp(weight) else None  # without weights, a quantile needs no sort
    points = np.quantile(cells, [0.25, 0.5, 0.75, *_FINE_KNOTS * is_fine], method="inverted_cdf", weights=uneven)
    # A knot keeps two digits of the distance between the quartiles, so that it is short.
    decimals = 1 - int(np.floor(np.log10(points[2] - points[0] or most - least)))
    knots = sorted({round(float(each), decimals) + 0.0 for each in points})
    curves = [Predictor(name, transform="bend", knot=knot) for knot in knots if least < knot < most]
    offsets = (cells - np.average(cells, weights=weight)) / (most - least)
    skewness = np.average(offsets**2 * offsets, weights=weight) / np.average(offsets**2, weights=weight) ** 1.5
    if column.kind == "number" and least >= 0 and skewness > _SKEWED:
        knot = 0.0 if least > 0 else -1.0
        curves.insert(0, Predictor(name, transform="log", knot=knot, floor=float(least - knot) / 100))
    return curves
