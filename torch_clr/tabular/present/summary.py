"""A fitted model, and an evaluation of it, as plain text and as plain values."""

import math
from collections import Counter
from dataclasses import dataclass, field, fields, replace
from typing import Any

from torch_clr.rules.named import Disjunction
from torch_clr.stored.pickles import public
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Figures, HeldOut, NewRowFigures, RuleFigures
from torch_clr.tabular.model.named_labels import labels_of_condition, labels_of_equation, labels_of_predictor
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.model.saved import json_values
from torch_clr.tabular.present import remarks
from torch_clr.tabular.present.description import description_of
from torch_clr.tabular.present.disclosure import Disclosure
from torch_clr.tabular.present.document import as_plain_text
from torch_clr.tabular.present.printed_equation import equation_text, shared_rule


def summary_text(model: Model, parameters: Parameters) -> str:
    """Return the text of an estimator's `summary()`."""
    return as_plain_text(description_of(model, model.figures).of_fit(parameters))


def summary_dict(model: Model, parameters: Parameters) -> dict[str, Any]:
    """Return the model as plain values. A text that would name a label that the model doesn't use is None."""
    disclosure, shared, stability, certificate = (
        Disclosure(model),
        shared_rule(model),
        model.stability,
        model.certificate,
    )
    places = [at for at, each in enumerate(model.predictors) if disclosure.allows(labels_of_predictor(model, each))]
    predictors = [model.predictors[at] for at in places]
    shown = dict(zip(places, map(model.label, predictors), strict=True))

    def text(condition: Disjunction, part: object = None) -> str | None:
        return (
            str(condition if part is None else part)
            if disclosure.allows(labels_of_condition(model, condition))
            else None
        )

    def describe(rule: Rule) -> dict[str, Any]:
        terms = zip(rule.condition.terms, rule.terms, strict=True)
        values, slopes = json_values(replace(rule, domain=None)), {label: rule.coef[at] for at, label in shown.items()}
        limits, _ = values["limits"], values.pop("domain")
        # The exponential of one slope means nothing if the column has further terms.
        terms_of = Counter(each.column for each, coef in zip(model.predictors, rule.coef, strict=True) if coef)
        lone = (
            at for at, each in zip(places, predictors, strict=True) if terms_of[each.column] == 1 and not each.transform
        )
        ratios = {shown[at]: math.exp(min(rule.coef[at], 700)) for at in lone if rule.coef[at]}
        return values | {
            "condition": text(rule.condition),
            "equation": equation_text(model, rule) if disclosure.allows(labels_of_equation(model, rule)) else None,
            "coef": slopes,
            "ratios": ratios if model.family.ratio_name else None,
            "limits": {label: limits[at] for at, label in shown.items() if limits and limits[at]},
            "terms": [{"condition": text(rule.condition, term), **json_values(fit)} for term, fit in terms],
        }

    totals = remarks.training_totals(model, parameters.predicts_outside)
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


def figures_dict(model: Model, figures: Figures) -> dict[str, Any]:
    """Return held-out figures as plain values, with the verdict in words and each 90% interval's half-width."""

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
        return as_plain_text(description_of(self.model, self).of_evaluation())

    def to_dict(self) -> dict[str, Any]:
        """Return the figures, the verdict and the coefficients as values that `json.dumps` takes."""
        names = ("level", "intervals_held", "within", "share_within", "unusual")
        return figures_dict(self.model, self) | json_values({name: getattr(self, name) for name in names})
