"""Each column's whole effect in each segment: the sum of all its terms, less that sum at the column's base value.

An equation is additive, so its value on a row is its value on the base row plus the effect of each of the row's cells.
The base row has the median of each number and the commonest level of each category. S is the number of equations.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from torch_clr.rules.named import name_text, value_text
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.named_labels import Label, used_labels

# Between two listed values, a straight line misses a logarithm by at most this share of the target's spread.
_TOLERANCE = 1e-3
_MOST_POINTS = 500
_ROUNDING = 1e-10
# A logarithm that has no limit is listed up to this multiple of its largest training value.
_LOG_REACH = 100
_DRAWN_ROWS = 2000


def has_factors(model: Model) -> bool:
    """Return whether the link is a logarithm or a logit, so that the exponential of an effect is a factor."""
    return model.family.has_log_link or model.family.ratio_name is not None or model.family.has_classes


def leaves_rows(model: Model) -> bool:
    """Return whether a row can meet none of the model's conditions."""
    return all(term.literals for rule in model.rules for term in rule.condition.terms)


def effects_of(model: Model, predicts_outside: bool = True) -> list["Effects"]:
    """Return a list of one `Effects` or, if the model has several classes, of one for each class's score.

    With `predicts_outside`, the equation of the rows that no rule covers is included.
    """
    used = used_labels(model)
    return [Effects(each, predicts_outside, used) for each in model.scores or [model]]


def effects_frame(model: Model, predicts_outside: bool, table: Any = None) -> pd.DataFrame:
    """Return the frame of an estimator's `effects`. Each number is also listed at its values in `table`."""
    coded = np.zeros((0, len(model.columns))) if table is None else model.code(model.align(table), model.needed)
    lines = [(at, *line) for at, each in enumerate(effects_of(model, predicts_outside)) for line in each.lines(coded)]
    frame = pd.DataFrame(lines, columns=["class", "segment", "column", "value", "effect"], dtype=object)
    frame = frame.astype({"class": int, "segment": int, "column": str, "effect": float})
    if has_factors(model):
        with np.errstate(over="ignore"):
            frame["factor"] = np.exp(frame["effect"])
    if not model.scores:
        return frame.drop(columns="class")
    return frame.assign(**{"class": frame["class"].map(dict(enumerate(model.classes or ())))})


def column_importances(model: Model) -> np.ndarray:
    """Return, for each column of the training table, its share of how far shuffling a column moves the predictions.

    The distance is the root mean square on the scale of the equations. A model keeps no training rows, so the rows are
    drawn from its histograms, each column by itself.
    """
    random, cells = np.random.default_rng(0), np.full((_DRAWN_ROWS, len(model.columns)), np.nan)
    levels, distances = (np.arange(_DRAWN_ROWS) + 0.5) / _DRAWN_ROWS, dict.fromkeys(model.names, 0.0)
    for each in model.distributions:
        reached = np.sum(each.shares, 0).cumsum()
        drawn = np.array(each.cells, float)[np.searchsorted(reached, levels * reached[-1])]
        cells[:, model.place(each.column)] = random.permutation(drawn)
    linear = model.locate(cells).linear
    for each in model.distributions:
        shuffled, place = cells.copy(), model.place(each.column)
        shuffled[:, place] = random.permutation(cells[:, place])
        distances[each.column] = float(np.sqrt(np.mean((model.locate(shuffled).linear - linear) ** 2)))
    return np.array(list(distances.values())) / (sum(distances.values()) or 1.0)


