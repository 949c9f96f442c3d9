"""A fitted model as plain text, and as plain values."""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from torch_clr.rules.named import name_text, value_text
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Figures, NewRowFigures, RuleFigures
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.model.saved import json_values
from torch_clr.tabular.present import figure_tables, remarks, wording
from torch_clr.tabular.present.disclosure import Disclosure
from torch_clr.tabular.present.printed_equation import (
    EffectTable,
    PrintedEquation,
    PrintedModel,
    equation_text,
    has_ratio,
    shared_rule,
)
from torch_clr.tabular.present.printed_ranges import range_definitions, range_notes, range_table
from torch_clr.tabular.present.wording import error_text, error_with_range, sentence_case

Block = list[str]

_WIDTH = 100
_LISTED = 5
_LISTED_EFFECTS = 12
# A line may break after a comma that is not within quotes.
_UNBROKEN = re.compile(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`|[^,])+,?""")


def summary_text(model: Model, parameters: Parameters) -> str:
    figures, compares = model.figures, model.objective.compares_equations
    blocks = [_wrapped(model.certificate.statement)] if model.certificate else []
    blocks += [_wrapped(*remarks.target_remarks(model))]
    printed = PrintedModel.of(model)
    if printed.shared is not None:
        blocks.append(["All segments share the equation", *_equation_lines(printed.shared)])
    blocks += [_rule_lines(model, index, printed.parts[index]) for index in range(len(model.rules))]
    blocks += _coefficient_blocks(model, figures, _LISTED) if compares else []
    blocks += [] if model.covers_all else [_fallback_lines(model, printed.parts[-1], parameters.predicts_outside)]
    order = [remarks.FIRST_THAT_HOLDS] * (model.covers_all and len(model.rules) > 2)
    blocks.append(_wrapped(*order, *remarks.equation_definitions(model)))
    blocks.append(_range_lines(model))
    blocks += _training_blocks(model) if figures is None else _held_out_blocks(model, figures)
    if figures is not None and figures.source == "confirm" and not (compares or model.covers_all):
        blocks += _coefficient_blocks(model, figures, _LISTED)
    if model.stability is not None:
        blocks.append(_wrapped(remarks.stability_text(model.stability), model.stability.statement))
    blocks += map(_wrapped, remarks.advice(model, parameters))
    return _joined([*blocks, _missing_lines(model) if model.incomplete_rows else []])


def evaluation_text(model: Model, evaluation: NewRowFigures) -> str:
    blocks = [_wrapped(remarks.SEEN_ROWS)] if wording.were_seen(model, evaluation) else []
    blocks.append(_wrapped(*remarks.target_remarks(model)))
    for index, (rule, figures) in enumerate(zip(model.rules, evaluation.rules, strict=True)):
        blocks.append(_condition_lines(model, index))
        if len(rule.terms) > 1:
            errors = ", ".join(error_text(model, error) for error in figures.term_errors)
            blocks[-1].append(f"the {wording.error_noun(model)} of each term is {errors}")
    return _joined([*blocks, *_held_out_blocks(model, evaluation), *_coefficient_blocks(model, evaluation, None)])


def summary_dict(model: Model, parameters: Parameters) -> dict[str, Any]:
    """Return the model as plain values. A text that would name a label that the model doesn't use is None."""
    disclosure = Disclosure.of(model)
    shown = {at: model.label(each) for at, each in enumerate(model.predictors) if disclosure.allows_predictor(each)}
    predictors, shared = [model.predictors[at] for at in shown], shared_rule(model)

    def describe(rule: Rule) -> dict[str, Any]:
        terms = zip(rule.condition.terms, rule.terms, strict=True)
        values, slopes = json_values(replace(rule, domain=None)), {label: rule.coef[at] for at, label in shown.items()}
        has_text, limits = disclosure.allows_condition(rule.condition), values["limits"]
        del values["domain"]
        with_ratio = (label for at, label in shown.items() if slopes[label] and has_ratio(model.predictors[at]))
        ratios = {label: math.exp(min(slopes[label], 700)) for label in with_ratio}
        return values | {
            "condition": str(rule.condition) if has_text else None,
            "equation": equation_text(model, rule) if disclosure.allows_equation(rule) else None,
            "coef": slopes,
            "ratios": ratios if model.family.ratio_name else None,
            "limits": {label: limits[at] for at, label in shown.items() if limits and limits[at]},
            "terms": [{"condition": str(term) if has_text else None, **json_values(fit)} for term, fit in terms],
        }

    stability, certificate = model.stability, model.certificate
    conditions = stability and [
        str(each) if disclosure.allows_condition(each) else None for each in stability.conditions
    ]
    totals = remarks.TrainingTotals.of(model, parameters.predicts_outside)
    return {
        "target": model.target,
        "mu": None if model.covers_all or not model.searched else certificate.mu if certificate else parameters.mu,
        "scale": model.scale,
        "family": model.family.name,
        "event": model.classes and model.classes[1],
        "exposure": model.exposure,
        "objective": model.objective.value,
        "covers_all": model.covers_all,
        "rows": model.rows,
        "incomplete_rows": model.incomplete_rows,
        "missing": {column.name: column.missing for column in model.columns if column.missing},
        "typical": {
            each.name: each.typical if disclosure.allows(each.name, each.typical) else None for each in model.columns
        },
        "fences": {each.name: list(each.fences) for each in model.columns if each.fences != (None, None)},
        "training_ranges": {each.column: list(each.ends) for each in predictors if each.ends},
        "effects": {
            each.label: [{"level": level, "effect": effect} for level, effect in each.effects]
            for each in predictors
            if each.effects
        },
        "shared": shared
        and {key: value for key, value in describe(shared).items() if key in ("equation", "intercept", "coef")},
        "rules": [describe(rule) for rule in model.rules],
        "rest": model.rest and describe(model.rest),
        "global_fit": describe(model.global_fit),
        "totals": totals and json_values({"observed": totals.observed, "predicted": totals.predicted}),
        "held_out": model.figures and figures_dict(model, model.figures),
        "stability": stability
        and json_values(stability) | {"statement": stability.statement, "conditions": conditions},
        "certificate": certificate and json_values(certificate) | {"statement": certificate.statement},
        "contrasts": json_values(disclosure.contrasts),
        "candidates": [describe(rule) for rule in model.candidates],
        "advice": remarks.advice(model, parameters),
        "notices": list(model.notices),
    }


def figures_dict(model: Model, figures: Figures) -> dict[str, Any]:
    def describe(rule: RuleFigures) -> dict[str, Any]:
        values = json_values(rule) | json_values({"radius_90": rule.radius(0.9)})
        del values["radii"]
        return values

    values = json_values({field.name: getattr(figures, field.name) for field in fields(Figures)})
    return values | {
        "rules": list(map(describe, figures.rules)),
        "rest": figures.rest and describe(figures.rest),
        "statement": remarks.verdict_text(model, figures),
    }


def _rule_lines(model: Model, index: int, equation: PrintedEquation) -> Block:
    rule = model.rules[index]
    size = f" ({rule.rows:,} of {model.rows:,} rows, {'' if model.covers_all else 'coverage '}{rule.coverage:.1%})"
    lead = "the fit is" + " the shared equation" * equation.is_change + _change_suffix(equation)
    return [*_condition_lines(model, index, size), lead, *_equation_lines(equation, range_notes(model, rule))]


def _change_suffix(equation: PrintedEquation) -> str:
    """Return how a sentence that names another equation goes on, before a change of that equation."""
    return "" if not equation.is_change else ", plus" if equation.pieces else "."


def _condition_lines(model: Model, index: int, size: str = "") -> Block:
    rule, lead = model.rules[index], "Otherwise, where" if index else "Where"
    if model.covers_all and index == len(model.rules) - 1:
        return [
            f"Segment {index + 1}{size}: on all other rows" if index else f"On all {model.rows:,} rows" if size else ""
        ]
    lines = [f"Segment {index + 1}{size}: {lead.lower()}" if model.covers_all else lead + size]
    for place, term in enumerate(rule.condition.terms):
        text = f"({term})" if len(rule.terms) > 1 < len(term.phrases()) else str(term)
        lines += _filled([piece.strip() for piece in _UNBROKEN.findall(text)], " or " if place else "    ")
    return lines


def _equation_lines(equation: PrintedEquation, ranges: Sequence[tuple[str, list[str]]] = ()) -> Block:
    lines = _filled(equation.pieces) if equation.pieces else []
    for label, items in [*equation.notes, *ranges]:
        lines += _filled([f"{label}:", *(f"{item}," for item in items[:-1]), items[-1]])
    return lines + [line for table in equation.tables for line in ("", *_effect_lines(table))]


def _effect_lines(table: EffectTable) -> Block:
    """List the most extreme effects, and count the others."""
    by_size = np.argsort(-np.abs(table.effects), kind="stable")
    count = _LISTED_EFFECTS if len(by_size) > _LISTED_EFFECTS + 1 else len(by_size)
    listed, others = np.sort(by_size[:count]), np.sort(by_size[count:])
    lines = _aligned([table.header, *(table.rows[place] for place in listed)])
    if len(others):
        low, high = table.rows[others[-1]][1], table.rows[others[0]][1]
        lines.append(f"    and {len(others):,} more levels, from {low} to {high}")
    return [*lines, f"    {table.remark}"]


def _range_lines(model: Model) -> Block:
    table = range_table(model)
    lines = [] if table is None else ["Ranges of the columns:", *_aligned([table[0], *table[1]])]
    return [*lines, *_wrapped(*range_definitions(model))]


def _fallback_lines(model: Model, equation: PrintedEquation, predicts_outside: bool) -> Block:
    """The slopes of a long global fit are only counted."""
    lines = _equation_lines(equation, range_notes(model, model.fallback))
    if model.rest is not None:
        ending = _change_suffix(equation) or ":"
        return [f"Elsewhere ({model.rest.rows:,} rows), {remarks.rest_source(model, equation)}{ending}", *lines]
    is_used = predicts_outside and all(term.literals for rule in model.rules for term in rule.condition.terms)
    heading = f"{'Elsewhere' if is_used else 'For comparison'}, the global fit (one equation for all rows)"
    if len(_filled(equation.pieces)) <= _LISTED:
        return [f"{heading}:", *lines]
    slopes = zip(model.predictors, model.global_fit.coef, strict=True)
    return [f"{heading}, with {sum(bool(slope) and each.transform != 'beyond' for each, slope in slopes)} predictors."]


def _training_blocks(model: Model) -> list[Block]:
    heading = f"On the training rows, which flatter the {'model' if model.covers_all else 'rule'}."
    lines = [*_wrapped(heading, f"{wording.error_definition(model)}:"), *_aligned(figure_tables.training_errors(model))]
    return [lines, _part_lines(model, None)]


def _held_out_blocks(model: Model, figures: Figures) -> list[Block]:
    if model.covers_all:
        table = [
            (f"{wording.error_noun(model)} of {name}", error_with_range(model, error) + _auc_suffix(auc))
            for name, error, auc in figure_tables.rivals_of(model, figures)
        ]
    else:
        table = figure_tables.rule_errors(model, figures) + _rule_figures(model, figures)
    heading = f"On {wording.basis_text(model, figures)}, with 95% intervals. {wording.error_definition(model)}:"
    verdict = [remarks.verdict_text(model, figures), *remarks.readability_cost(model, figures)]
    return [
        [
            *_wrapped(heading),
            *_aligned(table + figure_tables.checks_of(model, figures)),
            *_wrapped(*remarks.rival_definitions(model, figures)),
        ],
        _part_lines(model, figures),
        _wrapped(*verdict, *remarks.caveats(model, figures)),
    ]


def _auc_suffix(auc: float | None) -> str:
    return "" if auc is None else f", AUC {figure_tables.auc_text(auc)}"


def _rule_figures(model: Model, figures: Figures) -> list[tuple[str, str]]:
    """Each rule's own, where no table of the parts gives them."""
    if figure_tables.has_part_table(model):
        return []
    lines = []
    for index, rule in enumerate(figures.rules):
        label = f"rule {index + 1}: " * (len(figures.rules) > 1)
        if label:
            lines.append((f"{label}coverage", wording.share_with_range(rule.coverage)))
            lines.append((f"{label}error", error_with_range(model, rule.error)))
        if figures.source != "new":
            lines.append((f"{label}{wording.LEVEL:.0%} prediction interval", wording.interval_text(model, index)))
    return lines


def _part_lines(model: Model, figures: Figures | None) -> Block:
    if not figure_tables.has_part_table(model):
        return []
    header, rows = figure_tables.part_table(model, figures)
    return [*_aligned([header, *rows]), *_wrapped(*remarks.part_definitions(model, figures))]


def _coefficient_blocks(model: Model, figures: Figures | None, most: int | None) -> list[Block]:
    """For each rule, the `most` coefficients that differ most from the other rows'."""
    blocks = []
    for index, rule in enumerate(model.rules):
        label = "" if len(model.rules) == 1 else f"{sentence_case(wording.part_name(model, index))}: "
        if figures is not None and figures.rules[index].coefficients:
            header, rows = figure_tables.coefficient_table(model, figures, index)
            heading = (
                f"{figure_tables.method_text(model)} on the {'same' if figures.source == 'new' else 'held-out'} rows:"
            )
            remark = _wrapped(figure_tables.differing_text(model, figures, index))
        else:
            header, rows = figure_tables.difference_table(model, rule)
            heading, remark = f"The slopes that differ most, untested. To test them, {figure_tables.HOW_TO_TEST}:", []
        if rows:
            rest = [f"    and {len(rows) - most} more"] if most is not None and len(rows) > most + 1 else []
            blocks.append([label + heading, *_aligned([header, *(rows[:most] if rest else rows)]), *rest, *remark])
    return blocks


def _missing_lines(model: Model) -> Block:
    disclosure = Disclosure.of(model)
    regressors = {predictor.column for predictor in model.predictors if not predictor.effects}
    table = []
    for column in model.columns:
        if column.missing and column.name in model.needed:
            is_shown = disclosure.allows(column.name, column.typical)
            typical = value_text(column.typical) if is_shown else "the commonest category"
            filled = f"; counts as {typical} in the equations" if column.name in regressors else ""
            table.append((name_text(column.name), f"{column.missing:,} missing{filled}"))
    table, count = table[:_LISTED], sum(column.missing > 0 for column in model.columns)
    if not table:
        return [f"Rows with a missing cell: {model.incomplete_rows:,}, but in no column that the model reads."]
    rest = [f"    and {count - len(table)} more of the columns"]
    heading = f"Rows with a missing cell: {model.incomplete_rows:,}. No comparison holds on such a cell."
    return [heading, *_aligned(table), *rest * (count > len(table))]


def _joined(blocks: list[Block]) -> str:
    return "\n\n".join("\n".join(lines) for lines in blocks if any(lines))


def _wrapped(*sentences: str) -> Block:
    return textwrap.wrap(" ".join(sentences), _WIDTH, break_on_hyphens=False)


def _filled(pieces: list[str], lead: str = "    ") -> Block:
    lines = [lead + pieces[0]]
    for piece in pieces[1:]:
        if len(lines[-1]) + len(piece) >= _WIDTH:
            lines.append(" " * 7)
        lines[-1] += f" {piece}"
    return lines


def _aligned(table: Sequence[Sequence[str]]) -> Block:
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    return [("    " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in table]
