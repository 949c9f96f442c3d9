"""From the list that was found to a model: count its rows, on all of a large table, and say what fell short."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from torch_clr.equations import GuardedLeastSquares
from torch_clr.support.quoting import listing
from torch_clr.support.status import Status
from torch_clr.tabular.coding.chunks import ChunkReader
from torch_clr.tabular.coding.coded import CodedRows, as_tensor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.fitting.equation_choice import fitted_segments
from torch_clr.tabular.fitting.rule_search import NOTICES, ROUNDING, RuleList
from torch_clr.tabular.fitting.table_rules import TableRules
from torch_clr.tabular.fitting.tally import Entry, Tally
from torch_clr.tabular.model.coded_rule import ceiling_of
from torch_clr.tabular.model.domain import Domain
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.residuals import constant_fit, residuals
from torch_clr.tabular.model.rules import Rule

# Passes over a large table after the one that draws the sample.
_PASSES = 3


@dataclass(frozen=True, eq=False)
class _Entries:
    """Every equation of a model, on the predictors that any of them uses, and the `sample` that they were fitted on."""

    schema: Schema
    kept: np.ndarray
    sample: CodedRows
    whole: Entry
    rules: list[Entry]
    rest: list[Entry]
    runners_up: list[Entry]

    @classmethod
    def of(cls, table: TableRules, found: RuleList, train: np.ndarray, refit: bool) -> "_Entries":
        """With `refit`, they plan to fit their equations again on all the rows of which the sample is a part."""
        segments, others = table.settled(found.segments), table.settled(found.candidates[1:])
        (overall,), rest = table.global_fits([train]), list(filter(None, [table.rest_fit(segments, train)]))
        is_used = np.any([each.coef for each in (overall, *segments, *rest)], axis=0) | (not table.parameters.select)
        kept, sample = np.flatnonzero(is_used), table.sample.rows[train]
        sample = replace(sample, predictors=sample.predictors[:, kept])
        (overall,), segments, rest = (
            [each.on_predictors(kept) for each in some] for some in ([overall], segments, rest)
        )
        if not is_used.all():
            masks = [each.covers(sample.cells) for each in others]
            others = fitted_segments(table.rule_equation, sample, masks, [each.terms for each in others])
        groups = [
            (table.global_equation, [Entry(overall)]),
            (table.rule_equation, [Entry(each, segments[:place]) for place, each in enumerate(segments)]),
            (table.global_equation, [Entry(each, segments) for each in rest]),
            (table.rule_equation, [Entry(each) for each in others]),
        ]
        (whole,), *entries = ([each.planned(fit, sample) if refit else each for each in some] for fit, some in groups)
        schema = replace(table.schema, predictors=tuple(table.schema.predictors[place] for place in kept))
        return cls(schema, kept, sample, whole, *entries)

    @property
    def all(self) -> list[Entry]:
        return [self.whole, *self.rules, *self.rest, *self.runners_up]

    def chunks(self, rows: CodedRows | ChunkReader) -> Iterable[CodedRows]:
        if isinstance(rows, CodedRows):
            return [replace(rows, predictors=rows.predictors[:, self.kept])]
        return (self.schema.coded_rows(self.schema.code(chunk.frame), chunk) for chunk in rows)


def final_model(
    table: TableRules, found: RuleList, train: np.ndarray, rows: CodedRows | ChunkReader, target: str
) -> Model:
    """The model of a list found on the sample's rows `train`, counted on `rows`. It has no held-out figures yet."""
    parameters = table.parameters
    # The user's own condition, a tolerance and a model of every row promise no coverage.
    mu = 0.0 if parameters.condition is not None or parameters.within or parameters.max_segments else parameters.mu
    # Rows that were kept back must stay unseen, so then the model keeps the sample's equations.
    refit = isinstance(rows, ChunkReader) and bool(train.all())
    found, entries, tally = _counted(table, found, train, rows, mu, refit)
    schema, total = entries.schema, tally.sums[0].weight
    pairs = zip(entries.all, tally.sums, strict=True)
    whole, *rules = (_with_domain(sums.rule(entry, schema, total), entry, entries, table) for entry, sums in pairs)
    listed, runners_up = rules[: len(entries.rules)], rules[len(entries.rules) + len(entries.rest) :]

    notices = [*found.notices, *_global_notices(table, entries, tally)]
    if (least := min(rule.coverage for rule in listed)) < mu - ROUNDING:
        notices.append(f"A rule covers {least:.2%} of the rows, short of mu = {mu}.")
    if refit and entries.rules[0].plan is None:
        notices.append(NOTICES[Status.FITTED_ON_SAMPLE])
    sample, family = entries.sample, parameters.family
    spread = np.average(residuals(family, sample, constant_fit(family, sample)) ** 2, weights=sample.weight) ** 0.5
    missing = zip(schema.columns, tally.missing.tolist(), strict=True)
    return Model(
        names=schema.names,
        named=schema.named,
        columns=tuple(replace(column, missing=count) for column, count in missing),
        predictors=schema.predictors,
        target=target,
        target_spread=float(spread) if family.is_quadratic else 1.0,
        rows=whole.rows,
        incomplete_rows=int(tally.incomplete_rows),
        rules=tuple(listed),
        global_fit=whole,
        candidates=(listed[0], *(rule for rule in runners_up if rule.coverage >= mu - ROUNDING)),
        figures=None,
        notices=tuple(dict.fromkeys(notices)),
        family=family,
        objective=parameters.objective,
        searched=parameters.condition is None,
        rest=rules[len(listed)] if entries.rest else None,
        covers_all=bool(parameters.max_segments),
        ceiling=ceiling_of(found.segments, sample, family),
    )


