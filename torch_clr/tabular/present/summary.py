"""A fitted model as plain text."""

import math
import textwrap
from typing import Any

from torch_clr.logic.named import name_text, value_text
from torch_clr.tabular.coding.labels import number_text
from torch_clr.tabular.coding.schema import Predictor
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Estimate, Figures
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.model.saved import json_values

_WIDTH = 100
# Rounding one printed number moves no training row's prediction by more than this share of the target's spread.
_TOLERANCE = 1e-5


def equation_text(model: Model, rule: Rule) -> str:
    return " ".join(equation_pieces(model, rule))


def summary_text(model: Model) -> str:
    blocks = [_rule_lines(model, index) for index in range(len(model.rules))]
    blocks.append(["Elsewhere, the global fit:", *_equation_lines(model, model.global_fit)])
    blocks.append(_training_lines(model) if model.figures is None else _held_out_lines(model, model.figures))
    if model.incomplete_rows:
        blocks.append(_missing_lines(model))
    return "\n\n".join("\n".join(lines) for lines in blocks)


def summary_dict(model: Model, mu: float) -> dict[str, Any]:
    def describe(rule: Rule) -> dict[str, Any]:
        terms = zip(rule.condition.terms, rule.terms, strict=True)
        return json_values(rule) | {
            "condition": str(rule.condition),
            "equation": equation_text(model, rule),
            "coef": {predictor.label: coef for predictor, coef in zip(model.predictors, rule.coef, strict=True)},
            "terms": [{"condition": str(term), **json_values(fit)} for term, fit in terms],
        }

    held_out = None
    if model.figures is not None:
        held_out = json_values(model.figures) | {"statement": model.figures.statement}
        for entry, rule in zip(held_out["rules"], model.figures.rules, strict=True):
            del entry["radii"]
            entry["radius_90"] = rule.radius(0.9) if math.isfinite(rule.radius(0.9)) else None
    return {
        "target": model.target,
        "mu": mu,
        "rows": model.rows,
        "incomplete_rows": model.incomplete_rows,
        "missing": {column.name: column.missing for column in model.columns if column.missing},
        "typical": {column.name: column.typical for column in model.columns},
        "rules": [describe(rule) for rule in model.rules],
        "global_fit": describe(model.global_fit),
        "held_out": held_out,
        "candidates": [describe(rule) for rule in model.candidates],
        "notices": list(model.notices),
    }


def equation_pieces(model: Model, rule: Rule) -> list[str]:
    allowed = _TOLERANCE * model.target_spread
    pieces = [f"{name_text(model.target)} = {_rounded(rule.intercept, 1.0, allowed)}"]
    for predictor, coef in zip(model.predictors, rule.coef, strict=True):
        if abs(coef) * predictor.largest > allowed:
            size = _rounded(abs(coef), predictor.largest, allowed)
            pieces.append(f"{'-' if coef < 0 else '+'} {size} * {_predictor_text(model, predictor)}")
    return pieces


def _rounded(number: float, multiplier: float, allowed: float) -> str:
    """The fewest digits that keep `number * multiplier` within `allowed`. A column near 1e9 needs many."""
    shortened = (float(f"{number:.{digits}g}") for digits in range(3, 18))
    return value_text(next(short for short in shortened if abs(short - number) * multiplier <= allowed))


def _predictor_text(model: Model, predictor: Predictor) -> str:
    name = name_text(predictor.column)
    if predictor.level is not None:
        return f"({name} == {value_text(predictor.level)})"
    return f"days_since_1970({name})" if model.column(predictor.column).kind == "date" else name


def _equation_lines(model: Model, rule: Rule) -> list[str]:
    first, *pieces = equation_pieces(model, rule)
    lines = [f"    {first}"]
    for piece in pieces:
        if len(lines[-1]) + len(piece) >= _WIDTH:
            lines.append(" " * 7)
        lines[-1] += f" {piece}"
    return lines


def _rule_lines(model: Model, index: int) -> list[str]:
    rule = model.rules[index]
    terms = [f"({term})" if len(rule.terms) > 1 < len(term.phrases()) else str(term) for term in rule.condition.terms]
    size = f"{rule.rows:,} of {model.rows:,} rows, coverage {rule.coverage:.1%}"
    return [
        f"{'Otherwise, where' if index else 'Where'} ({size})",
        *(f"{' or ' if place else '    '}{term}" for place, term in enumerate(terms)),
        "the fit is",
        *_equation_lines(model, rule),
    ]


def _training_lines(model: Model) -> list[str]:
    table = [("coverage", f"{sum(rule.coverage for rule in model.rules):.1%}")]
    for number, rule in enumerate(model.rules, 1):
        label = "the rule" if len(model.rules) == 1 else f"rule {number}"
        table.append((f"error of {label} on its rows", _size(rule.error)))
    table.append(("error of the global fit on all rows", _size(model.global_fit.error)))
    return ["On the training rows, which flatter the rule (errors are root mean squares):", *_aligned(table)]


def _held_out_lines(model: Model, figures: Figures) -> list[str]:
    table = [
        ("coverage", _share(figures.coverage)),
        ("error on the covered rows", _error(figures.error)),
        ("error of the global fit on those rows", _error(figures.global_error)),
        ("error of the global fit on all rows", _error(figures.global_error_all)),
    ]
    for number, rule in enumerate(figures.rules, 1):
        label = "" if len(figures.rules) == 1 else f"rule {number}: "
        if label:
            table += [(f"{label}coverage", _share(rule.coverage)), (f"{label}error", _error(rule.error))]
        table.append((f"{label}90% prediction interval", f"+/- {_size(rule.radius(0.9))}"))
    sample = "" if figures.rows == model.rows else f" of a sample of {figures.rows:,}"
    heading = f"On held-out rows ({figures.folds} folds{sample}; errors are root mean squares; 95% intervals):"
    return [heading, *_aligned(table), "", *textwrap.wrap(figures.statement, _WIDTH)]


def _missing_lines(model: Model) -> list[str]:
    regressors = {predictor.column for predictor in model.predictors}
    table = []
    for column in model.columns:
        if column.missing:
            filled = f"; counts as {value_text(column.typical)} in the equations" if column.name in regressors else ""
            table.append((name_text(column.name), f"{column.missing:,} missing{filled}"))
    heading = f"Rows with a missing cell: {model.incomplete_rows:,}. No comparison holds on such a cell."
    return [heading, *_aligned(table)]


def _aligned(table: list[tuple[str, str]]) -> list[str]:
    width = max((len(label) for label, _ in table), default=0)
    return [f"    {label:{width}}  {text}" for label, text in table]


def _size(number: float) -> str:
    return number_text(number) if math.isfinite(number) else "unknown (too few rows)"


def _error(estimate: Estimate) -> str:
    interval = f" ({_size(estimate.low)} to {_size(estimate.high)})" if math.isfinite(estimate.value) else ""
    return _size(estimate.value) + interval


def _share(estimate: Estimate) -> str:
    return f"{estimate.value:.1%} ({estimate.low:.1%} to {estimate.high:.1%})"