class Effects:
    """The effects of the columns of a model with one output, in the equations that can predict a row.

    Attributes
    ----------
    parts : list of S int
        The index of each equation's rule, or -1 for the rows that no rule covers.
    bases : (S,) array
        The value of each equation on the base row, which has each column's median or commonest level.
    columns : list of ColumnEffect
        The columns that an equation reads, by falling size of their effect.
    """

    def __init__(self, model: Model, predicts_outside: bool, used: set[Label]) -> None:
        self.model, self.parts = model, [*range(len(model.rules)), *[-1] * (predicts_outside and leaves_rows(model))]
        fits, self._used = [model.rules[part] if part >= 0 else model.fallback for part in self.parts], used
        self.coef, self.limits = np.array([fit.coef for fit in fits]), np.array([fit.bounds for fit in fits])
        places: dict[str, list[int]] = {}
        for place in np.flatnonzero(self.coef.any(0)).tolist():
            places.setdefault(model.predictors[place].column, []).append(place)
        self.columns = sorted((ColumnEffect(self, *each) for each in places.items()), key=lambda each: -each.size())
        at_base = sum(each.terms(np.array([each.base]))[:, 0] for each in self.columns)
        self.bases = np.array([fit.intercept for fit in fits]) + at_base

    def named_levels(self, name: str) -> np.ndarray:
        """Return the codes of a column's levels that a report may name, since the model uses them.

        If the model names every level but the commonest, that level is the reference, and is used too.
        """
        column = self.model.column(name)
        codes = np.arange(2.0 if column.kind == "boolean" else len(column.levels))
        is_used = np.array([(name, code) in self._used for code in codes.tolist()], bool)
        is_whole = is_used.any() and codes[~is_used].tolist() == [column.code(column.typical)]
        return codes if is_whole or column.kind == "boolean" else codes[is_used]

    def lines(self, coded: np.ndarray) -> Iterator[tuple[int, str, Any, float]]:
        """Yield the segment, column, value and effect of each line of an estimator's `effects()` table.

        Segments count from 1, and 0 is for the uncovered rows. Each number is also listed at its values in the (N, C)
        `coded` table.
        """
        model = self.model
        base = ", ".join(f"{name_text(each.column.name)} = {each.text(each.typical)}" for each in self.columns)
        for place, part in enumerate(self.parts):
            yield part + 1, "(base)", base, self.bases[place]
            for each in self.columns:
                given = coded[:, model.place(each.column.name)]
                yield from ((part + 1, each.column.name, *line) for line in each.lines(place, given))
            if model.ceiling is not None:
                yield part + 1, "(ceiling)", "", model.ceiling