def _counted(
    table: TableRules, found: RuleList, train: np.ndarray, rows: CodedRows | ChunkReader, mu: float, refit: bool
) -> tuple[RuleList, _Entries, Tally]:
    """Pass over all rows. If they are more than the sample and a rule falls short of mu, ask the sample for more."""
    for attempt in range(1, _PASSES + 1):
        entries = _Entries.of(table, found, train, refit)
        tally = Tally.of(entries.all, entries.chunks(rows), table.parameters.family)
        whole, *parts = tally.sums[: len(entries.rules) + 1]
        shortfall = mu - min(part.weight for part in parts) / whole.weight
        if shortfall <= ROUNDING or attempt == _PASSES or isinstance(rows, CodedRows):
            break
        share = entries.sample.weight / entries.sample.weight.sum()
        in_sample = min(float(share @ entry.covers(entries.sample.cells)) for entry in entries.rules)
        margin = attempt**2 * float(np.sqrt(mu * (1 - mu) * (share @ share)))
        (found,) = table.rule_lists({0: (train, min(in_sample + shortfall + margin, 1))}).values()
    return found, entries, tally


def _with_domain(rule: Rule, entry: Entry, entries: _Entries, table: TableRules) -> Rule:
    rows, segment = entries.sample[entry.covers(entries.sample.cells)], rule.segment(entries.schema)
    linear = segment.values(rows.predictors)
    is_sparse = table.parameters.select or table.parameters.max_predictors is not None
    return replace(
        rule, domain=Domain.of(rows, linear, segment.coef, entries.schema, table.parameters.family, is_sparse)
    )


def _global_notices(table: TableRules, entries: _Entries, tally: Tally) -> list[str]:
    """What the guards of the global fit found."""
    equation, family = table.global_equation.equation, table.parameters.family
    if not isinstance(equation, GuardedLeastSquares):
        return []
    _, y, z, weight = entries.sample.tensors()
    z = family.working(as_tensor(entries.sample.offset + constant_fit(family, entries.sample)), z)[0]
    guards, predictors, notices = equation.guards(y, z, weight), entries.schema.predictors, []
    for places in guards.collinear():
        if len(names := list(dict.fromkeys(predictors[place].column for place in places))) > 1:
            notices.append(
                f"Nearly collinear: {listing(names)}. Each is almost decided by the others, so their coefficients "
                "can't be read one by one."
            )
    refit = tally.sums[0].refit
    if refit is None or refit.fit_counts is None:
        wild = int(guards.wild(y, z).sum())
    else:
        wild = int(refit.counts - refit.fit_counts)
    if wild:
        notices.append(f"Rows that the global fit leaves out, for a predictor far from all the others: {wild:,}.")
    return notices
