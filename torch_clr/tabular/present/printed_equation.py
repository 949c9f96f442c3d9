"""A rule's equation as text, with the ranges within which it reads its columns and the ratios that its slopes mean."""

import math
from collections import defaultdict

import numpy as np

from torch_clr.logic.named import name_text, value_text
from torch_clr.tabular.coding.labels import number_text
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.present.wording import outcome_text

# Rounding one printed number moves no training row's prediction by more than this share of the target's spread, nor,
# since one wild target inflates that, by more than the second share of the rule's own error.
_OF_SPREAD, _OF_ERROR = 1e-5, 1e-3
_LARGEST_LOG_RATIO = 25.0


def equation_pieces(model: Model, rule: Rule) -> list[str]:
    """The left side with the intercept, and then one piece for each slope that has an effect."""
    allowed, target = _allowed(model, rule), model.family.link_text.format(outcome_text(model, quoted=True))
    return [f"{target} = {_rounded(rule.intercept, 1.0, allowed)}"] + [
        f"{'-' if coef < 0 else '+'} {_rounded(abs(coef), each.largest, allowed)} * {_predictor_text(model, each)}"
        for each, coef in _slopes(model, rule)
    ]


def equation_notes(model: Model, rule: Rule) -> list[tuple[str, list[str]]]:
    """What is printed under an equation: each note's label and its items."""
    notes = [("ranges", _range_items(model, rule))]
    if (name := model.family.ratio_name) is not None:
        ratios = [f"{ratio_text(coef)} for {_predictor_text(model, each)}" for each, coef in _slopes(model, rule)]
        notes.insert(0, (f"{name}s", ratios))
    return [(label, items) for label, items in notes if items]


def ratio_text(slope: float) -> str:
    """The exponential of a slope, with enough digits to tell it from 1."""
    if not abs(slope) < _LARGEST_LOG_RATIO:
        return f"exp({slope:.3g})"
    digits = 3 if abs(slope) >= 0.1 or not slope else min(2 - math.floor(math.log10(abs(slope))), 12)
    return number_text(math.exp(slope)) if slope > 6 else f"{math.exp(slope):.{digits}g}"


def _allowed(model: Model, rule: Rule) -> float:
    effects = [abs(coef) * predictor.largest for predictor, coef in zip(model.predictors, rule.coef, strict=True)]
    rounding = 1e-13 * max([abs(rule.intercept), *effects])
    return min(_OF_SPREAD * model.target_spread, max(_OF_ERROR * rule.error, rounding) if rule.rows else math.inf)


def _slopes(model: Model, rule: Rule) -> list[tuple[Predictor, float]]:
    allowed, pairs = _allowed(model, rule), zip(model.predictors, rule.coef, strict=True)
    return [(predictor, coef) for predictor, coef in pairs if abs(coef) * predictor.largest > allowed]


def _range_items(model: Model, rule: Rule) -> list[str]:
    """One range for each column, in its own units, unless the limits of its predictors stand for different ones."""
    by_column, items = defaultdict(list), []
    for predictor, limits in zip(model.predictors, rule.limits or (), strict=False):
        if limits is not None:
            by_column[predictor.column].append((predictor, limits))
    for name, limited in by_column.items():
        cells = np.array(
            [np.add(np.exp(ends) if each.transform == "log" else ends, each.knot) for each, ends in limited]
        )
        column, whole = model.column(name), np.array([cells.min(), cells.max()])
        if not all(np.allclose(each.values(column, whole), ends, rtol=1e-9, atol=0) for each, ends in limited):
            items += [f"{_predictor_text(model, each)} {_range_text(*ends)}" for each, ends in limited]
        elif column.kind == "date":
            items.append(f"{name_text(name)} from {' to '.join(str(column.decode(end)) for end in whole)}")
        else:
            items.append(f"{name_text(name)} {_range_text(*whole.tolist())}")
    return items


def _range_text(low: float, high: float) -> str:
    return "from " + " to ".join(_rounded(end, 1.0, _OF_SPREAD * (high - low)) for end in (low, high))


def _rounded(number: float, multiplier: float, allowed: float) -> str:
    """The fewest digits that keep `number * multiplier` within `allowed`. A column near 1e9 needs many."""
    shortened = (float(f"{number:.{digits}g}") for digits in range(3, 18))
    return value_text(next((short for short in shortened if abs(short - number) * multiplier <= allowed), number))


def _predictor_text(model: Model, predictor: Predictor) -> str:
    name = name_text(predictor.column)
    if predictor.level is not None:
        return f"({name} == {value_text(predictor.level)})"
    if predictor.transform == "missing":
        return f"({predictor.written(name)})"
    return predictor.written(f"days_since_1970({name})" if model.column(predictor.column).kind == "date" else name)