class ColumnEffect:
    """The effect of one `column` in each of S equations: the sum of its terms, less that sum at its `base`.

    `places` are the indices of the column's predictors in the model. The methods take and give coded cells.

    Attributes
    ----------
    typical, base : float
        The cell at which the effect is 0, and that cell as a report shows it: -1 for a level that may not be named.
    levels : array
        The levels of a category or a Boolean that a report may name. Any other level has the effect of the code -1.
    single_values : array
        The whole values of a number that have effects of their own, as months may.
    """

    def __init__(self, effects: Effects, name: str, places: Sequence[int]) -> None:
        self.model, self.parts, self.column = effects.model, effects.parts, effects.model.column(name)
        self.predictors = [self.model.predictors[place] for place in places]
        self.coef, self.limits = effects.coef[:, places], effects.limits[:, places]
        self.typical, self.levels = self.column.code(self.column.typical), effects.named_levels(name)
        self.base = -1.0 if self.column.categorical and self.typical not in self.levels else self.typical
        levels = [level for each in self.predictors for level in each.levels]
        self.single_values = np.unique([] if self.column.categorical else self.column.codes(levels))

    def terms(self, cells: np.ndarray) -> np.ndarray:
        """Return the (S, n) sums of the column's terms in each of the S equations, at n coded cells."""
        values = np.array([each.values(self.column, cells) for each in self.predictors], float)
        return np.einsum("skn,sk->sn", values.clip(self.limits[..., :1], self.limits[..., 1:]), self.coef)

    def at(self, cells: np.ndarray) -> np.ndarray:
        """Return the (S, n) effects in each of the S equations, at n coded cells. The effect is 0 at `base`."""
        terms = self.terms(np.append(cells, self.base))
        return terms[:, :-1] - terms[:, -1:]

    @cached_property
    def distribution(self) -> tuple[np.ndarray, np.ndarray]:
        """The column's histogram in training: n coded cells, and each segment's (S, n) share of the weight at each.

        The cells are the centres of bins, or levels, and NaN stands for missing cells. A loaded model may lack that
        record. Its shares are then 0, and its cells are the levels or lie within two standard deviations of the base.
        """
        for each in self.model.distributions:
            if each.column == self.column.name:
                return np.array(each.cells, float), np.array(each.shares)[self.parts]
        if self.column.categorical:
            cells = np.union1d(self.levels, self.base)
        else:
            own = [each for each in self.model.predictors if each.column == self.column.name and not each.is_indicator]
            reach = 2 * max([0.0, *(each.spread for each in own)])
            ends = next((each.ends for each in own if each.ends), (self.base - reach, self.base + reach))
            known = [*ends, *self.single_values]
            cells = np.linspace(min(known), max(known), 21)
            cells = np.unique(cells.round() if len(self.single_values) else cells)
        return cells, np.zeros((len(self.parts), len(cells)))

    def size(self) -> float:
        """Return the standard deviation of the effect over the training rows, within segments."""
        cells, shares = self.distribution
        shares, effects = shares + 1e-12, self.at(cells)
        centred = effects - (shares * effects).sum(-1, keepdims=True) / shares.sum(-1, keepdims=True)
        return math.hypot(*(np.sqrt(shares / shares.sum()) * centred).flat)

    def knots(self, place: int) -> np.ndarray:
        """Return the rising values of a number between which its effect is linear, in the equation `parts[place]`.

        For a logarithm, the values are so close together that straight lines follow the curve.
        """
        spanned = self.distribution[0]
        found = [self.base, np.nanmin(spanned), np.nanmax(spanned), *np.add.outer(self.single_values, [-1, 0, 1]).flat]
        scale = _TOLERANCE * min(self.model.target_spread, 1 if has_factors(self.model) else math.inf)
        for each, coef, limits in zip(self.predictors, np.abs(self.coef[place]), self.limits[place], strict=True):
            if not coef or each.is_indicator:
                continue
            if each.ends is not None:
                found += [*each.ends, *(each.ends + limits)]
            elif each.transform == "log":
                low = max(limits[0], math.log(each.floor))
                high = limits[1] if math.isfinite(limits[1]) else each.largest + math.log(_LOG_REACH)
                # Over a step h in the logarithm, a chord misses by h² / 8. Rounding the values may lengthen a step.
                count = min(math.ceil(1.2 * max(high - low, 0) * math.sqrt(coef / (8 * scale))), _MOST_POINTS)
                inner = [float(f"{value:.3g}") for value in np.exp(np.linspace(low, high, count + 1)[1:-1])]
                found += [each.knot + value for value in (math.exp(low), *inner, math.exp(high))]
            else:
                found += [*(each.knot + limits), *[each.knot] * (each.transform == "bend")]
        knots = [value if value == self.base else float(f"{value:.14g}") for value in found if math.isfinite(value)]
        return np.unique(np.clip(knots, *self.column.plausible_range))

    def occupied(self, place: int) -> np.ndarray:
        """Return the coded cells at which to draw the effect in the equation `parts[place]`, where that has rows.

        They are levels, or a number's knots within the range of that equation's training rows. NaN is among them if any
        of those rows has a missing cell.
        """
        cells, shares = self.distribution
        is_missing, own = np.isnan(cells), (shares[place] > 0) | (not shares.any())
        if self.column.categorical:
            # The distribution leaves out the rarer levels of a long list.
            return np.append(cells[own], np.setdiff1d(self.levels, cells))
        found = cells[own & ~is_missing]
        if len(found) and len(singles := self.single_values):
            # Such a number seldom lies between its single values, so the curve goes straight from one to the next.
            half = np.ptp(cells[~is_missing]) / max(2 * (~is_missing).sum() - 2, 1)
            is_near = np.abs(singles[:, None] - found) <= half
            found = np.union1d(singles[is_near.any(1)], found[~is_near.any(0)])
        elif len(found):
            found = np.unique(self.knots(place).clip(found[0], found[-1]))
        return np.append(found, cells[own & is_missing])

    def lines(self, place: int, given: np.ndarray) -> Iterator[tuple[Any, float]]:
        """Yield the (value, effect) pairs that describe the whole effect in the equation `parts[place]`.

        The values are a category's levels, or the `given` cells of a number and its knots within the training range.
        Lines with names in brackets follow, for the cells beyond each end and for a missing cell.
        """
        column, given = self.column, given[np.isfinite(self.column.within_fences(given))]
        if column.categorical:
            codes = range(2) if column.kind == "boolean" else [*range(len(column.levels)), -1]
            cells = np.array(list(dict.fromkeys([self.typical, *codes])), float)
        else:
            ranges = [each.ends for each in self.predictors]
            ranges += [each.ends for each in self.model.profiles if each.column == column.name]
            knots, seen = self.knots(place), np.hstack([self.base, given, self.distribution[0], *filter(None, ranges)])
            is_seen = np.isclose(knots, knots.clip(np.nanmin(seen), np.nanmax(seen)), rtol=_ROUNDING, atol=0)
            cells = np.union1d(knots[is_seen], given)
        yield from zip(map(self.value, cells), self.at(cells)[place].tolist(), strict=True)
        if not column.categorical:
            yield from self._beyond(place, "below", np.append(cells[0], knots[knots < cells[0]][::-1]))
            yield from self._beyond(place, "above", np.append(cells[-1], knots[knots > cells[-1]]))
        yield self.value(np.nan), self.at(np.array([np.nan]))[place].item()

    def _beyond(self, place: int, side: str, knots: np.ndarray) -> Iterator[tuple[str, float]]:
        """Yield the lines for the cells on one `side` of a number's listed values, in the equation `parts[place]`.

        `knots` lead outwards from the last listed value. They may be values that the column can't have, such as a
        negative area. So each stretch is given by its length and its slope, as the bands of a tariff are.
        """
        sign, fence = (-1, self.column.fences[0]) if side == "below" else (1, self.column.fences[1])
        unit, step = "day" if self.column.kind == "date" else "unit", max(abs(knots[-1]), 1.0)
        # A further cell, short of the fence, gives the slope past the last knot.
        cells = np.append(knots, knots[-1] + sign * step if fence is None else (knots[-1] + fence) / 2)
        *effects, missing = self.at(np.append(cells, np.nan))[place]
        rises, lengths = np.diff(effects), np.abs(np.diff(cells))
        rises[np.abs(rises) <= _ROUNDING * np.abs(effects[:-1]).max()] = 0
        for band, rise in enumerate(np.trim_zeros(rises, "b")):
            extent = f", for the next {lengths[band]:.12g}" * (band < len(knots) - 1)
            yield f"(each {unit} {side}{extent})", float(rise / lengths[band])
        if fence is not None:
            yield f"(more than {abs(fence - knots[0]):.12g} {unit}s {side})", float(missing)

    def value(self, cell: float) -> Any:
        """Return the value of a coded cell. A missing cell and an unlisted level have a name in brackets."""
        if not (math.isnan(cell) or (self.column.categorical and cell < 0)):
            return self.column.decode(cell)
        name = "(missing)" if math.isnan(cell) else "(other)"
        while name in self.column.levels:
            name = f"({name})"
        return name

    def text(self, cell: float) -> str:
        """Return a coded cell as it is printed: a level in quotes, and a number to about five digits of its range."""
        if math.isnan(cell) or (self.column.categorical and cell < 0):
            return self.value(cell)
        if self.column.kind == "number" and (spanned := self.distribution[0]).size > 1:
            cell = round(cell, 4 - math.floor(math.log10(np.nanmax(spanned) - np.nanmin(spanned) or 1)))
        return coded_text(self.column, cell)


def coded_text(column: Column, cell: float) -> str:
    """Return a coded cell as text. A date is given to the second, in UTC if it has a zone, and without midnight."""
    value = column.decode(float(cell) + 0.0)
    return str(value)[:19].removesuffix(" 00:00:00") if column.kind == "date" else value_text(value)
