"""The last step of a fit, which takes out the labels that the model has no use for, so that it can be handed on.

A label stays if a condition names it, or if it has an effect in an equation, by a coefficient of its own or in a table
of effects. A column of which the predictions read some labels also keeps its other common labels, if they are few, so
that a new label can be noticed.
"""

from dataclasses import dataclass, replace

import numpy as np

from torch_clr.rules.named import Comparison, Conjunction, Disjunction
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.kinds import OFTEN_UNLISTED, UNLISTED, Column, level_places
from torch_clr.tabular.model.fitted import Model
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
    counts = _label_counts(model, rows)
    common = {label for each in counts.values() for label in each.common}
    model = _with_alternatives_within(model, used_labels(model) | common)
    rules = [*model.rules, model.fallback, model.global_fit, *model.candidates]
    resampled = model.stability.conditions if model.stability else ()
    kept = labels_of_rules(model, rules).union(*(labels_of_condition(model, each) for each in resampled))
    read = _columns_of(labels_of_rules(model, [*model.rules, model.fallback]))
    for name in read:
        if len(unnamed := counts[name].common - kept) <= _MOST_UNNAMED:
            kept |= unnamed
    kept |= {label for column in model.columns for label in _needed_to_read(column, kept)}

    unlisted = {name: each.share_outside(kept) for name, each in counts.items()}
    columns = {each.name: _narrowed(each, kept, unlisted.get(each.name, 0.0)) for each in model.columns}
    is_used = np.any([rule.slopes for rule in rules], axis=0)
    places = [
        place
        for place, each in enumerate(model.predictors)
        if (is_used[place] if each.effects else labels_of_predictor(model, each) <= kept)
    ]

    def narrowed(rule: Rule) -> Rule:
        watched = read | _columns_of(labels_of_rules(model, [rule]))
        levels = {
            name: _recoded([code for code in codes if (name, code) in kept], model.column(name), columns[name])
            for name, codes in ((rule.domain and rule.domain.levels) or {}).items()
            if name in watched and unlisted[name] <= OFTEN_UNLISTED
        }
        rule = _on_predictors(rule, places)
        return replace(rule, domain=rule.domain and replace(rule.domain, levels=levels))

    categories = {each.name for each in model.columns if each.kind == "category"}
    return replace(
        model,
        columns=tuple(columns.values()),
        predictors=tuple(model.predictors[place] for place in places),
        rules=tuple(map(narrowed, model.rules)),
        global_fit=narrowed(model.global_fit),
        rest=model.rest and narrowed(model.rest),
        candidates=tuple(map(narrowed, model.candidates)),
        contrasts=tuple(
            each
            for each in model.contrasts
            if each.column not in categories
            or each.level is None
            or (each.column, model.column(each.column).code(each.level)) in kept
        ),
    )


@dataclass(frozen=True, eq=False)
class _LabelCounts:
    """The labels of one column in the training rows, with the number of rows and the share of the weight of each."""

    labels: list[Label]
    rows: np.ndarray
    shares: np.ndarray

    @property
    def common(self) -> set[Label]:
        is_common = (self.rows >= _COMMON_ROWS) | ((self.rows > 1) & (self.shares >= _COMMON_SHARE))
        return {self.labels[place] for place in np.flatnonzero(is_common)}

    def share_outside(self, kept: set[Label]) -> float:
        """Return the share of the weight whose label is not among those `kept`."""
        # The rounding keeps the share from turning on the order of the rows or on the scale of their weights.
        return round(float(self.shares[[label not in kept for label in self.labels]].sum()), 9)


def _label_counts(model: Model, rows: CodedRows) -> dict[str, _LabelCounts]:
    """Count the labels of the categories and the Booleans, and of the numbers that enter an equation by level."""
    by_level, counts = {each.column for each in model.predictors if each.level is not None or each.effects}, {}
    for column, cells in zip(model.columns, rows.cells.T, strict=True):
        if column.categorical or column.name in by_level:
            present = ~np.isnan(column.within_fences(cells))
            codes, places, sizes = np.unique(cells[present], return_inverse=True, return_counts=True)
            shares = np.bincount(places, rows.weight[present]) / rows.weight.sum()
            counts[column.name] = _LabelCounts([(column.name, code) for code in codes.tolist()], sizes, shares)
    return counts


def _columns_of(labels: set[Label]) -> set[str]:
    return {name for name, _ in labels}


def _with_alternatives_within(model: Model, allowed: set[Label]) -> Model:
    """Return the model in which the candidates and the resamples' conditions name only the `allowed` labels.

    A candidate that names another label is dropped, and a resample's condition loses that label.
    """
    candidates = tuple(each for each in model.candidates if labels_of_rules(model, [each]) <= allowed)
    if (stability := model.stability) is not None:
        conditions = tuple(_condition_within(model, each, allowed) for each in stability.conditions)
        stability = replace(stability, conditions=conditions)
    return replace(model, candidates=candidates, stability=stability)


def _condition_within(model: Model, condition: Disjunction, allowed: set[Label]) -> Disjunction:
    """Return a condition that treats every label that is not `allowed` as it treats an unseen one."""

    def within(literal: Comparison) -> tuple[Comparison, ...]:
        name, values = literal.column, literal.values
        if model.column(name).kind != "category":
            return (literal,)
        left = tuple(
            value for value, label in zip(values, labels_of_literal(model, literal), strict=True) if label in allowed
        )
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


def _recoded(codes: list[int], before: Column, after: Column) -> tuple[int, ...]:
    """Return the codes that some levels of the column `before` have in the column `after`."""
    return tuple(map(int, after.codes([before.decode(code) for code in codes])))


def _on_predictors(rule: Rule, places: list[int]) -> Rule:
    """Return the rule on only the predictors at `places`, which must include all that it or its domain reads."""
    limits = rule.limits and tuple(rule.limits[place] for place in places)
    domain = rule.domain and replace(rule.domain, places=tuple(map(places.index, rule.domain.places)))
    return replace(rule, coef=as_tuples(np.array(rule.coef)[..., places]), limits=limits, domain=domain)
