"""A fitted model as plain text."""

import math
import re
import textwrap
from dataclasses import fields, replace
from typing import Any

from torch_clr.logic.named import name_text, value_text
from torch_clr.tabular.model.findings import tolerance_text
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Figures, NewRowFigures
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.model.saved import json_values
from torch_clr.tabular.present import wording
from torch_clr.tabular.present.wording import error_text, error_with_range, share_with_range

_WIDTH = 100
_LISTED = 5
# A line may break after a comma that is not within quotes.
_UNBROKEN = re.compile(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`|[^,])+,?""")


def equation_text(model: Model, rule: Rule) -> str:
    return " ".join(wording.equation_pieces(model, rule))


def summary_text(model: Model, global_outside: bool = True) -> str:
    figures = model.figures
    blocks = [_wrapped(model.certificate.statement)] if model.certificate else []
    blocks += [_rule_lines(model, index) for index in range(len(model.rules))]
    if model.objective == "gain":
        blocks += _coefficient_blocks(model, figures, _LISTED)
    elsewhere = _equation_lines(model, model.global_fit)
    is_short, slopes = len(elsewhere) <= _LISTED, sum(coef != 0 for coef in model.global_fit.coef)
    is_used = global_outside and all(term.literals for rule in model.rules for term in rule.condition.terms)
    heading = f"{'Elsewhere' if is_used else 'For comparison'}, the global fit"
    blocks.append([f"{heading}:", *elsewhere] if is_short else [f"{heading}, with {slopes} predictors."])
    blocks += (
        [_training_lines(model)] if figures is None else _held_out_blocks(model, figures, _intervals(model, figures))
    )
    if model.objective != "gain" and figures is not None and figures.source == "confirm":
        blocks += _coefficient_blocks(model, figures, _LISTED)
    if model.stability is not None:
        blocks.append(_wrapped(f"{wording.stability_text(model.stability)} {model.stability.statement}"))
    if model.incomplete_rows:
        blocks.append(_missing_lines(model))
    return _joined(blocks)


def evaluation_text(model: Model, evaluation: NewRowFigures) -> str:
    blocks = [_wrapped(wording.SEEN_ROWS)] if wording.were_seen(model, evaluation) else []
    for index, (rule, figures) in enumerate(zip(model.rules, evaluation.rules, strict=True)):
        blocks.append([f"{'Otherwise, where' if index else 'Where'}", *_condition_lines(rule)])
        if len(rule.terms) > 1:
            errors = ", ".join(error_text(model, error) for error in figures.term_errors)
            blocks[-1].append(f"the error of each term is {errors}")
    blocks += _held_out_blocks(model, evaluation, checks_of(model, evaluation))
    return _joined([*blocks, *_coefficient_blocks(model, evaluation, None)])


def checks_of(model: Model, evaluation: NewRowFigures) -> list[tuple[str, str]]:
    """The shares that only new rows can tell."""
    shares = {f"held by the {evaluation.level:.0%} prediction intervals": evaluation.intervals_held}
    if evaluation.within is not None:
        shares[f"predicted to within {tolerance_text(evaluation.within, model.scale == 'log')}"] = (
            evaluation.share_within
        )
    shares["unusual, among the covered rows"] = evaluation.unusual
    return [(label, share_with_range(share)) for label, share in shares.items() if share is not None]


def summary_dict(model: Model, mu: float) -> dict[str, Any]:
    def describe(rule: Rule) -> dict[str, Any]:
        terms = zip(rule.condition.terms, rule.terms, strict=True)
        values = json_values(replace(rule, domain=None))
        del values["domain"]
        return values | {
            "condition": str(rule.condition),
            "equation": equation_text(model, rule),
            "coef": {predictor.label: coef for predictor, coef in zip(model.predictors, rule.coef, strict=True)},
            "terms": [{"condition": str(term), **json_values(fit)} for term, fit in terms],
        }

    stability, certificate = model.stability, model.certificate
    conditions = stability and [str(condition) for condition in stability.conditions]
    return {
        "target": model.target,
        "mu": None if not model.searched else certificate.mu if certificate else mu,
        "scale": model.scale,
        "objective": model.objective,
        "rows": model.rows,
        "incomplete_rows": model.incomplete_rows,
        "missing": {column.name: column.missing for column in model.columns if column.missing},
        "typical": {column.name: column.typical for column in model.columns},
        "rules": [describe(rule) for rule in model.rules],
        "global_fit": describe(model.global_fit),
        "held_out": model.figures and figures_dict(model.figures),
        "stability": stability
        and json_values(stability) | {"statement": stability.statement, "conditions": conditions},
        "certificate": certificate and json_values(certificate) | {"statement": certificate.statement},
        "contrasts": json_values(model.contrasts),
        "candidates": [describe(rule) for rule in model.candidates],
        "notices": list(model.notices),
    }


def figures_dict(figures: Figures) -> dict[str, Any]:
    values = json_values({field.name: getattr(figures, field.name) for field in fields(Figures)})
    for entry, rule in zip(values["rules"], figures.rules, strict=True):
        del entry["radii"]
        entry["radius_90"] = rule.radius(0.9) if math.isfinite(rule.radius(0.9)) else None
    return values | {"statement": figures.statement}


def _joined(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in blocks)


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH)


def _filled(pieces: list[str], lead: str = "    ") -> list[str]:
    lines = [lead + pieces[0]]
    for piece in pieces[1:]:
        if len(lines[-1]) + len(piece) >= _WIDTH:
            lines.append(" " * 7)
        lines[-1] += f" {piece}"
    return lines


def _equation_lines(model: Model, rule: Rule) -> list[str]:
    return _filled(wording.equation_pieces(model, rule))


def _condition_lines(rule: Rule) -> list[str]:
    lines = []
    for place, term in enumerate(rule.condition.terms):
        text = f"({term})" if len(rule.terms) > 1 < len(term.phrases()) else str(term)
        lines += _filled([piece.strip() for piece in _UNBROKEN.findall(text)], " or " if place else "    ")
    return lines


def _rule_lines(model: Model, index: int) -> list[str]:
    rule = model.rules[index]
    size = f"{rule.rows:,} of {model.rows:,} rows, coverage {rule.coverage:.1%}"
    heading = f"{'Otherwise, where' if index else 'Where'} ({size})"
    return [heading, *_condition_lines(rule), "the fit is", *_equation_lines(model, rule)]


def _training_lines(model: Model) -> list[str]:
    table = [("coverage", f"{sum(rule.coverage for rule in model.rules):.1%}")]
    for number, rule in enumerate(model.rules, 1):
        label = "the rule" if len(model.rules) == 1 else f"rule {number}"
        table.append((f"error of {label} on its rows", error_text(model, rule.error)))
    table.append(("error of the global fit on all rows", error_text(model, model.global_fit.error)))
    return ["On the training rows, which flatter the rule (errors are root mean squares):", *_aligned(table)]


def _intervals(model: Model, figures: Figures) -> list[tuple[str, str]]:
    labels = [""] if len(figures.rules) == 1 else [f"rule {number + 1}: " for number in range(len(figures.rules))]
    radii = (wording.radius_text(model, rule.radius(0.9)) for rule in figures.rules)
    return [(f"{label}90% prediction interval", radius) for label, radius in zip(labels, radii, strict=True)]


def _held_out_blocks(model: Model, figures: Figures, more: list[tuple[str, str]]) -> list[list[str]]:
    errors = {
        "error on the covered rows": figures.error,
        "error of the global fit on those rows": figures.global_error,
        "error of the best plain fit on those rows": figures.plain_error,
        "error of a constant on those rows": figures.constant_error,
        "error of the global fit on all rows": figures.global_error_all,
    }
    table = [("coverage", share_with_range(figures.coverage))]
    table += [(label, error_with_range(model, error)) for label, error in errors.items() if error is not None]
    for number, rule in enumerate(figures.rules if len(figures.rules) > 1 else (), 1):
        table.append((f"rule {number}: coverage", share_with_range(rule.coverage)))
        table.append((f"rule {number}: error", error_with_range(model, rule.error)))
    heading = f"On {wording.basis_text(model, figures)}, with 95% intervals. Errors are root mean squares:"
    verdict = " ".join([figures.statement, *wording.caveats(model, figures)])
    return [[*_wrapped(heading), *_aligned([*table, *more])], _wrapped(verdict)]


def _coefficient_blocks(model: Model, figures: Figures | None, most: int | None) -> list[list[str]]:
    """For each rule, the `most` coefficients that differ most from the other rows'."""
    blocks = []
    for index, rule in enumerate(model.rules):
        label = "" if len(model.rules) == 1 else f"Rule {index + 1}: "
        if figures is not None and (coefficients := figures.rules[index].coefficients):
            header, rows = wording.coefficient_table(coefficients)
            heading = f"Least squares on the {'same' if figures.source == 'new' else 'held-out'} rows:"
            remark = _wrapped(wording.differing_text(coefficients, figures.split))
        else:
            header, rows = wording.difference_table(model, rule)
            heading, remark = f"The slopes that differ most, untested. To test them, {wording.HOW_TO_TEST}:", []
        if not rows:
            continue
        rest = [f"    and {len(rows) - most} more"] if most is not None and len(rows) > most + 1 else []
        blocks.append([label + heading, *_aligned([header, *(rows[:most] if rest else rows)]), *rest, *remark])
    return blocks


def _missing_lines(model: Model) -> list[str]:
    regressors = {predictor.column for predictor in model.predictors}
    table = []
    for column in model.columns:
        if column.missing and column.name in model.needed:
            filled = f"; counts as {value_text(column.typical)} in the equations" if column.name in regressors else ""
            table.append((name_text(column.name), f"{column.missing:,} missing{filled}"))
    table, count = table[:_LISTED], sum(column.missing > 0 for column in model.columns)
    if not table:
        return [f"Rows with a missing cell: {model.incomplete_rows:,}, but in no column that the model reads."]
    rest = [f"    and {count - len(table)} more of the columns"]
    heading = f"Rows with a missing cell: {model.incomplete_rows:,}. No comparison holds on such a cell."
    return [heading, *_aligned(table), *rest * (count > len(table))]


def _aligned(table: Any) -> list[str]:
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    return [("    " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in table]
