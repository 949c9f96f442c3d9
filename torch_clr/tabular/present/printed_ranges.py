"""How the equations read a number or a date: within which range, at which slope beyond it, and within which fences."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime

import numpy as np

from torch_clr.rules.columns import days
from torch_clr.rules.named import name_text
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.coding.labels import number_text
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.present.wording import part_name, predictor_text, rounded_text

# An end is rounded by at most this share of its range. In the table, which is read at a glance, by the second share.
_FINE, _COARSE = 1e-5, 1e-4
# The ends of a range of this many days are shown without their time of day.
_MANY_DAYS = 100
_CALENDAR = days(datetime(1, 1, 1)), days(datetime(9999, 12, 31))
_HEADER = ["Column", "Training range", "Slope beyond", "Held within", "Missing if"]
_MEANINGS = {
    "Slope beyond": "Beyond its training range, a column goes on in a straight line at the slope shown.",
    "Held within": "A value outside the range that it is held within counts as the nearer end of that range.",
}
_OTHER_LIMITS = (
    "Away from its training rows an equation may stop following a number, and a value that is very far out counts as "
    "missing: to_dict() (--json) lists those limits."
)

Limited = list[tuple[Predictor, tuple[float, float]]]


def range_table(model: Model) -> tuple[list[str], list[list[str]]] | None:
    """Return one table of the trends and of the fences that training cells lay outside, or None if it would be empty.

    A column has one line if the equations that read it agree, and otherwise a line for each way in which they read it.
    """
    if not _has_common_ranges(model):
        return None
    readers: dict[str, dict[tuple[str, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
    for part, rule in _predicting_fits(model).items():
        for label, *cells in _lines(model, rule):
            readers[label][tuple(cells)].append(part)
    rows = [
        [label + f" ({', '.join(parts)})" * (len(ways) > 1), *cells]
        for label, ways in readers.items()
        for cells, parts in ways.items()
        if any(cells)
    ]
    filled = [place for place in range(len(_HEADER)) if any(row[place] for row in rows)]
    return ([_HEADER[place] for place in filled], [[row[place] for place in filled] for row in rows]) if rows else None


def range_definitions(model: Model) -> list[str]:
    """Return the sentences that say how to read `range_table`, and what that table leaves out."""
    header, _ = range_table(model) or ([], [])
    read = (model.predictors[place] for rule in _predicting_fits(model).values() for place in np.flatnonzero(rule.coef))
    return [_MEANINGS[title] for title in header if title in _MEANINGS] + [_OTHER_LIMITS] * _have_trends(model, read)


def range_notes(model: Model, rule: Rule) -> list[tuple[str, list[str]]]:
    """Return the note that lists a rule's ranges under its equation, unless all equations' ranges are told together."""
    if _has_common_ranges(model):
        return []
    items = [
        f"{label} from {text}"
        for name, limited in _limited_by_column(model, rule).items()
        for label, text in _held_within(model, name, limited, _FINE).items()
    ]
    return [("ranges", items)] if items else []


def _have_trends(model: Model, predictors: Iterable[Predictor]) -> bool:
    """Return whether any of the predictors has a trend beyond its training range, or a column with outlier fences."""
    return any(each.ends or model.column(each.column).fences != (None, None) for each in predictors)


def _has_common_ranges(model: Model) -> bool:
    """Return whether the ranges are printed once for all equations, and not under each."""
    are_shared = len(model.rules) > 1 and len({rule.limits for rule in _predicting_fits(model).values()}) == 1
    return are_shared or _have_trends(model, model.predictors)


def _predicting_fits(model: Model) -> dict[str, Rule]:
    """Return each equation that can predict a row, under the name of its part."""
    fits = {part_name(model, index): rule for index, rule in enumerate(model.rules)}
    leaves_rows = all(term.literals for rule in model.rules for term in rule.condition.terms)
    return fits | {"other rows": model.fallback} if leaves_rows else fits


def _lines(model: Model, rule: Rule) -> Iterator[list[str]]:
    """Yield the lines of `range_table` for the columns that one rule's equation reads."""
    if not _have_trends(model, model.predictors):
        for name, limited in _limited_by_column(model, rule).items():
            for label, text in _held_within(model, name, limited, _COARSE).items():
                yield [label, "", "", text, ""]
        return
    used = np.flatnonzero(rule.coef).tolist()
    trends = {model.predictors[place].column: place for place in used if model.predictors[place].ends}
    for name in dict.fromkeys(model.predictors[place].column for place in used):
        column, trained, slope = model.column(name), "", ""
        if name in trends and (ends := model.predictors[trends[name]].ends):
            trained = _range_text(column, *ends, _COARSE)
            slope = number_text(rule.coef[trends[name]]) + " a day" * (column.kind == "date")
        yield [name_text(name), trained, slope, "", _fences_text(column) * column.has_outliers]


def _limited_by_column(model: Model, rule: Rule) -> dict[str, Limited]:
    """Return the predictors that have limits in this rule, with those limits. Trends are not among them."""
    by_column = defaultdict(list)
    for predictor, limits in zip(model.predictors, rule.limits or (), strict=False):
        if limits is not None and predictor.ends is None and not predictor.is_indicator:
            by_column[predictor.column].append((predictor, limits))
    return by_column


def _held_within(model: Model, name: str, limited: Limited, share: float) -> dict[str, str]:
    """Return the range to which a column is clamped, as text under the column's name.

    If its predictors' limits stand for different ranges, return one for each predictor.
    """
    column = model.column(name)
    cells = np.array([np.add(np.exp(ends) if each.transform == "log" else ends, each.knot) for each, ends in limited])
    if limited and _are_limits_of(column, whole := (cells.min(), cells.max()), limited):
        return {name_text(name): _range_text(column, *whole, share)}
    plain = Column(name, "number")
    return {
        predictor_text(model, each): _range_text(plain if each.transform else column, *ends, share)
        for each, ends in limited
    }


def _are_limits_of(column: Column, ends: tuple[float, float], limited: Limited) -> bool:
    """Return whether clamping the column to these ends is the same as clamping each predictor to its limits."""
    unfenced, cells = replace(column, fences=(None, None)), np.array(ends)
    return all(np.allclose(each.values(unfenced, cells), limits, rtol=1e-9, atol=0) for each, limits in limited)


def _fences_text(column: Column) -> str:
    sides = zip(("before", "after") if column.kind == "date" else ("below", "above"), column.fences, strict=True)
    typical = 0.0 if column.categorical else column.code(column.typical)
    return " or ".join(
        f"{side} {_end_text(column, fence, abs(fence - typical), _COARSE)}"
        for side, fence in sides
        if fence is not None
    )


def _range_text(column: Column, low: float, high: float, share: float) -> str:
    return " to ".join(_end_text(column, end, high - low, share) for end in (low, high))


def _end_text(column: Column, end: float, width: float, share: float) -> str:
    if column.kind != "date":
        return rounded_text(float(end), 1.0, share * width)
    text = str(column.decode(float(np.clip(end, *_CALENDAR))))
    return text[: len("1970-01-01")] if share == _COARSE and width >= _MANY_DAYS else text
