"""A fitted model, and an evaluation of it, as plain text and as plain values."""

import math
from collections import Counter
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from torch_clr.rules.named import Disjunction
from torch_clr.stored.pickles import public
from torch_clr.tabular.effects import effects_of
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Figures, HeldOut, NewRowFigures, RuleFigures
from torch_clr.tabular.model.named_labels import (
    Disclosure,
    labels_of_condition,
    labels_of_equation,
    labels_of_predictor,
)
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.model.saved import json_values
from torch_clr.tabular.present import figure_sections, remarks, sections
from torch_clr.tabular.present.coefficient_sections import coefficient_sections
from torch_clr.tabular.present.document import Section, as_plain_text
from torch_clr.tabular.present.printed_equation import equation_text, shared_rule
from torch_clr.tabular.present.rule_sections import evaluated_conditions, rule_sections


def summary_text(model: Model, parameters: Parameters) -> str:
    """Return the text of an estimator's `summary()`."""
    figures, outside = model.figures, parameters.predicts_outside
    # The coefficients are the answer if the search looked for a different equation, and otherwise a further finding.
    coefficients, is_answer = coefficient_sections(model, figures), model.objective.compares_equations
    is_confirmed = figures is not None and figures.source == "confirm" and not model.covers_all
    document = [
        *figure_sections.preface(model, figures, parameters),
        *rule_sections(model, figures, outside),
        sections.effect_ranges(model, effects_of(model, outside)),
        *(coefficients if is_answer else []),
        *_figures_and_verdict(model, figures),
        *(coefficients if is_confirmed and not is_answer else []),
        *sections.closing(model, parameters, figures),
    ]
    return as_plain_text(document)


def _figures_and_verdict(model: Model, figures: Figures | None) -> list[Section]:
    return [each(model, figures) for each in (figure_sections.scores, figure_sections.parts, figure_sections.verdict)]


def summary_dict(model: Model, parameters: Parameters) -> dict[str, Any]:
    """Return the dictionary of an estimator's `to_dict()`, whose values `json.dumps` takes.

    A condition, an equation or a typical value is None if it would name a category that the model doesn't use.
    """
    disclosure, shared = Disclosure(model), shared_rule(model)
    stability, certificate = model.stability, model.certificate
    places = [at for at, each in enumerate(model.predictors) if disclosure.allows(labels_of_predictor(model, each))]
    predictors = [model.predictors[at] for at in places]
    shown = dict(zip(places, map(model.label, predictors), strict=True))

    def text(condition: Disjunction, part: object = None) -> str | None:
        is_shown = disclosure.allows(labels_of_condition(model, condition))
        return str(condition if part is None else part) if is_shown else None

    def describe(rule: Rule) -> dict[str, Any]:
        terms, coef = zip(rule.condition.terms, rule.terms, strict=True), np.transpose(rule.coef).tolist()
        values = json_values(replace(rule, domain=None))
        limits, _ = values["limits"], values.pop("domain")
        return values | {
            "condition": text(rule.condition),
            "equation": equation_text(model, rule) if disclosure.allows(labels_of_equation(model, rule)) else None,
            "coef": {label: coef[at] for at, label in shown.items()},
            "ratios": _ratios(model, rule, shown) if model.family.ratio_name else None,
            "limits": {label: limits[at] for at, label in shown.items() if limits and limits[at]},
            "terms": [{"condition": text(rule.condition, term), **json_values(fit)} for term, fit in terms],
        }

    totals = remarks.training_totals(model, parameters.predicts_outside)
    return {
        "target": model.target,
        "mu": None if model.covers_all or not model.searched else certificate.mu if certificate else parameters.mu,
        "scale": model.scale,
        "family": model.family.name,
        "event": None if model.scores else model.classes and model.classes[1],
        "classes": model.classes and list(model.classes),
        "monotonic_cst": dict(parameters.monotonic_cst or ()),
        "require": list(parameters.require or ()),
        "exposure": model.exposure,
        "objective": model.objective.value,
        "covers_all": model.covers_all,
        "rows": model.rows,
        "incomplete_rows": model.incomplete_rows,
        "missing": {column.name: column.missing for column in model.columns if column.missing},
        "typical": {
            each.name: each.typical if disclosure.allows_value(each.name, each.typical) else None
            for each in model.columns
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
        and json_values(stability)
        | {"statement": stability.statement, "conditions": [*map(text, stability.conditions)]},
        "certificate": certificate and json_values(certificate) | {"statement": certificate.statement},
        "contrasts": json_values(disclosure.contrasts),
        "candidates": [describe(rule) for rule in model.candidates],
        "advice": remarks.advice(model, parameters),
        "notices": list(model.notices),
    }


def _ratios(model: Model, rule: Rule, labels: dict[int, str]) -> dict[str, float]:
    """Return the exponential of each slope that is its column's only term, and untransformed, by its label.

    Any other slope's exponential would mislead. `labels` maps the index of each predictor that may be shown to its
    label.
    """
    used = {at: model.predictors[at] for at in np.flatnonzero(rule.coef).tolist()}
    counts = Counter(each.column for each in used.values())
    lone = (at for at, each in used.items() if counts[each.column] == 1 and not each.transform and at in labels)
    return {labels[at]: math.exp(min(rule.coef[at], 700)) for at in lone}


def figures_dict(model: Model, figures: Figures) -> dict[str, Any]:
    """Return held-out figures as plain values, with the verdict in words and each 90% interval's half-width."""

    def describe(rule: RuleFigures) -> dict[str, Any]:
        values = json_values(rule) | json_values({"radius_90": rule.radius(0.9)})
        del values["radii"]
        return values

    kind = NewRowFigures if isinstance(figures, NewRowFigures) else Figures
    values = json_values({field.name: getattr(figures, field.name) for field in fields(kind)})
    return values | {
        "rules": list(map(describe, figures.rules)),
        "rest": figures.rest and describe(figures.rest),
        "statement": remarks.verdict_text(model, figures),
    }


@public("torch_clr.tabular")
@dataclass(frozen=True, kw_only=True)
class Evaluation(NewRowFigures):
    """The figures of a model on new rows. Its `coefficients` are refitted there, with standard errors.

    Attributes
    ----------
    held_out : HeldOut
        The predictions.
    """

    held_out: HeldOut = field(repr=False, compare=False)
    model: Model = field(repr=False, compare=False)

    def summary(self) -> str:
        """Return the rules, their figures on these rows, the verdict and the coefficients, as plain text."""
        model = self.model
        document = [*figure_sections.preface(model, self), *evaluated_conditions(model, self)]
        document += [*_figures_and_verdict(model, self), sections.periods(model, self), sections.shifts(self)]
        return as_plain_text([*document, *coefficient_sections(model, self, limit=None)])

    def to_dict(self) -> dict[str, Any]:
        """Return the figures, the verdict and the coefficients as values that `json.dumps` takes."""
        return figures_dict(self.model, self)
