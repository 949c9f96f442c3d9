"""From the list that was found to a model: count its rows, on all of a large table, and say what fell short."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from torch import Tensor

from torch_clr.families import Family
from torch_clr.support.status import Status
from torch_clr.tabular.coding.chunks import ChunkReader
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.fitting.rule_search import NOTICES, ROUNDING, RuleList
from torch_clr.tabular.fitting.table_rules import Job, TableRules
from torch_clr.tabular.fitting.tally import Entry, Tally
from torch_clr.tabular.model.domain import Domain
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.residuals import constant_fit, residuals
from torch_clr.tabular.model.rules import Rule

# Passes over a large table after the one that draws the sample.
_PASSES = 3
# A Newton step that moves the linear predictor by less than this, as a root mean square, needs no other after it.
_SHORT_STEP = 0.1


@dataclass(frozen=True, eq=False)
class _Entries:
    """Every equation of a model, on the predictors that any of them uses, and the `sample` that they were fitted on.

    `set_aside` (n,) marks the rows of that sample which the rules' equations leave out.
    """

    schema: Schema
    sample: CodedRows
    set_aside: np.ndarray
    whole: Entry
    rules: list[Entry]
    rest: list[Entry]
    runners_up: list[Entry]

    @classmethod
    def of(cls, table: TableRules, found: RuleList, train: np.ndarray, refit: bool) -> "_Entries":
        """With `refit`, they plan to fit their equations again on all the rows of which the sample is a part."""
        fitted, sample = table.fitted(table.settled(found.segments), train), table.sample.rows[train]
        sample = replace(sample, predictors=fitted.schema.design(sample.cells))
        pairs = zip(fitted.schema.predictors, sample.predictors.T, strict=True)
        schema = replace(
            fitted.schema, predictors=tuple(each.measured(values, sample.weight) for each, values in pairs)
        )
        others = table.equations.runners_up(table.settled(found.candidates[1:]), schema, sample)
        groups = [
            [Entry(fitted.overall)],
            [Entry(each, fitted.rules[:place]) for place, each in enumerate(fitted.rules)],
            [Entry(each, fitted.rules) for each in filter(None, [fitted.rest])],
            [Entry(each) for each in others],
        ]
        if refit:
            fitter = table.equations.own_fitter
            equations = None, fitter, None, fitter
            groups = [[each.planned(own, sample) for each in some] for own, some in zip(equations, groups, strict=True)]
        (whole,), *entries = groups
        return cls(schema, sample, fitted.set_aside, whole, *entries)

    @property
    def all(self) -> list[Entry]:
        return [self.whole, *self.rules, *self.rest, *self.runners_up]

    @property
    def fitted_together(self) -> list[range]:
        """The places in `all` of the entries that may share terms: the rules and the rest, and each other by itself."""
        end = 1 + len(self.rules) + len(self.rest)
        return [range(1), range(1, end), *(range(place, place + 1) for place in range(end, len(self.all)))]

    def steps(self, tally: Tally, family: Family) -> list[Tensor | None]:
        """Return how far each of `all` moves in its refit on the rows of this tally, or None if it stays."""
        return [step for places in self.fitted_together for step in tally.steps(self.all, places, self.schema, family)]

    def nearer(self, tally: Tally, family: Family) -> "_Entries | None":
        """Return the entries after their Newton steps, if the rules' steps are too long for one step to be enough."""
        steps = [None if entry.plan else step for entry, step in zip(self.all, self.steps(tally, family), strict=True)]
        lengths = [tally.sums[at].length_of(step) for at in self.fitted_together[1] if (step := steps[at]) is not None]
        if family.is_quadratic or max(lengths, default=0) <= _SHORT_STEP:
            return None
        moved = iter([each if step is None else each.moved(step) for each, step in zip(self.all, steps, strict=True)])
        whole, groups = next(moved), (self.rules, self.rest, self.runners_up)
        rules, rest, runners_up = (list(islice(moved, len(each))) for each in groups)
        return replace(self, whole=whole, rules=rules, rest=rest, runners_up=runners_up)

    def chunks(self, rows: CodedRows | ChunkReader) -> Iterable[CodedRows]:
        if isinstance(rows, CodedRows):
            return [replace(rows, predictors=self.schema.design(rows.cells))]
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
    schema, total, family = entries.schema, tally.sums[0].weight, parameters.family
    steps = entries.steps(tally, family)
    whole, *rules = (
        _with_domain(sums.rule(entry, step, schema, total), entry, entries, table)
        for entry, sums, step in zip(entries.all, tally.sums, steps, strict=True)
    )
    listed, runners_up = rules[: len(entries.rules)], rules[len(entries.rules) + len(entries.rest) :]

    notices = [*found.notices, *table.outlier_notices(np.flatnonzero(train)[entries.set_aside])]
    if (least := min(rule.coverage for rule in listed)) < mu - ROUNDING:
        notices.append(f"A rule covers {least:.2%} of the rows, short of mu = {mu}.")
    if refit and entries.rules[0].plan is None and entries.rules[0].reach is None:
        notices.append(NOTICES[Status.FITTED_ON_SAMPLE])
    sample = entries.sample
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
        (found,) = table.rule_lists({0: Job(train, min(in_sample + shortfall + margin, 1))}).values()
    for _ in range(_PASSES - attempt):
        if (nearer := entries.nearer(tally, table.parameters.family)) is None:
            break
        entries, tally = nearer, Tally.of(nearer.all, nearer.chunks(rows), table.parameters.family)
    return found, entries, tally


def _with_domain(rule: Rule, entry: Entry, entries: _Entries, table: TableRules) -> Rule:
    rows, segment = entries.sample[entry.covers(entries.sample.cells)], rule.segment(entries.schema)
    linear = segment.values(rows.predictors)
    is_sparse = table.parameters.select or table.parameters.max_predictors is not None
    return replace(
        rule, domain=Domain.of(rows, linear, segment.coef, entries.schema, table.parameters.family, is_sparse)
    )
