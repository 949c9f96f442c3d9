"""The last step of a fit, which takes out the labels that the model has no use for, so that it can be handed on.

A label stays if a condition names it, or if it has an effect in an equation, by a coefficient of its own or in a table
of effects. A column of which the predictions read some labels also keeps its other common labels, if they are few, so
that a new label can be noticed.
"""

import math
from dataclasses import replace
from itertools import compress

import numpy as np

from torch_clr.rules.named import Comparison, Conjunction, Disjunction
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.kinds import OFTEN_UNLISTED, UNLISTED, Column, level_places
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Contrast
from torch_clr.tabular.model.named_labels import (
    Label,
    labels_of_condition,
    labels_of_literal,
    labels_of_predictor,
    labels_of_rules,
    used_labels,
)
from torch_clr.tabular.model.rules import Rule, as_tuples

# A label is common if it has this many rows, or if it has several rows with this share of the weight. Otherwise it is
# rare, and could point to a person.
_COMMON_ROWS, _COMMON_SHARE = 10, 0.05
# More common labels than this, none of which the model names, are a list of customers or places and not a vocabulary.
_MOST_UNNAMED = 30


def with_used_labels(model: Model, rows: CodedRows) -> Model:
    """Return the model without the labels that it does not use. It predicts as before. `rows` are its training rows."""
    shares, common = _label_counts(model, rows)
    # A candidate that names a rare label which no rule uses is dropped, and a resample's condition loses that label.
    allowed, stability = used_labels(model) | common, model.stability
    candidates = [each for each in model.candidates if labels_of_rules(model, [each]) <= allowed]
    resampled = tuple(_condition_within(model, each, allowed) for each in (stability.conditions if stability else ()))
    rules = [*model.rules, model.fallback, model.global_fit, *candidates]
    kept = labels_of_rules(model, rules).union(*(labels_of_condition(model, each) for each in resampled))
    read = _columns_of(labels_of_rules(model, [*model.rules, model.fallback]))
    for name in read:
        if len(unnamed := common.intersection(shares[name]) - kept) <= _MOST_UNNAMED:
            kept |= unnamed
    kept |= {label for column in model.columns for label in _needed_to_read(column, kept)}

    # The rounding keeps a share from turning on the order of the rows or on the scale of their weights.
    unlisted = {name: round(math.fsum(own[label] for label in own.keys() - kept), 9) for name, own in shares.items()}
    columns = {each.name: _narrowed(each, kept, unlisted.get(each.name, 0.0)) for each in model.columns}
    is_used = np.any([rule.slopes for rule in rules], axis=0)
    pairs = enumerate(model.predictors)
    places = [at for at, each in pairs if (is_used[at] if each.effects else labels_of_predictor(model, each) <= kept)]

    def narrowed(rule: Rule) -> Rule:
        """Return the rule on the predictors at `places`, with only the kept labels in its domain."""
        watched, domain, levels = read | _columns_of(labels_of_rules(model, [rule])), rule.domain, {}
        for name, codes in ((domain and domain.levels) or {}).items():
            if name in watched and unlisted[name] <= OFTEN_UNLISTED:
                labels = [model.column(name).decode(code) for code in codes if (name, code) in kept]
                levels[name] = tuple(map(int, columns[name].codes(labels)))
        domain = domain and replace(domain, places=tuple(map(places.index, domain.places)), levels=levels)
        limits = rule.limits and tuple(rule.limits[place] for place in places)
        return replace(rule, coef=as_tuples(np.array(rule.coef)[..., places]), limits=limits, domain=domain)

    def may_be_shown(contrast: Contrast) -> bool:
        column = columns.get(contrast.column)
        return column is None or column.kind != "category" or contrast.level in (None, *column.levels)

    return replace(
        model,
        columns=tuple(columns.values()),
        predictors=tuple(model.predictors[place] for place in places),
        rules=tuple(map(narrowed, model.rules)),
        global_fit=narrowed(model.global_fit),
        rest=model.rest and narrowed(model.rest),
        candidates=tuple(map(narrowed, candidates)),
        stability=stability and replace(stability, conditions=resampled),
        contrasts=tuple(filter(may_be_shown, model.contrasts)),
    )


def _label_counts(model: Model, rows: CodedRows) -> tuple[dict[str, dict[Label, float]], set[Label]]:
    """Return each label's share of the weight, by column, and the common labels.

    The labels are those of the categories and the Booleans, and of the numbers that enter an equation by level.
    """
    by_level = {each.column for each in model.predictors if each.levels}
    shares, common = {}, set[Label]()
    for column, cells in zip(model.columns, rows.cells.T, strict=True):
        if column.categorical or column.name in by_level:
            present = ~np.isnan(column.within_fences(cells))
            codes, places, sizes = np.unique(cells[present], return_inverse=True, return_counts=True)
            own = np.bincount(places, rows.weight[present]) / rows.weight.sum()
            shares[column.name] = {(column.name, code): share for code, share in zip(codes.tolist(), own, strict=True)}
            is_common = (sizes >= _COMMON_ROWS) | ((sizes > 1) & (own >= _COMMON_SHARE))
            common.update(compress(shares[column.name], is_common))
    return shares, common


def _columns_of(labels: set[Label]) -> set[str]:
    return {name for name, _ in labels}


def _condition_within(model: Model, condition: Disjunction, allowed: set[Label]) -> Disjunction:
    """Return a condition that treats every label that is not `allowed` as it treats an unseen one."""

    def within(literal: Comparison) -> tuple[Comparison, ...]:
        name, values = literal.column, literal.values
        if model.column(name).kind != "category":
            return (literal,)
        left = tuple(compress(values, (label in allowed for label in labels_of_literal(model, literal))))
        if left:
            return (literal if left == values else replace(literal, value=left),)
        present, missing = Comparison(name, "not missing", None), Comparison(name, "missing", None)
        return (literal,) if not values else (present,) if literal.operator in ("!=", "not in") else (present, missing)

    terms = [Conjunction(tuple(part for each in term.literals for part in within(each))) for term in condition.terms]
    # Only a literal that can no longer hold becomes two.
    possible = [new for new, old in zip(terms, condition.terms, strict=True) if len(new.literals) == len(old.literals)]
    return Disjunction(tuple(possible or terms[:1]))


def _needed_to_read(column: Column, kept: set[Label]) -> set[Label]:
    """Return the labels without which the cells of a column would be read in another way.

    Those are the two truth values, any label that would be taken for a kept one, as "3.0" would for "3", and one text
    if the kept labels are all numbers, since SQL would otherwise cast the column.
    """
    if column.kind == "boolean":
        return {(column.name, 0.0), (column.name, 1.0)}
    levels = tuple(level for code, level in enumerate(column.levels) if (column.name, code) in kept)
    if not levels:
        return set()
    codes = [code for code, place in enumerate(level_places(list(column.levels), levels)) if place >= 0]
    if not any(isinstance(level, str) for level in levels):
        codes += [code for code, level in enumerate(column.levels) if isinstance(level, str)][:1]
    return {(column.name, float(code)) for code in codes}


def _narrowed(column: Column, kept: set[Label], unlisted: float) -> Column:
    """Return the column with only the `kept` labels. `unlisted` is the share of the weight that has another label."""
    if column.kind != "category":
        return column
    levels = tuple(level for code, level in enumerate(column.levels) if (column.name, code) in kept)
    typical = column.typical if (column.name, column.code(column.typical)) in kept else UNLISTED
    return replace(column, levels=levels, typical=typical, unlisted=unlisted)
